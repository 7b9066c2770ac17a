//! The two parcels, each a zip, which has a checksum for every file.
//!
//! ```text
//! the order, to the pod                       the work, to the host
//!   order.json                                  work.json
//!   packs/<n>    each repository's objects      packs/<n>    the objects that are new
//!   repo/        files that git does not track  output/      the card's output/
//!   board/       the card
//! ```
//!
//! Repository 0 is the project's, and the others are its submodules.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::keys::Keys;
use super::wire::{MAX_PARCEL, MAX_PIECE};
use super::{POD_DIR, card_dir};
use crate::board::Settings;
use crate::board::card::Card;
use crate::disk::{self, MIB};
use crate::dispatch::attempt::Ending;
use crate::dispatch::prompt;
use crate::dispatch::providers::Adapter;
use crate::dispatch::route::Route;
use crate::factory::Factory;
use crate::format::config::Executor;
use crate::repo::Repo;
use crate::repo::git::{Git, Oid, branch_ref};
use crate::workspace::{self, Checkpoint, INCLUDE_FILE, SAVED_REFS};

#[derive(Serialize, Deserialize)]
pub struct Order {
    pub settings: Settings,
    pub repo: Repo,
    pub provider: String,
    pub model: Option<String>,
    pub card: PathBuf,
    pub slot: usize,
    pub route: Route,
    pub repositories: Vec<Repository>,
    /// The target's tip, if the adapter is a file there. No agent can rewrite its own reviewer.
    pub adapter_commit: Option<Oid>,
}

/// A repository, as much of it as is shipped.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Repository {
    /// From the top of the checkout.
    pub path: PathBuf,
    /// On the host.
    pub git_dir: PathBuf,
    commit: Oid,
    /// The commits whose parents are left out.
    oldest: BTreeSet<Oid>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Work {
    pub commit: Option<Oid>,
    /// For each repository, the commits that were set aside in it.
    pub set_aside: Vec<Vec<Oid>>,
    pub has_output: bool,
    pub notes: Vec<String>,
    /// A checkpoint has none.
    pub ending: Option<Ending>,
}

struct Parcel<'a> {
    zip: ZipWriter<&'a File>,
    keys: Keys,
}

impl Parcel<'_> {
    fn start(&mut self, name: &Path, mode: u32) -> Result<()> {
        // Most of it is packs, which are compressed already.
        let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
        Ok(self.zip.start_file_from_path(name, options.unix_permissions(mode))?)
    }

    /// Adds a file, or the files in a folder. A link could name what an agent may not see, so none is followed.
    fn add_files(&mut self, name: &Path, source: &Path) -> Result<()> {
        for entry in disk::walk(source) {
            let found = entry.and_then(|entry| Ok((entry.metadata()?, entry.into_path())));
            let Some((file, path)) = disk::if_found(found.map_err(io::Error::from))? else { continue };
            if file.is_file() {
                self.start(&name.join(path.strip_prefix(source)?), file.permissions().mode())?;
                for offset in (0..file.len()).step_by(MAX_PIECE as usize) {
                    self.zip.write_all(&self.keys.read(&path, offset, true)?)?;
                }
            }
        }
        Ok(())
    }

    fn add_pack(&mut self, number: usize, git: &Git, revisions: &str, scratch: &Path) -> Result<()> {
        let mut pack = tempfile::tempfile_in(scratch)?;
        git.pack(revisions, pack.try_clone()?)?;
        pack.rewind()?;
        self.start(pack_name(number).as_ref(), 0o600)?;
        io::copy(&mut pack, &mut self.zip).map(drop).context("cannot pack the repository")
    }

    fn finish(mut self, name: &str, content: &impl Serialize) -> Result<()> {
        self.start(name.as_ref(), 0o600)?;
        self.zip.write_all(disk::json(content)?.as_bytes())?;
        let size = self.zip.finish()?.metadata()?.len();
        ensure!(size <= MAX_PARCEL, "{} MiB would have to travel, and the limit is 4 GiB", size / MIB);
        Ok(())
    }
}

fn pack_name(number: usize) -> String {
    format!("packs/{number}")
}

