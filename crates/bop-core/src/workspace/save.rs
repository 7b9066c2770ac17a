//! Takes what a run left in its workspace to the job's branch, and sets aside what does not belong there.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::snapshot::Snapshot;
use super::{Claim, Contents, Destination, Saved, Submodule, Work, Workspace};
use crate::disk;
use crate::repo::git::{self, Git, Oid, branch_ref};

/// Where commits are kept that belong on no branch.
pub const SAVED_REFS: &str = "refs/bop/saved";
/// No git holds a ref's lock for this long, unless it has died.
const STALE_LOCK: Duration = Duration::from_secs(2);

impl Workspace<'_> {
    pub(super) fn commit(
        &self,
        run_id: &str,
        Work { to, contents, .. }: &Work,
        after_boot: bool,
    ) -> Result<Saved> {
        let mut notes = Vec::new();
        if self.tree.join(".git/index.lock").exists() {
            notes.push("cleared the index.lock that the run left in its workspace".to_owned());
        }
        for submodule in self.submodules_in_place(contents) {
            let mirror = self.submodule_mirror(submodule);
            let contents = contents.of_submodule(submodule);
            let Snapshot { commit, others, trouble, .. } =
                mirror.snapshot(&[&submodule.commit], None, &contents, &to.message)?;
            let what = changes_to(&submodule.path);
            notes.extend(
                trouble.map(|why| format!("saved {what} without some of the agent's own commits: {why}")),
            );
            for commit in others.into_iter().chain([commit]).filter(|commit| *commit != submodule.commit) {
                notes.push(set_aside(&mirror.git, run_id, &commit, &what)?);
            }
        }

        let mirror = self.mirror();
        let git = &mirror.git;
        let known = [contents.commit.as_str(), &contents.target_tip];
        let mut snapshot = mirror.snapshot(&known, to.branch.as_deref(), contents, &to.message)?;
        let mut doubt = None;
        if to.branch.is_some()
            && let Some((why, last)) = snapshot.bring_to_branch(git, contents, &to.message)?
        {
            let kept = set_aside(git, run_id, &last, "what it ended with")?;
            doubt = Some(format!("{why}; bop {kept}"));
            notes.extend(doubt.clone());
        }
        let Snapshot { commit, others, trouble, .. } = snapshot;
        notes.extend(
            trouble.map(|why| format!("saved the files without some of the agent's own commits: {why}")),
        );
        for other in others {
            if !git.contains(&commit, &other)? {
                notes.push(set_aside(
                    git,
                    run_id,
                    &other,
                    "a branch, stash or worktree that the agent left",
                )?);
            }
        }
        // A power cut can empty any file that was written shortly before, also one that was only checked out.
        if after_boot {
            notes.push(set_aside(
                git,
                run_id,
                &commit,
                "what the run left when the machine went down, which may be damaged,",
            )?);
            return Ok(Saved { commit: Some(contents.commit.clone()), notes, ..Saved::default() });
        }
        Ok(Saved { doubt, ..to.deliver(run_id, git, &contents.commit, commit, notes)? })
    }

    /// A link in a submodule's place, or above it, could lead to any repository of the user's.
    fn submodules_in_place<'c>(&self, contents: &'c Contents) -> impl Iterator<Item = &'c Submodule> {
        contents.submodules.iter().filter(|submodule| {
            let place = self.tree.join(&submodule.path);
            place.is_dir() && place.canonicalize().is_ok_and(|real| real == place)
        })
    }

    /// Commits the files as they are, for which the agent need not pause. There is none before it has started.
    pub fn checkpoint(&self) -> Result<Option<Checkpoint>> {
        let claim: Option<Claim> = disk::read_json(&self.slot.claim)?;
        let Some(Work { to, contents, .. }) = claim.and_then(|claim| claim.work) else { return Ok(None) };
        let commit = self.mirror().checkpoint(&contents, &to.message)?;
        let (mut trees, mut submodules) = (vec![self.git.tree_of(&commit)?], BTreeMap::new());
        for submodule in self.submodules_in_place(&contents) {
            let mirror = self.submodule_mirror(submodule);
            let commit = mirror.checkpoint(&contents.of_submodule(submodule), &to.message)?;
            trees.push(mirror.git.tree_of(&commit)?);
            submodules.extend((commit != submodule.commit).then(|| (submodule.path.clone(), commit)));
        }
        Ok(Some(Checkpoint { commit, submodules, trees }))
    }
}

