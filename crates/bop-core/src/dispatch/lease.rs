//! Who runs a card in `running/`, and whether they are still there.
//!
//! A runner holds a `flock` on the card's `logs/` for as long as it lives, so the kernel answers for it. A
//! worker of another make has only its lease, so its pid and start time are looked up.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::board::card::Card;
use crate::disk::{self, Flock};
use crate::{format, process};

pub const HEARTBEAT: Duration = Duration::from_secs(5);
pub const STALE_AFTER: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Lease {
    pub run_id: String,
    pub pid: u32,
    pub pid_start_time: Timestamp,
    pub started_at: Timestamp,
    pub heartbeat_at: Timestamp,
    pub host: String,
}

impl Lease {
    pub fn for_this_process(run_id: &str) -> Self {
        let (pid, now) = (std::process::id(), format::now());
        let pid_start_time = process::start_time(pid).unwrap_or(now);
        Self {
            run_id: run_id.into(),
            pid,
            pid_start_time,
            started_at: now,
            heartbeat_at: now,
            host: process::host_name(),
        }
    }

    /// A lease that cannot be read is no lease.
    pub fn of(card: &Card) -> Option<Self> {
        disk::read_cache(&card.logs().join("lease.json"))
    }

    pub fn beat(&mut self, card: &Card) -> Result<()> {
        self.heartbeat_at = format::now();
        disk::write_unsynced(&card.logs().join("lease.json"), disk::json(self)?)
    }

    pub fn is_here(&self) -> bool {
        self.host == process::host_name()
    }

    /// One from the future is by another clock, and says as little.
    pub fn is_old(&self) -> bool {
        format::now().duration_since(self.heartbeat_at).unsigned_abs() > STALE_AFTER
    }
}

/// The lease of a card whose worker lives. Of one on another host, only its heartbeat can tell.
pub fn live(card: &Card) -> Result<Option<Lease>> {
    let held = Flock::is_held(&card.logs())?;
    Ok(Lease::of(card)
        .filter(|lease| held || !lease.is_here() || process::is_alive(lease.pid, lease.pid_start_time)))
}
