//! Keeps the machine from idle sleep while the factory has work.

use std::process::{Child, Command, Stdio};

use anyhow::Result;
use bop_core::board::State;
use bop_core::board::index::Index;
use bop_core::factory::Factory;
use bop_core::{process, serve};

use super::{IS_MAC, run};
use crate::{machine, ui};

/// Holds a `cat` that reads from this process, so that the machine is let go however this process ends.
#[derive(Default)]
pub struct Awake(Option<Child>);

impl Awake {
    /// For as long as the value lives. Servers and containers have no sleep to hold off, so nothing is said
    /// where it cannot be done.
    pub fn held() -> Self {
        let mut command = while_running_cat();
        Self(process::spawn(command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null())).ok())
    }

    pub fn follow(&mut self, index: &Index) {
        if let Err(error) = has_work(index).and_then(|has_work| self.set(has_work)) {
            ui::warn(format!("cannot keep the machine awake: {error:#}"));
        }
    }

    fn set(&mut self, awake: bool) -> Result<()> {
        if awake && self.0.is_none() {
            self.0 = Some(process::spawn(while_running_cat().stdin(Stdio::piped()))?);
        } else if let Some(mut child) = self.0.take_if(|_| !awake) {
            // Waiting closes its input. If it was refused, it has said so itself.
            child.wait()?;
        }
        Ok(())
    }
}

/// Whether the machine lets itself be kept awake.
pub fn probe() -> Result<()> {
    run(&mut while_running_cat()).map(drop)
}

fn while_running_cat() -> Command {
    let (program, args): (_, &[_]) = match IS_MAC {
        true => ("/usr/bin/caffeinate", &["-i"]),
        // A desktop with an idle timer of its own asks for plain sleep, which `idle` alone would allow.
        false => ("systemd-inhibit", &["--what=idle:sleep", "--who=bop", "--why=Cards are being worked on"]),
    };
    let mut command = process::command(program);
    command.args(args).arg("cat");
    command
}

fn has_work(index: &Index) -> Result<bool> {
    let has = |state| index.cards(state).len() > 0;
    // Opening the repository starts git, which the plain cases can do without.
    if has(State::Running) || !(has(State::Pending) || has(State::Done)) {
        return Ok(has(State::Running));
    }
    // If it cannot be opened, the services wait for the user, and say why.
    Factory::open(&index.board, &machine()?).map_or(Ok(false), |factory| serve::is_busy(&factory, index))
}
