//! One pass over a checkout's folders, for what git neither lists nor cleans.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use ignore::gitignore::GitignoreBuilder;

use crate::disk;

/// Paths from the top of the checkout.
#[derive(Default)]
pub struct Sweep {
    /// Folders below the top that hold a `.git`.
    pub repositories: Vec<PathBuf>,
    /// What `keep` matches. It is not looked into.
    pub kept: Vec<PathBuf>,
}

impl Sweep {
    /// On the way, it opens folders that their owner is shut out of, and removes pipes and sockets.
    pub fn of(tree: &Path, keep: &[String]) -> Result<Self> {
        let mut patterns = GitignoreBuilder::new(".");
        for pattern in keep {
            patterns.add_line(None, pattern)?;
        }
        let keep = patterns.build()?;
        let (mut sweep, mut folders) = (Self::default(), vec![PathBuf::new()]);
        while let Some(folder) = folders.pop() {
            let place = tree.join(&folder);
            grant(&place, 0o700)?;
            for entry in fs_err::read_dir(place)? {
                let entry = entry?;
                let (path, kind) = (folder.join(entry.file_name()), entry.file_type()?);
                if path.ends_with(".git") {
                    sweep.repositories.extend((folder != Path::new("")).then(|| folder.clone()));
                } else if keep.matched(&path, kind.is_dir()).is_ignore() {
                    sweep.kept.push(path);
                } else if kind.is_dir() {
                    folders.push(path);
                } else if !kind.is_file() && !kind.is_symlink() {
                    disk::remove(&entry.path())?;
                }
            }
        }
        Ok(sweep)
    }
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
