//! Zellij: a tab for each running job, which only follows its logs.
//!
//! Every call has a time limit, as some of Zellij's actions never return while no client is attached.

use std::collections::HashSet;
use std::io::{self, IsTerminal, Write};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use bop_core::board::card::Card;
use bop_core::board::watch::Watch;
use bop_core::board::{Board, State};
use bop_core::process;
use serde::Deserialize;
use tempfile::NamedTempFile;

use crate::{App, ui, variable};

const TIME_LIMIT: Duration = Duration::from_secs(10);
const MAX_ASKED: usize = 10;

pub fn check_installed() -> Result<()> {
    ensure!(which::which("zellij").is_ok(), "zellij is not on PATH; install it, or watch with `bop logs -f`");
    Ok(())
}

/// Whether there is a terminal that a Zellij client could take over.
pub fn can_attach(app: &App) -> bool {
    Session::current().is_none() && io::stdin().is_terminal() && io::stdout().is_terminal() && !app.json
}

/// A layout with one tab, which runs bop on the board.
fn layout(name: &str, board: &Board, args: &[&str], closes: bool) -> Result<NamedTempFile> {
    let program = env::current_exe()?;
    let paths = program.to_str().zip(board.dir().to_str()).context("Zellij takes only paths in UTF-8")?;
    // Zellij expands `$` in a command's own name, but not in its arguments. KDL quotes as Rust does.
    let start = ["-c", r#"exec "$@""#, "sh", paths.0, "--cards-dir", paths.1];
    let args = Vec::from_iter(start.iter().chain(args).map(|arg| format!("{arg:?}"))).join(" ");
    let mut file = tempfile::Builder::new().suffix(".kdl").tempfile()?;
    write!(
        file,
        r#"layout {{
            default_tab_template {{
                pane size=1 borderless=true {{ plugin location="zellij:tab-bar"; }}
                children
                pane size=1 borderless=true {{ plugin location="zellij:status-bar"; }}
            }}
            tab name={name:?} {{
                pane name={name:?} command="/bin/sh" close_on_exit={closes} {{ args {args}; }}
            }}
        }}"#
    )?;
    Ok(file)
}

#[derive(PartialEq)]
pub struct Session(pub String);

impl Session {
    /// The one that this process runs in.
    pub fn current() -> Option<Self> {
        variable("ZELLIJ_SESSION_NAME").map(Self)
    }

    /// Starts a session whose first tab runs bop with `args`. With `attach`, returns when the user leaves it.
    pub fn start(board: &Board, args: &[&str], attach: bool) -> Result<Self> {
        // The name is part of a socket's path, for which there is little room.
        let name = format!("bop-{}", &uuid::Uuid::new_v4().simple().to_string()[..6]);
        let layout = layout("bop", board, args, false)?;
        if attach {
            let mut zellij = process::in_foreground("zellij");
            let status =
                zellij.args(["--session", &name, "--new-session-with-layout"]).arg(layout.path()).status()?;
            ensure!(
                status.success(),
                "zellij {}; a plain `bop run` works without it",
                process::describe(status)
            );
        } else {
            let mut zellij = process::command("zellij");
            zellij.args(["attach", "--create-background", &name, "options", "--default-layout"]);
            process::run(zellij.arg(layout.path()), TIME_LIMIT)?;
        }
        Ok(Self(name))
    }

    fn act(&self, action: &[&str]) -> Result<String> {
        let session = format!("--session={}", self.0);
        process::run(process::command("zellij").args([&session, "action"]).args(action), TIME_LIMIT)
    }

    /// An action that prints something. While others act too, Zellij may end it before it has.
    fn ask(&self, question: &str) -> Result<String> {
        let mut answers = (0..MAX_ASKED).map(|_| self.act(&[question]));
        let answer = answers.find(|answer| !answer.as_ref().is_ok_and(String::is_empty));
        answer.with_context(|| format!("zellij does not answer {question}"))?
    }

    pub fn has_client(&self) -> Result<bool> {
        // The first line has the columns' names.
        Ok(self.ask("list-clients")?.trim().lines().count() > 1)
    }

    /// The name of the tab that the user is looking at.
    fn focused_tab(&self) -> Result<Option<String>> {
        let layout = if self.has_client()? { self.ask("dump-layout")? } else { String::new() };
        Ok(layout.lines().filter_map(|line| line.trim_start().strip_prefix("tab name=")).find_map(|tab| {
            let name = String::deserialize(&mut serde_json::Deserializer::from_str(tab)).ok();
            name.filter(|_| tab.rsplit('"').next().is_some_and(|rest| rest.contains("focus=true")))
        }))
    }

    /// Gives the job a tab, unless it has one, and leaves the user where they were.
    pub fn open_tab(&self, board: &Board, job: &str) -> Result<()> {
        let name = tab_name(job);
        if self.ask("query-tab-names")?.lines().any(|tab| tab == name) {
            return Ok(());
        }
        let layout = layout(&name, board, &["logs", "--follow", "--pane", "--", job], true)?;
        // A new tab always takes the focus.
        let before = self.focused_tab()?;
        self.act(&["new-tab", "--layout", &layout.path().to_string_lossy()])?;
        before.iter().try_for_each(|tab| self.act(&["go-to-tab-name", "--", tab]).map(drop))
    }

    /// Needs a client.
    pub fn go_to_tab(&self, job: &str) -> Result<()> {
        self.act(&["go-to-tab-name", &tab_name(job)]).map(drop)
    }
}

fn tab_name(job: &str) -> String {
    format!("bop:{}", ui::clean(job))
}

/// Whether agents are still to work on a job, given its newest card. Its tab lasts that long.
pub fn is_at_work(card: &Card) -> bool {
    matches!(card.state, State::Pending | State::Running) || card.meta.next.is_some()
}

/// Inside Zellij, gives each job a tab as it starts. A thread does that, so that no run waits for it.
pub fn open_tabs(board: &Board) {
    let (Some(session), board) = (Session::current(), board.clone()) else { return };
    thread::spawn(move || {
        if let Err(error) = check_installed().and_then(|()| keep_tabs(&session, &board)) {
            ui::warn(format!("running cards get no more Zellij tabs: {error:#}"));
        }
    });
}

fn keep_tabs(session: &Session, board: &Board) -> Result<()> {
    let mut watch = Watch::start(board)?;
    // A tab that the user has closed stays closed.
    let mut opened = HashSet::<String>::new();
    while !watch.stopping {
        let index = &watch.index;
        opened.retain(|job| index.with_id(job).any(|first| is_at_work(index.latest(first))));
        let new = index.cards(State::Running).find(|card| opened.insert(card.job().to_owned()));
        let opening = new.map(|card| session.open_tab(board, card.job())).transpose()?;
        // After a tab, the board is read again: the next job may have finished meanwhile.
        watch.wait(opening.map(|()| Duration::ZERO))?;
    }
    Ok(())
}

/// Called in a job's pane, writes on its running card where that pane is.
pub fn record_pane(board: &Board, card: &Card) -> Result<()> {
    let place = (Session::current().map(|session| session.0), env::var("ZELLIJ_PANE_ID").ok());
    let Some(mut card) = Card::lock(board, &card.dir)? else { return Ok(()) };
    card.update(|meta| (meta.zellij_session, meta.zellij_pane) = place)
}
