use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bop_core::board::card::MAX_SPEC_BYTES;
use bop_core::disk;
use serde_json::json;

use crate::ui::{self, BOLD, paint};
use crate::{App, deal};

/// Deal a card from a template
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  bop new implement fix-login --spec \"Accept + in email addresses\" --check \"cargo test login\""
)]
pub struct Args {
    /// implement (code, then a review), full (a spec and a plan first), cheap (a local model), qa-only, or your own
    template: String,
    /// A name for the card, unique on the board
    id: String,
    /// What to build
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with = "spec_file")]
    spec: Option<String>,
    /// A file that says what to build; - is standard input
    #[arg(long, value_name = "FILE")]
    spec_file: Option<PathBuf>,
    #[command(flatten)]
    options: deal::Options,
}

impl Args {
    pub fn run(self, app: &App) -> Result<()> {
        let board = app.board()?;
        let spec = self.spec_file.as_deref().map(read_spec).transpose()?.or(self.spec);
        let card = deal::card(&board, &self.template, &self.id, spec.as_deref(), self.options)?;
        if app.json {
            return ui::json(&json!({ "id": card.id, "state": card.state, "path": card.dir }));
        }
        ui::say(format!("Dealt {} to {}", paint(BOLD, &card.id), ui::clean(&card.dir.to_string_lossy())))?;
        if spec.is_none() && card.meta.description.is_none() {
            ui::say(format!("It starts once it has a task: bop edit {}", ui::typed(&card.id)))?;
        }
        Ok(())
    }
}

fn read_spec(path: &Path) -> Result<String> {
    if path.is_file() || !(path == "-" || path.exists()) {
        return disk::read_text(path, MAX_SPEC_BYTES)?
            .with_context(|| format!("there is no file {}", path.display()));
    }
    let stream: Box<dyn Read> =
        if path == "-" { Box::new(io::stdin()) } else { Box::new(fs_err::File::open(path)?) };
    disk::decode(stream, path, MAX_SPEC_BYTES)
}
