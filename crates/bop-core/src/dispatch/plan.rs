//! Whether a pending card can start, and if not, why. The dispatcher acts on the answer and `status` shows it.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};

use super::providers::{self, Adapter, MOCK, Unusable};
use super::rests::{CLUSTER, Rest, Rests, SETUP};
use crate::board::State;
use crate::board::card::Card;
use crate::board::index::Index;
use crate::board::journal::Today;
use crate::factory::Factory;
use crate::format::config::{Config, Executor};
use crate::format::text::typed;
use crate::format::{self, names, some_of};
use crate::repo::git::{Git, short};
use crate::workspace::setup;

#[derive(Clone, Debug)]
pub enum Plan {
    Start(Adapter),
    Wait(Wait),
}

#[derive(Clone, Debug)]
pub struct Wait {
    pub reason: String,
    pub until: Until,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Until {
    Time(Timestamp),
    /// Another card has to move first.
    OtherCard,
    /// The user has to see to this card.
    CardFixed,
    /// The user has to see to something that holds up many cards.
    BoardFixed,
}

fn wait(until: Until, reason: String) -> Option<Wait> {
    Some(Wait { reason, until })
}

impl From<&Rest> for Wait {
    fn from(rest: &Rest) -> Self {
        let until = if rest.needs_user { Until::BoardFixed } else { Until::Time(rest.until) };
        Self { reason: rest.describe(), until }
    }
}

/// What keeps every card from starting.
fn halt(factory: &Factory, git: &Git, rests: &Rests, today: &mut Today) -> Result<Option<Wait>> {
    let (repo, config) = (&factory.repo, &factory.settings.config);
    if let Err(error) = repo.tip(git).or_else(|_| repo.refresh().and_then(|()| repo.tip(git))) {
        return Ok(wait(Until::BoardFixed, format!("{error:#}")));
    }
    let cluster = rests.of(CLUSTER).filter(|_| config.executor == Executor::Kubernetes);
    // Commands that the user has changed are tried at once.
    if let Some(rest) = cluster.or(rests.of(SETUP).filter(|_| !setup::successes(factory).is_empty())) {
        return Ok(Some(rest.into()));
    }
    if let Some(cap) = config.max_cost_per_day
        && today.usage(&factory.board)?.spent.cost.unwrap_or(0.0) >= cap
    {
        let reason = format!(
            "today's runs have cost max_cost_per_day (${cap:.2} for {}); raise it in config.toml, or wait for midnight",
            format::today()
        );
        return Ok(wait(Until::BoardFixed, reason));
    }
    let soon = Until::Time(format::now() + SignedDuration::from_secs(2));
    Ok(factory.full_disk().and_then(|reason| wait(soon, reason)))
}

/// Plans for the board as it is at one moment.
pub struct Planner<'a> {
    factory: &'a Factory,
    index: &'a Index,
    git: Git,
    rests: Rests,
    template_specs: Option<Vec<String>>,
    renamed: Option<Vec<Card>>,
    halt: Option<Wait>,
    adapters: HashMap<(String, Option<String>), Result<Adapter, Unusable>>,
    /// Jobs from which no chain of dependencies leads to a cycle.
    acyclic: HashSet<&'a str>,
    /// For a job that is in a cycle or leads to one, that cycle.
    cycles: HashMap<&'a str, String>,
    /// Why providers that were passed over cannot be used.
    pub passed_over: HashSet<String>,
}

impl<'a> Planner<'a> {
    pub fn new(factory: &'a Factory, index: &'a Index, today: &mut Today) -> Result<Self> {
        let (git, rests) = (factory.repo.git(), Rests::read(&factory.board));
        let halt = halt(factory, &git, &rests, today)?;
        Ok(Self {
            factory,
            index,
            git,
            rests,
            template_specs: None,
            renamed: None,
            halt,
            adapters: HashMap::new(),
            acyclic: HashSet::new(),
            cycles: HashMap::new(),
            passed_over: HashSet::new(),
        })
    }

