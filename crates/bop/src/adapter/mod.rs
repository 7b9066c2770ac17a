//! The built-in adapters: each takes a prompt to an agent, and says by its exit code how the run went.
//!
//! [`task`] is the side that faces bop, and [`cli`] the side that faces an agent's program. A new program
//! needs one file, with a [`cli::Cli`] in it, and a line in [`ADAPTERS`].

mod aider;
mod claude;
mod cli;
mod codex;
mod gemini;
mod goose;
mod mock;
mod ollama;
mod opencode;
mod progress;
#[cfg(test)]
mod recordings;
mod state;
pub mod story;
mod task;
mod trouble;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use bop_core::board::Board;
use bop_core::machine::Builtin;
use clap::builder::PossibleValuesParser;

use progress::Progress;
use task::Task;

struct Adapter {
    builtin: Builtin,
    /// Does the task. An error that is no [`trouble::Trouble`] fails the run.
    work: fn(&Task, &mut Progress) -> Result<()>,
    tell: Option<Tell>,
    examine: fn(&Environment) -> Result<Health>,
}

/// What a person should read of one of an agent's events. `None` means that the event is not this agent's.
type Tell = fn(&serde_json::Value) -> Option<Vec<story::Note>>;

/// What `providers.json` adds to an adapter's environment.
type Environment = BTreeMap<String, String>;

pub enum Health {
    Ready(&'static str),
    /// The cause, and what to do.
    Absent(String),
}

const ADAPTERS: [Adapter; 8] = [
    claude::ADAPTER,
    codex::ADAPTER,
    gemini::ADAPTER,
    opencode::ADAPTER,
    aider::ADAPTER,
    goose::ADAPTER,
    ollama::ADAPTER,
    mock::ADAPTER,
];

pub const BUILTINS: &[Builtin] = &{
    let mut builtins = [ADAPTERS[0].builtin; ADAPTERS.len()];
    let mut index = 0;
    while index < ADAPTERS.len() {
        builtins[index] = ADAPTERS[index].builtin;
        index += 1;
    }
    builtins
};

/// Run a built-in adapter by itself
///
/// Exits 0 on success, 75 when the provider cannot serve now, and 1 on failure.
#[derive(clap::Args)]
pub struct Args {
    /// The adapter
    #[arg(value_parser = PossibleValuesParser::new(BUILTINS.iter().map(|builtin| builtin.name)))]
    name: String,
    /// The folder that the agent works in
    workdir: PathBuf,
    /// The file that holds the prompt
    prompt_file: PathBuf,
    /// The file that the agent's standard output is appended to
    stdout_log: PathBuf,
    /// The file that the agent's standard error is appended to
    stderr_log: PathBuf,
    /// End the agent after this long
    timeout_seconds: Option<u64>,
}

fn named(name: &str) -> Result<&'static Adapter> {
    let adapter = ADAPTERS.iter().find(|adapter| adapter.builtin.name == name);
    adapter.with_context(|| format!("no adapter is named {name}"))
}

/// The names that a card on `board` may give: the built-in ones, and the user's own.
pub fn providers(board: &Board) -> Result<Vec<String>> {
    let built_in = BUILTINS.iter().map(|builtin| builtin.name.to_owned());
    Ok(built_in.chain(board.settings()?.providers.providers.into_keys()).collect())
}

/// Whether an adapter could run, as far as that can be told without asking a model.
pub fn examine(name: &str, environment: &Environment) -> Result<Health> {
    (named(name)?.examine)(environment)
}

pub fn run(args: Args) -> Result<ExitCode> {
    let adapter = named(&args.name)?;
    let task = Task::new(args, &adapter.builtin)?;
    let mut progress = Progress::new(task.token_budget);
    let outcome = (adapter.work)(&task, &mut progress);
    task.hand_back(&progress, outcome)
}
