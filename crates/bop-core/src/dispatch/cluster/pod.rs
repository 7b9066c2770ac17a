//! The pod's first process, which makes the attempt and leaves its work for the host to fetch.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use jiff::Timestamp;

use super::POD_DIR;
use super::keys::Keys;
use super::parcel::{Order, Work};
use super::wire::{LINGER, SILENCE};
use crate::board::Board;
use crate::board::card::Card;
use crate::confinement::Confinement;
use crate::disk;
use crate::dispatch::attempt::{Attempt, Ending};
use crate::dispatch::providers::Adapter;
use crate::factory::Factory;
use crate::format::meta::Outcome;
use crate::format::report::Report;
use crate::machine::Machine;
use crate::pool::Pool;
use crate::process::{self, StopSignal};
use crate::repo::{self, git::Oid};
use crate::workspace::{Stop, Workspace};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// With [`SILENCE`], this keeps what a lost pod loses under a minute.
const CHECKPOINT: Duration = Duration::from_secs(20);
pub(super) const POLL: Duration = Duration::from_millis(20);

pub(super) fn file(name: &str) -> PathBuf {
    Path::new(POD_DIR).join(name)
}

fn modified(path: &Path) -> Option<Timestamp> {
    path.metadata().ok()?.modified().ok()?.try_into().ok()
}

/// How long ago the pod said what the host last acknowledged.
fn silence() -> Option<Duration> {
    let heard: Timestamp = disk::read_cache(&file("heard"))?;
    Some(Timestamp::now().duration_since(heard).try_into().unwrap_or_default())
}

/// Waits for the order, makes the attempt, and stays until the host has the work.
pub fn work(machine: &Machine, version: &str) -> Result<()> {
    ensure!(version == VERSION, "the image has bop {VERSION}, and the board {version}; rebuild the image");
    repo::check_git()?;
    let (signal, began) = (StopSignal::catch()?, Instant::now());
    let is_forsaken = || file("leave").exists() || silence().unwrap_or(began.elapsed()) > LINGER;
    while !file("order").exists() {
        ensure!(!signal.has_come() && !is_forsaken(), "no order came");
        thread::sleep(POLL);
    }
    let order = Order::unpack(&file("order"))?;
    let mut work = attempt(&order, machine, &signal)
        .unwrap_or_else(|error| Work { ending: Some(error.into()), ..Work::default() });
    if let Some(Ending { reason, summary, .. }) = &mut work.ending {
        let keys = Keys::of_secret();
        for text in [Some(reason), summary.as_mut()].into_iter().flatten() {
            *text = String::from_utf8_lossy(&keys.masked(text.as_bytes())).into_owned();
        }
    }
    work.set_aside = order.set_aside()?;
    work.pack(&order, &file("work.zip"))?;
    while !is_forsaken() {
        thread::sleep(POLL);
    }
    Ok(())
}

/// Why the agent has to stop, if it has.
fn reason_to_stop(signal: &StopSignal) -> Option<Stop> {
    if signal.has_come() {
        Some((Outcome::Died, "lost its pod".into()))
    } else if file("stop").exists() {
        Some((Outcome::Interrupted, "was interrupted".into()))
    } else if silence().is_none_or(|silence| silence > SILENCE) {
        Some((Outcome::Interrupted, "was stopped, as its pod lost touch with the board".into()))
    } else {
        None
    }
}

fn attempt(order: &Order, machine: &Machine, signal: &StopSignal) -> Result<Work> {
    let (board, route) = (Board::at(&file("order/board"))?, &order.route);
    let machine = Machine { cache: file("cache"), ..machine.clone() };
    let card = &Card::read(&board, &order.card).context("the order has no card")?;
    fs_err::create_dir_all(card.output())?;
    let (pool, repo) = (Pool::of(&machine, &board, &order.repo)?, order.repo.clone());
    let factory = &Factory {
        machine,
        board,
        settings: order.settings.clone(),
        repo,
        confinement: Confinement::Off,
        pool,
    };
    let git = factory.repo.git();

    if let Some(commit) = &order.adapter_commit {
        git.run(&["read-tree", "--reset", "-u", commit])?;
    }
    let mut adapter = match Adapter::resolve(factory, &order.provider, order.model.as_deref()) {
        Ok(adapter) => adapter,
        Err(unusable) => {
            let report = Report { needs_user: Some(true), ..Report::default() };
            disk::write_unsynced(&card.output().join("run.json"), disk::json(&report)?)?;
            let ending = Ending::new(Outcome::RateLimited, format!("in the pod, {}", unusable.reason));
            return Ok(Work { ending: Some(ending), ..Work::default() });
        }
    };
    adapter.env.insert("BOP_CONFINED".into(), "1".into());

    process::mark_children(&route.run_id);
    let last = Cell::new(Instant::now());
    let sent = Cell::new(None);
    let interruption = &|workspace: &Workspace| {
        if last.get().elapsed() < CHECKPOINT {
            return reason_to_stop(signal);
        }
        guarded(signal, &route.run_id, || {
            // The agent is changing the files meanwhile. A checkpoint that fails is made up for by the next.
            match checkpoint(order, card, workspace, sent.take()) {
                Ok(content) => sent.set(Some(content)),
                Err(error) => eprintln!("bop: no checkpoint: {error:#}"),
            }
            last.set(Instant::now());
        })
    };
    let workspace = Workspace::from_slot(order.slot, factory, &git, card.job(), &route.run_id)?;
    let (ending, saved) = Attempt { factory, adapter: &adapter, card, route, interruption }.make(workspace);
    let saved =
        saved.map_err(|error| anyhow!("only a checkpoint of its work is kept: {}", error.root_cause()))?;
    if let Some(trouble) = saved.trouble {
        bail!(trouble);
    }
    Ok(Work { commit: saved.commit, notes: saved.notes, ending: Some(ending), ..Work::default() })
}

/// What tells one checkpoint from another: its trees, and when the card's output was last written.
type Content = (Option<Vec<Oid>>, Option<Timestamp>);

/// Packs the work so far for the host, unless it is what was `sent`.
fn checkpoint(order: &Order, card: &Card, workspace: &Workspace, sent: Option<Content>) -> Result<Content> {
    let checkpoint = if card.meta.reviews() { None } else { workspace.checkpoint()? };
    let outputs = disk::walk(&card.output()).flatten().filter_map(|entry| modified(entry.path()));
    let content = (checkpoint.as_ref().map(|checkpoint| checkpoint.trees.clone()), outputs.max());
    if sent.as_ref() != Some(&content) {
        let work = checkpoint.map(|checkpoint| Work::of_checkpoint(order, checkpoint));
        work.unwrap_or_default().pack(order, &file("checkpoint.zip"))?;
    }
    Ok(content)
}

/// Does something that can take long, and ends the run's processes meanwhile if there is reason to. The host counts
/// on the agent stopping in time.
fn guarded(signal: &StopSignal, run_id: &str, slow: impl FnOnce()) -> Option<Stop> {
    let (finished, wait) = mpsc::channel::<()>();
    thread::scope(|scope| {
        let guard = scope.spawn(move || {
            while wait.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {
                if let Some(stop) = reason_to_stop(signal) {
                    process::end_marked(run_id).unwrap_or_else(|error| eprintln!("bop: {error:#}"));
                    return Some(stop);
                }
            }
            None
        });
        slow();
        drop(finished);
        guard.join().expect("signalling does not panic")
    })
}
