use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use bop_core::board::card::Card;
use bop_core::board::service::Service;
use bop_core::board::watch::Watch;
use bop_core::board::{Board, State, job, trouble};
use bop_core::gate::by_hand;
use bop_core::repo::git::short;
use bop_core::serve;
use bop_core::shift::{Log, Mode};
use serde_json::json;

use super::EXIT_INTERRUPTED;
use crate::ui::{self, GREEN, RED, YELLOW, paint};
use crate::views::overview::UNCHECKED;
use crate::{App, machine};

/// No event says that a gate was killed.
const TICK: Duration = Duration::from_millis(500);

/// Take a branch or bookmark of your own through the merge gate
///
/// It is tested on top of the target and lands as one commit. No agent is started, and your branch stays as it
/// is. Exits with 0 only if it has landed.
#[derive(clap::Args)]
pub struct Args {
    /// A local git branch, or a Jujutsu bookmark
    branch: String,
    /// The commit's message [default: made from the branch's commits]
    #[arg(short, long, value_name = "TEXT")]
    message: Option<String>,
    /// A shell command that must pass too; may be repeated
    #[arg(long, value_name = "CMD")]
    check: Vec<String>,
}

/// The outcome is reported at the end, so of the gate's own account only the warnings are wanted.
struct Warnings;

impl Log for Warnings {
    fn info(&self, _: &str) {}

    fn warn(&self, line: &str) {
        ui::warn(line);
    }
}

impl Args {
    pub fn run(self, app: &App) -> Result<ExitCode> {
        ensure!(
            self.message.as_ref().is_none_or(|message| !message.trim().is_empty()),
            "the message is empty; write one, or leave --message out"
        );
        let factory = app.factory()?;
        let (board, target) = (&factory.board, &factory.repo.target);
        let (id, card) = loop {
            let (id, head) = by_hand::hand_in(&factory, &self.branch, self.message.as_deref(), &self.check)?;
            if !app.json {
                let line = format!("Testing {} on top of {target}, as the card {id}.", self.branch);
                ui::unless_closed(ui::say(ui::clean(&line)))?;
            }
            let card = see_through(board, &id)?;
            // The card may have been about to merge already, for an earlier commit of the branch.
            let tested = card.meta.gate_runs.last().and_then(|turn| turn.start_commit.as_ref());
            if card.state != State::Merged || tested.is_none_or(|tested| *tested == head) {
                break (id, card);
            }
        };
        let (reason, typed) = (verdict(board, &card), ui::typed(&self.branch));
        let (code, style, text) = match (card.state, &card.meta.landed_commit, &reason) {
            (State::Merged, commit, _) => {
                let note = if card.meta.unchecked { format!(", {UNCHECKED}") } else { String::new() };
                (0, GREEN, format!("Landed as {}{note}.", commit.as_deref().map_or("no commit", short)))
            }
            (State::Failed, _, Some(reason)) => {
                (1, RED, format!("Not landed: {reason}\nMend the branch, then: bop land {typed}"))
            }
            (_, _, reason) => (
                if reason.is_some() { 1 } else { EXIT_INTERRUPTED },
                YELLOW,
                format!(
                    "Not landed: {}\nIt waits at the gate. `bop land {typed}` goes on, and `bop kill {id}` withdraws it.",
                    reason.as_deref().unwrap_or("stopped")
                ),
            ),
        };
        let data = json!({ "id": id, "state": card.state, "reason": reason, "landed_commit": card.meta.landed_commit });
        let said = if app.json {
            ui::json(&data)
        } else {
            show_findings(&card).and_then(|()| ui::say(paint(style, &text)))
        };
        ui::unless_closed(said)?;
        Ok(code.into())
    }
}

fn show_findings(card: &Card) -> Result<()> {
    let findings =
        if card.state == State::Failed && card.meta.rejected { job::findings(card)? } else { String::new() };
    // The first line is the reason.
    findings
        .lines()
        .skip(2)
        .filter(|line| !line.starts_with("```"))
        .try_for_each(|line| ui::say(ui::clean(line)))
}

/// Why the gate has turned the card away or holds it.
fn verdict(board: &Board, card: &Card) -> Option<String> {
    let failure = (card.state == State::Failed).then(|| card.meta.failure_reason.clone().unwrap_or_default());
    card.problem.clone().or(failure).or(card.meta.hold_reason.clone()).or_else(|| trouble::of(board, card))
}

/// Waits for the gate's word on the card, or for a signal. Whenever no gate is running, this process is it.
fn see_through(board: &Board, id: &str) -> Result<Card> {
    let mut watch = Watch::start(board)?;
    loop {
        let card = job::live_card(board, id)?;
        if card.state == State::Merged || verdict(board, &card).is_some() || watch.stopping {
            return Ok(card);
        }
        if Service::MergeGate.owner(board)?.is_none()
            && let Err(error) = serve::merge_gate(board, &machine()?, Mode::Once, Some(id), &Warnings)
        {
            // Another gate may have been quicker to the lock.
            ensure!(Service::MergeGate.owner(board)?.is_some(), error);
        }
        watch.wait(Some(TICK))?;
    }
}
