//! One try at a stage in a workspace: set-up, then the adapter, each within its limits. A runner makes it on
//! this machine, and a pod makes it in a cluster.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::prompt;
use super::providers::Adapter;
use super::rests::{Rests, SETUP};
use super::route::Route;
use crate::board::card::Card;
use crate::disk::{self, KIB, MIB};
use crate::factory::Factory;
use crate::format::meta::{self, Outcome};
use crate::format::report::{Report, timed_out};
use crate::format::{shorten, text};
use crate::process;
use crate::repo::git::Oid;
use crate::workspace::{Access, Saved, Stop, Workspace, setup};

/// A built-in adapter keeps the time itself, and can tell a timeout from a provider that made it wait.
const BUILTIN_LEEWAY: Duration = Duration::from_secs(5);
/// How much of the end of stdout stands in for a result that the adapter did not write.
const STDOUT_RESULT_BYTES: u64 = 16 * KIB;

/// How a run ended.
#[derive(Debug, Serialize, Deserialize)]
pub struct Ending {
    pub outcome: Outcome,
    pub reason: String,
    pub report: Report,
    pub start_commit: Option<Oid>,
    /// The commit that the stage left or reviewed, and whether it differs from the target.
    pub commit: Option<Oid>,
    pub changed: bool,
    /// What was set aside.
    pub notes: Vec<String>,
    /// What the agent said of its work.
    pub summary: Option<String>,
    /// How set-up failed on the bare target, if that is what ended the run.
    pub setup_failure: Option<String>,
}

impl Ending {
    pub fn new(outcome: Outcome, reason: String) -> Self {
        Self {
            outcome,
            reason,
            report: Report::default(),
            start_commit: None,
            commit: None,
            changed: false,
            notes: Vec::new(),
            summary: None,
            setup_failure: None,
        }
    }

    /// For what comes to light once the agent has ended.
    pub fn overrule(&mut self, outcome: Outcome, reason: String) {
        self.outcome = outcome;
        self.reason = reason;
    }
}

impl From<anyhow::Error> for Ending {
    fn from(error: anyhow::Error) -> Self {
        Self::new(Outcome::Failed, format!("{error:#}"))
    }
}

