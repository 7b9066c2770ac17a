//! Workspaces: a pool of warm checkouts outside the repository, each used by one run at a time.
//!
//! ```text
//! <cache>/bop/<project>-<digest>/<slot>/
//!     <project>/    the checkout, with a `.git` of the agent's own that borrows the repository's objects
//!     index         bop's index of the checkout, out of the agent's reach
//!     claim.json    which run has the slot and, once its agent may have started, where its work belongs
//! ```
//!
//! A slot with a claim is never reused, so work that was not saved is never overwritten.

mod environment;
mod fill;
mod mirror;
pub mod prune;
pub mod sandbox;
mod save;
mod sweep;

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

pub use self::fill::INCLUDE_FILE;
pub(crate) use self::fill::{included_files, submodules};
use self::mirror::Mirror;
pub use self::save::SAVED_REFS;
pub(crate) use self::save::set_aside;
use crate::board::Board;
use crate::disk::{self, Flock};
use crate::factory::Factory;
use crate::format::names;
use crate::machine::Machine;
use crate::process;
use crate::repo::Repo;
use crate::repo::git::{Git, Oid};

/// The gate has a slot to itself, so that no agent can leave anything in the folders that it keeps.
const GATE_SLOT: usize = 0;
/// In seconds. The time of the boot is derived from the clock, which gets corrected.
const BOOT_TIME_DRIFT: u64 = 5;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pool {
    dir: PathBuf,
}

#[derive(Debug, Serialize, Deserialize)]
struct Claim {
    job: String,
    run_id: String,
    work: Option<Work>,
}

/// Where a run's work belongs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Destination {
    /// `None` for a reviewer, whose edits are only set aside.
    pub branch: Option<String>,
    pub branch_tip: Option<Oid>,
    pub message: String,
}

#[derive(Debug, Serialize, Deserialize)]
struct Work {
    /// When the machine had been started, in Unix seconds.
    boot: u64,
    to: Destination,
    contents: Contents,
}

/// What was put in a workspace, as against what the agent did there.
#[derive(Debug, Default, Serialize, Deserialize)]
struct Contents {
    commit: Oid,
    target_tip: Oid,
    submodules: Vec<Submodule>,
    /// `workspace.keep`, as gitignore patterns.
    keep: Vec<String>,
    /// Those of them that git does not track at the top of the checkout, anchored there.
    kept: Vec<String>,
    /// Copied in by `.worktreeinclude`. They are never committed.
    included: BTreeSet<PathBuf>,
    /// Written by set-up, with their times of change. They are committed only if the agent changes them.
    placed: BTreeMap<PathBuf, Option<(i64, i64)>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Submodule {
    pub path: PathBuf,
    pub git_dir: PathBuf,
    pub commit: Oid,
}

#[derive(Debug, Default)]
pub struct Saved {
    /// The commit that the job's branch is now at, unless no agent was started.
    pub commit: Option<Oid>,
    /// Lines for the card's log, which name what was set aside.
    pub notes: Vec<String>,
    /// Why the work is not on the branch, if it had to be set aside.
    pub trouble: Option<String>,
}

impl Pool {
    pub fn of(machine: &Machine, board: &Board, repo: &Repo) -> Result<Self> {
        let name = format!("{}-{}", project_name(repo), names::digest_of(board.dir()));
        let existing = machine
            .cache
            .ancestors()
            .find(|folder| folder.exists())
            .context("the cache folder is not absolute")?;
        // The sandbox goes by real paths.
        let dir = fs_err::canonicalize(existing)?
            .join(machine.cache.strip_prefix(existing)?)
            .join("bop")
            .join(name);
        // Inside the checkout, build tools would find the user's own manifests and packages above them.
        if dir.starts_with(&repo.at.root) && repo.at.root != machine.home {
            bail!(
                "workspaces must lie outside the repository, and {} does not; set XDG_CACHE_HOME",
                dir.display()
            );
        }
        Ok(Self { dir })
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Notes the repository's tags for workspaces, where builds ask `git describe` for a version.
    pub fn seed(&self, repo: &Repo) -> Result<()> {
        let tags =
            repo.git().feed(&["for-each-ref", "--format=%(objectname) %(refname)", "refs/tags"], &[])?;
        self.make_dir()?;
        disk::write_unsynced(&self.dir.join("tags"), tags)
    }

    /// Workspaces hold copies of the user's code and secrets, so they are the user's alone.
    pub fn make_dir(&self) -> Result<()> {
        disk::make_private_dir(&self.dir).map_err(|error| anyhow::anyhow!("{error:#}; set XDG_CACHE_HOME"))
    }

    fn try_take<'a>(&self, factory: &'a Factory, git: &Git, slot: usize) -> Result<Option<Workspace<'a>>> {
        let dir = self.dir.join(slot.to_string());
        if !dir.is_dir() {
            self.make_dir()?;
            disk::make_dir(&dir)?;
        }
        let tree = dir.join(project_name(&factory.repo));
        Ok(Flock::try_take(&dir)?.map(|lock| Workspace {
            factory,
            git: git.clone(),
            slot,
            dir,
            tree,
            contents: Contents::default(),
            lock,
        }))
    }

