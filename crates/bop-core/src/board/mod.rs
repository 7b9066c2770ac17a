//! The board: where cards and settings lie, and how a card is found.

pub mod backlog;
pub mod card;
pub mod deal;
mod defaults;
pub mod index;
pub mod job;
pub mod journal;
pub mod lineage;
pub mod logs;
pub mod memory;
pub mod poker;
pub mod service;
pub mod trouble;
pub mod watch;

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use self::card::Card;
use crate::disk::{self, Flock, MIB};
use crate::format::config::{Config, Providers};
use crate::format::{self, meta, names};

pub const FOLDER: &str = ".cards";

/// How many cards of a state are read in search of one whose folder has been renamed.
const MAX_SEARCHED: usize = 100;

const VERSION_FILE: &str = "format_version";

/// Names on the board that are not teams.
const RESERVED: [&str; 4] = ["stages", "templates", "memory", VERSION_FILE];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Pending,
    Running,
    Done,
    Failed,
    Merged,
}

impl State {
    /// In the order that cards move, so that a scan meets a card that moves on ahead of it.
    pub const ALL: [Self; 5] = [Self::Pending, Self::Running, Self::Done, Self::Failed, Self::Merged];
    /// The states that stay small. `merged/` grows for ever, and is not read unless it must be.
    pub const LIVE: [Self; 4] = [Self::Pending, Self::Running, Self::Done, Self::Failed];

    pub fn name(self) -> &'static str {
        ["pending", "running", "done", "failed", "merged"][self as usize]
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|state| state.name() == name)
    }
}

impl fmt::Display for State {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(self.name())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Board {
    dir: PathBuf,
}

/// What the user has set.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Settings {
    pub config: Config,
    pub providers: Providers,
    pub warnings: Vec<String>,
}

pub(crate) struct Scratch {
    /// It comes first, so that it is deleted before the turn ends.
    pub dir: TempDir,
    _turn: Option<Flock>,
}

impl Board {
    pub fn at(dir: &Path) -> Result<Self> {
        ensure!(dir.is_dir(), "there is no board at {}; run `bop init` to make one", dir.display());
        ensure!(
            dir.join(State::Pending.name()).is_dir() || !dir.join(FOLDER).is_dir(),
            "{} is no board, but holds one; name {} instead",
            dir.display(),
            dir.join(FOLDER).display()
        );
        let path = dir.join(VERSION_FILE);
        if let Some(text) = disk::read_text(&path, MIB)? {
            let version = text.trim().parse().ok().context("it must hold a whole number; correct it");
            version
                .and_then(|version| format::check_version("board", version))
                .with_context(|| path.display().to_string())?;
        }
        let dir = fs_err::canonicalize(dir)?;
        // A team's folder looks like a board, but one without the checks.
        let is_board = |above: &&Path| above.ends_with(FOLDER) || above.join(".state/config-seen").exists();
        if let Some(board) = dir.ancestors().skip(1).take(2).find(is_board).filter(|_| !is_board(&&*dir)) {
            bail!("{} is part of a board; name {} instead", dir.display(), board.display());
        }
        Ok(Self { dir })
    }

