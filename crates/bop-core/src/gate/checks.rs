//! Runs set-up and checks on one commit, in the gate's own workspace.

use anyhow::Result;

use crate::board::card::Card;
use crate::board::job::Sequel;
use crate::board::logs;
use crate::disk::{self, KIB};
use crate::factory::Factory;
use crate::format::meta::Outcome;
use crate::repo::git::{Git, short};
use crate::shift::Log;
use crate::workspace::{Workspace, setup};
use crate::{format, process};

/// How much of the end of a command's output is kept on each card.
const KEPT_ON_FAILURE: u64 = 64 * KIB;
const KEPT_ON_SUCCESS: u64 = 4 * KIB;

/// How much of the end of a failed check's output its agent is shown.
const FINDINGS_BYTES: u64 = 8 * KIB;

#[derive(Clone, Debug)]
pub struct Failure {
    pub command: String,
    /// Completes "the command …".
    pub how: String,
    pub output: String,
    pub scope: Scope,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    /// The command is run for every job, so it could fail with no job at all.
    Board,
    /// It is among some jobs' own criteria.
    Job,
    /// No command has failed, but these jobs cannot be judged or landed together.
    Batch,
}

impl Failure {
    pub fn of_batch() -> Self {
        Self { command: String::new(), how: String::new(), output: String::new(), scope: Scope::Batch }
    }

    pub fn reason(&self) -> String {
        format!("`{}` {}", self.command, self.how)
    }

    pub fn rejection(&self, target: &str) -> Sequel {
        let output = end_of(&self.output, FINDINGS_BYTES).trim_end();
        let findings =
            format!("That was with {target} merged in. Its output ended:\n\n`````\n{output}\n`````");
        Sequel::Reject { reason: format!("the check {}", self.reason()), findings }
    }
}

pub enum Checked {
    Passed,
    Failed(Failure),
    Interrupted,
}

/// Runs the board's checks and then those of `cards` on `commit`, each command once, up to the first that
/// fails. The output goes to each card's `logs/gate.log`.
pub fn run(
    factory: &Factory,
    log: &dyn Log,
    git: &Git,
    commit: &str,
    cards: &[&Card],
    mut interrupt: impl FnMut() -> Result<bool>,
) -> Result<Checked> {
    let config = &factory.settings.config;
    let checks = config.checks(cards.iter().map(|card| &card.meta));
    if checks.is_empty() {
        return Ok(Checked::Passed);
    }

    let mut workspace = Workspace::for_gate(factory, git)?;
    if let Err(error) = workspace.check_out(commit, None, &factory.repo.tip(git)?) {
        let how = format!("failed: {error:#}");
        return Ok(Checked::Failed(Failure {
            command: "git checkout".into(),
            how,
            output: String::new(),
            scope: Scope::Board,
        }));
    }
    let mut transcript = format!(
        "bop: testing {}, with {} job(s) on top of {}, at {}\n",
        short(commit),
        cards.len(),
        factory.repo.target,
        format::now()
    );
    let mut checked = Checked::Passed;
    let differ = cards.iter().any(|card| card.meta.acceptance_criteria != cards[0].meta.acceptance_criteria);
    let mut altered_before = None;
    for command in config.workspace.setup.iter().chain(checks) {
        let is_setup = config.workspace.setup.contains(command);
        let scope = if is_setup || config.gate.checks.contains(command) { Scope::Board } else { Scope::Job };
        if scope == Scope::Job && differ && altered_before.is_none() {
            altered_before = Some(workspace.altered_files()?);
        }
        let Some((how, output)) = run_one(factory, &workspace, command, &mut interrupt)? else {
            return Ok(Checked::Interrupted);
        };
        transcript += &format!("$ {command}\n{output}bop: it {}\n", how.as_deref().unwrap_or("passed"));
        if let Some(how) = how {
            if is_setup {
                workspace.drop_caches()?;
            }
            checked = Checked::Failed(Failure { command: command.clone(), how, output, scope });
            break;
        }
    }
    if matches!(checked, Checked::Passed) {
        setup::note_success(factory, commit)?;
        // A formatter among one job's criteria may have mended what another's would have found.
        if altered_before.is_some() && altered_before != Some(workspace.altered_files()?) {
            transcript += "bop: a job's own check has changed tracked files, so the jobs are tested apart\n";
            checked = Checked::Failed(Failure::of_batch());
        }
    }
    // In a batch, each card's own checks would make the log grow with the square of its size.
    let kept = end_of(&transcript, 2 * KEPT_ON_FAILURE);
    for card in cards.iter().filter(|card| card.dir.is_dir()) {
        if let Err(error) = logs::append(card, "gate.log", kept) {
            log.warn(&format!("{}: the gate's output is not kept: {error:#}", card.id));
        }
    }
    Ok(checked)
}

/// How the command failed, if it did, and the end of its output. `None` means that it was interrupted.
fn run_one(
    factory: &Factory,
    workspace: &Workspace,
    command: &str,
    mut interrupt: impl FnMut() -> Result<bool>,
) -> Result<Option<(Option<String>, String)>> {
    let log = factory.pool.dir().join("gate.log");
    disk::remove(&log)?;
    let interruption = || Ok(interrupt()?.then(|| (Outcome::Interrupted, String::new())));
    let how = match workspace.run_line(command, &log, interruption)? {
        Err((Outcome::Interrupted, _)) => return Ok(None),
        Err((_, how)) => Some(how),
        Ok(status) => (!status.success()).then(|| process::describe(status)),
    };
    let kept = if how.is_some() { KEPT_ON_FAILURE } else { KEPT_ON_SUCCESS };
    Ok(Some((how, disk::read_tail(&log, 0, kept)?.unwrap_or_default())))
}

fn end_of(text: &str, bytes: u64) -> &str {
    &text[text.floor_char_boundary(text.len().saturating_sub(bytes as usize))..]
}
