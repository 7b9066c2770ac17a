//! A card as read from its folder, and [`Locked`], the one place that rewrites and moves cards.

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use jiff::Timestamp;

use super::defaults::BLANK_SPEC;
use super::{Board, State};
use crate::disk::{self, Flock, KIB, MIB};
use crate::format::glyph::Glyph;
use crate::format::meta::{self, Meta};
use crate::format::{self, names, text};

pub const MAX_SPEC_BYTES: u64 = 4 * MIB;
/// How much of the end of a result is shown and passed on.
pub const MAX_RESULT_BYTES: u64 = 256 * KIB;
/// How every reason begins that `bop approve` removes.
pub const NEEDS_APPROVAL: &str = "needs approval";
const LOCK_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone, Debug)]
pub struct Card {
    pub dir: PathBuf,
    pub team: Option<String>,
    pub state: State,
    pub id: String,
    pub meta: Meta,
    /// Why `meta.json` cannot be used. Such a card has an empty `meta`, and is never rewritten or moved.
    pub problem: Option<String>,
    /// `meta.json` as written.
    pub text: String,
}

impl Card {
    /// Reads the card in `dir`. `None` means that no card is there, or no longer.
    pub fn read(board: &Board, dir: &Path) -> Option<Self> {
        let name = dir.file_name()?.to_string_lossy();
        let folder_id = names::id_of_folder(&name)?;
        let state_dir = dir.parent()?;
        let state = State::named(state_dir.file_name()?.to_str()?)?;
        let team =
            state_dir.parent()?.strip_prefix(board.dir()).ok()?.to_str().filter(|team| !team.is_empty());

        let path = dir.join("meta.json");
        let read = disk::read_text(&path, meta::MAX_BYTES).and_then(|text| {
            let text = text.with_context(|| format!("{} is missing; `{{}}` would do", path.display()))?;
            let meta = Meta::parse(&text).with_context(|| path.display().to_string())?;
            let job = meta.job.as_deref().or(meta.id.as_deref()).unwrap_or(folder_id);
            names::check("id", job, names::MAX_JOB_ID)?;
            Ok((meta, text))
        });
        let ((meta, text), problem) = match read {
            Ok(read) => (read, None),
            Err(_) if !dir.is_dir() => return None,
            Err(error) => (Default::default(), Some(format!("{error:#}"))),
        };
        let id = meta.id.clone().unwrap_or_else(|| folder_id.to_owned());
        Some(Self { dir: dir.to_owned(), team: team.map(String::from), state, id, meta, problem, text })
    }

    /// Waits for the card's lock and reads the card afresh. `None` means that it has moved on.
    pub fn lock(board: &Board, dir: &Path) -> Result<Option<Locked>> {
        Self::under(board, dir, Flock::wait(dir)?)
    }

    /// As [`Self::lock`], for one who has other cards to see to, and so gives up on a lock that is kept.
    pub fn lock_soon(board: &Board, dir: &Path) -> Result<Option<Locked>> {
        Self::under(board, dir, Flock::within(dir, LOCK_PATIENCE)?)
    }

    fn under(board: &Board, dir: &Path, lock: Option<Flock>) -> Result<Option<Locked>> {
        let Some(lock) = still_at(dir, lock)? else { return Ok(None) };
        let Some(card) = Self::read(board, dir) else { return Ok(None) };
        if let Some(problem) = card.problem {
            bail!(problem);
        }
        Ok(Some(Locked { card, lock }))
    }

    /// Locks the card soon, unless it has moved or changed since it was read.
    pub fn lock_unchanged(&self, board: &Board) -> Result<Option<Locked>> {
        Ok(Self::lock_soon(board, &self.dir)?.filter(|now| now.text == self.text))
    }

    /// Locks a card, and undoes whatever was done to its `meta.json` since it was `trusted`, apart from
    /// checks and holds that were added.
    pub fn lock_restored(board: &Board, trusted: &Self) -> Result<Option<Locked>> {
        let Some(lock) = still_at(&trusted.dir, Flock::wait(&trusted.dir)?)? else { return Ok(None) };
        let found = Self::read(board, &trusted.dir).filter(|card| card.text != trusted.text);
        let mut card = Locked { card: trusted.clone(), lock };
        if let Some(found) = found {
            disk::write(&trusted.dir.join("meta.json"), &trusted.text)?;
            card.update(|meta| meta.tighten(&found.meta))?;
        }
        Ok(Some(card))
    }

    /// The id of the job's first card.
    pub fn job(&self) -> &str {
        self.meta.job.as_ref().unwrap_or(&self.id)
    }

    pub fn branch(&self) -> String {
        self.meta.worktree_branch.clone().unwrap_or_else(|| names::default_branch(self.job()))
    }

    /// Whether [`Self::branch`] is the job's. Before its first run, a branch with the job's name is another's.
    pub fn has_branch(&self) -> bool {
        let has_started = self.state != State::Pending || !self.meta.runs.is_empty() || self.job() != self.id;
        has_started || !self.branch().starts_with("job/")
    }

    /// Whether the branch is bop's to delete once it has landed. One that the user named is theirs.
    pub fn owns_branch(&self) -> bool {
        !self.meta.by_hand && names::is_jobs_own(&self.branch(), self.job())
    }