    /// The board in `start` or the nearest folder above it, within one repository.
    pub fn find(start: &Path) -> Result<Option<Self>> {
        for folder in start.ancestors() {
            if folder.join(FOLDER).is_dir() {
                return Self::at(&main_checkouts_board(folder).unwrap_or(folder.join(FOLDER))).map(Some);
            }
            // A submodule's `.git` is a file, so the search goes on to its superproject.
            if folder.join(".git").is_dir() {
                break;
            }
        }
        Ok(None)
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// For a process that outlives the user's attention.
    pub fn check_in_place(&self) -> Result<()> {
        ensure!(
            self.dir.is_dir(),
            "{} has been moved or deleted; start bop again where it is now",
            self.dir.display()
        );
        Ok(())
    }

    /// A path among bop's own state.
    pub fn state_path(&self, name: &str) -> PathBuf {
        self.dir.join(".state").join(name)
    }

    /// As [`Self::state_path`], for writing: the folder is made, and hides itself from git.
    pub fn prepare_state(&self, name: &str) -> Result<PathBuf> {
        let (path, ignore) = (self.state_path(name), self.state_path(".gitignore"));
        fs_err::create_dir_all(path.parent().unwrap_or(&self.dir))?;
        if !ignore.exists() {
            disk::write(&ignore, "*\n")?;
        }
        Ok(path)
    }

    /// Changes a record among bop's own state whose loss costs only time. Writers take turns.
    pub(crate) fn change_state<Record: Default + Serialize + DeserializeOwned, T>(
        &self,
        name: &str,
        change: impl FnOnce(&mut Record) -> T,
    ) -> Result<T> {
        let path = self.prepare_state(name)?;
        let _turn = Flock::wait(&self.state_path(""))?;
        let mut record = disk::read_cache(&path).unwrap_or_default();
        let before = disk::json(&record)?;
        let result = change(&mut record);
        if disk::json(&record)? != before {
            disk::write(&path, disk::json(&record)?)?;
        }
        Ok(result)
    }

    /// Waits for the lock on a folder among bop's own state.
    pub(crate) fn lock_state(&self, name: &str) -> Result<Option<Flock>> {
        let dir = self.prepare_state(name)?;
        fs_err::create_dir_all(&dir)?;
        Flock::wait(&dir)
    }

    /// An empty folder among bop's own state, for one user at a time. What earlier ones abandoned is deleted.
    pub(crate) fn scratch(&self, name: &str) -> Result<Scratch> {
        let (area, turn) = (self.state_path(name), self.lock_state(name)?);
        disk::clear(&area)?;
        Ok(Scratch { dir: TempDir::new_in(area)?, _turn: turn })
    }

    /// The teams, after `None`, which is the board's own five states.
    pub fn teams(&self) -> Result<Vec<Option<String>>> {
        let mut teams = vec![None];
        for path in disk::entries(&self.dir)? {
            let name =
                path.file_name().and_then(|name| name.to_str()).filter(|name| check_team(name).is_ok());
            teams.extend(name.filter(|_| path.is_dir()).map(|name| Some(name.to_owned())));
        }
        teams.sort();
        Ok(teams)
    }

    pub fn state_dir(&self, team: Option<&str>, state: State) -> PathBuf {
        self.dir.join(team.unwrap_or_default()).join(state.name())
    }

    /// The folders of `states` in every team, state by state. They need not exist.
    pub fn state_dirs(&self, states: &[State]) -> Result<Vec<PathBuf>> {
        let teams = self.teams()?;
        let of_state = |&state| teams.iter().map(move |team| self.state_dir(team.as_deref(), state));
        Ok(states.iter().flat_map(of_state).collect())
    }

    /// What lies in the folders of `states`, up to `limit` from each.
    pub fn folders(&self, states: &[State], limit: usize) -> Result<Vec<PathBuf>> {
        let mut folders = Vec::new();
        for dir in self.state_dirs(states)? {
            for entry in disk::if_found(fs_err::read_dir(dir))?.into_iter().flatten().take(limit) {
                folders.push(entry?.path());
            }
        }
        Ok(folders)
    }

    /// Visits every card in `states`, one at a time. A state is listed only when its turn comes.
    pub fn each_card(&self, states: &[State], mut visit: impl FnMut(Card)) -> Result<()> {
        for dir in self.state_dirs(states)? {
            for entry in disk::if_found(fs_err::read_dir(dir))?.into_iter().flatten() {
                Card::read(self, &entry?.path()).into_iter().for_each(&mut visit);
            }
        }
        Ok(())
    }

    /// The cards in `states` whose folders the user has renamed, so that their names do not give their ids.
    /// Finding one means reading every card, so on a large board this stops early.
    pub fn renamed_cards(&self, states: &[State]) -> Result<Vec<Card>> {
        let cards = self.folders(states, MAX_SEARCHED)?.into_iter().filter_map(|dir| Card::read(self, &dir));
        Ok(cards.filter(|card| id_of(&card.dir) != Some(&card.id)).collect())
    }

    /// Warnings of what was probably meant as a card, and is not named or placed like one.
    pub fn strays(&self) -> Result<Vec<String>> {
        let is_hidden = |dir: &Path| dir.file_name().is_some_and(|name| name.as_encoded_bytes()[0] == b'.');
        let misnamed = self.folders(&[State::Pending], usize::MAX)?.into_iter();
        let misnamed = misnamed.filter(|dir| !is_hidden(dir) && id_of(dir).is_none() && dir.is_dir());
        let mut warnings = Vec::from_iter(
            misnamed.map(|dir| format!("{} is no card; end its name in .jobcard", dir.display())),
        );
        for team in self.teams()? {
            let inside = disk::entries(&self.dir.join(team.unwrap_or_default()))?;
            let misplaced = inside.iter().find(|dir| id_of(dir).is_some());
            warnings.extend(
                misplaced
                    .map(|dir| format!("{} is in no state's folder; move it into pending/", dir.display())),
            );
        }
        Ok(warnings)
    }

    /// The cards in `states` with this id whose folder's name gives that id. It takes constant time.
    pub fn cards_named(&self, id: &str, states: &[State]) -> Result<impl Iterator<Item = Card>> {
        let mut dirs = self.state_dirs(states)?;
        dirs.retain(|dir| names::check("id", id, names::MAX_CARD_ID).is_ok() && dir.is_dir());
        let usual = Vec::from_iter(dirs.iter().map(|dir| dir.join(names::folder(id))));
        // With the glyphs there are many names to try, and listing a small folder is quicker.
        let others = dirs.into_iter().flat_map(move |dir| match disk::size(&dir) {
            Ok(..=4096) => disk::entries(&dir).unwrap_or_default(),
            _ => names::folders(id).map(|name| dir.join(name)).collect(),
        });
        let others =
            others.filter(move |place| id_of(place) == Some(id) && !place.ends_with(names::folder(id)));
        Ok(usual
            .into_iter()
            .chain(others)
            .filter(|place| place.is_dir())
            .filter_map(|place| Card::read(self, &place))
            .filter(move |card| card.id == id))
    }

    pub fn card_named(&self, id: &str, states: &[State]) -> Result<Option<Card>> {
        Ok(self.cards_named(id, states)?.next())
    }

    /// The card with this id, also under a folder name of the user's own. A merged card has its id as its name.
    pub fn look_up(&self, id: &str) -> Result<Option<Card>> {
        // Of two cards with one id, it is the one that has started that has a right to it.
        const STARTED_FIRST: [State; 5] =
            [State::Running, State::Done, State::Failed, State::Merged, State::Pending];
        let mut found = self.card_named(id, &STARTED_FIRST)?;
        if found.is_none() {
            self.each_card(&State::LIVE, |card| found = found.take().or((card.id == id).then_some(card)))?;
        }
        // Both looks can miss a card that is on the move.
        found.map_or_else(|| self.card_named(id, &State::ALL), |card| Ok(Some(card)))
    }

    pub fn card(&self, id: &str) -> Result<Card> {
        if let Some(card) = self.look_up(id)? {
            return Ok(card);
        }
        let renamed = self.renamed_cards(&[State::Merged])?.into_iter().find(|card| card.id == id);
        renamed.with_context(|| format!("no card has the id {id:?}; `bop list` shows the ids"))
    }

    /// The text of `config.toml`. One that bop has read must not vanish, as it does on another branch.
    pub(crate) fn config_text(&self) -> Result<String> {
        let (path, seen) = (self.dir.join("config.toml"), self.state_path("config-seen"));
        match disk::read_text(&path, MIB)? {
            Some(text) if !text.is_empty() || disk::size(&seen)? == 0 => Ok(text),
            None if !seen.exists() => Ok(String::new()),
            // An empty file is what an editor leaves for a moment as it saves.
            _ => bail!(
                "{} has vanished or is empty, and bop will not go on without its checks; \
                 bring it back, or delete {} to use the defaults",
                path.display(),
                seen.display()
            ),
        }
    }

    pub fn settings(&self) -> Result<Settings> {
        let path = self.dir.join("config.toml");
        let (config, warnings) =
            Config::parse(&self.config_text()?).with_context(|| path.display().to_string())?;
        let warnings = warnings.iter().map(|warning| format!("{}: {warning}", path.display())).collect();
        let path = self.dir.join("providers.json");
        let providers = disk::read_text(&path, MIB)?.map(|text| meta::from_json(&text)).transpose();
        Ok(Settings {
            config,
            providers: providers.with_context(|| path.display().to_string())?.unwrap_or_default(),
            warnings,
        })
    }

    /// Notes that `config.toml` is there, so that [`Self::settings`] can tell if it vanishes.
    pub fn remember_config(&self) -> Result<()> {
        if disk::size(&self.state_path("config-seen"))? == 0 && disk::size(&self.dir.join("config.toml"))? > 0
        {
            disk::write(&self.prepare_state("config-seen")?, "config.toml\n")?;
        }
        Ok(())
    }
}

/// A linked worktree gets a copy of the settings that are committed, with no cards. The board is the original.
fn main_checkouts_board(checkout: &Path) -> Option<PathBuf> {
    let has_cards = |checkout: &Path| checkout.join(FOLDER).join(State::Pending.name()).is_dir();
    let link = fs_err::read_to_string(checkout.join(".git")).ok().filter(|_| !has_cards(checkout))?;
    let git_dir = checkout.join(link.strip_prefix("gitdir: ")?.trim_end());
    let main = git_dir.parent().filter(|all| all.ends_with(".git/worktrees"))?.ancestors().nth(2)?;
    has_cards(main).then(|| main.join(FOLDER))
}

/// The id that a folder's name gives, if it is a card's.
pub fn id_of(dir: &Path) -> Option<&str> {
    names::id_of_folder(dir.file_name()?.to_str()?)
}

pub fn check_team(name: &str) -> Result<()> {
    names::check("team", name, names::MAX_NAME)?;
    let taken =
        RESERVED.contains(&name) || State::named(name).is_some() || names::id_of_folder(name).is_some();
    ensure!(!taken, "{name:?} cannot be a team, as the board uses that name itself");
    Ok(())
}
