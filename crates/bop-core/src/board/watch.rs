//! Keeps an [`Index`] in step with the board, and sleeps until something changes.
//!
//! File events are hints: each only says which folder to read again. Where they are lost, as on a network
//! filesystem, a slow rescan finds the change.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use notify::{EventKindMask, RecommendedWatcher, RecursiveMode, Watcher as _};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::index::Index;
use super::{Board, State};
use crate::machine::IS_MAC;

/// Beside the teams and the states.
const ALSO_WATCHED: [&str; 2] = ["stages", ".locks"];
const RESCAN: Duration = Duration::from_secs(30);
/// While files keep changing, they are read this often at most.
const PACE: Duration = Duration::from_millis(30);
/// Watches are a scarce resource of the user's. Cards past this many are left to the rescan.
const MAX_WATCHED_CARDS: usize = 512;

enum Wake {
    Files(notify::Result<notify::Event>),
    Stop,
    Nudge,
}

/// Wakes a [`Watch`] from another thread.
#[derive(Clone)]
pub struct Waker(Sender<Wake>);

impl Waker {
    /// Returns whether anyone still listens.
    pub fn wake(&self) -> bool {
        self.0.send(Wake::Nudge).is_ok()
    }
}

pub struct Watch {
    pub index: Index,
    /// Whether a signal has asked this process to stop.
    pub stopping: bool,
    watcher: RecommendedWatcher,
    sender: Sender<Wake>,
    wakes: Receiver<Wake>,
    /// Cards whose insides are watched, because an edit there may let them move.
    watched_cards: HashSet<PathBuf>,
    rescanned: Instant,
    /// Events are gathered until then.
    quiet_until: Instant,
}

impl Watch {
    pub fn start(board: &Board) -> Result<Self> {
        if IS_MAC {
            allow_more_watches()?;
        }
        let (sender, wakes) = mpsc::channel();
        let (files, stops) = (sender.clone(), sender.clone());
        // The default mask includes opens, with which a scan would wake itself.
        let config = notify::Config::default().with_event_kinds(EventKindMask::CORE);
        let handler = move |event| files.send(Wake::Files(event)).unwrap_or(());
        let mut watcher = RecommendedWatcher::new(handler, config).context("cannot watch the board")?;
        let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP])?;
        thread::spawn(move || signals.forever().try_for_each(|_| stops.send(Wake::Stop)).is_ok());
        watch_folders(&mut watcher, board)?;
        let index = Index::read(board)?;
        Ok(Self {
            index,
            stopping: false,
            watcher,
            sender,
            wakes,
            watched_cards: HashSet::new(),
            rescanned: Instant::now(),
            quiet_until: Instant::now(),
        })
    }

    pub fn waker(&self) -> Waker {
        Waker(self.sender.clone())
    }

    /// Reads the whole board again.
    pub fn rescan(&mut self) -> Result<()> {
        self.index.board.check_in_place()?;
        watch_folders(&mut self.watcher, &self.index.board)?;
        self.index = Index::read(&self.index.board)?;
        self.rescanned = Instant::now();
        Ok(())
    }

    /// Whether `holds` is true of the board as it is now. Events lag, and one scan can miss a card that moves
    /// back, so it takes two fresh scans to be sure.
    pub fn confirm(&mut self, mut holds: impl FnMut(&Index) -> Result<bool>) -> Result<bool> {
        for _ in 0..2 {
            if !holds(&self.index)? {
                return Ok(false);
            }
            self.rescan()?;
        }
        holds(&self.index)
    }

    /// Watches inside exactly these cards from now on.
    pub fn watch_inside(&mut self, cards: Vec<PathBuf>) -> Result<()> {
        let wanted: HashSet<_> = cards.into_iter().take(MAX_WATCHED_CARDS).collect();
        for dir in self.watched_cards.difference(&wanted) {
            // The watch went with the folder if that has moved, which is all that can go wrong.
            self.watcher.unwatch(dir).unwrap_or(());
        }
        for dir in wanted.difference(&self.watched_cards) {
            // A card that cannot be watched is left to the rescan.
            watch(&mut self.watcher, dir).unwrap_or(());
            // It may have changed since it was read.
            self.sender.send(Wake::Files(Ok(notify::Event::default().add_path(dir.clone()))))?;
        }
        self.watched_cards = wanted;
        Ok(())
    }

    /// Sleeps until something changes, or for `patience` at most. Returns whether a card may have changed.
    pub fn wait(&mut self, patience: Option<Duration>) -> Result<bool> {
        let until_rescan = RESCAN.saturating_sub(self.rescanned.elapsed());
        let deadline = Instant::now() + patience.map_or(until_rescan, |patience| patience.min(until_rescan));
        let (mut wakes, mut until) = (Vec::new(), deadline);
        while let Ok(wake) = self.wakes.recv_timeout(until.saturating_duration_since(Instant::now())) {
            until = if matches!(wake, Wake::Files(_)) { until.min(self.quiet_until) } else { Instant::now() };
            wakes.push(wake);
        }
        let mut rescan = self.rescanned.elapsed() >= RESCAN;
        let mut changed = BTreeSet::new();
        for wake in wakes {
            match wake {
                Wake::Stop => self.stopping = true,
                Wake::Nudge => {}
                Wake::Files(Ok(event)) if !event.need_rescan() => {
                    for path in &event.paths {
                        match classify(&self.index.board, path) {
                            Change::Card(dir) => _ = changed.insert(dir),
                            Change::Layout => rescan = true,
                            Change::Other => {}
                        }
                    }
                }
                Wake::Files(_) => rescan = true,
            }
        }
        if rescan {
            return self.rescan().map(|()| true);
        }
        changed.iter().for_each(|dir| self.index.refresh(dir));
        if !changed.is_empty() {
            self.quiet_until = Instant::now() + PACE;
        }
        Ok(!changed.is_empty())
    }
}

