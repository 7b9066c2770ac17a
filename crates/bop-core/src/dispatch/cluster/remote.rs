//! The host's side of a run in a pod.
//!
//! `<pool>/pods/<slot>/run.json` is written before the Job is made and removed after it is deleted, so whoever
//! finds one that nobody holds can finish what its runner began. Results are only ever fetched by way of that
//! record. A pod that has been given up is never asked again, so nothing that it does later counts.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::WAITING_FILE;
use super::kubectl::{Job, Patience, Pod, RETRY, Stream};
use super::parcel::{Order, Repository, Work};
use super::wire::{self, Answer, Ask, LOGS, MAX_CHUNK, MAX_PARCEL, SILENCE};
use crate::board::card::Card;
use crate::disk::{self, Durability, Flock};
use crate::dispatch::attempt::Route;
use crate::dispatch::providers::Adapter;
use crate::dispatch::settle::Ending;
use crate::factory::Factory;
use crate::format::meta::Outcome;
use crate::workspace::Saved;

const FOLDER: &str = "pods";
const RECORD: &str = "run.json";
/// A pod that has not answered for this long has stopped its agent, with time to spare.
const LOST_AFTER: Duration = SILENCE.saturating_add(Duration::from_secs(10));
/// How often in a row a pod must fail to answer while the API server is there.
const MAX_FAILURES: u32 = 3;

#[derive(Serialize, Deserialize)]
struct Record {
    job_id: String,
    card: PathBuf,
    job: Job,
    route: Route,
    repositories: Vec<Repository>,
    /// How long the card's logs were before this run.
    logs_before: [u64; 3],
    /// What was last fetched.
    work: Work,
}

pub struct Remote<'a> {
    factory: &'a Factory,
    /// Its time of change is no earlier than the pod's last answer.
    dir: PathBuf,
    lock: Flock,
    record: Record,
    ask: Ask,
    connection: Option<Stream>,
}

impl<'a> Remote<'a> {
    pub(crate) fn run(
        factory: &'a Factory,
        card: &Card,
        adapter: &Adapter,
        route: &Route,
        is_stopped: &dyn Fn() -> bool,
    ) -> Result<(Ending, Saved)> {
        let (slot, dir, lock) = free_slot(factory)?;
        let order = Order::new(factory, card, adapter, route, slot)?;
        let record = Record {
            job_id: card.job().to_owned(),
            card: card.dir.clone(),
            job: Job::named(factory, &route.run_id)?,
            route: route.clone(),
            repositories: order.repositories.clone(),
            logs_before: log_sizes(&card.dir)?,
            work: Work::default(),
        };
        let mut remote = Self { factory, dir, lock, record, ask: Ask::default(), connection: None };
        remote.write_record()?;
        let patience: Patience = &|reason| {
            if !is_stopped() {
                disk::write(&card.logs().join(WAITING_FILE), reason, Durability::Volatile)?;
            }
            Ok(!is_stopped())
        };
        let followed = remote.start(card, &order, patience).and_then(|started| match started {
            (Some(pod), order) => remote.follow(pod, Some(order), is_stopped, patience),
            (None, _) => Ok("it was deleted before it started".into()),
        });
        let fate = match followed {
            Ok(fate) => fate,
            // A pod that has answered may hold work, so it is left to be salvaged.
            Err(error) if remote.ask.heard.is_some() => return Err(error),
            Err(error) => return remote.finish(&|_| Ok(false)).and(Err(error)),
        };
        let (ending, saved) = remote.finish(patience)?;
        let lost = match is_stopped() {
            true => Ending::new(Outcome::Interrupted, "the run was interrupted".into()),
            false => Ending::new(Outcome::Died, format!("the run lost its pod ({fate})")),
        };
        Ok((ending.unwrap_or(lost), saved))
    }

