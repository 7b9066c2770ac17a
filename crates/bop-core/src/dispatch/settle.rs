//! The end of a run: what it leads to, and how a card leaves `running/`, with or without its runner.

use std::io::Write;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::cluster::{self, Remote};
use super::lease::Lease;
use super::providers::Rests;
use crate::board::card::{Card, Locked};
use crate::board::job::{self, Sequel};
use crate::board::journal::Event;
use crate::board::{Board, State, backlog, trouble};
use crate::disk::{self, Flock, MIB};
use crate::factory::Factory;
use crate::format::meta::{self, IMPLEMENT_STAGE, Meta, Outcome, StageStatus};
use crate::format::report::Report;
use crate::format::{self, shorten};
use crate::machine::Machine;
use crate::process;
use crate::repo::git::Oid;
use crate::workspace::Workspace;

/// In `logs/`, it says that the user wants the run ended, to the runner and to whoever reaps it.
pub(super) const KILL_FILE: &str = "kill";
pub const KILLED: &str = "killed by `bop kill`";
const MAX_DEATHS: u32 = 3;
/// How long a runner that was asked to stop has to save its work.
const STOP_PATIENCE: Duration = Duration::from_secs(15);

#[derive(Debug, Serialize, Deserialize)]
pub struct Ending {
    pub outcome: Outcome,
    pub reason: String,
    pub report: Report,
    pub start_commit: Option<Oid>,
    /// The commit that the stage left or reviewed, and whether it differs from the target.
    pub commit: Option<Oid>,
    pub changed: bool,
    /// The files that conflicted and that the run has changed.
    pub resolved: Vec<String>,
    /// What the agent said of its work.
    pub summary: Option<String>,
}

impl Ending {
    pub fn new(outcome: Outcome, reason: String) -> Self {
        Self {
            outcome,
            reason,
            report: Report::default(),
            start_commit: None,
            commit: None,
            changed: false,
            resolved: Vec::new(),
            summary: None,
        }
    }
}

impl From<anyhow::Error> for Ending {
    fn from(error: anyhow::Error) -> Self {
        Self::new(Outcome::Failed, format!("{error:#}"))
    }
}

/// Saves the work that dead runs left, here or in pods: those of `job`, or all. Returns lines for the card's log.
pub(super) fn salvage(factory: &Factory, job: Option<&str>) -> Result<Vec<String>> {
    Ok([Workspace::salvage(factory, job)?, Remote::salvage(factory, job)?].concat())
}

/// `output/run.json`. All of it is optional, so a field that makes no sense is left out and the rest is kept.
pub(super) fn read_report(card: &Card) -> Result<Report> {
    let text =
        disk::read_agent_text(&card.output().join("run.json"), MIB).unwrap_or_default().unwrap_or_default();
    let mut fields: serde_json::Map<_, _> = meta::from_json(&text).unwrap_or_default();
    fields.retain(|key, value| serde_json::from_value::<Report>(serde_json::json!({ key: value })).is_ok());
    let report: Report = serde_json::from_value(fields.into())?;
    Ok(Report {
        cost_usd: report.cost_usd.filter(|cost| *cost >= 0.0),
        model: report.model.map(|model| shorten(&model, 200)),
        ..report
    })
}

/// Adds lines of bop's own to the card's log.
pub(super) fn note(card: &Card, lines: &[String]) -> Result<()> {
    if !lines.is_empty() && card.dir.is_dir() {
        fs_err::create_dir_all(card.logs())?;
        let text: String = lines.iter().map(|line| format!("bop: {line}\n")).collect();
        disk::append_to(&card.logs().join("stderr.log"))?.write_all(text.as_bytes())?;
    }
    Ok(())
}

/// Locks a runner's card. An agent that ran unconfined could have rewritten it, so then `claimed`, the card
/// as it was dispatched, is put back.
pub(super) fn lock_own(factory: &Factory, claimed: &Card) -> Result<Option<Locked>> {
    if factory.confinement.is_on() {
        Card::lock(&factory.board, &claimed.dir)
    } else {
        Card::lock_restored(&factory.board, claimed)
    }
}

/// What a run leads to, a review's verdict aside.
fn sequel(meta: &Meta, ending: &Ending) -> Sequel {
    match ending.outcome {
        Outcome::RateLimited | Outcome::Interrupted => Sequel::Again,
        Outcome::Died if meta.deaths + 1 < MAX_DEATHS => Sequel::Again,
        Outcome::Died => Sequel::Fail(format!("{} {MAX_DEATHS} times; its work so far is on its branch", ending.reason)),
        Outcome::Failed | Outcome::Timeout | Outcome::Killed | Outcome::Unknown => Sequel::Fail(ending.reason.clone()),
        Outcome::Success if meta.stage() == IMPLEMENT_STAGE && !ending.changed && meta.dealt.is_empty() => {
            Sequel::Fail("no changes: the implement stage changed nothing and dealt no cards; `bop inspect` shows what it said".into())
        }
        Outcome::Success => Sequel::Advance,
    }
}

