//! What `bop run` shows: a line for each thing that happens, the agents at work, and a closing report.

use std::collections::{HashMap, HashSet};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anstyle::Style;
use anyhow::Result;
use bop_core::board::card::Card;
use bop_core::board::index::Index;
use bop_core::board::journal::{self, Event, Landing, Usage};
use bop_core::board::{Board, State};
use bop_core::dispatch::cluster;
use bop_core::dispatch::rests::Rests;
use bop_core::format::meta::{Outcome, Run};
use bop_core::format::{self, shorten};
use bop_core::repo::git::short;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use jiff::Timestamp;
use serde_json::json;
use unicode_width::UnicodeWidthStr;

use crate::commands::EXIT_INTERRUPTED;
use crate::print;
use crate::ui::{self, BOLD, CYAN, DIM, GREEN, PLAIN, RED, YELLOW, paint};
use crate::views::overview::{self, Row};

/// A busy board changes faster than anyone reads.
const REFRESH: Duration = Duration::from_millis(100);
const MAX_AGENTS_SHOWN: usize = 12;

pub struct Progress {
    board: Board,
    json: bool,
    began: Timestamp,
    refreshed: Instant,
    journal: journal::Reader,
    /// The live lines below the others. They are hidden when the output is no terminal.
    footer: ProgressBar,
    /// The cooldowns that have been told of.
    said: HashSet<String>,
    name_width: usize,
    runs: HashMap<String, Run>,
    landed: Vec<Landing>,
    failed: HashSet<String>,
}

impl Progress {
    pub fn new(board: &Board, json: bool) -> Result<Self> {
        let mut journal = journal::Reader::new(board, format::today());
        journal.read(drop)?;
        let target = if json { ProgressDrawTarget::hidden() } else { ProgressDrawTarget::stdout() };
        let footer =
            ProgressBar::with_draw_target(None, target).with_style(ProgressStyle::with_template("{msg}")?);
        Ok(Self {
            board: board.clone(),
            json,
            began: format::now(),
            refreshed: Instant::now() - REFRESH,
            journal,
            footer,
            said: HashSet::new(),
            name_width: 0,
            runs: HashMap::new(),
            landed: Vec::new(),
            failed: HashSet::new(),
        })
    }

    pub fn line(&self, job: &str, style: Style, text: &str) -> Result<()> {
        let name = ui::fit(job, job.width().max(self.name_width));
        let line =
            ui::wrapped_columns("", &[vec![(DIM, ui::clock()), (BOLD, name), (style, text.to_owned())]]);
        if self.json { Ok(()) } else { ui::unless_closed(self.footer.suspend(|| ui::say(line))) }
    }

    pub fn update(&mut self, index: &Index) -> Result<()> {
        if self.refreshed.elapsed() < REFRESH {
            return Ok(());
        }
        self.refreshed = Instant::now();
        if self.name_width == 0 {
            self.name_width = index.all().map(|card| card.job().width()).max().unwrap_or(0).min(28);
        }
        self.read_journal()?;
        for rest in Rests::read(&self.board).current().filter(|rest| !rest.needs_user) {
            if self.said.insert(rest.describe()) {
                self.line("", YELLOW, &rest.describe())?;
            }
        }
        if !self.footer.is_hidden() {
            self.footer.set_message(self.agents_at_work(index));
        }
        Ok(())
    }

    fn read_journal(&mut self) -> Result<()> {
        let mut entries = Vec::new();
        self.journal.read(|entry| entries.push(entry))?;
        if self.journal.day != format::today() {
            self.journal = journal::Reader::new(&self.board, format::today());
            self.journal.read(|entry| entries.push(entry))?;
        }
        for journal::Entry { at, event } in entries {
            let (id, style, text) = match event {
                Event::GateDecided { .. } => continue,
                Event::RunStarted { id, run, .. } => {
                    (id, CYAN, format!("{} started, with {}", run.stage, run.provider))
                }
                Event::RunEnded { id, run, .. } => {
                    let told = ending(&run);
                    self.runs.insert(run.run_id.clone(), run);
                    let Some((style, text)) = told else { continue };
                    (id, style, text)
                }
                Event::Rework { id, reason } => (id, YELLOW, format!("sent back: {reason}")),
                Event::NeedsUser { id, reason } => (id.unwrap_or_default(), YELLOW, reason),
                Event::Failed { id, reason } => {
                    self.failed.insert(id.clone());
                    (id, RED, format!("failed: {reason}"))
                }
                Event::Merged { id, title, commit, unchecked } => {
                    let text = commit.as_ref().map(|commit| format!("landed as {}", short(commit)));
                    self.landed.push(Landing { id: id.clone(), title, commit, unchecked, at });
                    (id, GREEN, text.unwrap_or("delivered its result".into()))
                }
            };
            self.line(&id, style, text.trim_end())?;
        }
        Ok(())
    }

