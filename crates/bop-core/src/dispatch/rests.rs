//! What is not to be tried for a while: a provider or, under a name of its own, something that every run needs.

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::board::Board;
use crate::disk;
use crate::format::report::Report;
use crate::format::{self, local_time};

/// It rests when it will not run pods.
pub const CLUSTER: Resting = ("kubernetes", None);
/// It rests when it fails where it has worked before.
pub const SETUP: Resting = ("set-up", None);

const FIRST_COOLDOWN_SECONDS: i64 = 60;
const LONGEST_COOLDOWN_SECONDS: i64 = 3600;
/// Only trying shows that the user has logged in again, so that is tried sooner.
const LONGEST_WAIT_FOR_USER_SECONDS: i64 = 600;

/// A provider, and the model that it is asked for.
pub type Resting<'a> = (&'a str, Option<&'a str>);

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
    pub fn covers(&self, (provider, model): Resting) -> bool {
        self.provider == provider && (!self.needs_user || self.model.as_deref() == model)
    }

    fn is_of(&self, some: &[Resting]) -> bool {
        some.iter().any(|(provider, _)| *provider == self.provider)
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
        board.change_state(Self::FILE, change)
    }

    /// The rests that have not ended.
    pub fn current(&self) -> impl Iterator<Item = &Rest> {
        self.0.iter().filter(|rest| rest.until > format::now())
    }

    pub fn of(&self, who: Resting) -> Option<&Rest> {
        self.current().filter(|rest| rest.covers(who)).max_by_key(|rest| rest.until)
    }

    /// Whether it has sat out this many cooldowns in a row.
    pub fn has_taken(&self, who: Resting, cooldowns: u32) -> bool {
        let ended = |rest: &Rest| rest.strikes.saturating_sub((rest.until > format::now()).into());
        self.0.iter().any(|rest| rest.covers(who) && !rest.needs_user && ended(rest) >= cooldowns)
    }

    /// Rests a provider that could not serve. Returns the rest if the user is needed and has not been told.
    pub fn strike(
        &mut self,
        who @ (provider, model): Resting,
        report: &Report,
        reason: &str,
        now: Timestamp,
    ) -> Option<Rest> {
        let needs_user = report.needs_user == Some(true);
        let told = self.0.iter().any(|rest| rest.provider == provider && rest.needs_user);
        let last = self
            .0
            .iter()
            .position(|rest| rest.covers(who) && rest.needs_user == needs_user)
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
        let rest = Rest {
            provider: provider.into(),
            model: model.filter(|_| needs_user).map(String::from),
            needs_user,
            reason: reason.into(),
            until,
            strikes,
        };
        self.0.push(rest.clone());
        (needs_user && !told).then_some(rest)
    }

    /// Forgets the ended rests of those that have served, whatever the model, so that the next is told of.
    pub fn served(board: &Board, some: &[Resting]) -> Result<()> {
        // Most runs find none, and need no lock.
        if !Self::read(board).0.iter().any(|rest| rest.is_of(some)) {
            return Ok(());
        }
        Self::change(board, |rests| rests.0.retain(|rest| !rest.is_of(some) || rest.until > format::now()))
    }

    pub fn forget(&mut self, who: Resting) {
        self.0.retain(|rest| !rest.is_of(&[who]));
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

    fn asking(model: &str) -> Resting<'_> {
        ("p", Some(model))
    }

    #[test]
    fn a_cooldown_doubles_up_to_an_hour_and_counts_runs_that_failed_together_once() {
        let (mut rests, mut now) = (Rests::default(), Timestamp::UNIX_EPOCH);
        for seconds in [60, 120, 240, 480, 960, 1920, 3600, 3600] {
            for model in ["a", "b", "a"] {
                assert!(rests.strike(asking(model), &Report::default(), "limit", now).is_none());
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
        rests.strike(asking("a"), &report, "limit", now);
        let later = rests.0[0].until;
        rests.strike(asking("a"), &report, "limit", later);
        assert_eq!(rests.0[0].until.duration_since(later).as_secs(), 120);
    }

    #[test]
    fn a_model_that_needs_the_user_rests_alone_and_is_reported_once() {
        let (mut rests, report) = (Rests::default(), Report { needs_user: Some(true), ..Report::default() });
        assert!(rests.strike(asking("typo"), &report, "no such model", format::now()).is_some());
        assert!(rests.of(asking("typo")).is_some() && rests.of(asking("good")).is_none());
        rests.end(|rest| rest.needs_user);
        assert!(rests.of(asking("typo")).is_none());
        assert!(rests.strike(asking("typo"), &report, "no such model", format::now()).is_none());
    }
}