    fn slots(&self) -> Result<Vec<(usize, PathBuf)>> {
        let number = |dir: PathBuf| Some((dir.file_name()?.to_str()?.parse().ok()?, dir));
        Ok(disk::entries(&self.dir)?.into_iter().filter_map(number).collect())
    }

    fn claim_path(&self, slot: usize) -> PathBuf {
        self.dir.join(format!("{slot}/claim.json"))
    }
}

fn project_name(repo: &Repo) -> String {
    let name = repo.at.root.file_name().map(|name| names::slug(&name.to_string_lossy()));
    // The slot's own files must keep their names.
    name.filter(|name| !["", "index", "tmp", "empty"].contains(&name.as_str())).unwrap_or("project".into())
}

pub struct Workspace<'a> {
    factory: &'a Factory,
    git: Git,
    pub slot: usize,
    dir: PathBuf,
    pub tree: PathBuf,
    contents: Contents,
    lock: Flock,
}

impl<'a> Workspace<'a> {
    /// Takes the lowest free slot for a run.
    pub fn for_run(factory: &'a Factory, git: &Git, job: &str, run_id: &str) -> Result<Self> {
        Self::from_slot(GATE_SLOT + 1, factory, git, job, run_id)
    }

    pub fn from_slot(first: usize, factory: &'a Factory, git: &Git, job: &str, run_id: &str) -> Result<Self> {
        let pool = &factory.pool;
        for slot in (first..).filter(|&slot| !pool.claim_path(slot).exists()) {
            if let Some(workspace) =
                pool.try_take(factory, git, slot)?.filter(|_| !pool.claim_path(slot).exists())
            {
                disk::write_unsynced(
                    &pool.claim_path(slot),
                    disk::json(&Claim { job: job.into(), run_id: run_id.into(), work: None })?,
                )?;
                return Ok(workspace);
            }
        }
        unreachable!("there are more slots than runs")
    }

    /// Brings the slot that the next run will take up to the target's tip.
    pub fn warm_up(factory: &'a Factory) -> Result<()> {
        let git = factory.repo.git();
        let tip = factory.repo.tip(&git)?;
        let mut workspace = Self::for_run(factory, &git, "", "warming")?;
        let checked_out = workspace.check_out(&tip, None, &tip);
        workspace.save().and(checked_out)
    }

    pub fn for_gate(factory: &'a Factory, git: &Git) -> Result<Self> {
        factory.pool.try_take(factory, git, GATE_SLOT)?.context("the gate's workspace is in use")
    }

