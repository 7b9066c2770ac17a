//! A job's logs, read a piece at a time wherever its cards have moved.

use std::collections::{HashMap, VecDeque};
use std::ffi::OsString;
use std::io::{BufRead, BufReader, Read};

use anyhow::Result;
use bop_core::board::card::Card;
use bop_core::board::{Board, State, job, logs};
use bop_core::disk::{KIB, MIB};
use bop_core::format::shorten;
use serde::Serialize;

use crate::adapter::story::{Note, Story};

/// A longer line comes in pieces, so that it is never held whole.
const MAX_LINE: u64 = 4 * MIB;
/// Most of an agent's events say nothing to a person, so a few notes can take this much.
const TAIL_BYTES: u64 = 512 * KIB;

/// Remembers how far each file has been read.
#[derive(Default)]
pub struct Cursor(HashMap<(String, OsString), u64>);

impl Cursor {
    /// Visits each new line, with its card and file, and returns the cards. With `waits`, a line that an
    /// agent is still writing is left for the next call.
    pub fn read(
        &mut self,
        board: &Board,
        id: &str,
        waits: bool,
        mut visit: impl FnMut(&Card, &'static str, &[u8]) -> Result<()>,
    ) -> Result<Vec<Card>> {
        'moved: loop {
            let cards = job::cards_from(board, id)?;
            let files = cards.iter().flat_map(|card| logs::NAMES.map(|name| (card, name)));
            let pieces = files.flat_map(|(card, name)| {
                logs::pieces(card, name).into_iter().map(move |piece| (card, name, piece))
            });
            for (card, name, piece) in pieces {
                let file = (card.id.clone(), piece.file_name().unwrap_or_default().into());
                let offset = self.0.entry(file).or_default();
                let Some(file) = logs::open(&piece, *offset)? else {
                    if card.dir.is_dir() { continue } else { continue 'moved }
                };
                let (mut file, mut line) = (BufReader::new(file), Vec::new());
                while file.by_ref().take(MAX_LINE).read_until(b'\n', &mut line)? > 0 {
                    let is_whole = line.ends_with(b"\n") || line.len() as u64 == MAX_LINE;
                    if !is_whole && waits && card.state == State::Running {
                        break;
                    }
                    visit(card, name, &line)?;
                    *offset += line.len() as u64;
                    line.clear();
                }
            }
            return Ok(cards);
        }
    }
}

#[derive(Serialize)]
pub struct End {
    pub file: &'static str,
    pub notes: Vec<Note>,
}

/// About the last `limit` lines that a person would read, in each of a card's logs that has any.
pub fn ends(card: &Card, limit: usize) -> Vec<End> {
    let ends = logs::NAMES.into_iter().map(|file| End { file, notes: tail(card, file, limit) });
    ends.filter(|end| !end.notes.is_empty()).collect()
}

fn tail(card: &Card, name: &str, limit: usize) -> Vec<Note> {
    // A file that cannot be read is shown as the reason why.
    let end = logs::tail(card, name, TAIL_BYTES).unwrap_or_else(|error| format!("{error:#}").into());
    let end = String::from_utf8_lossy(&end).replace('\0', "\u{FFFD}");
    let is_cut = end.len() as u64 >= TAIL_BYTES && end.trim_end().contains('\n');
    let mut story = Story::default();
    let mut notes: Vec<_> = end.lines().skip(is_cut.into()).flat_map(|line| story.read(line)).collect();
    notes.extend(story.finish());
    let (mut kept, mut lines) = (VecDeque::new(), 0);
    while let Some(note) = notes.pop().filter(|_| lines < limit) {
        lines += note.text.lines().count().max(1);
        kept.push_front(Note { text: shorten(&note.text, 2000), ..note });
    }
    kept.into()
}
