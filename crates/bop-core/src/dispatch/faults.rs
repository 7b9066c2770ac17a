//! The dispatcher's own errors with single cards, such as a folder that it may not write to, and when each is
//! tried again.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use crate::board::card::Card;
use crate::board::trouble;
use crate::shift::Shift;

pub const RETRY: Duration = Duration::from_secs(1);
/// After this many in a row, the user is told, and the dispatcher no longer waits for the card.
const MAX_FAULTS: u32 = 3;

/// By card id.
#[derive(Default)]
pub struct Faults(HashMap<String, Fault>);

struct Fault {
    reason: String,
    count: u32,
    retry_at: Instant,
}

impl Faults {
    pub fn blame(&mut self, shift: &mut Shift, card: &Card, reason: &str) -> Result<()> {
        let last = self.0.remove(&card.id);
        if last.as_ref().is_none_or(|last| last.reason != reason) {
            shift.log.warn(&format!("{}: {reason}", card.id));
        }
        // A full disk passes, however long that takes.
        let count =
            if shift.factory.full_disk().is_some() { 0 } else { last.map_or(0, |last| last.count) + 1 };
        let retry_at = Instant::now() + RETRY * count.clamp(1, 30);
        self.0.insert(card.id.clone(), Fault { reason: reason.to_owned(), count, retry_at });
        if count >= MAX_FAULTS {
            trouble::note(&shift.factory.board, card, reason)?;
            shift.needs_user(Some(&card.id), reason)?;
        }
        Ok(())
    }

    pub fn absolve(&mut self, shift: &Shift, card: &Card) -> Result<()> {
        self.0.remove(&card.id);
        trouble::clear(&shift.factory.board, &card.id)
    }

    pub fn is_backing_off(&self, card: &Card) -> bool {
        self.0.get(&card.id).is_some_and(|fault| fault.retry_at > Instant::now())
    }

    /// Fails if any is left.
    pub fn verdict(&self) -> Result<()> {
        self.0.iter().try_for_each(|(id, fault)| bail!("{id}: {}", fault.reason))
    }
}