impl Order {
    /// The history that travels is the job's own commits, and the files of the commits that they start from.
    pub fn new(
        factory: &Factory,
        card: &Card,
        adapter: &Adapter,
        route: &Route,
        slot: usize,
    ) -> Result<Self> {
        let (git, start) = (factory.repo.git(), &route.start);
        let lfs =
            ["--no-literal-pathspecs", "grep", "--quiet", "^[^#]*filter=lfs", start, "--", "*.gitattributes"];
        ensure!(
            !git.attempt(&lfs, &[])?.status.success(),
            "the repository uses Git LFS, whose files do not travel to a pod; use the local executor"
        );
        // In the pod the target is where the job left it, which is all that `git diff target...HEAD` needs.
        let mut oldest = BTreeSet::from([route.target_tip.clone()]);
        let mut base = route.target_tip.clone();
        if *start != base {
            base = git
                .merge_base(start, &base)?
                .context("its branch has no history in common with the target")?;
            let listed = git.run(&["rev-list", "--boundary", start, "--not", &base])?;
            oldest = listed
                .lines()
                .filter_map(|line| line.strip_prefix('-'))
                .chain([&*base])
                .map(String::from)
                .collect();
        }
        let entry = factory.settings.providers.providers.get(&adapter.provider);
        let command = entry
            .and_then(|entry| entry.command.as_ref())
            .map(|command| git.entry(&route.target_tip, command));
        let adapter_commit = command.transpose()?.flatten().map(|_| route.target_tip.clone());
        oldest.extend(adapter_commit.clone());
        let git_dir = factory.repo.at.git_dir.clone();
        let mut repositories =
            vec![Repository { path: PathBuf::new(), git_dir, commit: start.clone(), oldest }];
        let submodules = workspace::submodules(&factory.repo, &git, Path::new(""), start)?;
        for workspace::Submodule { path, git_dir, commit } in submodules.into_iter().filter_map(|(_, it)| it)
        {
            repositories.push(Repository { path, git_dir, oldest: BTreeSet::from([commit.clone()]), commit });
        }

        // The pod makes the attempt itself, and gets no other provider's keys.
        let mut settings = factory.settings.clone();
        settings.config.executor = Executor::Local;
        settings.config.notify = None;
        settings.providers.providers.retain(|name, _| *name == adapter.provider);
        let mut repo = factory.repo.clone();
        repo.at.root = Path::new(POD_DIR).join("order/repo");
        repo.at.git_dir = repo.at.root.join(".git");
        repo.at.jj = false;
        let mut route = Route { target_tip: base, ..route.clone() };
        route.to.branch_tip = None;
        let (provider, model) = (adapter.provider.clone(), adapter.model.clone());
        Ok(Self {
            settings,
            repo,
            provider,
            model,
            card: card_dir(card),
            slot,
            route,
            repositories,
            adapter_commit,
        })
    }

    /// In seconds.
    pub fn longest_run(&self, card: &Card) -> u64 {
        let config = &self.settings.config;
        let setup = config.timeout_seconds.get().saturating_mul(config.workspace.setup.len() as u64);
        setup.saturating_add(card.meta.timeout_seconds.unwrap_or(config.timeout_seconds.get()))
    }

    pub fn pack(&self, factory: &Factory, card: &Card, scratch: &Path) -> Result<File> {
        let (file, at) = (tempfile::tempfile_in(scratch)?, &factory.repo.at);
        let mut parcel = Parcel { zip: ZipWriter::new(&file), keys: Keys::default() };
        for (number, Repository { git_dir, commit, oldest, .. }) in self.repositories.iter().enumerate() {
            let shallow: String =
                oldest.iter().map(|commit| format!("--shallow {commit}\n{commit}\n")).collect();
            parcel.add_pack(number, &Git::at(git_dir, &at.root), &format!("{shallow}{commit}\n"), scratch)?;
        }
        let included = workspace::included_files(factory, &factory.repo.git(), &self.route.start)?;
        let patterns = at.root.join(INCLUDE_FILE).is_file().then(|| INCLUDE_FILE.into());
        for file in BTreeSet::from_iter(included.into_iter().chain(patterns)) {
            parcel.add_files(&Path::new("repo").join(&file), &fs_err::canonicalize(at.root.join(&file))?)?;
        }
        parcel.add_files("repo/.git/info/exclude".as_ref(), &at.git_dir.join("info/exclude"))?;
        let there = self.card.strip_prefix(Path::new(POD_DIR).join("order"))?;
        let files = disk::entries(&card.dir)?.into_iter().filter(|entry| *entry != card.logs());
        for entry in files.chain([card.logs().join(prompt::FILE)]) {
            parcel.add_files(&there.join(entry.strip_prefix(&card.dir)?), &entry)?;
        }
        parcel.finish("order.json", self).map(|()| file)
    }

    /// In the pod: the commits that saving has set aside in each repository.
    pub fn set_aside(&self) -> Result<Vec<Vec<Oid>>> {
        let list = |repository: &Repository| {
            let git = Git::discover(&self.repo.at.root.join(&repository.path));
            Ok(git
                .run(&["for-each-ref", "--format=%(objectname)", SAVED_REFS])?
                .lines()
                .map(String::from)
                .collect())
        };
        self.repositories.iter().map(list).collect()
    }

    /// Makes the repositories of the order that has been unzipped in `dir`.
    pub fn unpack(dir: &Path) -> Result<Self> {
        let order: Self = disk::read_json(&dir.join("order.json"))?.context("the order is empty")?;
        for (number, repository) in order.repositories.iter().enumerate() {
            let (root, pack) = (order.repo.at.root.join(&repository.path), dir.join(pack_name(number)));
            fs_err::create_dir_all(&root)?;
            let hash = if repository.commit.len() == 64 { "sha256" } else { "sha1" };
            let git = Git::discover(&root);
            git.run(&["init", "--quiet", "--template=", "--object-format", hash])?;
            let oldest: String = repository.oldest.iter().map(|commit| format!("{commit}\n")).collect();
            fs_err::write(root.join(".git/shallow"), oldest)?;
            git.read_pack(&["index-pack", "--stdin"], fs_err::File::open(&pack)?.into())?;
            disk::remove(&pack)?;
        }
        order.repo.git().move_ref(&branch_ref(&order.repo.target), None, &order.route.target_tip, "bop")?;
        Ok(order)
    }
}

