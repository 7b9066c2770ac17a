//! The process in a pod that answers one connection from the host. It shares only the files in the pod's volume with
//! the pod's first process, so a connection can come and go.

use std::fs::File;
use std::io::{self, BufReader};
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use jiff::Timestamp;

use super::POD_DIR;
use super::keys::Keys;
use super::parcel::Order;
use super::pod::{POLL, file};
use super::wire::{self, Answer, Ask, LOGS, MAX_PIECE, Span};
use crate::disk;

/// How long an answer waits for news, and so how long a request to stop may take to arrive.
const LONGEST_ANSWER: Duration = Duration::from_secs(1);
/// Logs are gathered for this long, so that a chatty agent does not flood the API server.
const SHORTEST_ANSWER: Duration = Duration::from_millis(200);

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
