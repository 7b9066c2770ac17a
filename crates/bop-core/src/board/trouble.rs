//! Errors of bop's own with single cards, such as a folder that it may not write to.
//!
//! They cannot always be written on the card. Kept here, they show in `status`, and a service that is meant to
//! end does not wait for such a card.

use std::path::PathBuf;

use anyhow::Result;

use super::Board;
use super::card::Card;
use crate::disk;
use crate::format::names;

fn name(id: &str) -> String {
    format!("trouble/{}.json", names::digest(id))
}

/// The trouble holds for the card where it lay.
type Record = (PathBuf, String);

pub fn of(board: &Board, card: &Card) -> Option<String> {
    let record: Option<Record> = disk::read_cache(&board.state_path(&name(&card.id)));
    record.filter(|(dir, _)| *dir == card.dir).map(|(_, reason)| reason)
}

pub fn note(board: &Board, card: &Card, reason: &str) -> Result<()> {
    let record = disk::json(&(&card.dir, reason))?;
    disk::write_unsynced(&board.prepare_state(&name(&card.id))?, record)
}

pub fn clear(board: &Board, id: &str) -> Result<()> {
    disk::remove(&board.state_path(&name(id)))
}
