//! Files, written in the order that a power cut needs and read within limits.

use std::fs::{DirBuilder, File, Permissions, TryLockError};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{CWD, OFlags, RenameFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;
use walkdir::WalkDir;

use crate::machine::IS_MAC;
use crate::process::{self, crash_point};

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;

const SYNCS_AT_ONCE: usize = 16;
const COPY_LIMIT: Duration = Duration::from_secs(3600);

/// Turns "no such file" into `None`.
pub fn if_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        other => other.map(Some),
    }
}

/// What a folder holds, in no order. A missing folder holds nothing.
pub fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = if_found(fs_err::read_dir(folder))?.into_iter().flatten();
    entries.map(|entry| Ok(entry?.path())).collect()
}

/// Opens a plain file. A pipe in its place would block the reader for ever, so it is refused.
fn open_plain(path: &Path, flags: OFlags) -> Result<Option<(File, u64)>> {
    let flags = (flags | OFlags::NONBLOCK).bits() as i32;
    let opened = if_found(File::options().read(true).custom_flags(flags).open(path));
    let Some(file) = opened.with_context(|| format!("cannot read {}", path.display()))? else {
        return Ok(None);
    };
    let metadata = file.metadata()?;
    ensure!(metadata.is_file(), "{} is not a plain file", path.display());
    Ok(Some((file, metadata.len())))
}

/// Opens a file that an agent could have replaced by a link, and gives its size.
pub fn open_agent_file(path: &Path) -> Result<Option<(File, u64)>> {
    open_plain(path, OFlags::NOFOLLOW)
}

/// Whether a file was last written at least `age` ago.
pub fn is_older(file: &std::fs::Metadata, age: Duration) -> bool {
    file.modified().is_ok_and(|written| written.elapsed().is_ok_and(|elapsed| elapsed >= age))
}

/// The text in `source`, which errors call `path`. See [`read_text`].
pub fn decode(source: impl Read, path: &Path, limit: u64) -> Result<String> {
    let mut bytes = Vec::with_capacity(4 * KIB as usize);
    source
        .take(limit + 1)
        .read_to_end(&mut bytes)
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        bytes.len() as u64 <= limit,
        "{} is larger than the limit of {} MiB",
        path.display(),
        limit / MIB
    );
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed || text.contains('\0') {
        let line = text.lines().take_while(|line| !line.contains(['\u{FFFD}', '\0'])).count() + 1;
        bail!("{}: line {line} is not UTF-8 text; save the file as UTF-8", path.display());
    }
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

fn read_decoded(path: &Path, limit: u64, flags: OFlags) -> Result<Option<String>> {
    open_plain(path, flags)?.map(|(file, _)| decode(file, path, limit)).transpose()
}

/// Reads a file that a person typed: UTF-8, or UTF-16 with a byte-order mark, with any line ending.
pub fn read_text(path: &Path, limit: u64) -> Result<Option<String>> {
    read_decoded(path, limit, OFlags::empty())
}

/// As [`read_text`], for a file that an agent wrote. A link could name what the agent may not see.
pub fn read_agent_text(path: &Path, limit: u64) -> Result<Option<String>> {
    read_decoded(path, limit, OFlags::NOFOLLOW)
}

/// The last `limit` bytes after `from`, of a file that may hold anything. Links are refused.
pub fn read_tail(path: &Path, from: u64, limit: u64) -> Result<Option<String>> {
    let Some((mut file, size)) = open_agent_file(path)? else { return Ok(None) };
    file.seek(SeekFrom::Start(from.max(size.saturating_sub(limit))))?;
    let mut bytes = Vec::new();
    file.take(limit).read_to_end(&mut bytes).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(Some(encoding_rs::UTF_8.decode(&bytes).0.replace('\0', "\u{FFFD}")))
}

pub fn size(path: &Path) -> Result<u64> {
    Ok(if_found(fs_err::metadata(path))?.map_or(0, |metadata| metadata.len()))
}

/// Reads a JSON file of bop's own.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let Some(text) = read_text(path, 64 * MIB)? else { return Ok(None) };
    serde_json::from_str(&text).with_context(|| path.display().to_string())
}

pub fn json(value: &impl Serialize) -> Result<String> {
    Ok(serde_json::to_string_pretty(value)? + "\n")
}

/// Reads a record whose loss costs only time. A power cut can leave it empty, which is as good as none.
pub fn read_cache<T: DeserializeOwned>(path: &Path) -> Option<T> {
    read_json(path).unwrap_or_default()
}

