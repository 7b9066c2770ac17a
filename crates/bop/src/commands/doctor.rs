use anyhow::Result;
use serde_json::json;

use crate::App;
use crate::print;
use crate::ui;
use crate::views::diagnosis::{self, Level};

/// Check git, the agents, confinement and the board, and say how to fix what is wrong
///
/// It spends no tokens. It exits with 1 if something keeps cards from moving.
#[derive(clap::Args)]
pub struct Args {}

impl Args {
    pub fn run(self, app: &App) -> Result<()> {
        let findings = diagnosis::examine(app.find_board()?)?;
        let errors = findings.iter().filter(|finding| finding.level == Level::Error).count();
        ui::unless_closed(match app.json {
            true => ui::json(&json!({ "ok": errors == 0, "findings": findings })),
            false => ui::say(print::findings(findings)),
        })?;
        anyhow::ensure!(errors == 0, "{} to fix", ui::count(errors, "problem"));
        Ok(())
    }
}
