//! The built-in adapters: each takes a prompt to an agent, and says by its exit code how the run went.
//!
//! [`task`] is the side that faces bop, and [`cli`] the side that faces an agent's program. A new program
//! needs one file, with an [`Adapter`] in it, and a line in [`ADAPTERS`].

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
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::LazyLock;

use anyhow::{Context, Result};
use bop_core::board::Board;
use bop_core::machine::{AgentState, Builtin};
use clap::builder::PossibleValuesParser;
use task::Task;

/// All that bop knows of one agent. [`Builtin`] explains the first three fields.
struct Adapter {
    name: &'static str,
    serves: fn(model: &str) -> bool,
    state: fn(home: &Path) -> AgentState,
    /// What a person should read of an event in a log. `None` means that it is not this agent's.
    tell: fn(&serde_json::Value) -> Option<Vec<story::Note>>,
    agent: Agent,
}

enum Agent {
    Cli(cli::Cli),
    /// One that is part of bop. An error of `work` that is no [`trouble::Trouble`] fails the run.
    Own {
        work: fn(&mut Task) -> Result<()>,
        examine: fn(&Environment) -> Result<Health>,
    },
}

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

pub static BUILTINS: LazyLock<[Builtin; ADAPTERS.len()]> = LazyLock::new(|| {
    ADAPTERS.map(|Adapter { name, serves, state, agent, .. }| {
        let program = matches!(agent, Agent::Cli(_)).then_some(name);
        Builtin { name, program, serves, state }
    })
});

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
    let adapter = ADAPTERS.iter().find(|adapter| adapter.name == name);
    adapter.with_context(|| format!("no adapter is named {name}"))
}

/// The names that a card on `board` may give: the built-in ones, and the user's own.
pub fn providers(board: &Board) -> Result<Vec<String>> {
    let built_in = BUILTINS.iter().map(|builtin| builtin.name.to_owned());
    Ok(built_in.chain(board.settings()?.providers.providers.into_keys()).collect())
}

/// Whether an adapter could run, as far as that can be told without asking a model.
pub fn examine(name: &str, environment: &Environment) -> Result<Health> {
    match &named(name)?.agent {
        Agent::Cli(cli) => cli.examine(name, environment),
        Agent::Own { examine, .. } => examine(environment),
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let adapter = named(&args.name)?;
    let mut task = Task::new(args, adapter)?;
    let outcome = match &adapter.agent {
        Agent::Cli(cli) => cli.run(&mut task),
        Agent::Own { work, .. } => work(&mut task),
    };
    task.hand_back(outcome)
}
