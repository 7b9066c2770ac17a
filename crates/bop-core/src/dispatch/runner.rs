//! The runner: a small detached process that sees one run through, whatever becomes of the dispatcher.
//!
//! It claims the card, readies a workspace, runs the adapter, saves the work and settles the card. If it dies
//! on the way, [`super::settle::reap`] does the last two.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::lease::{HEARTBEAT, Lease};
use super::prompt;
use super::providers::{Adapter, Rests};
use super::settle::{self, Ending, note};
use crate::board::State;
use crate::board::card::Card;
use crate::board::journal::Event;
use crate::disk::{self, Durability, Flock, KIB, MIB};
use crate::factory::Factory;
use crate::format::meta::{IMPLEMENT_STAGE, Meta, Outcome, Run, StageStatus};
use crate::format::report::REVIEW_STAGE;
use crate::format::{self, names, shorten};
use crate::machine::Machine;
use crate::process;
use crate::repo::checkout;
use crate::repo::git::{Git, Merge, Oid};
use crate::workspace::sandbox::Access;
use crate::workspace::{Destination, Saved, Workspace};

const TICK: Duration = Duration::from_millis(100);
/// A built-in adapter keeps the time itself, and can tell a timeout from a provider that made it wait.
const BUILTIN_LEEWAY: Duration = Duration::from_secs(5);
/// How much of the end of stdout stands in for a result that the adapter did not write.
const STDOUT_RESULT_BYTES: u64 = 16 * KIB;

/// What the dispatcher hands a runner, on its standard input.
#[derive(Debug, Serialize, Deserialize)]
pub struct Order {
    pub factory: Factory,
    pub card: PathBuf,
    /// The card's `meta.json` when it was chosen. If that has changed, the choice is void.
    pub meta_digest: String,
    pub adapter: Adapter,
    pub utc_offset: i32,
}

struct Runner<'a> {
    factory: &'a Factory,
    machine: &'a Machine,
    adapter: &'a Adapter,
    git: Git,
    card: Card,
    run_id: String,
    stopping: Arc<AtomicBool>,
}

/// Why a command was ended early.
type Stop = (Outcome, String);

pub fn run(order: &Order, machine: &Machine) -> Result<()> {
    let Order { factory, adapter, .. } = order;
    let run_id = uuid::Uuid::now_v7().to_string();
    process::mark_children(&run_id);
    format::assume_utc_offset(order.utc_offset)?;
    let stopping = Arc::new(AtomicBool::new(false));
    for signal in [SIGTERM, SIGINT, SIGHUP] {
        signal_hook::flag::register(signal, Arc::clone(&stopping))?;
    }
    let git = factory.repo.git();
    let mut lease = Lease::for_this_process(&run_id);
    let Some((card, _alive)) = claim(order, &git, &mut lease)? else { return Ok(()) };
    let mut runner = Runner { factory, machine, adapter, git, card: card.clone(), run_id, stopping };

    let (finished, wait) = mpsc::channel::<()>();
    let ending = thread::scope(|scope| {
        let card = &card;
        scope.spawn(move || {
            while wait.recv_timeout(HEARTBEAT) == Err(RecvTimeoutError::Timeout) {
                // A beat that fails, as on a full disk, is made up for by the next.
                lease.beat(card).unwrap_or(());
            }
        });
        let ending = runner.work().unwrap_or_else(|error| Ending::new(Outcome::Failed, format!("{error:#}")));
        drop(finished);
        ending
    });
    // A card that was moved by hand stays where it was put. Its work is saved.
    let Some(locked) = settle::lock_own(factory, &runner.card)? else {
        return record_open_runs(factory, &runner.card);
    };
    settle::settle(factory, locked, ending)
}

