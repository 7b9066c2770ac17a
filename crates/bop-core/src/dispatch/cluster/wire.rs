//! What the host and a pod say to each other. The host asks and the pod answers, each with a line of JSON and
//! then the pieces whose lengths the line gives. No message is large, and either side can go on from where it was
//! on a new connection.

use std::fs::File;
use std::io::{BufRead, Read, Write};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::disk::MIB;

/// A pod stops its agent when the last of its answers that the host has acknowledged is this old.
pub const SILENCE: Duration = Duration::from_secs(30);
/// It keeps its work until that answer is this old, and then exits.
pub const LINGER: Duration = Duration::from_secs(600);

pub const LOGS: [&str; 3] = ["setup.log", "stdout.log", "stderr.log"];
pub const MAX_PIECE: u64 = MIB;
pub const MAX_PARCEL: u64 = 4095 * MIB;

/// A piece of the order follows.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Ask {
    /// The `now` of the last answer. As the pod's own clock gave it, an ask that was held up renews nothing.
    pub heard: Option<Timestamp>,
    pub stop: bool,
    /// The work is safe with the host, and the pod may go. There is no answer.
    pub leave: bool,
    /// How much the host has of each log, and of the work.
    pub logs: [u64; 3],
    pub work: Span,
    /// Where the piece belongs.
    pub order: Span,
}

/// A piece of each log follows, and one of the work.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Answer {
    pub now: Timestamp,
    pub has_order: bool,
    /// Where that piece belongs.
    pub work: Span,
}

/// A place in a parcel.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Span {
    /// It differs from one parcel of work to the next.
    pub name: String,
    pub offset: u64,
    pub length: u64,
}

impl Span {
    pub fn is_at_end(&self) -> bool {
        self.offset >= self.length
    }

    /// The piece of `parcel` that starts here.
    pub fn piece(&self, parcel: &File) -> Result<Vec<u8>> {
        let mut piece = vec![0; self.length.saturating_sub(self.offset).min(MAX_PIECE) as usize];
        parcel.read_exact_at(&mut piece, self.offset)?;
        Ok(piece)
    }

    /// Puts a piece here, and moves past it.
    pub fn store(&mut self, piece: &[u8], parcel: &File) -> Result<()> {
        ensure!(self.length <= MAX_PARCEL && !self.is_at_end(), "a piece lies outside its parcel");
        parcel.set_len(self.length)?;
        parcel.write_all_at(piece, self.offset)?;
        self.offset += piece.len() as u64;
        Ok(())
    }
}

pub fn send(to: &mut impl Write, message: &impl Serialize, pieces: &[Vec<u8>]) -> Result<()> {
    let line = serde_json::to_string(&(message, Vec::from_iter(pieces.iter().map(Vec::len))))? + "\n";
    to.write_all(&[line.into_bytes(), pieces.concat()].concat())?;
    Ok(to.flush()?)
}

/// A connection that is cut looks like the end of a file, so only the lengths tell a whole message.
pub fn receive<T: DeserializeOwned, const N: usize>(from: &mut impl BufRead) -> Result<(T, [Vec<u8>; N])> {
    let mut line = String::new();
    from.take(MIB).read_line(&mut line)?;
    ensure!(line.ends_with('\n'), "the connection was closed");
    let (message, lengths): (T, Vec<u64>) = serde_json::from_str(&line)?;
    let mut pieces = [const { Vec::new() }; N];
    for (piece, length) in pieces.iter_mut().zip(lengths) {
        ensure!(
            from.take(length.min(MAX_PIECE)).read_to_end(piece)? as u64 == length,
            "a transfer was cut short"
        );
    }
    Ok((message, pieces))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_that_is_cut_anywhere_is_never_taken_for_a_whole_one() {
        let (pieces, mut sent) = ([b"a\nb".to_vec(), Vec::new(), b"\0c".to_vec()], Vec::new());
        send(&mut sent, &Answer::default(), &pieces).unwrap();
        assert_eq!(receive::<Answer, 3>(&mut &sent[..]).unwrap().1, pieces);
        assert!((0..sent.len()).all(|cut| receive::<Answer, 3>(&mut &sent[..cut]).is_err()));
    }
}
