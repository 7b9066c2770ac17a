//! Runs a command in a workspace within its limits: an agent, a line of set-up, or a check.

use std::path::Path;
use std::process::{Command, ExitStatus};
use std::thread;
use std::time::{Duration, SystemTime};

use anyhow::Result;

use super::sandbox::Access;
use super::{Workspace, changed_at};
use crate::confinement::Confinement;
use crate::disk::{self, MIB};
use crate::format::meta::Outcome;
use crate::process::Tree;

const TICK: Duration = Duration::from_millis(50);

/// Why a command was ended early, in words that follow its name.
pub type Stop = (Outcome, String);

impl Workspace<'_> {
    /// Runs a line of shell, with all its output going to `log`.
    pub fn run_line(
        &self,
        line: &str,
        log: &Path,
        interruption: impl FnMut() -> Result<Option<Stop>>,
    ) -> Result<Result<ExitStatus, Stop>> {
        let access = Access { writable: vec![log.to_owned()], ..Access::default() };
        let output = disk::append_to(log)?;
        let mut command = self.command(Path::new("/bin/sh"), &access)?;
        command.args(["-c", line]).stdout(output.try_clone()?).stderr(output);
        let limit = Duration::from_secs(self.factory.settings.config.timeout_seconds.get());
        self.supervise(&mut command, limit, &[log], interruption)
    }

    /// Runs a [`Self::command`] until it exits, passes `limit`, or adds more than `max_log_mb` to `logs`.
    /// `interruption` is asked at every tick, and may end it too.
    pub fn supervise(
        &self,
        command: &mut Command,
        limit: Duration,
        logs: &[&Path],
        mut interruption: impl FnMut() -> Result<Option<Stop>>,
    ) -> Result<Result<ExitStatus, Stop>> {
        let max_log_mb = self.factory.settings.config.max_log_mb.get();
        let logged = || logs.iter().map(|log| disk::size(log)).sum::<Result<u64>>();
        let log_limit = logged()?.saturating_add(max_log_mb.saturating_mul(MIB));
        if let Some(early) = interruption()? {
            return Ok(Err(early));
        }
        self.let_clock_tick()?;
        let tree = Tree::spawn(command, matches!(self.factory.confinement, Confinement::Bubblewrap(_)))?;
        tree.supervise(TICK, |elapsed| {
            Ok(if let Some(stop) = interruption()? {
                Some(stop)
            } else if elapsed >= limit {
                Some((
                    Outcome::Timeout,
                    format!("timed out after {} s (timeout_seconds in config.toml)", limit.as_secs()),
                ))
            } else if logged()? > log_limit {
                Some((
                    Outcome::Failed,
                    format!("was stopped, as its logs passed max_log_mb ({max_log_mb} MiB)"),
                ))
            } else {
                None
            })
        })
    }

    /// Waits until the filesystem's clock has moved on since the checkout, so that any change to a file
    /// shows in its time.
    fn let_clock_tick(&self) -> Result<()> {
        let checked_out = changed_at(&self.slot.dir.join("index"));
        // A clock that was set back would take as long to catch up.
        for _ in 0..3000 {
            self.slot.lock.folder().set_modified(SystemTime::now())?;
            if changed_at(&self.slot.dir) > checked_out {
                break;
            }
            thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }
}
