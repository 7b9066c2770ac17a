//! `bop://` links: what one says, and how the desktop learns to hand them to bop.
//!
//! A link names no board, so the boards that links may lead to are listed, each as a symbolic link.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Error, Result};
use bop_core::board::Board;
use bop_core::disk;
use bop_core::format::{names, shorten};
use bop_core::process;
use clap::ValueEnum;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use super::{IS_MAC, config_path, digest_of, inherited, program, remove_if_empty, run, text, user_folder};

const BOARDS: &str = "bop/boards";
/// What the desktop entry and the Mac's host app run, with the link as its argument.
const HANDLER: &str = "bop/open-link.sh";
const ENTRY: &str = "sh.bop.desktop";
const SCHEME: &str = "x-scheme-handler/bop";

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum View {
    Session,
    Logs,
    Tail,
    Spec,
    Stop,
}

#[derive(Debug, PartialEq)]
pub struct Link {
    pub id: String,
    pub view: Option<View>,
}

impl FromStr for Link {
    type Err = Error;

    fn from_str(url: &str) -> Result<Self> {
        let read = || {
            let path = url.split(['?', '#']).next()?.trim_end_matches('/');
            let mut parts = path.split('/');
            let start = Vec::from_iter(parts.by_ref().take(3)).join("/");
            let id = percent_decode_str(parts.next()?).decode_utf8().ok()?.into_owned();
            let view = parts.next().map(|view| View::from_str(view, true)).transpose().ok()?;
            (start.eq_ignore_ascii_case("bop://card") && parts.next().is_none()).then_some(Self { id, view })
        };
        let link = read().with_context(|| {
            format!(
                "{:?} is no link to a card; write bop://card/<id>/<session|logs|tail|spec|stop>",
                shorten(url, 100)
            )
        })?;
        names::check("id", &link.id, names::MAX_CARD_ID)?;
        Ok(link)
    }
}

/// The same link with nothing in it that a shell obeys, as some terminals hand their command to one.
pub fn defused(url: &str) -> String {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b':').remove(b'%');
    utf8_percent_encode(url.split(['?', '#']).next().unwrap_or_default(), ESCAPED).to_string()
}

/// The boards that links may lead to, apart from any that has gone.
pub fn boards() -> Result<Vec<Board>> {
    let listed = disk::entries(&config_path(BOARDS)?)?;
    listed.iter().filter(|link| link.is_dir()).map(|link| Board::at(link)).collect()
}

pub fn register(board: &Board) -> Result<()> {
    let (boards, handler) = (config_path(BOARDS)?, config_path(HANDLER)?);
    disk::make_dir(&boards)?;
    let link = boards.join(digest_of(board.dir()));
    if !link.is_symlink() {
        fs_err::os::unix::fs::symlink(board.dir(), link)?;
    }
    let mut script = "# Written by `bop open --register`.\n".to_owned();
    for (name, value) in inherited()? {
        script += &format!("export {name}={}\n", shlex::try_quote(&value)?);
    }
    script += &format!("cd / && exec {} open --window -- \"$1\"\n", shlex::try_quote(&program()?)?);
    disk::write(&handler, script)?;
    if IS_MAC {
        return Ok(());
    }
    let entry = format!(
        "[Desktop Entry]\nType=Application\nName=bop\nExec=/bin/sh {} %u\nMimeType={SCHEME};\nNoDisplay=true\n",
        exec_argument(&text(&handler)?)
    );
    disk::make_dir(&applications()?)?;
    disk::write(&applications()?.join(ENTRY), entry)?;
    run(process::command("xdg-mime").args(["default", ENTRY, SCHEME])).map(drop)
}

/// Takes a board off the list. With the last one, the desktop forgets bop.
pub fn unregister(board: &Path) -> Result<()> {
    let boards = config_path(BOARDS)?;
    disk::remove(&boards.join(digest_of(board)))?;
    if !disk::entries(&boards)?.is_empty() {
        return Ok(());
    }
    disk::remove(&applications()?.join(ENTRY))?;
    disk::remove(&config_path(HANDLER)?)?;
    // xdg-mime has no way to take a default back.
    let list = config_path("mimeapps.list")?;
    if let Some(defaults) = disk::if_found(fs_err::canonicalize(&list))? {
        let (before, ours) = (fs_err::read_to_string(&defaults)?, format!("{SCHEME}={ENTRY}"));
        let is_others = |line: &&str| line.trim_end().trim_end_matches(';') != ours;
        let after = String::from_iter(before.split_inclusive('\n').filter(is_others));
        if after != before && after.trim() == "[Default Applications]" && !list.is_symlink() {
            disk::remove(&list)?;
        } else if after != before {
            disk::write(&defaults, after)?;
        }
    }
    remove_if_empty(&boards)
}

fn applications() -> Result<PathBuf> {
    Ok(user_folder("XDG_DATA_HOME", ".local/share")?.join("applications"))
}

/// Quotes only where it must, as xdg-open takes quotes for part of the name.
fn exec_argument(word: &str) -> String {
    if word.chars().all(|c| c.is_alphanumeric() || "/._-@+".contains(c)) {
        return word.into();
    }
    let escaped =
        ['\\', '"', '`', '$'].iter().fold(word.to_owned(), |word, &c| word.replace(c, &format!("\\{c}")));
    // The file's own escapes are undone before the quoting is.
    format!("\"{}\"", escaped.replace('\\', "\\\\").replace('%', "%%"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_is_read_as_browsers_pass_it_on() {
        for (url, id, view) in [
            ("bop://card/a/logs", "a", Some(View::Logs)),
            ("BOP://Card/Fix%20caf%C3%A9%3F/Stop/?from=mail#top", "Fix café?", Some(View::Stop)),
            ("bop://card/--help", "--help", None),
        ] {
            assert_eq!(url.parse::<Link>().unwrap(), Link { id: id.into(), view });
            assert_eq!(defused(url).parse::<Link>().unwrap(), Link { id: id.into(), view });
        }
        for path in
            ["", "/logs", "a/approve", "a/logs/more", "..%2Fa/logs", "../logs", "a%0A/logs", "%FF/logs"]
        {
            assert!(format!("bop://card/{path}").parse::<Link>().is_err(), "{path}");
        }
        assert!("https://card/a/logs".parse::<Link>().is_err());
    }

    #[test]
    fn the_host_app_runs_the_handler() {
        let host = concat!(env!("CARGO_MANIFEST_DIR"), "/../../macos/JobCardHost/main.swift");
        assert!(fs_err::read_to_string(host).unwrap().contains(&format!("\".config/{HANDLER}\"")));
    }
}
