//! A job is a chain of cards, one for each stage and rework. Each names the one after it in `next`.
//!
//! What follows a card is first written to its `meta.json` and then carried out, so that after a crash
//! [`carry_on`] only has to be called again.

use anyhow::{Result, bail};

use super::card::{Card, Locked, MAX_RESULT_BYTES};
use super::deal::Draft;
use super::journal::{self, Event};
use super::{Board, State};
use crate::disk;
use crate::format::config::Config;
use crate::format::meta::{Meta, StageStatus};
use crate::format::verdict::Verdict;
use crate::format::{shorten, text};

/// Whether `next` was dealt to carry on from `card`, and is no stranger with the same id.
pub fn follows(next: &Card, card: &Card) -> bool {
    // An unreadable card cannot say, and a second one beside it would help nobody.
    next.problem.is_some() || (next.meta.parent.as_ref() == Some(&card.id) && next.job() == card.job())
}

/// The card with this id, and those that follow it.
pub fn cards_from(board: &Board, id: &str) -> Result<Vec<Card>> {
    let mut cards = vec![board.card(id)?];
    while let Some((card, next)) = cards.last().and_then(|card| Some((card, card.meta.next.as_ref()?))) {
        let next = board
            .look_up(next)?
            .filter(|next| follows(next, card) && cards.iter().all(|seen| seen.dir != next.dir));
        let Some(next) = next else { break };
        cards.push(next);
    }
    Ok(cards)
}

/// All cards of the job that `id` belongs to, first to last.
pub fn cards(board: &Board, id: &str) -> Result<Vec<Card>> {
    let mut cards = cards_from(board, id)?;
    while let Some(parent) = cards[0].meta.parent.as_ref().filter(|_| cards[0].job() != cards[0].id) {
        let parent = board
            .look_up(parent)?
            .filter(|parent| follows(&cards[0], parent) && cards.iter().all(|seen| seen.dir != parent.dir));
        let Some(parent) = parent else { break };
        cards.insert(0, parent);
    }
    Ok(cards)
}

/// The newest card of the job that `id` belongs to.
pub fn live_card(board: &Board, id: &str) -> Result<Card> {
    Ok(cards_from(board, id)?.pop().expect("the chain starts with a card"))
}

/// Locks the job's newest card, following it if it moves.
pub fn lock_live_card(board: &Board, id: &str) -> Result<Locked> {
    loop {
        let seen = live_card(board, id)?;
        if let Some(card) = Card::lock(board, &seen.dir)?.filter(|card| card.meta.next == seen.meta.next) {
            return Ok(card);
        }
    }
}

/// Lets an imported job run. Returns its newest card, if that was waiting for this.
pub fn end_quarantine(board: &Board, id: &str) -> Result<Option<Card>> {
    let mut cards = cards(board, id)?;
    if !cards.pop().is_some_and(|newest| newest.meta.quarantined && newest.state != State::Merged) {
        return Ok(None);
    }
    // One lock at a time, as an export takes them all, from the first on.
    for earlier in &cards {
        if let Some(mut earlier) = Card::lock(board, &earlier.dir)? {
            earlier.update(|meta| meta.quarantined = false)?;
        }
    }
    let mut newest = lock_live_card(board, id)?;
    newest.update(|meta| (meta.quarantined, meta.approved_commit) = (false, None))?;
    Ok(Some(newest.clone()))
}

/// What to say if the card's branch is not there, although its job has had work on it.
pub fn lost_branch(board: &Board, card: &Card) -> Result<Option<String>> {
    let chain = if card.job() == card.id { vec![card.clone()] } else { cards(board, &card.id)? };
    // A review that comes first is of the target.
    let on_branch = chain.into_iter().filter(|card| !card.meta.reviews() || card.meta.stage_index() > 0);
    let (branch, head) = (card.branch(), on_branch.rev().find_map(|card| card.meta.head_commit));
    Ok(head.map(|head| {
        format!("its branch {branch} is gone; `git branch {} {head}` brings it back", text::typed(&branch))
    }))
}

/// A line that says what the job is for.
pub fn title(card: &Card) -> String {
    // A spec that cannot be read is reported where it is needed.
    let text =
        card.meta.title.clone().filter(|title| !title.trim().is_empty()).or_else(|| card.task(&[]).ok());
    let mut lines = text.iter().flat_map(|text| text.lines()).map(as_title);
    let line = lines.find(|line| !["", "task", "spec", "goal"].contains(&line.to_lowercase().as_str()));
    shorten(line.as_deref().unwrap_or(card.job()), 72)
}

/// A line of a task as plain words, without the marks of a heading.
pub fn as_title(line: &str) -> String {
    text::clean(line).trim_start_matches(['#', ' ']).trim().replace('\t', " ")
}

