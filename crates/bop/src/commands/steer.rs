//! The commands with which the user steps in on one job.

use anyhow::Result;
use bop_core::board::card::Card;
use bop_core::board::index::Index;
use bop_core::board::service::Service;
use bop_core::board::{Board, State};
use bop_core::repo::git::short;
use bop_core::steer;
use clap::builder::NonEmptyStringValueParser;
use serde_json::json;

use crate::views::overview;
use crate::{App, ui};

fn data(card: &Card) -> serde_json::Value {
    json!({
        "id": card.id, "job": card.job(), "state": card.state,
        "reason": card.meta.failure_reason, "approved_commit": card.meta.approved_commit,
    })
}

/// Says what became of a card and, if the service that takes it from here is off, how to start it.
pub fn report(app: &App, board: &Board, card: &Card, text: &str, next: Option<Service>) -> Result<()> {
    let is_off = next.map(|service| service.owner(board)).transpose()?.is_some_and(|owner| owner.is_none());
    app.report(data(card), format!("{text}{}", if is_off { "\nNext: bop run" } else { "" }))
}

/// Let a job that is held at the gate land, at the commit that its branch is at now
///
/// For a job that was imported, this lets its agents and checks run. The gate's own holds still apply.
#[derive(clap::Args)]
pub struct Approve {
    /// The job's id
    id: String,
}

impl Approve {
    pub fn run(self, app: &App) -> Result<()> {
        let factory = app.factory()?;
        let card = steer::approve(&factory, &self.id, None)?;
        let (job, id) = (card.job(), ui::typed(card.job()));
        let (text, next) = match (&card.meta.approved_commit, card.state) {
            (Some(commit), _) => (format!("Approved {job} at {}.", short(commit)), Some(Service::MergeGate)),
            (None, State::Failed) => {
                (format!("Approved {job}, which had failed.\nNext: bop retry {id}"), None)
            }
            (None, State::Done) => (format!("Approved {job} for the gate."), Some(Service::MergeGate)),
            (None, _) => (format!("Approved {job} to run."), Some(Service::Dispatcher)),
        };
        report(app, &factory.board, &card, &text, next)
    }
}

/// Stop a job, with all of its agent's processes. Its work so far is kept on its branch
#[derive(clap::Args)]
pub struct Kill {
    /// The job's id
    id: String,
}

impl Kill {
    pub fn run(self, app: &App) -> Result<()> {
        let board = app.board()?;
        let card = steer::kill(&board, &crate::machine()?, &self.id)?;
        let (job, id) = (card.job(), ui::typed(card.job()));
        let text =
            format!("{job} is stopped, and is in failed/. `bop retry {id}` goes on from its work so far.");
        report(app, &board, &card, &text, None)
    }
}

/// Run a failed job again, from the work on its branch
///
/// A job that a review or the gate rejected goes back to its implement stage, with the findings. For a job that
/// waits, it ends the providers' cooldowns.
#[derive(clap::Args)]
pub struct Retry {
    /// The job's id
    #[arg(required_unless_present = "all")]
    id: Option<String>,
    /// Every failed job, but for those that you killed
    #[arg(long, conflicts_with_all = ["id", "rework"])]
    all: bool,
    /// Send it back to its agent with this to put right, also if it waits at the gate
    #[arg(long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
    rework: Option<String>,
}

impl Retry {
    pub fn run(self, app: &App) -> Result<()> {
        let board = app.board()?;
        let card = match (&self.id, &self.rework) {
            (Some(id), Some(findings)) => steer::rework(&board, id, findings)?,
            (Some(id), None) => steer::retry(&board, id)?,
            (None, _) => {
                let cards = steer::retry_all(&board)?;
                return app.report(
                    cards.iter().map(data).collect(),
                    format!("Retried {}.", ui::count(cards.len(), "job")),
                );
            }
        };
        let (job, stage) = (card.job(), card.meta.stage());
        let (text, next) = match card.state {
            State::Pending => match obstacle(&board, &card)? {
                Some(reason) => (format!("{job} is pending, and cannot start: {reason}"), None),
                None => (format!("{job} is pending, for its {stage} stage."), Some(Service::Dispatcher)),
            },
            State::Done => {
                (format!("{job} is at the gate, which will look at it again."), Some(Service::MergeGate))
            }
            state => (format!("{job} is {state} already."), None),
        };
        report(app, &board, &card, &text, next)
    }
}

/// What the user has to see to before a pending card can start.
fn obstacle(board: &Board, card: &Card) -> Result<Option<String>> {
    let index = Index::around(board, std::slice::from_ref(card))?;
    let row = overview::rows(&index, index.at(&card.dir))?.pop();
    Ok(row.filter(|row| row.needs_user).and_then(|row| row.reason))
}