/// Replaces a file whole: a reader sees the old content or the new, never a part, also after a power cut.
pub fn write(path: &Path, content: impl AsRef<[u8]>) -> Result<()> {
    write_aside(path, content.as_ref(), File::sync_data)?;
    sync(folder_of(path))?;
    crash_point();
    Ok(())
}

/// As [`write`], for what means nothing after a reboot, such as a heartbeat.
pub fn write_unsynced(path: &Path, content: impl AsRef<[u8]>) -> Result<()> {
    copy_unsynced(path, content.as_ref())
}

pub fn copy_unsynced(path: &Path, content: impl Read) -> Result<()> {
    write_aside(path, content, |_| Ok(()))?;
    crash_point();
    Ok(())
}

fn write_aside(path: &Path, mut content: impl Read, finish: fn(&File) -> io::Result<()>) -> Result<()> {
    let mut attempt = || -> io::Result<()> {
        let mut builder = tempfile::Builder::new();
        let mut file = builder.permissions(Permissions::from_mode(0o666)).tempfile_in(folder_of(path))?;
        io::copy(&mut content, file.as_file_mut())?;
        finish(file.as_file())?;
        crash_point();
        file.persist(path)?;
        Ok(())
    };
    attempt().with_context(|| format!("cannot write {}", path.display()))
}

/// Opens a log for appending, creating it if need be.
pub fn append_to(path: &Path) -> Result<File> {
    Ok(fs_err::OpenOptions::new().create(true).append(true).open(path)?.into())
}

/// Renames, failing rather than replacing whatever is at `to`.
pub fn rename_new(from: &Path, to: &Path) -> Result<()> {
    rename_new_unsynced(from, to)?;
    sync(folder_of(to))
}

/// As [`rename_new`], for a move that is made again if a power cut undoes it.
pub fn rename_new_unsynced(from: &Path, to: &Path) -> Result<()> {
    rename(from, to, RenameFlags::NOREPLACE)
}

/// Renames a finished file over another.
pub fn replace(from: &Path, to: &Path) -> Result<()> {
    sync(from)?;
    rename(from, to, RenameFlags::empty())?;
    sync(folder_of(to))
}

fn rename(from: &Path, to: &Path, flags: RenameFlags) -> Result<()> {
    crash_point();
    rustix::fs::renameat_with(CWD, from, CWD, to, flags)
        .with_context(|| format!("cannot move {} to {}", from.display(), to.display()))?;
    crash_point();
    Ok(())
}

/// Makes a folder, and those above it, so that they outlast a power cut.
pub fn make_dir(dir: &Path) -> Result<()> {
    if dir.is_dir() {
        return Ok(());
    }
    make_dir(folder_of(dir))?;
    fs_err::create_dir_all(dir)?;
    sync(folder_of(dir))
}

/// Makes a folder that only the user can enter.
pub fn make_private_dir(dir: &Path) -> Result<()> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(dir);
    made.with_context(|| format!("cannot make {}", dir.display()))
}

/// Whether the filesystem that holds `path` has next to no room left.
pub fn is_full(path: &Path) -> bool {
    path.ancestors().find_map(|path| rustix::fs::statvfs(path).ok()).is_some_and(|disk| {
        let margin = (8 * MIB / disk.f_frsize.max(1)).min(disk.f_blocks / 20);
        disk.f_bavail < margin || (disk.f_files > 0 && disk.f_favail < 16)
    })
}

pub fn sync(path: &Path) -> Result<()> {
    Ok(fs_err::File::open(path)?.sync_all()?)
}

/// Syncs side by side, so that the disk can make one flush do for many.
pub fn sync_all(paths: &[impl AsRef<Path> + Sync]) -> Result<()> {
    let mut lanes = paths.chunks(paths.len().div_ceil(SYNCS_AT_ONCE).max(1));
    let sync_lane = |lane: &[_]| lane.iter().try_for_each(|path| sync(AsRef::as_ref(path)));
    thread::scope(|scope| {
        let own = lanes.next().unwrap_or_default();
        let others = Vec::from_iter(lanes.map(|lane| scope.spawn(move || sync_lane(lane))));
        sync_lane(own)?;
        others.into_iter().try_for_each(|lane| lane.join().expect("syncing does not panic"))
    })
}

