//! All that the dispatcher, a runner and the gate work with, and the loop that the two services share.

use std::collections::HashSet;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::board::index::Index;
use crate::board::journal::{self, Event};
use crate::board::service::{Mode, Service};
use crate::board::watch::Watch;
use crate::board::{Board, Settings};
use crate::machine::Machine;
use crate::repo::{self, Repo};
use crate::workspace::Pool;
use crate::workspace::sandbox::Confinement;
use crate::{disk, dispatch, gate};

/// How long git's settings are trusted before they are read again.
const REPO_LIFETIME: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(1);
/// How long a service that is meant to end waits for trouble to pass, such as settings that are stashed.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Factory {
    pub board: Board,
    pub settings: Settings,
    pub repo: Repo,
    pub confinement: Confinement,
    pub pool: Pool,
}

impl Factory {
    pub fn open(board: &Board, machine: &Machine) -> Result<Self> {
        let settings = board.settings()?;
        let (repo, confinement) = thread::scope(|scope| {
            let probe = scope.spawn(|| Confinement::probe(&settings.config.sandbox));
            (Repo::open(board, &settings.config), probe.join().expect("probing does not panic"))
        });
        let repo = repo?;
        let pool = Pool::of(machine, board, &repo)?;
        Ok(Self { board: board.clone(), settings, repo, confinement, pool })
    }

    pub fn record(&self, event: Event) -> Result<()> {
        journal::record(&self.board, &self.settings.config, event)
    }

    /// Why nothing should be started, if a disk is full. What fails then is not the card's fault.
    pub fn full_disk(&self) -> Option<String> {
        let full = [self.board.dir(), &self.repo.at.git_dir, self.pool.dir()]
            .into_iter()
            .find(|path| disk::is_full(path))?;
        Some(format!("the disk that holds {} is full; work resumes when there is room", full.display()))
    }

    /// Whether a service has anything to do, now or after a cooldown.
    pub fn has_work(&self, service: Service, machine: &Machine, index: &Index) -> Result<bool> {
        match service {
            Service::Dispatcher => dispatch::has_work(self, machine, index),
            Service::MergeGate => Ok(gate::has_work(index)),
        }
    }
}

/// Where a service says what it does. `warn` is for what went wrong.
pub trait Log {
    fn info(&self, line: &str);
    fn warn(&self, line: &str);
}

/// What a service has at hand during one tick.
pub struct Shift<'a> {
    pub machine: &'a Machine,
    pub mode: Mode,
    pub log: &'a dyn Log,
    pub watch: Watch,
    pub factory: Factory,
    opened: Instant,
    said: HashSet<String>,
}

/// What a tick asks for.
pub enum Next {
    /// Another tick when something changes, or after this long.
    Wait(Option<Duration>),
    /// As `Wait`, and the service has nothing of its own to do.
    Idle(Option<Duration>),
    Exit,
}

impl Shift<'_> {
    /// Reads the repository afresh if what is known of it is old. An idle service never calls this.
    pub fn freshen(&mut self) -> Result<()> {
        if self.opened.elapsed() > REPO_LIFETIME { self.reopen() } else { Ok(()) }
    }

    fn reopen(&mut self) -> Result<()> {
        self.factory = Factory::open(&self.factory.board, self.machine)?;
        self.factory.pool.seed(&self.factory.repo)?;
        self.opened = Instant::now();
        Ok(())
    }

    fn reload_settings(&mut self) -> Result<()> {
        let settings = self.factory.board.settings()?;
        self.factory.board.remember_config()?;
        let changed = settings.config != self.factory.settings.config;
        if changed {
            self.reopen()?;
        } else {
            self.factory.settings = settings;
        }
        Ok(())
    }

    /// Whether this is the first time that the service has `line` to say.
    pub fn is_news(&mut self, line: &str) -> bool {
        self.said.insert(line.to_owned())
    }

    /// Tells the user, once, of something that only they can put right.
    pub fn needs_user(&mut self, id: Option<&str>, reason: &str) -> Result<()> {
        let line = id.map_or(reason.to_owned(), |id| format!("{id}: {reason}"));
        if self.is_news(&line) {
            self.log.info(&line);
            self.factory.record(Event::NeedsUser { id: id.map(String::from), reason: reason.to_owned() })?;
        }
        Ok(())
    }

    /// Whether neither this service nor a live one beside it can move a card.
    fn is_drained(&mut self, service: Service) -> Result<bool> {
        let (factory, machine) = (&self.factory, self.machine);
        self.watch.confirm(|index| {
            for other in Service::ALL {
                if (other == service || other.owner(&factory.board)?.is_some())
                    && factory.has_work(other, machine, index)?
                {
                    return Ok(false);
                }
            }
            Ok(true)
        })
    }
}

