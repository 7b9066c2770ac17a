//! One try at a stage in a workspace: set-up, then the adapter, each within its limits. A runner makes it on
//! this machine, and a pod makes it in a cluster.

use std::path::Path;
use std::process::{Command, ExitStatus};
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::prompt;
use super::providers::Adapter;
use super::settle::{self, Ending};
use crate::board::card::Card;
use crate::disk::{self, KIB, MIB};
use crate::factory::Factory;
use crate::format::meta::Outcome;
use crate::format::{shorten, text};
use crate::machine::Machine;
use crate::process;
use crate::repo::git::Oid;
use crate::workspace::sandbox::Access;
use crate::workspace::{Destination, Saved, Workspace};

const TICK: Duration = Duration::from_millis(100);
/// A built-in adapter keeps the time itself, and can tell a timeout from a provider that made it wait.
const BUILTIN_LEEWAY: Duration = Duration::from_secs(5);
/// How much of the end of stdout stands in for a result that the adapter did not write.
const STDOUT_RESULT_BYTES: u64 = 16 * KIB;

/// Why a command was ended early, to follow "the run".
pub type Stop = (Outcome, String);

/// Where a run starts, and where its work goes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Route {
    pub run_id: String,
    pub start: Oid,
    pub target_tip: Oid,
    pub to: Destination,
}

pub struct Attempt<'a> {
    pub factory: &'a Factory,
    pub machine: &'a Machine,
    pub adapter: &'a Adapter,
    /// Its prompt has been written.
    pub card: &'a Card,
    pub route: &'a Route,
    /// Asked at every tick of a command, and may end it.
    pub interruption: &'a dyn Fn(&Workspace) -> Option<Stop>,
}

