//! One round of the gate: the waiting jobs are stacked on the target, tested, and landed or turned away.

use std::collections::HashMap;

use anyhow::{Result, bail};
use jiff::Timestamp;

use super::candidate::{self, Candidate, Merged};
use super::checks::{self, Checked, Failure};
use super::land::{self, Landed, Landing};
use super::search::{self, Odds, Trial};
use super::{Gate, Retry, finished_jobs};
use crate::board::State;
use crate::board::card::Card;
use crate::board::job::{self, Sequel};
use crate::board::service::{Mode, Service};
use crate::disk::{Flock, KIB};
use crate::factory::Shift;
use crate::format::meta::{Outcome, Run, StageStatus};
use crate::format::{self, names, some_of};
use crate::repo::checkout::{Advance, Survey};
use crate::repo::git::{Change, Git, Merge, Oid};

/// How much of the end of a failed check's output its agent is shown.
const FINDINGS_BYTES: usize = 8 * KIB as usize;

const NOT_TO_BLAME: &str = "so no job is to blame; it is tried again later";

/// A job's commit on top of a base. The same pair gives the same commit, so a search builds each once.
pub type Layers = HashMap<(Oid, String, Option<Oid>), (Oid, Vec<Change>)>;

pub struct Round<'a, 'b> {
    gate: &'a mut Gate,
    shift: &'a mut Shift<'b>,
    git: Git,
    jobs: Vec<Candidate>,
    /// Jobs that have left this round.
    gone: Vec<bool>,
    survey: Survey,
    /// Commits that have failed.
    failures: HashMap<Oid, Failure>,
    /// How often the board's checks have passed. Each time, it was on what the target then was.
    passes: usize,
    trials: usize,
    began: Timestamp,
}

/// Jobs merged one on another.
struct Stack {
    old: Option<Oid>,
    top: Oid,
    layers: Vec<Layer>,
}

struct Layer {
    job: usize,
    commit: Oid,
    changes: Vec<Change>,
}

impl<'a, 'b> Round<'a, 'b> {
    pub fn new(gate: &'a mut Gate, shift: &'a mut Shift<'b>, cards: Vec<Card>) -> Result<Self> {
        let repo = &shift.factory.repo;
        repo.refresh()?;
        let git = repo.git();
        let jobs = cards
            .into_iter()
            .map(|card| Candidate::new(&shift.watch.index, &git, card))
            .collect::<Result<Vec<_>>>()?;
        let (gone, survey) = (vec![false; jobs.len()], Survey::take(repo)?);
        Ok(Self {
            gate,
            shift,
            git,
            jobs,
            gone,
            survey,
            failures: HashMap::new(),
            passes: 0,
            trials: 0,
            began: format::now(),
        })
    }

