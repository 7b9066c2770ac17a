//! The processes that do the work: the two services, a runner, a pod and an adapter.

use std::io::{self, BufReader};
use std::process::ExitCode;
use std::thread;

use anyhow::Result;
use bop_core::dispatch::cluster::{self, pod};
use bop_core::shift::{Log, Mode};
use bop_core::{dispatch, process, serve};
use clap::builder::RangedU64ValueParser;
use serde_json::json;

use crate::ui::{DIM, paint};
use crate::{App, adapter, machine, ui};

#[derive(clap::Args)]
struct Lifetime {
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

impl Lifetime {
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

impl Log for App {
    fn info(&self, line: &str) {
        let said = match self.json {
            true => ui::json_line(&json!({ "at": bop_core::format::now(), "message": line })),
            false => ui::say(format_args!("{} {}", paint(DIM, &ui::clock()), ui::clean(line))),
        };
        // A service goes on when nobody is listening any more.
        said.unwrap_or(());
    }

    fn warn(&self, line: &str) {
        ui::warn(line);
    }
}

impl adapter::Args {
    pub fn run(self, _: &App) -> Result<ExitCode> {
        adapter::run(self)
    }
}

/// Start an agent for each card that is ready
///
/// Agents run detached: stopping the dispatcher stops none of them, and the next one adopts them. `bop run`
/// starts this and the merge gate for you.
#[derive(clap::Args)]
pub struct Dispatcher {
    #[command(flatten)]
    lifetime: Lifetime,
    /// How many agents may run at once [default: max_workers in config.toml]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    max_workers: Option<usize>,
}

impl Dispatcher {
    pub fn run(self, app: &App) -> Result<()> {
        let board = app.board()?;
        // A `bop run` opens the tabs itself.
        if !self.lifetime.attached {
            crate::desktop::zellij::open_tabs(&board);
        }
        serve::dispatcher(&board, &machine()?, self.lifetime.mode(), self.max_workers, app)
    }
}

/// Test finished jobs on top of the target branch, and land those that pass
#[derive(clap::Args)]
pub struct MergeGate {
    #[command(flatten)]
    lifetime: Lifetime,
}

impl MergeGate {
    pub fn run(self, app: &App) -> Result<()> {
        serve::merge_gate(&app.board()?, &machine()?, self.lifetime.mode(), None, app)
    }
}

/// Sees one run through. The dispatcher starts it
#[derive(clap::Args)]
#[command(hide = true)]
pub struct Runner {}

impl Runner {
    pub fn run(self, _: &App) -> Result<()> {
        dispatch::runner::run(serde_json::from_reader(BufReader::new(io::stdin()))?, machine()?)
    }
}

/// Makes a run's attempt in its pod. A Job starts it
#[derive(clap::Args)]
#[command(hide = true)]
pub struct Pod {
    /// The version of bop that the board has
    #[arg(required_unless_present = "answer")]
    board_version: Option<String>,
    /// Answer the board's runner instead
    #[arg(long)]
    answer: bool,
}

impl Pod {
    pub fn run(self, _: &App) -> Result<()> {
        self.board_version.map_or_else(cluster::answer, |version| pod::work(&machine()?, &version))
    }
}