enum Change {
    Card(PathBuf),
    /// A folder that is watched came or went.
    Layout,
    Other,
}

fn classify(board: &Board, path: &Path) -> Change {
    let is_watched = |name: &str| ALSO_WATCHED.contains(&name) || super::check_team(name).is_ok();
    let parts: Vec<_> =
        path.strip_prefix(board.dir()).into_iter().flatten().map(|part| part.to_string_lossy()).collect();
    match parts.iter().take(2).position(|part| State::named(part).is_some()) {
        Some(state) if state + 1 < parts.len() => {
            Change::Card(path.ancestors().nth(parts.len() - state - 2).unwrap_or(path).to_owned())
        }
        Some(_) => Change::Layout,
        None if parts.len() == 1 && is_watched(&parts[0]) && !path.is_file() => Change::Layout,
        None => Change::Other,
    }
}

/// FSEvents allows a path for every twelve files that a process may open, which by default is 21 paths.
fn allow_more_watches() -> Result<()> {
    const OPEN_MAX: u64 = 10_240;
    let limit = getrlimit(Resource::Nofile);
    let wanted = limit.maximum.map_or(OPEN_MAX, |maximum| maximum.min(OPEN_MAX));
    Ok(setrlimit(Resource::Nofile, Rlimit { current: limit.current.map(|now| now.max(wanted)), ..limit })?)
}

fn watch_folders(watcher: &mut RecommendedWatcher, board: &Board) -> Result<()> {
    // Each level is watched before it is listed, so nothing made in between is missed.
    watch(watcher, board.dir())?;
    let teams = board.teams()?.into_iter().flatten();
    let others = ALSO_WATCHED.map(String::from);
    teams.chain(others).try_for_each(|name| watch(watcher, &board.dir().join(name)))?;
    board.state_dirs(&State::ALL)?.iter().try_for_each(|dir| watch(watcher, dir))
}

fn watch(watcher: &mut RecommendedWatcher, dir: &Path) -> Result<()> {
    match watcher.watch(dir, RecursiveMode::NonRecursive) {
        // If it is made later, the watch on the folder above tells.
        Err(error) if matches!(error.kind, notify::ErrorKind::PathNotFound) || !dir.exists() => Ok(()),
        other => other.with_context(|| format!("cannot watch {}", dir.display())),
    }
}
