//! New cards: built out of sight, then published by one rename.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::card::{Card, MAX_SPEC_BYTES};
use super::defaults::BLANK_SPEC;
use super::{Board, State, check_team};
use crate::disk;
use crate::format::meta::{self, Meta};
use crate::format::{self, names};

#[derive(Clone, Debug)]
pub struct Template {
    /// The folder to clone. A built-in template has none.
    dir: Option<PathBuf>,
    meta: String,
}

impl Template {
    pub(super) fn read(dir: PathBuf) -> Result<Self> {
        let path = dir.join("meta.json");
        let meta = disk::read_text(&path, meta::MAX_BYTES)?.unwrap_or("{}".into());
        Meta::parse(&meta).with_context(|| path.display().to_string())?;
        Ok(Self { dir: Some(dir), meta })
    }

    pub(super) fn of_meta(meta: &str) -> Self {
        Self { dir: None, meta: meta.to_owned() }
    }
}

/// A card that is not on the board yet.
#[derive(Debug)]
pub struct Draft {
    pub meta: Meta,
    pub team: Option<String>,
    /// Where the card appears.
    pub(crate) state: State,
    /// The text that `meta` is written over, which may hold fields that bop does not know.
    base: String,
    clones: Vec<(PathBuf, PathBuf)>,
    files: Vec<(PathBuf, String)>,
}

impl Draft {
    /// `meta`, to be written over the text `base`, with copies of files, each given with its name in the card.
    pub(crate) fn of(meta: Meta, base: &str, clones: Vec<(PathBuf, PathBuf)>) -> Self {
        Self { meta, team: None, state: State::Pending, base: base.to_owned(), clones, files: Vec::new() }
    }

    /// The first card of a new job.
    pub fn new(template: &Template, id: &str) -> Result<Self> {
        names::check("id", id, names::MAX_JOB_ID)?;
        // A template may be a copy of a card that has run.
        let mut meta = Meta {
            id: Some(id.to_owned()),
            created: Some(format::now()),
            worktree_branch: Some(names::default_branch(id)),
            job: None,
            parent: None,
            reworks: 0,
            dealt: Vec::new(),
            depth: 0,
            base_commit: None,
            summary: None,
            conflicts: Vec::new(),
            by_hand: false,
            ..Meta::parse(&template.meta)?
        };
        forget_history(&mut meta);
        let mut draft = Self::of(meta, &template.meta, Vec::new());
        for path in template.dir.iter().map(|dir| disk::entries(dir)).collect::<Result<Vec<_>>>()?.concat() {
            let name = PathBuf::from(path.file_name().unwrap_or_default());
            if !["meta.json", "logs", "output", "input"].map(Path::new).contains(&name.as_path()) {
                draft.clones.push((path, name));
            }
        }
        if template.dir.is_none() {
            draft.files.push(("spec.md".into(), BLANK_SPEC.into()));
        }
        Ok(draft)
    }

    /// The card that carries `parent`'s job on.
    pub fn child(parent: &Card, id: &str) -> Self {
        let mut meta = Meta {
            id: Some(id.to_owned()),
            created: Some(parent.created()),
            job: Some(parent.job().to_owned()),
            parent: Some(parent.id.clone()),
            worktree_branch: Some(parent.branch()),
            stage_chain: parent.meta.chain().into_iter().map(String::from).collect(),
            ..parent.meta.clone()
        };
        forget_history(&mut meta);
        let shared = ["spec.md", "prompt.md", "input/spec.md", "input/plan.md"].map(PathBuf::from);
        let clones =
            shared.into_iter().map(|name| (parent.dir.join(&name), name)).filter(|(from, _)| from.exists());
        Self { team: parent.team.clone(), ..Self::of(meta, &parent.text, clones.collect()) }
    }

    pub fn id(&self) -> &str {
        self.meta.id.as_deref().unwrap_or_default()
    }

    pub fn set_file(&mut self, name: impl Into<PathBuf>, text: String) {
        let name = name.into();
        self.clones.retain(|(_, to)| *to != name);
        self.files.retain(|(other, _)| *other != name);
        self.files.push((name, text));
    }

    pub fn set_spec(&mut self, spec: &str) -> Result<()> {
        ensure!(!spec.trim().is_empty(), "the spec is empty");
        ensure!(spec.len() as u64 <= MAX_SPEC_BYTES, "the spec is larger than the limit of 4 MiB");
        let ending = if spec.ends_with('\n') || spec.len() as u64 == MAX_SPEC_BYTES { "" } else { "\n" };
        self.set_file("spec.md", format!("{spec}{ending}"));
        Ok(())
    }

    /// Lays the fields of a JSON object over the template's.
    pub(super) fn overlay(&mut self, fields: serde_json::Map<String, serde_json::Value>) -> Result<()> {
        let mut all: serde_json::Map<_, _> = serde_json::from_str(&self.meta.rewrite(&self.base)?)?;
        if fields.contains_key("stage_chain") {
            all.retain(|key, _| key != "stage" && key != "stages");
        }
        all.extend(fields);
        self.base = disk::json(&all)?;
        self.meta = Meta::parse(&self.base)?;
        Ok(())
    }

