//! The commands with which the user steps in on one job.

use anyhow::{Result, bail, ensure};
use bop_core::board::card::{Card, MAX_SPEC_BYTES};
use bop_core::board::service::Service;
use bop_core::board::{Board, State, job};
use bop_core::disk;
use bop_core::repo::git::short;
use bop_core::{process, steer};
use clap::builder::NonEmptyStringValueParser;
use serde_json::json;

use crate::{App, ui, variable};

fn data(card: &Card) -> serde_json::Value {
    json!({
        "id": card.id, "job": card.job(), "state": card.state,
        "reason": card.meta.failure_reason, "approved_commit": card.meta.approved_commit,
    })
}

/// Says what became of a card and, if the service that takes it from here is off, how to start it.
fn report(app: &App, board: &Board, card: &Card, text: &str, next: Option<Service>) -> Result<()> {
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
        let card = steer::approve(&factory, &self.id)?;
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
            State::Pending => {
                (format!("{job} is pending, for its {stage} stage."), Some(Service::Dispatcher))
            }
            State::Done => {
                (format!("{job} is at the gate, which will look at it again."), Some(Service::MergeGate))
            }
            state => (format!("{job} is {state} already."), None),
        };
        report(app, &board, &card, &text, next)
    }
}

/// Open a job's spec in $VISUAL or $EDITOR
#[derive(clap::Args)]
pub struct Edit {
    /// The job's id
    id: String,
}

impl Edit {
    pub fn run(self, app: &App) -> Result<()> {
        let board = app.board()?;
        let card = job::live_card(&board, &self.id)?;
        ensure!(
            card.state != State::Merged,
            "{} has merged already; deal a new card for more work",
            card.job()
        );
        card.problem.iter().try_for_each(|problem| bail!("{problem}"))?;
        // The card can move while the editor is open, and must not start on a draft, so a copy is edited.
        let before = disk::if_found(fs_err::read(card.dir.join("spec.md")))?.unwrap_or_default();
        let mut folder = tempfile::Builder::new().prefix("bop-edit-").tempdir()?;
        let copy = folder.path().join("spec.md");
        fs_err::write(&copy, &before)?;
        let editor = variable("VISUAL").or(variable("EDITOR")).unwrap_or("vi".into());
        let status = process::in_foreground("/bin/sh")
            .args(["-c", &format!("{editor} \"$1\""), "sh"])
            .arg(&copy)
            .status()?;
        let after = fs_err::read(&copy)?;
        let save = || {
            ensure!(status.success(), "`{editor}` {}; set EDITOR to your editor", process::describe(status));
            disk::read_text(&copy, MAX_SPEC_BYTES)?;
            let card = job::lock_live_card(&board, &self.id)?;
            if after != before {
                disk::write(&card.dir.join("spec.md"), &after)?;
            }
            Ok(Card::clone(&card))
        };
        let card = match save() {
            Err(error) if after != before => {
                folder.disable_cleanup(true);
                bail!("{error:#}; your text is kept in {}", copy.display());
            }
            card => card?,
        };
        let text = match card.state {
            _ if after == before => "The spec is unchanged.",
            State::Running => "Saved. The agent that is running has the old spec; later runs get this one.",
            State::Done => "Saved. Its work was done to the old spec; `bop retry --rework` sends it back.",
            _ => "Saved.",
        };
        let next = (card.state == State::Pending && after != before).then_some(Service::Dispatcher);
        report(app, &board, &card, text, next)
    }
}
