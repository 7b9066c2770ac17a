mod progress;

use std::path::Path;
use std::process::{ChildStdin, ExitCode, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;
use std::{io, thread};

use anyhow::{Result, bail, ensure};
use bop_core::board::service::Service;
use bop_core::board::watch::Watch;
use bop_core::board::{Board, State};
use bop_core::dispatch::rests::Rests;
use bop_core::factory::Factory;
use bop_core::process;
use clap::builder::RangedU64ValueParser;

use self::progress::Progress;
use super::init;
use crate::desktop::awake::Awake;
use crate::desktop::zellij::{self, Session};
use crate::{App, deal, machine, ui};

const TICK: Duration = Duration::from_millis(500);
/// No event says that a service has finished starting.
const STARTING_TICK: Duration = Duration::from_millis(5);

/// Work through the board until nothing more can move
///
/// Starts the dispatcher and the merge gate, or watches those that are running, and waits out any cooldown.
/// It ends with what landed, what failed and what needs you, and exits with 1 if a job failed. Ctrl-C leaves
/// running agents to finish.
#[derive(clap::Args)]
pub struct Args {
    /// Something to get done, which is dealt as a card first. In a repository with no board, one is made
    goal: Option<String>,
    /// The template of the goal's card
    #[arg(long, value_name = "NAME", default_value = "implement", requires = "goal")]
    template: String,
    #[command(flatten)]
    options: deal::Options,
    /// How many agents may run at once [default: max_workers in config.toml]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    max_workers: Option<usize>,
    /// Work in a new Zellij session, where each running job has a tab. Inside Zellij, they have one anyway
    #[arg(long)]
    zellij: bool,
}

impl Args {
    pub fn run(self, app: &App) -> Result<ExitCode> {
        self.check()?;
        let board = self.board(app)?;
        let factory = Factory::open(&board, &machine()?)?;
        let mut progress = Progress::new(&board, app.json)?;
        if let Some(goal) = &self.goal {
            let is_card = board.card_named(goal, &State::LIVE)?.is_some();
            ensure!(
                !is_card,
                "{goal} is a card, and `bop run` takes a goal; a plain `bop run` works on every card"
            );
            let card =
                deal::card(&board, &self.template, &deal::id_for(&board, goal)?, Some(goal), self.options)?;
            progress.line(&card.id, ui::PLAIN, "dealt")?;
        }
        if self.zellij && Session::current().is_none() {
            return start_session(app, &board, self.max_workers).map(|()| ExitCode::SUCCESS);
        }
        Rests::user_is_back(&board)?;
        zellij::open_tabs(&board);
        let _awake = Awake::held();

        let mut watch = Watch::start(&board)?;
        let max_workers = self.max_workers;
        let mut services =
            Service::ALL.map(|service| Supervised { service, max_workers, started: false, child: None });
        let followed = follow(factory, &mut services, &mut watch, &mut progress);
        services.iter_mut().try_for_each(|supervised| supervised.stop(&board))?;
        followed?;
        watch.rescan()?;
        progress.finish(&watch.index, watch.stopping)
    }

    fn check(&self) -> Result<()> {
        match &self.goal {
            None => ensure!(
                self.options == deal::Options::default(),
                "--check, --after, --provider and --team are for a goal's card; give a goal too"
            ),
            Some(goal) if goal.trim().is_empty() => bail!("the goal is empty; say what you want done"),
            Some(goal) => ensure!(
                !Path::new(goal).is_file(),
                "{goal} is a file, and `bop run` takes a goal; use `bop import` for a backlog, or `bop new --spec-file`"
            ),
        }
        if self.zellij { zellij::check_installed() } else { Ok(()) }
    }

    fn board(&self, app: &App) -> Result<Board> {
        if self.goal.is_none() || app.find_board()?.is_some() {
            return app.board();
        }
        let (board, _) = init::create(app)?;
        if !app.json {
            ui::unless_closed(init::describe(&board).and_then(|()| ui::say("")))?;
        }
        Ok(board)
    }
}

/// Keeps the services going and shows what they do, until nothing more can move or a signal comes.
fn follow(
    mut factory: Factory,
    services: &mut [Supervised],
    watch: &mut Watch,
    progress: &mut Progress,
) -> Result<()> {
    while !watch.stopping {
        // What the services wait out, they also report.
        factory.settings = factory.board.settings().unwrap_or(factory.settings);
        // A gate that found no dispatcher would take the board for drained.
        let mut may_start = true;
        for supervised in &mut *services {
            may_start &= supervised.keep_running(&factory, watch, may_start)?;
        }
        progress.update(&watch.index)?;
        let is_drained = |index: &_| {
            Ok(!Service::Dispatcher.has_work(&factory, index)?
                && !Service::MergeGate.has_work(&factory, index)?)
        };
        if services.iter().all(|supervised| supervised.child.is_none()) && watch.confirm(is_drained)? {
            break;
        }
        watch.wait(Some(if may_start { TICK } else { STARTING_TICK }))?;
    }
    Ok(())
}

/// Hands the work to a `bop run` in a new session, which goes on when the user leaves it.
fn start_session(app: &App, board: &Board, max_workers: Option<usize>) -> Result<()> {
    let workers = max_workers.map(|workers| format!("--max-workers={workers}"));
    let attaches = zellij::can_attach(app);
    let Session(name) =
        Session::start(board, &Vec::from_iter(["run"].into_iter().chain(workers.as_deref())), attaches)?;
    let text = format!("The work goes on in Zellij.\nNext: zellij attach {name}");
    if attaches { Ok(()) } else { app.report(serde_json::json!({ "zellij_session": name }), text) }
}

/// A service that this command runs unless another process does.
struct Supervised {
    service: Service,
    max_workers: Option<usize>,
    started: bool,
    /// The service stops when its standard input closes, so it never outlives this process.
    child: Option<(ChildStdin, Receiver<io::Result<ExitStatus>>)>,
}

impl Supervised {
    /// Starts the service if it is wanted and nobody runs it. Returns whether it is past starting up.
    fn keep_running(&mut self, factory: &Factory, watch: &Watch, may_start: bool) -> Result<bool> {
        let (service, board) = (self.service, &factory.board);
        if let Some(status) = self.child.as_ref().and_then(|(_, exit)| exit.try_recv().ok()) {
            self.child = None;
            self.judge(board, status?)?;
        }
        if service.owner(board)?.is_some() {
            self.started = true;
            return Ok(true);
        }
        // Each gets one start whatever the board says, as what held a job up may have passed.
        if self.child.is_none() && may_start && (!self.started || service.has_work(factory, &watch.index)?) {
            let mut command = process::command(&factory.machine.program);
            command.args([service.name(), "--drain", "--attached", "--cards-dir"]).arg(board.dir());
            let workers = self.max_workers.filter(|_| service == Service::Dispatcher);
            command.args(workers.map(|workers| format!("--max-workers={workers}")));
            let mut child = process::spawn(command.stdin(Stdio::piped()).stdout(Stdio::null()))?;
            let (stdin, waker, (exited, exit)) =
                (child.stdin.take().expect("it is piped"), watch.waker(), mpsc::channel());
            thread::spawn(move || exited.send(child.wait()).is_ok() && waker.wake());
            self.child = Some((stdin, exit));
            self.started = true;
        }
        Ok(self.child.is_none())
    }

    /// One that was killed is started again, and one that lost a race for its lock is not needed.
    fn judge(&self, board: &Board, status: ExitStatus) -> Result<()> {
        if status.code().is_some_and(|code| code != 0) && self.service.owner(board)?.is_none() {
            bail!("the {} stopped on the error above", self.service);
        }
        Ok(())
    }

    fn stop(&mut self, board: &Board) -> Result<()> {
        let Some((stdin, exit)) = self.child.take() else { return Ok(()) };
        drop(stdin);
        self.judge(board, exit.recv()??)
    }
}
