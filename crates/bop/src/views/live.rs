//! Sleeps until a live view has something new to show.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use bop_core::board::index::Index;
use bop_core::board::service::Service;
use bop_core::board::watch::Watch;
use bop_core::board::{Board, State};
use bop_core::dispatch::lease;
use bop_core::dispatch::rests::Rests;

/// A busy board changes faster than anyone reads.
const PAUSE: Duration = Duration::from_millis(150);

/// A [`Watch`] also wakes for its own rescans, and to explain the board afresh starts git. So this tells a
/// wake from a change, by a digest of all that a view is made of.
pub struct Live {
    watch: Watch,
    digest: u64,
}

pub enum Wake {
    Changed,
    Same,
    /// A signal has asked this process to stop.
    Stop,
}

impl Live {
    pub fn start(board: &Board) -> Result<Self> {
        let mut live = Self { watch: Watch::start(board)?, digest: 0 };
        live.digest = live.look()?;
        Ok(live)
    }

    pub fn index(&self) -> &Index {
        &self.watch.index
    }

    pub fn wait(&mut self, patience: Option<Duration>) -> Result<Wake> {
        thread::sleep(PAUSE);
        self.watch.wait(patience)?;
        let digest = self.look()?;
        Ok(match std::mem::replace(&mut self.digest, digest) {
            _ if self.watch.stopping => Wake::Stop,
            before if before == digest => Wake::Same,
            _ => Wake::Changed,
        })
    }

    fn look(&mut self) -> Result<u64> {
        let (index, mut hasher) = (&self.watch.index, DefaultHasher::new());
        let board = &index.board;
        let written = |path: PathBuf| path.metadata().and_then(|file| file.modified()).ok();
        // A card that is made by hand appears a file at a time.
        let mut unfinished = Vec::new();
        for card in index.all() {
            let spec = (card.state == State::Pending).then(|| written(card.dir.join("spec.md")));
            let is_alive = card.state == State::Running && lease::live(card)?.is_some();
            (&card.dir, &card.text, &card.problem, spec, is_alive).hash(&mut hasher);
            unfinished.extend((card.problem.is_some() || spec == Some(None)).then(|| card.dir.clone()));
        }
        let settings = ["config.toml", "providers.json"].map(|name| board.dir().join(name));
        for path in board.state_dirs(&[State::Merged])?.into_iter().chain(settings) {
            written(path).hash(&mut hasher);
        }
        for service in Service::ALL {
            service.owner(board)?.map(|owner| owner.pid).hash(&mut hasher);
        }
        Rests::read(board).current().for_each(|rest| rest.until.hash(&mut hasher));
        jiff::ZonedDateTime::now().date().hash(&mut hasher);
        self.watch.watch_inside(unfinished)?;
        Ok(hasher.finish())
    }
}