    pub fn play(&mut self) -> Result<()> {
        let all: Vec<_> = (0..self.jobs.len()).collect();
        // Jobs that have each failed on a red target before need not each be tried on it again.
        let is_held_by_red = |job: &Candidate| {
            job.card.meta.hold_reason.as_ref().is_some_and(|reason| reason.ends_with(NOT_TO_BLAME))
        };
        let mut was_red = self.jobs.iter().all(is_held_by_red);
        let mut odds = self.gate.odds;
        let trial = |jobs: &[usize]| match self.trial(jobs)? {
            failed @ Trial::Failed { .. } if std::mem::take(&mut was_red) => {
                match self.check(&self.base()?.1, &[])? {
                    Checked::Failed(red) => self.hold_all(jobs, &self.blame_target(&red), Retry::Later),
                    Checked::Interrupted => Ok(Trial::Abandoned),
                    Checked::Passed => Ok(failed),
                }
            }
            other => Ok(other),
        };
        let Some(culprits) = search::sift(&all, &mut odds, trial)? else { return Ok(()) };
        self.gate.odds = odds;
        // How the bare target fails, if it does.
        let mut red: Option<Failure> = None;
        for (job, (mut failure, passes)) in culprits {
            if failure.is_shared {
                // A later pass was a try of what is now the bare target.
                if passes == self.passes && red.is_none() {
                    match self.check(&self.base()?.1, &[])? {
                        Checked::Interrupted => return Ok(()),
                        Checked::Passed => self.passes += 1,
                        Checked::Failed(failure) => red = Some(failure),
                    }
                }
                if let Some(red) = &red {
                    self.hold(job, self.blame_target(red), Retry::Later)?;
                    self.gate.odds = Odds::default();
                    continue;
                }
                self.failures.clear();
                self.gate.suspect = Some((self.jobs[job].card.id.clone(), failure.command.clone()));
                let retried = self.trial(&[job]);
                self.gate.suspect = None;
                match retried? {
                    Trial::Abandoned => return Ok(()),
                    Trial::Cleared => continue,
                    Trial::Failed { failure: (again, _), .. } => failure = again,
                }
            }
            let output = &failure.output
                [failure.output.floor_char_boundary(failure.output.len().saturating_sub(FINDINGS_BYTES))..];
            let reason = format!("the check {}", failure.reason());
            let findings = format!(
                "That was with {} merged in. Its output ended:\n\n`````\n{}\n`````",
                self.shift.factory.repo.target,
                output.trim_end()
            );
            self.turn_away(job, &Sequel::Reject { reason, findings })?;
        }
        Ok(())
    }

    fn blame_target(&self, red: &Failure) -> String {
        format!("{} on {} itself, {NOT_TO_BLAME}", red.reason(), self.shift.factory.repo.target)
    }

    /// Lands the upstream's new commits, when no job is there to bring them along.
    pub fn follow_upstream(&mut self) -> Result<()> {
        match self.trial(&[])? {
            Trial::Failed { failure: (failure, _), .. } => {
                bail!("the upstream is not merged in, as {} with it", failure.reason())
            }
            _ => Ok(()),
        }
    }

    /// Where the target is, and what jobs are stacked on: the same, with the upstream merged in.
    fn base(&self) -> Result<(Option<Oid>, Oid)> {
        let (repo, git) = (&self.shift.factory.repo, &self.git);
        let (old, tip) = (git.branch(&repo.target)?, repo.tip(git)?);
        let base = match repo.upstream_tip(git)? {
            Some(upstream) if !git.contains(&tip, &upstream)? => {
                let name = repo.upstream.as_deref().unwrap_or_default();
                match git.merge(&tip, &upstream)? {
                    _ if git.contains(&upstream, &tip)? => upstream,
                    Merge::Clean(tree) => git.commit(
                        &tree,
                        &[&tip, &upstream],
                        &format!("Merge {name} into {}\n", repo.target),
                        repo.signs,
                    )?,
                    Merge::Conflicted(_, files) => bail!(
                        "{name} conflicts with {} in {}; merge it by hand",
                        repo.target,
                        some_of(&files)
                    ),
                }
            }
            _ => tip,
        };
        Ok((old, base))
    }

    fn trial(&mut self, jobs: &[usize]) -> Result<Trial<(Failure, usize)>> {
        let (old, top) = match self.base() {
            Err(error) if !jobs.is_empty() => {
                return self.hold_all(jobs, &format!("{error:#}"), Retry::Later);
            }
            base => base?,
        };
        let mut stack = Stack { old, top, layers: Vec::new() };
        for &job in jobs {
            if !self.gone[job] {
                self.gone[job] = !self
                    .stack(job, &mut stack)
                    .or_else(|error| self.hold(job, format!("{error:#}"), Retry::Later).map(|()| false))?;
            }
        }
        if stack.layers.is_empty() && (!jobs.is_empty() || stack.old.as_ref() == Some(&stack.top)) {
            return Ok(Trial::Cleared);
        }
        let stacked: Vec<_> = stack.layers.iter().map(|Layer { job, .. }| *job).collect();
        let checked = match self.failures.get(&stack.top) {
            Some(failure) => Checked::Failed(failure.clone()),
            None => self.check(&stack.top, &stacked)?,
        };
        match checked {
            Checked::Interrupted => Ok(Trial::Abandoned),
            Checked::Passed => self.land(&stack),
            Checked::Failed(failure) => {
                if let Some(full) = self.shift.factory.full_disk() {
                    bail!(full);
                }
                let suspects =
                    Vec::from_iter((0..jobs.len()).filter(|&at| self.is_suspect(jobs[at], &stack, &failure)));
                self.failures.insert(stack.top, failure.clone());
                Ok(Trial::Failed { failure: (failure, self.passes), suspects })
            }
        }
    }

