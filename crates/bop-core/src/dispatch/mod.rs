//! The dispatcher: starts a runner for each card that is ready, and reaps the runs that have died.

mod attempt;
pub mod cluster;
pub mod lease;
mod patrol;
pub mod plan;
mod prompt;
pub mod providers;
pub(crate) mod reap;
mod route;
pub mod runner;
mod settle;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::process::Output;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Result, bail};

use self::patrol::{PATROL, Patrol};
use self::plan::{Plan, Planner, Until};
use self::providers::{Adapter, Rest, Rests};
use self::runner::Order;

pub(crate) use self::settle::KILLED;
use crate::board::card::Card;
use crate::board::index::Index;
use crate::board::journal::Today;
use crate::board::{Board, State, job, trouble};
use crate::confinement::Confinement;
use crate::factory::Factory;
use crate::format::config::Executor;
use crate::format::{self, names};
use crate::process;
use crate::shift::{Mode, Next, Shift};
use crate::workspace::Workspace;

/// How long the dispatcher waits for orphans to be reaped before it turns to other cards.
const REAP_PATIENCE: Duration = Duration::from_secs(3);
/// A card made by hand is incomplete for a moment, which is nothing to tell the user about.
const SETTLING: Duration = Duration::from_secs(3);
const RETRY: Duration = Duration::from_secs(1);
/// After this many errors of its own with a card, the dispatcher tells the user, and no longer waits for it.
const MAX_ERRORS: u32 = 3;

/// Whether a card is running, can start, or will when a cooldown ends.
pub(crate) fn has_work(factory: &Factory, index: &Index) -> Result<bool> {
    let is_sound = |card: &Card| trouble::of(&factory.board, card).is_none();
    if index.cards(State::Running).any(|card| card.problem.is_none() && is_sound(card)) {
        return Ok(true);
    }
    let mut planner = Planner::new(factory, index, &mut Today::new(&factory.board))?;
    Ok(index.cards(State::Pending).any(|card| match planner.plan(card) {
        Plan::Start(_) => is_sound(card),
        Plan::Wait(wait) => matches!(wait.until, Until::Time(_)),
    }))
}

pub(crate) struct Dispatcher {
    max_workers: Option<usize>,
    today: Today,
    /// The runners that this process started and that have not exited, by card id, with the card's folder.
    launched: HashMap<String, PathBuf>,
    exited: Sender<(String, io::Result<Output>)>,
    exits: Receiver<(String, io::Result<Output>)>,
    patrol: Patrol,
    errors: HashMap<String, Trouble>,
    /// Since when each reason that needs the user has held.
    stuck: HashMap<(Option<String>, String), Instant>,
    salvaged: bool,
    started_any: bool,
    /// How many cards were in `done/` when the dispatcher was last idle.
    done: Option<usize>,
}

/// An error of bop's own with one card, such as a folder that it may not write to.
struct Trouble {
    reason: String,
    count: u32,
    retry_at: Instant,
}

impl Dispatcher {
    pub fn new(board: &Board, max_workers: Option<usize>) -> Self {
        let (exited, exits) = mpsc::channel();
        Self {
            max_workers,
            today: Today::new(board),
            launched: HashMap::new(),
            exited,
            exits,
            patrol: Patrol::default(),
            errors: HashMap::new(),
            stuck: HashMap::new(),
            salvaged: false,
            started_any: false,
            done: None,
        }
    }

    /// Fails if bop itself has, with a card.
    pub fn verdict(&self) -> Result<()> {
        self.errors.iter().try_for_each(|(id, error)| bail!("{id}: {}", error.reason))
    }

    pub fn tick(&mut self, shift: &mut Shift) -> Result<Next> {
        if self.patrol.last.is_none() {
            Self::start_up(shift)?;
        }
        let ended = self.collect_runners(shift)?;
        if ended || self.patrol.last.is_none_or(|last| last.elapsed() >= PATROL) {
            self.reap_orphans(shift)?;
        }
        self.salvage_once(shift);
        if shift.mode == Mode::Once && self.started_any {
            return Ok(if self.launched.is_empty() { Next::Exit } else { Next::Wait(Some(PATROL)) });
        }
        let patience = self.start_ready_cards(shift)?;
        if shift.mode == Mode::Once && !self.started_any {
            shift.log.info("no card is ready to start; `bop status` says why");
            return Ok(Next::Exit);
        }
        let running = !self.launched.is_empty() || shift.watch.index.cards(State::Running).len() > 0;
        if !running
            && shift.mode == Mode::Forever
            && shift.factory.settings.config.executor == Executor::Local
        {
            self.warm_up(shift);
        }
        let patience = patience.into_iter().chain(running.then_some(PATROL)).min();
        Ok(if self.launched.is_empty() { Next::Idle(patience) } else { Next::Wait(patience) })
    }

    /// Has a workspace ready for the next card, at the start and whenever the gate has taken a job.
    fn warm_up(&mut self, shift: &Shift) {
        let done = shift.watch.index.cards(State::Done).len();
        if self.done.replace(done).is_none_or(|before| done < before) && shift.factory.full_disk().is_none() {
            // Whatever keeps it from being ready is the next card's to report.
            Workspace::warm_up(&shift.factory).unwrap_or(());
        }
    }

