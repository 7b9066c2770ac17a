//! One pass over a checkout, which finds what differs from an index.
//!
//! git would take three passes for the same, and would miss what it neither lists nor cleans. It also compares
//! times by the second, and so reads every file again that was written in the same second as its index.

use std::collections::BTreeSet;
use std::fs::{Metadata, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow};
use gix_index::entry::stat::Time;
use gix_index::entry::{Flags, Mode, Stat};
use gix_index::hash::Kind;
use ignore::gitignore::GitignoreBuilder;

use crate::disk;
use crate::repo::git::{self, Oid};

/// Paths from the top of the checkout.
#[derive(Default)]
pub struct Sweep {
    /// The tree that the index holds, if it says.
    pub tree: Option<Oid>,
    /// Tracked files that have been touched or are gone.
    pub touched: Vec<PathBuf>,
    /// Files and folders that are not tracked, whether git ignores them or not. A folder precedes those in it.
    pub new_files: Vec<PathBuf>,
    pub new_folders: Vec<PathBuf>,
    /// Folders below the top that hold a `.git`.
    pub repositories: Vec<PathBuf>,
    /// What `keep` matches. It is not looked into.
    pub kept: Vec<PathBuf>,
    /// Whether the index has a submodule, or a pointer to another repository.
    pub has_pointers: bool,
    /// Whether a file changed in the same tick of the clock as the index, so that a second change could hide.
    pub is_racy: bool,
}

/// `commit` is any object of the repository, whose name shows the kind of hash.
fn read_index(path: &Path, commit: &str) -> Result<gix_index::File> {
    let kind = if commit.len() == 64 { Kind::Sha256 } else { Kind::Sha1 };
    let options = gix_index::decode::Options { thread_limit: Some(1), ..Default::default() };
    gix_index::File::at_or_default(path, kind, false, options)
        .map_err(|error| anyhow!("cannot read {}: {error}", path.display()))
}

fn tree_of(index: &gix_index::File) -> Option<Oid> {
    index.tree().filter(|tree| tree.num_entries.is_some()).map(|tree| tree.id.to_string())
}

/// The paths that an index marks as left out of its checkout.
pub fn skipped(index: &Path, commit: &str) -> Result<BTreeSet<PathBuf>> {
    let index = read_index(index, commit)?;
    let skipped = index.entries().iter().filter(|entry| entry.flags.contains(Flags::SKIP_WORKTREE));
    Ok(skipped.map(|entry| git::path(entry.path(&index))).collect())
}

/// The paths that `index` lacks of those in `other`, which holds `tree`. One that is sparse does not tell.
pub fn lacking(index: &Path, other: &Path, tree: &str) -> Result<BTreeSet<PathBuf>> {
    let index = read_index(index, tree)?;
    if index.is_sparse() || tree_of(&index).as_deref() == Some(tree) {
        return Ok(BTreeSet::new());
    }
    let other = read_index(other, tree)?;
    let paths = other.entries().iter().map(|entry| entry.path(&other));
    let lacking = paths.filter(|path| index.entry_index_by_path(path).is_err());
    Ok(lacking.map(|path| git::path(path)).collect())
}

/// The index keeps the low 32 bits of each number.
fn stat_of(file: &Metadata) -> Stat {
    Stat {
        mtime: Time { secs: file.mtime() as u32, nsecs: file.mtime_nsec() as u32 },
        ctime: Time { secs: file.ctime() as u32, nsecs: file.ctime_nsec() as u32 },
        dev: file.dev() as u32,
        ino: file.ino() as u32,
        uid: file.uid(),
        gid: file.gid(),
        size: file.size() as u32,
    }
}

