//! What the host and a pod say to each other. The host asks and the pod answers, each with a line of JSON and
//! then the bytes whose lengths the line gives. Nothing is acted on before its last byte, and either side can
//! start again on a new connection.

use std::fs::File;
use std::io::{self, BufRead, Read, Seek, Write};
use std::time::Duration;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::disk::MIB;

/// A pod stops its agent when the last of its answers that the host has acknowledged is this old.
pub const SILENCE: Duration = Duration::from_secs(30);

pub const LOGS: [&str; 3] = ["setup.log", "stdout.log", "stderr.log"];
/// Of each log, in one answer.
pub const MAX_CHUNK: u64 = MIB;
pub const MAX_PARCEL: u64 = 4095 * MIB;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Ask {
    /// The `now` of the last answer. As the pod's own clock gave it, an ask that was held up renews nothing.
    pub heard: Option<Timestamp>,
    pub stop: bool,
    /// The work is safe with the host, and the pod may go. There is no answer.
    pub leave: bool,
    /// How much of each log the host has.
    pub offsets: [u64; 3],
    /// When the checkpoint that the host has was made.
    pub checkpoint: Option<Timestamp>,
    /// The length of the order, which follows.
    pub order: u64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Answer {
    pub now: Timestamp,
    pub has_order: bool,
    /// The lengths of what follows: a piece of each log, then a parcel.
    pub logs: [u64; 3],
    pub parcel: u64,
    /// When the parcel was made.
    pub made: Option<Timestamp>,
}

pub fn send(to: &mut impl Write, message: &impl Serialize, mut rest: impl Read) -> Result<()> {
    to.write_all((serde_json::to_string(message)? + "\n").as_bytes())?;
    io::copy(&mut rest, to)?;
    Ok(to.flush()?)
}

/// `None` means that the other side has gone.
pub fn receive<T: DeserializeOwned>(from: &mut impl BufRead) -> Result<Option<T>> {
    let mut line = String::new();
    from.take(MIB).read_line(&mut line)?;
    Ok(line.strip_suffix('\n').map(serde_json::from_str).transpose()?)
}

/// A connection that is cut looks like the end of a file, so only the length tells.
pub fn receive_bytes(from: impl Read, length: u64, limit: u64, to: &mut impl Write) -> Result<()> {
    ensure!(length <= limit, "a transfer of {} MiB is past the limit of {} MiB", length / MIB, limit / MIB);
    ensure!(io::copy(&mut from.take(length), to)? == length, "a transfer was cut short");
    Ok(())
}

/// A file's length, with the file ready to be read from its start.
pub fn rewound(file: &mut File) -> Result<u64> {
    file.rewind()?;
    Ok(file.metadata()?.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_that_is_cut_anywhere_is_never_taken_for_a_whole_one() {
        let mut sent = Vec::new();
        send(&mut sent, &Ask { order: 5, ..Ask::default() }, &b"a\nb\0c"[..]).unwrap();
        let read = |mut bytes: &[u8]| -> Result<Option<Vec<u8>>> {
            let Some(Ask { order, .. }) = receive(&mut bytes)? else { return Ok(None) };
            let mut received = Vec::new();
            receive_bytes(bytes, order, MAX_PARCEL, &mut received).map(|()| Some(received))
        };
        assert_eq!(read(&sent).unwrap().unwrap(), b"a\nb\0c");
        assert!((0..sent.len()).all(|cut| !matches!(read(&sent[..cut]), Ok(Some(_)))));
    }
}
