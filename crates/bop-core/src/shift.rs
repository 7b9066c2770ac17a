//! What the dispatcher and the gate each have at hand while they serve.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::board::journal::Event;
use crate::board::watch::Watch;
use crate::factory::Factory;
use crate::machine::Machine;
use crate::repo;

/// How long git's settings are trusted before they are read again.
const REPO_LIFETIME: Duration = Duration::from_secs(10);

/// How long a service goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Forever,
    /// One card, seen through.
    Once,
    /// Until nothing more can move.
    Drain,
    /// The same for a `bop run`, whose user sees any trouble and can stop it, so trouble is waited out.
    Attended,
}

/// Where a service says what it does. `warn` is for what went wrong.
pub trait Log {
    fn info(&self, line: &str);
    fn warn(&self, line: &str);
}

/// What a service has at hand during one tick.
pub struct Shift<'a> {
    pub mode: Mode,
    pub log: &'a dyn Log,
    pub watch: Watch,
    pub factory: Factory,
    /// Whether the service's last owner died, until a tick has gone through.
    pub after_death: bool,
    opened: Instant,
    told: HashSet<(Option<String>, String)>,
}

/// What a tick asks for.
pub enum Next {
    /// Another tick when something changes, or after this long.
    Wait(Option<Duration>),
    /// As `Wait`, and the service has nothing of its own to do.
    Idle(Option<Duration>),
    Exit,
}

impl<'a> Shift<'a> {
    /// A service that is to go on for ever waits for settings that it can read.
    pub(crate) fn begin(mut watch: Watch, machine: &Machine, mode: Mode, log: &'a dyn Log) -> Result<Self> {
        let (board, mut said) = (watch.index.board.clone(), HashSet::new());
        while let (Mode::Forever, Err(error), false) = (mode, board.settings(), watch.stopping) {
            if said.insert(format!("{error:#}")) {
                log.warn(&format!("{error:#}"));
            }
            watch.wait(None)?;
        }
        repo::check_git()?;
        let factory = Factory::open(&board, machine)?;
        factory.pool.register(&board)?;
        factory.pool.seed(&factory.repo)?;
        Ok(Self {
            mode,
            log,
            watch,
            factory,
            after_death: false,
            opened: Instant::now(),
            told: HashSet::new(),
        })
    }

    /// Reads the repository afresh if what is known of it is old. An idle service never calls this.
    pub fn freshen(&mut self) -> Result<()> {
        if self.opened.elapsed() > REPO_LIFETIME { self.reopen() } else { Ok(()) }
    }

    fn reopen(&mut self) -> Result<()> {
        self.factory = Factory::open(&self.factory.board, &self.factory.machine)?;
        self.factory.pool.seed(&self.factory.repo)?;
        self.opened = Instant::now();
        Ok(())
    }

    pub(crate) fn reload_settings(&mut self) -> Result<()> {
        let settings = self.factory.board.settings()?;
        self.factory.board.remember_config()?;
        if settings.config != self.factory.settings.config {
            self.reopen()?;
        } else {
            self.factory.settings = settings;
        }
        Ok(())
    }

    /// Tells the user, once, of something that only they can put right.
    pub fn needs_user(&mut self, id: Option<&str>, reason: &str) -> Result<()> {
        if self.told.insert((id.map(String::from), reason.to_owned())) {
            self.log.info(&id.map_or(reason.to_owned(), |id| format!("{id}: {reason}")));
            self.factory.record(Event::NeedsUser { id: id.map(String::from), reason: reason.to_owned() })?;
        }
        Ok(())
    }

    pub fn forget(&mut self, id: Option<&str>, reason: &str) {
        self.told.remove(&(id.map(String::from), reason.to_owned()));
    }
}
