//! Takes what a run left in its workspace to the job's branch, and sets aside what does not belong there.

use std::collections::BTreeSet;
use std::path::Path;
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::mirror::{Foreign, Snapshot};
use super::{Saved, Work, Workspace, changed_at};
use crate::repo::git::{self, Git, branch_ref};
use crate::{disk, process};

/// In seconds. The time of the boot is derived from the clock, which gets corrected.
const BOOT_TIME_DRIFT: u64 = 5;
/// No git holds a ref's lock for this long, unless it has died.
const STALE_LOCK: Duration = Duration::from_secs(2);

impl Workspace<'_> {
    pub(super) fn commit(&self, run_id: &str, Work { boot, to, contents }: &Work) -> Result<Saved> {
        let mut notes = Vec::new();
        if self.tree.join(".git/index.lock").exists() {
            notes.push("cleared the index.lock that the run left in its workspace".to_owned());
        }
        let set_aside = |git: &Git, commit: &str, what: &str| {
            let name = format!("refs/bop/saved/{run_id}-{}", git::short(commit));
            git.run(&["update-ref", &name, commit]).map(|_| format!("saved {what} as {name}"))
        };
        for submodule in &contents.submodules {
            // A link in its place, or above it, could lead to any repository of the user's.
            let place = self.tree.join(&submodule.path);
            if !place.is_dir() || fs_err::canonicalize(&place)? != place {
                continue;
            }
            let mirror = self.submodule_mirror(submodule);
            let foreign =
                Foreign { keep: &contents.keep, kept: &[], secrets: &BTreeSet::new(), is_placed: &|_| false };
            let Snapshot { commit, others, trouble } =
                mirror.snapshot(&[&submodule.commit], &foreign, &to.message)?;
            let what =
                format!("the changes to the submodule {}, in that repository,", submodule.path.display());
            notes.extend(trouble.map(|why| format!("saved {what} without the agent's own commits: {why}")));
            for commit in others.into_iter().chain([commit]).filter(|commit| *commit != submodule.commit) {
                notes.push(set_aside(&mirror.git, &commit, &what)?);
            }
        }

        let mirror = self.mirror();
        let git = &mirror.git;
        let is_placed = |file: &Path| {
            contents.placed.get(file).is_some_and(|&at| at == changed_at(&self.tree.join(file)))
        };
        let foreign = Foreign {
            keep: &contents.keep,
            kept: &contents.kept,
            secrets: &contents.included,
            is_placed: &is_placed,
        };
        let known = [contents.commit.as_str(), &contents.target_tip];
        let Snapshot { commit, others, trouble } = mirror.snapshot(&known, &foreign, &to.message)?;
        notes.extend(trouble.map(|why| format!("saved the files without the agent's own commits: {why}")));
        for other in others {
            if !git.contains(&commit, &other)? {
                notes.push(set_aside(git, &other, "a branch or stash that the agent left")?);
            }
        }
        // A power cut can empty any file that was written shortly before, also one that was only checked out.
        if boot.abs_diff(process::boot_time()) > BOOT_TIME_DRIFT {
            notes.push(set_aside(
                git,
                &commit,
                "what the run left when the machine went down, which may be damaged,",
            )?);
            return Ok(Saved { commit: contents.commit.clone(), notes, trouble: None });
        }
        let Some(branch) = &to.branch else {
            if commit != contents.commit {
                notes.push(set_aside(git, &commit, "the reviewer's edits, which do not land,")?);
            }
            return Ok(Saved { commit: contents.commit.clone(), notes, trouble: None });
        };

        let lock = self.factory.repo.at.git_dir.join(branch_ref(branch) + ".lock");
        if lock.exists() {
            thread::sleep(STALE_LOCK);
            disk::remove(&lock)?;
        }
        let tip = git.branch(branch)?;
        if let Some(tip) = tip.as_ref().filter(|&tip| Some(tip) != to.branch_tip.as_ref()) {
            // Either this was saved before a crash, or someone has committed to the branch meanwhile.
            if git.tree_of(tip)? == git.tree_of(&commit)? {
                return Ok(Saved { commit: tip.clone(), notes, trouble: None });
            }
            if let git::Merge::Clean(tree) = git.merge(tip, &commit)? {
                let merged =
                    git.commit(&tree, &[tip, &commit], "Merge what was committed during the run\n", false)?;
                git.move_ref(&branch_ref(branch), Some(tip), &merged, "bop: save")?;
                return Ok(Saved { commit: merged, notes, trouble: None });
            }
        }
        if tip.as_ref() != Some(&commit) {
            if let Some(tip) = &tip
                && !git.contains(&commit, tip)?
            {
                notes.push(set_aside(
                    git,
                    tip,
                    "what was on the branch before, as the run's history leaves it out,",
                )?);
            }
            // Another branch can be in the way, such as `job/a/b` of `job/a`.
            if let Err(error) = git.move_ref(&branch_ref(branch), tip.as_deref(), &commit, "bop: save") {
                ensure!(
                    self.factory.full_disk().is_none() && !format!("{error:#}").contains("No space left"),
                    error
                );
                let trouble = Some(format!("{error:#}; {}", set_aside(git, &commit, "its work")?));
                return Ok(Saved { commit, notes, trouble });
            }
        }
        Ok(Saved { commit, notes, trouble: None })
    }
}
