//! The runner: a small detached process that sees one run through, whatever becomes of the dispatcher.
//!
//! It claims the card, readies a workspace, runs the adapter, saves the work and settles the card. If it dies
//! on the way, [`reap::reap`] does the last two.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::attempt::{Attempt, Ending, read_report};
use super::cluster::{self, Remote};
use super::lease::{HEARTBEAT, Lease};
use super::prompt;
use super::providers::Adapter;
use super::reap;
use super::rests::{CLUSTER, Resting, Rests, SETUP};
use super::route::Route;
use super::settle::{self, note};
use crate::board::State;
use crate::board::card::Card;
use crate::board::journal::Event;
use crate::disk::{self, Flock};
use crate::factory::Factory;
use crate::format::config::Executor;
use crate::format::meta::{Outcome, Run, StageStatus};
use crate::format::report::Report;
use crate::format::{self, names};
use crate::machine::Machine;
use crate::process::{self, StopSignal};
use crate::repo::git::Git;
use crate::workspace::{Saved, Workspace, setup};

/// For how many rests set-up is waited for before the user is needed. They add up to a quarter of an hour.
const SETUP_RESTS: u32 = 4;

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
    adapter: &'a Adapter,
    git: Git,
    card: Card,
    run_id: String,
    signal: StopSignal,
}