    fn start_up(shift: &Shift) -> Result<()> {
        let factory = &shift.factory;
        Rests::user_is_back(&factory.board)?;
        factory
            .settings
            .warnings
            .iter()
            .chain(&factory.board.strays()?)
            .for_each(|warning| shift.log.warn(warning));
        if let Err(error) = factory.repo.at.exclude_cards(&factory.board) {
            shift
                .log
                .warn(&format!("on a branch without the board, git may not ignore its cards: {error:#}"));
        }
        if let Confinement::Missing(advice) = &factory.confinement {
            shift.log.warn(&format!("adapters and checks run unconfined: {advice}"));
        }
        Ok(())
    }

    /// Once the orphans are reaped, the work that is left belongs to cards that were moved or deleted during a run.
    fn salvage_once(&mut self, shift: &Shift) {
        if !self.salvaged && !self.patrol.is_reaping() {
            self.salvaged = true;
            match reap::salvage(&shift.factory, None) {
                Ok(notes) => notes.iter().for_each(|note| shift.log.info(note)),
                Err(error) => shift.log.warn(&format!("{error:#}")),
            }
        }
    }

    /// Takes note of the runners that have exited. Returns whether one did so without settling its card.
    fn collect_runners(&mut self, shift: &mut Shift) -> Result<bool> {
        let mut unsettled = false;
        for (id, output) in self.exits.try_iter().collect::<Vec<_>>() {
            let (output, dir) = (output?, self.launched.remove(&id).unwrap_or_default());
            // The events for its moves may still be on their way.
            let (index, name) = (&mut shift.watch.index, dir.file_name().unwrap_or_default());
            let places =
                State::LIVE.map(|state| dir.with_file_name("").with_file_name(state.name()).join(name));
            places.iter().for_each(|place| index.refresh(place));
            let card = places.iter().find_map(|place| index.at(place));
            unsettled |= !output.status.success();
            let card = card.cloned();
            match card {
                Some(card) if output.status.code().is_some_and(|code| code != 0) => {
                    let said = String::from_utf8_lossy(&output.stderr);
                    self.blame(shift, &card, said.trim().trim_start_matches("error: "))?;
                }
                Some(card) if output.status.success() => {
                    self.absolve(shift, &card)?;
                    shift.log.info(&outcome_line(&card));
                }
                _ if output.status.success() => {}
                _ => shift.log.warn(&format!("{id}: its runner {}", process::describe(output.status))),
            }
        }
        Ok(unsettled)
    }

    fn blame(&mut self, shift: &mut Shift, card: &Card, reason: &str) -> Result<()> {
        let id = &card.id;
        let last = self.errors.remove(id);
        if last.as_ref().is_none_or(|last| last.reason != reason) {
            shift.log.warn(&format!("{id}: {reason}"));
        }
        // A full disk passes, however long that takes.
        let count =
            if shift.factory.full_disk().is_some() { 0 } else { last.map_or(0, |last| last.count) + 1 };
        let retry_at = Instant::now() + RETRY * count.clamp(1, 30);
        self.errors.insert(id.to_owned(), Trouble { reason: reason.to_owned(), count, retry_at });
        if count >= MAX_ERRORS {
            trouble::note(&shift.factory.board, card, reason)?;
            shift.needs_user(Some(id), reason)?;
        }
        Ok(())
    }

    fn absolve(&mut self, shift: &Shift, card: &Card) -> Result<()> {
        self.errors.remove(&card.id);
        trouble::clear(&shift.factory.board, &card.id)
    }

    fn is_backing_off(&self, card: &Card) -> bool {
        self.errors.get(&card.id).is_some_and(|error| error.retry_at > Instant::now())
    }

    fn reap_orphans(&mut self, shift: &mut Shift) -> Result<()> {
        let mut orphans = self.patrol.orphans(&shift.factory, &shift.watch.index);
        orphans.retain(|orphan| !self.is_backing_off(&orphan.card));
        // With one card to see to, there is no other that could be kept waiting.
        let patience = if shift.mode == Mode::Once { Duration::MAX } else { REAP_PATIENCE };
        for (card, reaped) in self.patrol.reap(&shift.factory, orphans, patience)? {
            match reaped {
                Ok(false) => {}
                Ok(true) => {
                    shift.log.info(&format!("{}: its runner is gone; its work is saved", card.id));
                    self.absolve(shift, &card)?;
                    shift.watch.rescan()?;
                }
                Err(error) => self.blame(shift, &card, &format!("{error:#}"))?,
            }
        }
        Ok(())
    }

