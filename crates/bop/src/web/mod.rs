//! The pages: the board, a card and the timeline. The last two are also written as files that stand alone.
//!
//! Templates escape every value, and [`markdown`] is the only source of markup that is not theirs.

pub mod server;

use std::sync::LazyLock;

use anyhow::Result;
use bop_core::board::card::Card;
use bop_core::board::journal::Usage;
use bop_core::board::{Board, State, job};
use bop_core::factory::Factory;
use bop_core::format;
use bop_core::format::glyph::Glyph;
use bop_core::repo::git::short;
use minijinja::value::Serde;
use minijinja::{Environment, Value, context};
use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};
use serde::Serialize;
use uuid::Uuid;

use crate::views::diff::Diff;
use crate::views::inspection::Inspection;
use crate::views::log;
use crate::views::overview::{self, Row};
use crate::views::status::{MAX_LANDINGS, Status};
use crate::views::timeline::Timeline;
use crate::{machine, ui};

const MERGED_SHOWN: usize = 12;
const MAX_IN_COLUMN: usize = 60;
const LOG_LINES: usize = 200;
const LOGGED_CARDS: usize = 6;
const MAX_DIFF_LINES: usize = 3000;

static TEMPLATES: LazyLock<Environment> = LazyLock::new(|| {
    let mut templates = Environment::new();
    let sources = [
        ("style.css", include_str!("style.css")),
        ("page.html", include_str!("page.html")),
        ("parts.html", include_str!("parts.html")),
        ("board.html", include_str!("board.html")),
        ("card.html", include_str!("card.html")),
        ("log.html", include_str!("log.html")),
        ("timeline.html", include_str!("timeline.html")),
    ];
    for (name, source) in sources {
        templates.add_template(name, source).expect("the built-in templates are valid");
    }
    templates.set_formatter(|out, state, value| match value.as_str() {
        _ if value.is_none() => Ok(()),
        Some(text) if !value.is_safe() => minijinja::escape_formatter(out, state, &ui::clean(text).into()),
        _ => minijinja::escape_formatter(out, state, value),
    });
    let time = |text: Option<&str>| text.and_then(|text| text.parse::<jiff::Timestamp>().ok());
    templates.add_filter("markdown", markdown);
    templates.add_filter("exposed", format::text::exposed);
    templates.add_filter("dollars", ui::dollars);
    templates.add_filter("short", |commit: &str| short(commit).to_owned());
    templates.add_filter("clock", move |at: Option<&str>| time(at).map(format::local_time));
    templates.add_function("took", move |from: Option<&str>, to: Option<&str>| {
        Some(ui::took(time(from)?, Some(time(to)?)))
    });
    templates
});

/// Markdown as HTML that runs and loads nothing: its own HTML shows as text, and only web links are kept.
fn markdown(text: &str) -> Value {
    let (text, mut html) = (ui::clean(text), String::new());
    let mut is_linked = false;
    let parser = Parser::new_ext(&text, Options::ENABLE_TABLES | Options::ENABLE_TASKLISTS);
    let events = parser.filter_map(|event| match event {
        Event::Html(text) | Event::InlineHtml(text) => Some(Event::Text(text)),
        Event::Start(Tag::HtmlBlock) => Some(Event::Start(Tag::Paragraph)),
        Event::End(TagEnd::HtmlBlock) => Some(Event::End(TagEnd::Paragraph)),
        Event::Start(Tag::Image { .. }) | Event::End(TagEnd::Image) => None,
        Event::Start(Tag::Link { ref dest_url, .. }) => {
            is_linked = dest_url.starts_with("https://") || dest_url.starts_with("http://");
            is_linked.then_some(event)
        }
        Event::End(TagEnd::Link) => is_linked.then_some(event),
        _ => Some(event),
    });
    pulldown_cmark::html::push_html(&mut html, events);
    Value::from_safe_string(html)
}

/// A job as a playing card. Its corner is drawn with letters, as few fonts have the glyphs.
#[derive(Serialize)]
struct Face<'a> {
    #[serde(flatten)]
    row: &'a Row,
    rank: &'static str,
    suit: Option<char>,
    cost: Option<f64>,
    action: Option<&'static str>,
}

impl<'a> Face<'a> {
    fn new(row: &'a Row, usage: &Usage) -> Self {
        let glyph = row.glyph.as_deref().and_then(Glyph::leading);
        let joker = if glyph.is_some_and(Glyph::is_joker) { "★" } else { "" };
        let rank = glyph.and_then(Glyph::rank).map_or(joker, |(name, _)| name);
        Self { row, rank, suit: glyph.and_then(Glyph::suit), cost: usage.spent.cost, action: row.action() }
    }
}

/// The ends of the logs of a job's last few cards.
fn logs(cards: &[Card]) -> Value {
    let ends = |card: &Card| {
        Vec::from_iter(log::ends(card, LOG_LINES).into_iter().map(|end| (card.id.clone(), end)))
    };
    Serde(Vec::from_iter(cards[cards.len().saturating_sub(LOGGED_CARDS)..].iter().flat_map(ends))).into()
}

/// Makes a board's pages.
pub struct Site<'a> {
    board: &'a Board,
    /// What every link ends in. A page without it is a file, with no links, buttons or script.
    query: String,
    version: u64,
}

impl<'a> Site<'a> {
    pub fn file(board: &'a Board) -> Self {
        Self { board, query: String::new(), version: 0 }
    }

