//! Shell completions. The shell runs `bop` at each Tab, so they know the board as it is.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::{env, io};

use anyhow::{Context, Result};
use bop_core::board::{self, Board, State, journal};
use clap::builder::PossibleValuesParser;
use clap::{Command, CommandFactory, FromArgMatches};
use clap_complete::env::{CompleteEnv, Shells};
use clap_complete::{ArgValueCompleter, CompletionCandidate};
use jiff::Timestamp;

use crate::{App, Cli, adapter, ui};

/// Set by the shell when it asks for completions.
const VARIABLE: &str = "BOP_COMPLETE";
const SHELLS: Shells = Shells::builtins();

/// These have nothing to do with a job that has merged.
const LIVE_ONLY: [&str; 6] = ["approve", "edit", "focus", "kill", "poker", "retry"];
/// How many merged jobs are offered before anything is typed, and how many after.
const RECENT: usize = 20;
const MAX_MERGED: usize = 200;

/// Print the script that gives a shell completions, with the ids of the board's jobs
///
/// Load it afresh whenever the shell starts, as it belongs to this version of bop.
#[derive(clap::Args)]
#[command(after_help = "Add the line for your shell:
  eval \"$(bop completions bash)\"   # to ~/.bashrc
  source <(bop completions zsh)    # to ~/.zshrc, after compinit
  bop completions fish | source    # to ~/.config/fish/config.fish")]
pub struct Args {
    /// The shell
    #[arg(value_parser = PossibleValuesParser::new(SHELLS.names()))]
    shell: String,
}

impl Args {
    pub fn run(self, _: &App) -> Result<()> {
        let shell = SHELLS.completer(&self.shell).context("unknown shell")?;
        ui::written(shell.write_registration(VARIABLE, "bop", "bop", "bop", &mut io::stdout()))
    }
}

/// Prints completions and exits, if that is what this process was started for.
pub fn answer_if_asked() {
    CompleteEnv::with_factory(|| with_completers(Cli::command(), true)).var(VARIABLE).complete();
}

/// Arguments are known by their names, so a new command that takes an `id` needs nothing more.
fn with_completers(command: Command, merged_too: bool) -> Command {
    let merged_too = merged_too && !LIVE_ONLY.contains(&command.get_name());
    let makes_id = command.get_name() == "new";
    command.mut_subcommands(|command| with_completers(command, merged_too)).mut_args(|arg| {
        match arg.get_id().as_str() {
            "id" if makes_id => arg,
            "id" | "card" | "after" => arg.add(completer(move |board, typed| jobs(board, typed, merged_too))),
            "template" => arg.add(completer(|board, _| board.template_names())),
            "team" => arg.add(completer(|board, _| Ok(board.teams()?.into_iter().flatten().collect()))),
            "provider" => arg.add(completer(|board, _| Ok(adapter::providers(board)?.into_iter().collect()))),
            _ => arg,
        }
    })
}

fn completer(
    names: impl Fn(&Board, &str) -> Result<BTreeSet<String>> + Send + Sync + 'static,
) -> ArgValueCompleter {
    ArgValueCompleter::new(move |typed: &OsStr| {
        let typed = typed.to_string_lossy();
        // A message would land in the middle of the user's line. The command itself will give it.
        let names = board().and_then(|board| names(&board, &typed)).unwrap_or_default();
        let offered = names.into_iter().filter(|name| name.starts_with(&*typed) && is_plain(name));
        offered.map(CompletionCandidate::new).collect::<Vec<_>>()
    })
}

/// The board of the line that is being typed, which the shell passes after `--`.
fn board() -> Result<Board> {
    let line = env::args_os().skip_while(|word| word != "--").skip(1);
    App::from_arg_matches(&Cli::command().ignore_errors(true).try_get_matches_from(line)?)?.board()
}

/// Agents choose ids too, and bash puts a completion on the line without quoting it.
fn is_plain(name: &str) -> bool {
    !name.starts_with('-') && name.chars().all(|c| c.is_alphanumeric() || "-_.+".contains(c))
}

fn jobs(board: &Board, typed: &str, merged_too: bool) -> Result<BTreeSet<String>> {
    let mut ids = BTreeSet::new();
    board.each_card(&State::LIVE, |card| _ = ids.insert(card.job().to_owned()))?;
    if merged_too && typed.is_empty() {
        ids.extend(journal::landings(board, Timestamp::MIN, RECENT)?.into_iter().map(|landing| landing.id));
    } else if merged_too {
        // The folders' names give the ids, so no card is opened.
        let folders = board.folders(&[State::Merged], usize::MAX)?;
        let found = folders.iter().filter_map(|dir| board::id_of(dir)).filter(|id| id.starts_with(typed));
        ids.extend(found.take(MAX_MERGED).map(String::from));
    }
    Ok(ids)
}