    /// Fills the free workers. Returns how long until a waiting card may be ready.
    fn start_ready_cards(&mut self, shift: &mut Shift) -> Result<Option<Duration>> {
        let index = &shift.watch.index;
        let adopted = index
            .cards(State::Running)
            .filter(|card| card.problem.is_none() && !self.launched.contains_key(&card.id));
        let max_workers = self.max_workers.unwrap_or(shift.factory.settings.config.max_workers.get());
        let free = max_workers.saturating_sub(self.launched.len() + adopted.count());
        let free = if shift.mode == Mode::Once { free.min(1) } else { free };
        if free == 0 || index.cards(State::Pending).len() == 0 {
            shift.watch.watch_inside(Vec::new())?;
            return Ok(None);
        }
        if matches!(shift.factory.confinement, Confinement::Missing(_)) {
            shift.freshen()?;
        }

        let index = &shift.watch.index;
        let mut planner = Planner::new(&shift.factory, index, &mut self.today)?;
        let (mut ready, mut watched, mut patience) = (Vec::new(), Vec::new(), Vec::new());
        let mut stuck = HashSet::new();
        for card in index.cards(State::Pending).filter(|card| !self.launched.contains_key(&card.id)) {
            if self.is_backing_off(card) {
                patience.push(RETRY);
                continue;
            }
            match planner.plan(card) {
                Plan::Start(adapter) => ready.push((card.clone(), adapter)),
                Plan::Wait(wait) => {
                    watched.push(card.dir.clone());
                    match wait.until {
                        Until::Time(time) => {
                            patience.push(time.duration_since(format::now()).try_into().unwrap_or_default())
                        }
                        Until::OtherCard => {}
                        Until::CardFixed => _ = stuck.insert((Some(card.id.clone()), wait.reason)),
                        Until::BoardFixed => _ = stuck.insert((None, wait.reason)),
                    }
                }
            }
            if ready.len() == free {
                break;
            }
        }
        let passed_over = std::mem::take(&mut planner.passed_over);
        drop(planner);

        stuck.extend(shift.factory.full_disk().map(|full| (None, full)));
        // Only a look at every card shows that a reason has passed, so that it is news if it comes again.
        if ready.len() < free {
            self.stuck
                .keys()
                .filter(|key| !stuck.contains(key))
                .for_each(|(id, reason)| shift.forget(id.as_deref(), reason));
        }
        for (card, adapter) in ready {
            self.launch(shift, &card, adapter)?;
        }
        passed_over.iter().try_for_each(|reason| shift.needs_user(None, reason))?;
        patience.extend(self.report_stuck(shift, stuck)?);
        shift.watch.watch_inside(watched)?;
        Ok(patience.into_iter().min())
    }

    /// Tells the user of the reasons that have lasted. Returns when to look at the others again.
    fn report_stuck(
        &mut self,
        shift: &mut Shift,
        stuck: HashSet<(Option<String>, String)>,
    ) -> Result<Option<Duration>> {
        let before = std::mem::take(&mut self.stuck);
        self.stuck = stuck
            .into_iter()
            .map(|key| (key.clone(), before.get(&key).copied().unwrap_or_else(Instant::now)))
            .collect();
        let mut patience = None;
        // A runner has told of a provider that needs the user.
        let rests = Vec::from_iter(Rests::read(&shift.factory.board).current().map(Rest::describe));
        for ((id, reason), since) in &self.stuck {
            let told = rests.iter().any(|rest| reason.contains(rest));
            if id.is_some() && since.elapsed() < SETTLING && shift.mode == Mode::Forever {
                patience = Some(SETTLING);
            } else if !told {
                shift.needs_user(id.as_deref(), reason)?;
            }
        }
        // Nothing on the board changes when the user installs an agent, or when the day ends.
        Ok(patience.or(self.stuck.keys().any(|(id, _)| id.is_none()).then_some(5 * RETRY)))
    }

    fn launch(&mut self, shift: &mut Shift, card: &Card, adapter: Adapter) -> Result<()> {
        shift.log.info(&format!("{}: {} started with {}", card.id, card.meta.stage(), adapter.provider));
        let order = Order {
            factory: shift.factory.clone(),
            card: card.dir.clone(),
            meta_digest: names::digest(&card.text),
            utc_offset: format::utc_offset(),
            adapter,
        };
        let runner = runner::spawn(&order)?;
        let (id, exited, waker) = (card.id.clone(), self.exited.clone(), shift.watch.waker());
        self.launched.insert(id.clone(), card.dir.clone());
        self.started_any = true;
        thread::spawn(move || exited.send((id, runner.wait_with_output())).is_ok() && waker.wake());
        // After the start, so that no card waits for it.
        shift.freshen()
    }
}

fn outcome_line(card: &Card) -> String {
    let (id, stage) = (&card.id, card.meta.stage());
    match (card.state, &card.meta.next, card.meta.runs.last().and_then(|run| run.reason.as_ref())) {
        (State::Failed, ..) => {
            format!("{id}: failed: {}", card.meta.failure_reason.as_deref().unwrap_or_default())
        }
        (State::Done, Some(next), _) if card.meta.rejected => {
            format!("{id}: the review failed; reworking as {next}")
        }
        (State::Done, Some(next), _) => format!("{id}: {stage} done; next is {next}"),
        (State::Done, None, _) => {
            format!("{id}: {stage} done; \"{}\" is ready for the gate", job::title(card))
        }
        (_, _, reason) => format!(
            "{id}: back in pending: {}",
            reason.map_or("it changed before it could start", String::as_str)
        ),
    }
}
