//! The end of a run: what it leads to, and how its card leaves `running/`.

use anyhow::Result;

use super::attempt::Ending;
use crate::board::card::{Card, Locked};
use crate::board::job::{self, Sequel};
use crate::board::journal::Event;
use crate::board::{State, backlog, logs};
use crate::disk;
use crate::factory::Factory;
use crate::format::meta::{IMPLEMENT_STAGE, Meta, Outcome};
use crate::format::some_of;
use crate::format::verdict::Verdict;

/// In `logs/`, it says that the user wants the run ended, to the runner and to whoever reaps it.
pub const KILL_FILE: &str = "kill";
pub const KILLED: &str = "killed by `bop kill`";
const MAX_DEATHS: u32 = 3;
/// Adds lines of bop's own to the card's log.
pub(super) fn note(card: &Card, lines: &[String]) -> Result<()> {
    if !lines.is_empty() && card.dir.is_dir() {
        let text: String = lines.iter().map(|line| format!("bop: {line}\n")).collect();
        logs::append(card, "stderr.log", &text)?;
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
        Outcome::Died => {
            Sequel::Fail(format!("{} {MAX_DEATHS} times; its work so far is on its branch", ending.reason))
        }
        Outcome::Failed | Outcome::Timeout | Outcome::Killed | Outcome::Unknown => {
            Sequel::Fail(ending.reason.clone())
        }
        Outcome::Success if meta.stage() == IMPLEMENT_STAGE && !ending.changed && meta.dealt.is_empty() => {
            let more = match &ending.notes[..] {
                [] => "`bop inspect` shows what it said".into(),
                notes => format!("bop {}", some_of(notes)),
            };
            Sequel::Fail(format!(
                "no changes: the implement stage changed nothing on its branch and dealt no cards; {more}"
            ))
        }
        Outcome::Success => Sequel::Advance,
    }
}

/// Records how the card's run ended, and moves the card on. The run's work must have been saved.
pub(super) fn settle(factory: &Factory, mut card: Locked, mut ending: Ending) -> Result<()> {
    let mut meta = card.meta.clone();
    if card.logs().join(KILL_FILE).exists() {
        ending.overrule(Outcome::Killed, KILLED.into());
    } else if ending.outcome == Outcome::Success {
        sync_output(&card)?;
        match deal(factory, &card) {
            Ok(ids) => meta.dealt.extend(ids),
            // As on another branch, where the templates are missing too. The stage runs again when they are back.
            Err(error) if factory.board.config_text().is_err() => {
                ending.overrule(Outcome::Interrupted, format!("{error:#}"))
            }
            Err(error) => {
                ending.overrule(Outcome::Failed, format!("output/cards.yaml dealt nothing: {error:#}"))
            }
        }
    }
    if let Some(full) =
        factory.full_disk().filter(|_| matches!(ending.outcome, Outcome::Failed | Outcome::Died))
    {
        ending.overrule(Outcome::Interrupted, full);
    }

    let rejection = if ending.outcome == Outcome::Success { job::rejection_by_review(&card)? } else { None };
    let sequel = rejection.unwrap_or_else(|| sequel(&meta, &ending));
    if let Some(run) = meta.runs.last_mut().filter(|run| run.outcome.is_none()) {
        let remark = remark(&card, &ending)?;
        run.close(ending.outcome, ending.report);
        run.start_commit = ending.start_commit.or(run.start_commit.take());
        run.end_commit = ending.commit.clone();
        run.reason = Some(ending.reason).filter(|reason| !reason.is_empty()).or(remark);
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

    meta.conflicts = conflicts_left(factory, &card)?;
    job::conclude(&factory.board, &mut card, &sequel, |stored| *stored = meta)?;
    job::carry_on(&factory.board, &factory.settings.config, &mut card)
}

/// What follows a run rests on these files, so they must not be lost when the card's record is not.
fn sync_output(card: &Card) -> Result<()> {
    let mut files = ["result.md", "cards.yaml", "memory.md"].map(|name| card.output().join(name)).to_vec();
    files.retain(|file| file.symlink_metadata().is_ok_and(|file| file.is_file() && file.len() > 0));
    disk::sync_all(&files)
}

/// What the user should know of a run, although it does not fail it.
fn remark(card: &Card, ending: &Ending) -> Result<Option<String>> {
    let spent = ending.report.spent.output.zip(card.meta.budget());
    if let Some((used, budget)) = spent.filter(|(used, budget)| used > budget) {
        return Ok(Some(format!("over budget: {used} output tokens of {budget}")));
    }
    let has_reviewed = card.meta.reviews() && ending.outcome == Outcome::Success;
    let is_mute = has_reviewed && card.result()?.is_none_or(|review| Verdict::of(&review).is_none());
    Ok(is_mute.then(|| "no verdict, so its exit status counts as a pass".into()))
}

/// The files that conflicted, and that the card's run has left as they were.
fn conflicts_left(factory: &Factory, card: &Card) -> Result<Vec<String>> {
    if card.meta.conflicts.is_empty() {
        return Ok(Vec::new());
    }
    let (git, mut left) = (factory.repo.git(), Vec::new());
    let start = card.meta.runs.last().and_then(|run| run.start_commit.as_ref());
    let head = git.branch(&card.branch())?;
    for file in &card.meta.conflicts {
        match start.zip(head.as_ref()) {
            Some((start, head)) if git.entry(start, file)? != git.entry(head, file)? => {}
            _ => left.push(file.clone()),
        }
    }
    Ok(left)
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
        board.deal_checked(undealt)?;
    }
    Ok(ids)
}