    /// Whether a failure points to a job: by being of its own check, or by naming a file that it changed.
    fn is_suspect(&self, job: usize, stack: &Stack, failure: &Failure) -> bool {
        let Some(layer) = stack.layers.iter().find(|layer| layer.job == job) else { return false };
        if !failure.is_shared {
            return self.jobs[job].card.meta.acceptance_criteria.contains(&failure.command);
        }
        let is_in_name = |c: char| c.is_alphanumeric() || "_-".contains(c);
        layer.changes.iter().filter_map(|change| change.path.to_str()).any(|path| {
            let mut mentions = failure.output.match_indices(path).map(|(at, _)| failure.output.split_at(at));
            mentions.any(|(before, from)| {
                !before.ends_with(is_in_name) && !from[path.len()..].starts_with(is_in_name)
            })
        })
    }

    /// Puts a job on top of the stack. Returns whether it is there; if not, it has been seen to.
    fn stack(&mut self, job: usize, stack: &mut Stack) -> Result<bool> {
        let (candidate, factory) = (&self.jobs[job], &self.shift.factory);
        let (card, head) = (&candidate.card, candidate.head.as_deref());
        if let Some(commit) = card
            .meta
            .landed_commit
            .clone()
            .filter(|commit| self.git.contains(&stack.top, commit).unwrap_or(false))
        {
            return self.deliver(job, Some(commit)).map(|()| false);
        }
        // Another worker may have finished the card, or the user may have moved it here.
        if let Some(rejection) = job::rejection_by_review(card)? {
            return self.turn_away(job, &rejection).map(|()| false);
        }
        anyhow::ensure!(names::is_branch(&card.branch()), "worktree_branch is not a valid branch name");
        anyhow::ensure!(card.branch() != factory.repo.target, "worktree_branch may not be the target branch");
        if card.meta.status() == Some(StageStatus::Running) && Flock::is_held(&card.logs())? {
            return self
                .hold(job, "it was moved here during its run, which is ending".into(), Retry::Soon)
                .map(|()| false);
        }
        if let Some(reason) =
            candidate::awaits_approval(card, head, None).filter(|_| card.meta.decision_required)
        {
            return self.hold(job, reason, Retry::OnEdit).map(|()| false);
        }
        let key = (stack.top.clone(), card.text.clone(), candidate.head.clone());
        let (known, merged) = match self.gate.layers.get(&key) {
            Some((commit, changes)) => {
                (Some(commit.clone()), Merged::Changes(String::new(), changes.clone()))
            }
            None => (None, candidate.merge_onto(factory, &self.git, &stack.top)?),
        };
        let (tree, changes) = match merged {
            Merged::Changes(tree, changes) => (tree, changes),
            // The jobs below it may yet fail, so it is judged in the next round, on the target itself.
            Merged::Refused { .. } if !stack.layers.is_empty() => return Ok(false),
            Merged::Nothing if !stack.layers.is_empty() && candidate.idle_reason(factory).is_some() => {
                return Ok(false);
            }
            Merged::Refused { reason, findings } => {
                return self.turn_away(job, &Sequel::Reject { reason, findings }).map(|()| false);
            }
            Merged::Nothing => return self.without_changes(job).map(|()| false),
        };
        if let Some(reason) = candidate::awaits_approval(card, head, candidate.concern(factory, &changes)?) {
            return self.hold(job, reason, Retry::OnEdit).map(|()| false);
        }
        if let Some(reason) = self.survey.obstacle(&changes) {
            return self.hold(job, reason, Retry::Soon).map(|()| false);
        }
        let commit = match known {
            Some(commit) => commit,
            None => {
                match self.git.commit(&tree, &[&stack.top], &candidate.message(factory)?, factory.repo.signs)
                {
                    Ok(commit) => commit,
                    // A signer that hangs for one job would hang for each.
                    Err(error) => {
                        let waiting: Vec<_> = (job..self.jobs.len()).collect();
                        return self
                            .hold_all(
                                &waiting,
                                &format!("{error:#}; its work is kept on its branch"),
                                Retry::Later,
                            )
                            .map(|_| false);
                    }
                }
            }
        };
        self.gate.layers.insert(key, (commit.clone(), changes.clone()));
        stack.layers.push(Layer { job, commit: commit.clone(), changes });
        stack.top = commit;
        Ok(true)
    }

