use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::CommandFactory;
use serde_json::json;

use crate::{App, Cli};

/// Write a man page for each command
#[derive(clap::Args)]
#[command(after_help = "Example:\n  bop man ~/.local/share/man/man1")]
pub struct Args {
    /// The folder to write them to, which is made if need be
    dir: PathBuf,
}

impl Args {
    pub fn run(self, app: &App) -> Result<()> {
        let name = self.dir.display();
        fs_err::create_dir_all(&self.dir)?;
        clap_mangen::generate_to(Cli::command(), &self.dir)
            .with_context(|| format!("cannot write to {name}"))?;
        app.report(json!({ "path": self.dir }), format!("Wrote the man pages to {name}. The first is bop.1."))
    }
}
