//! The processes that do the work: the two services, a runner and a pod.

use std::io::{self, BufReader};
use std::num::NonZeroUsize;
use std::thread;

use anyhow::Result;
use bop_core::dispatch::cluster::pod;
use bop_core::shift::Mode;
use bop_core::{dispatch, process, serve};

use crate::ui::ServiceLog;
use crate::{App, machine};

#[derive(clap::Args)]
struct Duration {
    /// Take one card, see it through, and exit
    #[arg(long, conflicts_with = "drain")]
    once: bool,
    /// Exit when nothing more can move
    #[arg(long)]
    drain: bool,
    /// Stop when standard input closes, as it does when the `bop run` that started this ends
    #[arg(long, hide = true)]
    attached: bool,
}

impl Duration {
    fn mode(&self) -> Mode {
        if self.attached {
            thread::spawn(|| {
                io::copy(&mut io::stdin(), &mut io::sink()).map(|_| process::terminate(std::process::id()))
            });
        }
        match self {
            Self { once: true, .. } => Mode::Once,
            Self { attached: true, .. } => Mode::Attended,
            Self { drain: true, .. } => Mode::Drain,
            _ => Mode::Forever,
        }
    }
}

/// Start an agent for each card that is ready
///
/// Agents run detached: stopping the dispatcher stops none of them, and the next one adopts them. `bop run`
/// starts this and the merge gate for you.
#[derive(clap::Args)]
pub struct Dispatcher {
    #[command(flatten)]
    duration: Duration,
    /// How many agents may run at once [default: max_workers in config.toml]
    #[arg(long, value_name = "N")]
    max_workers: Option<NonZeroUsize>,
}

impl Dispatcher {
    pub fn run(self, app: &App) -> Result<()> {
        let board = app.board()?;
        // A `bop run` opens the tabs itself.
        if !self.duration.attached {
            crate::desktop::zellij::open_tabs(&board);
        }
        serve::dispatcher(
            &board,
            &machine()?,
            self.duration.mode(),
            self.max_workers.map(usize::from),
            &ServiceLog,
        )
    }
}

/// Test finished jobs on top of the target branch, and land those that pass
#[derive(clap::Args)]
pub struct MergeGate {
    #[command(flatten)]
    duration: Duration,
}

impl MergeGate {
    pub fn run(self, app: &App) -> Result<()> {
        serve::merge_gate(&app.board()?, &machine()?, self.duration.mode(), None, &ServiceLog)
    }
}

pub fn runner() -> Result<()> {
    dispatch::runner::run(serde_json::from_reader(BufReader::new(io::stdin()))?, machine()?)
}

/// Makes a run's attempt in its pod. A Job starts it
#[derive(clap::Args)]
pub struct Pod {
    /// The version of bop that the board has
    #[arg(required_unless_present = "answer")]
    board_version: Option<String>,
    /// Answer the board's runner instead
    #[arg(long)]
    answer: bool,
}

impl Pod {
    pub fn run(self) -> Result<()> {
        self.board_version.map_or_else(pod::answer, |version| pod::work(&machine()?, &version))
    }
}