pub fn run(mut order: Order, machine: Machine) -> Result<()> {
    order.factory.machine = machine;
    let Order { factory, adapter, .. } = &order;
    let run_id = uuid::Uuid::now_v7().to_string();
    process::mark_children(&run_id);
    format::assume_utc_offset(order.utc_offset)?;
    let signal = StopSignal::catch()?;
    let git = factory.repo.git();
    let mut lease = Lease::for_this_process(&run_id);
    let Some((card, _alive)) = claim(&order, &git, &mut lease)? else { return Ok(()) };
    let mut runner = Runner { factory, adapter, git, card: card.clone(), run_id, signal };

    let (finished, wait) = mpsc::channel::<()>();
    let ending = thread::scope(|scope| {
        let card = &card;
        scope.spawn(move || {
            while wait.recv_timeout(HEARTBEAT) == Err(RecvTimeoutError::Timeout) {
                // A beat that fails, as on a full disk, is made up for by the next.
                lease.beat(card).unwrap_or(());
            }
        });
        let ending = runner.work().unwrap_or_else(|error| runner.end_with(error));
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
    let locked = Card::lock_soon(&factory.board, &order.card)?;
    let Some(mut card) = locked.filter(|card| names::digest(&card.text) == order.meta_digest) else {
        return Ok(None);
    };
    fs_err::create_dir_all(card.logs())?;
    fs_err::create_dir_all(card.output())?;
    let alive = Flock::try_take(&card.logs())?.context("its last run is still ending")?;
    record_open_runs(factory, &card)?;
    set_aside_output(&card)?;
    disk::remove(&card.logs().join(settle::KILL_FILE))?;
    disk::remove(&card.logs().join(cluster::WAITING_FILE))?;
    factory.repo.refresh()?;
    let (id, created) = (card.id.clone(), card.created());
    let branch =
        if card.has_branch() { card.branch() } else { git.free_branch(&card.branch(), card.job(), None)? };
    // Any trouble with the target or the branch is for the run to report.
    let is_first =
        card.job() == card.id && card.meta.head_commit.is_none() && matches!(git.branch(&branch), Ok(None));
    let first_base = factory.repo.tip(git).ok().filter(|_| is_first);
    lease.beat(&card)?;
    disk::write_unsynced(&card.logs().join("pid"), format!("{}\n", lease.pid))?;
    card.move_to(&factory.board, State::Running)?;
    card.update(|meta| {
        meta.id = Some(id);
        meta.created = Some(created);
        meta.worktree_branch = Some(branch);
        meta.base_commit = first_base.or(meta.base_commit.take());
        // The card may have been moved back by hand from anywhere.
        meta.next_undealt = false;
        meta.next = None;
        meta.failure_reason = None;
        meta.hold_reason = None;
        meta.landed_commit = None;
        meta.rejected = false;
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
        let report = factory.board.look_up(&card.id)?.as_ref().map(read_report).transpose()?;
        let mut run = run.clone();
        run.close(Outcome::Interrupted, report.unwrap_or_default());
        run.reason = Some("its card was moved".into());
        factory.record(Event::RunEnded { id: card.job().to_owned(), card: card.id.clone(), run })?;
    }
    Ok(())
}

/// Keeps what an earlier run wrote from being taken for this one's. Its notes stay, and so do the cards that
/// it wanted dealt, unless it failed.
fn set_aside_output(card: &Card) -> Result<()> {
    let failed = card.meta.runs.last().is_some_and(|run| run.outcome == Some(Outcome::Failed));
    disk::remove(&card.output().join("run.json"))?;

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

impl Runner<'_> {
    fn work(&mut self) -> Result<Ending> {
        let (factory, job) = (self.factory, self.card.job().to_owned());
        if self.card.meta.runs.len() > 1 {
            note(&self.card, &reap::salvage(factory, Some(&job))?)?;
            // An earlier run's pod may have sent its output just now.
            set_aside_output(&self.card)?;
        }
        let route = Route::find(factory, &self.git, &mut self.card, &self.run_id, &self.adapter.provider)?;
        let (mut ending, saved) = self.attempt(&route)?;

        ending.report = read_report(&self.card)?;
        ending.start_commit = Some(route.start.clone());
        match saved {
            Err(error) => ending.overrule(Outcome::Failed, format!("{error:#}")),
            Ok(Saved { trouble: Some(trouble), .. }) => ending.overrule(Outcome::Failed, trouble),
            Ok(Saved { commit, notes, .. }) => {
                note(&self.card, &notes)?;
                if let Some(commit) = &commit {
                    ending.changed = self.git.tree_of(commit)? != self.git.tree_of(&route.target_tip)?;
                }
                ending.commit = commit;
                ending.notes = notes;
            }
        }
        match ending.outcome {
            Outcome::RateLimited => self.rest(self.adapter.resting(), &ending.report, &ending.reason)?,
            Outcome::Success => Rests::served(&factory.board, &[self.adapter.resting(), CLUSTER, SETUP])?,
            _ => self.wait_out_setup(&route, &mut ending)?,
        }
        Ok(ending)
    }

    fn attempt(&self, route: &Route) -> Result<(Ending, Result<Saved>)> {
        let Self { factory, adapter, ref card, ref git, .. } = *self;
        let is_stopped = || self.signal.has_come() || !card.dir.is_dir();
        let write_prompt =
            |output: PathBuf| prompt::write(factory, git, card, route, &adapter.provider, &output);
        match factory.settings.config.executor {
            Executor::Local => {
                write_prompt(card.output())?;
                let workspace = Workspace::for_run(factory, git, card.job(), &self.run_id)?;
                let interruption =
                    &|_: &Workspace| is_stopped().then(|| (Outcome::Interrupted, "was interrupted".into()));
                Ok(Attempt { factory, adapter, card, route, interruption }.make(workspace))
            }
            Executor::Kubernetes => {
                write_prompt(cluster::card_dir(card).join("output"))?;
                let (ending, saved) = Remote::run(factory, card, adapter, route, &is_stopped)?;
                Ok((ending, Ok(saved)))
            }
        }
    }

    /// A cluster that will not run pods is no fault of the card's, and stops all cards as a provider would.
    fn end_with(&self, error: anyhow::Error) -> Ending {
        let Some(cluster::Refusal(reason)) = error.downcast_ref() else { return error.into() };
        let report = Report { needs_user: Some(true), ..Report::default() };
        let rested = self.rest(CLUSTER, &report, reason);
        rested.map_or_else(Ending::from, |()| Ending::new(Outcome::Interrupted, reason.clone()))
    }

    /// The same goes for set-up that has worked before. On the very same commit, its failure is an outage, which may
    /// pass. On another, the target may be what the user has to mend.
    fn wait_out_setup(&self, route: &Route, ending: &mut Ending) -> Result<()> {
        let Some(failure) = &ending.setup_failure else { return Ok(()) };
        let Factory { board, repo, settings, .. } = self.factory;
        let (tip, successes) = (repo.tip(&self.git)?, setup::successes(self.factory));
        // A pod has the target only as far as the job's branch does.
        let has_tried_tip =
            settings.config.executor == Executor::Local || self.git.contains(&route.start, &tip)?;
        if has_tried_tip && !successes.is_empty() {
            let rests = Rests::read(board);
            let is_outage = successes.contains(&tip) || rests.has_taken(SETUP, 1);
            let needs_user = Some(!is_outage || rests.has_taken(SETUP, SETUP_RESTS));
            self.rest(SETUP, &Report { needs_user, ..Report::default() }, failure)?;
            ending.outcome = Outcome::Interrupted;
        }
        Ok(())
    }

    fn rest(&self, who: Resting, report: &Report, reason: &str) -> Result<()> {
        let untold =
            Rests::change(&self.factory.board, |rests| rests.strike(who, report, reason, format::now()))?;
        untold.map_or(Ok(()), |rest| {
            self.factory.record(Event::NeedsUser { id: None, reason: rest.describe() })
        })
    }
}

/// Starts a runner, and gives it its order.
pub(super) fn spawn(order: &Order) -> Result<Child> {
    let mut command = process::command(&order.factory.machine.program);
    let mut child = process::spawn(
        command.arg("runner").stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()),
    )?;
    child.stdin.take().expect("it is piped").write_all(&serde_json::to_vec(order)?)?;
    Ok(child)
}
