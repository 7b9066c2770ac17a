//! A branch of the user's own, as a card that is dealt straight into `done/`.

use anyhow::{Context, Result, bail, ensure};

use crate::board::card::Card;
use crate::board::deal::Draft;
use crate::board::{State, job, trouble};
use crate::factory::Factory;
use crate::format::meta::{Meta, StageStatus};
use crate::format::{self, names, shorten, text};
use crate::repo::git::{Git, Merge, Oid};

const MAX_MESSAGE_CHARS: usize = 10_000;

/// Puts `branch`, at the commit that it is at now, before the gate. A card that it has already is used again.
/// Returns the card's id, and that commit.
pub fn hand_in(
    factory: &Factory,
    branch: &str,
    message: Option<&str>,
    checks: &[String],
) -> Result<(String, Oid)> {
    let (board, repo, git) = (&factory.board, &factory.repo, factory.repo.git());
    ensure!(branch != repo.target, "{branch} is the target itself; name the branch that has your work");
    let head = names::is_branch(branch).then(|| git.branch(branch)).transpose()?.flatten();
    let head = head.with_context(|| {
        let listing = if repo.at.jj { "jj bookmark list" } else { "git branch" };
        format!("there is no local branch {branch:?}; `{listing}` shows those there are")
    })?;
    let cards = cards_on(factory, branch)?;
    let base_commit = cards.iter().find_map(|card| card.meta.base_commit.clone());
    let tip = git.grafted(&repo.tip(&git)?, &head, base_commit.as_deref())?;
    ensure!(
        git.are_related(&head, &tip)?,
        "{branch} has no history in common with {}; rebase it",
        repo.target
    );
    // To git, such a commit is an ordinary one with a folder for each side.
    ensure!(
        git.entry(&head, ".jjconflict-side-0")?.is_none(),
        "{branch} has conflicts; `jj resolve` settles them"
    );

    let earlier = cards.iter().find(|card| card.meta.by_hand);
    // A failed job whose own branch this is lands with it. One that only named the user's branch does not.
    let failed = cards.iter().find(|card| card.owns_branch() && card.has_branch());
    let is_empty = matches!(git.merge(&tip, &head)?, Merge::Clean(tree) if tree == git.tree_of(&tip)?);
    // A card that is at the gate may have landed just before a crash, which the gate finds out.
    ensure!(
        !is_empty || earlier.is_some_and(|card| card.state == State::Done),
        "{branch} holds nothing that {} lacks; only what is committed to it can land",
        repo.target
    );
    // A job's commits have bop's own messages, which say nothing of its task.
    let message = message.map(String::from).or(failed.map(job::title));
    let message = message.map_or_else(|| describe(&git, &tip, &head), Ok)?;
    let message = shorten(message.trim(), MAX_MESSAGE_CHARS);
    let (title, body) = message.split_once('\n').unwrap_or((&message, ""));
    let asked = Meta { acceptance_criteria: checks.to_vec(), ..Meta::default() };
    let fill = |meta: &mut Meta| {
        meta.title = Some(title.to_owned()).filter(|title| !title.is_empty());
        meta.summary = Some(body.trim().to_owned()).filter(|body| !body.is_empty());
        meta.approved_commit.take_if(|approved| *approved != head);
        meta.head_commit = Some(head.clone());
        meta.hold_reason = None;
        meta.parent = failed.map(|card| card.job().to_owned());
        meta.tighten(&asked);
        meta.set_status(StageStatus::Done);
    };

    if let Some(earlier) = earlier {
        let mut card = job::lock_live_card(board, &earlier.id)?;
        trouble::clear(board, &card.id)?;
        if card.state != State::Merged {
            card.update(fill)?;
        }
        if card.state == State::Failed {
            job::retry(board, &mut card)?;
        }
        return Ok((card.id.clone(), head));
    }
    let mut meta = Meta {
        id: Some(board.free_id(&names::slug(&format!("land {branch}")))?),
        created: Some(format::now()),
        worktree_branch: Some(branch.to_owned()),
        base_commit,
        by_hand: true,
        ..Meta::default()
    };
    fill(&mut meta);
    let mut draft = Draft::of(meta, "{}", Vec::new());
    draft.state = State::Done;
    Ok((board.deal_checked(vec![draft])?.remove(0).id, head))
}

/// The live jobs that name the branch. A job's branch may be landed by hand only once the job has failed.
fn cards_on(factory: &Factory, branch: &str) -> Result<Vec<Card>> {
    let mut cards = Vec::new();
    factory.board.each_card(&State::LIVE, |card| {
        cards.extend((card.meta.next.is_none() && card.branch() == branch).then_some(card))
    })?;
    for card in &cards {
        if let Some(reason) = card.quarantine() {
            bail!("{branch} is the branch of {}, which {reason}", card.job());
        }
        ensure!(
            card.state == State::Failed || (card.meta.by_hand && card.state == State::Done),
            "{branch} is the branch of the job {0}, which is {1}; let that land it, or `bop kill {0}` first",
            text::typed(card.job()),
            card.state
        );
    }
    Ok(cards)
}

/// The message of the branch's one commit, or else its first commit's subject above a list of them all.
fn describe(git: &Git, tip: &str, head: &str) -> Result<String> {
    let range = format!("{tip}..{head}");
    let log =
        git.run(&["log", "-z", "--reverse", "--no-merges", "--no-show-signature", "--format=%B", &range])?;
    let messages: Vec<_> = log.split('\0').map(str::trim).filter(|message| !message.is_empty()).collect();
    let subjects: Vec<_> = messages.iter().filter_map(|message| message.lines().next()).collect();
    Ok(match messages[..] {
        [] | [_] => messages.concat(),
        _ => format!("{}\n\n- {}", subjects[0], subjects.join("\n- ")),
    })
}
