use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use bop_core::board::card::Card;
use bop_core::board::index::Index;
use bop_core::board::{State, journal};
use bop_core::format;
use jiff::Timestamp;
use serde_json::json;
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::desktop::icons::{self, Thumbnail};
use crate::live::{Live, Wake};
use crate::{App, overview, ui};

/// How many of the jobs that merged before the start are looked at.
const RECENT: usize = 100;
const RETRY: Duration = Duration::from_secs(1);

/// Keep each card's thumbnail and folder icon in step with its state
///
/// It sees to the cards that are not merged and to the last 100 jobs that are. `bop factory install` runs it
/// as a service.
#[derive(clap::Args)]
pub struct Args {
    /// Bring them up to date, and exit
    #[arg(long)]
    once: bool,
}

impl Args {
    pub fn run(self, app: &App) -> Result<()> {
        let board = app.board()?;
        let mut painter = Painter::default();
        if self.once {
            let Tally { cards, drawn, failed, .. } = painter.catch_up(&Index::read(&board)?, &|| false)?;
            match app.json {
                true => ui::json(&json!({ "cards": cards, "drawn": drawn }))?,
                false => ui::say(format!("Drew {} of {}.", drawn, ui::count(cards, "thumbnail")))?,
            }
            ensure!(failed == 0, "{} could not be drawn", ui::count(failed, "thumbnail"));
            return Ok(());
        }
        let mut live = Live::start(&board)?;
        let stopping = Arc::default();
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register(signal, Arc::clone(&stopping))?;
        }
        let mut is_behind = true;
        loop {
            let is_stopped = || stopping.load(Ordering::Relaxed);
            is_behind = is_behind && painter.catch_up(live.index(), &is_stopped)?.missed > 0;
            match live.wait(is_behind.then_some(RETRY))? {
                Wake::Changed => is_behind = true,
                Wake::Same => {}
                Wake::Stop => return Ok(()),
            }
        }
    }
}

/// A card's `meta.json`, and when its spec was written.
type Sight = (String, Option<SystemTime>);

/// Remembers what it has seen, so that a change to one card costs one picture.
#[derive(Default)]
struct Painter {
    /// Each live card's id, by its folder, and how it looked when it was last drawn.
    seen: HashMap<PathBuf, (String, Option<Sight>)>,
    looked: Option<Timestamp>,
}

#[derive(Default)]
struct Tally {
    cards: usize,
    drawn: usize,
    failed: usize,
    /// Cards that moved while they were drawn, and may be back where they were.
    missed: usize,
}

impl Painter {
    /// Drawing a large board takes a while, so it ends early once it `is_stopped`.
    fn catch_up(&mut self, index: &Index, is_stopped: &dyn Fn() -> bool) -> Result<Tally> {
        let merged = self.newly_merged(index)?;
        let mut tally = Tally::default();
        let cards = index.all().chain(&merged).filter(|card| card.problem.is_none());
        for card in cards.take_while(|_| !is_stopped()) {
            let written = card.dir.join("spec.md").metadata().and_then(|spec| spec.modified()).ok();
            let sight = Some((card.text.clone(), written));
            let (_, seen) = self.seen.entry(card.dir.clone()).or_insert((card.id.clone(), None));
            if std::mem::replace(seen, sight) == *seen {
                continue;
            }
            tally.cards += 1;
            match icons::refresh(&index.board, card) {
                Ok(Thumbnail::Drawn) => tally.drawn += 1,
                Ok(Thumbnail::Current) => {}
                Ok(Thumbnail::LeftAlone) => (*seen, tally.missed) = (None, tally.missed + 1),
                Err(error) => {
                    tally.failed += 1;
                    ui::complain("warning", &format!("{}: {error:#}", card.id));
                }
            }
        }
        merged.iter().for_each(|card| _ = self.seen.remove(&card.dir));
        Ok(tally)
    }

    /// The cards that have gone to `merged/`: those that were seen before, and those that were too quick.
    fn newly_merged(&mut self, index: &Index) -> Result<Vec<Card>> {
        let board = &index.board;
        let Some(since) = self.looked.replace(format::now()) else {
            return Ok(overview::merged_jobs(board, RECENT)?.concat());
        };
        let gone = self.seen.extract_if(|dir, _| index.at(dir).is_none()).map(|(_, (id, ..))| id);
        let landed = journal::landings(board, since, usize::MAX)?.into_iter().map(|landing| landing.id);
        let mut merged = Vec::new();
        for id in BTreeSet::from_iter(gone.chain(landed)) {
            if let Some(card) = board.card_named(&id, &[State::Merged])? {
                merged.extend(overview::job_of(board, card)?);
            }
        }
        Ok(merged)
    }
}
