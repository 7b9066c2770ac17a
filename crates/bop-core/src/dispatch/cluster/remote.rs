//! The host's side of a run in a pod.
//!
//! The slot's claim is written before the Job is made and removed after it is deleted. Results are only ever
//! fetched by way of it. A pod that has been given up is never asked again, so nothing that it does later counts.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{array, thread};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use super::kubectl::{Job, Patience, Pod, RETRY, Stream};
use super::parcel::{Order, Repository, Work};
use super::wire::{self, Answer, Ask, LINGER, LOGS, SILENCE, Span};
use super::{Refusal, WAITING_FILE};
use crate::board::card::Card;
use crate::disk;
use crate::dispatch::attempt::Ending;
use crate::dispatch::providers::Adapter;
use crate::dispatch::route::Route;
use crate::factory::Factory;
use crate::format::meta::Outcome;
use crate::pool::Slot;
use crate::workspace::Saved;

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
    /// Its folder's time of change is no earlier than the pod's last answer.
    slot: Slot,
    record: Record,
    ask: Ask,
    /// Until the pod has it.
    order: Option<File>,
    /// The work that is on its way.
    parcel: File,
    connection: Option<Stream>,
}

impl<'a> Remote<'a> {
    fn new(factory: &'a Factory, slot: Slot, record: Record) -> Result<Self> {
        let sizes = log_sizes(&record.card)?;
        let ask = Ask {
            logs: array::from_fn(|log| sizes[log].saturating_sub(record.logs_before[log])),
            ..Ask::default()
        };
        // Not in the slot, whose time this would change.
        let parcel = tempfile::tempfile_in(factory.pool.dir())?;
        Ok(Self { factory, slot, record, ask, order: None, parcel, connection: None })
    }

    pub(crate) fn run(
        factory: &'a Factory,
        card: &Card,
        adapter: &Adapter,
        route: &Route,
        is_stopped: &dyn Fn() -> bool,
    ) -> Result<(Ending, Saved)> {
        let slot = factory.pool.pods().take_free(1)?;
        let order = Order::new(factory, card, adapter, route, slot.number)?;
        let record = Record {
            job_id: card.job().to_owned(),
            card: card.dir.clone(),
            job: Job::named(factory, &route.run_id)?,
            route: route.clone(),
            repositories: order.repositories.clone(),
            logs_before: log_sizes(&card.dir)?,
            work: Work::default(),
        };
        let mut remote = Self::new(factory, slot, record)?;
        remote.write_record()?;
        let patience: Patience = &|reason| {
            if !is_stopped() {
                disk::write_unsynced(&card.logs().join(WAITING_FILE), reason)?;
            }
            Ok(!is_stopped())
        };
        let followed = remote.start(card, &order, patience).and_then(|pod| match pod {
            Some(pod) => remote.follow(Some(pod), is_stopped, patience),
            None => Ok("it was removed before it started".into()),
        });
        let fate = match followed {
            Ok(fate) => fate,
            // A pod that has answered may hold work, so it is left to be salvaged.
            Err(error) if remote.ask.heard.is_some() => return Err(error),
            Err(error) => return remote.finish(&|_| Ok(false)).and(Err(error)),
        };
        // A pod that gave up on a board that slept has not died.
        let lost = match is_stopped() || remote.silence()? > LINGER {
            true => Ending::new(Outcome::Interrupted, "the run was interrupted".into()),
            false => Ending::new(Outcome::Died, format!("the run lost its pod ({fate})")),
        };
        let (ending, saved) = remote.finish(patience)?;
        Ok((ending.unwrap_or(lost), saved))
    }

    /// Stops the pods whose runners have died, those of `job` or all, and saves their work.
    pub(crate) fn salvage(factory: &'a Factory, job: Option<&str>) -> Result<Vec<String>> {
        let impatience: Patience = &|_| Ok(false);
        factory.pool.pods().salvage(job, |slot, record| {
            let mut remote = Self::new(factory, slot, record)?;
            // In the end the pod exits by itself, also in a cluster that cannot be reached.
            if remote.record.work.ending.is_none() && remote.silence()? < LINGER {
                remote.follow(None, &|| true, impatience)?;
            }
            Ok(remote.finish(impatience)?.1.notes)
        })
    }

    fn write_record(&self) -> Result<()> {
        disk::write(&self.slot.claim, disk::json(&self.record)?)
    }

    /// How long ago the pod last answered, at most.
    fn silence(&self) -> Result<Duration> {
        Ok(self.slot.lock.folder().metadata()?.modified()?.elapsed().unwrap_or_default())
    }

    /// The order is packed while the pod starts.
    fn start(&mut self, card: &Card, order: &Order, patience: Patience) -> Result<Option<String>> {
        let (factory, job) = (self.factory, &self.record.job);
        job.patiently(patience, || job.create(factory, &card.id, order.longest_run(card)))?;
        let packed = order.pack(factory, card, &self.slot.dir)?;
        self.ask.order.length = packed.metadata()?.len();
        self.order = Some(packed);
        job.started(factory, patience)
    }

