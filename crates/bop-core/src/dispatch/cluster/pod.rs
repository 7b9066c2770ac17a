//! The pod's side. Its first process makes the attempt, and each connection from the host has a process that
//! answers. They share only the files in the pod's volume, so a connection can come and go.

use std::cell::Cell;
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;

use super::POD_DIR;
use super::keys::Keys;
use super::parcel::{Order, Work};
use super::wire::{self, Answer, Ask, LOGS, MAX_CHUNK, MAX_PARCEL, SILENCE};
use crate::board::Board;
use crate::board::card::Card;
use crate::disk::{self, Durability};
use crate::dispatch::attempt::{Attempt, Stop};
use crate::dispatch::providers::Adapter;
use crate::dispatch::settle::Ending;
use crate::factory::Factory;
use crate::format::meta::Outcome;
use crate::format::report::Report;
use crate::machine::Machine;
use crate::process::StopSignal;
use crate::workspace::sandbox::Confinement;
use crate::workspace::{Pool, Workspace};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// With [`SILENCE`], this keeps what a lost pod loses under a minute.
const CHECKPOINT: Duration = Duration::from_secs(20);
/// How long a pod keeps its work for a board that has gone quiet.
const LINGER: Duration = Duration::from_secs(600);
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
    let heard: Timestamp = disk::read_json(&file("heard")).ok()??;
    Some(Timestamp::now().duration_since(heard).try_into().unwrap_or_default())
}

/// The pod's first process: waits for the order, makes the attempt, and stays until the host has the work.
pub fn work(machine: &Machine, version: &str) -> Result<()> {
    ensure!(version == VERSION, "the image has bop {VERSION}, and the board {version}; rebuild the image");
    let (signal, began) = (StopSignal::catch()?, Instant::now());
    let is_forsaken = || file("leave").exists() || silence().unwrap_or(began.elapsed()) > LINGER;
    // A large order can take so long to arrive that the host must be heard from again.
    while !(file("order").exists() && silence().is_some_and(|silence| silence < SILENCE)) {
        ensure!(!signal.has_come() && !is_forsaken(), "no order came");
        thread::sleep(POLL);
    }
    let order = Order::unpack(&file("order"))?;
    let output = order.card.join("output");
    let mut work = attempt(&order, machine, &signal)
        .unwrap_or_else(|error| Work { ending: Some(error.into()), ..Work::default() });
    if let Some(Ending { reason, summary, .. }) = &mut work.ending {
        let keys = Keys::of_secret();
        for text in [Some(reason), summary.as_mut()].into_iter().flatten() {
            *text = String::from_utf8_lossy(&keys.masked(text.as_bytes())).into_owned();
        }
    }
    work.pack(&order, &output, &file("work.zip"))?;
    while !is_forsaken() {
        thread::sleep(POLL);
    }
    Ok(())
}

fn attempt(order: &Order, machine: &Machine, signal: &StopSignal) -> Result<Work> {
    let (board, route) = (Board::at(&file("order/board"))?, &order.route);
    let machine = &Machine { cache: file("cache"), ..machine.clone() };
    let card = &Card::read(&board, &order.card).context("the order has no card")?;
    fs_err::create_dir_all(card.output())?;
    let (pool, repo) = (Pool::of(machine, &board, &order.repo)?, order.repo.clone());
    let factory =
        &Factory { board, settings: order.settings.clone(), repo, confinement: Confinement::Off, pool };
    let git = factory.repo.git();

    // An adapter that the repository holds comes from the target, so that no agent can rewrite its own reviewer.
    let command = order.settings.providers.providers.values().find_map(|entry| entry.command.as_ref());
    if let Some(command) = command
        && git.entry(&route.target_tip, command)?.is_some()
    {
        git.run(&["read-tree", "--reset", "-u", &route.target_tip])?;
    }
    let mut adapter = match Adapter::resolve(factory, machine, &order.provider, order.model.as_deref()) {
        Ok(adapter) => adapter,
        Err(unusable) => {
            let report = Report { needs_user: Some(true), ..Report::default() };
            disk::write(&card.output().join("run.json"), disk::json(&report)?, Durability::Volatile)?;
            let ending = Ending::new(Outcome::RateLimited, format!("in the pod, {}", unusable.reason));
            return Ok(Work { ending: Some(ending), ..Work::default() });
        }
    };
    adapter.env.insert("BOP_CONFINED".into(), "1".into());

    let (last, sent) = (Cell::new(Instant::now()), Cell::new(None));
    let checkpoint = |workspace: &Workspace| -> Result<()> {
        let commit = if card.meta.reviews() { None } else { workspace.checkpoint()? };
        let tree = commit.as_ref().map(|commit| git.tree_of(commit)).transpose()?;
        let news = Some((tree, disk::entries(&card.output())?.iter().map(|file| modified(file)).max()));
        if sent.take() != news {
            Work { commit, ..Work::default() }.pack(order, &card.output(), &file("checkpoint.zip"))?;
        }
        sent.set(news);
        Ok(())
    };
    let interruption = &|workspace: &Workspace| -> Option<Stop> {
        if signal.has_come() {
            return Some((Outcome::Died, "lost its pod".into()));
        } else if file("stop").exists() {
            return Some((Outcome::Interrupted, "was interrupted".into()));
        } else if silence().is_none_or(|silence| silence > SILENCE) {
            return Some((Outcome::Interrupted, "was stopped, as its pod lost touch with the board".into()));
        } else if last.get().elapsed() > CHECKPOINT {
            // The agent is changing the files meanwhile. A checkpoint that fails is made up for by the next.
            checkpoint(workspace).unwrap_or_else(|error| eprintln!("bop: no checkpoint: {error:#}"));
            last.set(Instant::now());
        }
        None
    };
    let workspace = Workspace::from_slot(order.slot, factory, &git, card.job(), &route.run_id)?;
    let (ending, saved) =
        Attempt { factory, machine, adapter: &adapter, card, route, interruption }.make(workspace);
    let saved = saved?;
    if let Some(trouble) = saved.trouble {
        bail!(trouble);
    }
    Ok(Work { commit: saved.commit, notes: saved.notes, ending: Some(ending), set_aside: Vec::new() })
}

