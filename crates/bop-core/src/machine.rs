//! What the library needs to know of the machine and of the program that it is part of.

use std::path::{Path, PathBuf};

/// The platforms part by this and not by `#[cfg]`, so that each compiles the other's code.
pub const IS_MAC: bool = cfg!(target_os = "macos");

/// An adapter that is built into the program, and started as `<program> adapter <name> …`.
#[derive(Clone, Copy, Debug)]
pub struct Builtin {
    pub name: &'static str,
    /// The program that must be on `PATH` for this adapter to work.
    pub program: Option<&'static str>,
    /// Whether a card's model may be passed to it. If not, it uses its own default.
    pub serves: fn(model: &str) -> bool,
    /// Where the agent keeps its own files, given the user's home.
    pub state: fn(home: &Path) -> AgentState,
}

/// The part of the user's home that a confined agent needs.
#[derive(Debug, Default)]
pub struct AgentState {
    /// Folders that it may write to. They are created if missing.
    pub writable: Vec<PathBuf>,
    /// Paths inside those that stay read-only, because they steer or run in later, unconfined sessions.
    pub guarded: Vec<Guarded>,
}

/// A path that an agent may not write. Only what exists can be protected, so a missing one is created.
#[derive(Debug)]
pub enum Guarded {
    Folder(PathBuf),
    /// A file, and content that means the same to the agent as no file.
    File(PathBuf, &'static str),
    /// A folder that the agent needs to write to. On Linux it gets an empty one in its place.
    Replaced(PathBuf),
}

#[derive(Clone, Debug, Default)]
pub struct Machine {
    /// The `bop` executable, which runners and built-in adapters are started from.
    pub program: PathBuf,
    pub home: PathBuf,
    /// The user's cache folder. Workspaces go below it.
    pub cache: PathBuf,
    pub builtins: &'static [Builtin],
}

impl Machine {
    pub fn builtin(&self, name: &str) -> Option<&'static Builtin> {
        self.builtins.iter().find(|builtin| builtin.name == name)
    }

    /// A path as people type it in settings: `~` is the home folder, and a relative one starts at `base`.
    pub fn resolve(&self, base: &Path, path: &Path) -> PathBuf {
        path.strip_prefix("~").map_or_else(|_| base.join(path), |rest| self.home.join(rest))
    }
}
