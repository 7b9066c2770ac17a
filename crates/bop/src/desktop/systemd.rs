//! Services as systemd user units.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use bop_core::process;

use super::services::{Manager, RESTART_SECONDS, Unit};
use super::{config_path, run};

pub struct Systemd;

impl Manager for Systemd {
    fn file(&self, label: &str) -> Result<PathBuf> {
        config_path(&format!("systemd/user/{label}.service"))
    }

    fn describe(&self, Unit { description, command, environment, log, .. }: &Unit) -> Result<Vec<u8>> {
        // `$` is expanded in the arguments, and nowhere else.
        let program = quote(&command[0]);
        let args =
            String::from_iter(command[1..].iter().map(|arg| format!(" {}", quote(arg).replace('$', "$$"))));
        let variables = environment.iter().map(|(name, value)| quote(&format!("{name}={value}")));
        let variables = String::from_iter(variables.map(|variable| format!("Environment={variable}\n")));
        let unit = format!(
            "# Written by `bop factory install`.
[Unit]
Description={description} (bop factory status)
StartLimitIntervalSec=0

[Service]
# A service exits at once while a `bop run` has its lock, which Type=exec can take for a failed start.
Type=simple
ExecStart={program}{args}
{variables}StandardOutput=append:{log}
Restart=always
RestartSec={RESTART_SECONDS}
# Agents outlive the dispatcher, even when the kernel ends one of them for want of memory.
KillMode=process
OOMPolicy=continue

[Install]
WantedBy=default.target
"
        );
        Ok(unit.replace('%', "%%").into())
    }

    fn start(&self, labels: &[String]) -> Result<()> {
        systemctl(&["enable", "--now"], labels).map(drop)
    }

    fn stop(&self, labels: &[String]) -> Result<()> {
        systemctl(&["disable", "--now"], labels).map(drop)
    }

    fn forget(&self, labels: &[String]) -> Result<()> {
        // A name that is not loaded is an error, and a pattern that matches nothing is not.
        let patterns = Vec::from_iter(labels.iter().map(|label| label.replacen('.', "[.]", 1)));
        systemctl(&["reset-failed"], &patterns)?;
        systemctl(&["daemon-reload"], &[]).map(drop)
    }

    fn is_on(&self, label: &str) -> Result<bool> {
        Ok(systemctl(&["show", "--property=ActiveState", "--value"], &[label.into()])? != "inactive")
    }
}

fn quote(word: &str) -> String {
    format!("\"{}\"", word.replace('\\', "\\\\").replace('"', "\\\""))
}

fn systemctl(args: &[&str], labels: &[String]) -> Result<String> {
    let units = labels.iter().map(|label| format!("{label}.service"));
    run(process::command("systemctl").arg("--user").args(args).args(units)).map_err(|error| {
        anyhow!("{error:#}; the services need a login with `systemctl --user`, and `bop run` works without")
    })
}
