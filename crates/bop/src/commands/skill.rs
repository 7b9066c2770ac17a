use std::path::PathBuf;

use anyhow::{Result, ensure};
use bop_core::disk;
use serde_json::json;

use crate::{App, machine};

const SKILL: &str = include_str!("skill.md");

/// Print or install a SKILL.md that teaches a coding agent to deal cards and read the board
#[derive(clap::Args)]
pub struct Args {
    /// Write it to bop/SKILL.md in a folder of skills [default: ~/.claude/skills]
    #[arg(long, value_name = "DIR")]
    install: Option<Option<PathBuf>>,
    /// Replace a file that differs
    #[arg(long, requires = "install")]
    force: bool,
}

impl Args {
    pub fn run(self, app: &App) -> Result<()> {
        let folder = match self.install {
            None => return app.report(json!({ "skill": SKILL }), SKILL.trim_end()),
            Some(skills) => skills.unwrap_or(machine()?.home.join(".claude/skills")).join("bop"),
        };
        let path = folder.join("SKILL.md");
        ensure!(
            self.force || disk::if_found(fs_err::read(&path))?.is_none_or(|there| there == SKILL.as_bytes()),
            "{} has other text, yours or an older bop's; --force replaces it",
            path.display()
        );
        disk::make_dir(&folder)?;
        disk::write(&path, SKILL)?;
        app.report(json!({ "path": path }), format!("Installed {}", path.display()))
    }
}
