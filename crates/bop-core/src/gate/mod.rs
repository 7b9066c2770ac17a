//! The merge gate: the only thing that moves the target, and only to a commit on which the checks passed.

pub mod by_hand;
mod candidate;
mod checks;
mod land;
mod round;
mod search;
mod stack;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::Result;

pub use self::candidate::awaits_approval;
pub(crate) use self::land::lock_landing;
use self::round::Round;
use self::stack::Built;
use crate::board::card::Card;
use crate::board::index::Index;
use crate::board::job::{self, Sequel};
use crate::board::journal::Event;
use crate::board::{State, trouble};
use crate::disk::Flock;
use crate::factory::Factory;
use crate::format::config::Config;
use crate::format::meta::{Run, StageStatus};
use crate::format::names;
use crate::process;
use crate::repo::git::{Git, Oid};
use crate::shift::{Mode, Next, Shift};

/// How often the things that hold a job up are looked at, where no event tells of them.
const POLL: Duration = Duration::from_secs(2);
/// Trying a red target again costs a run of the checks, so the wait doubles between these.
const FIRST_BACKOFF: Duration = Duration::from_secs(15);
const LONGEST_BACKOFF: Duration = Duration::from_secs(600);
/// While agents are at work, rounds begin no closer together than this, as each has a cost of its own.
const GATHER: Duration = Duration::from_millis(700);
const UPSTREAM_POLL: Duration = Duration::from_secs(30);
/// Locked from the start of a round until the gate is next idle. A held job's card does not show that it is being
/// tried again.
const BUSY: &str = "round";

/// Cards in `done/` that no card follows, and whose job has no card still running.
fn last_cards(index: &Index) -> impl Iterator<Item = &Card> {
    index
        .cards(State::Done)
        .filter(|card| !card.meta.quarantined)
        .filter(|card| card.problem.is_none() && index.successor(card).is_none() && !hands_off(index, card))
}

/// Whether the card before this one has yet to leave `running/`.
fn hands_off(index: &Index, card: &Card) -> bool {
    let parents =
        card.meta.parent.iter().filter(|_| card.job() != card.id).flat_map(|parent| index.with_id(parent));
    parents.into_iter().any(|parent| parent.state == State::Running)
}

/// Whether the card's last stage is done and nothing has been decided against it.
pub(crate) fn is_finished(card: &Card) -> bool {
    let meta = &card.meta;
    meta.next.is_none() && meta.next_stage().is_none() && meta.failure_reason.is_none()
}

fn finished_jobs(index: &Index) -> impl Iterator<Item = &Card> {
    last_cards(index).filter(|card| is_finished(card))
}

pub(crate) fn has_work(index: &Index) -> Result<bool> {
    Ok(land::is_unfinished(&index.board)
        || Flock::is_held(&index.board.state_path(BUSY))?
        || last_cards(index)
            .any(|card| card.meta.hold_reason.is_none() && trouble::of(&index.board, card).is_none()))
}

/// When a held job is looked at again, apart from when its card or the settings change.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Retry {
    OnEdit,
    /// Looking costs little.
    Soon,
    /// When the target or its upstream moves, or after a growing wait.
    Later,
}

struct Hold {
    retry: Retry,
    /// The card's `meta.json` with the hold in it.
    text: String,
    tips: Tips,
    due: Instant,
    backoff: Duration,
}

type Tips = (Option<Oid>, Option<Oid>);

fn tips(factory: &Factory, git: &Git) -> Result<Tips> {
    let upstream = factory.repo.upstream.as_ref().map(|upstream| git.lookup(upstream)).transpose()?;
    Ok((git.branch(&factory.repo.target)?, upstream.flatten()))
}

#[derive(Default)]
pub(crate) struct Gate {
    only: Option<String>,
    holds: HashMap<String, Hold>,
    /// The settings under which the holds were decided.
    config: Config,
    built: Built,
    odds: search::Odds,
    /// Whether a run of the checks has been given up for a larger batch since the last landing.
    restarted: bool,
    moved_any: bool,
    /// When the last round began.
    began: Option<Instant>,
    busy: Option<Flock>,
    /// When the upstream was last looked at, and where it and the target were.
    followed: Option<(Instant, Tips)>,
}

impl Gate {
    pub fn new(only: Option<&str>) -> Self {
        Self { only: only.map(String::from), ..Self::default() }
    }

