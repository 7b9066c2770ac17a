//! Looks over the running cards for orphans, and has them reaped.
//!
//! Each is reaped on a thread of its own, as that can take long: its pod may be cut off, or its lock held.

use std::collections::HashMap;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;
use jiff::Timestamp;

use super::{lease, reap};
use crate::board::State;
use crate::board::card::Card;
use crate::board::index::Index;
use crate::factory::Factory;
use crate::process;

/// How often runs are looked at. The end of a runner that this process started is known at once.
pub const PATROL: Duration = Duration::from_secs(1);
/// How long a heartbeat must be seen to stand still. After a sleep every lease is old, and none is dead.
const SILENCE: Duration = Duration::from_secs(12);

#[derive(Default)]
pub struct Patrol {
    pub last: Option<Instant>,
    /// For each running card, its last heartbeat and for how long that has been watched.
    silences: HashMap<String, (Timestamp, Duration)>,
    reapers: Vec<(Card, JoinHandle<Result<bool>>)>,
}

pub struct Orphan {
    pub card: Card,
    /// The heartbeat that has stood still, if its worker lives.
    stale: Option<Timestamp>,
}

impl Patrol {
    pub fn is_reaping(&self) -> bool {
        !self.reapers.is_empty()
    }

    /// Those that are not being reaped yet.
    pub fn orphans(&mut self, factory: &Factory, index: &Index) -> Vec<Orphan> {
        let watched =
            self.last.replace(Instant::now()).map_or(Duration::ZERO, |last| last.elapsed().min(2 * PATROL));
        let (silences, mut orphans) = (std::mem::take(&mut self.silences), Vec::new());
        for card in index.cards(State::Running).filter(|card| card.problem.is_none()) {
            // Reaping reports a lease that cannot even be looked for.
            let lease = lease::live(card).unwrap_or_default();
            if let Some(lease) = &lease {
                let known = silences.get(&card.id).filter(|(beat, _)| *beat == lease.heartbeat_at);
                let silence = known.map_or(Duration::ZERO, |(_, silence)| *silence + watched);
                self.silences.insert(card.id.clone(), (lease.heartbeat_at, silence));
                // On a full disk the heartbeat cannot be written.
                if silence < SILENCE || !lease.is_old() || factory.full_disk().is_some() {
                    continue;
                }
            }
            if self.reapers.iter().all(|(other, _)| other.dir != card.dir) {
                orphans.push(Orphan { card: card.clone(), stale: lease.map(|lease| lease.heartbeat_at) });
            }
        }
        orphans
    }

    /// Reaps `orphans` one after another for as long as `patience` lasts, and the rest side by side. Returns the
    /// cards that have been dealt with since the last call, and whether each was an orphan after all.
    pub fn reap(
        &mut self,
        factory: &Factory,
        orphans: Vec<Orphan>,
        patience: Duration,
    ) -> Result<Vec<(Card, Result<bool>)>> {
        let began = Instant::now();
        for Orphan { card, stale } in orphans {
            let (factory, seen) = (factory.clone(), card.clone());
            let is_orphan = move |card: &Card| {
                Ok(lease::live(card)?.is_none_or(|lease| Some(lease.heartbeat_at) == stale))
            };
            let reaper = thread::spawn(move || reap::reap(&factory, &seen, is_orphan));
            process::wait_until(patience.saturating_sub(began.elapsed()), || Ok(reaper.is_finished()))?;
            self.reapers.push((card, reaper));
        }
        let finished = self.reapers.extract_if(.., |(_, reaper)| reaper.is_finished());
        Ok(finished.map(|(card, reaper)| (card, reaper.join().expect("reaping does not panic"))).collect())
    }
}
