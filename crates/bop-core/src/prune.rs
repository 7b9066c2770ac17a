//! Removes what jobs leave behind and nobody needs: spare workspaces, and branches that have landed.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;

use crate::board::State;
use crate::board::card::Card;
use crate::disk;
use crate::factory::Factory;
use crate::gate;
use crate::pool::GATE_SLOT;
use crate::repo::checkout;
use crate::repo::git::{Git, Oid, branch_ref};

/// A checkout gets this name before it is deleted, or the next run would take half a cache for a whole one.
const DOOMED: &str = ".pruned";

pub enum Slot {
    /// It was spare, and took this many bytes.
    Pruned(PathBuf, u64),
    /// It has a claim and no runner, so it may hold work of this job's that is saved nowhere else.
    Unsaved(PathBuf, String),
    Needed,
}

/// The slots for runs. The gate's is never spare.
pub fn slots(factory: &Factory) -> Result<Vec<usize>> {
    Ok(factory.pool.workspaces().numbers()?.into_iter().filter(|&number| number != GATE_SLOT).collect())
}

/// Empties a slot that is past `max_workers` or has not been used for `age`. Its folder, the lock, stays.
pub fn slot(factory: &Factory, number: usize, age: Duration, dry_run: bool) -> Result<Slot> {
    let slots = factory.pool.workspaces();
    let Some(slot) = slots.try_take(number)? else { return Ok(Slot::Needed) };
    let (dir, doomed) = (&slot.dir, slot.dir.join(DOOMED));
    if slot.claim.exists() {
        // One that cannot be read is a claim all the same.
        return Ok(Slot::Unsaved(slot.dir, slots.claimant(number).unwrap_or_default().unwrap_or_default()));
    }
    let is_spare = number > factory.settings.config.max_workers.get()
        || doomed.exists()
        || disk::is_older(&fs_err::metadata(dir)?, age);
    let mut contents = disk::entries(dir)?;
    if !is_spare || contents.is_empty() {
        return Ok(Slot::Needed);
    }
    let bytes = contents.iter().map(|path| disk_usage(path)).sum();
    if !dry_run {
        // The indexes go first, as they describe the checkout.
        contents.sort_by_key(|path| (!path.ends_with(DOOMED), path.is_dir()));
        for path in contents {
            if path != doomed {
                disk::rename_new(&path, &doomed)?;
            }
            disk::remove(&doomed)?;
        }
    }
    Ok(Slot::Pruned(slot.dir, bytes))
}

/// What cannot be looked at is not counted.
fn disk_usage(path: &Path) -> u64 {
    disk::walk(path).flatten().flat_map(|entry| entry.metadata()).map(|file| file.blocks() * 512).sum()
}

/// Deletes the branch of a merged job, if it is bop's, is not in use and holds nothing that has not landed.
/// Returns the commit that it was at.
pub fn branch(factory: &Factory, git: &Git, card: &Card, dry_run: bool) -> Result<Option<Oid>> {
    let (repo, name) = (&factory.repo, card.branch());
    let is_last = card.state == State::Merged && card.problem.is_none() && card.meta.next.is_none();
    if !is_last || !card.owns_branch() || name == repo.target {
        return Ok(None);
    }
    let _landing = gate::lock_landing(&factory.board)?;
    let mut in_use = checkout::branches_in_use(repo)?;
    factory.board.each_card(&State::LIVE, |live| _ = in_use.insert(live.branch()))?;
    let Some(head) = git.branch(&name)?.filter(|_| !in_use.contains(&name)) else { return Ok(None) };
    // A landing is a commit of its own, so the target has the branch's changes and not its commits.
    let turn = card.meta.gate_runs.last().filter(|turn| turn.start_commit.as_ref() == Some(&head));
    let landing = turn.and_then(|turn| turn.end_commit.as_ref()).map(|commit| git.lookup(commit));
    if !git.contains(&repo.tip(git)?, landing.transpose()?.flatten().as_ref().unwrap_or(&head))? {
        return Ok(None);
    }
    if !dry_run {
        git.run(&["update-ref", "-d", &branch_ref(&name), &head])?;
        repo.refresh()?;
    }
    Ok(Some(head))
}