impl Attempt<'_> {
    /// However it ends, the work is saved.
    pub fn make(&self, mut workspace: Workspace) -> (Ending, Result<Saved>) {
        let Route { start, target_tip, .. } = self.route;
        let ran = (workspace.check_out(start, Some(&self.card.branch()), target_tip))
            .context("cannot make its workspace")
            .and_then(|()| self.run_in(&mut workspace));
        (ran.unwrap_or_else(Ending::from), workspace.save())
    }

    fn run_in(&self, workspace: &mut Workspace) -> Result<Ending> {
        let (factory, card, logs) = (self.factory, self.card, self.card.logs());
        let config = &factory.settings.config;
        let (setup_log, stdout, stderr) =
            (logs.join("setup.log"), logs.join("stdout.log"), logs.join("stderr.log"));
        for line in &config.workspace.setup {
            let from = disk::size(&setup_log)?;
            let mut command = workspace.shell(self.machine, line, &setup_log)?;
            let failure = match self.supervise(
                workspace,
                &mut command,
                Duration::from_secs(config.timeout_seconds.get()),
                &[&setup_log],
            )? {
                Ok(status) if status.success() => continue,
                // A conflict in a manifest breaks set-up, and only the agent can resolve it.
                Ok(_) if !card.meta.conflicts.is_empty() && !card.meta.reviews() => break,
                Ok(status) => (Outcome::Failed, process::describe(status) + &last_line(&setup_log, from)?),
                Err(stop) => stop,
            };
            return Ok(Ending::new(failure.0, format!("set-up failed: `{line}` {}", failure.1)));
        }
        if !config.workspace.setup.is_empty() {
            workspace.note_setup()?;
        }
        let prompt_file = logs.join(prompt::FILE);
        let timeout = card.meta.timeout_seconds.unwrap_or(config.timeout_seconds.get());
        let mut command = self.adapter_command(workspace, [&prompt_file, &stdout, &stderr], timeout)?;
        let from = (disk::size(&stdout)?, disk::size(&stderr)?);
        let leeway = if self.adapter.program.is_none() { BUILTIN_LEEWAY } else { Duration::ZERO };
        workspace.begin(card.job(), &self.route.run_id, self.route.to.clone())?;
        let status = match self.supervise(
            workspace,
            &mut command,
            Duration::from_secs(timeout).saturating_add(leeway),
            &[&stdout, &stderr],
        )? {
            Ok(status) => status,
            Err((Outcome::Timeout, _)) => return Ok(Ending::new(Outcome::Timeout, timed_out(timeout))),
            Err((outcome, reason)) => return Ok(Ending::new(outcome, format!("the run {reason}"))),
        };

        let told = settle::read_report(card)?
            .reason
            .filter(|reason| !reason.trim().is_empty())
            .map(|reason| shorten(reason.trim(), 1000));
        if status.code() == Some(self.adapter.rate_limit_exit.into()) && !status.success() {
            return Ok(Ending::new(Outcome::RateLimited, told.unwrap_or("rate-limited".into())));
        }
        if !status.success() {
            let said = Some(last_line(&stderr, from.1)?)
                .filter(|line| !line.is_empty())
                .map_or_else(|| last_line(&stdout, from.0), Ok)?;
            return Ok(Ending::new(
                Outcome::Failed,
                told.unwrap_or(format!("{} {}{said}", self.adapter.provider, process::describe(status))),
            ));
        }
        let mut ending = Ending::new(Outcome::Success, String::new());
        match card.result()?.filter(|result| !result.trim().is_empty()) {
            Some(result) => ending.summary = Some(shorten(result.trim(), 1500)),
            None => {
                let end = disk::read_tail(&stdout, from.0, STDOUT_RESULT_BYTES)?.unwrap_or_default();
                disk::write_unsynced(&card.output().join("result.md"), end)?;
            }
        }
        Ok(ending)
    }

    fn adapter_command(&self, workspace: &Workspace, files: [&Path; 3], timeout: u64) -> Result<Command> {
        let (card, adapter, machine) = (self.card, self.adapter, self.machine);
        let [_, stdout, stderr] = files;
        let logs = (disk::append_to(stdout)?, disk::append_to(stderr)?);
        let builtin = machine.builtin(&adapter.provider);
        let access = Access {
            writable: vec![card.output(), stdout.to_owned(), stderr.to_owned()],
            readable: builtin.and_then(|builtin| which::which(builtin.program?).ok()).into_iter().collect(),
            // A wrapper of the user's that goes by a built-in's name runs the same agent.
            agent: builtin.map(|builtin| (builtin.state)(&machine.home)).unwrap_or_default(),
        };
        let mut command =
            workspace.command(machine, adapter.program.as_ref().unwrap_or(&machine.program), &access)?;
        if adapter.program.is_none() {
            command.args(["adapter", &adapter.provider]);
        }
        command
            .arg(&workspace.tree)
            .args(files)
            .arg(timeout.to_string())
            .stdout(logs.0)
            .stderr(logs.1)
            .envs(&adapter.env);
        command.env("BOP_CARD_DIR", &card.dir).env("BOP_CARDS_DIR", self.factory.board.dir()).envs([
            ("BOP_CARD_ID", card.id.as_str()),
            ("BOP_JOB_ID", card.job()),
            ("BOP_STAGE", card.meta.stage()),
            ("BOP_PROVIDER", &adapter.provider),
            ("BOP_MODEL", adapter.model.as_deref().unwrap_or_default()),
            ("BOP_TOKEN_BUDGET", &card.meta.budget().map_or(String::new(), |budget| budget.to_string())),
        ]);
        Ok(command)
    }

    fn supervise(
        &self,
        workspace: &Workspace,
        command: &mut Command,
        limit: Duration,
        logs: &[&Path],
    ) -> Result<Result<ExitStatus, Stop>> {
        let max_log_mb = self.factory.settings.config.max_log_mb.get();
        let logged = || logs.iter().map(|log| disk::size(log)).sum::<Result<u64>>();
        let log_limit = logged()?.saturating_add(max_log_mb.saturating_mul(MIB));
        // A built-in adapter keeps to the budget by itself.
        let budget = self.card.meta.budget().filter(|_| self.adapter.program.is_some());
        let stop = |elapsed| -> Result<Option<Stop>> {
            Ok(if let Some(stop) = (self.interruption)(workspace) {
                Some(stop)
            } else if elapsed >= limit {
                Some((Outcome::Timeout, format!("timed out after {} s", limit.as_secs())))
            } else if logged()? > log_limit {
                Some((
                    Outcome::Failed,
                    format!("was stopped, as its logs passed max_log_mb ({max_log_mb} MiB)"),
                ))
            } else if let Some(budget) = budget
                && let Some(used) = settle::read_report(self.card)?.completion_tokens
                && used > budget
            {
                Some((
                    Outcome::Failed,
                    format!(
                        "was stopped at {used} output tokens, past its stage's budget of {budget}; raise stage_budgets"
                    ),
                ))
            } else {
                None
            })
        };
        if let Some(early) = stop(Duration::ZERO)? {
            return Ok(Err(early));
        }
        workspace.spawn(command)?.supervise(TICK, stop)
    }
}

fn timed_out(seconds: u64) -> String {
    format!("timed out after {seconds} s; raise timeout_seconds, or retry to go on from its work so far")
}

/// `: ` and the last thing that a log says after `from`, or nothing.
fn last_line(log: &Path, from: u64) -> Result<String> {
    let end = disk::read_tail(log, from, 4 * KIB)?.unwrap_or_default();
    Ok(text::last_line(&end).map_or(String::new(), |line| format!(": {line}")))
}
