use anyhow::Result;
use bop_core::board::State;
use bop_core::board::card::Card;
use bop_core::board::index::Index;
use bop_core::repo::git::short;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::App;
use crate::ui::{self, BOLD, DIM, PLAIN};
use crate::views::overview::{self, Row};

const RECENT: usize = 50;

/// List jobs, one to a line
///
/// With --json there is an entry for each card, merged ones included, and `job` says which belong together.
#[derive(clap::Args)]
pub struct Args {
    /// Only those in this state; may be repeated
    #[arg(long, value_delimiter = ',', value_parser = PossibleValuesParser::new(State::ALL.map(State::name)).try_map(|name| State::named(&name).ok_or("unknown state")))]
    state: Vec<State>,
    /// Only this team's
    #[arg(long, value_name = "NAME")]
    team: Option<String>,
    /// Only those with this label
    #[arg(long, value_name = "NAME")]
    label: Option<String>,
    /// All merged jobs, not only the last 50. --team and --label imply it
    #[arg(short, long)]
    all: bool,
}

impl Args {
    pub fn run(self, app: &App) -> Result<()> {
        let board = app.board()?;
        let in_state = |state| self.state.is_empty() || self.state.contains(&state);
        let is_wanted = |card: &Card| {
            let has = |wanted: &String| {
                card.meta.labels.iter().any(|label| label.name().to_lowercase() == wanted.to_lowercase())
            };
            in_state(card.state)
                && (self.team.is_none() || self.team == card.team)
                && self.label.as_ref().is_none_or(has)
        };
        let index = Index::read(&board)?;
        let mut rows = overview::rows(&index, index.all().filter(|card| is_wanted(card)))?;
        let mut has_more = false;
        if in_state(State::Merged) && !(self.all || app.json || self.team.is_some() || self.label.is_some()) {
            let recent = overview::merged_jobs(&board, RECENT + 1)?;
            has_more = recent.len() > RECENT;
            rows.extend(recent.iter().take(RECENT).filter_map(|cards| cards.last()).map(Row::of_merged));
        } else if in_state(State::Merged) {
            let mut merged = Vec::new();
            board.each_card(&[State::Merged], |card| {
                merged.extend(is_wanted(&card).then(|| Row::of_merged(&card)))
            })?;
            merged.sort_by(|a, b| (b.started_at, &a.id).cmp(&(a.started_at, &b.id)));
            rows.extend(merged);
        }
        if app.json {
            return ui::json(&rows);
        }
        let line = |row: &Row| {
            let note = row.landed_commit.as_deref().map(short).into_iter().chain(row.reason.as_deref());
            vec![
                (BOLD, row.job.clone()),
                (ui::style_of(row.state), row.state.to_string()),
                (DIM, row.team.clone().unwrap_or_default()),
                (DIM, row.stage.clone()),
                (PLAIN, bop_core::format::shorten(&row.title, 48)),
                (DIM, Vec::from_iter(note).join(", ")),
            ]
        };
        let lines: Vec<_> = rows.iter().filter(|row| row.is_latest).map(line).collect();
        ui::say(if lines.is_empty() { "No jobs.".into() } else { ui::clipped_columns("", &lines) })?;
        if has_more {
            ui::say(ui::paint(DIM, "More have merged; `bop list --all` shows them."))?;
        }
        Ok(())
    }
}
