//! The `bop` program: its commands, its views and its built-in adapters.

mod adapter;
mod collector;
mod commands;
mod deal;
mod desktop;
#[cfg(test)]
mod generated;
mod print;
mod ui;
mod views;
mod web;

use std::env;
use std::path::{self, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use bop_core::board::{Board, lineage};
use bop_core::factory::Factory;
use bop_core::machine::Machine;
use clap::Parser;

/// Takes a backlog of task cards to tested commits on your main branch.
///
/// A card is a folder under .cards/. Coding agents work on it in stages, and a merge gate lands only what
/// passes your checks.
#[derive(Parser)]
#[command(
    name = "bop",
    version,
    max_term_width = 110,
    after_help = "Start here:\n  bop demo                 watch a scripted factory, at no cost\n  \
                  bop run \"fix the login\"  from a goal to a tested commit"
)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
    #[command(flatten)]
    app: App,
}

/// What every command is told.
#[derive(clap::Args)]
#[command(next_help_heading = "Options for every command")]
pub struct App {
    /// The board [default: the nearest .cards folder, here or above]
    #[arg(long, global = true, env = "BOP_CARDS_DIR", value_name = "DIR", hide_env_values = true)]
    cards_dir: Option<PathBuf>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

impl App {
    fn find_board(&self) -> Result<Option<Board>> {
        match &self.cards_dir {
            Some(dir) => Board::at(dir).map(Some),
            None => Board::find(&env::current_dir()?),
        }
    }

    fn board(&self) -> Result<Board> {
        self.find_board()?
            .context("there is no board here or above; run `bop init` in your repository to make one")
    }

    fn factory(&self) -> Result<Factory> {
        Factory::open(&self.board()?, &machine()?)
    }
}

fn machine() -> Result<Machine> {
    let home = env::home_dir().context("there is no home folder; set HOME")?;
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|cache| cache.is_absolute());
    let cache = path::absolute(cache.unwrap_or(home.join(".cache")))?;
    Ok(Machine { program: env::current_exe()?, home, cache, builtins: &*adapter::BUILTINS })
}

/// A variable of the environment. An empty one is absent.
fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn main() -> ExitCode {
    // Reads FAILPOINTS in a test build, and does nothing in any other.
    let _crash_points = fail::has_failpoints().then(fail::FailScenario::setup);
    commands::completions::answer_if_asked();
    let Cli { command, app } = Cli::parse();
    if collector::url().is_some() {
        lineage::ON_APPEND.get_or_init(|| collector::send_in_background);
    }
    command.run(&app).unwrap_or_else(|error| {
        // `bop logs x | head` has got what it wanted.
        if error.downcast_ref::<ui::Closed>().is_some() {
            return ExitCode::SUCCESS;
        }
        ui::complain("error", &format!("{error:#}"));
        ExitCode::FAILURE
    })
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn the_command_line_is_well_formed() {
        super::Cli::command().debug_assert();
    }
}