impl Sweep {
    /// On the way, it opens folders that their owner is shut out of, and removes pipes and sockets.
    pub fn of(tree: &Path, index: &Path, commit: &str, keep: &[String]) -> Result<Self> {
        let mut patterns = GitignoreBuilder::new(".");
        for pattern in keep {
            patterns.add_line(None, pattern)?;
        }
        let (keep, index) = (patterns.build()?, read_index(index, commit)?);
        let written = (index.timestamp().unix_seconds(), index.timestamp().nanoseconds());
        let mut untouched = vec![false; index.entries().len()];
        let mut sweep = Self {
            tree: tree_of(&index),
            has_pointers: index.entries().iter().any(|entry| entry.mode == Mode::COMMIT),
            is_racy: index
                .entries()
                .iter()
                .any(|entry| (i64::from(entry.stat.ctime.secs), entry.stat.ctime.nsecs) >= written),
            ..Self::default()
        };
        let mut folders = vec![PathBuf::new()];
        while let Some(folder) = folders.pop() {
            let place = tree.join(&folder);
            grant(&place, 0o700)?;
            for entry in fs_err::read_dir(place)? {
                let entry = entry?;
                let (name, kind) = (entry.file_name(), entry.file_type()?);
                let path = folder.join(&name);
                let key = path.as_os_str().as_bytes().into();
                if name == ".git" {
                    sweep.repositories.extend((folder != Path::new("")).then(|| folder.clone()));
                } else if let Some(at) =
                    index.entry_index_by_path(key).ok().filter(|_| kind.is_file() || kind.is_symlink())
                {
                    // No change to a file leaves its ctime as it was.
                    let (then, now) = (index.entry(at).stat, stat_of(&entry.metadata()?));
                    untouched[at] = (then.ctime, then.ino, then.size) == (now.ctime, now.ino, now.size);
                } else if keep.matched(&path, kind.is_dir()).is_ignore() {
                    sweep.kept.push(path);
                } else if kind.is_dir() {
                    sweep.new_folders.extend((!index.path_is_directory(key)).then(|| path.clone()));
                    folders.push(path);
                } else if kind.is_file() || kind.is_symlink() {
                    sweep.new_files.push(path);
                } else {
                    disk::remove(&entry.path())?;
                }
            }
        }
        let touched = index.entries().iter().zip(untouched).filter(|(_, untouched)| !untouched);
        sweep.touched = touched.map(|(entry, _)| git::path(entry.path(&index))).collect();
        Ok(sweep)
    }

    /// Whether the lists tell the whole story. They do not for another repository, or for a folder of source
    /// code that has the name of a cache, as in `src/target`. `named` are the caches at the top.
    pub fn is_complete(&self, named: &[String]) -> bool {
        let is_named = |path: &PathBuf| named.iter().any(|name| Path::new(name.trim_matches('/')) == path);
        !self.has_pointers && self.repositories.is_empty() && self.kept.iter().all(is_named)
    }
}

/// Makes the files of a first checkout older than its index, so that git, the agent's too, need not read them
/// again to be sure that they are unchanged. Nothing has been built from them yet.
pub fn backdate(tree: &Path, index_path: &Path, commit: &str) -> Result<()> {
    let (mut index, written) = (read_index(index_path, commit)?, fs_err::metadata(index_path)?);
    let earlier = written.modified()? - Duration::from_secs(2);
    for (entry, path) in index.entries_mut_with_paths() {
        if matches!(entry.mode, Mode::FILE | Mode::FILE_EXECUTABLE)
            && entry.stat.mtime.secs >= written.mtime() as u32
        {
            let file = fs_err::File::open(tree.join(git::path(path)))?;
            file.set_modified(earlier)?;
            entry.stat = stat_of(&file.metadata()?);
        }
    }
    let mut bytes = Vec::new();
    index
        .write_to(&mut bytes, Default::default())
        .map_err(|error| anyhow!("cannot write an index: {error}"))?;
    disk::write_unsynced(index_path, bytes)
}

/// Removes the links and pipes below a folder, so that reading it neither leads elsewhere nor blocks.
pub fn keep_plain_files(folder: &Path) -> Result<()> {
    grant(folder, 0o700)?;
    for entry in fs_err::read_dir(folder)? {
        let entry = entry?;
        match entry.file_type()? {
            kind if kind.is_dir() => keep_plain_files(&entry.path())?,
            kind if kind.is_file() => {}
            _ => disk::remove(&entry.path())?,
        }
    }
    Ok(())
}

/// Adds permission `bits` to a file or folder that lacks them.
pub fn grant(path: &Path, bits: u32) -> Result<()> {
    let metadata = fs_err::symlink_metadata(path)?;
    let mode = metadata.permissions().mode();
    if mode & bits != bits && !metadata.is_symlink() {
        fs_err::set_permissions(path, Permissions::from_mode(mode | bits))?;
    }
    Ok(())
}
