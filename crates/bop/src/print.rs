//! The parts of views that several commands print alike.

use std::sync::LazyLock;

use anstyle::Style;
use bop_core::board::journal::{Landing, Usage};
use bop_core::repo::git::short;
use tailspin::Highlighter;

use crate::adapter::story::{Kind, Note};
use crate::ui::{self, BOLD, CYAN, DIM, GREEN, PLAIN, RED, YELLOW, paint};
use crate::views::diagnosis::{Finding, Level};
use crate::views::overview::Row;

/// Rows of one kind past this many are left to `bop list`.
pub const MAX_ROWS: usize = 25;
/// A longer line is a blob, which colour would not help.
const MAX_HIGHLIGHTED: usize = 4096;

pub fn advice_on_failure(row: &Row) -> String {
    let id = ui::typed(&row.job);
    let advice = format!("`bop inspect {id}` shows more, and `bop retry {id}` tries again.");
    ui::wrapped_columns("  ", &[vec![(DIM, advice)]])
}

pub fn table(heading: &str, rows: Vec<Vec<(Style, String)>>, limit: usize) -> Option<String> {
    let shown = Some(&rows[..rows.len().min(limit)]).filter(|shown| !shown.is_empty())?;
    let rest = match rows.len() - shown.len() {
        0 => String::new(),
        more => paint(DIM, &format!("\n  and {more} more; `bop list` shows them")),
    };
    Some(ui::section(heading, &(ui::wrapped_columns("  ", shown) + &rest)))
}

pub fn landings(heading: &str, landed: &[Landing], limit: usize) -> Option<String> {
    let line = |landing: &Landing| {
        vec![
            (GREEN, landing.id.clone()),
            (DIM, landing.commit.as_deref().map_or("no commit", short).into()),
            (YELLOW, if landing.unchecked { "unchecked" } else { "" }.into()),
            (PLAIN, landing.title.clone()),
        ]
    };
    table(heading, landed.iter().map(line).collect(), limit)
}

/// Jobs under a heading, each with what it is doing or why it is not.
pub fn jobs<'a>(
    heading: &str,
    style: Style,
    jobs: impl Iterator<Item = (&'a Row, Option<&'a Usage>)>,
) -> Option<String> {
    let line = |(row, usage): (&Row, Option<&Usage>)| {
        let doing = || {
            let since = row.started_at.map(|started| format!(" for {}", ui::took(started, None)));
            format!("{}{}", row.provider.as_deref().unwrap_or("starting"), since.unwrap_or_default())
        };
        let cost = usage.and_then(|usage| usage.spent.cost).map(ui::dollars);
        vec![
            (style, row.job.clone()),
            (DIM, row.stage.clone()),
            (DIM, cost.unwrap_or_default()),
            (PLAIN, row.reason.clone().unwrap_or_else(doing)),
        ]
    };
    table(heading, jobs.map(line).collect(), MAX_ROWS)
}

/// A note for the terminal, marked so that its kind can be told without colour too.
pub fn note(note: &Note) -> String {
    static HIGHLIGHTER: LazyLock<Option<Highlighter>> =
        LazyLock::new(|| ui::has_colour().then(Highlighter::default));
    let highlight = |line: &str| match HIGHLIGHTER.as_ref().filter(|_| line.len() <= MAX_HIGHLIGHTED) {
        Some(highlighter) => highlighter.apply(line).into_owned(),
        None => line.to_owned(),
    };
    let show_line = |(number, line): (usize, &str)| match note.kind {
        Kind::Said | Kind::Saying => paint(BOLD, line),
        Kind::Ran => format!("{} {}", paint(CYAN, if number == 0 { "$" } else { ">" }), highlight(line)),
        Kind::Output => format!("  {} {}", paint(DIM, "│"), highlight(line)),
        Kind::Failed => paint(RED, &format!("  {} {line}", if number == 0 { "✗" } else { "│" })),
        Kind::Notice => paint(DIM, &format!("· {line}")),
        Kind::Text => highlight(line),
    };
    Vec::from_iter(ui::clean(&note.text).lines().enumerate().map(show_line)).join("\n")
}

pub fn findings(findings: Vec<Finding>) -> String {
    let mut rows = Vec::new();
    for Finding { check, level, detail, fix } in findings {
        let (style, mark) = [(GREEN, "✓"), (DIM, "-"), (YELLOW, "!"), (RED, "✗")][level as usize];
        let text = if level == Level::Absent { DIM } else { PLAIN };
        rows.push(vec![(style, mark.into()), (BOLD, check), (text, detail)]);
        rows.extend(fix.map(|fix| vec![(PLAIN, "".into()), (PLAIN, "".into()), (style, format!("→ {fix}"))]));
    }
    ui::wrapped_columns("", &rows)
}
