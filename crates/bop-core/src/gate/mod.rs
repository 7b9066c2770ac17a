//! The merge gate: the only thing that moves the target, and only to a commit on which the checks passed.

pub mod by_hand;
mod candidate;
mod checks;
mod holds;
mod land;
mod round;
mod search;
mod stack;

use std::time::{Duration, Instant};

use anyhow::Result;

pub use self::candidate::awaits_approval;
use self::holds::{Holds, Retry, Tips, tips};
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
use crate::shift::{Mode, Next, Shift};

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
    !card.meta.is_decided() && card.meta.next_stage().is_none()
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

#[derive(Default)]
pub(crate) struct Gate {
    only: Option<String>,
    holds: Holds,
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
            self.config = shift.factory.settings.config.clone();
            self.holds = Holds::default();
            self.built.clear();
            self.followed = None;
        }
        let wanted =
            last_cards(&shift.watch.index).filter(|card| self.only.as_ref().is_none_or(|id| *id == card.id));
        let (mut due, unfinished): (Vec<_>, Vec<_>) =
            self.holds.due(&shift.factory, wanted)?.into_iter().partition(is_finished);
        unfinished.iter().try_for_each(|card| self.send_on(shift, card))?;
        if shift.mode == Mode::Once {
            due.truncate(usize::from(!self.moved_any));
        }
        match (due.is_empty(), unfinished.is_empty()) {
            (false, _) => self.play_round(shift, due),
            (true, false) => Ok(Next::Wait(Some(Duration::ZERO))),
            (true, true) => self.rest(shift),
        }
    }

    /// Does what follows a card that another worker has finished, or whose sequel a crash cut short.
    fn send_on(&mut self, shift: &mut Shift, card: &Card) -> Result<()> {
        let mut attempt = || {
            let sequel = if card.meta.is_decided() {
                None
            } else {
                job::rejection_by_review(card)?.or(Some(Sequel::Advance))
            };
            self.conclude(shift, card, sequel.as_ref(), None)
        };
        attempt().or_else(|error| {
            let tips = tips(&shift.factory, &shift.factory.repo.git())?;
            self.holds.add(shift, card, format!("{error:#}"), Retry::Later, tips)
        })
    }

    fn play_round(&mut self, shift: &mut Shift, cards: Vec<Card>) -> Result<Next> {
        let gathering = self.began.and_then(|began| GATHER.checked_sub(began.elapsed()));
        if gathering.is_some()
            && shift.mode != Mode::Once
            && shift.watch.index.cards(State::Running).len() > 0
        {
            return Ok(Next::Wait(gathering));
        }
        self.began = Some(Instant::now());
        if self.busy.is_none() {
            self.busy = shift.factory.board.lock_state(BUSY)?;
        }
        shift.freshen()?;
        let dirs: Vec<_> = cards.iter().map(|card| card.dir.clone()).collect();
        let played = Round::new(self, shift, cards).and_then(|mut round| round.play());
        dirs.iter().for_each(|dir| shift.watch.index.refresh(dir));
        if !self.restarted {
            self.built.clear();
        }
        played.map(|()| Next::Wait(Some(Duration::ZERO)))
    }

    /// With no job to see to.
    fn rest(&mut self, shift: &mut Shift) -> Result<Next> {
        self.busy = None;
        let upstream = self.follow_upstream(shift)?;
        if shift.mode == Mode::Once {
            if !self.moved_any {
                shift.log.info("no job can land; `bop status` says why");
            }
            return Ok(Next::Exit);
        }
        let done = shift.watch.index.cards(State::Done);
        let waiting = done.filter(|card| card.problem.is_some() || card.meta.hold_reason.is_some());
        shift.watch.watch_inside(waiting.map(|card| card.dir.clone()).collect())?;
        Ok(Next::Idle(self.holds.next_look(&shift.watch.index).or(upstream)))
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
