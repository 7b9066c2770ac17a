//! Jobs merged one on another on top of the target, and what keeps a job from being one of them.

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};

use super::candidate::{Candidate, Merged, awaits_approval};
use super::checks::{Failure, Scope};
use super::holds::Retry;
use super::land;
use crate::board::job::{self, Sequel};
use crate::disk::Flock;
use crate::factory::Factory;
use crate::format::meta::StageStatus;
use crate::format::{names, some_of};
use crate::repo::Repo;
use crate::repo::checkout::Survey;
use crate::repo::git::{Change, Git, Merge, Oid};

/// The commits made for jobs, by base, card and branch, so that a search makes each once.
pub type Built = HashMap<(Oid, String, Option<Oid>), (Oid, Vec<Change>)>;

pub struct Stack {
    /// Where the target is. It may not exist yet, if it follows an upstream.
    pub old: Option<Oid>,
    pub top: Oid,
    pub layers: Vec<Layer>,
}

pub struct Layer {
    /// The job's position in its round.
    pub job: usize,
    pub commit: Oid,
    pub changes: Vec<Change>,
}

/// What is to become of a job that is not put on the stack.
pub enum Instead {
    Hold(String, Retry),
    /// The same would hold up every other job.
    HoldAll(String),
    TurnAway(Sequel),
    /// It needs no move of the target, as it has landed already or has only a result.
    Deliver(Option<Oid>),
    /// The jobs below it may yet fail, so it is judged in the next round, on the target itself.
    Defer,
}

impl Stack {
    /// An empty stack on the target, with the upstream merged in.
    pub fn on_target(repo: &Repo, git: &Git) -> Result<Self> {
        let (old, tip) = (git.branch(&repo.target)?, repo.tip(git)?);
        let top = match repo.upstream.as_ref().zip(repo.upstream_tip(git)?) {
            None => tip,
            Some((_, upstream)) if git.contains(&tip, &upstream)? => tip,
            Some((_, upstream)) if git.contains(&upstream, &tip)? => upstream,
            Some((name, upstream)) => match git.merge(&tip, &upstream)? {
                Merge::Clean(tree) => {
                    let message = format!("Merge {name} into {}\n", repo.target);
                    git.commit(&tree, &[&tip, &upstream], &message, repo.signs)?
                }
                Merge::Conflicted(_, files) => {
                    bail!("{name} conflicts with {} in {}; merge it by hand", repo.target, some_of(&files))
                }
            },
        };
        Ok(Self { old, top, layers: Vec::new() })
    }

    pub fn jobs(&self) -> Vec<usize> {
        self.layers.iter().map(|layer| layer.job).collect()
    }

    /// Puts a job on top, or says what is to become of it instead.
    pub fn push(
        &mut self,
        (factory, git): (&Factory, &Git),
        survey: &Survey,
        built: &mut Built,
        (job, candidate): (usize, &Candidate),
    ) -> Result<Option<Instead>> {
        if let Some(instead) = self.refuse_card(factory, git, candidate)? {
            return Ok(Some(instead));
        }
        let obstacle = |changes: &[Change]| -> Result<Option<Instead>> {
            let approval = awaits_approval(
                &candidate.card,
                candidate.head.as_deref(),
                candidate.concern(factory, git, changes)?,
            );
            let approval = approval.map(|reason| Instead::Hold(reason, Retry::OnEdit));
            Ok(approval.or_else(|| survey.obstacle(changes).map(|reason| Instead::Hold(reason, Retry::Soon))))
        };
        let key = (self.top.clone(), candidate.card.text.clone(), candidate.head.clone());
        if !built.contains_key(&key) {
            let (tree, changes) = match candidate.merge_onto(factory, git, &self.top)? {
                Merged::Changes(tree, changes) => (tree, changes),
                Merged::Refused { .. } if !self.layers.is_empty() => return Ok(Some(Instead::Defer)),
                Merged::Refused { reason, findings } => {
                    return Ok(Some(Instead::TurnAway(Sequel::Reject { reason, findings })));
                }
                Merged::Nothing => return self.without_changes(factory, git, candidate).map(Some),
            };
            // Before the commit is made, as signing it may ask something of the user.
            if let Some(instead) = obstacle(&changes)? {
                return Ok(Some(instead));
            }
            match git.commit(&tree, &[&self.top], &candidate.message(factory)?, factory.repo.signs) {
                Ok(commit) => built.insert(key.clone(), (commit, changes)),
                Err(error) => {
                    return Ok(Some(Instead::HoldAll(format!("{error:#}; its work is kept on its branch"))));
                }
            };
        } else if let Some(instead) = obstacle(&built[&key].1)? {
            return Ok(Some(instead));
        }
        let (commit, changes) = built[&key].clone();
        self.top = commit.clone();
        self.layers.push(Layer { job, commit, changes });
        Ok(None)
    }

