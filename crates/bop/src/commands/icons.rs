use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, ensure};
use bop_core::board::card::Card;
use bop_core::board::index::Index;
use bop_core::board::{Board, State, journal};
use bop_core::format;
use jiff::Timestamp;
use serde_json::json;

use crate::desktop::awake::Awake;
use crate::desktop::icons::{self, RECENT, Thumbnail};
use crate::views::live::{Live, Wake};
use crate::views::overview;
use crate::{App, ui};

/// How long the watcher draws before it looks at the board again.
const TURN: Duration = Duration::from_secs(1);

/// Keep each card's thumbnail and folder icon in step with its state
///
/// It sees to the cards that are not merged and to the last 100 jobs that are. `bop factory install` runs it
/// as a service.
#[derive(clap::Args)]
pub struct Args {
    /// Bring them up to date, and exit
    #[arg(long)]
    once: bool,
    /// Also keep the machine from sleeping while the factory has work
    #[arg(long, conflicts_with = "once")]
    keep_awake: bool,
}

impl Args {
    pub fn run(self, app: &App) -> Result<()> {
        let board = app.board()?;
        let mut painter = Painter::default();
        if self.once {
            let Tally { cards, drawn, failed, .. } =
                painter.catch_up(&Index::read(&board)?, Duration::MAX)?;
            let text = format!("Drew {drawn} of {}.", ui::count(cards, "thumbnail"));
            app.report(json!({ "cards": cards, "drawn": drawn }), text)?;
            ensure!(failed == 0, "{} could not be drawn", ui::count(failed, "thumbnail"));
            return Ok(());
        }
        let (mut live, mut awake) = (Live::start(&board)?, Awake::default());
        let (mut wake, mut is_behind) = (Wake::Changed, false);
        while !matches!(wake, Wake::Stop) {
            let has_changed = matches!(wake, Wake::Changed);
            if has_changed && self.keep_awake {
                awake.follow(live.index());
            }
            if has_changed || is_behind {
                is_behind = painter.catch_up(live.index(), TURN)?.is_behind;
            }
            wake = live.wait(is_behind.then_some(Duration::ZERO))?;
        }
        Ok(())
    }
}

/// A card's `meta.json`, and when its spec was written.
type Sight = (String, Option<SystemTime>);

/// Remembers what it has seen, so that a change to one card costs one picture.
#[derive(Default)]
struct Painter {
    /// Each live card's id, by its folder, and how it looked when it was last drawn.
    seen: HashMap<PathBuf, (String, Option<Sight>)>,
    /// Merged cards that have yet to be drawn, the newest last.
    merged: Vec<Card>,
    looked: Option<Timestamp>,
}

#[derive(Default)]
struct Tally {
    cards: usize,
    drawn: usize,
    failed: usize,
    is_behind: bool,
}

impl Tally {
    /// Returns whether the card has been seen to. One that moved meanwhile may be back where it was.
    fn refresh(&mut self, board: &Board, card: &Card) -> bool {
        self.cards += 1;
        match icons::refresh(board, card) {
            Ok(Thumbnail::Drawn) => self.drawn += 1,
            Ok(Thumbnail::Current) => {}
            Ok(Thumbnail::LeftAlone) => return false,
            Err(error) => {
                self.failed += 1;
                ui::warn(format!("{}: {error:#}", card.id));
            }
        }
        true
    }
}

impl Painter {
    /// Draws what has changed, for about `limit` at most.
    fn catch_up(&mut self, index: &Index, limit: Duration) -> Result<Tally> {
        let merged = self.newly_merged(index)?;
        self.merged.extend(merged);
        let (mut tally, mut began) = (Tally::default(), None);
        let mut has_time = || began.get_or_insert_with(Instant::now).elapsed() < limit;
        // A large backlog must not hold up the cards that are on the move.
        let cards =
            [State::Running, State::Done, State::Failed, State::Pending].map(|state| index.cards(state));
        for card in cards.into_iter().flatten().filter(|card| card.problem.is_none()) {
            let written = card.dir.join("spec.md").metadata().and_then(|spec| spec.modified()).ok();
            let sight = Some((card.text.clone(), written));
            let (_, seen) = self.seen.entry(card.dir.clone()).or_insert((card.id.clone(), None));
            if *seen != sight {
                *seen = sight.filter(|_| has_time() && tally.refresh(&index.board, card));
                tally.is_behind |= seen.is_none();
            }
        }
        while let Some(card) = self.merged.pop_if(|_| has_time()) {
            tally.refresh(&index.board, &card);
        }
        tally.is_behind |= !self.merged.is_empty();
        Ok(tally)
    }

    /// The cards that have gone to `merged/`: those that were seen before, and those that were too quick.
    fn newly_merged(&mut self, index: &Index) -> Result<Vec<Card>> {
        let board = &index.board;
        let Some(since) = self.looked.replace(format::now()) else {
            return Ok(overview::merged_jobs(board, RECENT)?.into_iter().rev().flatten().collect());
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
