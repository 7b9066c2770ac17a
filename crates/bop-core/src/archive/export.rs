//! Writes a job and its branch to a zip.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use super::{BUNDLE, Shipment, check_size, is_litter};
use crate::board::card::Card;
use crate::board::job;
use crate::disk;
use crate::factory::Factory;
use crate::format::names;
use crate::repo::git::Git;

/// Writes the job that `id` belongs to into a new file.
pub fn export(factory: &Factory, id: &str, to: &Path) -> Result<Shipment> {
    let (board, git, to) = (&factory.board, factory.repo.git(), path::absolute(to)?);
    ensure!(to.symlink_metadata().is_err(), "{} exists; delete it, or choose another name", to.display());
    let folder = to.parent().filter(|folder| folder.is_dir());
    let folder = folder.with_context(|| format!("the folder of {} does not exist", to.display()))?;
    let scratch = tempfile::Builder::new().prefix(".bop-export-").tempdir_in(folder)?;
    let (draft, bundle) = (scratch.path().join("zip"), scratch.path().join(BUNDLE));
    let mut packer = Packer {
        zip: ZipWriter::new(fs_err::File::create(&draft)?),
        files: 0,
        bytes: 0,
        left_out: Vec::new(),
    };

    let locked = loop {
        let seen = job::cards(board, id)?;
        if let Some(locked) =
            seen.iter().map(|card| card.lock_unchanged(board)).collect::<Result<Option<Vec<_>>>>()?
        {
            break locked;
        }
    };
    let cards: Vec<_> = locked.iter().map(|card| Card::clone(card)).collect();
    for card in &cards {
        for path in disk::entries(&card.dir)?.iter().filter(|path| !path.ends_with(BUNDLE)) {
            let name = Path::new(&names::folder(&card.id)).join(path.strip_prefix(&card.dir)?);
            // A link here is the user's, such as to a spec. One further down may be an agent's.
            packer.add(&if path.is_file() { fs_err::canonicalize(path)? } else { path.clone() }, &name)?;
        }
    }
    let last = &cards[cards.len() - 1];
    let head = match &last.meta.landed_commit {
        Some(commit) => git.lookup(commit)?,
        None if last.has_branch() => git.branch(&last.branch())?,
        None => None,
    };
    drop(locked);

    if let Some(head) = &head {
        write_bundle(&git, head, &factory.repo.target, &bundle)?;
        packer.add(&bundle, &Path::new(&names::folder(&last.id)).join(BUNDLE))?;
    }
    packer.zip.finish()?.sync_all()?;
    disk::rename_new(&draft, &to)?;
    Ok(Shipment { cards, head, left_out: packer.left_out })
}

struct Packer {
    zip: ZipWriter<fs_err::File>,
    files: usize,
    bytes: u64,
    left_out: Vec<PathBuf>,
}

impl Packer {
    /// A running agent may add to a file, or remove it, meanwhile.
    fn add(&mut self, path: &Path, name: &Path) -> Result<()> {
        let found = disk::if_found(fs_err::symlink_metadata(path))?;
        let Some(found) = found.filter(|_| !name.iter().any(is_litter)) else { return Ok(()) };
        if found.is_dir() {
            let add = |inner: &PathBuf| self.add(inner, &name.join(inner.strip_prefix(path)?));
            return disk::entries(path)?.iter().try_for_each(add);
        }
        if !found.is_file() {
            self.left_out.push(name.to_owned());
        } else if let Some((file, size)) = disk::open_agent_file(path)? {
            self.files += 1;
            self.bytes += size;
            check_size(self.files, self.bytes.into())?;
            let written = jiff::ZonedDateTime::try_from(found.modified()?)?.datetime();
            let options = SimpleFileOptions::default()
                .unix_permissions(found.permissions().mode())
                .last_modified_time(written.try_into().unwrap_or_default());
            self.zip.start_file_from_path(name, options)?;
            io::copy(&mut file.take(size), &mut self.zip)?;
        }
        Ok(())
    }
}

/// Only what the target's remotes have is left out: bop never pushes, so the local target may be far ahead.
fn write_bundle(git: &Git, head: &str, target: &str, to: &Path) -> Result<()> {
    let pushed = format!("--remotes=*/{target}");
    // git refuses a bundle with no commit, and one with no ref.
    let is_pushed = git.run(&["rev-list", "-1", head, "--not", &pushed])?.is_empty();
    let known = if is_pushed { format!("{head}^@") } else { pushed };
    let name = format!("refs/bop/export/{}", uuid::Uuid::now_v7());
    git.move_ref(&name, None, head, "bop: export")?;
    let args = ["bundle", "create", "-q"].map(OsStr::new).into_iter().chain([to.as_os_str()]);
    let written = git.run(&Vec::from_iter(args.chain([&name, "--not", &known].map(OsStr::new))));
    git.run(&["update-ref", "-d", &name]).and(written).map(drop)
}
