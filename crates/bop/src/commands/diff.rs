use std::io::{self, IsTerminal, Write};

use anyhow::Result;
use bop_core::board::job;
use bop_core::format::some_of;
use bop_core::repo::git::Merge;
use serde_json::json;

use crate::App;
use crate::ui::{self, BOLD, CYAN, GREEN, PLAIN, RED, paint};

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
        let (card, git) = (job::live_card(&factory.board, &self.id)?, factory.repo.git());
        let tip = factory.repo.tip(&git)?;
        let head = git.branch(&card.branch())?.filter(|_| card.has_branch());
        let (old, new, conflicts) = match (&card.meta.landed_commit, &head) {
            (Some(commit), _) => (format!("{commit}^"), commit.clone(), Vec::new()),
            (None, None) => (tip.clone(), tip, Vec::new()),
            (None, Some(head)) => match git.merge(&tip, head)? {
                Merge::Clean(tree) => (tip, tree, Vec::new()),
                Merge::Conflicted(tree, files) => (tip, tree, files),
            },
        };
        let form = if self.stat { "--stat" } else { "--patch" };
        let patch =
            git.feed(&["diff-tree", "-r", "--find-renames", form, "--end-of-options", &old, &new], &[])?;
        let text = String::from_utf8_lossy(&patch);
        if app.json {
            let files: Vec<_> =
                git.changes(&old, &new)?.iter().map(|change| change.path.display().to_string()).collect();
            let commit = card.meta.landed_commit.as_ref().or(head.as_ref());
            return ui::json(
                &json!({ "id": card.job(), "commit": commit, "files": files, "conflicts": conflicts, "diff": text }),
            );
        }
        if !conflicts.is_empty() {
            ui::complain(
                "warning",
                &format!("it conflicts with {} in {}", factory.repo.target, some_of(&conflicts)),
            );
        }
        if patch.is_empty() {
            ui::complain("note", &format!("{} has no changes; a run's are saved when it ends", card.job()));
        }
        // A patch that is piped on must stay exact.
        if !io::stdout().is_terminal() {
            return ui::written(io::stdout().write_all(&patch));
        }
        let styles =
            [("diff ", BOLD), ("+++ ", BOLD), ("--- ", BOLD), ("@@", CYAN), ("+", GREEN), ("-", RED)];
        let style = |line: &str| {
            styles.iter().find(|(start, _)| line.starts_with(start)).map_or(PLAIN, |(_, style)| *style)
        };
        text.lines().try_for_each(|line| ui::say(paint(style(line), line)))
    }
}
