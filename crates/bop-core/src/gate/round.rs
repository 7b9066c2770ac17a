//! One round of the gate: the waiting jobs are stacked on the target, tested, and landed or turned away.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use anyhow::{Result, bail};
use jiff::Timestamp;

use super::candidate::Candidate;
use super::checks::{self, Checked, Failure, Scope};
use super::holds::{self, Retry, Tips};
use super::land::{self, Landed, Landing};
use super::search::{self, Culprit, Odds, Trial};
use super::stack::{Instead, Layer, Stack};
use super::{Gate, finished_jobs};
use crate::board::State;
use crate::board::card::Card;
use crate::board::job::Sequel;
use crate::dispatch;
use crate::format::meta::{Outcome, Run};
use crate::format::{self, some_of};
use crate::repo::checkout::{Advance, Survey};
use crate::repo::git::{Change, Git, Oid};
use crate::shift::{Mode, Shift};

/// It ends the reason of each job that a red target holds, by which a later gate knows them too.
const NOT_TO_BLAME: &str = "so no job is to blame; it is tried again later";

/// How a trial failed, and how often the board's checks had passed by then.
type Failed = (Failure, usize);

pub struct Round<'a, 'b> {
    gate: &'a mut Gate,
    shift: &'a mut Shift<'b>,
    git: Git,
    jobs: Vec<Candidate>,
    /// Jobs that have left this round.
    gone: HashSet<usize>,
    landed: HashSet<usize>,
    survey: Survey,
    /// Commits that have failed the board's checks.
    failures: HashMap<Oid, Failure>,
    /// How often the board's checks have passed. Each time, it was on what the target then was.
    passes: usize,
    trials: usize,
    /// During a job's second try, the command that is flaky if it passes now.
    second_try: Option<String>,
    began: Timestamp,
    /// Where the target was before the last try. It may have been mended by the time that a job is held.
    tips: Tips,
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
        let survey = Survey::take(repo)?;
        Ok(Self {
            gate,
            shift,
            git,
            jobs,
            gone: HashSet::new(),
            landed: HashSet::new(),
            survey,
            failures: HashMap::new(),
            passes: 0,
            trials: 0,
            second_try: None,
            began: format::now(),
            tips: Tips::default(),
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
            failed @ Trial::Failed { .. } if std::mem::take(&mut was_red) => match self.check_target()? {
                Checked::Failed(red) => self.hold_all(jobs, &self.blame_target(&red)),
                Checked::Interrupted => Ok(Trial::Abandoned),
                Checked::Passed => Ok(failed),
            },
            other => Ok(other),
        };
        let Some(culprits) = search::sift(&all, &mut odds, trial)? else { return Ok(()) };
        self.gate.odds = odds;
        self.judge(culprits)
    }