/// Removes a file, a link or a folder with all in it, if it is there.
pub fn remove(path: &Path) -> Result<()> {
    let Some(metadata) = if_found(fs_err::symlink_metadata(path))? else { return Ok(()) };
    if !metadata.is_dir() {
        return Ok(if_found(fs_err::remove_file(path)).map(drop)?);
    }
    match fs_err::remove_dir_all(path) {
        // Go's module cache, and some tests, leave folders that their owner may not write to.
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            fs_err::set_permissions(path, Permissions::from_mode(0o700))?;
            clear(path)?;
            Ok(fs_err::remove_dir(path)?)
        }
        other => Ok(if_found(other).map(drop)?),
    }
}

/// Removes all that a folder holds.
pub fn clear(folder: &Path) -> Result<()> {
    entries(folder)?.iter().try_for_each(|entry| remove(entry))
}

/// `path` and all below it. No link is followed.
pub fn walk(path: &Path) -> walkdir::IntoIter {
    WalkDir::new(path).follow_root_links(false).into_iter()
}

/// Copies a file, link or folder, sharing blocks with the original where the filesystem can.
pub fn clone_tree(from: &Path, to: &Path) -> Result<()> {
    let kind = fs_err::symlink_metadata(from)?.file_type();
    let failure = || format!("cannot copy {} to {}", from.display(), to.display());
    if kind.is_symlink() {
        fs_err::os::unix::fs::symlink(fs_err::read_link(from)?, to)?;
    } else if IS_MAC {
        // `clonefile` takes a whole folder, within one volume. Both keep attributes and compression.
        if reflink_copy::reflink(from, to).is_err() {
            let mut ditto = process::command("/usr/bin/ditto");
            process::run(ditto.arg(from).arg(to), COPY_LIMIT).with_context(failure)?;
        }
    } else if kind.is_dir() {
        fs_err::create_dir_all(to)?;
        for entry in entries(from)? {
            clone_tree(&entry, &to.join(entry.strip_prefix(from)?))?;
        }
    } else {
        reflink_copy::reflink_or_copy(from, to).with_context(failure)?;
    }
    Ok(())
}

/// Syncs a folder and all in it.
pub fn sync_tree(folder: &Path) -> Result<()> {
    let all = walk(folder).collect::<Result<Vec<_>, _>>()?;
    sync_all(&Vec::from_iter(all.iter().filter(|entry| !entry.path_is_symlink()).map(|entry| entry.path())))
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// An exclusive `flock` on a folder. The kernel releases it however its holder ends.
#[derive(Debug)]
pub struct Flock(File);

impl Flock {
    /// Waits for the lock. `None` means that the folder is not there.
    pub fn wait(folder: &Path) -> Result<Option<Self>> {
        let Some(file) = if_found(fs_err::File::open(folder))? else { return Ok(None) };
        file.file().lock().with_context(|| format!("cannot lock {}", folder.display()))?;
        Ok(Some(Self(file.into())))
    }

    /// As [`Self::wait`], and an error if that takes longer than `patience`.
    pub fn within(folder: &Path, patience: Duration) -> Result<Option<Self>> {
        let Some(file) = if_found(fs_err::File::open(folder))? else { return Ok(None) };
        let is_taken = process::wait_until(patience, || acquired(file.file().try_lock(), folder))?;
        ensure!(is_taken, "another program holds the lock on {}; end that", folder.display());
        Ok(Some(Self(file.into())))
    }

    /// Takes the lock if it is free.
    pub fn try_take(folder: &Path) -> Result<Option<Self>> {
        let file = File::from(fs_err::File::open(folder)?);
        loop {
            if acquired(file.try_lock(), folder)? {
                return Ok(Some(Self(file)));
            }
            // Someone who is only looking holds it shared, for an instant.
            if Self::is_held(folder)? {
                return Ok(None);
            }
        }
    }

    pub fn is_held(folder: &Path) -> Result<bool> {
        let Some(file) = if_found(fs_err::File::open(folder))? else { return Ok(false) };
        Ok(!acquired(file.file().try_lock_shared(), folder)?)
    }

    /// Whether the folder that was locked is the one at `path`. The lock goes with it when it moves.
    pub fn is_at(&self, path: &Path) -> Result<bool> {
        let there = if_found(fs_err::metadata(path))?.map(|folder| folder.ino());
        Ok(there == Some(self.0.metadata()?.ino()))
    }

    pub fn folder(&self) -> &File {
        &self.0
    }
}

fn acquired(attempt: Result<(), TryLockError>, folder: &Path) -> Result<bool> {
    match attempt {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => {
            Err(error).with_context(|| format!("cannot lock {}", folder.display()))
        }
    }
}
