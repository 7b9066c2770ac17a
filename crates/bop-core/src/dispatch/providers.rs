//! Which adapter a provider's name stands for, and which providers are resting.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::board::Board;
use crate::confinement::Confinement;
use crate::disk::{self, Flock};
use crate::factory::Factory;
use crate::format::config::Executor;
use crate::format::meta::Meta;
use crate::format::report::{EXIT_LIMITED, Report};
use crate::format::{self, local_time};
use crate::process;

/// The built-in adapter that runs no agent and spends nothing.
pub const MOCK: &str = "mock";

const FIRST_COOLDOWN_SECONDS: i64 = 60;
const LONGEST_COOLDOWN_SECONDS: i64 = 3600;
/// Only trying shows that the user has logged in again, so that is tried sooner.
const LONGEST_WAIT_FOR_USER_SECONDS: i64 = 600;

/// A provider, ready to be started for one stage.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Adapter {
    pub provider: String,
    pub model: Option<String>,
    /// `None` for a built-in adapter.
    pub program: Option<PathBuf>,
    pub rate_limit_exit: u8,
    pub env: BTreeMap<String, String>,
}

/// Why a provider cannot be used, and how to put that right.
#[derive(Clone, Debug)]
pub struct Unusable {
    pub reason: String,
    /// Whether it is a built-in provider whose agent is not installed.
    pub is_absent: bool,
}

/// The providers of a card's current stage, in the order that they are tried.
pub fn chain<'a>(factory: &'a Factory, meta: &'a Meta) -> Vec<&'a str> {
    let own: Vec<_> =
        meta.stage_providers.get(meta.stage()).into_iter().chain(&meta.provider_chain).collect();
    let mut chain = Vec::new();
    for name in if own.is_empty() { factory.settings.config.default_providers.iter().collect() } else { own }
    {
        chain.extend((!chain.contains(&name.as_str())).then_some(name.as_str()));
    }
    chain
}

impl Adapter {
    /// Under this name the cluster rests when it will not run pods.
    pub fn cluster() -> Self {
        Self { provider: "kubernetes".into(), ..Self::default() }
    }

    /// A run in a cluster looks for the program when it gets there.
    pub fn resolve(factory: &Factory, name: &str, model: Option<&str>) -> Result<Self, Unusable> {
        let machine = &factory.machine;
        let entry = factory.settings.providers.providers.get(name).cloned().unwrap_or_default();
        let unusable = |reason| Unusable { reason, is_absent: false };
        let is_here = factory.settings.config.executor == Executor::Local;
        let mut adapter = Self {
            provider: name.to_owned(),
            model: model.map(String::from),
            program: None,
            rate_limit_exit: EXIT_LIMITED,
            env: entry.env,
        };
        let search_path = adapter.env.get("PATH").map(Into::into).or(std::env::var_os("PATH"));
        let find = |program: &Path| match is_here {
            true => which::which_in(program, search_path.as_ref(), &factory.repo.at.root).ok(),
            false => Some(program.to_owned()),
        };
        let check_interpreter = |program: &Path| {
            let why = process::unrunnable(program, search_path.as_ref()).filter(|_| is_here);
            why.map_or(Ok(()), |why| Err(unusable(format!("{name} {why}"))))
        };
        if let Some(command) = entry.command {
            let path = machine.resolve(&factory.repo.at.root, &command);
            let program = find(&path).or_else(|| find(&command)).ok_or_else(|| {
                let cause = if path.is_file() {
                    "is not executable; run `chmod +x` on it"
                } else {
                    "is not there; correct providers.json"
                };
                unusable(format!("{name}'s command {} {cause}", path.display()))
            })?;
            check_interpreter(&program)?;
            adapter.program = Some(program);
            adapter.rate_limit_exit = entry.rate_limit_exit.unwrap_or(EXIT_LIMITED);
            return Ok(adapter);
        }
        let builtin = machine.builtin(name).ok_or_else(|| {
            unusable(format!("{name} is no built-in provider, and providers.json gives it no command"))
        })?;
        if let Some(program) = builtin.program {
            let reason = format!("{name} is not installed (`{program}` is not on PATH)");
            check_interpreter(&find(program.as_ref()).ok_or(Unusable { reason, is_absent: true })?)?;
        }
        if let (Confinement::Missing(advice), true) = (&factory.confinement, is_here && name != MOCK) {
            return Err(unusable(format!(
                "{name} will not be run unconfined: {advice}, or set `enabled = false` under `[sandbox]` in config.toml"
            )));
        }
        adapter.model = adapter.model.filter(|model| (builtin.serves)(model));
        Ok(adapter)
    }
}

/// A provider that is not to be tried for a while.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rest {
    pub provider: String,
    /// When the user is needed, the fault may be this model's alone. A limit holds for all models.
    pub model: Option<String>,
    pub needs_user: bool,
    pub reason: String,
    pub until: Timestamp,
    /// How many rests in a row it has taken.
    strikes: u32,
}

impl Rest {
    fn covers(&self, adapter: &Adapter) -> bool {
        self.provider == adapter.provider && (!self.needs_user || self.model == adapter.model)
    }

    fn is_of(&self, adapters: &[&Adapter]) -> bool {
        adapters.iter().any(|adapter| adapter.provider == self.provider)
    }

    pub fn describe(&self) -> String {
        match self.needs_user {
            true => format!("{} needs you: {}", self.provider, self.reason),
            false => format!(
                "{} is cooling down until {} ({})",
                self.provider,
                local_time(self.until),
                self.reason
            ),
        }
    }
}

/// The board's cooldowns. One that has ended is kept until the provider serves again, to time the next.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Rests(Vec<Rest>);

