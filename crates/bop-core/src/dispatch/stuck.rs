//! The reasons for which pending cards wait for the user, and when the user hears of them.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::rests::{Rest, Rests};
use crate::shift::{Mode, Shift};

/// A card made by hand is incomplete for a moment, which is nothing to tell the user about.
const SETTLING: Duration = Duration::from_secs(3);
/// Nothing on the board changes when the user installs an agent, or when the day ends.
const BOARD_POLL: Duration = Duration::from_secs(5);

/// A card's id, unless it holds up many, and the reason.
type Reason = (Option<String>, String);

/// Since when each has held.
#[derive(Default)]
pub struct Stuck(HashMap<Reason, Instant>);

impl Stuck {
    /// Tells the user of those of `reasons` that have lasted. Returns when to look again.
    pub fn report(
        &mut self,
        shift: &mut Shift,
        reasons: HashSet<Reason>,
        has_seen_all: bool,
    ) -> Result<Option<Duration>> {
        for ((id, reason), _) in self.0.extract_if(|known, _| !reasons.contains(known)) {
            // Only a look at every card shows that a reason has passed, so that it is news if it comes again.
            if has_seen_all {
                shift.forget(id.as_deref(), &reason);
            }
        }
        // A runner has told of these.
        let rests = Vec::from_iter(Rests::read(&shift.factory.board).current().map(Rest::describe));
        let mut looks = Vec::new();
        for (id, reason) in reasons {
            let since = self.0.entry((id.clone(), reason.clone())).or_insert_with(Instant::now);
            looks.extend(id.is_none().then_some(BOARD_POLL));
            if id.is_some() && since.elapsed() < SETTLING && shift.mode == Mode::Forever {
                looks.push(SETTLING);
            } else if !rests.iter().any(|rest| reason.contains(rest)) {
                shift.needs_user(id.as_deref(), &reason)?;
            }
        }
        Ok(looks.into_iter().min())
    }
}
