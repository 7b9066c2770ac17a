//! Takes what a run left in its workspace to the job's branch, and sets aside what does not belong there.

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::mirror::Snapshot;
use super::{Claim, Contents, Destination, Saved, Work, Workspace};
use crate::disk;
use crate::factory::Factory;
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
        for submodule in &contents.submodules {
            // A link in its place, or above it, could lead to any repository of the user's.
            let place = self.tree.join(&submodule.path);
            if !place.is_dir() || fs_err::canonicalize(&place)? != place {
                continue;
            }
            let mirror = self.submodule_mirror(submodule);
            let contents = Contents { keep: contents.keep.clone(), ..Contents::default() };
            let Snapshot { commit, others, trouble } =
                mirror.snapshot(&[&submodule.commit], &contents, &to.message)?;
            let what =
                format!("the changes to the submodule {}, in that repository,", submodule.path.display());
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
        let Snapshot { commit, others, trouble } = mirror.snapshot(&known, contents, &to.message)?;
        notes.extend(
            trouble.map(|why| format!("saved the files without some of the agent's own commits: {why}")),
        );
        for other in others {
            if !git.contains(&commit, &other)? {
                notes.push(set_aside(git, run_id, &other, "a branch or stash that the agent left")?);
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
            return Ok(Saved { commit: Some(contents.commit.clone()), notes, trouble: None });
        }
        to.deliver(self.factory, run_id, git, &contents.commit, commit, notes)
    }

    /// A commit of the files as they are, for which the agent need not pause. There is none before it has started.
    pub fn checkpoint(&self) -> Result<Option<Oid>> {
        let claim: Option<Claim> = disk::read_json(&self.slot.claim)?;
        let Some(Work { to, contents, .. }) = claim.and_then(|claim| claim.work) else { return Ok(None) };
        self.mirror().checkpoint(&contents, &to.message).map(Some)
    }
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
        factory: &Factory,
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
            return Ok(Saved { commit: Some(start.to_owned()), notes, trouble: None });
        };

        let lock = factory.repo.at.git_dir.join(branch_ref(branch) + ".lock");
        if lock.exists() {
            thread::sleep(STALE_LOCK);
            disk::remove(&lock)?;
        }
        let tip = git.branch(branch)?;
        if let Some(tip) = tip.as_ref().filter(|&tip| Some(tip) != self.branch_tip.as_ref()) {
            // Either this was saved before a crash, or someone has committed to the branch meanwhile.
            if git.tree_of(tip)? == git.tree_of(&commit)? {
                return Ok(Saved { commit: Some(tip.clone()), notes, trouble: None });
            }
            if let git::Merge::Clean(tree) = git.merge(tip, &commit)? {
                let merged =
                    git.commit(&tree, &[tip, &commit], "Merge what was committed during the run\n", false)?;
                git.move_ref(&branch_ref(branch), Some(tip), &merged, "bop: save")?;
                return Ok(Saved { commit: Some(merged), notes, trouble: None });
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
            // Another branch can be in the way, such as `job/a/b` of `job/a`.
            if let Err(error) = git.move_ref(&branch_ref(branch), tip.as_deref(), &commit, "bop: save") {
                ensure!(
                    factory.full_disk().is_none() && !format!("{error:#}").contains("No space left"),
                    error
                );
                let trouble = Some(format!("{error:#}; {}", set_aside(git, run_id, &commit, "its work")?));
                return Ok(Saved { commit: Some(commit), notes, trouble });
            }
        }
        Ok(Saved { commit: Some(commit), notes, trouble: None })
    }
}
