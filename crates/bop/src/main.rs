mod adapter;

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
enum Command {
    Adapter(adapter::Args),
}

fn main() -> anyhow::Result<ExitCode> {
    let Command::Adapter(args) = Command::parse();
    adapter::run(args)
}
