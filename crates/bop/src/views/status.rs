//! The whole board at a glance.

use std::collections::BTreeMap;

use anyhow::Result;
use bop_core::board::index::Index;
use bop_core::board::journal::{self, Landing, Today, Usage};
use bop_core::board::service::Service;
use bop_core::board::{Board, State};
use bop_core::dispatch::rests::{Rest, Rests};
use bop_core::format;
use jiff::SignedDuration;
use serde::Serialize;

use super::overview::{self, Row};

pub const MAX_LANDINGS: usize = 200;

pub type Counts = BTreeMap<State, usize>;

#[derive(Serialize)]
pub struct Status {
    /// Cards in each state's folders.
    pub counts: Counts,
    pub teams: BTreeMap<String, Counts>,
    /// The pid of each service that is running.
    pub services: BTreeMap<&'static str, Option<u32>>,
    pub jobs: Vec<Job>,
    /// In the last 24 hours, newest first.
    pub landed: Vec<Landing>,
    pub cooldowns: Vec<Rest>,
    pub today: Usage,
    pub warnings: Vec<String>,
}

/// A job that is not merged, by its newest card.
#[derive(Serialize)]
pub struct Job {
    #[serde(flatten)]
    pub row: Row,
    pub usage: Usage,
}

impl Status {
    pub fn read(board: &Board) -> Result<Self> {
        let index = Index::read(board)?;
        let none = || Counts::from(State::ALL.map(|state| (state, 0)));
        let (mut counts, mut teams) = (none(), BTreeMap::new());
        let merged = index.count_merged()?.iter().map(|(team, &cards)| (team, State::Merged, cards));
        for (team, state, cards) in merged.chain(index.all().map(|card| (&card.team, card.state, 1))) {
            *counts.entry(state).or_default() += cards;
            if let Some(team) = team.clone().filter(|_| cards > 0) {
                *teams.entry(team).or_insert_with(none).entry(state).or_default() += cards;
            }
        }
        let rows = overview::rows(&index, overview::live_jobs(&index))?;
        let job = |row: Row| Job { usage: overview::job_usage(&index, &row.job), row };
        let pid = |service: Service| Ok((service.name(), service.owner(board)?.map(|owner| owner.pid)));
        let mut warnings =
            board.settings().map_or_else(|error| vec![format!("{error:#}")], |settings| settings.warnings);
        warnings.extend(board.strays()?);
        Ok(Self {
            counts,
            teams,
            services: Service::ALL.into_iter().map(pid).collect::<Result<_>>()?,
            jobs: rows.into_iter().map(job).collect(),
            landed: journal::landings(board, format::now() - SignedDuration::from_hours(24), MAX_LANDINGS)?,
            cooldowns: Rests::read(board).current().cloned().collect(),
            today: Today::new(board).usage(board)?,
            warnings,
        })
    }
}