/// Records how the card's run ended, and moves the card on. The run's work must have been saved.
pub(super) fn settle(factory: &Factory, mut card: Locked, mut ending: Ending) -> Result<()> {
    let mut dealt = card.meta.dealt.clone();
    if card.logs().join(KILL_FILE).exists() {
        (ending.outcome, ending.reason) = (Outcome::Killed, KILLED.into());
    } else if ending.outcome == Outcome::Success {
        // What follows rests on these, so they must not be lost when the card's record is not.
        let mut files =
            ["result.md", "cards.yaml", "memory.md"].map(|name| card.output().join(name)).to_vec();
        files.retain(|file| file.symlink_metadata().is_ok_and(|file| file.is_file() && file.len() > 0));
        disk::sync_all(&files)?;
        match deal(factory, &card) {
            Ok(ids) => dealt.extend(ids),
            Err(error) => {
                (ending.outcome, ending.reason) =
                    (Outcome::Failed, format!("output/cards.yaml dealt nothing: {error:#}"))
            }
        }
    }
    if let Some(full) =
        factory.full_disk().filter(|_| matches!(ending.outcome, Outcome::Failed | Outcome::Died))
    {
        (ending.outcome, ending.reason) = (Outcome::Interrupted, full);
    }

    let mut meta = Meta { dealt, ..card.meta.clone() };
    let rejection = if ending.outcome == Outcome::Success { job::rejection_by_review(&card)? } else { None };
    let sequel = rejection.unwrap_or_else(|| sequel(&meta, &ending));
    let budget = meta.budget();
    if let Some(run) = meta.runs.last_mut().filter(|run| run.outcome.is_none()) {
        let Report { model, prompt_tokens, completion_tokens, cost_usd, .. } = ending.report;
        let overrun = completion_tokens.zip(budget).filter(|(used, budget)| used > budget);
        let overrun = overrun.map(|(used, budget)| format!("over budget: {used} output tokens of {budget}"));
        (run.outcome, run.ended_at) = (Some(ending.outcome), Some(format::now()));
        (run.prompt_tokens, run.completion_tokens, run.cost_usd) =
            (prompt_tokens, completion_tokens, cost_usd);
        (run.start_commit, run.end_commit) = (ending.start_commit, ending.commit.clone());
        run.model = model.or(run.model.take());
        run.reason = Some(ending.reason).filter(|reason| !reason.is_empty()).or(overrun);
        factory.record(Event::RunEnded {
            id: card.job().to_owned(),
            card: card.id.clone(),
            run: run.clone(),
        })?;
    }
    meta.deaths += u32::from(ending.outcome == Outcome::Died);
    if ending.outcome == Outcome::Success {
        if meta.rework_stage() == Some(meta.stage()) {
            meta.summary = ending.summary;
        }
        meta.head_commit = ending.commit;
    }
    meta.conflicts.retain(|file| !ending.resolved.contains(file));
    job::conclude(&factory.board, &mut card, &sequel, |stored| *stored = meta)?;
    job::carry_on(&factory.board, &factory.settings.config, &mut card)
}

/// Deals the cards that the agent asked for and that its job has not dealt before. Returns their ids.
fn deal(factory: &Factory, card: &Card) -> Result<Vec<String>> {
    let board = &factory.board;
    let mut drafts = backlog::dealt_by(board, card)?;
    drafts.retain(|draft| !card.meta.dealt.iter().any(|id| id == draft.id()));
    let ids = drafts.iter().map(|draft| draft.id().to_owned()).collect();
    let mut undealt = Vec::new();
    for draft in drafts {
        // A crash can come between dealing and recording it.
        if board
            .card_named(draft.id(), &State::ALL)?
            .is_none_or(|dealt| dealt.meta.parent.as_ref() != Some(&card.id))
        {
            undealt.push(draft);
        }
    }
    if !undealt.is_empty() {
        board.check_free(&undealt)?;
        board.deal(undealt)?;
    }
    Ok(ids)
}

