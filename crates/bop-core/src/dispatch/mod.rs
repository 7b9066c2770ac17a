//! The dispatcher: starts a runner for each card that is ready, and reaps the runs that have died.

mod attempt;
pub mod cluster;
mod faults;
pub mod lease;
mod patrol;
pub mod plan;
mod prompt;
pub mod providers;
pub(crate) mod reap;
pub mod rests;
mod route;
pub mod runner;
mod settle;
mod stuck;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::process::Output;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;
use std::{io, thread};

use anyhow::Result;

use self::faults::{Faults, RETRY};
use self::patrol::{PATROL, Patrol};
use self::plan::{Plan, Planner, Until};
use self::providers::Adapter;
use self::rests::Rests;
use self::runner::Order;
pub(crate) use self::settle::KILLED;
use self::stuck::Stuck;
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
    pub faults: Faults,
    stuck: Stuck,
    salvaged: bool,
    started_any: bool,
    /// How many cards were in `done/` when the dispatcher was last idle.
    done: Option<usize>,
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
            faults: Faults::default(),
            stuck: Stuck::default(),
            salvaged: false,
            started_any: false,
            done: None,
        }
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
        let mut warnings = [factory.settings.warnings.clone(), factory.board.strays()?].concat();
        if let Err(error) = factory.repo.at.exclude_cards(&factory.board) {
            warnings.push(format!("on a branch without the board, git may not ignore its cards: {error:#}"));
        }
        if let Confinement::Missing(advice) = &factory.confinement {
            warnings.push(format!("adapters and checks run unconfined: {advice}"));
        }
        warnings.iter().for_each(|warning| shift.log.warn(warning));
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
                    self.faults.blame(shift, &card, said.trim().trim_start_matches("error: "))?;
                }
                Some(card) if output.status.success() => {
                    self.faults.absolve(shift, &card)?;
                    shift.log.info(&outcome_line(&card));
                }
                _ if output.status.success() => {}
                _ => shift.log.warn(&format!("{id}: its runner {}", process::describe(output.status))),
            }
        }
        Ok(unsettled)
    }

    fn reap_orphans(&mut self, shift: &mut Shift) -> Result<()> {
        let mut orphans = self.patrol.orphans(&shift.factory, &shift.watch.index);
        orphans.retain(|orphan| !self.faults.is_backing_off(&orphan.card));
        // With one card to see to, there is no other that could be kept waiting.
        let patience = if shift.mode == Mode::Once { Duration::MAX } else { REAP_PATIENCE };
        for (card, reaped) in self.patrol.reap(&shift.factory, orphans, patience)? {
            match reaped {
                Ok(false) => {}
                Ok(true) => {
                    shift.log.info(&format!("{}: its runner is gone; its work is saved", card.id));
                    self.faults.absolve(shift, &card)?;
                    shift.watch.rescan()?;
                }
                Err(error) => self.faults.blame(shift, &card, &format!("{error:#}"))?,
            }
        }
        Ok(())
    }

    fn free_workers(&self, shift: &Shift) -> usize {
        let running = shift.watch.index.cards(State::Running);
        let adopted = running.filter(|card| card.problem.is_none() && !self.launched.contains_key(&card.id));
        let max_workers = self.max_workers.unwrap_or(shift.factory.settings.config.max_workers.get());
        let free = max_workers.saturating_sub(self.launched.len() + adopted.count());
        if shift.mode == Mode::Once { free.min(1) } else { free }
    }

    /// Fills the free workers. Returns how long until a waiting card may be ready.
    fn start_ready_cards(&mut self, shift: &mut Shift) -> Result<Option<Duration>> {
        let free = self.free_workers(shift);
        if free == 0 || shift.watch.index.cards(State::Pending).len() == 0 {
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
            if self.faults.is_backing_off(card) {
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
        let has_seen_all = ready.len() < free;
        for (card, adapter) in ready {
            self.launch(shift, &card, adapter)?;
        }
        passed_over.iter().try_for_each(|reason| shift.needs_user(None, reason))?;
        patience.extend(self.stuck.report(shift, stuck, has_seen_all)?);
        shift.watch.watch_inside(watched)?;
        Ok(patience.into_iter().min())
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
