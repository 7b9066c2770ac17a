//! `cards.yaml`: many cards in one file, from the user or from an agent.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};
use serde_path_to_error::Segment;
use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle, Tag};

use super::card::Card;
use super::deal::{Draft, Template};
use super::{Board, State, check_team, job};
use crate::disk::{self, MIB};
use crate::format::glyph::Glyph;
use crate::format::meta::Meta;
use crate::format::names;

pub const MAX_BYTES: u64 = MIB;
const MAX_CARDS_A_RUN: usize = 200;
const MAX_DEPTH: u32 = 3;
const QUOTE_IT: &str = "put text in quotes if it starts with a sign, or has `: ` or ` #` in it";

/// The card fields that an entry may set. The others are bop's record of what happened.
const SETTABLE: [&str; 17] = [
    "glyph",
    "token",
    "priority",
    "labels",
    "subtasks",
    "progress",
    "stage",
    "stage_chain",
    "stage_models",
    "stage_providers",
    "stage_budgets",
    "provider_chain",
    "timeout_seconds",
    "max_reworks",
    "decision_required",
    "created",
    "worktree_branch",
];

/// Fields that hold text are typed here, so that YAML's `id: 042` and `- true` stay as written.
#[derive(Deserialize)]
struct Entry {
    id: Option<String>,
    title: Option<String>,
    description: Option<String>,
    spec: Option<String>,
    template: Option<String>,
    team: Option<String>,
    depends_on: Option<Vec<String>>,
    acceptance_criteria: Option<Vec<String>>,
    #[serde(flatten)]
    fields: Map<String, Value>,
}

/// The cards that `text` describes. An error names the entry that is wrong.
pub fn drafts(board: &Board, text: &str) -> Result<Vec<Draft>> {
    let mut ids = BTreeSet::new();
    let mut drafts = Vec::new();
    for (index, entry) in entries(text)?.into_iter().enumerate() {
        let id = entry.id.as_ref().map_or(String::new(), |id| format!(" ({id})"));
        let name = format!("entry {}{id}", index + 1);
        let draft = entry.draft(board).context(name.clone())?;
        ensure!(ids.insert(draft.id().to_owned()), "{name}: an earlier entry has the same id");
        drafts.push(draft);
    }
    Ok(drafts)
}

fn entries(text: &str) -> Result<Vec<Entry>> {
    refuse_lost_text(text)?;
    let options = serde_saphyr::options! {
        strict_booleans: true,
        with_snippet: false,
        // Aliases are for sharing a few settings. Without a cap, a few lines can expand to gigabytes.
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: 50_000 },
    };
    let mut path = Vec::new();
    let entries = serde_saphyr::with_deserializer_from_str_with_options(text, options, |yaml| {
        serde_path_to_error::deserialize::<_, Option<Vec<Entry>>>(yaml).map_err(|error| {
            path.extend(error.path().iter().cloned());
            error.into_inner()
        })
    });
    entries.map(Option::unwrap_or_default).map_err(|error| match &path[..] {
        [Segment::Seq { index }, Segment::Map { key }]
            if ["depends_on", "acceptance_criteria"].contains(&&**key) =>
        {
            anyhow!("entry {}: {key}: {error}; write a list, as in [\"one\"]", index + 1)
        }
        [Segment::Seq { index }, Segment::Map { key }, ..] => {
            anyhow!("entry {}: {key}: {error}; {QUOTE_IT}", index + 1)
        }
        [Segment::Seq { index }, ..] => anyhow!("entry {}: {error}; {QUOTE_IT}", index + 1),
        _ => anyhow!("the file must be a list of entries, each starting with `- id:`: {error}"),
    })
}

/// YAML takes the `!` of `! grep -q TODO` for a tag, `&mut` for an anchor, and the end of `issue #12` for a comment.
fn refuse_lost_text(text: &str) -> Result<()> {
    let (mut documents, mut unused_anchors) = (0, BTreeMap::new());
    for (event, span) in Parser::new_from_str(text).map_while(Result::ok) {
        let line = span.start.line();
        documents += usize::from(matches!(event, Event::DocumentStart { .. }));
        ensure!(documents < 2, "line {line}: a second document begins; remove the `---`");
        ensure!(!event.tag().is_some_and(Tag::is_custom), "line {line}: YAML would drop the `!`; {QUOTE_IT}");
        if let Some(anchor) = event.alias_id() {
            unused_anchors.remove(&anchor);
        }
        if let (Some((_, ScalarStyle::Plain { .. })), Some(range)) = (event.scalar(), span.byte_range()) {
            unused_anchors.extend(event.anchor_id().map(|anchor| (anchor, line)));
            let comment = text[range.end..].trim_start_matches([':', ' ', '\t']).strip_prefix('#');
            let is_text =
                comment.is_some_and(|it| !range.is_empty() && it.starts_with(|c: char| !c.is_whitespace()));
            ensure!(!is_text, "line {line}: YAML would drop all from the `#` on; {QUOTE_IT}");
        }
    }
    unused_anchors
        .values()
        .try_for_each(|line| bail!("line {line}: YAML would drop the word with the `&`; {QUOTE_IT}"))
}