/// Holds the service's lock and calls `tick` whenever the board changes. `tick` is told at first whether the
/// last owner died.
pub fn serve(
    service: Service,
    (board, machine): (&Board, &Machine),
    mode: Mode,
    log: &dyn Log,
    tick: impl FnMut(&mut Shift, bool) -> Result<Next>,
) -> Result<()> {
    // The watch comes first, so that a signal never finds the lock held and no handler in place.
    let watch = Watch::start(board)?;
    let lock = service.lock(board)?;
    let served =
        Shift::begin(watch, machine, mode, log).and_then(|shift| shift.work(service, lock.reclaimed, tick));
    served.and(lock.release())
}

impl<'a> Shift<'a> {
    fn begin(mut watch: Watch, machine: &'a Machine, mode: Mode, log: &'a dyn Log) -> Result<Self> {
        let (board, mut said) = (watch.index.board.clone(), HashSet::new());
        while let (Mode::Forever, Err(error), false) = (mode, board.settings(), watch.stopping) {
            if said.insert(format!("{error:#}")) {
                log.warn(&format!("{error:#}"));
            }
            watch.wait(None)?;
        }
        repo::check_git()?;
        let factory = Factory::open(&board, machine)?;
        factory.pool.seed(&factory.repo)?;
        Ok(Self { machine, mode, log, watch, factory, opened: Instant::now(), said })
    }

    /// Trouble is reported once and waited out, as it is mostly the user's passing doing.
    fn work(
        mut self,
        service: Service,
        mut after_death: bool,
        mut tick: impl FnMut(&mut Shift, bool) -> Result<Next>,
    ) -> Result<()> {
        let drains = matches!(self.mode, Mode::Drain | Mode::Attended);
        let mut trouble: Option<(Instant, String)> = None;
        while !self.watch.stopping {
            let patience = match self.reload_settings().and_then(|()| tick(&mut self, after_death)) {
                Ok(Next::Exit) => break,
                Ok(Next::Idle(_)) if drains && self.is_drained(service)? => break,
                Ok(next @ (Next::Wait(patience) | Next::Idle(patience))) => {
                    (after_death, trouble) = (false, None);
                    // Nothing signals the end of a service that is killed, so one that waits on the other looks.
                    patience.or((drains && matches!(next, Next::Idle(_))).then_some(RETRY))
                }
                Err(error) => {
                    let (since, known) = trouble.get_or_insert((Instant::now(), String::new()));
                    if matches!(self.mode, Mode::Once | Mode::Drain) && since.elapsed() > PATIENCE {
                        return Err(error);
                    }
                    if *known != format!("{error:#}") {
                        *known = format!("{error:#}");
                        self.complain(known);
                    }
                    Some(RETRY)
                }
            };
            self.watch.wait(patience)?;
        }
        Ok(())
    }

    fn complain(&self, reason: &str) {
        self.log.warn(reason);
        if let Err(error) = self.factory.record(Event::NeedsUser { id: None, reason: reason.to_owned() }) {
            self.log.warn(&format!("{error:#}"));
        }
    }
}
