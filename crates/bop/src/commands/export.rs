use std::path::PathBuf;

use anyhow::{Context, Result};
use bop_core::board::{State, job};
use bop_core::format::some_of;
use bop_core::repo::git::short;
use bop_core::{archive, disk};
use serde_json::json;

use crate::{App, ui};

/// Write a job, with its branch, to a zip that `bop import` opens in another clone
#[derive(clap::Args)]
pub struct Args {
    /// The job's id
    id: String,
    /// The file to make, or a folder for it [default: <id>.zip]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Args {
    pub fn run(self, app: &App) -> Result<()> {
        let factory = app.factory()?;
        let job = job::live_card(&factory.board, &self.id)?.job().to_owned();
        let mut path = self.output.unwrap_or_default();
        if path == *"" || path.is_dir() || path.to_string_lossy().ends_with('/') {
            path.push(format!("{job}.zip"));
        }
        let sent =
            archive::export(&factory, &self.id, &path).with_context(|| format!("{job} is not exported"))?;
        if sent.cards.iter().any(|card| card.state == State::Running) {
            ui::warn("it is running, and the archive lacks the work of that run");
        }
        if !sent.left_out.is_empty() {
            let names = Vec::from_iter(sent.left_out.iter().map(|path| path.display()));
            ui::warn(format!("these are no plain files, and are left out: {}", some_of(&names)));
        }
        let (bytes, ids) = (disk::size(&path)?, Vec::from_iter(sent.cards.iter().map(|card| &card.id)));
        let branch =
            sent.head.as_ref().map_or("no branch".into(), |head| format!("its branch at {}", short(head)));
        let (size, cards) = (indicatif::HumanBytes(bytes), ui::count(ids.len(), "card"));
        app.report(
            json!({ "id": job, "cards": ids, "commit": sent.head, "path": path, "bytes": bytes }),
            format!("Wrote {} ({size}): {cards} and {branch}.", path.display()),
        )
    }
}
