use std::io::{BufRead, BufReader, Read};

use anyhow::Result;
use bop_core::board::job;
use bop_core::disk::{self, KIB};
use serde_json::json;

use crate::App;
use crate::ui::{self, BOLD, paint};

/// A card's logs, in the order that they are written.
pub const LOGS: [&str; 4] = ["setup.log", "stdout.log", "stderr.log", "gate.log"];

/// A longer line is shown in pieces, so that it is never held whole.
const MAX_LINE: u64 = 64 * KIB;

/// Print a job's logs, stage by stage
#[derive(clap::Args)]
pub struct Args {
    /// The job's id
    id: String,
}

impl Args {
    pub fn run(self, app: &App) -> Result<()> {
        let mut is_empty = true;
        for card in job::cards_from(&app.board()?, &self.id)? {
            for name in LOGS {
                let Some(file) = disk::if_found(fs_err::File::open(card.logs().join(name)))? else {
                    continue;
                };
                let (mut file, mut line) = (BufReader::new(file), Vec::new());
                if !file.fill_buf()?.is_empty() && !app.json {
                    ui::say(paint(BOLD, &format!("── {} {name}", card.id)))?;
                }
                while file.by_ref().take(MAX_LINE).read_until(b'\n', &mut line)? > 0 {
                    let text = String::from_utf8_lossy(line.strip_suffix(b"\n").unwrap_or(&line));
                    ui::say(if app.json {
                        json!({ "id": card.id, "file": name, "line": text }).to_string()
                    } else {
                        ui::clean(&text)
                    })?;
                    is_empty = false;
                    line.clear();
                }
            }
        }
        if is_empty && !app.json {
            ui::say(format!("{} has no logs yet.", ui::clean(&self.id)))
        } else {
            Ok(())
        }
    }
}