pub struct Checkpoint {
    pub commit: Oid,
    /// A commit for each submodule that has changed, by its path.
    pub submodules: BTreeMap<PathBuf, Oid>,
    /// Unlike the commits, these are the same for as long as the files are.
    pub trees: Vec<Oid>,
}

impl Contents {
    fn of_submodule(&self, submodule: &Submodule) -> Self {
        let within = |inner: &Submodule| {
            Some(Submodule {
                path: inner.path.strip_prefix(&submodule.path).ok()?.to_owned(),
                ..inner.clone()
            })
        };
        let submodules =
            self.submodules.iter().filter(|other| other.path != submodule.path).filter_map(within).collect();
        Self { commit: submodule.commit.clone(), keep: self.keep.clone(), submodules, ..Self::default() }
    }
}

/// What [`set_aside`] calls a submodule's commit.
pub fn changes_to(submodule: &Path) -> String {
    format!("the changes to the submodule {}, in that repository,", submodule.display())
}

/// Keeps a commit under a ref of its own. Returns a line for the card's log.
pub fn set_aside(git: &Git, run_id: &str, commit: &str, what: &str) -> Result<String> {
    let name = format!("{SAVED_REFS}/{run_id}-{}", git::short(commit));
    git.run(&["update-ref", &name, commit]).map(|_| format!("saved {what} as {name}"))
}

impl Destination {
    /// Puts `commit`, the work of a run that began at `start`, where it belongs.
    pub fn deliver(
        &self,
        run_id: &str,
        git: &Git,
        start: &str,
        commit: Oid,
        mut notes: Vec<String>,
    ) -> Result<Saved> {
        let Some(branch) = &self.branch else {
            if commit != start {
                notes.push(set_aside(git, run_id, &commit, "the reviewer's edits, which do not land,")?);
            }
            return Ok(Saved { commit: Some(start.to_owned()), notes, ..Saved::default() });
        };

        let lock = git.dir().join(branch_ref(branch) + ".lock");
        if lock.exists() {
            thread::sleep(STALE_LOCK);
            disk::remove(&lock)?;
        }
        let tip = git.branch(branch)?;
        if let Some(tip) = tip.as_ref().filter(|&tip| Some(tip) != self.branch_tip.as_ref()) {
            // Either this was saved before a crash, or someone has committed to the branch meanwhile.
            if git.tree_of(tip)? == git.tree_of(&commit)? {
                return Ok(Saved { commit: Some(tip.clone()), notes, ..Saved::default() });
            }
            if let git::Merge::Clean(tree) = git.merge_since(tip, &commit, self.branch_tip.as_deref())? {
                let merged =
                    git.commit(&tree, &[tip, &commit], "Merge what was committed during the run\n", false)?;
                git.move_ref(&branch_ref(branch), Some(tip), &merged, "bop: save")?;
                return Ok(Saved { commit: Some(merged), notes, ..Saved::default() });
            }
        }
        if tip.as_ref() != Some(&commit) {
            if let Some(tip) = &tip
                && !git.contains(&commit, tip)?
            {
                notes.push(set_aside(
                    git,
                    run_id,
                    tip,
                    "what was on the branch before, as the run's history leaves it out,",
                )?);
            }
            if let Err(error) = git.move_ref(&branch_ref(branch), tip.as_deref(), &commit, "bop: save") {
                // Other causes pass, and then the work is saved from where it still is.
                ensure!(git.is_blocked(branch)?, error);
                let trouble = Some(format!("{error:#}; {}", set_aside(git, run_id, &commit, "its work")?));
                return Ok(Saved { commit: Some(commit), notes, trouble, doubt: None });
            }
        }
        Ok(Saved { commit: Some(commit), notes, ..Saved::default() })
    }
}