    /// Stops the pods whose runners have died, those of `job` or all, and saves their work.
    pub(crate) fn salvage(factory: &'a Factory, job: Option<&str>) -> Result<Vec<String>> {
        let (mut notes, impatience): (_, Patience) = (Vec::new(), &|_| Ok(false));
        for dir in disk::entries(&factory.pool.dir().join(FOLDER))? {
            let read = || disk::read_json::<Record>(&dir.join(RECORD));
            let is_wanted = |record: &Record| job.is_none_or(|job| record.job_id == job);
            if !read()?.is_some_and(|record| is_wanted(&record)) {
                continue;
            }
            // Whoever holds the record of this very job is saving its work, which takes a moment.
            let lock = if job.is_some() { Flock::wait(&dir)? } else { Flock::try_take(&dir)? };
            let Some((lock, record)) = lock.zip(read()?.filter(is_wanted)) else { continue };
            let mut remote = Self { factory, dir, lock, record, ask: Ask::default(), connection: None };
            if remote.record.work.ending.is_none() {
                remote.follow(String::new(), None, &|| true, impatience)?;
            }
            notes.extend(remote.finish(impatience)?.1.notes);
        }
        Ok(notes)
    }

    fn write_record(&self) -> Result<()> {
        disk::write(&self.dir.join(RECORD), disk::json(&self.record)?, Durability::Synced)
    }

    /// The order is packed while the pod starts.
    fn start(&self, card: &Card, order: &Order, patience: Patience) -> Result<(Option<String>, File)> {
        let (factory, job) = (self.factory, &self.record.job);
        job.patiently(patience, || job.create(factory, &card.id, order.longest_run(card)))?;
        let packed = order.pack(factory, card, &self.dir)?;
        Ok((job.started(factory, patience)?, packed))
    }

    /// Talks to the pod until its work is here, or until its agent has surely stopped. Returns what became of it.
    fn follow(
        &mut self,
        mut pod: String,
        mut order: Option<File>,
        is_stopped: &dyn Fn() -> bool,
        patience: Patience,
    ) -> Result<String> {
        let (job, mut failures) = (self.record.job.clone(), 0);
        loop {
            let mut trouble = "it is gone".to_owned();
            if !pod.is_empty() {
                let (mut connection, heard) = (job.attach(&pod)?, self.ask.heard);
                let Err(error) = self.converse(&mut connection, &mut order, is_stopped)? else {
                    self.connection = Some(connection);
                    return Ok("it had no order".into());
                };
                trouble = connection.complaint()?.unwrap_or(format!("{error:#}"));
                failures = if self.ask.heard == heard { failures + 1 } else { 1 };
                if self.ask.heard.is_none() {
                    job.patiently(patience, || job.may_attach())?;
                }
                patience(&format!("its pod does not answer: {trouble}"))?;
                thread::sleep(RETRY);
            }
            let is_silent = || {
                Ok::<_, io::Error>(
                    self.lock.folder().metadata()?.modified()?.elapsed().unwrap_or_default() > LOST_AFTER,
                )
            };
            match job.patiently(patience, || job.pod())? {
                Pod::Ended(why) | Pod::Starting(why) => return Ok(why),
                Pod::Running(_) if failures >= MAX_FAILURES && is_silent()? => return Ok(trouble),
                Pod::Running(name) => pod = name,
                Pod::Gone if is_silent()? => return Ok("it is gone".into()),
                Pod::Gone => {
                    pod.clear();
                    thread::sleep(RETRY);
                }
            }
        }
    }

