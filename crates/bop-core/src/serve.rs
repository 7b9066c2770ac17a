//! The two services, and the loop that they share: a tick whenever the board changes.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::board::Board;
use crate::board::index::Index;
use crate::board::journal::Event;
use crate::board::service::Service;
use crate::board::watch::Watch;
use crate::dispatch::{self, Dispatcher};
use crate::factory::Factory;
use crate::gate::{self, Gate};
use crate::machine::Machine;
use crate::shift::{Log, Mode, Next, Shift};

const RETRY: Duration = Duration::from_secs(1);
/// How long a service that is meant to end waits for trouble to pass, such as settings that are stashed.
const PATIENCE: Duration = Duration::from_secs(10);

pub fn dispatcher(
    board: &Board,
    machine: &Machine,
    mode: Mode,
    max_workers: Option<usize>,
    log: &dyn Log,
) -> Result<()> {
    let mut dispatcher = Dispatcher::new(board, max_workers);
    serve(Service::Dispatcher, board, machine, mode, log, |shift| dispatcher.tick(shift))?;
    if mode == Mode::Once { dispatcher.faults.verdict() } else { Ok(()) }
}

/// With `only`, the gate sees to that card and leaves the others as they are.
pub fn merge_gate(
    board: &Board,
    machine: &Machine,
    mode: Mode,
    only: Option<&str>,
    log: &dyn Log,
) -> Result<()> {
    let mut gate = Gate::new(only);
    serve(Service::MergeGate, board, machine, mode, log, |shift| gate.tick(shift))
}

impl Service {
    /// Whether it has anything to do, now or after a cooldown.
    pub fn has_work(self, factory: &Factory, index: &Index) -> Result<bool> {
        match self {
            Self::Dispatcher => dispatch::has_work(factory, index),
            Self::MergeGate => gate::has_work(index),
        }
    }
}

/// Whether a service that is running has anything to do.
pub fn is_busy(factory: &Factory, index: &Index) -> Result<bool> {
    for service in Service::ALL {
        if service.owner(&factory.board)?.is_some() && service.has_work(factory, index)? {
            return Ok(true);
        }
    }
    Ok(false)
}

fn serve(
    service: Service,
    board: &Board,
    machine: &Machine,
    mode: Mode,
    log: &dyn Log,
    tick: impl FnMut(&mut Shift) -> Result<Next>,
) -> Result<()> {
    // The watch comes first, so that a signal never finds the lock held and no handler in place.
    let watch = Watch::start(board)?;
    let mut lock = service.lock(board)?;
    let served = Shift::begin(watch, machine, mode, log).and_then(|mut shift| {
        shift.after_death = lock.reclaimed;
        let keep_lock = || {
            if !lock.is_in_place()? {
                board.check_in_place()?;
                lock = service.lock(board)?;
            }
            Ok(())
        };
        work(shift, keep_lock, tick)
    });
    served.and(lock.release())
}

/// Trouble is reported once and waited out, as it is mostly the user's passing doing.
fn work(
    mut shift: Shift,
    mut keep_lock: impl FnMut() -> Result<()>,
    mut tick: impl FnMut(&mut Shift) -> Result<Next>,
) -> Result<()> {
    let drains = matches!(shift.mode, Mode::Drain | Mode::Attended);
    let mut trouble: Option<(Instant, String)> = None;
    while !shift.watch.stopping {
        keep_lock()?;
        let patience = match shift.reload_settings().and_then(|()| tick(&mut shift)) {
            Ok(Next::Exit) => break,
            Ok(Next::Idle(_))
                if drains && shift.watch.confirm(|index| Ok(!is_busy(&shift.factory, index)?))? =>
            {
                break;
            }
            Ok(next @ (Next::Wait(patience) | Next::Idle(patience))) => {
                shift.after_death = false;
                trouble = None;
                // Nothing signals the end of a service that is killed, so one that waits on the other looks.
                patience.or((drains && matches!(next, Next::Idle(_))).then_some(RETRY))
            }
            Err(error) => {
                let (since, known) = trouble.get_or_insert((Instant::now(), String::new()));
                if matches!(shift.mode, Mode::Once | Mode::Drain) && since.elapsed() > PATIENCE {
                    return Err(error);
                }
                if *known != format!("{error:#}") {
                    *known = format!("{error:#}");
                    complain(&shift, known);
                }
                Some(RETRY)
            }
        };
        shift.watch.wait(patience)?;
    }
    Ok(())
}

fn complain(shift: &Shift, reason: &str) {
    shift.log.warn(reason);
    if let Err(error) = shift.factory.record(Event::NeedsUser { id: None, reason: reason.to_owned() }) {
        shift.log.warn(&format!("{error:#}"));
    }
}