pub struct Attempt<'a> {
    pub factory: &'a Factory,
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
        let mut ending = self.run_in(&mut workspace).unwrap_or_else(Ending::from);
        let saved = workspace.save();
        if let (Outcome::Success, Ok(Saved { doubt: Some(doubt), .. })) = (ending.outcome, &saved) {
            ending = Ending::new(Outcome::Failed, doubt.clone());
        }
        (ending, saved)
    }

    fn run_in(&self, workspace: &mut Workspace) -> Result<Ending> {
        if let Some((outcome, reason)) = self.prepare(workspace)? {
            let advice = "; `bop logs` has its output, and it may need a folder in `sandbox.writable`";
            let advice =
                if outcome == Outcome::Failed && self.factory.confinement.is_on() { advice } else { "" };
            let ending = Ending::new(outcome, format!("set-up failed: {reason}{advice}"));
            let has_failed = matches!(outcome, Outcome::Failed | Outcome::Timeout);
            return Ok(Ending { setup_failure: has_failed.then_some(reason), ..ending });
        }
        let card = self.card;
        let [prompt, stdout, stderr] =
            [prompt::FILE, "stdout.log", "stderr.log"].map(|name| card.logs().join(name));
        let timeout = card.meta.timeout_seconds.unwrap_or(self.factory.settings.config.timeout_seconds.get());
        let mut command = self.adapter_command(workspace, [&prompt, &stdout, &stderr], timeout)?;
        let from = (disk::size(&stdout)?, disk::size(&stderr)?);
        let leeway = if self.adapter.program.is_none() { BUILTIN_LEEWAY } else { Duration::ZERO };
        let limit = Duration::from_secs(timeout).saturating_add(leeway);
        workspace.begin(card.job(), &self.route.run_id, self.route.to.clone())?;
        let interruption =
            || (self.interruption)(workspace).map_or_else(|| self.overspent(), |stop| Ok(Some(stop)));
        let status = match workspace.supervise(&mut command, limit, &[&stdout, &stderr], interruption)? {
            Ok(status) => status,
            Err((Outcome::Timeout, _)) => return Ok(Ending::new(Outcome::Timeout, timed_out(timeout))),
            Err((outcome, reason)) => return Ok(Ending::new(outcome, format!("the run {reason}"))),
        };

        let told = read_report(card)?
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

    /// Readies the workspace, or returns why no agent can start. Where set-up works on the target, it is the job's
    /// own work that breaks it, such as a slip or a conflict in a manifest, and only an agent can mend that.
    fn prepare(&self, workspace: &mut Workspace) -> Result<Option<Stop>> {
        let start = &self.route.start;
        match self.set_up(workspace, start)? {
            Some((Outcome::Failed | Outcome::Timeout, _)) => workspace.drop_caches()?,
            other => return Ok(other),
        }
        let tip = &self.factory.repo.tip(&self.factory.repo.git())?;
        let on_target = self.set_up(workspace, tip)?;
        if on_target.is_some() || start == tip {
            return Ok(on_target);
        }
        if self.route.to.branch_tip.is_none() && *start == self.route.target_tip {
            return Ok(Some((Outcome::Interrupted, "the target has been mended meanwhile".into())));
        }
        match self.set_up(workspace, start)? {
            Some((Outcome::Failed | Outcome::Timeout, reason)) => {
                prompt::add_broken_setup(self.card, &reason).map(|()| None)
            }
            other => Ok(other),
        }
    }

    /// Checks `commit` out and runs set-up on it. Returns why that failed, if it did.
    fn set_up(&self, workspace: &mut Workspace, commit: &str) -> Result<Option<Stop>> {
        let checked_out = workspace.check_out(commit, Some(&self.card.branch()), &self.route.target_tip);
        checked_out.context("cannot make its workspace")?;
        let (lines, log) =
            (&self.factory.settings.config.workspace.setup, self.card.logs().join("setup.log"));
        if lines.is_empty() {
            return Ok(None);
        }
        let mut failure = None;
        for line in lines {
            let from = disk::size(&log)?;
            let (outcome, how) =
                match workspace.run_line(line, &log, || Ok((self.interruption)(workspace)))? {
                    Ok(status) if status.success() => continue,
                    Ok(status) => (Outcome::Failed, process::describe(status) + &last_line(&log, from)?),
                    Err(stop) => stop,
                };
            failure = Some((outcome, format!("`{line}` {how}")));
            break;
        }
        workspace.note_setup()?;
        if failure.is_none() && commit == self.factory.repo.tip(&self.factory.repo.git())? {
            setup::note_success(self.factory, commit)?;
            Rests::change(&self.factory.board, |rests| rests.forget(SETUP))?;
        }
        Ok(failure)
    }

    fn adapter_command(&self, workspace: &Workspace, files: [&Path; 3], timeout: u64) -> Result<Command> {
        let (card, adapter, machine) = (self.card, self.adapter, &self.factory.machine);
        let [_, stdout, stderr] = files;
        let logs = (disk::append_to(stdout)?, disk::append_to(stderr)?);
        let builtin = machine.builtin(&adapter.provider);
        let access = Access {
            writable: vec![card.output(), stdout.to_owned(), stderr.to_owned()],
            readable: builtin.and_then(|builtin| which::which(builtin.program?).ok()).into_iter().collect(),
            // A wrapper of the user's that goes by a built-in's name runs the same agent.
            agent: builtin.map(|builtin| (builtin.state)(&machine.home)).unwrap_or_default(),
        };
        let mut command = workspace.command(adapter.program.as_ref().unwrap_or(&machine.program), &access)?;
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

    /// A built-in adapter keeps to the budget by itself.
    fn overspent(&self) -> Result<Option<Stop>> {
        let Some(budget) = self.card.meta.budget().filter(|_| self.adapter.program.is_some()) else {
            return Ok(None);
        };
        let used = read_report(self.card)?.spent.output.filter(|&used| used > budget);
        let reason = |used| {
            format!(
                "was stopped at {used} output tokens, past its stage's budget of {budget}; raise stage_budgets"
            )
        };
        Ok(used.map(|used| (Outcome::Failed, reason(used))))
    }
}

/// `: ` and the last thing that a log says after `from`, or nothing.
fn last_line(log: &Path, from: u64) -> Result<String> {
    let end = disk::read_tail(log, from, 4 * KIB)?.unwrap_or_default();
    Ok(text::last_line(&end).map_or(String::new(), |line| format!(": {line}")))
}

/// `output/run.json`. All of it is optional, so a field that makes no sense is left out and the rest is kept.
pub(super) fn read_report(card: &Card) -> Result<Report> {
    let text =
        disk::read_agent_text(&card.output().join("run.json"), MIB).unwrap_or_default().unwrap_or_default();
    let mut fields: serde_json::Map<_, _> = meta::from_json(&text).unwrap_or_default();
    fields.retain(|key, value| serde_json::from_value::<Report>(serde_json::json!({ key: value })).is_ok());
    let mut report: Report = serde_json::from_value(fields.into())?;
    report.spent.cost.take_if(|cost| *cost < 0.0);
    report.model = report.model.map(|model| shorten(&model, 200));
    Ok(report)
}