    /// Trouble with one card is that card's reason to wait, and never stops the others.
    pub fn plan(&mut self, card: &'a Card) -> Plan {
        self.try_plan(card).unwrap_or_else(|error| {
            Plan::Wait(match card.dir.is_dir() {
                true => Wait { reason: format!("{error:#}"), until: Until::CardFixed },
                // Its files were not found as it had moved since it was read.
                false => Wait { reason: "it has just left pending/".into(), until: Until::OtherCard },
            })
        })
    }

    fn try_plan(&mut self, card: &'a Card) -> Result<Plan> {
        if let Some(problem) = card.problem.clone().or_else(|| card.quarantine()) {
            anyhow::bail!("{problem}");
        }
        if let Some(wait) = self.unmet_dependency(card)? {
            return Ok(Plan::Wait(wait));
        }
        self.check_card(card)?;
        let plan = self.choose(card);
        if self.template_specs.is_none() {
            self.template_specs = Some(self.factory.board.template_specs()?);
        }
        if card.task(self.template_specs.as_deref().unwrap_or_default())?.is_empty() {
            let is_mock = matches!(&plan, Plan::Start(adapter) if adapter.provider == MOCK && adapter.program.is_none());
            let advice =
                format!("it has no task yet; write one in spec.md, as with `bop edit {}`", typed(&card.id));
            anyhow::ensure!(is_mock && !card.spec()?.trim().is_empty(), advice);
        }
        Ok(self.halt.clone().map_or(plan, Plan::Wait))
    }

    fn check_card(&self, card: &Card) -> Result<()> {
        let (index, branch) = (self.index, card.branch());
        let merged = || index.is_merged(&card.id).map(|merged| merged.then(|| "merged/".to_owned()));
        let twin = index.with_id(&card.id).find(|other| other.dir != card.dir && other.dir.is_dir());
        if let Some(place) = twin.map_or_else(merged, |twin| Ok(Some(twin.dir.display().to_string())))? {
            anyhow::bail!(
                "duplicate id: {:?} is also the id of a card in {place}; give this one another",
                card.id
            );
        }
        anyhow::ensure!(card.meta.poker_round.is_none(), "a round of planning poker is on");
        if let Some(next) = index.successor(card) {
            anyhow::bail!("its job has gone on in {}; move this card back to done/", next.id);
        }
        anyhow::ensure!(names::is_branch(&branch), "worktree_branch: {branch:?} is not a valid branch name");
        anyhow::ensure!(
            branch != self.factory.repo.target,
            "worktree_branch may not be the target branch, {branch}"
        );
        // A copy of a card has its original's branch. Whichever is not named after it must give way.
        if let Some(other) = index.jobs_on(&branch).find(|&job| job != card.job())
            && card.meta.runs.is_empty()
            && card.meta.job.is_none()
            && branch != names::default_branch(card.job())
        {
            anyhow::bail!("the job {other} has the same worktree_branch, {branch}; give this one another");
        }
        card.meta.chain()[card.meta.stage_index()..]
            .iter()
            .try_for_each(|stage| self.factory.board.stage_instructions(stage).map(drop))
    }

    fn unmet_dependency(&mut self, card: &'a Card) -> Result<Option<Wait>> {
        // A job's later cards carry its `depends_on`, which was met, so they wait only for what was added since.
        let index = self.index;
        let needed = card
            .meta
            .depends_on
            .iter()
            .filter(|id| card.job() == card.id || index.with_id(id).next().is_some());
        let mut unmerged = Vec::new();
        for id in needed.clone() {
            match self.index.with_id(id).next().map(|other| self.index.latest(other)) {
                Some(other) if other.state == State::Failed => {
                    return Ok(wait(
                        Until::CardFixed,
                        format!("blocked by {id}, which failed; `bop retry {}` lets both go on", typed(id)),
                    ));
                }
                Some(_) => unmerged.push(id),
                None if self.index.is_merged(id)? || self.is_merged_and_renamed(id)? => {}
                None => {
                    return Ok(wait(
                        Until::CardFixed,
                        format!("it depends on {id:?}, and no card has that id"),
                    ));
                }
            }
        }
        if !unmerged.is_empty() {
            return Ok(match self.cycle_from(card) {
                Some(cycle) => wait(
                    Until::CardFixed,
                    format!("dependency cycle: {cycle}; take one of these out of depends_on"),
                ),
                None => wait(Until::OtherCard, format!("waiting for {} to merge", some_of(&unmerged))),
            });
        }
        for id in needed {
            let Some(merged) = self.factory.board.card_named(id, &[State::Merged])? else { continue };
            let (repo, git) = (&self.factory.repo, &self.git);
            let Some(commit) = &merged.meta.landed_commit else { continue };
            // A rebase of the target gives the landing another commit.
            if !repo.has_on_target(git, commit)? && repo.landing_of(git, merged.job(), None)?.is_none() {
                let reason = format!(
                    "it depends on {id}, whose commit {} is no longer on {}; bring that back, or take it out of depends_on",
                    short(commit),
                    repo.target
                );
                return Ok(wait(Until::CardFixed, reason));
            }
        }
        Ok(None)
    }

