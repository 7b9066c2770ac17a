use std::path::PathBuf;

use anyhow::Result;
use bop_core::board::card::Card;
use bop_core::board::index::Index;
use bop_core::board::journal::Usage;
use bop_core::board::{Board, State, job, poker};
use bop_core::format::meta::{Run, Subtask};
use bop_core::format::shorten;
use bop_core::format::text::exposed;
use bop_core::repo::git::short;
use serde::Serialize;
use serde_json::value::RawValue;

use super::logs::show;
use crate::overview::{self, Row};
use crate::ui::{self, BOLD, DIM, PLAIN, YELLOW, paint};
use crate::{App, log, machine, web};

const LOG_LINES: usize = 15;

/// Show a job: its state, runs, spec, result and the end of its logs
#[derive(clap::Args)]
pub struct Args {
    /// A job's id shows its newest card. The id of a later card shows that card
    id: String,
    /// Print a page that needs no other file, with the diff too
    #[arg(long, conflicts_with = "json")]
    html: bool,
}

#[derive(Serialize)]
pub struct Inspection {
    #[serde(flatten)]
    pub row: Row,
    path: PathBuf,
    /// As written, with the fields that bop does not know. Estimates are sealed.
    meta: Option<Box<RawValue>>,
    spec: String,
    result: Option<String>,
    /// The job's cards, first to last, with their runs and what those used.
    cards: Vec<String>,
    pub runs: Vec<Run>,
    pub gate_runs: Vec<Run>,
    pub usage: Usage,
    log_ends: Vec<log::End>,
    #[serde(skip)]
    pub card: Card,
}

impl Args {
    pub fn run(self, app: &App) -> Result<()> {
        let board = app.board()?;
        if self.html {
            return ui::say(web::Site::file(&board).card(&self.id)?);
        }
        let inspection = Inspection::read(&board, &self.id)?;
        if app.json { ui::json(&inspection) } else { inspection.print() }
    }
}

impl Inspection {
    pub fn read(board: &Board, id: &str) -> Result<Self> {
        let (cards, mut card, row) = loop {
            let cards = job::cards(board, id)?;
            let named = cards.iter().find(|card| card.id == id && card.job() != id);
            let card = named.or(cards.last()).expect("a job has a card").clone();
            if card.state == State::Merged {
                break (cards, card.clone(), Row::of_merged(&card));
            }
            let index = Index::around(board, &cards)?;
            // Otherwise it has moved since it was found.
            if let Some(row) = overview::rows(&index, &machine()?, index.at(&card.dir))?.pop() {
                break (cards, card, row);
            }
        };
        // A file that cannot be read is shown as the reason why, which is what the user came for.
        let or_why = |error| format!("{error:#}");
        if card.meta.poker_round.is_some() {
            poker::seal(&mut card.meta);
            card.text = card.meta.rewrite(&card.text)?;
        }
        Ok(Self {
            row,
            path: card.dir.clone(),
            meta: card.problem.is_none().then(|| RawValue::from_string(card.text.clone())).transpose()?,
            spec: card.spec().unwrap_or_else(or_why),
            result: card.result().unwrap_or_else(|error| Some(or_why(error))),
            cards: cards.iter().map(|card| card.id.clone()).collect(),
            usage: overview::usage(&cards),
            runs: cards.iter().flat_map(|card| card.meta.runs.clone()).collect(),
            gate_runs: cards.iter().flat_map(|card| card.meta.gate_runs.clone()).collect(),
            log_ends: log::ends(&card, LOG_LINES),
            card,
        })
    }

