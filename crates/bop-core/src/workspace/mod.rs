//! Workspaces: warm checkouts outside the repository, each used by one run at a time.
//!
//! ```text
//! <slot>/
//!     <project>/    the checkout, with a `.git` of the agent's own that borrows the repository's objects
//!     index         bop's index of the checkout, out of the agent's reach
//!     claim.json    which run has the slot and, once its agent may have started, where its work belongs
//! ```

mod environment;
mod fill;
mod mirror;
mod sandbox;
mod save;
pub(crate) mod setup;
mod snapshot;
mod supervise;
mod sweep;

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

pub use self::fill::INCLUDE_FILE;
pub(crate) use self::fill::{included_files, submodules};
use self::mirror::Mirror;
pub use self::sandbox::Access;
pub use self::save::{Checkpoint, SAVED_REFS};
pub(crate) use self::save::{changes_to, set_aside};
pub use self::supervise::Stop;
use crate::disk;
use crate::factory::Factory;
use crate::format::names;
use crate::pool::{GATE_SLOT, Slot};
use crate::process;
use crate::repo::git::{Git, Oid};

/// In seconds. The time of the boot is derived from the clock, which gets corrected.
const BOOT_TIME_DRIFT: u64 = 5;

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
    /// Written by set-up. They are committed only if the agent changes them.
    placed: Stamps,
}

/// Files, with their times of change.
type Stamps = BTreeMap<PathBuf, Option<(i64, i64)>>;

#[derive(Clone, Debug, Serialize, Deserialize)]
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
    /// Why the files that the agent ended with were set aside, and the branch kept as it was before them.
    pub doubt: Option<String>,
}

pub struct Workspace<'a> {
    factory: &'a Factory,
    git: Git,
    slot: Slot,
    pub tree: PathBuf,
    contents: Contents,
}

impl<'a> Workspace<'a> {
    fn new(factory: &'a Factory, git: &Git, slot: Slot) -> Self {
        let tree = slot.dir.join(&factory.pool.project);
        Self { factory, git: git.clone(), slot, tree, contents: Contents::default() }
    }

    /// Takes the lowest free slot for a run.
    pub fn for_run(factory: &'a Factory, git: &Git, job: &str, run_id: &str) -> Result<Self> {
        Self::from_slot(GATE_SLOT + 1, factory, git, job, run_id)
    }

    pub fn from_slot(first: usize, factory: &'a Factory, git: &Git, job: &str, run_id: &str) -> Result<Self> {
        let slot = factory.pool.workspaces().take_free(first)?;
        let claim = Claim { job: job.into(), run_id: run_id.into(), work: None };
        disk::write_unsynced(&slot.claim, disk::json(&claim)?)?;
        Ok(Self::new(factory, git, slot))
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
        let slot =
            factory.pool.workspaces().try_take(GATE_SLOT)?.context("the gate's workspace is in use")?;
        Ok(Self::new(factory, git, slot))
    }

    /// Saves the work that dead runs left: those of `job`, or all. Returns lines for the card's log.
    pub fn salvage(factory: &Factory, job: Option<&str>) -> Result<Vec<String>> {
        factory.pool.workspaces().salvage(job, |slot, claim: Claim| {
            process::end_marked(&claim.run_id)?;
            let boot = claim.work.as_ref().map_or(0, |work| work.boot);
            let after_boot = boot.abs_diff(process::boot_time()) > BOOT_TIME_DRIFT;
            Ok(Workspace::new(factory, &factory.repo.git(), slot).save_claim(claim, after_boot)?.notes)
        })
    }

    fn mirror(&self) -> Mirror {
        Mirror::new(&self.factory.repo, &self.git, &self.tree, &self.slot.dir.join("index"))
    }

    fn submodule_mirror(&self, submodule: &Submodule) -> Mirror {
        let index = self.slot.dir.join(format!("index.{}", names::digest_of(&submodule.path)));
        let tree = self.tree.join(&submodule.path);
        Mirror::new(&self.factory.repo, &Git::at(&submodule.git_dir, &tree), &tree, &index)
    }

    /// From here on, whatever is in the workspace is the agent's work, and outlasts a crash.
    pub fn begin(&mut self, job: &str, run_id: &str, to: Destination) -> Result<()> {
        let work =
            Some(Work { boot: process::boot_time(), to, contents: std::mem::take(&mut self.contents) });
        disk::write(&self.slot.claim, disk::json(&Claim { job: job.into(), run_id: run_id.into(), work })?)
    }

    /// Commits what the agent left, if it was started, and frees the slot. Its processes must be gone.
    pub fn save(self) -> Result<Saved> {
        let claim = disk::read_json(&self.slot.claim)?;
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
        disk::remove(&self.slot.claim)?;
        // Now, so that the next run need not wait for it. If this fails, that run starts cold.
        disk::remove(&self.tree.join(".git")).unwrap_or(());
        Ok(saved.unwrap_or_default())
    }
}

fn changed_at(file: &Path) -> Option<(i64, i64)> {
    file.symlink_metadata().ok().map(|file| (file.ctime(), file.ctime_nsec()))
}
