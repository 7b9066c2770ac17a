//! Jobs that wait in `done/` with a reason, and when each is looked at again.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use indexmap::IndexSet;

use crate::board::card::Card;
use crate::board::index::Index;
use crate::board::journal::Event;
use crate::board::{State, trouble};
use crate::factory::Factory;
use crate::repo::git::{Git, Oid};
use crate::shift::Shift;

/// How often the things that hold a job up are looked at, where no event tells of them.
const POLL: Duration = Duration::from_secs(2);
/// Trying a red target again costs a run of the checks, so the wait doubles between these.
const FIRST_BACKOFF: Duration = Duration::from_secs(15);
const LONGEST_BACKOFF: Duration = Duration::from_secs(600);

/// When a held job is looked at again, apart from when its card or the settings change.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Retry {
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
    /// `None` once its time has come, until the job is held afresh.
    due: Option<Instant>,
    backoff: Duration,
}

/// Where the target and its upstream are.
pub type Tips = (Option<Oid>, Option<Oid>);

pub fn tips(factory: &Factory, git: &Git) -> Result<Tips> {
    let upstream = factory.repo.upstream.as_ref().map(|upstream| git.lookup(upstream)).transpose()?;
    Ok((git.branch(&factory.repo.target)?, upstream.flatten()))
}

/// By card id.
#[derive(Default)]
pub struct Holds(HashMap<String, Hold>);

impl Holds {
    /// Those of `cards` that are not held, or whose hold may have passed.
    pub fn due<'a>(&mut self, factory: &Factory, cards: impl Iterator<Item = &'a Card>) -> Result<Vec<Card>> {
        let has_come = |hold: &Hold| hold.due.is_none_or(|due| due <= Instant::now());
        let later = self.0.values_mut().filter(|hold| hold.retry == Retry::Later && hold.due.is_some());
        let later = Vec::from_iter(later);
        if !later.is_empty() {
            factory.repo.refresh()?;
            let now = tips(factory, &factory.repo.git())?;
            // All at once, as it may take several jobs to turn the target green.
            if later.iter().any(|hold| has_come(hold) || hold.tips != now) {
                later.into_iter().for_each(|hold| hold.due = None);
            }
        }
        let is_due = |card: &&Card| {
            let hold = self.0.get(&card.id).filter(|hold| hold.text == card.text);
            hold.is_none_or(|hold| hold.retry != Retry::OnEdit && has_come(hold))
        };
        Ok(cards.filter(is_due).cloned().collect())
    }

    /// Forgets the jobs that have left. Returns when to look at the others, if no event would tell of a change.
    pub fn next_look(&mut self, index: &Index) -> Option<Duration> {
        self.0.retain(|id, _| index.with_id(id).any(|card| card.state == State::Done));
        self.0.values().any(|hold| hold.retry != Retry::OnEdit).then_some(POLL)
    }

    /// Leaves a job in `done/` with a reason. The user hears of each reason once, however many jobs it holds.
    pub fn add(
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
                let causes = IndexSet::from([reason.clone(), format!("{error:#}")]);
                trouble::note(board, seen, &Vec::from_iter(causes).join("; ")).map(|()| seen.clone())?
            }
        };
        if seen.meta.hold_reason.as_ref() != Some(&reason) || !self.0.contains_key(&card.id) {
            shift.log.info(&format!("{}: waits: {reason}", card.job()));
        }
        if !known {
            shift.factory.record(Event::NeedsUser { id: Some(card.job().to_owned()), reason })?;
        }
        let last = self.0.get(&card.id).filter(|hold| hold.retry == Retry::Later);
        let backoff = if retry == Retry::Later {
            last.map_or(FIRST_BACKOFF, |hold| LONGEST_BACKOFF.min(2 * hold.backoff))
        } else {
            POLL
        };
        self.0.insert(
            card.id.clone(),
            Hold { retry, text: card.text.clone(), tips, due: Some(Instant::now() + backoff), backoff },
        );
        shift.watch.index.refresh(&card.dir);
        Ok(())
    }
}
