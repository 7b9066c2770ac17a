//! The board as the user thinks of it: jobs, and why each is where it is. Every view starts here.

use std::cmp::Reverse;
use std::collections::HashSet;

use anyhow::Result;
use bop_core::board::card::{Card, NEEDS_APPROVAL};
use bop_core::board::index::Index;
use bop_core::board::journal::{self, Today, Usage};
use bop_core::board::service::Service;
use bop_core::board::{Board, State, job, poker, trouble};
use bop_core::dispatch::plan::{Plan, Planner, Until, Wait};
use bop_core::dispatch::{cluster, lease};
use bop_core::factory::Factory;
use bop_core::format::meta::Subtask;
use bop_core::gate;
use jiff::Timestamp;
use serde::Serialize;

use self::Reason::{NeedsUser, Waits};
use crate::{machine, ui};

/// Asking each of a large archive's folders for its age would take longer than a view may.
const MAX_DATED: usize = 3000;

/// For more cards than this, listing `merged/` once is quicker than looking for each id there.
const MAX_LOOKED_UP: usize = 200;

pub const UNCHECKED: &str = "unchecked: it had no checks";

/// One card, as `list` and `status` print it.
#[derive(Clone, Debug, Serialize)]
pub struct Row {
    pub id: String,
    pub state: State,
    /// Why the card is not moving, or why it failed.
    pub reason: Option<String>,
    pub needs_user: bool,
    pub job: String,
    pub team: Option<String>,
    pub stage: String,
    pub title: String,
    pub glyph: Option<String>,
    pub labels: Vec<String>,
    pub subtasks: Vec<Subtask>,
    pub progress: Option<f64>,
    pub poker_round: Option<String>,
    /// Of the card's last run.
    pub provider: Option<String>,
    pub started_at: Option<Timestamp>,
    pub landed_commit: Option<String>,
    pub unchecked: bool,
    /// Whether no card follows this one, so that it stands for its job.
    #[serde(skip)]
    pub is_latest: bool,
}

/// Why a card is not moving.
enum Reason {
    /// It will move by itself.
    Waits(String),
    NeedsUser(String),
}

impl Row {
    fn new(card: &Card, reason: Option<Reason>) -> Self {
        let (meta, run) = (&card.meta, card.meta.runs.last());
        let (reason, needs_user) = match (&card.problem, reason) {
            (Some(problem), _) => (Some(problem.clone()), card.state != State::Merged),
            (None, Some(NeedsUser(reason))) => (Some(reason), true),
            (None, Some(Waits(reason))) => (Some(reason), false),
            (None, None) => (None, false),
        };
        Self {
            id: card.id.clone(),
            state: card.state,
            needs_user,
            reason,
            job: card.job().to_owned(),
            team: card.team.clone(),
            stage: meta.stage().to_owned(),
            title: job::title(card),
            glyph: meta.glyph.clone(),
            labels: meta.labels.iter().map(|label| label.name().to_owned()).collect(),
            subtasks: meta.subtasks.clone(),
            progress: meta.progress,
            poker_round: meta.poker_round.clone(),
            provider: run.map(|run| run.provider.clone()),
            started_at: run.and_then(|run| run.started_at),
            landed_commit: meta.landed_commit.clone(),
            unchecked: meta.unchecked,
            is_latest: meta.next.is_none(),
        }
    }

    /// The command with which the user can step in.
    pub fn action(&self) -> Option<&'static str> {
        match self.state {
            State::Failed => Some("retry"),
            State::Running => Some("kill"),
            State::Pending | State::Done => {
                self.reason.as_ref().filter(|reason| reason.starts_with(NEEDS_APPROVAL)).map(|_| "approve")
            }
            State::Merged => None,
        }
    }

    pub fn of_merged(card: &Card) -> Self {
        Self::new(card, card.meta.unchecked.then(|| Waits(UNCHECKED.into())))
    }
}

/// Rows for `cards`, which are in `index`.
pub fn rows<'a>(index: &'a Index, cards: impl IntoIterator<Item = &'a Card>) -> Result<Vec<Row>> {
    let cards: Vec<_> = cards.into_iter().collect();
    let board = &index.board;
    if cards.len() > MAX_LOOKED_UP {
        index.count_merged()?;
    }
    // Opening the repository costs more than all the rest, and only cards that wait need it.
    let waits = cards.iter().any(|card| matches!(card.state, State::Pending | State::Done));
    let factory = waits.then(|| Factory::open(board, &machine()?)).transpose();
    let planner = match &factory {
        Ok(Some(factory)) => Ok(Some(Planner::new(factory, index, &mut Today::new(board))?)),
        Ok(None) => Ok(None),
        Err(error) => Err(format!("{error:#}")),
    };
    let [dispatcher, gate] = Service::ALL.map(|service| service.owner(board));
    let mut explainer =
        Explainer { index, planner, dispatching: dispatcher?.is_some(), gating: gate?.is_some() };
    let row = |card| {
        let is_latest = is_latest(index, card);
        Ok(Row { is_latest, ..Row::new(card, explainer.reason(card)?) })
    };
    cards.into_iter().map(row).collect()
}

