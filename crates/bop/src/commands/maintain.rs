use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use bop_core::board::card::Card;
use bop_core::board::{Board, State, logs};
use bop_core::disk;
use bop_core::format::some_of;
use bop_core::repo::git::Oid;
use bop_core::workspace::prune::{self, Slot};
use indicatif::{HumanBytes, ProgressBar, ProgressIterator, ProgressStyle};
use serde::Serialize;

use super::icons::RECENT;
use crate::desktop::icons::{self, Drawing, Thumbnail};
use crate::ui::{self, BOLD, DIM, PLAIN, YELLOW, paint};
use crate::{App, overview};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// Refresh thumbnails, compress cold cards, and prune spare workspaces and merged branches
///
/// It never deletes work that has not landed, and is safe to run beside the factory.
#[derive(clap::Args)]
pub struct Args {
    /// Say what would be done, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// After how many days a finished card's logs are cold, and an unused workspace is spare
    #[arg(long, value_name = "N", default_value_t = 7)]
    days: u32,
}

#[derive(Default, Serialize)]
struct Report {
    dry_run: bool,
    thumbnails: usize,
    compressed: Vec<String>,
    compressed_bytes: u64,
    workspaces: Vec<PathBuf>,
    workspace_bytes: u64,
    /// With the commits that they were at.
    branches: BTreeMap<String, Oid>,
    /// Workspaces that are kept for the work in them, with their jobs.
    unsaved: BTreeMap<PathBuf, String>,
    freed_bytes: u64,
    errors: usize,
}

impl Args {
    pub fn run(self, app: &App) -> Result<()> {
        let (factory, age, dry_run) = (app.factory()?, DAY * self.days, self.dry_run);
        let (board, git) = (&factory.board, factory.repo.git());
        let mut report = Report { dry_run, ..Report::default() };
        let style = ProgressStyle::with_template("{prefix} {wide_bar} {pos}/{len}")?;
        let bar = |name, len: usize| ProgressBar::new(len as u64).with_style(style.clone()).with_prefix(name);
        // One bad card or workspace stops none of the others.
        let mut errors = 0;
        let mut attempt = |bar: &ProgressBar, outcome: Result<()>| {
            if let Err(error) = outcome {
                errors += 1;
                bar.suspend(|| ui::complain("warning", &format!("{error:#}")));
            }
        };

        let dirs = board
            .state_dirs(&State::ALL)?
            .iter()
            .map(|dir| disk::entries(dir))
            .collect::<Result<Vec<_>>>()?
            .concat();
        let recent = HashSet::<_>::from_iter(
            overview::merged_jobs(board, RECENT)?.concat().into_iter().map(|card| card.id),
        );
        let cards = bar("Cards", dirs.len());
        for card in dirs.iter().progress_with(cards.clone()).filter_map(|dir| Card::read(board, dir)) {
            let freed = logs::compress(board, &card, age, dry_run).map(|freed| {
                report.compressed.extend((freed > 0).then(|| card.id.clone()));
                report.compressed_bytes += freed;
            });
            attempt(&cards, freed);
            let head = prune::branch(&factory, &git, &card, dry_run);
            attempt(&cards, head.map(|head| report.branches.extend(head.map(|head| (card.branch(), head)))));
            // Drawing a whole archive would take more room than all the rest frees.
            if card.state != State::Merged || icons::has_thumbnail(&card) || recent.contains(&card.id) {
                attempt(
                    &cards,
                    redraw(board, &card, dry_run).map(|drawn| report.thumbnails += usize::from(drawn)),
                );
            }
        }
        let slots = prune::slots(&factory)?;
        let workspaces = bar("Workspaces", slots.len());
        for slot in slots.into_iter().progress_with(workspaces.clone()) {
            let pruned = prune::slot(&factory, &slot, age, dry_run).map(|pruned| match pruned {
                Slot::Pruned(bytes) => {
                    report.workspaces.push(slot.1);
                    report.workspace_bytes += bytes;
                }
                Slot::Unsaved(job) => _ = report.unsaved.insert(slot.1, job),
                Slot::Needed => {}
            });
            attempt(&workspaces, pruned);
        }
        (report.errors, report.freed_bytes) = (errors, report.compressed_bytes + report.workspace_bytes);
        if app.json { ui::json(&report) } else { report.print() }?;
        ensure!(errors == 0, "{} could not be done; see the warnings above", ui::count(errors, "thing"));
        Ok(())
    }
}

fn redraw(board: &Board, card: &Card, dry_run: bool) -> Result<bool> {
    let is_due = card.problem.is_none() && Drawing::of(card)?.is_stale;
    Ok(is_due && (dry_run || icons::refresh(board, card)? == Thumbnail::Drawn))
}

impl Report {
    fn print(&self) -> Result<()> {
        let size = |bytes| if bytes > 0 { HumanBytes(bytes).to_string() } else { String::new() };
        let lines = [
            (["Refreshed", "Would refresh"], self.thumbnails, ["thumbnail", "thumbnails"], String::new()),
            (
                ["Compressed", "Would compress"],
                self.compressed.len(),
                ["cold card", "cold cards"],
                size(self.compressed_bytes),
            ),
            (
                ["Pruned", "Would prune"],
                self.workspaces.len(),
                ["spare workspace", "spare workspaces"],
                size(self.workspace_bytes),
            ),
            (
                ["Deleted", "Would delete"],
                self.branches.len(),
                ["merged branch", "merged branches"],
                some_of(&Vec::from_iter(self.branches.keys())),
            ),
        ];
        let lines = lines.map(|(verb, count, noun, note)| {
            let (verb, noun) = (verb[usize::from(self.dry_run)], noun[usize::from(count != 1)]);
            vec![(PLAIN, format!("{verb} {count} {noun}")), (DIM, note)]
        });
        ui::say(ui::columns("", &lines))?;
        for (dir, job) in &self.unsaved {
            let line = format!(
                "Kept {}, which may hold unsaved work of {job:?}; `bop run` saves it.",
                dir.display()
            );
            ui::say(paint(YELLOW, &line))?;
        }
        let verb = if self.dry_run { "Would free" } else { "Freed" };
        ui::say(paint(BOLD, &format!("{verb} {}.", HumanBytes(self.freed_bytes))))
    }
}