/// Ends what is left of a running card's run, saves its work and settles it. `is_orphan` is asked under the
/// card's lock. Returns whether the card was reaped.
pub(super) fn reap(
    factory: &Factory,
    seen: &Card,
    is_orphan: impl FnOnce(&Card) -> Result<bool>,
) -> Result<bool> {
    let Some(mut card) = Card::lock(&factory.board, &seen.dir)? else { return Ok(false) };
    if !is_orphan(&card)? {
        return Ok(false);
    }
    let lease = Lease::of(&card).filter(Lease::is_here);
    if let Some(lease) = &lease {
        process::end_process(lease.pid, lease.pid_start_time)?;
    }
    // A runner that has lost its lease writes it again with the next heartbeat, which says whom to end.
    if Flock::is_held(&card.logs())? {
        return Ok(false);
    }
    let last_run = card.meta.runs.last();
    if let Some(run) = last_run {
        process::end_marked(&run.run_id)?;
    }
    // A power cut can take the lease with it, so a card that says what follows it is believed without one.
    let meta = &card.meta;
    let is_decided =
        meta.next.is_some() || meta.failure_reason.is_some() || meta.status() == Some(StageStatus::Done);
    if last_run.is_some_and(|run| {
        run.outcome.is_some() && (is_decided || lease.is_some_and(|lease| lease.run_id == run.run_id))
    }) {
        return job::carry_on(&factory.board, &factory.settings.config, &mut card).map(|()| true);
    }
    let mut ending = Ending::new(Outcome::Died, "its runner died".into());
    match salvage(factory, Some(card.job())) {
        Ok(notes) => note(&card, &notes)?,
        // Its agent may still be at work.
        Err(error) if error.is::<cluster::Refusal>() => return Err(error),
        Err(error) => (ending.outcome, ending.reason) = (Outcome::Failed, format!("{error:#}")),
    }
    ending.report = read_report(&card)?;
    settle(factory, card, ending).map(|()| true)
}

/// Fails a job's live card, ending its run if it has one. Returns the card as it then is.
pub fn kill(board: &Board, machine: &Machine, id: &str) -> Result<Card> {
    // Broken settings must not keep the user from stopping an agent.
    let config = board.settings().unwrap_or_default().config;
    loop {
        // A slip in its `meta.json` must not keep an agent alive.
        let seen = job::live_card(board, id)?;
        if let (State::Running, Some(problem)) = (seen.state, &seen.problem) {
            stop_run(&seen)?;
            bail!("its agent is stopped, but the card cannot be moved: {problem}");
        }
        // The gate decides what lands under this lock, so the card is either killed or merged.
        let landing = crate::gate::lock_landing(board)?;
        let mut card = job::lock_live_card(board, id)?;
        match card.state {
            State::Failed => return Ok(card.clone()),
            State::Merged => bail!("{id} has merged already; `git revert` undoes a landing"),
            State::Pending | State::Done => {
                job::conclude(board, &mut card, &Sequel::Fail(KILLED.into()), |_| {})?;
                job::carry_on(board, &config, &mut card)?;
            }
            State::Running => {
                let running = Card::clone(&card);
                drop((card, landing));
                if let Err(error) = stop_run(&running) {
                    // A card that has moved on is dealt with where it now is.
                    ensure!(!running.dir.is_dir(), error);
                }
                if running.dir.is_dir() {
                    reap(&Factory::open(board, machine)?, &running, |card| {
                        Ok(card.logs().join(KILL_FILE).exists())
                    })?;
                }
            }
        }
    }
}

/// Asks a card's runner to stop, and gives it time to save its work.
fn stop_run(card: &Card) -> Result<()> {
    if !card.logs().is_dir() {
        fs_err::create_dir(card.logs())?;
    }
    disk::write(&card.logs().join(KILL_FILE), "")?;
    if let Some(lease) =
        Lease::of(card).filter(|lease| lease.is_here() && process::is_alive(lease.pid, lease.pid_start_time))
    {
        process::terminate(lease.pid)?;
    }
    process::wait_until(STOP_PATIENCE, || Ok(!Flock::is_held(&card.logs())?)).map(drop)
}

/// Gives a job another go: a failed one runs again, and one that the gate holds is looked at again.
pub fn retry(board: &Board, id: &str) -> Result<Card> {
    let mut card = job::lock_live_card(board, id)?;
    // The user may be saying that they have logged in.
    Rests::change(board, Rests::user_is_back)?;
    trouble::clear(board, &card.id)?;
    match card.state {
        State::Failed => job::retry(board, &mut card)?,
        State::Done => {
            card.update(|meta| (meta.hold_reason, meta.next_undealt) = (None, meta.next.is_some()))?
        }
        State::Merged => bail!("{id} has merged already; deal a new card for more work"),
        State::Pending | State::Running => {}
    }
    Ok(card.clone())
}