    /// Turns away the jobs that failed on their own, unless the target or a flaky check is to blame.
    fn judge(&mut self, culprits: Vec<Culprit<usize, Failed>>) -> Result<()> {
        // How the bare target fails, if it does.
        let mut red: Option<Failure> = None;
        for Culprit { job, failure: (mut failure, passes), shared } in culprits {
            if failure.scope == Scope::Board {
                // A later pass was a try of what is now the bare target.
                if passes == self.passes && red.is_none() {
                    match self.check_target()? {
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
            }
            // It has had its second try if it failed between two passes, beside a job that has landed.
            let has_failed_before = shared.is_some_and(|(other, (earlier, then))| {
                self.landed.contains(&other)
                    && earlier.command == failure.command
                    && (1..passes).contains(&then)
            });
            if failure.scope == Scope::Board && !has_failed_before {
                self.failures.clear();
                // If the target had not passed before, a job that has landed since may have mended it.
                self.second_try = (passes > 0 || self.landed.is_empty()).then(|| failure.command.clone());
                let retried = self.trial(&[job]);
                self.second_try = None;
                match retried? {
                    Trial::Abandoned => return Ok(()),
                    Trial::Cleared => continue,
                    Trial::Failed { failure: (again, _), .. } => failure = again,
                }
            }
            self.turn_away(job, &failure.rejection(&self.shift.factory.repo.target))?;
        }
        Ok(())
    }

    fn blame_target(&self, red: &Failure) -> String {
        format!(
            "{} on {} itself (see `bop logs`), {NOT_TO_BLAME}",
            red.reason(),
            self.shift.factory.repo.target
        )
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

    fn empty_stack(&mut self) -> Result<Stack> {
        self.tips = holds::tips(&self.shift.factory, &self.git)?;
        Stack::on_target(&self.shift.factory.repo, &self.git)
    }

    fn check_target(&mut self) -> Result<Checked> {
        let target = self.empty_stack()?.top;
        self.check(&target, &[])
    }

    fn trial(&mut self, jobs: &[usize]) -> Result<Trial<Failed>> {
        let mut stack = match self.empty_stack() {
            Err(error) if !jobs.is_empty() => return self.hold_all(jobs, &format!("{error:#}")),
            stack => stack?,
        };
        for &job in jobs {
            if !self.gone.contains(&job)
                && let Err(error) = self.admit(job, &mut stack)
            {
                self.hold(job, format!("{error:#}"), Retry::Later)?;
            }
        }
        if stack.layers.is_empty() && (!jobs.is_empty() || stack.old.as_ref() == Some(&stack.top)) {
            return Ok(Trial::Cleared);
        }
        let checked = match self.failures.get(&stack.top) {
            Some(failure) => Checked::Failed(failure.clone()),
            None => self.check(&stack.top, &stack.jobs())?,
        };
        match checked {
            Checked::Interrupted => Ok(Trial::Abandoned),
            Checked::Passed => self.land(&stack),
            Checked::Failed(failure) => {
                if let Some(full) = self.shift.factory.full_disk() {
                    bail!(full);
                }
                let suspects =
                    stack.layers.iter().filter(|layer| layer.is_suspect(&self.jobs[layer.job], &failure));
                let suspects =
                    suspects.filter_map(|layer| jobs.iter().position(|&job| job == layer.job)).collect();
                // The same commit may be tried again with fewer jobs' criteria.
                if failure.scope == Scope::Board {
                    self.failures.insert(stack.top, failure.clone());
                }
                Ok(Trial::Failed { failure: (failure, self.passes), suspects })
            }
        }
    }

    /// Puts a job on the stack, or else takes it out of the round.
    fn admit(&mut self, job: usize, stack: &mut Stack) -> Result<()> {
        let pushed = stack.push(
            (&self.shift.factory, &self.git),
            &self.survey,
            &mut self.gate.built,
            (job, &self.jobs[job]),
        )?;
        let Some(instead) = pushed else { return Ok(()) };
        match instead {
            Instead::Hold(reason, retry) => self.hold(job, reason, retry)?,
            Instead::HoldAll(reason) => drop(self.hold_all(&Vec::from_iter(job..self.jobs.len()), &reason)?),
            Instead::TurnAway(sequel) => self.turn_away(job, &sequel)?,
            Instead::Deliver(commit) => self.deliver(job, commit)?,
            Instead::Defer => {}
        }
        self.gone.insert(job);
        Ok(())
    }

    /// Moves a job to `merged/` that needs no move of the target.
    fn deliver(&mut self, job: usize, commit: Option<Oid>) -> Result<()> {
        let _landing = land::lock_landing(&self.shift.factory.board)?;
        if self.is_unchanged(job)? {
            let stuck =
                land::finish(&self.shift.factory, &self.git, &[self.landing(job, commit)], self.shift.log)?;
            stuck.into_iter().try_for_each(Err)?;
            self.gate.moved_any = true;
        }
        Ok(())
    }

    fn landing(&self, job: usize, commit: Option<Oid>) -> Landed {
        let candidate = &self.jobs[job];
        let unchecked =
            commit.is_some() && self.shift.factory.settings.config.checks([&candidate.card.meta]).is_empty();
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
        self.jobs[job].is_unchanged(&self.shift.factory.board, &self.git)
    }

    fn check(&mut self, commit: &str, jobs: &[usize]) -> Result<Checked> {
        let cards: Vec<_> = jobs.iter().map(|&job| &self.jobs[job].card).collect();
        let names: Vec<_> = cards.iter().map(|card| card.job()).collect();
        let Shift { factory, watch, log, mode, .. } = &mut *self.shift;
        log.info(&format!(
            "testing {}",
            if names.is_empty() { factory.repo.target.clone() } else { some_of(&names) }
        ));
        let gate = &mut *self.gate;
        let may_restart = self.trials == 0 && !gate.restarted && *mode != Mode::Once;
        self.trials += 1;
        let mut changed = true;
        checks::run(factory, *log, &self.git, commit, &cards, || {
            changed |= watch.wait(Some(Duration::ZERO))?;
            // When the last agent is done, what it finished would wait out this run and then need another.
            // Starting over with everything ends sooner.
            if may_restart && std::mem::take(&mut changed) && watch.index.cards(State::Running).len() == 0 {
                let is_new = |card: &Card| {
                    card.meta.hold_reason.is_none() && self.jobs.iter().all(|job| job.card.id != card.id)
                };
                gate.restarted =
                    finished_jobs(&watch.index).any(is_new) && !dispatch::has_work(factory, &watch.index)?;
                return Ok(gate.restarted || watch.stopping);
            }
            Ok(watch.stopping)
        })
    }

    fn land(&mut self, stack: &Stack) -> Result<Trial<Failed>> {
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
        if let Some(command) = self.second_try.take()
            && let Some(Layer { job, .. }) = stack.layers.first()
            && let Some(mut card) = Card::lock_soon(&factory.board, &self.jobs[*job].card.dir)?
        {
            self.shift
                .log
                .info(&format!("{}: `{command}` failed and then passed, so it is flaky", card.job()));
            card.update(|meta| meta.flaky_checks.push(command))?;
        }
        let jobs = stack
            .layers
            .iter()
            .map(|Layer { job, commit, .. }| self.landing(*job, Some(commit.clone())))
            .collect();
        let changes = self.git.changes(stack.old.as_ref().unwrap_or(&stack.top), &stack.top)?;
        let landing = Landing { old: stack.old.clone(), new: stack.top.clone(), jobs };
        match landing.carry_out(factory, &self.git, &changes, self.shift.log)? {
            Advance::Done => {
                self.gone.extend(stack.jobs());
                self.landed.extend(stack.jobs());
                self.passes += 1;
                self.gate.moved_any = true;
                self.gate.restarted = false;
                Ok(Trial::Cleared)
            }
            Advance::TargetMoved => Ok(Trial::Abandoned),
            Advance::Blocked(reason) if stack.layers.is_empty() => {
                bail!("the upstream is not merged in, as {reason}")
            }
            Advance::Blocked(reason) => self.get_around(stack, &changes, &reason),
        }
    }

    /// For a stack that has passed and cannot land. The jobs that the obstacle does not concern need not wait.
    fn get_around(&mut self, stack: &Stack, changes: &[Change], reason: &str) -> Result<Trial<Failed>> {
        if stack.layers.len() > 1 {
            let survey = Survey::take(&self.shift.factory.repo)?;
            if stack.layers.iter().any(|layer| survey.obstacle(&layer.changes).is_some()) {
                // The next round holds that job before it tests anything.
                return Ok(Trial::Abandoned);
            }
            if survey.obstacle(changes).is_none() {
                // Only git's refusal shows it, as for a file that `status` hides.
                return Ok(Trial::Failed {
                    failure: (Failure::of_batch(), self.passes),
                    suspects: Vec::new(),
                });
            }
        }
        self.hold_all(&stack.jobs(), reason)
    }

    fn hold_all(&mut self, jobs: &[usize], reason: &str) -> Result<Trial<Failed>> {
        for &job in jobs {
            if !self.gone.contains(&job) {
                self.hold(job, reason.to_owned(), Retry::Later)?;
            }
        }
        Ok(Trial::Cleared)
    }

    fn hold(&mut self, job: usize, reason: String, retry: Retry) -> Result<()> {
        self.gone.insert(job);
        self.gate.holds.add(self.shift, &self.jobs[job].card, reason, retry, self.tips.clone())
    }

    fn turn_away(&mut self, job: usize, sequel: &Sequel) -> Result<()> {
        self.gone.insert(job);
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