/// Deals the user's own file, with `team` for the entries that name none. Returns the cards that are new.
///
/// Cards appear in the file's order, so a crash leaves its first few. Those are passed over the next time.
pub fn import(board: &Board, text: &str, team: Option<&str>) -> Result<Vec<Card>> {
    let mut drafts = drafts(board, text)?;
    team.map(check_team).transpose()?;
    ensure!(!drafts.is_empty(), "it has no entries");
    drafts.iter_mut().for_each(|draft| draft.team = draft.team.take().or(team.map(String::from)));
    for (at, draft) in drafts.iter().enumerate() {
        if !board.card_named(draft.id(), &State::ALL)?.is_some_and(|card| draft.became(&card)) {
            drafts.drain(..at);
            break;
        }
    }
    board.deal_checked(drafts)
}

impl Entry {
    fn draft(mut self, board: &Board) -> Result<Draft> {
        let id = self.id.context("it has no `id`")?;
        if let Some(key) = self.fields.keys().find(|key| !SETTABLE.contains(&key.as_str())) {
            bail!(
                "`{key}` is not a field that an entry can set; the usual ones are spec, acceptance_criteria and depends_on"
            );
        }
        let template = self.template.map_or(Ok(Template::of_meta("{}")), |name| board.template(&name))?;
        let mut draft = Draft::new(&template, &id)?;
        self.fields.retain(|_, value| !value.is_null());
        draft.overlay(self.fields)?;
        let task = [&self.spec, &self.description, &self.title]
            .into_iter()
            .flatten()
            .find(|text| !text.trim().is_empty());
        let task = task.context("it has no `description` or `spec`")?;
        draft.set_spec(task)?;
        let meta = &mut draft.meta;
        meta.spec_from = (Some(task) == self.description.as_ref()).then(|| names::digest(task.trim()));
        if let Some(glyph) = meta.glyph.as_ref().and_then(|typed| typed.parse::<Glyph>().ok()) {
            meta.glyph = Some(glyph.to_string());
        }
        let mut stages =
            meta.stage_models.keys().chain(meta.stage_providers.keys()).chain(meta.stage_budgets.keys());
        stages.try_for_each(|stage| board.stage_instructions(stage).map(drop))?;
        meta.title = self.title.or(meta.title.take());
        meta.description = self.description;
        meta.depends_on.extend(self.depends_on.unwrap_or_default());
        meta.acceptance_criteria.extend(self.acceptance_criteria.unwrap_or_default());
        draft.team = self.team;
        draft.check(board)?;
        Ok(draft)
    }
}

/// The cards that `dealer`'s agent asked for, bound by the dealer's own settings.
pub fn dealt_by(board: &Board, dealer: &Card) -> Result<Vec<Draft>> {
    let Some(text) = disk::read_agent_text(&dealer.output().join("cards.yaml"), MAX_BYTES)? else {
        return Ok(Vec::new());
    };
    let mut drafts = drafts(board, &text)?;
    ensure!(
        drafts.len() <= MAX_CARDS_A_RUN,
        "it has {} entries, and one run may deal {MAX_CARDS_A_RUN}",
        drafts.len()
    );
    ensure!(
        drafts.is_empty() || may_deal(&dealer.meta),
        "cards dealt by agents may go only {MAX_DEPTH} levels deep"
    );
    let cards = job::cards(board, &dealer.id)?;
    for draft in &mut drafts {
        draft.team = dealer.team.clone();
        inherit(&mut draft.meta, dealer);
        cards.iter().for_each(|earlier| draft.meta.heed(&earlier.meta));
    }
    Ok(drafts)
}

pub fn may_deal(meta: &Meta) -> bool {
    meta.depth < MAX_DEPTH
}

fn inherit(meta: &mut Meta, dealer: &Card) {
    let from = &dealer.meta;
    meta.parent = Some(dealer.id.clone());
    meta.depth = from.depth + 1;
    // Naming a branch would let an agent have another job's work, or the user's, landed as its own.
    meta.worktree_branch = meta.id.as_deref().map(names::default_branch);
    meta.provider_chain = from.provider_chain.clone();
    meta.stage_providers = from.stage_providers.clone();
    if let Some(provider) = from.stage_providers.get(from.stage()) {
        for stage in meta.chain().into_iter().map(String::from).collect::<Vec<_>>() {
            meta.stage_providers.entry(stage).or_insert(provider.clone());
        }
    }
    meta.tighten(from);
}