impl Work {
    pub fn of_checkpoint(order: &Order, Checkpoint { commit, mut submodules, .. }: Checkpoint) -> Self {
        let changed = order.repositories.iter().map(|it| Vec::from_iter(submodules.remove(&it.path)));
        Self { commit: Some(commit), set_aside: changed.collect(), ..Self::default() }
    }

    /// On the host, once no later work can come: gives refs to what belongs on no branch.
    pub fn keep_set_aside(&mut self, repositories: &[Repository], run_id: &str) -> Result<()> {
        for (Repository { path, git_dir, .. }, commits) in repositories.iter().zip(&self.set_aside) {
            for commit in commits {
                let note = workspace::set_aside(
                    &Git::at(git_dir, git_dir),
                    run_id,
                    commit,
                    &workspace::changes_to(path),
                )?;
                // The notes of a run that was saved name them all, and a checkpoint has only submodules' commits.
                if path != "" && !self.notes.contains(&note) {
                    self.notes.push(note);
                }
            }
        }
        Ok(())
    }

    /// In the pod: writes the work to the file `to`. What cannot travel fails a run that has ended, and keeps as
    /// little else as possible from travelling.
    pub fn pack(mut self, order: &Order, to: &Path) -> Result<()> {
        self.has_output = true;
        while let Err(error) = self.write(order, to) {
            if self.has_output {
                self.has_output = false;
            } else if !self.set_aside.is_empty() {
                self.set_aside.clear();
            } else if self.commit.is_some() {
                self.commit = None;
            } else {
                return Err(error);
            }
            self.ending =
                self.ending.map(|_| error.context("the pod could not send back all its work").into());
        }
        Ok(())
    }

    fn write(&self, order: &Order, to: &Path) -> Result<()> {
        let file = tempfile::NamedTempFile::new_in(POD_DIR)?;
        let mut parcel = Parcel { zip: ZipWriter::new(file.as_file()), keys: Keys::of_secret() };
        for (number, repository) in order.repositories.iter().enumerate() {
            let git = Git::discover(&order.repo.at.root.join(&repository.path));
            let tips: String = self.tips(number, repository).map(|tip| format!("{tip}\n")).collect();
            if !tips.is_empty() {
                parcel.add_pack(
                    number,
                    &git,
                    &format!("{tips}^{}\n", repository.commit),
                    POD_DIR.as_ref(),
                )?;
            }
        }
        if self.has_output {
            parcel.add_files("output".as_ref(), &order.card.join("output"))?;
        }
        parcel.finish("work.json", self)?;
        disk::replace(&file.into_temp_path().keep()?, to)
    }

    fn tips<'a>(&'a self, number: usize, repository: &'a Repository) -> impl Iterator<Item = &'a str> {
        let own = self.commit.iter().filter(move |commit| number == 0 && **commit != repository.commit);
        own.chain(self.set_aside.get(number).into_iter().flatten()).map(String::as_str)
    }

    /// On the host: stores the objects, and replaces `output` if the card is still there. An agent could have
    /// written any of the parcel, so it names no ref and no place.
    pub fn unpack(parcel: &File, repositories: &[Repository], output: &Path, scratch: &Path) -> Result<Self> {
        let mut parcel = ZipArchive::new(BufReader::new(parcel))?;
        ensure!(
            parcel.decompressed_size().is_some_and(|size| size <= MAX_PARCEL.into()),
            "the work is past the limit of 4 GiB"
        );
        let work: Self = serde_json::from_reader(parcel.by_name("work.json")?.take(16 * MIB))?;
        for (number, repository) in repositories.iter().enumerate() {
            let tips = Vec::from_iter(work.tips(number, repository));
            if tips.is_empty() {
                continue;
            }
            let is_oid = |tip: &&str| {
                tip.len() == repository.commit.len() && tip.bytes().all(|it| it.is_ascii_hexdigit())
            };
            ensure!(tips.iter().all(is_oid), "the pod named something that is no commit");
            let mut pack = tempfile::tempfile_in(scratch)?;
            io::copy(&mut parcel.by_name(&pack_name(number))?, &mut pack)?;
            pack.rewind()?;
            let git = Git::at(&repository.git_dir, scratch);
            git.read_pack(&["unpack-objects", "-q"], pack)?;
            git.check_whole(&tips, &repository.commit)?;
        }
        if work.has_output && output.is_dir() {
            disk::clear(output)?;

            for index in 0..parcel.len() {
                let mut entry = parcel.by_index(index)?;
                let name = entry.enclosed_name().filter(|_| entry.is_file()).unwrap_or_default();
                if let Ok(name) = name.strip_prefix("output") {
                    let path = output.join(name);
                    disk::make_dir(path.parent().unwrap_or(output))?;
                    disk::copy_unsynced(&path, &mut entry)?;
                }
            }
        }
        Ok(work)
    }
}
