//! bop on the user's desktop: icons, services and links, on macOS and on Linux.
//!
//! The platforms part by [`IS_MAC`] and not by `#[cfg]`, so that each compiles the other's code.

pub mod icons;
mod thumbnail;

use std::process::{Command, Output};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bop_core::process;

pub const IS_MAC: bool = cfg!(target_os = "macos");

/// Long enough for a service manager to wait for a service to stop.
const PATIENCE: Duration = Duration::from_secs(120);

/// Runs one of the desktop's programs to its end.
fn ask(command: &mut Command) -> Result<Output> {
    let output = process::capture(command, &[], PATIENCE)?;
    output.with_context(|| format!("`{}` does not answer", command.get_program().display()))
}

/// What a program that must succeed prints.
fn run(command: &mut Command) -> Result<String> {
    let Output { status, stdout, stderr } = ask(command)?;
    ensure!(
        status.success(),
        "`{}` {} ({})",
        command.get_program().display(),
        process::describe(status),
        String::from_utf8_lossy(&stderr).trim()
    );
    Ok(String::from_utf8_lossy(&stdout).trim().to_owned())
}