    pub fn tick(&mut self, shift: &mut Shift) -> Result<Next> {
        let mark = format!("gate{}", names::digest_of(shift.factory.board.dir()));
        if shift.after_death {
            process::end_marked(&mark)?;
        }
        process::mark_children(&mark);
        if land::is_unfinished(&shift.factory.board) {
            land::recover(&shift.factory, shift.log)?;
            shift.watch.rescan()?;
        }
        if self.config != shift.factory.settings.config {
            (self.config, self.holds, self.built, self.followed) =
                (shift.factory.settings.config.clone(), HashMap::new(), Built::new(), None);
        }
        let (mut due, unfinished): (Vec<_>, Vec<_>) =
            self.due_cards(shift)?.into_iter().partition(is_finished);
        for card in &unfinished {
            // Another worker's card, or one whose sequel a crash cut short.
            let decided = card.meta.next.is_some() || card.meta.failure_reason.is_some();
            let sequel = (!decided).then(|| {
                job::rejection_by_review(card).map(|rejection| rejection.unwrap_or(Sequel::Advance))
            });
            if let Err(error) =
                sequel.transpose().and_then(|sequel| self.conclude(shift, card, sequel.as_ref(), None))
            {
                self.hold(
                    shift,
                    card,
                    format!("{error:#}"),
                    Retry::Later,
                    tips(&shift.factory, &shift.factory.repo.git())?,
                )?;
            }
        }
        if shift.mode == Mode::Once {
            due.truncate(usize::from(!self.moved_any));
        }
        let gathering = self.began.and_then(|began| GATHER.checked_sub(began.elapsed()));
        if !due.is_empty()
            && gathering.is_some()
            && shift.mode != Mode::Once
            && shift.watch.index.cards(State::Running).len() > 0
        {
            return Ok(Next::Wait(gathering));
        }
        if !due.is_empty() {
            self.began = Some(Instant::now());
            if self.busy.is_none() {
                self.busy = shift.factory.board.lock_state(BUSY)?;
            }
            shift.freshen()?;
            let dirs: Vec<_> = due.iter().map(|card| card.dir.clone()).collect();
            let played = Round::new(self, shift, due).and_then(|mut round| round.play());
            dirs.iter().for_each(|dir| shift.watch.index.refresh(dir));
            if !self.restarted {
                self.built.clear();
            }
            return played.map(|()| Next::Wait(Some(Duration::ZERO)));
        }
        if !unfinished.is_empty() {
            return Ok(Next::Wait(Some(Duration::ZERO)));
        }
        self.busy = None;
        let upstream = self.follow_upstream(shift)?;
        if shift.mode == Mode::Once {
            if !self.moved_any {
                shift.log.info("no job can land; `bop status` says why");
            }
            return Ok(Next::Exit);
        }
        let index = &shift.watch.index;
        self.holds.retain(|id, _| index.with_id(id).any(|card| card.state == State::Done));
        let waiting =
            index.cards(State::Done).filter(|card| card.problem.is_some() || card.meta.hold_reason.is_some());
        shift.watch.watch_inside(waiting.map(|card| card.dir.clone()).collect())?;
        let polling = self.holds.values().any(|hold| hold.retry != Retry::OnEdit);
        Ok(Next::Idle(polling.then_some(POLL).or(upstream)))
    }

    fn due_cards(&self, shift: &Shift) -> Result<Vec<Card>> {
        let waits_on_target = self.holds.values().any(|hold| hold.retry == Retry::Later);
        let tips = waits_on_target
            .then(|| {
                shift.factory.repo.refresh().and_then(|()| tips(&shift.factory, &shift.factory.repo.git()))
            })
            .transpose()?;
        let is_due = |card: &&Card| match self.holds.get(&card.id).filter(|hold| hold.text == card.text) {
            None => true,
            Some(Hold { retry: Retry::OnEdit, .. }) => false,
            Some(hold) => {
                hold.due <= Instant::now()
                    || (hold.retry == Retry::Later && tips.as_ref() != Some(&hold.tips))
            }
        };
        let is_wanted = |card: &&Card| self.only.as_ref().is_none_or(|id| *id == card.id);
        Ok(last_cards(&shift.watch.index).filter(is_wanted).filter(is_due).cloned().collect())
    }

