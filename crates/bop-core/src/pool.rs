//! Where runs take place: numbered slots in the user's cache folder, each locked by whoever uses it.
//!
//! ```text
//! <cache>/bop/<project>-<digest>/
//!     <slot>/claim.json         the run that has this workspace
//!     pods/<slot>/run.json      the run that has a pod
//! ```
//!
//! A claim is written before a run starts, and removed when its work is saved. A slot with one is never reused,
//! and whoever finds it unlocked can finish what its runner began.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::board::{Board, State};
use crate::disk::{self, Flock};
use crate::format::names;
use crate::machine::Machine;
use crate::repo::Repo;

/// The gate has a slot to itself, so that no agent can leave anything in the folders that it keeps.
pub const GATE_SLOT: usize = 0;
const REGISTER: &str = "pools.json";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pool {
    dir: PathBuf,
    /// The name of a checkout in its slot.
    pub project: String,
}

/// The slots of one kind.
pub struct Slots<'a> {
    pool: &'a Pool,
    dir: PathBuf,
    claim: &'static str,
    /// The field of a claim that names its job.
    job_key: &'static str,
}

/// A slot whose lock is held.
pub struct Slot {
    pub number: usize,
    pub dir: PathBuf,
    pub claim: PathBuf,
    pub lock: Flock,
}

impl Pool {
    pub fn of(machine: &Machine, board: &Board, repo: &Repo) -> Result<Self> {
        let project = project_name(repo);
        let name = format!("{project}-{}", names::digest_of(board.dir()));
        let existing = machine
            .cache
            .ancestors()
            .find(|folder| folder.exists())
            .context("the cache folder is not absolute")?;
        // The sandbox goes by real paths.
        let dir = fs_err::canonicalize(existing)?
            .join(machine.cache.strip_prefix(existing)?)
            .join("bop")
            .join(name);
        // Inside the checkout, build tools would find the user's own manifests and packages above them.
        if dir.starts_with(&repo.at.root) && repo.at.root != machine.home {
            bail!(
                "workspaces must lie outside the repository, and {} does not; set XDG_CACHE_HOME",
                dir.display()
            );
        }
        Ok(Self { dir, project })
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Notes on the board that this is its pool, as a board that moves gets another.
    pub fn register(&self, board: &Board) -> Result<()> {
        let mut pools = registered(board);
        if pools.insert(board.dir().to_owned(), self.clone()).is_none_or(|before| before.dir != self.dir) {
            disk::write(&board.prepare_state(REGISTER)?, disk::json(&pools)?)?;
        }
        Ok(())
    }

    /// The pools that the board had before it moved. If it was copied, they are still the original's.
    pub fn former(board: &Board) -> Vec<Self> {
        let has_left = |place: &Path| !place.join(State::Running.name()).exists() && place != board.dir();
        registered(board).into_iter().filter(|(place, _)| has_left(place)).map(|(_, pool)| pool).collect()
    }

    /// Notes the repository's tags for workspaces, where builds ask `git describe` for a version.
    pub fn seed(&self, repo: &Repo) -> Result<()> {
        let tags =
            repo.git().feed(&["for-each-ref", "--format=%(objectname) %(refname)", "refs/tags"], &[])?;
        self.make_dir()?;
        disk::write_unsynced(&self.dir.join("tags"), tags)
    }

    /// Workspaces hold copies of the user's code and secrets, so they are the user's alone.
    fn make_dir(&self) -> Result<()> {
        disk::make_private_dir(&self.dir).map_err(|error| anyhow!("{error:#}; set XDG_CACHE_HOME"))
    }

    pub fn workspaces(&self) -> Slots<'_> {
        Slots { pool: self, dir: self.dir.clone(), claim: "claim.json", job_key: "job" }
    }

    pub fn pods(&self) -> Slots<'_> {
        Slots { pool: self, dir: self.dir.join("pods"), claim: "run.json", job_key: "job_id" }
    }
}

fn registered(board: &Board) -> BTreeMap<PathBuf, Pool> {
    disk::read_cache(&board.state_path(REGISTER)).unwrap_or_default()
}

fn project_name(repo: &Repo) -> String {
    let name = repo.at.root.file_name().map(|name| names::slug(&name.to_string_lossy()));
    // The slot's own files must keep their names.
    name.filter(|name| !["", "index", "tmp", "empty"].contains(&name.as_str())).unwrap_or("project".into())
}

impl Slots<'_> {
    /// Those that have been used, in order.
    pub fn numbers(&self) -> Result<Vec<usize>> {
        let number = |dir: &PathBuf| dir.file_name()?.to_str()?.parse().ok();
        let mut numbers = Vec::from_iter(disk::entries(&self.dir)?.iter().filter_map(number));
        numbers.sort();
        Ok(numbers)
    }

    fn claim(&self, number: usize) -> PathBuf {
        self.dir.join(number.to_string()).join(self.claim)
    }

    /// The job whose run has the slot. A power cut can empty a claim that holds no work, which then names none.
    pub fn claimant(&self, number: usize) -> Result<Option<String>> {
        let path = self.claim(number);
        match disk::size(&path)? {
            0 => Ok(path.exists().then(String::new)),
            _ => Ok(disk::read_json::<Value>(&path)?
                .map(|claim| claim[self.job_key].as_str().unwrap_or_default().into())),
        }
    }

    pub fn try_take(&self, number: usize) -> Result<Option<Slot>> {
        let dir = self.dir.join(number.to_string());
        if !dir.is_dir() {
            self.pool.make_dir()?;
            disk::make_dir(&dir)?;
        }
        Ok(Flock::try_take(&dir)?.map(|lock| Slot { number, dir, claim: self.claim(number), lock }))
    }

    /// Takes the lowest slot from `first` on that is neither locked nor claimed.
    pub fn take_free(&self, first: usize) -> Result<Slot> {
        for number in (first..).filter(|&number| !self.claim(number).exists()) {
            if let Some(slot) = self.try_take(number)?.filter(|slot| !slot.claim.exists()) {
                return Ok(slot);
            }
        }
        unreachable!("there are more slots than runs")
    }

    /// Hands `save` each claim that a dead run left: those of `job`, or all. It removes the claim, and gives lines
    /// for the card's log.
    pub fn salvage<Claim: DeserializeOwned>(
        &self,
        job: Option<&str>,
        mut save: impl FnMut(Slot, Claim) -> Result<Vec<String>>,
    ) -> Result<Vec<String>> {
        let mut notes = Vec::new();
        for number in self.numbers()? {
            let is_wanted =
                || anyhow::Ok(self.claimant(number)?.is_some_and(|own| job.is_none_or(|job| job == own)));
            while is_wanted()? {
                match self.try_take(number)? {
                    Some(_) if !is_wanted()? => {}
                    Some(slot) if disk::size(&slot.claim)? == 0 => disk::remove(&slot.claim)?,
                    Some(slot) => {
                        let claim = disk::read_json(&slot.claim)?.context("the claim has gone")?;
                        notes.extend(save(slot, claim)?);
                    }
                    None if job.is_none() => break,
                    // This job's work is being saved. To wait for the lock could be to wait for the slot's next run.
                    None => thread::sleep(Duration::from_millis(10)),
                }
            }
        }
        Ok(notes)
    }
}
