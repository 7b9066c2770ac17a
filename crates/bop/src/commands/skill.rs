use std::path::PathBuf;

use anyhow::{Result, ensure};
use bop_core::disk::{self, Durability};
use serde_json::json;

use crate::{App, machine, ui};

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
        let Some(skills) = self.install else {
            return if app.json { ui::json(&json!({ "skill": SKILL })) } else { ui::say(SKILL.trim_end()) };
        };
        let folder = skills
            .map_or_else(|| machine().map(|machine| machine.home.join(".claude/skills")), Ok)?
            .join("bop");
        let path = folder.join("SKILL.md");
        ensure!(
            self.force || disk::if_found(fs_err::read(&path))?.is_none_or(|there| there == SKILL.as_bytes()),
            "{} has other text, yours or an older bop's; --force replaces it",
            path.display()
        );
        disk::make_dir(&folder)?;
        disk::write(&path, SKILL, Durability::Synced)?;
        if app.json {
            ui::json(&json!({ "path": path }))
        } else {
            ui::say(ui::clean(&format!("Installed {}", path.display())))
        }
    }
}
