//! The built-in adapters.

use std::process::ExitCode;

use bop_core::machine::{AgentState, Builtin};

pub const BUILTINS: &[Builtin] =
    &[Builtin { name: "mock", program: None, serves: |_| true, state: |_| AgentState::default() }];

/// Run a built-in adapter by itself
#[derive(clap::Args)]
pub struct Args {
    name: String,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    anyhow::bail!("no adapter is named {}", args.name)
}