    fn without_changes(&mut self, job: usize) -> Result<()> {
        let (candidate, factory) = (&self.jobs[job], &self.shift.factory);
        // If the plan of a landing was lost, the target still shows it.
        let landed = candidate
            .head
            .as_deref()
            .map(|head| factory.repo.landing_of(&self.git, candidate.card.job(), Some(head)));
        match (landed.transpose()?.flatten(), candidate.idle_reason(factory)) {
            (None, Some(reason)) => self.turn_away(job, &Sequel::Fail(reason)),
            (commit, _) => self.deliver(job, commit),
        }
    }

    /// Moves a job to `merged/` that needs no move of the target.
    fn deliver(&mut self, job: usize, commit: Option<Oid>) -> Result<()> {
        let _landing = land::lock_landing(&self.shift.factory.board)?;
        if self.is_unchanged(job)? {
            let stuck =
                land::finish(&self.shift.factory, &self.git, &[self.landed(job, commit)], self.shift.log)?;
            stuck.into_iter().try_for_each(Err)?;
            self.gate.moved_any = true;
        }
        Ok(())
    }

    fn landed(&self, job: usize, commit: Option<Oid>) -> Landed {
        let candidate = &self.jobs[job];
        let unchecked = commit.is_some() && candidate.checks(&self.shift.factory).next().is_none();
        let turn = Run { end_commit: commit.clone(), ..self.turn(job, Outcome::Success) };
        Landed { card: candidate.card.id.clone(), head: candidate.head.clone(), commit, unchecked, turn }
    }

    /// The record of a job's time in this round, which ends now.
    fn turn(&self, job: usize, outcome: Outcome) -> Run {
        Run {
            run_id: uuid::Uuid::now_v7().to_string(),
            stage: "gate".into(),
            provider: "bop".into(),
            started_at: Some(self.began),
            ended_at: Some(format::now()),
            outcome: Some(outcome),
            start_commit: self.jobs[job].head.clone(),
            ..Run::default()
        }
    }

    fn is_unchanged(&self, job: usize) -> Result<bool> {
        let Candidate { card, head } = &self.jobs[job];
        let same_card =
            Card::read(&self.shift.factory.board, &card.dir).is_some_and(|now| now.text == card.text);
        Ok(same_card && self.git.branch(&card.branch())? == *head)
    }

    fn check(&mut self, commit: &str, jobs: &[usize]) -> Result<Checked> {
        let cards: Vec<_> = jobs.iter().map(|&job| &self.jobs[job].card).collect();
        let names: Vec<_> = cards.iter().map(|card| card.job()).collect();
        let Shift { factory, machine, watch, log, mode, .. } = &mut *self.shift;
        log.info(&format!(
            "testing {}",
            if names.is_empty() { factory.repo.target.clone() } else { some_of(&names) }
        ));
        let gate = &mut *self.gate;
        let may_restart = self.trials == 0 && !gate.restarted && *mode != Mode::Once;
        self.trials += 1;
        let mut changed = true;
        checks::run((factory, machine, *log), &self.git, commit, &cards, || {
            changed |= watch.wait(Some(std::time::Duration::ZERO))?;
            // When the last agent is done, what it finished would wait out this run and then need another.
            // Starting over with everything ends sooner.
            if may_restart && std::mem::take(&mut changed) && watch.index.cards(State::Running).len() == 0 {
                let is_new = |card: &Card| {
                    card.meta.hold_reason.is_none() && self.jobs.iter().all(|job| job.card.id != card.id)
                };
                gate.restarted = finished_jobs(&watch.index).any(is_new)
                    && !factory.has_work(Service::Dispatcher, machine, &watch.index)?;
                return Ok(gate.restarted || watch.stopping);
            }
            Ok(watch.stopping)
        })
    }

