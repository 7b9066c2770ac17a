//! Planning poker: sealed estimates, a reveal, and a glyph that all agree on.
//!
//! Each step renames the folder before it writes `meta.json`, so a step that fails or is cut short has not
//! happened, and can be taken again.

use anyhow::{Result, bail, ensure};

use super::card::{Card, Locked};
use super::{Board, State, job};
use crate::format::glyph::Glyph;
use crate::format::meta::Meta;
use crate::format::names;
use crate::format::text::typed;

const OPEN: &str = "open";
const REVEALED: &str = "revealed";

pub fn is_revealed(meta: &Meta) -> bool {
    meta.poker_round.as_deref() == Some(REVEALED)
}

pub fn has_joker(meta: &Meta) -> bool {
    meta.estimates.values().filter_map(|text| Glyph::leading(text)).any(Glyph::is_joker)
}

/// Turns the estimates face down, unless they have been revealed. Views show only what this leaves.
pub fn seal(meta: &mut Meta) {
    if meta.poker_round.is_some() && !is_revealed(meta) {
        meta.estimates.values_mut().for_each(|estimate| *estimate = Glyph::BACK.to_string());
    }
}

/// Starts a round. One that is open goes on, and one that has been revealed starts afresh.
pub fn open(board: &Board, id: &str) -> Result<Card> {
    let mut card = lock(board, id)?;
    ensure!(card.state != State::Merged, "{id} has merged already, so there is nothing to estimate");
    card.show_glyph(Glyph::BACK)?;
    card.update(|meta| {
        if meta.poker_round.replace(OPEN.into()).as_deref() != Some(OPEN) {
            meta.estimates.clear();
        }
    })?;
    Ok(card.clone())
}

/// Records an estimate, in place of any earlier one under that name.
pub fn submit(board: &Board, id: &str, name: &str, estimate: Glyph) -> Result<Card> {
    names::check("name", name, names::MAX_NAME)?;
    let mut card = lock_in_round(board, id)?;
    ensure!(
        !is_revealed(&card.meta),
        "the estimates for {id} have been revealed; `bop poker open {id}` starts another round"
    );
    card.update(|meta| _ = meta.estimates.insert(name.to_owned(), estimate.to_string()))?;
    Ok(card.clone())
}

pub fn reveal(board: &Board, id: &str) -> Result<Card> {
    let mut card = lock_in_round(board, id)?;
    card.update(|meta| meta.poker_round = Some(REVEALED.into()))?;
    Ok(card.clone())
}

/// Ends the round with `glyph` as the card's own.
pub fn consensus(board: &Board, id: &str, glyph: Glyph) -> Result<Card> {
    let mut card = lock_in_round(board, id)?;
    ensure!(
        is_revealed(&card.meta) || !has_joker(&card.meta),
        "a joker blocks consensus; `bop poker reveal {id}` shows the estimates"
    );
    if has_joker(&card.meta) || glyph.is_joker() {
        bail!(
            "a joker blocks consensus: it says that {id} must be broken down; split the card, or estimate \
             again with `bop poker open {id}`"
        );
    }
    card.show_glyph(glyph)?;
    card.update(|meta| {
        // A size is not an urgency.
        meta.priority = Some(meta.priority());
        let old_suit = meta.glyph.as_deref().and_then(Glyph::leading).and_then(Glyph::suit).map(String::from);
        meta.token.take_if(|token| Some(&*token) == old_suit.as_ref());
        meta.glyph = Some(glyph.to_string());
        meta.poker_round = None;
        meta.fill_token();
        meta.estimates.clear();
    })?;
    Ok(card.clone())
}

/// A runner knows its card by its path, and undoes changes to its `meta.json`.
fn lock(board: &Board, id: &str) -> Result<Locked> {
    let card = job::lock_live_card(board, id)?;
    ensure!(
        card.state != State::Running,
        "{id} is running; wait for it, or stop it with `bop kill {}`",
        typed(id)
    );
    Ok(card)
}

fn lock_in_round(board: &Board, id: &str) -> Result<Locked> {
    let card = lock(board, id)?;
    ensure!(card.meta.poker_round.is_some(), "no round is on for {id}; `bop poker open {id}` starts one");
    Ok(card)
}
