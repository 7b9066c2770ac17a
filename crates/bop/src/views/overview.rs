//! The board as the user thinks of it: jobs, and why each is where it is. Every view starts here.

use std::cmp::Reverse;
use std::collections::HashSet;

use anyhow::Result;
use bop_core::board::card::{Card, NEEDS_APPROVAL};
use bop_core::board::index::Index;
use bop_core::board::journal::{self, Today, Usage};
use bop_core::board::service::Service;
use bop_core::board::{Board, State, job, poker, trouble};
use bop_core::dispatch::plan::{Plan, Planner, Until};
use bop_core::dispatch::{cluster, lease};
use bop_core::factory::Factory;
use bop_core::format::meta::Subtask;
use bop_core::gate;
use jiff::Timestamp;
use serde::Serialize;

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

/// A reason, and whether it takes the user to remove it.
type Reason = Option<(String, bool)>;

impl Row {
    fn new(card: &Card, reason: Reason) -> Self {
        let (meta, run) = (&card.meta, card.meta.runs.last());
        let reason = card.problem.clone().map(|problem| (problem, card.state != State::Merged)).or(reason);
        Self {
            id: card.id.clone(),
            state: card.state,
            needs_user: reason.as_ref().is_some_and(|(_, needs_user)| *needs_user),
            reason: reason.map(|(reason, _)| reason),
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
        Self::new(card, card.meta.unchecked.then(|| (UNCHECKED.into(), false)))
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
    let trouble = factory.as_ref().err().map(|error| format!("{error:#}"));
    let factory = factory.unwrap_or_default();
    let planner = factory.as_ref().map(|factory| Planner::new(factory, index, &mut Today::new(board)));
    let mut planner = planner.transpose()?;
    let [dispatcher, merge_gate] = Service::ALL.map(|service| service.owner(board));
    let (dispatching, gating) = (dispatcher?.is_some(), merge_gate?.is_some());
    let turn = |on: bool, busy: &str, service: Service| match on {
        true => Some((busy.to_owned(), false)),
        false => {
            Some((format!("waiting for the {service}, which is not running; `bop run` starts it"), false))
        }
    };

    let mut rows = Vec::new();
    for card in cards {
        let successor = index.successor(card).filter(|_| card.state == State::Done);
        let own_trouble = trouble::of(board, card).filter(|_| card.state != State::Failed);
        let reason = match card.state {
            _ if own_trouble.is_some() => own_trouble.map(|trouble| (trouble, true)),
            State::Failed => {
                Some((card.meta.failure_reason.clone().unwrap_or("no reason was recorded".into()), true))
            }
            State::Running if lease::live(card)?.is_some() => {
                cluster::waits_for(card).map(|reason| (reason, false))
            }
            State::Running if dispatching => {
                Some(("its runner is gone; its work is being saved".into(), false))
            }
            State::Running => {
                Some(("its runner is gone; `bop run` saves its work and starts it again".into(), false))
            }
            _ if successor.is_some() => {
                successor.map(|next| (format!("its job goes on in {}", next.id), false))
            }
            _ if card.meta.quarantined => card.quarantine().map(|reason| (reason, true)),
            _ if trouble.is_some() => trouble.clone().map(|trouble| (trouble, true)),
            State::Pending if card.meta.poker_round.is_some() => {
                let step = match card.meta.estimates.len() {
                    _ if poker::is_revealed(&card.meta) => "consensus",
                    0 => "submit",
                    _ => "reveal",
                };
                let (estimates, id) =
                    (ui::count(card.meta.estimates.len(), "estimate"), ui::typed(card.job()));
                Some((format!("in planning poker, with {estimates}; next is `bop poker {step} {id}`"), true))
            }
            State::Pending => match planner.as_mut().map(|planner| planner.plan(card)) {
                Some(Plan::Wait(wait)) => {
                    Some((wait.reason, matches!(wait.until, Until::CardFixed | Until::BoardFixed)))
                }
                _ => turn(dispatching, "waiting for a free worker", Service::Dispatcher),
            },
            State::Done | State::Merged => {
                let approval =
                    || gate::awaits_approval(card, None, None).filter(|_| card.meta.next_stage().is_none());
                let hold = card.meta.hold_reason.clone().or_else(approval);
                hold.map(|hold| (hold, true))
                    .or_else(|| turn(gating, "at the merge gate", Service::MergeGate))
            }
        };
        rows.push(Row { is_latest: successor.is_none(), ..Row::new(card, reason) });
    }
    Ok(rows)
}

/// The newest card of each job that is not merged.
pub fn live_jobs(index: &Index) -> impl Iterator<Item = &Card> {
    index.all().filter(|card| card.state != State::Done || index.successor(card).is_none())
}

/// What a live job has used, over all its cards.
pub fn job_usage(index: &Index, job: &str) -> Usage {
    let cards = std::iter::successors(index.with_id(job).next(), |card| index.successor(card));
    usage(cards.take(1000))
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
