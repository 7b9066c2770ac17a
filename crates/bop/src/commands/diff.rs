use std::io::{self, IsTerminal, Write};

use anyhow::Result;
use bop_core::format::some_of;
use bop_core::format::text::exposed;

use crate::App;
use crate::ui::{self, BOLD, CYAN, GREEN, PLAIN, RED, paint};
use crate::views::diff::Diff;

/// Show what a job would land on the target as it is now, or what it did land
#[derive(clap::Args)]
pub struct Args {
    /// The job's id
    id: String,
    /// Only count the changed lines of each file
    #[arg(long)]
    stat: bool,
}

impl Args {
    pub fn run(self, app: &App) -> Result<()> {
        let factory = app.factory()?;
        let form = match self.stat {
            true => "--stat",
            false if app.json || io::stdout().is_terminal() => "--patch",
            false => "--binary",
        };
        let diff = Diff::read(&factory, &self.id, form)?;
        if app.json {
            return ui::json(&diff);
        }
        if !diff.conflicts.is_empty() {
            let (target, files) = (&factory.repo.target, some_of(&diff.conflicts));
            ui::warn(format!("it conflicts with {target} in {files}"));
        }
        if diff.patch.is_empty() {
            ui::complain("note", &format!("{} has no changes; a run's are saved when it ends", diff.id));
        }
        // A patch that is piped on must stay exact.
        if !io::stdout().is_terminal() {
            return ui::written(io::stdout().write_all(&diff.patch));
        }
        let styles =
            [("diff ", BOLD), ("+++ ", BOLD), ("--- ", BOLD), ("@@", CYAN), ("+", GREEN), ("-", RED)];
        let style = |line: &str| {
            styles.iter().find(|(start, _)| line.starts_with(start)).map_or(PLAIN, |(_, style)| *style)
        };
        diff.diff.lines().try_for_each(|line| ui::say(paint(style(line), &exposed(line))))
    }
}
