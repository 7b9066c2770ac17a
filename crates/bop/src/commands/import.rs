use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use bop_core::board::backlog;
use bop_core::disk;
use bop_core::format::some_of;
use serde_json::json;

use crate::{App, ui};

/// Deal a whole backlog from a cards.yaml: all of its cards, or none
#[derive(clap::Args)]
#[command(after_help = "Example file:
  - id: parser
    description: Parse the settings file.
    template: implement
  - id: reload
    description: Reload the settings on SIGHUP.
    depends_on: [parser]")]
pub struct Args {
    /// A YAML list of entries
    file: PathBuf,
}

impl Args {
    pub fn run(self, app: &App) -> Result<()> {
        let (board, name) = (app.board()?, self.file.display());
        let text = disk::read_text(&self.file, backlog::MAX_BYTES)?
            .with_context(|| format!("there is no file {name}"))?;
        let deal = || {
            let drafts = backlog::drafts(&board, &text)?;
            ensure!(!drafts.is_empty(), "it has no entries");
            board.check_free(&drafts)?;
            board.deal(drafts)
        };
        let cards = deal().with_context(|| format!("{name} dealt nothing"))?;
        if app.json {
            return ui::json(&Vec::from_iter(
                cards.iter().map(|card| json!({ "id": card.id, "state": card.state, "path": card.dir })),
            ));
        }
        let ids: Vec<_> = cards.iter().map(|card| &card.id).collect();
        ui::say(format!(
            "Dealt {}: {}\nNext: bop run",
            ui::count(ids.len(), "card"),
            ui::clean(&some_of(&ids))
        ))
    }
}