    /// What the card alone shows. Another worker may have finished it, or the user may have moved it here.
    fn refuse_card(&self, factory: &Factory, git: &Git, candidate: &Candidate) -> Result<Option<Instead>> {
        let Candidate { card, head, .. } = candidate;
        let landed = land::recorded(&factory.board, card, head.as_deref());
        if let Some(commit) = landed.map(|commit| git.lookup(&commit)).transpose()?.flatten()
            && git.contains(&self.top, &commit)?
        {
            return Ok(Some(Instead::Deliver(Some(commit))));
        }
        if let Some(job) = candidate.overtaken_by(&factory.board)? {
            let reason = format!("the job {job} has been retried, so its branch is for that to land");
            return Ok(Some(Instead::TurnAway(Sequel::Fail(reason))));
        }
        if let Some(problem) = candidate.problem() {
            return Ok(Some(Instead::Hold(problem, Retry::Soon)));
        }
        if let Some(rejection) = job::rejection_by_review(card)? {
            return Ok(Some(Instead::TurnAway(rejection)));
        }
        ensure!(names::is_branch(&card.branch()), "worktree_branch is not a valid branch name");
        ensure!(card.branch() != factory.repo.target, "worktree_branch may not be the target branch");
        if card.meta.status() == Some(StageStatus::Running) && Flock::is_held(&card.logs())? {
            return Ok(Some(Instead::Hold(
                "it was moved here during its run, which is ending".into(),
                Retry::Soon,
            )));
        }
        let approval = awaits_approval(card, head.as_deref(), None).filter(|_| card.meta.decision_required);
        Ok(approval.map(|reason| Instead::Hold(reason, Retry::OnEdit)))
    }

    fn without_changes(&self, factory: &Factory, git: &Git, candidate: &Candidate) -> Result<Instead> {
        // If the plan of a landing was lost, the target still shows it.
        let landed = candidate
            .head
            .as_deref()
            .map(|head| factory.repo.landing_of(git, candidate.card.job(), Some(head)));
        Ok(match (landed.transpose()?.flatten(), candidate.idle_reason(factory)?) {
            (None, _) if !self.layers.is_empty() => Instead::Defer,
            (None, Some(reason)) => Instead::TurnAway(Sequel::Fail(reason)),
            (commit, _) => Instead::Deliver(commit),
        })
    }
}

impl Layer {
    /// Whether a failure points to this job: by being of its own check, or by naming a file that it changed.
    pub fn is_suspect(&self, candidate: &Candidate, failure: &Failure) -> bool {
        if failure.scope != Scope::Board {
            return candidate.card.meta.acceptance_criteria.contains(&failure.command);
        }
        let is_in_name = |c: char| c.is_alphanumeric() || "_-".contains(c);
        self.changes.iter().filter_map(|change| change.path.to_str()).any(|path| {
            let mut mentions = failure.output.match_indices(path).map(|(at, _)| failure.output.split_at(at));
            mentions.any(|(before, from)| {
                !before.ends_with(is_in_name) && !from[path.len()..].starts_with(is_in_name)
            })
        })
    }
}