    /// Saves the work that dead runs left: those of `job`, or all. Returns lines for the card's log.
    pub fn salvage(factory: &Factory, job: Option<&str>) -> Result<Vec<String>> {
        let (pool, mut notes) = (&factory.pool, Vec::new());
        for (slot, _) in pool.slots()? {
            // Only the first claim, which holds no work, is written so that a power cut can empty it.
            let read = || {
                disk::size(&pool.claim_path(slot)).and_then(|size| {
                    if size == 0 { Ok(None) } else { disk::read_json(&pool.claim_path(slot)) }
                })
            };
            let is_wanted = |claim: &Claim| job.is_none_or(|job| claim.job == job);
            while read()?.as_ref().map_or(job.is_none() && pool.claim_path(slot).exists(), is_wanted) {
                match pool.try_take(factory, &factory.repo.git(), slot)? {
                    Some(workspace) => match read()? {
                        Some(claim) if is_wanted(&claim) => {
                            process::end_marked(&claim.run_id)?;
                            let boot = claim.work.as_ref().map_or(0, |work| work.boot);
                            let after_boot = boot.abs_diff(process::boot_time()) > BOOT_TIME_DRIFT;
                            notes.extend(workspace.save_claim(claim, after_boot)?.notes);
                        }
                        Some(_) => {}
                        None => disk::remove(&pool.claim_path(slot))?,
                    },
                    None if job.is_none() => break,
                    None => thread::sleep(Duration::from_millis(10)),
                }
            }
        }
        Ok(notes)
    }

    fn mirror(&self) -> Mirror {
        Mirror::new(
            &self.factory.repo,
            &self.git,
            &self.factory.repo.at.git_dir,
            &self.tree,
            &self.dir.join("index"),
        )
    }

    fn submodule_mirror(&self, submodule: &Submodule) -> Mirror {
        let index = self.dir.join(format!("index.{}", names::digest_of(&submodule.path)));
        let tree = self.tree.join(&submodule.path);
        Mirror::new(
            &self.factory.repo,
            &Git::at(&submodule.git_dir, &tree),
            &submodule.git_dir,
            &tree,
            &index,
        )
    }

    /// Waits until the filesystem's clock has moved on since the checkout, so that any change to a file
    /// shows in its time.
    fn let_clock_tick(&self) -> Result<()> {
        let checked_out = changed_at(&self.dir.join("index"));
        // A clock that was set back would take as long to catch up.
        for _ in 0..3000 {
            self.lock.folder().set_modified(std::time::SystemTime::now())?;
            if changed_at(&self.dir) > checked_out {
                break;
            }
            thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    /// From here on, whatever is in the workspace is the agent's work, and outlasts a crash.
    pub fn begin(&mut self, job: &str, run_id: &str, to: Destination) -> Result<()> {
        let work =
            Some(Work { boot: process::boot_time(), to, contents: std::mem::take(&mut self.contents) });
        disk::write(
            &self.factory.pool.claim_path(self.slot),
            disk::json(&Claim { job: job.into(), run_id: run_id.into(), work })?,
        )
    }

    /// Commits what the agent left, if it was started, and frees the slot. Its processes must be gone.
    pub fn save(self) -> Result<Saved> {
        let claim = disk::read_json(&self.factory.pool.claim_path(self.slot))?;
        self.save_claim(claim.context("the workspace was deleted during the run")?, false)
    }

    fn save_claim(&self, claim: Claim, after_boot: bool) -> Result<Saved> {
        let saved = claim
            .work
            .filter(|_| self.tree.is_dir())
            .map(|work| self.commit(&claim.run_id, &work, after_boot))
            .transpose();
        let saved = saved.with_context(|| {
            // For the user who goes to look. If the disk is full, the files are there all the same.
            self.mirror().lend_objects().unwrap_or(());
            format!("the work is still in {}, as it could not be committed", self.tree.display())
        })?;
        disk::remove(&self.factory.pool.claim_path(self.slot))?;
        // Now, so that the next run need not wait for it. If this fails, that run starts cold.
        disk::remove(&self.tree.join(".git")).unwrap_or(());
        Ok(saved.unwrap_or_default())
    }
}

fn changed_at(file: &Path) -> Option<(i64, i64)> {
    file.symlink_metadata().ok().map(|file| (file.ctime(), file.ctime_nsec()))
}
