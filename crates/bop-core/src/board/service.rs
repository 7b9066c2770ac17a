//! The locks that allow one dispatcher and one merge gate on a board.
//!
//! The lock is a folder, made by `mkdir`, with `owner.json` in it. bop also holds a `flock` on the folder, so
//! the kernel says whether its owner lives. Contenders take turns under a `flock` on `.locks/`, so only one
//! of them reclaims a dead owner's lock.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize};

use super::Board;
use crate::disk::{self, Flock};
use crate::{format, process};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    Dispatcher,
    MergeGate,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Owner {
    pub pid: u32,
    #[serde(default, deserialize_with = "time_if_any")]
    pid_start_time: Option<Timestamp>,
    #[serde(default, deserialize_with = "time_if_any")]
    started_at: Option<Timestamp>,
    host: Option<String>,
    /// Whether the owner holds a `flock` on the folder while it lives.
    #[serde(default)]
    flock: bool,
}

/// An owner that gives its times in another form has the lock all the same.
fn time_if_any<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Timestamp>, D::Error> {
    Ok(serde_json::from_value(Deserialize::deserialize(deserializer)?).ok())
}

impl Service {
    pub const ALL: [Self; 2] = [Self::Dispatcher, Self::MergeGate];

    /// Also the name of its command.
    pub fn name(self) -> &'static str {
        match self {
            Self::Dispatcher => "dispatcher",
            Self::MergeGate => "merge-gate",
        }
    }

    pub fn lock_dir(self, board: &Board) -> PathBuf {
        board.dir().join(format!(".locks/{}.lock", self.name()))
    }

    /// The live owner of the service's lock.
    pub fn owner(self, board: &Board) -> Result<Option<Owner>> {
        let dir = self.lock_dir(board);
        // A file that cannot be read names no owner.
        let Some(owner) = disk::read_cache::<Owner>(&dir.join("owner.json")) else { return Ok(None) };
        let alive = if owner.flock {
            Flock::is_held(&dir)?
        } else if owner.host.as_ref().is_some_and(|host| *host != process::host_name()) {
            true
        } else if let Some(started) = owner.pid_start_time {
            process::is_alive(owner.pid, started)
        } else {
            // A process that started after the lock was taken has only inherited the pid.
            process::start_time(owner.pid)
                .is_some_and(|started| owner.started_at.is_none_or(|taken| started <= taken))
        };
        Ok(alive.then_some(owner))
    }

    pub fn lock(self, board: &Board) -> Result<ServiceLock> {
        let (locks, dir) = (board.dir().join(".locks"), self.lock_dir(board));
        fs_err::create_dir_all(&locks)?;
        let _turn = Flock::wait(&locks)?;
        if let Some(Owner { pid, host, .. }) = self.owner(board)? {
            match host.filter(|host| *host != process::host_name()) {
                Some(host) => bail!(
                    "a {self} on {host} has this board (pid {pid}); if it is gone, delete {}",
                    dir.display()
                ),
                None => bail!("a {self} is already running on this board (pid {pid}); `bop run` watches it"),
            }
        }
        let held = || format!("a {self} is already running on this board");
        anyhow::ensure!(!Flock::is_held(&dir)?, held());
        let reclaimed = dir.exists();
        if !reclaimed {
            fs_err::create_dir(&dir)?;
        }
        let flock = Flock::try_take(&dir)?.with_context(held)?;
        let pid = std::process::id();
        let owner = Owner {
            pid,
            pid_start_time: process::start_time(pid),
            started_at: Some(format::now()),
            host: Some(process::host_name()),
            flock: true,
        };
        disk::write_unsynced(&dir.join("owner.json"), disk::json(&owner)?)?;
        Ok(ServiceLock { dir, reclaimed, flock })
    }
}

impl fmt::Display for Service {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(&self.name().replace('-', " "))
    }
}

#[derive(Debug)]
pub struct ServiceLock {
    dir: PathBuf,
    /// Whether the last owner died with the lock.
    pub reclaimed: bool,
    flock: Flock,
}

impl ServiceLock {
    /// Whether it is still where others look for it. `git clean -x` deletes it, and it moves with the board.
    pub fn is_in_place(&self) -> Result<bool> {
        self.flock.is_at(&self.dir)
    }

    /// Gives the lock up. One that is only dropped is left for the next owner to reclaim.
    pub fn release(self) -> Result<()> {
        let _turn = Flock::wait(self.dir.parent().unwrap_or(Path::new(".")))?;
        if self.is_in_place()? { disk::remove(&self.dir) } else { Ok(()) }
    }
}