    /// The inner error is the connection's, and the outer one this machine's.
    fn converse(
        &mut self,
        connection: &mut Stream,
        order: &mut Option<File>,
        is_stopped: &dyn Fn() -> bool,
    ) -> Result<Result<()>> {
        let (card, mut has_order, mut is_quiet) = (self.record.card.clone(), true, true);
        let sizes = log_sizes(&card)?;
        for (index, offset) in self.ask.offsets.iter_mut().enumerate() {
            *offset = sizes[index].saturating_sub(self.record.logs_before[index]).max(*offset);
        }
        while self.record.work.ending.is_none() {
            self.ask.stop = is_stopped();
            let to_send = order.as_mut().filter(|_| !has_order && !self.ask.stop);
            if !has_order && to_send.is_none() {
                break;
            }
            let (answer, logs, parcel) = match exchange(connection, &mut self.ask, to_send, &self.dir) {
                Ok(received) => received,
                Err(error) => return Ok(Err(error)),
            };
            self.lock.folder().set_modified(SystemTime::now())?;
            (self.ask.heard, has_order) = (Some(answer.now), answer.has_order);
            order.take_if(|_| has_order);
            if std::mem::take(&mut is_quiet) {
                disk::remove(&card.join("logs").join(WAITING_FILE))?;
            }
            for ((name, piece), offset) in LOGS.iter().zip(logs).zip(&mut self.ask.offsets) {
                // The card may have been moved by hand.
                if !piece.is_empty() && card.is_dir() {
                    disk::append_to(&card.join("logs").join(name))?.write_all(&piece)?;
                }
                *offset += piece.len() as u64;
            }
            if let Some(parcel) = parcel {
                let Record { repositories, route, work, .. } = &mut self.record;
                let mut fetched =
                    Work::unpack(parcel, repositories, &route.run_id, &card.join("output"), &self.dir)
                        .context("the work is still in its pod, as it could not be stored")?;
                fetched.commit = fetched.commit.or(work.commit.take());
                (*work, self.ask.checkpoint) = (fetched, answer.made);
                self.write_record()?;
            }
        }
        Ok(Ok(()))
    }

    /// Puts what was last fetched on the job's branch, and lets the pod go.
    fn finish(self, patience: Patience) -> Result<(Option<Ending>, Saved)> {
        let Self { factory, dir, record: Record { card, job, route, work, .. }, mut connection, .. } = self;
        let mut saved = match work.commit {
            Some(commit) => route.to.deliver(
                factory,
                &route.run_id,
                &factory.repo.git(),
                &route.start,
                commit,
                work.notes,
            )?,
            None => Saved { notes: work.notes, ..Saved::default() },
        };
        if let Some(connection) = &mut connection {
            // Without this the pod waits out its grace, in case its work is still wanted.
            wire::send(connection.reader.get_mut(), &Ask { leave: true, ..Ask::default() }, io::empty())
                .unwrap_or(());
        }
        if let Err(error) = job.patiently(patience, || job.delete()) {
            saved.notes.push(format!("its Job is left to end by itself: {error:#}"));
        }
        disk::remove(&card.join("logs").join(WAITING_FILE))?;
        disk::remove(&dir.join(RECORD))?;
        Ok((work.ending, saved))
    }
}

fn exchange(
    connection: &mut Stream,
    ask: &mut Ask,
    order: Option<&mut File>,
    scratch: &Path,
) -> Result<(Answer, [Vec<u8>; 3], Option<File>)> {
    let stream = &mut connection.reader;
    ask.order = 0;
    match order {
        Some(order) => {
            ask.order = wire::rewound(order)?;
            wire::send(stream.get_mut(), ask, order)?
        }
        None => wire::send(stream.get_mut(), ask, io::empty())?,
    }
    let answer: Answer = wire::receive(stream)?.context("the connection was closed")?;
    let mut logs = <[Vec<u8>; 3]>::default();
    for (piece, length) in logs.iter_mut().zip(answer.logs) {
        wire::receive_bytes(&mut *stream, length, MAX_CHUNK, piece)?;
    }
    let mut parcel = answer.made.map(|_| tempfile::tempfile_in(scratch)).transpose()?;
    if let Some(parcel) = &mut parcel {
        wire::receive_bytes(stream, answer.parcel, MAX_PARCEL, parcel)?;
    }
    Ok((answer, logs, parcel))
}

fn log_sizes(card: &Path) -> Result<[u64; 3]> {
    let [setup, stdout, stderr] = LOGS.map(|name| disk::size(&card.join("logs").join(name)));
    Ok([setup?, stdout?, stderr?])
}

/// The number is the pod's `BOP_SLOT`.
fn free_slot(factory: &Factory) -> Result<(usize, PathBuf, Flock)> {
    factory.pool.make_dir()?;
    for slot in 1.. {
        let dir = factory.pool.dir().join(FOLDER).join(slot.to_string());
        disk::make_dir(&dir)?;
        let is_free = || !dir.join(RECORD).exists();
        if is_free()
            && let Some(lock) = Flock::try_take(&dir)?
            && is_free()
        {
            return Ok((slot, dir, lock));
        }
    }
    unreachable!("there are more slots than runs")
}
