//! A card's logs, which are compressed once they are cold.
//!
//! `stdout.log` is renamed to `stdout.log.1`, and that becomes `stdout.log.1.gz`. A later run starts a new
//! `stdout.log`, so nothing that writes a log knows of this, and at every step each byte is read once.

use std::collections::BTreeSet;
use std::fs::Metadata;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;

use super::card::Card;
use super::{Board, State};
use crate::disk::{self, Flock, KIB, MIB};

/// In the order that they are written.
pub const NAMES: [&str; 4] = ["setup.log", "stdout.log", "stderr.log", "gate.log"];

/// A file takes a block however small it is.
const BLOCK: u64 = 4 * KIB;
/// The end of a compressed log is found by reading up to it, and one from an archive could be endless.
const MAX_INFLATED: u64 = 4096 * MIB;

pub fn append(card: &Card, name: &str, text: &str) -> Result<()> {
    fs_err::create_dir_all(card.logs())?;
    Ok(disk::append_to(&card.logs().join(name))?.write_all(text.as_bytes())?)
}

/// The numbers of a log's older pieces. The user may have deleted any.
fn numbers(log: &Path) -> BTreeSet<u32> {
    let number = |file: PathBuf| {
        let suffix =
            file.file_name()?.to_str()?.strip_prefix(log.file_name()?.to_str()?)?.strip_prefix('.')?;
        suffix.trim_end_matches(".gz").parse().ok()
    };
    // A folder that cannot be listed is reported when the log is read.
    disk::entries(log.parent().unwrap_or(log)).unwrap_or_default().into_iter().filter_map(number).collect()
}

fn packed(piece: &Path) -> PathBuf {
    piece.with_added_extension("gz")
}

/// All pieces of a log, oldest first, each by the name that it has when it is not compressed. The last need not exist.
pub fn pieces(card: &Card, name: &str) -> Vec<PathBuf> {
    let log = card.logs().join(name);
    let older = numbers(&log).into_iter().map(|number| log.with_added_extension(number.to_string()));
    older.chain([log.clone()]).collect()
}

/// Reads a piece from `offset` on. A link could name what the card's author may not see, and counts as nothing.
pub fn open(piece: &Path, offset: u64) -> Result<Option<Box<dyn Read>>> {
    let open = |path: &Path| match path.symlink_metadata() {
        Ok(found) if found.is_file() => disk::open_agent_file(path),
        _ => Ok(None),
    };
    if let Some((mut file, _)) = open(piece)? {
        file.seek(SeekFrom::Start(offset))?;
        return Ok(Some(Box::new(file)));
    }
    let Some((file, _)) = open(&packed(piece))? else { return Ok(None) };
    let mut inflated = GzDecoder::new(file).take(MAX_INFLATED);
    io::copy(&mut inflated.by_ref().take(offset), &mut io::sink())?;
    Ok(Some(Box::new(inflated)))
}

/// The last `limit` bytes of a log.
pub fn tail(card: &Card, name: &str, limit: u64) -> Result<Vec<u8>> {
    let mut tail = Vec::new();
    for piece in pieces(card, name).iter().rev() {
        let (wanted, mut end) = (limit - tail.len() as u64, Vec::new());
        if wanted > 0
            && let Some(mut reader) = open(piece, disk::size(piece)?.saturating_sub(wanted))?
        {
            while reader.by_ref().take(limit).read_to_end(&mut end)? > 0 {
                end.drain(..end.len().saturating_sub(wanted as usize));
            }
        }
        tail.splice(..0, end);
    }
    Ok(tail)
}

/// The pieces of a card's logs that are worth compressing, and older than `age`.
pub fn compressible(card: &Card, age: Duration) -> Vec<PathBuf> {
    let is_cold = |file: Metadata| file.is_file() && file.len() > BLOCK && disk::is_older(&file, age);
    let all = NAMES.iter().flat_map(|name| pieces(card, name));
    all.filter(|piece| piece.symlink_metadata().is_ok_and(is_cold)).collect()
}

/// Compresses those of a merged or failed card. Returns the bytes that this frees, or with `dry_run` would.
pub fn compress(board: &Board, seen: &Card, age: Duration, dry_run: bool) -> Result<u64> {
    let due = || compressible(seen, age);
    if !matches!(seen.state, State::Merged | State::Failed) || seen.problem.is_some() || due().is_empty() {
        return Ok(0);
    }
    let Some(card) = Card::lock(board, &seen.dir)? else { return Ok(0) };
    // A card can be moved here by hand during its run.
    if Flock::is_held(&card.logs())? {
        return Ok(0);
    }
    let mut freed = 0;
    for mut piece in due() {
        let (mut text, draft) = (fs_err::File::open(&piece)?, card.logs().join(".compressing"));
        disk::remove(&draft)?;
        let out = if dry_run { tempfile::tempfile()? } else { fs_err::File::create_new(&draft)?.into() };
        let mut encoder = GzEncoder::new(out, Compression::default());
        freed += io::copy(&mut text, &mut encoder)?.saturating_sub(encoder.finish()?.stream_position()?);
        if dry_run {
            continue;
        }
        if NAMES.iter().any(|name| piece.ends_with(name)) {
            let number = numbers(&piece).last().map_or(1, |last| last.saturating_add(1));
            let numbered = piece.with_added_extension(number.to_string());
            disk::rename_new(&piece, &numbered)?;
            piece = numbered;
        }
        disk::replace(&draft, &packed(&piece))?;
        disk::remove(&piece)?;
    }
    Ok(freed)
}
