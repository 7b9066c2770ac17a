//! Notes that outlive a card.

use std::cmp::Reverse;
use std::time::SystemTime;

use anyhow::Result;

use super::Board;
use super::card::Card;
use crate::disk::{self, KIB};
use crate::format::shorten;

const MAX_NOTE_CHARS: usize = 1000;
/// A note that is cut shorter says nothing.
const MIN_NOTE_CHARS: usize = 80;
/// About 1,000 tokens of every prompt.
const MAX_SHOWN_CHARS: usize = 4000;
/// Older notes of agents are dropped. Each stays in its own card's `output/`.
const MAX_AGENT_NOTES: usize = 100;
/// Tells agents' notes from the user's own, which are never dropped.
const AGENT_PREFIX: &str = "card-";

/// Keeps the note that `card`'s agent left, if any.
pub fn keep(board: &Board, card: &Card) -> Result<()> {
    let path = card.output().join("memory.md");
    let note = disk::read_tail(&path, 0, 64 * KIB)?.unwrap_or_default();
    if note.trim().is_empty() {
        return Ok(());
    }
    let dir = board.dir().join("memory");
    disk::make_dir(&dir)?;
    let note = shorten(note.trim(), MAX_NOTE_CHARS) + "\n";
    disk::write(&dir.join(format!("{AGENT_PREFIX}{}.md", card.id)), note)?;
    let by_agents = notes(board)?.into_iter().filter(|note| note.by_agent);
    by_agents.skip(MAX_AGENT_NOTES).try_for_each(|note| disk::remove(&note.path))
}

/// What a prompt shows: the user's notes, then agents', each newest first, as far as they fit.
pub fn recall(board: &Board) -> Result<String> {
    let mut shown: Vec<String> = Vec::new();
    let mut room = MAX_SHOWN_CHARS;
    for note in notes(board)? {
        // A landing may drop an old note meanwhile.
        let Some(path) = disk::if_found(fs_err::canonicalize(note.path))? else { continue };
        let text = disk::read_tail(&path, 0, 64 * KIB)?.unwrap_or_default();
        let text = text.trim();
        if !text.is_empty() && !shown.iter().any(|known| known == text) {
            shown.push(shorten(text, room));
            room = room.saturating_sub(text.chars().count());
        }
        if room < MIN_NOTE_CHARS {
            break;
        }
    }
    Ok(shown.join("\n\n"))
}

struct Note {
    path: std::path::PathBuf,
    by_agent: bool,
    written: SystemTime,
}

fn notes(board: &Board) -> Result<Vec<Note>> {
    let mut notes = Vec::new();
    for path in disk::entries(&board.dir().join("memory"))? {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let file =
            disk::if_found(fs_err::metadata(&path))?.filter(|file| file.is_file() && !name.starts_with('.'));
        if let Some(file) = file {
            notes.push(Note { by_agent: name.starts_with(AGENT_PREFIX), written: file.modified()?, path });
        }
    }
    notes.sort_by_key(|note| (note.by_agent, Reverse(note.written)));
    Ok(notes)
}