    fn agents_at_work(&self, index: &Index) -> String {
        let agent = |card: &Card| {
            let run = card.meta.runs.last();
            let since = run.and_then(|run| run.started_at).map(|started| ui::took(started, None));
            let provider = run.map(|run| run.provider.clone());
            vec![
                (CYAN, format!("▸ {}", shorten(card.job(), 40))),
                (PLAIN, card.meta.stage().into()),
                (DIM, provider.unwrap_or_default()),
                (DIM, since.unwrap_or_default()),
                (YELLOW, shorten(&cluster::waits_for(card).unwrap_or_default(), 90)),
            ]
        };
        let agents = ui::clipped_columns(
            "",
            &Vec::from_iter(index.cards(State::Running).take(MAX_AGENTS_SHOWN).map(agent)),
        );
        let at_gate = index.cards(State::Done).filter(|card| card.meta.next.is_none()).count();
        let (waiting, running) = (index.cards(State::Pending).len(), index.cards(State::Running).len());
        let tally = format!(
            "{waiting} waiting, {running} running, {at_gate} at the gate, {} landed, {} failed",
            self.landed.len(),
            self.failed.len()
        );
        let text = format!("\n{agents}{}{}", if agents.is_empty() { "" } else { "\n" }, paint(DIM, &tally));
        if ui::has_colour() { text } else { ui::clean(&text) }
    }

    /// Reports on the run, and returns its exit code.
    pub fn finish(mut self, index: &Index, interrupted: bool) -> Result<ExitCode> {
        self.read_journal()?;
        self.footer.finish_and_clear();
        let rows = overview::rows(index, overview::live_jobs(index))?;
        let has_failed = rows.iter().any(|row| self.has_failed(row));
        ui::unless_closed(self.report(&rows, interrupted))?;
        Ok(if interrupted { EXIT_INTERRUPTED } else { u8::from(has_failed) }.into())
    }

    /// As against one that had failed before this run.
    fn has_failed(&self, row: &Row) -> bool {
        row.state == State::Failed && self.failed.contains(&row.job)
    }

    fn report(&self, rows: &[Row], interrupted: bool) -> Result<()> {
        let select =
            |wanted: &dyn Fn(&Row) -> bool| rows.iter().filter(|row| wanted(row)).collect::<Vec<_>>();
        let failed = select(&|row| self.has_failed(row));
        let needs_user = select(&|row| row.needs_user && !self.has_failed(row));
        let running = select(&|row| !row.needs_user && row.state == State::Running);
        let waiting = select(&|row| !row.needs_user && row.state != State::Running);
        let usage = Usage::of(self.runs.values());
        if self.json {
            let report = json!({ "landed": self.landed, "failed": failed, "needs_user": needs_user, "running": running, "waiting": waiting, "usage": usage });
            return ui::json(&report);
        }

        print::landings("Landed", &self.landed, usize::MAX).map_or(Ok(()), ui::say)?;
        let show = |heading, style, rows: &[&Row]| {
            print::jobs(heading, style, rows.iter().map(|&row| (row, None))).map_or(Ok(()), ui::say)
        };
        show("Failed", RED, &failed)?;
        failed.first().map(|row| ui::say(print::advice_on_failure(row))).transpose()?;
        let (earlier, needs_user): (Vec<_>, _) =
            needs_user.into_iter().partition(|row| row.state == State::Failed);
        show("Failed earlier", RED, &earlier)?;
        show("Needs you", YELLOW, &needs_user)?;
        show("Waiting", PLAIN, &waiting)?;
        show("Still running", CYAN, &running)?;
        if let Some(id) = running.first().map(|row| ui::typed(&row.job)) {
            ui::say(paint(DIM, &format!("  Agents go on in the background. `bop kill {id}` stops one.")))?;
        }
        let took = ui::took(self.began, None);
        let spent = if usage.runs == 0 {
            String::new()
        } else {
            format!(" {}, {}.", ui::count(usage.runs as usize, "run"), ui::usage(&usage))
        };
        ui::say(match (self.landed.len(), failed.len()) {
            _ if interrupted => {
                format!("\nStopped after {took}. `bop run` picks up where this left off.{spent}")
            }
            (0, 0) if rows.is_empty() => "Nothing to do. Give a goal: bop run \"what you want done\"".into(),
            (landed, failed) => format!(
                "\n{landed} landed, {failed} failed, {} waiting, in {took}.{spent}",
                needs_user.len() + waiting.len()
            ),
        })
    }
}

/// What is said of a run that has ended. A failure has an event of its own.
fn ending(run: &Run) -> Option<(Style, String)> {
    let (stage, provider, reason) = (&run.stage, &run.provider, run.reason.as_deref().unwrap_or_default());
    let took = run.started_at.map(|started| ui::took(started, run.ended_at)).unwrap_or_default();
    Some(match run.outcome? {
        Outcome::Success => (PLAIN, format!("{stage} done by {provider} in {took} {reason}")),
        Outcome::RateLimited => (YELLOW, format!("{provider} cannot serve: {reason}")),
        Outcome::Interrupted | Outcome::Died => (YELLOW, format!("{stage} was cut short: {reason}")),
        _ => return None,
    })
}