    fn print(&self) -> Result<()> {
        let (row, meta) = (&self.row, &self.card.meta);
        let name = [row.glyph.as_deref(), Some(&row.job)].into_iter().flatten().collect::<Vec<_>>().join(" ");
        ui::say(ui::columns(
            "",
            &[vec![
                (BOLD, name),
                (ui::style_of(row.state), row.state.to_string()),
                (PLAIN, row.title.clone()),
            ]],
        ))?;
        if let Some(reason) = &row.reason {
            ui::say(paint(if row.needs_user { YELLOW } else { DIM }, reason))?;
        }
        let stages = meta
            .chain()
            .into_iter()
            .map(|stage| if stage == row.stage { format!("[{stage}]") } else { stage.to_owned() });
        let subtask = |task: &Subtask| format!("[{}] {}", if task.done { "x" } else { " " }, task.title);
        let facts = [
            ("stages", stages.collect::<Vec<_>>().join(" → ")),
            ("team", row.team.clone().unwrap_or_default()),
            ("labels", row.labels.join(", ")),
            ("subtasks", Vec::from_iter(meta.subtasks.iter().map(subtask)).join(", ")),
            ("progress", meta.progress.map(|percent| format!("{percent:.0}%")).unwrap_or_default()),
            (
                "estimates",
                Vec::from_iter(meta.estimates.iter().map(|(name, glyph)| format!("{name} {glyph}")))
                    .join(", "),
            ),
            ("after", meta.depends_on.join(", ")),
            (
                "checks",
                Vec::from_iter(meta.acceptance_criteria.iter().map(|check| exposed(check))).join("; "),
            ),
            ("flaky", meta.flaky_checks.join("; ")),
            (
                "reworks",
                if meta.reworks > 0 {
                    format!("{} of {}", meta.reworks, meta.max_reworks)
                } else {
                    String::new()
                },
            ),
            ("dealt", meta.dealt.join(", ")),
            ("branch", if row.state == State::Merged { String::new() } else { self.card.branch() }),
            ("landed", meta.landed_commit.as_deref().map(short).unwrap_or_default().to_owned()),
            ("used", if self.usage.runs > 0 { ui::usage(&self.usage) } else { String::new() }),
            ("folder", self.path.display().to_string()),
        ];
        let facts = facts
            .into_iter()
            .filter(|(_, value)| !value.is_empty())
            .map(|(name, value)| vec![(DIM, name.to_owned()), (PLAIN, value)]);
        ui::say(format!("\n{}", ui::columns("", &facts.collect::<Vec<_>>())))?;

        if !self.runs.is_empty() {
            ui::say(format!(
                "\n{}\n{}",
                paint(BOLD, "Runs"),
                ui::columns("  ", &self.runs.iter().map(run_line).collect::<Result<Vec<_>>>()?)
            ))?;
        }
        let spec =
            Some(self.spec.as_str()).filter(|spec| !spec.trim().is_empty()).or(meta.description.as_deref());
        let texts = [("Spec", spec), ("Result", self.result.as_deref())];
        for (heading, text) in texts {
            if let Some(text) = text.map(str::trim).filter(|text| !text.is_empty()) {
                ui::say(format!(
                    "\n{}\n  {}",
                    paint(BOLD, heading),
                    ui::clean(&shorten(text, 8000)).replace('\n', "\n  ")
                ))?;
            }
        }
        for end in &self.log_ends {
            let text = Vec::from_iter(end.notes.iter().map(show)).join("\n").replace('\n', "\n  ");
            ui::say(format!("\n{}\n  {text}", paint(BOLD, &format!("End of {}", end.file))))?;
        }
        Ok(())
    }
}

fn run_line(run: &Run) -> Result<Vec<(anstyle::Style, String)>> {
    let outcome = serde_json::to_value(run.outcome)?.as_str().unwrap_or("running").replace('_', " ");
    let took = run.started_at.map(|started| {
        ui::duration(run.ended_at.unwrap_or_else(bop_core::format::now).duration_since(started))
    });
    Ok(vec![
        (PLAIN, run.stage.clone()),
        (
            PLAIN,
            [Some(run.provider.as_str()), run.model.as_deref()]
                .into_iter()
                .flatten()
                .collect::<Vec<_>>()
                .join(" "),
        ),
        (PLAIN, outcome),
        (DIM, took.unwrap_or_default()),
        (DIM, run.outcome.map(|_| ui::usage(&Usage::of([run]))).unwrap_or_default()),
        (YELLOW, shorten(run.reason.as_deref().unwrap_or_default(), 100)),
    ])
}