    fn land(&mut self, stack: &Stack) -> Result<Trial<(Failure, usize)>> {
        let factory = &self.shift.factory;
        let _landing = land::lock_landing(&factory.board)?;
        // The checks that passed must still be the ones that are asked for.
        let mut current = factory.board.settings()?.config == factory.settings.config;
        for Layer { job, .. } in &stack.layers {
            current &= self.is_unchanged(*job)?;
        }
        if !current {
            return Ok(Trial::Abandoned);
        }
        if let Some((id, command)) = self.gate.suspect.take()
            && let Some(Layer { job, .. }) = stack.layers.first()
            && let Some(mut card) = Card::lock(&factory.board, &self.jobs[*job].card.dir)?
        {
            self.shift.log.info(&format!("{id}: `{command}` failed and then passed, so it is flaky"));
            card.update(|meta| meta.flaky_checks.push(command))?;
        }
        let jobs = stack
            .layers
            .iter()
            .map(|Layer { job, commit, .. }| self.landed(*job, Some(commit.clone())))
            .collect();
        let changes = self.git.changes(stack.old.as_ref().unwrap_or(&stack.top), &stack.top)?;
        let landing = Landing { old: stack.old.clone(), new: stack.top.clone(), jobs };
        match landing.carry_out(factory, &self.git, &changes, self.shift.log)? {
            Advance::Done => {
                stack.layers.iter().for_each(|Layer { job, .. }| self.gone[*job] = true);
                (self.passes, self.gate.moved_any, self.gate.restarted) = (self.passes + 1, true, false);
                Ok(Trial::Cleared)
            }
            Advance::TargetMoved => Ok(Trial::Abandoned),
            Advance::Blocked(reason) if stack.layers.is_empty() => {
                bail!("the upstream is not merged in, as {reason}")
            }
            // If the survey now shows whose files are in the way, the others need not wait with them.
            Advance::Blocked(_)
                if stack.layers.len() > 1 && Survey::take(&factory.repo)?.obstacle(&changes).is_some() =>
            {
                Ok(Trial::Abandoned)
            }
            Advance::Blocked(reason) => self.hold_all(
                &Vec::from_iter(stack.layers.iter().map(|Layer { job, .. }| *job)),
                &reason,
                Retry::Later,
            ),
        }
    }

    fn hold_all(&mut self, jobs: &[usize], reason: &str, retry: Retry) -> Result<Trial<(Failure, usize)>> {
        for &job in jobs {
            if !self.gone[job] {
                self.hold(job, reason.to_owned(), retry)?;
            }
        }
        Ok(Trial::Cleared)
    }

    fn hold(&mut self, job: usize, reason: String, retry: Retry) -> Result<()> {
        self.gone[job] = true;
        let tips = super::tips(&self.shift.factory, &self.git)?;
        self.gate.hold(self.shift, &self.jobs[job].card, reason, retry, tips)
    }

    fn turn_away(&mut self, job: usize, sequel: &Sequel) -> Result<()> {
        self.gone[job] = true;
        if self.is_unchanged(job)? {
            let turn = Run { reason: sequel.reason().map(String::from), ..self.turn(job, Outcome::Failed) };
            if let Err(error) = self.gate.conclude(self.shift, &self.jobs[job].card, Some(sequel), Some(turn))
            {
                self.hold(job, format!("{error:#}"), Retry::Later)?;
            }
        }
        Ok(())
    }
}
