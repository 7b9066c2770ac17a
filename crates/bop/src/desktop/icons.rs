//! Keeps a card's thumbnail current, and has file managers show it as the folder's icon.

use std::io::{self, ErrorKind};
use std::path::Path;

use anyhow::Result;
use bop_core::board::card::Card;
use bop_core::board::{Board, State};
use bop_core::disk::{self, KIB};
use bop_core::format::names;
use bop_core::process;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

use super::{IS_MAC, digest_of, run, thumbnail};
use crate::web::Site;

/// How many of the jobs that have merged are worth a picture.
pub const RECENT: usize = 100;
const FOLDER: &str = "QuickLook";
const THUMBNAIL: &str = "QuickLook/Thumbnail.png";
const PREVIEW: &str = "QuickLook/Preview.html";
/// A digest of what those two show and, once the icon is set, one of where the card then lay.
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

/// A path in a card, and its content.
type File = (&'static str, Vec<u8>);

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

pub fn has_thumbnail(card: &Card) -> bool {
    card.dir.join(THUMBNAIL).metadata().is_ok_and(|picture| picture.len() > 0)
}

/// A card's picture as it should be, and how it was last drawn.
pub struct Drawing {
    svg: String,
    drawn: String,
    stamp: String,
    pub is_stale: bool,
}

impl Drawing {
    pub fn of(card: &Card) -> Result<Self> {
        let svg = thumbnail::svg(card)?;
        // The preview shows more of the card than the picture does. It also says why a spec cannot be read.
        let previewed =
            if IS_MAC { card.text.clone() + &card.spec().unwrap_or_default() } else { String::new() };
        let drawn = names::digest(previewed + &svg);
        let stamp = disk::read_tail(&card.dir.join(STAMP), 0, KIB)?.unwrap_or_default();
        Ok(Self { is_stale: !stamp.starts_with(&drawn) || !has_thumbnail(card), svg, drawn, stamp })
    }
}

fn update(board: &Board, card: &Card) -> Result<Thumbnail> {
    if card.problem.is_some() {
        return Ok(Thumbnail::LeftAlone);
    }
    let Drawing { svg, drawn, stamp, is_stale } = Drawing::of(card)?;
    // GNOME knows an icon by the folder's path, so a move loses it.
    let placed = format!("{drawn} {}", digest_of(&card.dir));
    if !is_stale && stamp == placed {
        return Ok(Thumbnail::Current);
    }
    let age = fs_err::metadata(&card.dir)?.modified()?;
    if is_stale {
        let mut files = vec![(THUMBNAIL, thumbnail::png(&svg)?)];
        files.extend(if IS_MAC { Some(preview(board, card)?) } else { kde_settings(card) });
        files.push((STAMP, drawn.into()));
        if !write(board, card, &files)? {
            return Ok(Thumbnail::LeftAlone);
        }
    }
    // Without a desktop there is no icon to set, and the next refresh tries again.
    if set_icon(&card.dir).is_ok() {
        write(board, card, &[(STAMP, placed.into())])?;
    }
    // A merged card's age is its folder's.
    if card.state == State::Merged && fs_err::metadata(&card.dir)?.modified()? != age {
        fs_err::File::open(&card.dir)?.file().set_modified(age)?;
    }
    Ok(if is_stale { Thumbnail::Drawn } else { Thumbnail::Current })
}

/// The Quick Look extension may read nothing but the card, so its page is made here.
fn preview(board: &Board, card: &Card) -> Result<File> {
    Ok((PREVIEW, Site::file(board).card(&card.id)?.into()))
}

/// Dolphin keeps settings of its own in the same file, so one that is there stays.
fn kde_settings(card: &Card) -> Option<File> {
    let settings = format!("[Desktop Entry]\nIcon=./{THUMBNAIL}\n");
    (!card.dir.join(KDE_SETTINGS).exists()).then(|| (KDE_SETTINGS, settings.into()))
}

/// Writes files into a card, unless it has moved or changed. No folder above them is ever made.
fn write(board: &Board, card: &Card, files: &[File]) -> Result<bool> {
    let Some(card) = card.lock_unchanged(board)? else {
        return Ok(false);
    };
    if !card.dir.join(FOLDER).exists() {
        fs_err::create_dir(card.dir.join(FOLDER))?;
    }
    for (name, content) in files {
        disk::write_unsynced(&card.dir.join(name), content)?;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_preview_is_the_cards_page_where_the_extension_looks_for_it() {
        let dir = tempfile::tempdir().unwrap();
        fs_err::create_dir_all(dir.path().join("failed/a.jobcard")).unwrap();
        fs_err::write(dir.path().join("failed/a.jobcard/meta.json"), r#"{"failure_reason": "<b>red"}"#)
            .unwrap();
        let board = Board::at(dir.path()).unwrap();
        let (path, page) = preview(&board, &board.card("a").unwrap()).unwrap();
        assert!(String::from_utf8(page).unwrap().contains("&lt;b&gt;red"));
        let extension = concat!(env!("CARGO_MANIFEST_DIR"), "/../../macos/bop/PreviewProvider.swift");
        assert!(fs_err::read_to_string(extension).unwrap().contains(path));
    }
}
