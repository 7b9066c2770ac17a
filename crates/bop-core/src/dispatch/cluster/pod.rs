//! The pod's side. Its first process makes the attempt, and each connection from the host has a process that
//! answers. They share only the files in the pod's volume, so a connection can come and go.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, BufReader};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{iter, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use jiff::Timestamp;

use super::POD_DIR;
use super::keys::Keys;
use super::parcel::{Order, Work};
use super::wire::{self, Answer, Ask, LINGER, LOGS, MAX_PIECE, SILENCE, Span};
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
use crate::repo;
use crate::workspace::{Stop, Workspace};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// With [`SILENCE`], this keeps what a lost pod loses under a minute.
const CHECKPOINT: Duration = Duration::from_secs(20);
/// How long an answer waits for news, and so how long a request to stop may take to arrive.
const LONGEST_ANSWER: Duration = Duration::from_secs(1);
/// Logs are gathered for this long, so that a chatty agent does not flood the API server.
const SHORTEST_ANSWER: Duration = Duration::from_millis(200);
const POLL: Duration = Duration::from_millis(20);

fn file(name: &str) -> PathBuf {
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

/// The pod's first process: waits for the order, makes the attempt, and stays until the host has the work.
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

    let (last, sent) = (Cell::new(Instant::now()), Cell::new(None));
    let checkpoint = |workspace: &Workspace| -> Result<()> {
        let checkpoint = if card.meta.reviews() { None } else { workspace.checkpoint()? };
        let outputs = disk::walk(&card.output()).flatten().map(|entry| modified(entry.path()));
        let news = Some((checkpoint.as_ref().map(|checkpoint| checkpoint.trees.clone()), outputs.max()));
        if sent.take() != news {
            let work = checkpoint.map(|checkpoint| Work::of_checkpoint(order, checkpoint));
            work.unwrap_or_default().pack(order, &file("checkpoint.zip"))?;
        }
        sent.set(news);
        Ok(())
    };
    process::mark_children(&route.run_id);
    let interruption = &|workspace: &Workspace| -> Option<Stop> {
        if last.get().elapsed() < CHECKPOINT {
            return reason_to_stop(signal);
        }
        // A checkpoint can take long, and the host counts on the agent stopping in time.
        let (finished, wait) = mpsc::channel::<()>();
        thread::scope(|scope| {
            let guard = scope.spawn(move || {
                let ticks = iter::from_fn(|| {
                    (wait.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout)).then_some(())
                });
                let stop = ticks.into_iter().find_map(|()| reason_to_stop(signal))?;
                process::end_marked(&route.run_id).unwrap_or_else(|error| eprintln!("bop: {error:#}"));
                Some(stop)
            });
            // The agent is changing the files meanwhile. A checkpoint that fails is made up for by the next.
            checkpoint(workspace).unwrap_or_else(|error| eprintln!("bop: no checkpoint: {error:#}"));
            last.set(Instant::now());
            drop(finished);
            guard.join().expect("signalling does not panic")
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

/// Answers the host on standard input and output, for as long as the connection lasts.
pub fn answer() -> Result<()> {
    let (mut asks, mut answers) = (io::stdin().lock(), io::stdout().lock());
    let mut outbox = None;
    loop {
        let (mut ask, [piece]) = wire::receive::<Ask, 1>(&mut asks)?;
        if let Some(heard) = ask.heard {
            disk::write_unsynced(&file("heard"), disk::json(&heard)?)?;
        }
        for (name, _) in [("stop", ask.stop), ("leave", ask.leave)].iter().filter(|(_, asked)| *asked) {
            disk::append_to(&file(name))?;
        }
        if ask.leave {
            return Ok(());
        }
        if !piece.is_empty() && !file("order").exists() {
            let order = File::options()
                .read(true)
                .write(true)
                .create(true)
                .truncate(false)
                .open(file("order.zip"))?;
            ask.order.store(&piece, &order)?;
            if ask.order.is_at_end() {
                let unzipped = tempfile::tempdir_in(POD_DIR)?;
                zip::ZipArchive::new(BufReader::new(order))?.extract(&unzipped)?;
                disk::rename_new(&unzipped.keep(), &file("order"))?;
                disk::remove(&file("order.zip"))?;
            }
        }
        if outbox.is_none() {
            let order = disk::read_json::<Order>(&file("order/order.json"))?;
            outbox = order.map(|order| Outbox {
                logs: order.card.join("logs"),
                keys: Keys::of_secret(),
                parcel: None,
            });
        }
        let (work, pieces) = outbox.as_mut().map(|outbox| outbox.news(&ask)).transpose()?.unwrap_or_default();
        wire::send(
            &mut answers,
            &Answer { now: Timestamp::now(), has_order: outbox.is_some(), work },
            &pieces,
        )?;
    }
}

struct Outbox {
    logs: PathBuf,
    keys: Keys,
    /// It stays open, so that a slow transfer can finish although a newer checkpoint has been made.
    parcel: Option<(File, Span)>,
}

impl Outbox {
    /// Waits a little for what the host lacks.
    fn news(&mut self, ask: &Ask) -> Result<(Span, [Vec<u8>; 4])> {
        let asked = Instant::now();
        loop {
            let (has_ended, waited) = (file("work.zip").exists(), asked.elapsed());
            let is_sending = self.parcel.as_ref().is_some_and(|(_, span)| span.name == ask.work.name)
                && !ask.work.is_at_end();
            if has_ended || is_sending || waited > SHORTEST_ANSWER {
                let (mut pieces, mut span) = (<[Vec<u8>; 4]>::default(), Span::default());
                for ((piece, name), offset) in pieces.iter_mut().zip(LOGS).zip(ask.logs) {
                    *piece = self.keys.read(&self.logs.join(name), offset, has_ended)?;
                }
                if has_ended || !is_sending {
                    self.open(if has_ended { "work.zip" } else { "checkpoint.zip" })?;
                }
                // The host hangs up when it has the work, so that comes after the last of the logs.
                let has_more = has_ended && pieces.iter().any(|piece| piece.len() as u64 == MAX_PIECE);
                if let Some((parcel, whole)) = self.parcel.as_ref().filter(|_| !has_more) {
                    span = if whole.name == ask.work.name { ask.work.clone() } else { whole.clone() };
                    pieces[3] = span.piece(parcel)?;
                }
                if pieces.iter().any(|piece| !piece.is_empty()) || waited > LONGEST_ANSWER {
                    return Ok((span, pieces));
                }
            }
            thread::sleep(POLL);
        }
    }

    fn open(&mut self, name: &str) -> Result<()> {
        if let Some(parcel) = disk::if_found(File::open(file(name)))? {
            let found = parcel.metadata()?;
            let name = format!("{name} {:?}", found.modified()?);
            self.parcel = Some((parcel, Span { name, offset: 0, length: found.len() }));
        }
        Ok(())
    }
}
