//! Ends a run from outside: one whose runner has died, or one that the user has had enough of.

use std::time::Duration;

use anyhow::Result;

use super::attempt::{Ending, read_report};
use super::cluster::{self, Remote};
use super::lease::Lease;
use super::settle::{KILL_FILE, note, settle};
use crate::board::card::Card;
use crate::board::job;
use crate::disk::{self, Flock};
use crate::factory::Factory;
use crate::format::meta::{Outcome, StageStatus};
use crate::pool::Pool;
use crate::process;
use crate::workspace::Workspace;

/// How long a runner that was asked to stop has to save its work.
const STOP_PATIENCE: Duration = Duration::from_secs(15);

/// Saves the work that dead runs left, here or in pods: those of `job`, or all. Returns lines for the card's log.
pub(super) fn salvage(factory: &Factory, job: Option<&str>) -> Result<Vec<String>> {
    let mut notes = Vec::new();
    for pool in Pool::former(&factory.board).into_iter().chain([factory.pool.clone()]) {
        let factory = &Factory { pool, ..factory.clone() };
        notes.extend(Workspace::salvage(factory, job)?);
        notes.extend(Remote::salvage(factory, job)?);
    }
    Ok(notes)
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
    let is_decided = card.meta.is_decided() || card.meta.status() == Some(StageStatus::Done);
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
        Err(error) => ending.overrule(Outcome::Failed, format!("{error:#}")),
    }
    ending.report = read_report(&card)?;
    settle(factory, card, ending).map(|()| true)
}

/// Asks a card's runner to stop, and gives it time to save its work.
pub fn stop_run(card: &Card) -> Result<()> {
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

/// Reaps a card after [`stop_run`], unless its runner has settled it.
pub fn reap_stopped(factory: &Factory, card: &Card) -> Result<()> {
    reap(factory, card, |card| Ok(card.logs().join(KILL_FILE).exists())).map(drop)
}
