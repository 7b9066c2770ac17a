//! One job in full.

use std::path::PathBuf;

use anyhow::Result;
use bop_core::board::card::Card;
use bop_core::board::index::Index;
use bop_core::board::journal::Usage;
use bop_core::board::{Board, State, job, poker};
use bop_core::format::meta::Run;
use serde::Serialize;
use serde_json::value::RawValue;

use super::log;
use super::overview::{self, Row};

const LOG_LINES: usize = 15;

#[derive(Serialize)]
pub struct Inspection {
    #[serde(flatten)]
    pub row: Row,
    pub path: PathBuf,
    /// As written, with the fields that bop does not know. Estimates are sealed.
    meta: Option<Box<RawValue>>,
    pub spec: String,
    pub result: Option<String>,
    /// The job's cards, first to last, with their runs and what those used.
    cards: Vec<String>,
    pub runs: Vec<Run>,
    pub gate_runs: Vec<Run>,
    pub usage: Usage,
    pub log_ends: Vec<log::End>,
    #[serde(skip)]
    pub card: Card,
    #[serde(skip)]
    pub chain: Vec<Card>,
}

impl Inspection {
    pub fn read(board: &Board, id: &str) -> Result<Self> {
        let (cards, mut card, row) = loop {
            let cards = job::cards(board, id)?;
            let named = cards.iter().find(|card| card.id == id && card.job() != id);
            let card = named.or(cards.last()).expect("a job has a card").clone();
            if card.state == State::Merged {
                break (cards, card.clone(), Row::of_merged(&card));
            }
            let index = Index::around(board, &cards)?;
            // Otherwise it has moved since it was found.
            if let Some(row) = overview::rows(&index, index.at(&card.dir))?.pop() {
                break (cards, card, row);
            }
        };
        // A file that cannot be read is shown as the reason why, which is what the user came for.
        let or_why = |error| format!("{error:#}");
        if card.meta.poker_round.is_some() {
            poker::seal(&mut card.meta);
            card.text = card.meta.rewrite(&card.text)?;
        }
        Ok(Self {
            row,
            path: card.dir.clone(),
            meta: card.problem.is_none().then(|| RawValue::from_string(card.text.clone())).transpose()?,
            spec: card.spec().unwrap_or_else(or_why),
            result: card.result().unwrap_or_else(|error| Some(or_why(error))),
            cards: cards.iter().map(|card| card.id.clone()).collect(),
            usage: overview::usage(&cards),
            runs: cards.iter().flat_map(|card| card.meta.runs.clone()).collect(),
            gate_runs: cards.iter().flat_map(|card| card.meta.gate_runs.clone()).collect(),
            log_ends: log::ends(&card, LOG_LINES),
            card,
            chain: cards,
        })
    }
}