/// What a card leads to.
#[derive(Clone, Debug, PartialEq)]
pub enum Sequel {
    /// The stage is to be run again.
    Again,
    /// The stage is done: on to the next, or to the gate.
    Advance,
    /// The work is not good enough. `findings` go to the agent that mends it.
    Reject {
        reason: String,
        findings: String,
    },
    Fail(String),
}

impl Sequel {
    pub fn reason(&self) -> Option<&str> {
        match self {
            Self::Reject { reason, .. } | Self::Fail(reason) => Some(reason),
            Self::Again | Self::Advance => None,
        }
    }
}

/// The rejection in a review card's result, if it has one.
pub fn rejection_by_review(card: &Card) -> Result<Option<Sequel>> {
    let review = if card.meta.reviews() { card.result()? } else { None };
    Ok(review.filter(|review| Verdict::of(review) == Some(Verdict::Fail)).map(|review| {
        let mut lines =
            review.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
        let finding =
            lines.find(|line| Verdict::of(line).is_none()).map(|line| format!(": {}", shorten(line, 200)));
        Sequel::Reject {
            reason: format!("the review's verdict was FAIL{}", finding.unwrap_or_default()),
            findings: review,
        }
    }))
}

/// Writes `sequel` into `meta`. Returns the stage of the card that is to follow, if one is.
pub fn decide(meta: &mut Meta, sequel: &Sequel) -> Option<String> {
    meta.hold_reason = None;
    meta.rejected = matches!(sequel, Sequel::Reject { .. });
    let (status, follower, failure) = match sequel {
        Sequel::Again => (StageStatus::Pending, None, None),
        Sequel::Advance => (StageStatus::Done, meta.next_stage(), None),
        Sequel::Reject { reason, .. } => {
            match meta.rework_stage().filter(|_| meta.reworks < meta.max_reworks) {
                Some(stage) => (StageStatus::Failed, Some(stage), None),
                None if meta.reworks == 0 => (StageStatus::Failed, None, Some(reason.clone())),
                None => {
                    let reason = format!("{reason} (after {} of {} reworks)", meta.reworks, meta.max_reworks);
                    (StageStatus::Failed, None, Some(reason))
                }
            }
        }
        Sequel::Fail(reason) => (StageStatus::Failed, None, Some(reason.clone())),
    };
    let follower = follower.map(String::from);
    meta.failure_reason = failure;
    meta.set_status(status);
    follower
}

/// Records what the card leads to, along with `change`, in one write. [`carry_on`] does the rest.
pub fn conclude(
    board: &Board,
    card: &mut Locked,
    sequel: &Sequel,
    change: impl FnOnce(&mut Meta),
) -> Result<()> {
    if let Sequel::Reject { reason, findings } = sequel {
        disk::make_dir(&card.logs())?;
        let text = format!("{reason}\n\n{findings}\n");
        disk::write(&card.logs().join("findings.md"), text)?;
    }
    let mut meta = card.meta.clone();
    change(&mut meta);
    let follower = decide(&mut meta, sequel);
    meta.next = follower.map(|stage| board.free_id(&format!("{}-{stage}", card.job()))).transpose()?;
    meta.passed_on = meta.next.is_some().then(|| meta.guards());
    // A card that is still to be moved shows by that that its sequel may be missing.
    meta.next_undealt = meta.next.is_some() && card.state == State::Done;
    card.update(|stored| *stored = meta)
}

/// Deals the card that a concluded one names, and moves that one to where its `meta.json` says.
pub fn carry_on(board: &Board, config: &Config, card: &mut Locked) -> Result<()> {
    while let Some(id) = card.meta.next.clone() {
        let is_due = card.state != State::Done || card.meta.next_undealt;
        match if is_due { board.card_named(&id, &State::ALL)? } else { board.look_up(&id)? } {
            Some(next) if follows(&next, card) => break,
            // Deleting a card must not bring its job back to life.
            _ if !is_due => bail!(
                "its card {id} was removed; delete this one too, or have it dealt again by `bop retry {}`",
                text::typed(card.job())
            ),
            Some(_) => {
                let free = board.free_id(&id)?;
                card.update(|meta| meta.next = Some(free))?;
            }
            None => {
                let draft = successor(card, &id)?;
                if card.meta.rejected {
                    let reason = findings(card)?.lines().next().unwrap_or_default().to_owned();
                    journal::record(board, config, Event::Rework { id: card.job().to_owned(), reason })?;
                }
                board.deal(vec![draft])?;
                break;
            }
        }
    }
    card.update(|meta| meta.next_undealt = false)?;
    let state = state_for(&card.meta);
    if card.state != state {
        card.move_to(board, state)?;
        if let Some(reason) = card.meta.failure_reason.clone() {
            journal::record(board, config, Event::Failed { id: card.job().to_owned(), reason })?;
        }
    }
    Ok(())
}

