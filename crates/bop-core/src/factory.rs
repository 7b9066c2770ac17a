//! All that the dispatcher, a runner and the gate work with.

use std::thread;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::board::journal::{self, Event};
use crate::board::{Board, Settings};
use crate::confinement::Confinement;
use crate::disk;
use crate::machine::Machine;
use crate::pool::Pool;
use crate::repo::Repo;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Factory {
    /// Each process knows its own.
    #[serde(skip)]
    pub machine: Machine,
    pub board: Board,
    pub settings: Settings,
    pub repo: Repo,
    pub confinement: Confinement,
    pub pool: Pool,
}

impl Factory {
    pub fn open(board: &Board, machine: &Machine) -> Result<Self> {
        let settings = board.settings()?;
        let (repo, confinement) = thread::scope(|scope| {
            let probe = scope.spawn(|| Confinement::probe(settings.config.sandbox.enabled));
            (Repo::open(board, &settings.config), probe.join().expect("probing does not panic"))
        });
        let repo = repo?;
        let pool = Pool::of(machine, board, &repo)?;
        Ok(Self { machine: machine.clone(), board: board.clone(), settings, repo, confinement, pool })
    }

    pub fn record(&self, event: Event) -> Result<()> {
        journal::record(&self.board, &self.settings.config, event)
    }

    /// Why nothing should be started, if a disk is full. What fails then is not the card's fault.
    pub fn full_disk(&self) -> Option<String> {
        let full = [self.board.dir(), &self.repo.at.git_dir, self.pool.dir()]
            .into_iter()
            .find(|path| disk::is_full(path))?;
        Some(format!("the disk that holds {} is full; work resumes when there is room", full.display()))
    }
}
