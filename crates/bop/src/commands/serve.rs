use std::net::{Ipv4Addr, TcpListener};

use anyhow::{Context, Result};
use serde_json::json;

use crate::views::live::{Live, Wake};
use crate::web::server::Server;
use crate::{App, ui};

/// Serve a live board for the browser, on this machine only
///
/// The first line of output is its address. The token in it is new each time, and lets whoever has it deal
/// cards, so keep it to yourself.
#[derive(clap::Args)]
pub struct Args {
    /// The port on 127.0.0.1 [default: any free one]
    #[arg(long, value_name = "N")]
    port: Option<u16>,
    /// Open it in the browser
    #[arg(short, long)]
    open: bool,
}

impl Args {
    pub fn run(self, app: &App) -> Result<()> {
        let board = app.board()?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, self.port.unwrap_or(0)))
            .context("cannot listen on that port; choose another, or leave --port out")?;
        let mut live = Live::start(&board)?;
        let server = Server::start(board, listener)?;
        if app.json {
            ui::json_line(&json!({ "url": server.url }))?
        } else {
            ui::say(&server.url)?
        }
        if let Some(Err(error)) = self.open.then(|| open::that_detached(&server.url)) {
            ui::warn(format!("no browser could be started ({error}); open the address yourself"));
        }
        loop {
            match live.wait(None)? {
                Wake::Changed => server.announce_change(),
                Wake::Same => {}
                Wake::Stop => return Ok(()),
            }
        }
    }
}