struct Explainer<'a> {
    index: &'a Index,
    /// There is none if no card waits. The error is what keeps the whole board from working.
    planner: Result<Option<Planner<'a>>, String>,
    dispatching: bool,
    gating: bool,
}

impl<'a> Explainer<'a> {
    fn reason(&mut self, card: &'a Card) -> Result<Option<Reason>> {
        if card.state == State::Failed {
            return Ok(Some(NeedsUser(
                card.meta.failure_reason.clone().unwrap_or("no reason was recorded".into()),
            )));
        }
        if let Some(trouble) = trouble::of(&self.index.board, card) {
            return Ok(Some(NeedsUser(trouble)));
        }
        Ok(if card.state == State::Running {
            self.running(card)?.map(Waits)
        } else {
            Some(self.waiting(card))
        })
    }

    fn running(&self, card: &Card) -> Result<Option<String>> {
        Ok(match lease::live(card)? {
            Some(_) => cluster::waits_for(card),
            None if self.dispatching => Some("its runner is gone; its work is being saved".into()),
            None => Some("its runner is gone; `bop run` saves its work and starts it again".into()),
        })
    }

    fn waiting(&mut self, card: &'a Card) -> Reason {
        if let Some(next) = self.index.successor(card).filter(|_| card.state == State::Done) {
            return Waits(format!("its job goes on in {}", next.id));
        }
        if let Some(reason) = card.quarantine().or(self.planner.as_ref().err().cloned()) {
            return NeedsUser(reason);
        }
        if card.state != State::Pending {
            let approval =
                || gate::awaits_approval(card, None, None).filter(|_| card.meta.next_stage().is_none());
            let hold = card.meta.hold_reason.clone().or_else(approval);
            return hold
                .map_or_else(|| turn(Service::MergeGate, self.gating, "at the merge gate"), NeedsUser);
        }
        if card.meta.poker_round.is_some() {
            return NeedsUser(in_poker(card));
        }
        match self.planner.iter_mut().flatten().next().map(|planner| planner.plan(card)) {
            Some(Plan::Wait(Wait { reason, until: Until::CardFixed | Until::BoardFixed })) => {
                NeedsUser(reason)
            }
            Some(Plan::Wait(Wait { reason, .. })) => Waits(reason),
            _ => turn(Service::Dispatcher, self.dispatching, "waiting for a free worker"),
        }
    }
}

fn turn(service: Service, is_running: bool, busy: &str) -> Reason {
    Waits(if is_running {
        busy.into()
    } else {
        format!("waiting for the {service}, which is not running; `bop run` starts it")
    })
}

fn in_poker(card: &Card) -> String {
    let (estimates, id) = (card.meta.estimates.len(), ui::typed(card.job()));
    let step = match poker::is_revealed(&card.meta) {
        true if poker::has_joker(&card.meta) => format!("open {id}"),
        true => format!("consensus {id} --glyph CARD"),
        false if estimates == 0 => format!("submit {id}"),
        false => format!("reveal {id}"),
    };
    format!("in planning poker, with {}; next is `bop poker {step}`", ui::count(estimates, "estimate"))
}

fn is_latest(index: &Index, card: &Card) -> bool {
    card.state != State::Done || index.successor(card).is_none()
}

/// The newest card of each job that is not merged.
pub fn live_jobs(index: &Index) -> impl Iterator<Item = &Card> {
    index.all().filter(|card| is_latest(index, card))
}

/// What a live job has used, over all its cards.
pub fn job_usage(index: &Index, job: &str) -> Usage {
    usage(index.with_id(job).take(1).flat_map(|first| index.chain(first)))
}

pub fn usage<'a>(cards: impl IntoIterator<Item = &'a Card>) -> Usage {
    Usage::of(cards.into_iter().flat_map(|card| &card.meta.runs).filter(|run| run.outcome.is_some()))
}

/// The cards of the `limit` jobs that merged last, newest job first.
///
/// The journal names them. Where it knows too few, the folders' ages tell, and of a very large archive that
/// is those of a sample.
pub fn merged_jobs(board: &Board, limit: usize) -> Result<Vec<Vec<Card>>> {
    let mut known = Vec::new();
    for landing in journal::landings(board, Timestamp::MIN, limit)? {
        known.extend(board.card_named(&landing.id, &[State::Merged])?);
    }
    let mut dated = Vec::new();
    if known.len() < limit {
        for dir in board.folders(&[State::Merged], MAX_DATED.max(limit.saturating_mul(4)))? {
            dated.extend(dir.metadata().and_then(|folder| folder.modified()).map(|age| Reverse((age, dir))));
        }
    }
    dated.sort();
    let mut seen = HashSet::new();
    let cards = known.into_iter().chain(dated.iter().filter_map(|Reverse((_, dir))| Card::read(board, dir)));
    let jobs = cards.filter(|card| seen.insert(card.job().to_owned()));
    jobs.take(limit).map(|card| job_of(board, card)).collect()
}

/// All cards of `card`'s job, first to last.
pub fn job_of(board: &Board, card: Card) -> Result<Vec<Card>> {
    let is_alone = card.meta.next.is_none() && card.job() == card.id;
    if is_alone { Ok(vec![card]) } else { job::cards(board, &card.id) }
}
