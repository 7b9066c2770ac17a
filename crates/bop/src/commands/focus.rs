use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bop_core::board::job;
use bop_core::process;
use serde_json::json;

use crate::desktop::zellij::{self, Session};
use crate::{App, ui};

const POLL: Duration = Duration::from_millis(50);

/// Go to a running job's Zellij tab
///
/// Inside Zellij, a tab that was closed is opened again. Outside, this attaches to the session that has the tab.
#[derive(clap::Args)]
pub struct Args {
    /// The job's id
    id: String,
}

impl Args {
    pub fn run(self, app: &App) -> Result<()> {
        let board = app.board()?;
        let cards = job::cards(&board, &self.id)?;
        let card = &cards[cards.len() - 1];
        let (job, id) = (card.job(), ui::typed(card.job()));
        ensure!(
            zellij::is_at_work(card),
            "{job} is {}, so it has no tab; `bop logs {id}` shows its logs",
            card.state
        );
        zellij::check_installed()?;
        let recorded = cards.iter().rev().find_map(|card| card.meta.zellij_session.clone()).map(Session);
        let session = Session::current().or(recorded).with_context(|| {
            format!(
                "{job} has no Zellij tab; run this inside Zellij, or follow it here with `bop logs -f {id}`"
            )
        })?;
        let name = &session.0;
        let opened = session.open_tab(&board, job);
        opened.with_context(|| {
            format!("cannot reach the Zellij session {name}; `bop logs -f {id}` follows the job here")
        })?;
        if session.has_client()? {
            session.go_to_tab(job)?;
            return if app.json { ui::json(&json!({ "id": job, "zellij_session": name })) } else { Ok(()) };
        }
        ensure!(
            zellij::can_attach(app),
            "no client is attached to the Zellij session {name}; run `zellij attach {}`",
            ui::typed(name)
        );
        let mut client = process::spawn(process::in_foreground("zellij").args(["attach", "--", name]))?;
        while client.try_wait()?.is_none() {
            // The client has the terminal by now, so there is nowhere to say that this failed.
            if session.has_client().is_ok_and(|has| has) && session.go_to_tab(job).is_ok() {
                break;
            }
            thread::sleep(POLL);
        }
        let status = client.wait()?;
        ensure!(status.success(), "zellij {}", process::describe(status));
        Ok(())
    }
}