impl Rests {
    const FILE: &str = "cooldowns.json";

    pub fn read(board: &Board) -> Self {
        // Losing them costs one more try of each provider, which is no reason to stop the board.
        disk::read_cache(&board.state_path(Self::FILE)).unwrap_or_default()
    }

    pub fn change<T>(board: &Board, change: impl FnOnce(&mut Self) -> T) -> Result<T> {
        let path = board.prepare_state(Self::FILE)?;
        let _turn = Flock::wait(&board.state_path(""))?;
        let mut rests = Self::read(board);
        let before = disk::json(&rests)?;
        let result = change(&mut rests);
        if disk::json(&rests)? != before {
            disk::write(&path, disk::json(&rests)?)?;
        }
        Ok(result)
    }

    /// The rests that have not ended.
    pub fn current(&self) -> impl Iterator<Item = &Rest> {
        self.0.iter().filter(|rest| rest.until > format::now())
    }

    pub fn of(&self, adapter: &Adapter) -> Option<&Rest> {
        self.current().filter(|rest| rest.covers(adapter)).max_by_key(|rest| rest.until)
    }

    /// Rests a provider that could not serve. Returns the rest if the user is needed and has not been told.
    pub fn strike(
        &mut self,
        adapter: &Adapter,
        report: &Report,
        reason: &str,
        now: Timestamp,
    ) -> Option<Rest> {
        let needs_user = report.needs_user == Some(true);
        let told = self.0.iter().any(|rest| rest.provider == adapter.provider && rest.needs_user);
        let last = self
            .0
            .iter()
            .position(|rest| rest.covers(adapter) && rest.needs_user == needs_user)
            .map(|at| self.0.remove(at));
        // Runs that were under way together meet the same limit, which counts once.
        let ongoing = last.as_ref().map(|rest| rest.until).filter(|&until| until > now);
        let strikes = last.map_or(0, |rest| rest.strikes) + u32::from(ongoing.is_none());
        let longest = if needs_user { LONGEST_WAIT_FOR_USER_SECONDS } else { LONGEST_COOLDOWN_SECONDS };
        let backoff = SignedDuration::from_secs(
            (FIRST_COOLDOWN_SECONDS << strikes.saturating_sub(1).min(10)).min(longest),
        );
        // A reset that has only just passed was rounded, or is by another clock. One long past says nothing.
        let given =
            report.retry_at.filter(|&at| at > now || (strikes == 1 && now.duration_since(at).as_secs() < 60));
        let until =
            given.map(|at| at.max(now + SignedDuration::from_secs(1))).or(ongoing).unwrap_or(now + backoff);
        let model = adapter.model.clone().filter(|_| needs_user);
        let rest = Rest {
            provider: adapter.provider.clone(),
            model,
            needs_user,
            reason: reason.into(),
            until,
            strikes,
        };
        self.0.push(rest.clone());
        (needs_user && !told).then_some(rest)
    }

    /// Forgets the ended rests of providers that have served, whatever the model, so that the next is told of.
    pub fn served(&mut self, adapters: &[&Adapter]) {
        self.0.retain(|rest| !rest.is_of(adapters) || rest.until > format::now());
    }

    pub fn knows(&self, adapters: &[&Adapter]) -> bool {
        self.0.iter().any(|rest| rest.is_of(adapters))
    }

    /// Lets providers that needed the user be tried again, as the user has just acted.
    pub fn user_is_back(board: &Board) -> Result<()> {
        Self::change(board, |rests| rests.end(|rest| rest.needs_user))
    }

    /// Ends the rests that `is_over` picks.
    pub(crate) fn end(&mut self, is_over: impl Fn(&Rest) -> bool) {
        self.0
            .iter_mut()
            .filter(|rest| is_over(rest))
            .for_each(|rest| rest.until = rest.until.min(format::now()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn adapter(model: &str) -> Adapter {
        Adapter { provider: "p".into(), model: Some(model.into()), ..Adapter::default() }
    }

    #[test]
    fn a_cooldown_doubles_up_to_an_hour_and_counts_runs_that_failed_together_once() {
        let (mut rests, mut now) = (Rests::default(), Timestamp::UNIX_EPOCH);
        for seconds in [60, 120, 240, 480, 960, 1920, 3600, 3600] {
            for model in ["a", "b", "a"] {
                assert!(rests.strike(&adapter(model), &Report::default(), "limit", now).is_none());
            }
            assert_eq!(
                rests.0.iter().map(|rest| rest.until.duration_since(now).as_secs()).collect::<Vec<_>>(),
                [seconds]
            );
            now = rests.0[0].until;
        }
    }

    #[test]
    fn a_reset_time_that_keeps_being_in_the_past_does_not_cause_a_busy_loop() {
        let (mut rests, now) = (Rests::default(), format::now());
        let report = Report { retry_at: Some(now), ..Report::default() };
        rests.strike(&adapter("a"), &report, "limit", now);
        let later = rests.0[0].until;
        rests.strike(&adapter("a"), &report, "limit", later);
        assert_eq!(rests.0[0].until.duration_since(later).as_secs(), 120);
    }

    #[test]
    fn a_model_that_needs_the_user_rests_alone_and_is_reported_once() {
        let (mut rests, report) = (Rests::default(), Report { needs_user: Some(true), ..Report::default() });
        assert!(rests.strike(&adapter("typo"), &report, "no such model", format::now()).is_some());
        assert!(rests.of(&adapter("typo")).is_some() && rests.of(&adapter("good")).is_none());
        rests.end(|rest| rest.needs_user);
        assert!(rests.of(&adapter("typo")).is_none());
        assert!(rests.strike(&adapter("typo"), &report, "no such model", format::now()).is_none());
    }
}