/// Moves the card to `running/` under this run's lease. The lock that is returned says that the run lives.
fn claim(order: &Order, git: &Git, lease: &mut Lease) -> Result<Option<(Card, Flock)>> {
    let Order { factory, adapter, .. } = order;
    let locked = Card::lock(&factory.board, &order.card)?;
    let Some(mut card) = locked.filter(|card| names::digest(&card.text) == order.meta_digest) else {
        return Ok(None);
    };
    fs_err::create_dir_all(card.logs())?;
    fs_err::create_dir_all(card.output())?;
    let alive = Flock::try_take(&card.logs())?.context("its last run is still ending")?;
    set_aside_output(&card)?;
    record_open_runs(factory, &card)?;
    factory.repo.refresh()?;
    let (id, created, branch) = (card.id.clone(), card.created(), choose_branch(git, &card)?);
    lease.beat(&card)?;
    disk::write(&card.logs().join("pid"), format!("{}\n", lease.pid), Durability::Volatile)?;
    card.move_to(&factory.board, State::Running)?;
    card.update(|meta| {
        (meta.id, meta.created, meta.worktree_branch) = (Some(id), Some(created), Some(branch));
        // The card may have been moved back by hand from anywhere.
        meta.next_undealt = false;
        (meta.next, meta.failure_reason, meta.hold_reason, meta.landed_commit, meta.rejected) =
            (None, None, None, None, false);
        meta.runs
            .iter_mut()
            .filter(|run| run.outcome.is_none())
            .for_each(|run| run.outcome = Some(Outcome::Interrupted));
        meta.reset_stage();
        meta.set_status(StageStatus::Running);
        meta.fill_token();
        meta.runs.push(Run {
            run_id: lease.run_id.clone(),
            stage: meta.stage().to_owned(),
            provider: adapter.provider.clone(),
            model: adapter.model.clone(),
            started_at: Some(lease.started_at),
            ..Run::default()
        });
    })?;
    let run = card.meta.runs.last().expect("it was just added").clone();
    factory.record(Event::RunStarted { id: card.job().to_owned(), card: card.id.clone(), run })?;
    Ok(Some((Card::clone(&card), alive)))
}

/// Tells the journal that the runs of a card that was moved by hand are over.
fn record_open_runs(factory: &Factory, card: &Card) -> Result<()> {
    for run in card.meta.runs.iter().filter(|run| run.outcome.is_none()) {
        let run = Run {
            outcome: Some(Outcome::Interrupted),
            ended_at: Some(format::now()),
            reason: Some("its card was moved".into()),
            ..run.clone()
        };
        factory.record(Event::RunEnded { id: card.job().to_owned(), card: card.id.clone(), run })?;
    }
    Ok(())
}

/// Keeps what an earlier run wrote from being taken for this one's. Its notes stay, and so do the cards that
/// it wanted dealt, unless it failed.
fn set_aside_output(card: &Card) -> Result<()> {
    let failed = card.meta.runs.last().is_some_and(|run| run.outcome == Some(Outcome::Failed));
    disk::remove(&card.output().join("run.json"))?;
    disk::remove(&card.logs().join(settle::KILL_FILE))?;
    for name in ["result.md"].into_iter().chain(failed.then_some("cards.yaml")) {
        let (from, to) =
            (card.output().join(name), card.logs().join(format!("run-{}-{name}", card.meta.runs.len())));
        if from.symlink_metadata().is_ok() {
            disk::remove(&to)?;
            disk::rename_new(&from, &to)?;
        }
    }
    Ok(())
}

/// The job's branch. At its first run, a name of bop's making gives way to any branch that is there already.
fn choose_branch(git: &Git, card: &Card) -> Result<String> {
    let wanted = card.branch();
    if !card.meta.runs.is_empty() || card.job() != card.id || !wanted.starts_with("job/") {
        return Ok(wanted);
    }
    // git cannot have both `job` and `job/x`.
    let prefix = if git.branch("job")?.is_some() { "job-" } else { "job/" };
    let spares = (0..100).map(|attempt| names::spare_branch(prefix, card.job(), attempt));
    for name in [wanted].into_iter().filter(|_| prefix == "job/").chain(spares) {
        if git.branch(&name)?.is_none() {
            return Ok(name);
        }
    }
    bail!("every name for its branch is taken; set worktree_branch")
}

