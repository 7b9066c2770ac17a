use std::io::{self, IsTerminal};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use bop_core::board::card::Card;
use bop_core::board::{Board, job};
use bop_core::process;
use dialoguer::Select;
use serde_json::json;

use crate::desktop::links::{self, Link, View};
use crate::desktop::terminal;
use crate::ui::{self, BOLD, DIM, paint};
use crate::{App, machine};

/// Follow a bop:// link to a card
///
/// A link is bop://card/<id>/<view>. The views are `session` (the card's Zellij tab), `logs`, `tail` (the logs
/// as they grow), `spec`, and `stop`, which asks first. The card is looked for on this board, and then on
/// those that are registered.
#[derive(clap::Args)]
pub struct Args {
    /// The link
    #[arg(required_unless_present_any = ["register", "unregister"], conflicts_with_all = ["register", "unregister"])]
    url: Option<String>,
    /// Have the desktop open links to this board's cards. `bop factory install` does that too
    #[arg(long)]
    register: bool,
    /// Undo --register
    #[arg(long, conflicts_with = "register")]
    unregister: bool,
    /// Show it in a new terminal window
    #[arg(long, hide = true)]
    window: bool,
    /// Keep the window open until it has been read
    #[arg(long, hide = true)]
    hold: bool,
}

impl Args {
    pub fn run(self, app: &App) -> Result<ExitCode> {
        match &self.url {
            None => register(app, self.register)?,
            Some(url) if self.window => terminal::open(&["open", "--hold", "--", &links::defused(url)])?,
            Some(url) if self.hold => {
                if let Err(error) = follow(app, url) {
                    ui::complain("error", &format!("{error:#}"));
                }
                ask(&paint(DIM, "\nPress Enter to close."))?;
            }
            Some(url) => return follow(app, url),
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn register(app: &App, registered: bool) -> Result<()> {
    let board = app.board()?;
    let text = match registered {
        true => links::register(&board).map(|()| "bop:// links now lead to this board's cards.")?,
        false => links::unregister(board.dir()).map(|()| "bop:// links no longer lead to this board.")?,
    };
    app.report(json!({ "registered": registered }), text)
}

fn follow(app: &App, url: &str) -> Result<ExitCode> {
    let Link { id, view } = url.parse()?;
    let (board, card) = find(app, &id)?;
    let args: &[_] = match view {
        None => &["inspect"],
        Some(View::Session) => &["focus"],
        Some(View::Logs) => &["logs"],
        Some(View::Tail) => &["logs", "--follow"],
        Some(View::Stop) => confirm_stop(&board, &card).map(|()| &["kill"])?,
        Some(View::Spec) => {
            let spec = card.task(&[])?;
            match app.json {
                true => ui::json(&json!({ "id": card.id, "spec": spec }))?,
                false => ui::say(format!("{}\n\n{}", paint(BOLD, card.job()), ui::clean(&spec)))?,
            }
            return Ok(ExitCode::SUCCESS);
        }
    };
    let mut command = process::in_foreground(machine()?.program);
    command.args(args).args(app.json.then_some("--json"));
    command.arg("--cards-dir").arg(board.dir()).args(["--", &id]);
    // It has said what went wrong.
    Ok(if process::spawn(&mut command)?.wait()?.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The board that has the job, and the job's newest card.
fn find(app: &App, id: &str) -> Result<(Board, Card)> {
    let has_it = |board: Board| job::live_card(&board, id).ok().map(|card| (board, card));
    if let Some(here) = app.find_board()?.and_then(has_it) {
        return Ok(here);
    }
    let mut found = Vec::from_iter(links::boards()?.into_iter().filter_map(has_it));
    found.sort_by_key(|(board, _)| board.dir().to_owned());
    let boards = Vec::from_iter(found.iter().map(|(board, _)| ui::clean(&board.dir().to_string_lossy())));
    let chosen = match found.len() {
        0 => bail!(
            "no board that links lead to has a card {id:?}; run `bop open --register` in its repository"
        ),
        1 => 0,
        _ if io::stdin().is_terminal() && io::stderr().is_terminal() => {
            let choice = Select::new().with_prompt("Which board").items(&boards).default(0).interact_opt()?;
            choice.context("no board was chosen")?
        }
        _ => bail!("{} each have a card {id:?}; choose one with --cards-dir", boards.join(" and ")),
    };
    Ok(found.swap_remove(chosen))
}

/// A window can open while the user is typing elsewhere, so one key is not enough.
fn confirm_stop(board: &Board, card: &Card) -> Result<()> {
    let id = ui::typed(card.job());
    ensure!(
        io::stdin().is_terminal(),
        "a link stops nothing without your yes in a terminal; or run `bop kill {id}`"
    );
    let answer = ask(&format!(
        "A link asks to stop this job. Its work so far would be kept.\n\n  {}  {}\n  {}\n\nType yes to stop it:",
        paint(BOLD, card.job()),
        ui::clean(&job::title(card)),
        paint(DIM, &format!("{}, on {}", card.state, board.dir().display())),
    ))?;
    ensure!(answer.trim().eq_ignore_ascii_case("yes"), "nothing was stopped");
    Ok(())
}

fn ask(question: &str) -> Result<String> {
    anstream::eprint!("{question} ");
    Ok(io::stdin().lines().next().transpose()?.unwrap_or_default())
}