    /// Keeps the upstream merged in while no job comes. Returns when to look again.
    fn follow_upstream(&mut self, shift: &mut Shift) -> Result<Option<Duration>> {
        if shift.factory.repo.upstream.is_none() {
            return Ok(None);
        }
        if self.followed.as_ref().is_none_or(|(looked, _)| looked.elapsed() >= UPSTREAM_POLL) {
            let now = tips(&shift.factory, &shift.factory.repo.git())?;
            if self.followed.replace((Instant::now(), now.clone())).is_none_or(|(_, before)| before != now)
                && let Err(error) =
                    Round::new(self, shift, Vec::new()).and_then(|mut round| round.follow_upstream())
            {
                shift.needs_user(None, &format!("{error:#}"))?;
            }
        }
        Ok(Some(UPSTREAM_POLL))
    }

    /// Leaves a job in `done/` with a reason. The user hears of each reason once, however many jobs it holds.
    fn hold(
        &mut self,
        shift: &mut Shift,
        seen: &Card,
        reason: String,
        retry: Retry,
        tips: Tips,
    ) -> Result<()> {
        let board = &shift.factory.board;
        let known = shift
            .watch
            .index
            .cards(State::Done)
            .any(|other| other.meta.hold_reason.as_ref() == Some(&reason))
            || trouble::of(board, seen).is_some();
        let write = || -> Result<Option<Card>> {
            let Some(mut card) = seen.lock_unchanged(board)? else {
                return Ok(None);
            };
            card.update(|meta| meta.hold_reason = Some(reason.clone()))?;
            Ok(Some(card.clone()))
        };
        let card = match write() {
            Ok(None) => return Ok(()),
            Ok(Some(card)) => trouble::clear(board, &card.id).map(|()| card)?,
            Err(error) => {
                trouble::note(board, seen, &format!("{reason}; {error:#}")).map(|()| seen.clone())?
            }
        };
        if seen.meta.hold_reason.as_ref() != Some(&reason) || !self.holds.contains_key(&card.id) {
            shift.log.info(&format!("{}: waits: {reason}", card.job()));
        }
        if !known {
            shift.factory.record(Event::NeedsUser { id: Some(card.job().to_owned()), reason })?;
        }
        let last = self.holds.get(&card.id).filter(|hold| hold.retry == Retry::Later);
        let backoff = if retry == Retry::Later {
            last.map_or(FIRST_BACKOFF, |hold| LONGEST_BACKOFF.min(2 * hold.backoff))
        } else {
            POLL
        };
        self.holds.insert(
            card.id.clone(),
            Hold { retry, text: card.text.clone(), tips, due: Instant::now() + backoff, backoff },
        );
        shift.watch.index.refresh(&card.dir);
        Ok(())
    }

    /// Sends a job on to another card or to `failed/`: by `sequel`, or as its card already says.
    fn conclude(
        &mut self,
        shift: &mut Shift,
        seen: &Card,
        sequel: Option<&Sequel>,
        turn: Option<Run>,
    ) -> Result<()> {
        let Factory { board, settings, .. } = &shift.factory;
        if let Some(mut card) = seen.lock_unchanged(board)? {
            if let Some(sequel) = sequel {
                job::conclude(board, &mut card, sequel, |meta| meta.gate_runs.extend(turn.clone()))?;
            }
            // Without a sequel, this may be the second half of a turn that a crash cut short.
            if let Some(run) =
                turn.or_else(|| card.meta.gate_runs.last().filter(|_| sequel.is_none()).cloned())
            {
                shift.factory.record(Event::GateDecided {
                    id: card.job().to_owned(),
                    card: card.id.clone(),
                    run,
                })?;
            }
            job::carry_on(board, &settings.config, &mut card)?;
            match (sequel, &card.meta.next) {
                (Some(Sequel::Reject { reason, .. }), Some(next)) => {
                    shift.log.info(&format!("{}: {reason}; reworking as {next}", card.job()))
                }
                (_, None) => shift.log.info(&format!(
                    "{}: failed: {}",
                    card.job(),
                    card.meta.failure_reason.as_deref().unwrap_or_default()
                )),
                _ => {}
            }
            self.moved_any |= card.meta.status() != Some(StageStatus::Done);
            if let Some(next) =
                card.meta.next.as_ref().map(|next| board.card_named(next, &State::ALL)).transpose()?.flatten()
            {
                // The card that follows has merged, so this one was left behind and belongs with it.
                if next.state == State::Merged {
                    card.move_to(board, State::Merged)?;
                }
                shift.watch.index.refresh(&next.dir);
            }
        }
        shift.watch.index.refresh(&seen.dir);
        Ok(())
    }
}
