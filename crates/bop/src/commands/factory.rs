use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bop_core::board::Board;
use bop_core::dispatch::rests::Rests;
use bop_core::process;
use serde::Deserialize;
use serde_json::json;

use crate::App;
use crate::desktop::services::{Condition, Installation, NAMES, RESTART_SECONDS};
use crate::desktop::{awake, keys, links};
use crate::print;
use crate::ui::{self, BOLD, DIM, GREEN, PLAIN, RED, YELLOW};
use crate::views::diagnosis::{Finding, Level};

/// Long enough for a service to be started a second time.
const START_PATIENCE: Duration = Duration::from_secs(3 * RESTART_SECONDS as u64);
const MAX_REASONS: usize = 5;

/// Run the dispatcher, the merge gate and the icon watcher in the background, from every login
///
/// They are systemd user units on Linux and launchd agents on macOS. While there is work, the machine is kept
/// from idle sleep.
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Set the services up for this board and start them, with this shell's PATH and agents' keys
    ///
    /// Keys go in a private file. Run it again when PATH or a key has changed.
    Install {
        /// Another variable of this shell's that agents or checks need; may be repeated
        #[arg(long = "env", value_name = "NAME")]
        variables: Vec<String>,
    },
    /// Show whether the services run, and what they cannot find or log in to
    Status,
    /// Start the services
    Start,
    /// Stop the services until `bop factory start`. Agents that are running finish
    Stop,
    /// Stop the services, and remove them with their keys and logs
    ///
    /// For a board that has been moved or deleted, give its old path with --cards-dir.
    Uninstall,
    /// Becomes a service. The service manager starts it
    #[command(hide = true)]
    Serve {
        #[arg(value_parser = NAMES)]
        service: String,
    },
}

impl Args {
    pub fn run(self, app: &App) -> Result<()> {
        match self.action {
            Action::Install { variables } => install(app, &variables),
            Action::Status => show(app, &app.board()?),
            Action::Start => start(app, &app.board()?),
            Action::Stop => {
                installed(&app.board()?)?.stop()?;
                let text = "The services are stopped. Any agent that is running will finish.";
                app.report(json!({ "stopped": true }), text)
            }
            Action::Uninstall => uninstall(app),
            Action::Serve { service } => installed(&app.board()?)?.serve(&service),
        }
    }
}

fn installed(board: &Board) -> Result<Installation> {
    Installation::find(board.dir())?.context("this board has no services; `bop factory install` sets them up")
}

fn install(app: &App, variables: &[String]) -> Result<()> {
    // Opening it refuses a board that cannot work, and notes the repository of one that lies outside it.
    let board = app.factory()?.board;
    Installation::write(&board, &keys::in_environment(variables)?)?.stop()?;
    if let Err(error) = links::register(&board) {
        ui::warn(format!("bop:// links will not open: {error:#}"));
    }
    start(app, &board)
}

fn start(app: &App, board: &Board) -> Result<()> {
    let installation = installed(board)?;
    keys::read(&installation.keys_file())?;
    Rests::user_is_back(board)?;
    installation.start()?;
    let is_up = || -> Result<bool> {
        let reports = installation.reports(board)?;
        Ok(reports.iter().all(|report| matches!(report.state, Condition::Running | Condition::Waiting)))
    };
    let is_up = process::wait_until(START_PATIENCE, is_up)?;
    ui::unless_closed(show(app, board))?;
    ensure!(is_up, "not every service has started; their logs are in {}", installation.folder.display());
    Ok(())
}

fn uninstall(app: &App) -> Result<()> {
    let board = match app.cards_dir.as_ref().filter(|dir| !dir.exists()) {
        Some(gone) => std::path::absolute(gone)?.components().collect(),
        None => app.board()?.dir().to_owned(),
    };
    let Some(installation) = Installation::find(&board)? else {
        return app.report(json!({ "uninstalled": true }), "This board has no services.");
    };
    links::unregister(&board)?;
    installation.remove()?;
    let text = "The services are removed, with their keys and logs. The board is as it was.";
    app.report(json!({ "uninstalled": true }), text)
}

fn show(app: &App, board: &Board) -> Result<()> {
    let Some(installation) = Installation::find(board.dir())? else {
        let data = json!({ "installed": false, "ok": false, "services": [], "findings": [] });
        return app.report(data, "This board has no services. `bop factory install` sets them up.");
    };
    let services = installation.reports(board)?;
    let unasked = |error| vec![Level::Error.of("services", error).or_fix("run `bop factory install` again")];
    let mut findings = examine(&installation).unwrap_or_else(unasked);
    let fix = "the machine may sleep during work, so turn its idle sleep off";
    findings.extend(awake::probe().err().map(|error| Level::Warning.of("awake", error).or_fix(fix)));
    findings.retain(|finding| finding.level != Level::Ok);
    // A file that cannot be read is among the findings.
    let keys = Vec::from_iter(keys::read(&installation.keys_file()).unwrap_or_default().into_keys());
    if app.json {
        let ok = services.iter().all(|service| service.state == Condition::Running)
            && findings.iter().all(|finding| finding.level != Level::Error);
        return ui::json(&json!({
            "installed": true, "ok": ok, "services": services, "findings": findings,
            "keys": keys, "keys_file": installation.keys_file(), "logs": installation.folder,
        }));
    }
    let rows = services.into_iter().map(|service| {
        let style = [GREEN, YELLOW, DIM, RED][service.state as usize];
        let detail = service.reason.or(service.pid.map(|pid| format!("pid {pid}"))).unwrap_or_default();
        vec![(BOLD, service.label), (style, service.state.to_string()), (PLAIN, detail)]
    });
    ui::say(ui::wrapped_columns("", &Vec::from_iter(rows)))?;
    let keys = if keys.is_empty() { "none".into() } else { keys.join(", ") };
    let places = [
        ("keys", format!("{keys}, in {}", installation.keys_file().display())),
        ("logs", installation.folder.display().to_string()),
    ];
    ui::say(format!("\n{}", ui::facts(places)))?;
    if !findings.is_empty() {
        ui::say(format!("\n{}", ui::paint(BOLD, "As the services see it")))?;
        ui::say(print::findings(findings))?;
        ui::say(ui::paint(DIM, "They have the PATH and keys of the last `bop factory install`."))?;
    }
    Ok(())
}

/// What `bop doctor` finds in the services' environment, and why cards cannot start there.
fn examine(installation: &Installation) -> Result<Vec<Finding>> {
    #[derive(Deserialize)]
    struct Diagnosis {
        findings: Vec<Finding>,
    }
    #[derive(Deserialize)]
    struct Pending {
        reason: Option<String>,
        needs_user: bool,
    }
    let Diagnosis { mut findings } = installation.ask(&["doctor"])?;
    // A card may name a provider that the settings do not.
    let pending: Vec<Pending> = installation.ask(&["list", "--state=pending"])?;
    let reasons =
        BTreeSet::from_iter(pending.into_iter().filter(|card| card.needs_user).flat_map(|card| card.reason));
    findings.extend(reasons.iter().take(MAX_REASONS).map(|reason| Level::Warning.of("pending", reason)));
    Ok(findings)
}
