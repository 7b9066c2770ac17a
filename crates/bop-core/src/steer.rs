//! How the user steps in on a job, wherever on its way it is.

use anyhow::{Result, bail, ensure};

use crate::board::card::Card;
use crate::board::job::{self, Sequel};
use crate::board::{Board, State, trouble};
use crate::dispatch::KILLED;
use crate::dispatch::reap::{reap_stopped, stop_run};
use crate::dispatch::rests::Rests;
use crate::factory::Factory;
use crate::format::text::typed;
use crate::gate;
use crate::machine::Machine;

/// Lets an imported job run, or else clears a finished job's hold for the commit that its branch is at.
/// `shown` is the commit that the user was looking at, if that is known.
pub fn approve(factory: &Factory, id: &str, shown: Option<&str>) -> Result<Card> {
    let (repo, git) = (&factory.repo, factory.repo.git());
    repo.refresh()?;
    if shown.is_some() {
        let head = git.branch(&job::live_card(&factory.board, id)?.branch())?;
        ensure!(shown == head.as_deref(), "{id} has changed since it was shown; read its diff again");
    }
    if let Some(card) = job::end_quarantine(&factory.board, id)? {
        return Ok(card);
    }
    let mut card = job::lock_live_card(&factory.board, id)?;
    match card.state {
        State::Done if gate::is_finished(&card) => {}
        State::Merged => bail!("{id} has merged already"),
        State::Failed => {
            bail!("{id} has failed, so there is nothing to approve; `bop retry {}` runs it again", typed(id))
        }
        _ => bail!(
            "{id} is not finished, and an approval is for a finished commit; approve it when it waits in done/"
        ),
    }
    let commit = match shown.map_or_else(|| git.branch(&card.branch()), |shown| Ok(Some(shown.into())))? {
        Some(head) => head,
        None => match job::lost_branch(&factory.board, &card)? {
            Some(lost) => bail!(lost),
            None => repo.tip(&git)?,
        },
    };
    card.update(|meta| (meta.approved_commit, meta.hold_reason) = (Some(commit), None))?;
    Ok(card.clone())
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
        let landing = gate::lock_landing(board)?;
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
                    reap_stopped(&Factory::open(board, machine)?, &running)?;
                }
            }
        }
    }
}

/// Gives a job another go: a failed one runs again, and one that the gate holds is looked at again.
pub fn retry(board: &Board, id: &str) -> Result<Card> {
    let mut card = job::lock_live_card(board, id)?;
    // The user may be saying that they have logged in or, of a job that waits, that a limit has been lifted.
    Rests::change(board, |rests| rests.end(|rest| rest.needs_user || card.state == State::Pending))?;
    trouble::clear(board, &card.id)?;
    match card.state {
        State::Failed => job::retry(board, &mut card)?,
        State::Done => {
            card.update(|meta| (meta.hold_reason, meta.next_undealt) = (None, meta.next.is_some()))?
        }
        State::Merged => bail!("{id} has merged already; deal a new card for more work"),
        State::Pending => card.touch()?,
        State::Running => {}
    }
    Ok(card.clone())
}

/// Sends a job that is at the gate or has failed back to the stage that can mend it, with the user's `findings`.
pub fn rework(board: &Board, id: &str, findings: &str) -> Result<Card> {
    let config = board.settings()?.config;
    let _landing = gate::lock_landing(board)?;
    let mut card = job::lock_live_card(board, id)?;
    ensure!(
        matches!(card.state, State::Done | State::Failed) && card.meta.next.is_none(),
        "{id} is {}, and only a job that is at the gate or has failed can be sent back",
        card.state
    );
    card.quarantine().map_or(Ok(()), |reason| bail!("{id} {reason}"))?;
    ensure!(
        !card.meta.by_hand && card.meta.rework_stage().is_some(),
        "{id} has no stage that could mend it; deal a new card"
    );
    // A later card would not wait for what the job depends on.
    ensure!(
        card.state == State::Done || card.job() != card.id || !card.meta.runs.is_empty(),
        "{id} has not run yet; change its task with `bop edit`, and use a plain `bop retry`"
    );
    let earlier = if card.meta.rejected {
        format!("\n\nBefore that: {}", job::findings(&card)?)
    } else {
        String::new()
    };
    let sequel =
        Sequel::Reject { reason: "the user sent it back".into(), findings: format!("{findings}{earlier}") };
    // The user's own request uses up none of the job's reworks.
    job::conclude(board, &mut card, &sequel, |meta| {
        meta.max_reworks = meta.max_reworks.max(meta.reworks) + 1
    })?;
    job::carry_on(board, &config, &mut card)?;
    job::live_card(board, id)
}

/// Retries every failed job but those that the user killed.
pub fn retry_all(board: &Board) -> Result<Vec<Card>> {
    let mut failed = Vec::new();
    board.each_card(&[State::Failed], |card| failed.push(card))?;
    failed.retain(|card| card.problem.is_none() && card.meta.failure_reason.as_deref() != Some(KILLED));
    // The job itself is among them.
    failed.retain(|card| card.rescues().is_none());
    failed.iter().map(|card| retry(board, &card.id)).collect()
}