/// Where a card belongs that is not running.
pub fn state_for(meta: &Meta) -> State {
    match meta.failure_reason {
        Some(_) => State::Failed,
        None if meta.next.is_some() || meta.status() == Some(StageStatus::Done) => State::Done,
        None => State::Pending,
    }
}

fn successor(card: &Card, id: &str) -> Result<Draft> {
    let mut draft = Draft::child(card, id);
    let stage = if card.meta.rejected { card.meta.rework_stage() } else { card.meta.next_stage() };
    let Some(stage) = stage else { bail!("{} names a next card, but no stage follows its own", card.id) };
    draft.meta.stage = Some(stage.to_owned());
    let result = card.result()?.unwrap_or_default();
    if card.meta.rejected {
        draft.meta.reworks += 1;
        draft.set_file("input/findings.md", findings(card)?);
    } else if ["spec", "plan"].contains(&card.meta.stage()) {
        draft.set_file(format!("input/{}.md", card.meta.stage()), result.clone());
    }
    draft.set_file("input/prior.md", result);
    Ok(draft)
}

/// Why the card's work was rejected: a line with the reason, then the details.
pub fn findings(card: &Card) -> Result<String> {
    Ok(disk::read_tail(&card.logs().join("findings.md"), 0, 2 * MAX_RESULT_BYTES)?.unwrap_or_default())
}

/// Puts a failed card back in `pending/`. A rejected job goes back to the stage that can mend it: asking
/// the reviewer or the gate the same question again would only test their patience. The user's own branch is
/// theirs to mend, so it goes back to the gate.
pub fn retry(board: &Board, card: &mut Locked) -> Result<()> {
    if card.meta.by_hand {
        card.update(|meta| {
            decide(meta, &Sequel::Advance);
            meta.retry_count += 1;
        })?;
        return card.move_to(board, State::Done);
    }
    let rework = card.meta.rework_stage().filter(|_| card.meta.rejected);
    if rework.is_some() {
        disk::make_dir(&card.input())?;
        disk::write(&card.input().join("findings.md"), findings(card)?)?;
    }
    let stage = rework.unwrap_or(card.meta.stage()).to_owned();
    let chain = card.meta.chain().into_iter().map(String::from).collect();
    card.update(|meta| {
        if stage != meta.stage() {
            meta.stage_chain = chain;
            // A review that comes first is of the target, and has made no branch.
            let is_first = meta.stage_index() == 0;
            meta.head_commit.take_if(|_| is_first);
        }
        meta.enter_stage(&stage);
        meta.retry_count += 1;
        meta.failure_reason = None;
        meta.rejected = false;
        meta.deaths = 0;
    })?;
    card.move_to(board, State::Pending)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn sequel() -> impl Strategy<Value = Sequel> {
        prop_oneof![
            2 => Just(Sequel::Again),
            6 => Just(Sequel::Advance),
            3 => Just(Sequel::Reject { reason: "no".into(), findings: String::new() }),
            1 => Just(Sequel::Fail("broken".into())),
        ]
    }

    proptest! {
        #![proptest_config(crate::seeded(500))]

        /// The model is a position in the chain and a count of reworks.
        #[test]
        fn a_job_moves_as_its_model_does(
            chain in prop::sample::subsequence(vec!["spec", "plan", "implement", "docs", "qa"], 1..=5),
            max_reworks in 0..3u32,
            sequels in prop::collection::vec(sequel(), 0..30),
        ) {
            let mut meta = Meta { stage_chain: chain.iter().map(|&stage| stage.into()).collect(), max_reworks, ..Meta::default() };
            let (mut at, mut reworks) = (0, 0);
            for sequel in sequels {
                let mender = chain[..=at].iter().position(|&stage| stage == "implement");
                let mender = mender.or(chain[..=at].iter().rposition(|&stage| stage != "qa"));
                let (follower, fails) = match sequel {
                    Sequel::Again => (None, false),
                    Sequel::Advance => (Some(at + 1).filter(|&next| next < chain.len()), false),
                    Sequel::Reject { .. } if reworks < max_reworks && mender.is_some() => (mender, false),
                    Sequel::Reject { .. } | Sequel::Fail(_) => (None, true),
                };
                prop_assert_eq!(decide(&mut meta, &sequel), follower.map(|next| chain[next].to_owned()));
                prop_assert_eq!(meta.failure_reason.is_some(), fails);
                // Only a card whose last stage succeeded may look finished to the gate.
                let finished = follower.is_none() && meta.status() == Some(StageStatus::Done);
                prop_assert_eq!(finished, sequel == Sequel::Advance && at == chain.len() - 1);
                if fails {
                    break;
                }
                if let Some(next) = follower {
                    reworks += u32::from(meta.rejected);
                    (at, meta.reworks) = (next, reworks);
                    meta.enter_stage(chain[at]);
                }
            }
            prop_assert!(reworks <= max_reworks);
        }
    }
}
