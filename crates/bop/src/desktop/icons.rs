//! Keeps a card's thumbnail current, and has file managers show it as the folder's icon.

use std::io::{self, ErrorKind};
use std::path::Path;

use anyhow::Result;
use bop_core::board::card::Card;
use bop_core::board::{Board, State};
use bop_core::disk::{self, Durability, KIB};
use bop_core::format::names;
use bop_core::process;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

use super::{IS_MAC, run, thumbnail};

const FOLDER: &str = "QuickLook";
const THUMBNAIL: &str = "QuickLook/Thumbnail.png";
/// A digest of what the thumbnail shows and, once the icon is set, one of where the card then lay.
const STAMP: &str = "QuickLook/stamp";
/// Where KDE looks for a folder's icon.
const KDE_SETTINGS: &str = ".directory";

const ESCAPED_IN_URI: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-');

/// JavaScript for Automation, which reaches AppKit with nothing to install.
const SET_FINDER_ICON: &str = "ObjC.import('AppKit');
function run([picture, folder]) {
  const icon = $.NSImage.alloc.initWithContentsOfFile(picture);
  if (!$.NSWorkspace.sharedWorkspace.setIconForFileOptions(icon, folder, 0)) throw new Error('refused');
}";

#[derive(Clone, Copy, PartialEq)]
pub enum Thumbnail {
    Drawn,
    Current,
    /// The card cannot be read, or has moved or changed since it was.
    LeftAlone,
}

/// Brings a card's thumbnail and icon up to date. It takes the card's lock, which the caller must not hold.
pub fn refresh(board: &Board, card: &Card) -> Result<Thumbnail> {
    let is_gone = |error: &io::Error| error.kind() == ErrorKind::NotFound;
    match update(board, card) {
        // `mv` takes no lock.
        Err(error) if error.downcast_ref().is_some_and(is_gone) => Ok(Thumbnail::LeftAlone),
        other => other,
    }
}

fn update(board: &Board, card: &Card) -> Result<Thumbnail> {
    if card.problem.is_some() {
        return Ok(Thumbnail::LeftAlone);
    }
    let svg = thumbnail::svg(card)?;
    let drawn = names::digest(&svg);
    // GNOME knows an icon by the folder's path, so a move loses it.
    let placed = format!("{drawn} {}", names::digest(card.dir.as_os_str().as_encoded_bytes()));
    let stamp = disk::read_tail(&card.dir.join(STAMP), 0, KIB)?.unwrap_or_default();
    let is_stale = !stamp.starts_with(&drawn) || disk::size(&card.dir.join(THUMBNAIL))? == 0;
    if !is_stale && stamp == placed {
        return Ok(Thumbnail::Current);
    }
    let age = fs_err::metadata(&card.dir)?.modified()?;
    if is_stale {
        let (png, kde) = (thumbnail::png(&svg)?, format!("[Desktop Entry]\nIcon=./{THUMBNAIL}\n"));
        let mut files = vec![(THUMBNAIL, png.as_slice()), (STAMP, drawn.as_bytes())];
        files.extend(
            (!IS_MAC && !card.dir.join(KDE_SETTINGS).exists()).then_some((KDE_SETTINGS, kde.as_bytes())),
        );
        if !write(board, card, &files)? {
            return Ok(Thumbnail::LeftAlone);
        }
    }
    // Without a desktop there is no icon to set, and the next refresh tries again.
    if set_icon(&card.dir).is_ok() {
        write(board, card, &[(STAMP, placed.as_bytes())])?;
    }
    // A merged card's age is its folder's.
    if card.state == State::Merged && fs_err::metadata(&card.dir)?.modified()? != age {
        fs_err::File::open(&card.dir)?.file().set_modified(age)?;
    }
    Ok(if is_stale { Thumbnail::Drawn } else { Thumbnail::Current })
}

/// Writes files into a card, unless it has moved or changed. No folder above them is ever made.
fn write(board: &Board, card: &Card, files: &[(&str, &[u8])]) -> Result<bool> {
    let Some(card) = Card::lock(board, &card.dir)?.filter(|now| now.text == card.text) else {
        return Ok(false);
    };
    if !card.dir.join(FOLDER).exists() {
        fs_err::create_dir(card.dir.join(FOLDER))?;
    }
    for (name, content) in files {
        disk::write(&card.dir.join(name), content, Durability::Volatile)?;
    }
    Ok(true)
}

fn set_icon(dir: &Path) -> Result<String> {
    let picture = dir.join(THUMBNAIL);
    if IS_MAC {
        let mut script = process::command("/usr/bin/osascript");
        return run(script.args(["-l", "JavaScript", "-e", SET_FINDER_ICON]).arg(picture).arg(dir));
    }
    let uri = format!("file://{}", percent_encode(picture.as_os_str().as_encoded_bytes(), ESCAPED_IN_URI));
    run(process::command("gio").arg("set").arg(dir).args(["metadata::custom-icon", &uri]))
}