    /// The failed job whose branch this card lands by hand.
    pub fn rescues(&self) -> Option<&str> {
        self.meta.parent.as_deref().filter(|_| self.meta.by_hand)
    }

    /// Why nothing of the card may run, if it came from an archive.
    pub fn quarantine(&self) -> Option<String> {
        let job = text::typed(self.job());
        self.meta.quarantined.then(|| {
            format!(
                "{NEEDS_APPROVAL}, as it was imported; see `bop inspect {job}` and `bop diff {job}`, then `bop approve {job}`"
            )
        })
    }

    /// When the job was dealt. A card that does not say is as old as its `meta.json`.
    pub fn created(&self) -> Timestamp {
        let written =
            || self.dir.join("meta.json").metadata().and_then(|file| file.modified()).ok()?.try_into().ok();
        self.meta.created.or_else(written).unwrap_or_else(format::now)
    }

    pub fn logs(&self) -> PathBuf {
        self.dir.join("logs")
    }

    pub fn output(&self) -> PathBuf {
        self.dir.join("output")
    }

    /// What earlier cards of the job handed to this one.
    pub fn input(&self) -> PathBuf {
        self.dir.join("input")
    }

    /// `spec.md` as it stands, or nothing.
    pub fn spec(&self) -> Result<String> {
        Ok(disk::read_text(&self.dir.join("spec.md"), MAX_SPEC_BYTES)?.unwrap_or_default())
    }

    /// What the card asks for: its description, and its spec unless that is one of `template_specs`.
    pub fn task(&self, template_specs: &[String]) -> Result<String> {
        let spec = self.spec()?;
        let written = !template_specs.iter().any(|template| template.trim() == spec.trim());
        let spec = if written { spec.replacen(BLANK_SPEC.trim(), "", 1) } else { String::new() };
        let description = self.meta.description.as_deref().unwrap_or_default().trim();
        let is_replaced = !spec.trim().is_empty() && self.meta.spec_from == Some(names::digest(description));
        let description = if is_replaced || spec.contains(description) { "" } else { description };
        Ok(format!("{description}\n\n{}", spec.trim()).trim().to_owned())
    }

    pub fn result(&self) -> Result<Option<String>> {
        disk::read_tail(&self.output().join("result.md"), 0, MAX_RESULT_BYTES)
    }
}

/// The lock goes with the folder, so one that was waited for may by then be on a card that has moved.
fn still_at(dir: &Path, lock: Option<Flock>) -> Result<Option<Flock>> {
    let Some(lock) = lock else { return Ok(None) };
    Ok(lock.is_at(dir)?.then_some(lock))
}

/// A card whose lock is held. Nothing else can rewrite or move one.
#[derive(Debug)]
pub struct Locked {
    card: Card,
    lock: Flock,
}

impl Deref for Locked {
    type Target = Card;

    fn deref(&self) -> &Card {
        &self.card
    }
}

impl Locked {
    pub fn update(&mut self, change: impl FnOnce(&mut Meta)) -> Result<()> {
        let mut meta = self.card.meta.clone();
        change(&mut meta);
        if meta != self.card.meta {
            let text = meta.rewrite(&self.card.text)?;
            disk::write(&self.card.dir.join("meta.json"), &text)?;
            self.card.meta = meta;
            self.card.text = text;
            self.touch()?;
        }
        Ok(())
    }

    /// Has the services look at the card again. They see no change inside it, but they see this.
    pub fn touch(&self) -> Result<()> {
        Ok(self.lock.folder().set_modified(SystemTime::now())?)
    }

    /// Renames the card's folder to `<glyph>-<id>.jobcard`.
    pub fn show_glyph(&mut self, glyph: Glyph) -> Result<()> {
        let to = self.dir.with_file_name(format!("{glyph}-{}", names::folder(&self.id)));
        if to != self.dir {
            disk::rename_new(&self.dir, &to)?;
            self.card.dir = to;
        }
        Ok(())
    }

    /// Moves the card to another state of its team.
    pub fn move_to(&mut self, board: &Board, state: State) -> Result<()> {
        let state_dir = board.state_dir(self.team.as_deref(), state);
        disk::make_dir(&state_dir)?;
        let name = self.dir.file_name().unwrap_or_default().to_string_lossy();
        // `merged/` is searched by name alone, so there the name must give the id.
        let keeps_name = state != State::Merged || names::id_of_folder(&name) == Some(&self.id);
        let mut to = state_dir.join(if keeps_name { name.into_owned() } else { names::folder(&self.id) });
        if to.exists() {
            // Another card's folder has this name. The other suffix, or a glyph, gives the same id.
            let mut others = names::folders(&self.id).map(|name| state_dir.join(name));
            to = others.find(|free| !free.exists()).unwrap_or(to);
        }
        // Reaping or the gate makes these moves again from what the card says.
        let is_implied = self.state == State::Running || matches!(state, State::Running | State::Merged);
        if is_implied {
            disk::rename_new_unsynced(&self.dir, &to)?
        } else {
            disk::rename_new(&self.dir, &to)?
        }
        self.card.dir = to;
        self.card.state = state;
        Ok(())
    }
}