/// Answers the host on standard input and output, for as long as the connection lasts.
pub fn answer() -> Result<()> {
    let (mut asks, mut answers, keys) = (io::stdin().lock(), io::stdout().lock(), Keys::of_secret());
    let mut logs = None;
    while let Some(ask) = wire::receive::<Ask>(&mut asks)? {
        if ask.order > 0 {
            let mut order = tempfile::tempfile_in(POD_DIR)?;
            wire::receive_bytes(&mut asks, ask.order, MAX_PARCEL, &mut order)?;
            let unzipped = tempfile::tempdir_in(POD_DIR)?;
            zip::ZipArchive::new(BufReader::new(order))?.extract(&unzipped)?;
            disk::rename_new(&unzipped.keep(), &file("order"))?;
        }
        if let Some(heard) = ask.heard {
            disk::write(&file("heard"), disk::json(&heard)?, Durability::Volatile)?;
        }
        for (name, _) in [("stop", ask.stop), ("leave", ask.leave)].iter().filter(|(_, asked)| *asked) {
            disk::append_to(&file(name))?;
        }
        if ask.leave {
            break;
        }
        if logs.is_none() {
            logs = disk::read_json::<Order>(&file("order/order.json"))?.map(|order| order.card.join("logs"));
        }
        let (mut answer, mut pieces, mut parcel) = (Answer::default(), Vec::new(), None);
        let asked = Instant::now();
        while let Some(logs) = &logs {
            let (has_ended, waited) = (file("work.zip").exists(), asked.elapsed());
            if has_ended || waited > SHORTEST_ANSWER {
                pieces.clear();
                for (index, name) in LOGS.iter().enumerate() {
                    let piece = keys.read(&logs.join(name), ask.offsets[index], has_ended)?;
                    answer.logs[index] = piece.len() as u64;
                    pieces.extend(piece);
                }
                // The work comes after the last of the logs.
                let ready = if has_ended { "work.zip" } else { "checkpoint.zip" };
                answer.made = modified(&file(ready)).filter(|&made| match has_ended {
                    true => answer.logs.iter().all(|&length| length < MAX_CHUNK),
                    false => Some(made) != ask.checkpoint,
                });
                parcel = answer.made.map(|_| std::fs::File::open(file(ready))).transpose()?;
                if !pieces.is_empty() || parcel.is_some() || waited > LONGEST_ANSWER {
                    break;
                }
            }
            thread::sleep(POLL);
        }
        answer.parcel = parcel.as_mut().map_or(Ok(0), wire::rewound)?;
        (answer.now, answer.has_order) = (Timestamp::now(), logs.is_some());
        match parcel {
            Some(parcel) => wire::send(&mut answers, &answer, pieces.chain(parcel))?,
            None => wire::send(&mut answers, &answer, &pieces[..])?,
        }
    }
    Ok(())
}
