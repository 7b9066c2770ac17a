//! A job as a zip: a folder for each of its cards, with its branch as a git bundle in the last.

mod export;
mod import;

use std::ffi::OsStr;
use std::path::PathBuf;

use anyhow::{Result, ensure};

pub use self::export::export;
pub use self::import::{import, is_zip};
use crate::board::card::Card;
use crate::disk::MIB;
use crate::repo::git::Oid;

const MAX_BYTES: u64 = 2048 * MIB;
const MAX_FILES: usize = 10_000;
const BUNDLE: &str = "branch.bundle";

/// A job that has been exported or imported.
pub struct Shipment {
    /// First to last.
    pub cards: Vec<Card>,
    /// The commit that its branch is at, if it has one.
    pub head: Option<Oid>,
    /// Links and the like, which stay behind.
    pub left_out: Vec<PathBuf>,
}

/// What file managers leave in folders, and git's own, whose settings can name commands.
fn is_litter(name: &OsStr) -> bool {
    let name = name.to_string_lossy().to_lowercase();
    name.starts_with("._")
        || ["__macosx", ".ds_store", "icon\r", ".directory", ".git"].contains(&name.as_str())
}

fn check_size(files: usize, bytes: u128) -> Result<()> {
    ensure!(bytes <= MAX_BYTES.into(), "it holds more than the limit of {} MiB", MAX_BYTES / MIB);
    ensure!(files <= MAX_FILES, "it holds more than the limit of {MAX_FILES} files");
    Ok(())
}