    /// Talks to the pod until its work is here, or until its agent has surely stopped. Returns what became of it.
    fn follow(
        &mut self,
        mut pod: Option<String>,
        is_stopped: &dyn Fn() -> bool,
        patience: Patience,
    ) -> Result<String> {
        let (job, mut failures, mut trouble) = (self.record.job.clone(), 0, String::new());
        loop {
            if let Some(pod) = pod.take() {
                let (mut connection, heard) = (job.attach(&pod)?, self.ask.heard);
                let Err(error) = self.converse(&mut connection, is_stopped)? else {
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
            match job.patiently(patience, || job.pod())? {
                // It refuses an image that lacks what it needs as soon as it starts.
                Pod::Ended(why) if self.order.is_some() && self.ask.heard.is_none() => {
                    bail!(Refusal::of_pod(&why))
                }
                Pod::Ended(why) | Pod::Starting(why) => return Ok(why),
                Pod::Running(_) if failures >= MAX_FAILURES && self.silence()? > LOST_AFTER => {
                    return Ok(trouble);
                }
                Pod::Running(name) => pod = Some(name),
                Pod::Gone if self.silence()? > LOST_AFTER => return Ok("it is gone".into()),
                Pod::Gone => thread::sleep(RETRY),
            }
        }
    }

    /// The inner error is the connection's. After the outer one, which is this machine's, the work stays in the pod.
    fn converse(&mut self, connection: &mut Stream, is_stopped: &dyn Fn() -> bool) -> Result<Result<()>> {
        let (logs, stream, mut is_first) = (self.record.card.join("logs"), &mut connection.reader, true);
        while self.record.work.ending.is_none() {
            self.ask.stop = is_stopped();
            // The pod starts its agent on the order, so by then it must have been heard.
            let order = self.order.as_ref().filter(|_| self.ask.heard.is_some() && !self.ask.stop);
            let piece = [order.map(|order| self.ask.order.piece(order)).transpose()?.unwrap_or_default()];
            let answered = wire::send(stream.get_mut(), &self.ask, &piece)
                .and_then(|()| wire::receive::<Answer, 4>(stream));
            let (answer, [setup, stdout, stderr, work]) = match answered {
                Ok(answered) => answered,
                Err(error) => return Ok(Err(error)),
            };
            self.slot.lock.folder().set_modified(SystemTime::now())?;
            self.ask.heard = Some(answer.now);
            self.ask.order.offset += piece[0].len() as u64;
            if answer.has_order {
                self.order = None;
            } else if self.ask.stop {
                break;
            }
            if std::mem::take(&mut is_first) {
                disk::remove(&logs.join(WAITING_FILE))?;
            }
            for ((name, piece), offset) in LOGS.iter().zip([setup, stdout, stderr]).zip(&mut self.ask.logs) {
                // The card may have been moved by hand.
                if !piece.is_empty() && logs.is_dir() {
                    disk::append_to(&logs.join(name))?.write_all(&piece)?;
                }
                *offset += piece.len() as u64;
            }
            if !work.is_empty() {
                self.store(answer.work, &work)
                    .context("the work is still in its pod, as it could not be stored")?;
            }
        }
        Ok(Ok(()))
    }

    fn store(&mut self, span: Span, piece: &[u8]) -> Result<()> {
        self.ask.work = span;
        self.ask.work.store(piece, &self.parcel)?;
        if self.ask.work.is_at_end() {
            let Record { card, repositories, work, .. } = &mut self.record;
            let mut fetched = Work::unpack(&self.parcel, repositories, &card.join("output"), &self.slot.dir)?;
            // Where the pod could not send its work, the last checkpoint stands.
            if fetched.commit.is_none() {
                fetched.commit = work.commit.take();
                if fetched.set_aside.iter().all(Vec::is_empty) {
                    fetched.set_aside = std::mem::take(&mut work.set_aside);
                }
            }
            *work = fetched;
            self.write_record()?;
        }
        Ok(())
    }

    /// Puts what was last fetched on the job's branch, and lets the pod go.
    fn finish(self, patience: Patience) -> Result<(Option<Ending>, Saved)> {
        let Self { factory, slot, record, mut connection, .. } = self;
        let Record { card, job, route, repositories, mut work, .. } = record;
        work.keep_set_aside(&repositories, &route.run_id)?;
        let mut saved = match work.commit {
            Some(commit) => {
                route.to.deliver(&route.run_id, &factory.repo.git(), &route.start, commit, work.notes)?
            }
            None => Saved { notes: work.notes, ..Saved::default() },
        };
        if let Some(connection) = &mut connection {
            // Without this the pod waits out its grace, in case its work is still wanted.
            wire::send(connection.reader.get_mut(), &Ask { leave: true, ..Ask::default() }, &[])
                .unwrap_or(());
        }
        if let Err(error) = job.patiently(patience, || job.delete()) {
            saved.notes.push(format!("its Job is left to end by itself: {error:#}"));
        }
        disk::remove(&card.join("logs").join(WAITING_FILE))?;
        disk::remove(&slot.claim)?;
        Ok((work.ending, saved))
    }
}

fn log_sizes(card: &Path) -> Result<[u64; 3]> {
    let [setup, stdout, stderr] = LOGS.map(|name| disk::size(&card.join("logs").join(name)));
    Ok([setup?, stdout?, stderr?])
}
