//! Where a run starts, and where its work goes.

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::settle::note;
use crate::board::card::Card;
use crate::board::job;
use crate::factory::Factory;
use crate::format::meta::{IMPLEMENT_STAGE, Meta};
use crate::repo::checkout;
use crate::repo::git::{Git, Merge, Oid};
use crate::workspace::Destination;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Route {
    pub run_id: String,
    pub start: Oid,
    /// Where the target is for the agent's own git.
    pub target_tip: Oid,
    pub to: Destination,
}

impl Route {
    /// For the stage that writes the code, this brings the job's branch up to the target's tip.
    pub fn find(factory: &Factory, git: &Git, card: &mut Card, run_id: &str, provider: &str) -> Result<Self> {
        let (tip, head) = (factory.repo.tip(git)?, git.branch(&card.branch())?);
        check_branch(factory, card, head.is_some())?;
        let to = Destination {
            branch: (!card.meta.reviews()).then(|| card.branch()),
            branch_tip: head.clone(),
            message: format!("{}: {} by {provider}\n", card.id, card.meta.stage()),
        };
        let start = head.unwrap_or(tip.clone());
        let mut route = Self { run_id: run_id.to_owned(), start, target_tip: tip, to };
        if route.to.branch_tip.is_none() {
            return Ok(route);
        }
        let target = git.grafted(&route.target_tip, &route.start, card.meta.base_commit.as_deref())?;
        let builds = card.meta.stage() == IMPLEMENT_STAGE || card.input().join("findings.md").exists();
        if card.meta.reviews() {
            // So that `git diff target...HEAD` shows the job's change and no more.
            route.target_tip = target;
        } else if builds && (target == route.target_tip || card.owns_branch()) {
            // Following a rewritten target rewrites the branch, which is not done to one of the user's.
            route.catch_up(factory, git, card, &target)?;
        } else if let Some(base) = git.merge_base(&target, &route.start)? {
            // The agent gets the target as the branch has it, so that its own merge or squash changes nothing.
            route.target_tip = base;
        }
        Ok(route)
    }

    /// `target` is the target's tip, grafted.
    fn catch_up(&mut self, factory: &Factory, git: &Git, card: &mut Card, target: &str) -> Result<()> {
        let (start, conflicts) = self.merge_target(git, card, target, &factory.repo.target)?;
        // On the card, so that a provider that takes over hears of them too, and so that whoever settles this
        // run can tell which it has resolved.
        update(factory, card, |meta| {
            meta.conflicts.retain(|file| !conflicts.contains(file));
            meta.conflicts.extend(conflicts.into_iter().take(1000));
            meta.runs.last_mut().into_iter().for_each(|run| run.start_commit = Some(start.clone()));
        })?;
        let saved = self.to.deliver(&self.run_id, git, &self.start, start, Vec::new())?;
        note(card, &saved.notes)?;
        self.start = saved.commit.context("its branch cannot be moved")?;
        self.to.branch_tip = Some(self.start.clone());
        update(factory, card, |meta| meta.base_commit = Some(self.target_tip.clone()))
    }

    /// The branch with the target merged in, and the files that conflict in that.
    fn merge_target(&self, git: &Git, card: &Card, target: &str, name: &str) -> Result<(Oid, Vec<String>)> {
        let Self { start: head, target_tip: tip, .. } = self;
        if git.contains(head, target)? {
            return Ok((head.clone(), Vec::new()));
        }
        if git.contains(target, head)? {
            return Ok((tip.clone(), Vec::new()));
        }
        let (tree, conflicts) = match git.merge(head, target)? {
            Merge::Clean(tree) => (tree, Vec::new()),
            Merge::Conflicted(tree, files) => (tree, files),
        };
        let commit = if target == tip {
            git.commit(&tree, &[head, tip], &format!("Merge {name} into {}\n", card.branch()), false)?
        } else {
            // What the target has dropped must leave the history too, or the job would undo it if it came back.
            git.commit(&tree, &[tip], &format!("{}\n", job::title(card)), false)?
        };
        Ok((commit, conflicts))
    }
}

/// Refuses a branch that the user is working on, and one that should be there and is not.
fn check_branch(factory: &Factory, card: &Card, exists: bool) -> Result<()> {
    let (branch, reviews) = (card.branch(), card.meta.reviews());
    for checkout in checkout::all(&factory.repo)?.iter().filter(|_| !reviews) {
        ensure!(
            checkout.branch.as_ref() != Some(&branch),
            "its branch {branch} is checked out in {}; switch away from it there, then retry",
            checkout.root.display()
        );
    }
    if exists {
        return Ok(());
    }
    if let Some(lost) = job::lost_branch(&factory.board, card)? {
        bail!(lost);
    }
    // Only a review of the target as it stands needs no branch.
    let is_audit = card.job() == card.id && card.owns_branch();
    ensure!(
        !reviews || is_audit,
        "there is no branch {branch} to review; make it, or correct worktree_branch"
    );
    Ok(())
}

fn update(factory: &Factory, card: &mut Card, change: impl FnOnce(&mut Meta)) -> Result<()> {
    if let Some(mut locked) = Card::lock(&factory.board, &card.dir)? {
        locked.update(change)?;
        *card = Card::clone(&locked);
    }
    Ok(())
}
