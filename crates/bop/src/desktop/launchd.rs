//! Services as launchd agents.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, bail};
use bop_core::process;
use serde_json::json;

use super::services::{Manager, RESTART_SECONDS, Unit};
use super::{PATIENCE, run};
use crate::machine;

/// Between SIGTERM and SIGKILL.
const EXIT_SECONDS: u32 = 60;

pub struct Launchd;

impl Manager for Launchd {
    fn file(&self, label: &str) -> Result<PathBuf> {
        Ok(machine()?.home.join(format!("Library/LaunchAgents/{label}.plist")))
    }

    fn describe(&self, unit: &Unit) -> Result<Vec<u8>> {
        let agent = json!({
            "Label": unit.label,
            "ProgramArguments": unit.command,
            "EnvironmentVariables": unit.environment,
            "StandardOutPath": unit.log,
            "StandardErrorPath": unit.log,
            "RunAtLoad": true,
            "KeepAlive": true,
            "ThrottleInterval": RESTART_SECONDS,
            "ExitTimeOut": EXIT_SECONDS,
            // Agents outlive the dispatcher, and their builds are not to be throttled.
            "AbandonProcessGroup": true,
            "ProcessType": "Interactive",
        });
        let mut xml = Vec::new();
        plist::to_writer_xml(&mut xml, &agent)?;
        Ok(xml)
    }

    fn start(&self, labels: &[String]) -> Result<()> {
        for label in labels {
            run(&mut launchctl("enable", label))?;
            // Loading one twice gives the same error as any other fault.
            if !self.is_on(label)? {
                run(process::command("launchctl").args(["bootstrap", &domain()]).arg(self.file(label)?))?;
            }
        }
        Ok(())
    }

    fn stop(&self, labels: &[String]) -> Result<()> {
        for label in labels {
            run(&mut launchctl("disable", label))?;
            // It fails for one that is not loaded, and may return before one has gone, so the outcome decides.
            let unloading = run(&mut launchctl("bootout", label));
            if !process::wait_until(PATIENCE, || Ok(!self.is_on(label)?))? {
                unloading?;
                bail!("launchd does not unload {label}");
            }
        }
        Ok(())
    }

    fn forget(&self, labels: &[String]) -> Result<()> {
        // launchd remembers for ever that a label is disabled.
        labels.iter().try_for_each(|label| run(&mut launchctl("enable", label)).map(drop))
    }

    fn is_on(&self, label: &str) -> Result<bool> {
        Ok(process::capture(&mut launchctl("print", label), &[], PATIENCE)?.status.success())
    }
}

fn domain() -> String {
    format!("gui/{}", rustix::process::getuid().as_raw())
}

fn launchctl(verb: &str, label: &str) -> Command {
    let mut command = process::command("launchctl");
    command.args([verb, &format!("{}/{label}", domain())]);
    command
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[test]
    fn any_path_stays_one_value_of_the_plist() {
        let odd = "/my tools & 100%/</string>\"$HOME";
        let unit = Unit {
            label: "sh.bop.icons".into(),
            description: String::new(),
            command: vec![odd.into(), "factory".into()],
            environment: [("PATH".into(), odd.into())].into(),
            log: odd.into(),
        };
        let agent: Value = plist::from_bytes(&Launchd.describe(&unit).unwrap()).unwrap();
        assert_eq!(agent["ProgramArguments"], json!([odd, "factory"]));
        assert_eq!(agent["EnvironmentVariables"], json!({ "PATH": odd }));
        assert_eq!((&agent["KeepAlive"], &agent["ThrottleInterval"]), (&json!(true), &json!(5)));
    }
}