    fn served(board: &'a Board, token: Uuid, version: u64) -> Self {
        Self { board, query: format!("?token={}", token.simple()), version }
    }

    fn render(&self, template: &str, values: Value) -> Result<String> {
        let project = self.board.dir().parent().and_then(|root| root.file_name()).unwrap_or_default();
        let (query, project) = (self.query.as_str(), project.to_string_lossy().into_owned());
        Ok(TEMPLATES
            .get_template(template)?
            .render(context! { query, project, version => self.version, ..values })?)
    }

    fn board(&self) -> Result<String> {
        let mut status = Status::read(self.board)?;
        let mut jobs = Vec::from_iter(status.jobs.drain(..).map(|job| (job.row, job.usage)));
        jobs.sort_by_key(|(row, _)| !row.needs_user);
        let needing = jobs.iter().filter(|(row, _)| row.needs_user).count();
        let merged = overview::merged_jobs(self.board, MERGED_SHOWN + 1)?;
        jobs.extend(
            merged.iter().filter_map(|cards| Some((Row::of_merged(cards.last()?), overview::usage(cards)))),
        );
        let columns = State::ALL.map(|state| {
            let mut faces = Vec::from_iter(
                jobs.iter().filter(|job| job.0.state == state).map(|(row, usage)| Face::new(row, usage)),
            );
            let (count, limit) =
                (faces.len(), if state == State::Merged { MERGED_SHOWN } else { MAX_IN_COLUMN });
            faces.truncate(limit);
            context! { state => state.name(), faces => Serde(faces), count, has_more => count > limit }
        });
        let templates = self.board.template_names()?;
        let rests = Vec::from_iter(status.cooldowns.iter().map(|rest| rest.describe()));
        let (status, columns, templates) = (Serde(&status), Vec::from(columns), Vec::from_iter(templates));
        self.render(
            "board.html",
            context! { status, columns, templates, rests, needing, max_landings => MAX_LANDINGS },
        )
    }

    pub fn card(&self, id: &str) -> Result<String> {
        let job = Inspection::read(self.board, id)?;
        // Of a stage that ran again, the last result stands.
        let mut results = Vec::new();
        for card in &job.chain {
            let result = card.result().unwrap_or_else(|error| Some(format!("{error:#}")));
            results.retain(|(stage, _)| *stage != card.meta.stage() || result.is_none());
            results.extend(result.map(|result| (card.meta.stage(), result)));
        }
        let mut runs = Vec::from_iter(job.runs.iter().chain(&job.gate_runs));
        runs.sort_by_key(|run| run.started_at);
        let has_changes = !runs.is_empty() || job.row.landed_commit.is_some();
        let diff = has_changes
            .then(|| self.diff(id).unwrap_or_else(|error| context! { error => format!("{error:#}") }));
        let meta = &job.card.meta;
        self.render("card.html", context! {
            face => Serde(Face::new(&job.row, &job.usage)),
            meta => Serde(meta),
            chain => Serde(meta.chain()),
            at => meta.stage_index(),
            branch => job.card.branch(),
            spec => format::shorten(&job.card.task(&[]).unwrap_or_else(|error| format!("{error:#}")), 200_000),
            results => Serde(results),
            used => (job.usage.runs > 0).then(|| ui::usage(&job.usage)),
            runs => Serde(runs),
            logs => logs(&job.chain),
            diff,
        })
    }

    /// The part of a card's page that changes while nothing else does.
    fn log(&self, id: &str) -> Result<String> {
        self.render("log.html", context! { logs => logs(&job::cards(self.board, id)?) })
    }

    fn diff(&self, id: &str) -> Result<Value> {
        let Diff { commit, files, conflicts, diff, .. } =
            Diff::read(&Factory::open(self.board, &machine()?)?, id, "--patch")?;
        let lines = Vec::from_iter(diff.lines().take(MAX_DIFF_LINES).map(|line| format::shorten(line, 1000)));
        Ok(
            context! { commit, files, conflicts, lines, left_out => diff.lines().skip(MAX_DIFF_LINES).count() },
        )
    }

    pub fn timeline(&self, timeline: &Timeline) -> Result<String> {
        let ticks = Vec::from_iter((0..6).map(|tick| timeline.label(f64::from(tick) / 6.0)));
        let (summary, load) = (timeline.summary(), timeline.load(160));
        self.render("timeline.html", context! { timeline => Serde(timeline), ticks, summary, load })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn markdown_yields_nothing_that_runs_or_loads(
            pieces in prop::collection::vec(prop::sample::select(vec![
                "<script>", "<img src=x onerror=f()>", "<", ">", "[a]", "![a]", "(javascript:f())", "(http://a/\"x)",
                ": data:x", "<javascript:f()>", "\n", "\n\n", "```", "\"", " ", "<!--", "|",
            ]), 0..12),
        ) {
            let html = super::markdown(&pieces.concat()).to_string();
            for tag in html.split('<').skip(1).map(|rest| rest.split('>').next().unwrap().trim_start_matches('/')) {
                let is_plain = ["p", "pre", "code", "blockquote", "a", "br /"].contains(&tag);
                let is_quoted = ["a href=\"http://", "code class=\""].iter().any(|start| tag.starts_with(start));
                prop_assert!(is_plain || (is_quoted && tag.matches('"').count() % 2 == 0), "{}", html);
            }
        }
    }
}