    fn is_merged_and_renamed(&mut self, id: &str) -> Result<bool> {
        if self.renamed.is_none() {
            self.renamed = Some(self.factory.board.renamed_cards(&[State::Merged])?);
        }
        Ok(self.renamed.iter().flatten().any(|card| card.id == id))
    }

    /// The cycle that `card`'s dependencies run into, if any. Each job is walked once for all cards.
    fn cycle_from(&mut self, card: &'a Card) -> Option<String> {
        let mut path = vec![(card.id.as_str(), card.meta.depends_on.iter())];
        let mut on_path = HashSet::from([card.id.as_str()]);
        while let Some((id, needs)) = path.last_mut() {
            let Some(next) = needs.next() else {
                on_path.remove(*id);
                self.acyclic.insert(id);
                path.pop();
                continue;
            };
            let closed = on_path.contains(next.as_str()).then(|| {
                let ring: Vec<_> = path.iter().map(|(id, _)| *id).skip_while(|id| id != next).collect();
                format!(
                    "{}{} → {next}",
                    ring[..ring.len().min(8)].join(" → "),
                    if ring.len() > 8 { " → …" } else { "" }
                )
            });
            if let Some(cycle) = closed.or_else(|| self.cycles.get(next.as_str()).cloned()) {
                self.cycles.extend(path.iter().map(|(id, _)| (*id, cycle.clone())));
                return Some(cycle);
            }
            let waiting = self.index.with_id(next).find(|other| other.state == State::Pending);
            if let Some(other) = waiting.filter(|_| !self.acyclic.contains(next.as_str())) {
                on_path.insert(next);
                path.push((next, other.meta.depends_on.iter()));
            }
        }
        None
    }

    /// The first provider of the card's chain that can serve now.
    fn choose(&mut self, card: &Card) -> Plan {
        let (factory, model) = (self.factory, card.meta.stage_models.get(card.meta.stage()));
        let chain = providers::chain(factory, &card.meta);
        // Nobody chose the stock list, and nobody has all of it installed.
        let is_stock = chain == Config::default().default_providers;
        let (mut reasons, mut unusable, mut resumes) = (Vec::new(), Vec::new(), None::<Timestamp>);
        for name in chain {
            let resolve = || Adapter::resolve(factory, name, model.map(String::as_str));
            match self.adapters.entry((name.to_owned(), model.cloned())).or_insert_with(resolve) {
                Err(why) => unusable.push(why.clone()),
                Ok(adapter) => match self.rests.of(adapter.resting()) {
                    None => {
                        self.passed_over
                            .extend(unusable.into_iter().filter(|_| !is_stock).map(|why| why.reason));
                        return Plan::Start(adapter.clone());
                    }
                    Some(rest) => {
                        resumes = resumes.into_iter().chain((!rest.needs_user).then_some(rest.until)).min();
                        reasons.push(rest.describe());
                    }
                },
            }
        }
        if is_stock {
            let count = unusable.len();
            unusable.retain(|why| !why.is_absent);
            reasons.extend(
                (unusable.len() < count && resumes.is_none())
                    .then(|| "no other agent is on PATH, such as claude or codex".into()),
            );
        }
        reasons.extend(unusable.into_iter().map(|why| why.reason));
        if reasons.is_empty() {
            reasons.push("it names no provider, and default_providers in config.toml is empty".into());
        }
        Plan::Wait(Wait { reason: reasons.join("; "), until: resumes.map_or(Until::BoardFixed, Until::Time) })
    }
}
