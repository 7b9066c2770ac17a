//! Opens a terminal window.

use std::env;
use std::fs::Permissions;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;

use anyhow::{Context, Result};
use bop_core::{disk, process};

use super::{IS_MAC, config_path, program, run};

/// Linux has no one way to ask for the user's terminal. Each comes with what goes before a command.
const TERMINALS: [(&str, &str); 10] = [
    ("xdg-terminal-exec", "--"),
    ("x-terminal-emulator", "-e"),
    ("ptyxis", "--"),
    ("gnome-terminal", "--"),
    ("konsole", "-e"),
    ("xfce4-terminal", "-x"),
    ("alacritty", "-e"),
    ("kitty", "--"),
    ("foot", "--"),
    ("xterm", "-e"),
];

/// Runs bop with `args` in a new window.
pub fn open(args: &[&str]) -> Result<()> {
    let program = program()?;
    if IS_MAC {
        // Opening a script needs no leave to control Terminal. It lies where no confined agent can change it.
        let folder = config_path("bop")?;
        disk::make_dir(&folder)?;
        let mut builder = tempfile::Builder::new();
        let mut script =
            builder.suffix(".command").permissions(Permissions::from_mode(0o700)).tempfile_in(folder)?;
        let line = shlex::try_join([program.as_str()].iter().chain(args).copied())?;
        writeln!(script, "#!/bin/sh\nrm -- \"$0\"\nexec {line}")?;
        let path = script.into_temp_path();
        run(process::command("/usr/bin/open").arg(&path))?;
        return Ok(path.keep().map(drop)?);
    }
    let chosen = env::var("TERMINAL").unwrap_or_default();
    let known = TERMINALS.iter().find(|(name, _)| chosen.rsplit('/').next() == Some(name));
    let mut terminals = [(chosen.as_str(), known.map_or("-e", |known| known.1))].into_iter().chain(TERMINALS);
    let (terminal, flag) = (terminals.find(|(name, _)| which::which(name).is_ok()))
        .context("there is no terminal to show the card in; set TERMINAL to yours")?;
    process::leave_running(process::command(terminal).args([flag, &program]).args(args))
}