impl Runner<'_> {
    fn work(&mut self) -> Result<Ending> {
        let (factory, job) = (self.factory, self.card.job().to_owned());
        if self.card.meta.runs.len() > 1 {
            note(&self.card, &Workspace::salvage(factory, Some(&job))?)?;
        }
        let branch = self.card.branch();
        if let Some(checkout) =
            checkout::all(&factory.repo)?.iter().find(|checkout| checkout.branch.as_ref() == Some(&branch))
        {
            ensure!(
                self.reviews(),
                "its branch {branch} is checked out in {}; switch away from it there, then retry",
                checkout.root.display()
            );
        }
        let (target_tip, branch_tip) = (factory.repo.tip(&self.git)?, self.git.branch(&branch)?);
        let start = self.starting_commit(&target_tip, branch_tip.as_deref())?;

        let mut workspace = Workspace::for_run(factory, &self.git, &job, &self.run_id)?;
        let to = Destination {
            branch: (!self.reviews()).then(|| branch.clone()),
            branch_tip,
            message: format!("{}: {} by {}\n", self.card.id, self.card.meta.stage(), self.adapter.provider),
        };
        let ran = (workspace.check_out(&start, Some(&branch), &target_tip))
            .context("cannot make its workspace")
            .and_then(|()| self.run_in(&mut workspace, to, &format!("{target_tip}...{start}")));
        let saved = workspace.save();

        let mut ending = ran.unwrap_or_else(|error| Ending::new(Outcome::Failed, format!("{error:#}")));
        ending.report = settle::read_report(&self.card)?;
        ending.start_commit = Some(start.clone());
        match saved {
            Err(error) => (ending.outcome, ending.reason) = (Outcome::Failed, format!("{error:#}")),
            Ok(Saved { trouble: Some(trouble), .. }) => {
                (ending.outcome, ending.reason) = (Outcome::Failed, trouble)
            }
            Ok(Saved { commit, notes, .. }) => {
                note(&self.card, &notes)?;
                // No agent was started if there is no commit.
                ending.commit = Some(commit).filter(|commit| !commit.is_empty());
                if let Some(commit) = &ending.commit {
                    ending.changed = self.git.tree_of(commit)? != self.git.tree_of(&target_tip)?;
                    for file in self.card.meta.conflicts.iter().filter(|file| !file.contains('\n')) {
                        let [before, after] =
                            [&start, commit].map(|commit| self.git.lookup(&format!("{commit}:{file}")));
                        ending.resolved.extend((before? != after?).then(|| file.clone()));
                    }
                }
            }
        }
        self.update_rests(&ending)?;
        Ok(ending)
    }

    fn reviews(&self) -> bool {
        self.card.meta.stage() == REVIEW_STAGE
    }

    /// The job's branch, which for the stage that writes the code has the target merged in.
    fn starting_commit(&mut self, target_tip: &str, branch_tip: Option<&str>) -> Result<Oid> {
        let (git, meta) = (&self.git, &self.card.meta);
        let Some(head) = branch_tip else {
            ensure!(
                meta.head_commit.is_none() && !self.reviews_earlier_work(),
                "its branch {} is gone",
                self.card.branch()
            );
            return Ok(target_tip.to_owned());
        };
        let builds = meta.stage() == IMPLEMENT_STAGE || self.card.input().join("findings.md").exists();
        if !builds || git.contains(head, target_tip)? {
            return Ok(head.to_owned());
        }
        if git.contains(target_tip, head)? {
            return Ok(target_tip.to_owned());
        }
        let (tree, conflicts) = match git.merge(head, target_tip)? {
            Merge::Clean(tree) => (tree, Vec::new()),
            Merge::Conflicted(tree, files) => (tree, files),
        };
        // On the card, so that a provider that takes over hears of them too.
        if !conflicts.is_empty()
            && let Some(mut card) = Card::lock(&self.factory.board, &self.card.dir)?
        {
            card.update(|meta| {
                meta.conflicts.retain(|file| !conflicts.contains(file));
                meta.conflicts.extend(conflicts.into_iter().take(1000));
            })?;
            self.card = Card::clone(&card);
        }
        git.commit(
            &tree,
            &[head, target_tip],
            &format!("Merge {} into {}\n", self.factory.repo.target, self.card.branch()),
            false,
        )
    }

    fn reviews_earlier_work(&self) -> bool {
        self.reviews() && self.card.job() != self.card.id
    }

    fn run_in(&self, workspace: &mut Workspace, to: Destination, range: &str) -> Result<Ending> {
        let (factory, card, logs) = (self.factory, &self.card, self.card.logs());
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
                Ok(_) if !card.meta.conflicts.is_empty() && !self.reviews() => break,
                Ok(status) => (Outcome::Failed, process::describe(status) + &last_line(&setup_log, from)?),
                Err(stop) => stop,
            };
            return Ok(Ending::new(failure.0, format!("set-up failed: `{line}` {}", failure.1)));
        }
        if !config.workspace.setup.is_empty() {
            workspace.note_setup()?;
        }
        if self.reviews() {
            let output = format!("--output={}", logs.join(prompt::DIFF_FILE).display());
            self.git.run(&["diff", "--no-ext-diff", "--no-textconv", "--no-color", &output, range, "--"])?;
        }
        let prompt_file = logs.join("prompt.md");
        disk::write(
            &prompt_file,
            prompt::render(factory, card, &self.adapter.provider)?,
            Durability::Volatile,
        )?;

        let timeout = card.meta.timeout_seconds.unwrap_or(config.timeout_seconds.get());
        let mut command = self.adapter_command(workspace, [&prompt_file, &stdout, &stderr], timeout)?;
        let from = (disk::size(&stdout)?, disk::size(&stderr)?);
        let leeway = if self.adapter.program.is_none() { BUILTIN_LEEWAY } else { Duration::ZERO };
        workspace.begin(card.job(), &self.run_id, to)?;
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
                disk::write(&card.output().join("result.md"), end, Durability::Volatile)?;
            }
        }
        Ok(ending)
    }

    fn adapter_command(&self, workspace: &Workspace, files: [&Path; 3], timeout: u64) -> Result<Command> {
        let (card, adapter, machine) = (&self.card, self.adapter, self.machine);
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
            ("BOP_TOKEN_BUDGET", &budget(&card.meta).map_or(String::new(), |budget| budget.to_string())),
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
        let stop = |elapsed| -> Result<Option<Stop>> {
            let used = || settle::read_report(&self.card).map(|report| report.completion_tokens);
            Ok(if self.stopping.load(Ordering::Relaxed) || !self.card.dir.is_dir() {
                Some((Outcome::Interrupted, "was interrupted".into()))
            } else if elapsed >= limit {
                Some((Outcome::Timeout, format!("timed out after {} s", limit.as_secs())))
            } else if logged()? > log_limit {
                Some((
                    Outcome::Failed,
                    format!("was stopped, as its logs passed max_log_mb ({max_log_mb} MiB)"),
                ))
            } else if let Some((used, budget)) = budget(&self.card.meta)
                .map(|budget| used().map(|used| used.zip(Some(budget))))
                .transpose()?
                .flatten()
                && used > budget
                && self.adapter.program.is_some()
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

    fn update_rests(&self, ending: &Ending) -> Result<()> {
        let (board, adapter) = (&self.factory.board, self.adapter);
        match ending.outcome {
            Outcome::RateLimited => {
                let untold = Rests::change(board, |rests| {
                    rests.strike(adapter, &ending.report, &ending.reason, format::now())
                })?;
                untold.map_or(Ok(()), |rest| {
                    self.factory.record(Event::NeedsUser { id: None, reason: rest.describe() })
                })
            }
            Outcome::Success if Rests::read(board).knows(adapter) => {
                Rests::change(board, |rests| rests.served(adapter))
            }
            _ => Ok(()),
        }
    }
}

fn budget(meta: &Meta) -> Option<u64> {
    meta.stage_budgets.get(meta.stage()).copied().filter(|&budget| budget > 0)
}

fn timed_out(seconds: u64) -> String {
    format!("timed out after {seconds} s; raise timeout_seconds, or retry to go on from its work so far")
}

/// `: ` and the last thing that a log says after `from`, or nothing.
fn last_line(log: &Path, from: u64) -> Result<String> {
    let end = disk::read_tail(log, from, 4 * KIB)?.unwrap_or_default();
    Ok(end
        .lines()
        .map(str::trim)
        .rfind(|line| !line.is_empty())
        .map_or(String::new(), |line| format!(": {}", shorten(line, 200))))
}

/// Starts a runner, and gives it its order.
pub(super) fn spawn(machine: &Machine, order: &Order) -> Result<std::process::Child> {
    use std::process::Stdio;
    let mut command = process::command(&machine.program);
    let mut child = process::spawn(
        command.arg("runner").stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()),
    )?;
    child.stdin.take().expect("it is piped").write_all(&serde_json::to_vec(order)?)?;
    Ok(child)
}
