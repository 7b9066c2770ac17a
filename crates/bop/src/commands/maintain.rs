use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use bop_core::board::card::Card;
use bop_core::board::{Board, State, logs};
use bop_core::disk;
use bop_core::factory::Factory;
use bop_core::format::some_of;
use bop_core::prune::{self, Slot};
use bop_core::repo::git::Oid;
use indicatif::{HumanBytes, ProgressBar, ProgressIterator, ProgressStyle};
use serde::Serialize;

use crate::App;
use crate::desktop::icons::{self, Drawing, RECENT, Thumbnail};
use crate::ui::{self, BOLD, DIM, PLAIN, YELLOW, paint};
use crate::views::overview;

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// The merged cards that need nothing more. They never change, so they are not read again.
const SETTLED: &str = "maintained.json";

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
        let factory = app.factory()?;
        let mut report = Report { dry_run: self.dry_run, ..Report::default() };
        self.tend_cards(&factory, &mut report)?;
        self.prune_workspaces(&factory, &mut report)?;
        report.freed_bytes = report.compressed_bytes + report.workspace_bytes;
        ui::unless_closed(if app.json { ui::json(&report) } else { report.print() })?;
        let errors = report.errors;
        ensure!(errors == 0, "{} could not be done; see the warnings above", ui::count(errors, "thing"));
        Ok(())
    }

    fn tend_cards(&self, factory: &Factory, report: &mut Report) -> Result<()> {
        let (board, git) = (&factory.board, factory.repo.git());
        let recent = overview::merged_jobs(board, RECENT)?.concat();
        let recent = HashSet::<_>::from_iter(recent.iter().map(|card| &card.id));
        let known: HashSet<String> = disk::read_cache(&board.state_path(SETTLED)).unwrap_or_default();
        let name = |dir: &Path| dir.strip_prefix(board.dir()).unwrap_or(dir).to_string_lossy().into_owned();
        let (mut settled, mut dirs) = (Vec::new(), Vec::new());
        for dir in board.folders(&State::ALL, usize::MAX)? {
            if known.contains(&name(&dir)) { settled.push(name(&dir)) } else { dirs.push(dir) }
        }
        // After the cards, so that it has the branch of each that had merged.
        let branches = git.branches("")?;
        let bar = progress_bar("Cards", dirs.len())?;
        for card in dirs.iter().progress_with(bar.clone()).filter_map(|dir| Card::read(board, dir)) {
            let errors = report.errors;
            let freed = logs::compress(board, &card, DAY * self.days, self.dry_run);
            if let Some(freed @ 1..) = report.unless_failed(&bar, freed) {
                report.compressed.push(card.id.clone());
                report.compressed_bytes += freed;
            }
            let has_branch = card.owns_branch() && branches.contains(&card.branch());
            if has_branch {
                let head = report.unless_failed(&bar, prune::branch(factory, &git, &card, self.dry_run));
                report.branches.extend(head.flatten().map(|head| (card.branch(), head)));
            }
            // Drawing a whole archive would take more room than all the rest frees.
            let is_old = card.state == State::Merged && !recent.contains(&card.id);
            if !is_old || icons::has_thumbnail(&card) {
                let drawn = report.unless_failed(&bar, redraw(board, &card, self.dry_run));
                report.thumbnails += usize::from(drawn == Some(true));
            }
            let is_done = is_old && !has_branch && card.problem.is_none() && errors == report.errors;
            if is_done && logs::compressible(&card, Duration::ZERO).is_empty() {
                settled.push(name(&card.dir));
            }
        }
        if self.dry_run {
            return Ok(());
        }
        // On a full disk, the workspaces must still be pruned.
        let noted = disk::write_unsynced(&board.prepare_state(SETTLED)?, disk::json(&settled)?);
        report.unless_failed(&bar, noted);
        Ok(())
    }

    fn prune_workspaces(&self, factory: &Factory, report: &mut Report) -> Result<()> {
        let slots = prune::slots(factory)?;
        let bar = progress_bar("Workspaces", slots.len())?;
        for slot in slots.into_iter().progress_with(bar.clone()) {
            match report.unless_failed(&bar, prune::slot(factory, slot, DAY * self.days, self.dry_run)) {
                Some(Slot::Pruned(dir, bytes)) => {
                    report.workspaces.push(dir);
                    report.workspace_bytes += bytes;
                }
                Some(Slot::Unsaved(dir, job)) => _ = report.unsaved.insert(dir, job),
                Some(Slot::Needed) | None => {}
            }
        }
        Ok(())
    }
}

fn progress_bar(name: &'static str, steps: usize) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template("{prefix} {wide_bar} {pos}/{len}")?;
    Ok(ProgressBar::new(steps as u64).with_style(style).with_prefix(name))
}

fn redraw(board: &Board, card: &Card, dry_run: bool) -> Result<bool> {
    let is_due = card.problem.is_none() && Drawing::of(card)?.is_stale;
    Ok(is_due && (dry_run || icons::refresh(board, card)? == Thumbnail::Drawn))
}

impl Report {
    /// One bad card or workspace stops none of the others.
    fn unless_failed<T>(&mut self, bar: &ProgressBar, outcome: Result<T>) -> Option<T> {
        self.errors += usize::from(outcome.is_err());
        outcome.inspect_err(|error| bar.suspend(|| ui::warn(error))).ok()
    }

    fn print(&self) -> Result<()> {
        let size = |bytes| if bytes > 0 { HumanBytes(bytes).to_string() } else { String::new() };
        let line = |did, would, what: String, note| {
            vec![(PLAIN, format!("{} {what}", if self.dry_run { would } else { did })), (DIM, note)]
        };
        let cards = ui::count(self.compressed.len(), "cold card");
        let workspaces = ui::count(self.workspaces.len(), "spare workspace");
        let names = Vec::from_iter(self.branches.keys());
        let branches = format!("{} merged branch{}", names.len(), if names.len() == 1 { "" } else { "es" });
        let lines = [
            line("Refreshed", "Would refresh", ui::count(self.thumbnails, "thumbnail"), String::new()),
            line("Compressed", "Would compress", cards, size(self.compressed_bytes)),
            line("Pruned", "Would prune", workspaces, size(self.workspace_bytes)),
            line("Deleted", "Would delete", branches, some_of(&names)),
        ];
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