    /// Refuses a card that could never run.
    pub fn check(&self, board: &Board) -> Result<()> {
        self.team.as_deref().map(check_team).transpose()?;
        self.meta.chain().into_iter().try_for_each(|stage| board.stage_instructions(stage).map(drop))?;
        ensure!(!self.meta.depends_on.iter().any(|id| id == self.id()), "a card cannot depend on itself");
        Ok(())
    }

    /// Whether `card` has this draft's task, checks and conditions, however far it has come since.
    pub(super) fn became(&self, card: &Card) -> bool {
        let spec = self.files.iter().find(|(name, _)| name == "spec.md").map(|(_, text)| text.lines());
        spec.zip(card.spec().ok()).is_some_and(|(own, there)| own.eq(there.lines()))
            && (&self.team, self.meta.guards()) == (&card.team, card.meta.guards())
            && (&self.meta.depends_on, self.meta.chain()) == (&card.meta.depends_on, card.meta.chain())
    }

    /// Writes the card into `staging`. Returns where it is, and the card as it will be on the board.
    fn build(mut self, board: &Board, staging: &Path) -> Result<(PathBuf, Card)> {
        let name = names::folder(self.id());
        let (dir, state_dir) = (staging.join(&name), board.state_dir(self.team.as_deref(), self.state));
        if self.state == State::Pending {
            self.meta.reset_stage();
        }
        self.meta.fill_token();
        let text = self.meta.rewrite(&self.base)?;
        self.files.push(("meta.json".into(), text.clone()));

        let mut folders = BTreeSet::from([dir.clone()]);
        let names = self.clones.iter().map(|(_, name)| name).chain(self.files.iter().map(|(name, _)| name));
        folders.extend(names.filter_map(|name| Some(dir.join(name).parent()?.to_owned())));
        folders.iter().try_for_each(fs_err::create_dir)?;
        for (from, name) in &self.clones {
            // A link would break as the card moves, so what it names is copied.
            disk::clone_tree(&fs_err::canonicalize(from)?, &dir.join(name))?;
        }
        for (name, text) in &self.files {
            fs_err::write(dir.join(name), text)?;
        }

        disk::make_dir(&state_dir)?;
        let (id, Self { team, state, meta, .. }) = (self.id().to_owned(), self);
        Ok((dir, Card { dir: state_dir.join(name), team, state, id, meta, problem: None, text }))
    }
}

/// Clears what belongs to one card's own past.
fn forget_history(meta: &mut Meta) {
    *meta = Meta {
        runs: Vec::new(),
        gate_runs: Vec::new(),
        next: None,
        next_undealt: false,
        passed_on: None,
        head_commit: None,
        approved_commit: None,
        landed_commit: None,
        hold_reason: None,
        flaky_checks: Vec::new(),
        unchecked: false,
        failure_reason: None,
        rejected: false,
        retry_count: 0,
        deaths: 0,
        poker_round: None,
        zellij_session: None,
        zellij_pane: None,
        ..std::mem::take(meta)
    };
}

impl Board {
    /// Puts the drafts on the board: all of them, or none if an id is taken or one cannot be written.
    pub fn deal(&self, drafts: Vec<Draft>) -> Result<Vec<Card>> {
        // One dealer at a time, or two could each find an id free and take it in different teams.
        let staging = self.scratch("staging")?;
        for draft in &drafts {
            if let Some(card) = self.card_named(draft.id(), &State::ALL)? {
                bail!(taken(&card));
            }
            let place = self.state_dir(draft.team.as_deref(), draft.state).join(names::folder(draft.id()));
            ensure!(!place.exists(), "{} is in the way; rename it, or choose another id", place.display());
        }

        let built = drafts
            .into_iter()
            .map(|draft| draft.build(self, staging.dir.path()))
            .collect::<Result<Vec<_>>>()?;
        disk::sync_tree(staging.dir.path())?;
        built.iter().try_for_each(|(staged, card)| disk::rename_new_unsynced(staged, &card.dir))?;
        let states = BTreeSet::from_iter(built.iter().filter_map(|(_, card)| card.dir.parent()));
        disk::sync_all(&Vec::from_iter(states))?;
        Ok(built.into_iter().map(|(_, card)| card).collect())
    }

    /// As [`Self::deal`], for cards that the user or an agent asked for.
    pub fn deal_checked(&self, drafts: Vec<Draft>) -> Result<Vec<Card>> {
        self.check_free(&drafts)?;
        // The templates, with their checks and holds, vanish along with it.
        self.config_text()?;
        self.remember_config()?;
        self.deal(drafts)
    }

    /// Refuses ids that a card holds under another folder name, which [`Self::deal`] does not look for.
    pub fn check_free(&self, drafts: &[Draft]) -> Result<()> {
        let ids: BTreeSet<_> = drafts.iter().map(Draft::id).collect();
        let holder = self.renamed_cards(&State::ALL)?.into_iter().find(|card| ids.contains(card.id.as_str()));
        holder.map_or(Ok(()), |card| bail!(taken(&card)))
    }

    /// `stem`, or else the first of `stem-2`, `stem-3` and so on that no card has.
    pub fn free_id(&self, stem: &str) -> Result<String> {
        let mut id = stem.to_owned();
        for number in 2.. {
            if self.card_named(&id, &State::ALL)?.is_none() {
                break;
            }
            id = format!("{stem}-{number}");
        }
        Ok(id)
    }
}

fn taken(holder: &Card) -> String {
    format!("the id {:?} is taken by the card in {}; choose another", holder.id, holder.dir.display())
}
