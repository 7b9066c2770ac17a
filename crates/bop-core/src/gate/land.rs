//! Landing: the target moves, and the jobs' cards follow it to `merged/`.
//!
//! The plan is written down first. Whoever finds one asks git whether the target moved, and then finishes it
//! or drops it, so a job lands once however often the gate is killed.

use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::board::card::Card;
use crate::board::journal::Event;
use crate::board::{Board, State, job, memory};
use crate::disk::{self, Flock};
use crate::factory::Factory;
use crate::format::meta::Run;
use crate::format::names;
use crate::repo::checkout::{self, Advance};
use crate::repo::git::{Change, Git, Oid, branch_ref, short};
use crate::shift::Log;

#[derive(Debug, Serialize, Deserialize)]
pub struct Landing {
    pub old: Option<Oid>,
    pub new: Oid,
    pub jobs: Vec<Landed>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Landed {
    /// The job's last card.
    pub card: String,
    pub head: Option<Oid>,
    /// `None` for a job that delivers only its result.
    pub commit: Option<Oid>,
    pub unchecked: bool,
    pub turn: Run,
}

fn plan_path(board: &Board) -> PathBuf {
    board.state_path("landing/plan.json")
}

/// Where a landing is noted whose cards could not be written to, so that it is not made again.
fn note_path(board: &Board, card: &str, head: Option<&str>) -> PathBuf {
    board.state_path(&format!("landing/{}.json", names::digest(format!("{card} {head:?}"))))
}

/// The commit with which a card's job has landed, going by what bop wrote down.
pub fn recorded(board: &Board, card: &Card, head: Option<&str>) -> Option<Oid> {
    card.meta.landed_commit.clone().or_else(|| disk::read_cache(&note_path(board, &card.id, head)))
}

/// Held from the gate's last look at some cards until they are in `merged/`.
pub(crate) fn lock_landing(board: &Board) -> Result<Option<Flock>> {
    board.lock_state("landing")
}

pub fn is_unfinished(board: &Board) -> bool {
    plan_path(board).exists()
}

impl Landing {
    /// Call with [`lock_landing`] held. After an error, [`recover`] must succeed before the next landing.
    pub fn carry_out(
        &self,
        factory: &Factory,
        git: &Git,
        changes: &[Change],
        log: &dyn Log,
    ) -> Result<Advance> {
        disk::write(&plan_path(&factory.board), disk::json(self)?)?;
        let advance = checkout::advance(&factory.repo, git, self.old.as_deref(), &self.new, changes)?;
        if matches!(advance, Advance::Done) {
            finish(factory, git, &self.jobs, log)?;
        }
        disk::remove(&plan_path(&factory.board))?;
        Ok(advance)
    }
}

pub fn recover(factory: &Factory, log: &dyn Log) -> Result<()> {
    let _landing = lock_landing(&factory.board)?;
    let Some(landing) = disk::read_json::<Landing>(&plan_path(&factory.board))? else { return Ok(()) };
    let git = factory.repo.git();
    if checkout::recover(&factory.repo, &git, landing.old.as_deref(), &landing.new)? {
        finish(factory, &git, &landing.jobs, log)?;
    }
    disk::remove(&plan_path(&factory.board))
}

/// Moves every card of jobs that have landed to `merged/`, and deletes their branches. Returns why
/// any job's cards could not be moved. Such a job is seen at the gate again.
pub fn finish(factory: &Factory, git: &Git, jobs: &[Landed], log: &dyn Log) -> Result<Vec<anyhow::Error>> {
    let mut stuck = Vec::new();
    let in_use = checkout::branches_in_use(&factory.repo)?;
    let mut deletions = String::new();
    for landed in jobs {
        let note = note_path(&factory.board, &landed.card, landed.head.as_deref());
        // The work has landed whatever has become of its cards, and the gate has others to see to.
        let last = match merge_cards(factory, landed, log) {
            Err(error) if factory.full_disk().is_none() => {
                disk::write(&note, disk::json(&landed.commit)?)?;
                stuck.push(error);
                continue;
            }
            last => last?,
        };
        disk::remove(&note)?;
        let branch = last.branch();
        if last.owns_branch()
            && !in_use.contains(&branch)
            && let Some(head) = git.branch(&branch)?.filter(|head| Some(head) == landed.head.as_ref())
        {
            deletions += &format!("delete {} {head}\n", branch_ref(&branch));
        }
    }
    if !deletions.is_empty()
        && let Err(error) = git.feed(&["update-ref", "--stdin"], deletions.as_bytes())
    {
        log.warn(&format!("the branches of merged jobs are kept: {error:#}"));
    }
    factory.repo.refresh().map(|()| stuck)
}

/// The cards of the failed job whose branch `card` has landed by hand.
fn rescued(board: &Board, card: &Card) -> Result<Vec<Card>> {
    let Some(job) = card.rescues() else { return Ok(Vec::new()) };
    let cards = board.look_up(job)?.map(|_| job::cards(board, job)).transpose()?.unwrap_or_default();
    let has_failed =
        cards.last().is_some_and(|last| last.state == State::Failed && last.branch() == card.branch());
    Ok(if has_failed { cards } else { Vec::new() })
}

/// The last card moves last, so that a job that is half moved is still seen at the gate.
fn merge_cards(factory: &Factory, landed: &Landed, log: &dyn Log) -> Result<Card> {
    let board = &factory.board;
    let cards = job::cards(board, &landed.card)?;
    let last = cards[cards.len() - 1].clone();
    let cards = [rescued(board, &last)?, cards].concat();
    for seen in cards.iter().filter(|card| card.state != State::Merged && card.problem.is_none()) {
        let Some(mut card) = Card::lock_soon(board, &seen.dir)? else { continue };
        let is_last = card.id == last.id;
        card.update(|meta| {
            if is_last && !meta.gate_runs.contains(&landed.turn) {
                meta.gate_runs.push(landed.turn.clone());
            }
            meta.landed_commit = landed.commit.clone();
            meta.unchecked = landed.unchecked;
            meta.hold_reason = None;
            meta.failure_reason = None;
        })?;
        if let Err(error) = memory::keep(board, &card) {
            log.warn(&format!("{}: its note was not kept: {error:#}", card.id));
        }
        if is_last {
            let (id, commit, unchecked) = (card.job().to_owned(), landed.commit.clone(), landed.unchecked);
            log.info(&match &commit {
                Some(commit) if unchecked => format!("{id}: merged as {}, unchecked", short(commit)),
                Some(commit) => format!("{id}: merged as {}", short(commit)),
                None => format!("{id}: delivered its result, with no commit"),
            });
            // Before the move, after which nothing would come back to a job whose entry a crash had lost.
            factory.record(Event::GateDecided {
                id: id.clone(),
                card: card.id.clone(),
                run: landed.turn.clone(),
            })?;
            factory.record(Event::Merged { id, title: job::title(&card), commit, unchecked })?;
        }
        card.move_to(board, State::Merged)?;
    }
    Ok(last)
}
