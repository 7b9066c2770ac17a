use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use bop_core::board::{Board, State};
use unicode_width::UnicodeWidthStr;

use crate::App;
use crate::print;
use crate::ui::{self, BOLD, CYAN, DIM, PLAIN, RED, YELLOW, paint};
use crate::views::live::{Live, Wake};
use crate::views::overview::Row;
use crate::views::status::{Counts, MAX_LANDINGS, Status};

const MAX_LANDINGS_SHOWN: usize = 10;

/// Report what needs you, what failed, what runs, what waits and why, and what landed
#[derive(clap::Args)]
pub struct Args {
    /// Stay, and keep the report current
    #[arg(short, long)]
    watch: bool,
}

impl Args {
    pub fn run(self, app: &App) -> Result<()> {
        let board = app.board()?;
        if self.watch {
            return watch(app, &board);
        }
        let status = Status::read(&board)?;
        if app.json {
            return ui::json(&status);
        }
        status.warnings.iter().for_each(ui::warn);
        ui::say(status.report())
    }
}

/// A terminal is redrawn in place. Anything else gets a report for each change.
fn watch(app: &App, board: &Board) -> Result<()> {
    let is_screen = !app.json && ui::terminal_size().is_some();
    let control =
        |codes: &str| ui::written(write!(io::stdout(), "{codes}").and_then(|()| io::stdout().flush()));
    let (mut live, mut status) = (Live::start(board)?, Status::read(board)?);
    let mut follow = || loop {
        let warnings = status.warnings.iter().map(|warning| paint(YELLOW, warning) + "\n");
        let report = warnings.collect::<String>() + &status.report();
        match ui::terminal_size() {
            _ if app.json => ui::json_line(&status)?,
            None => ui::say(report + "\n")?,
            Some((width, mut height)) => {
                let report = if ui::has_colour() { report } else { ui::clean(&report) };
                let fits = |line: &&str| {
                    let rows = ui::clean(line).width().div_ceil(width.max(1)).max(1);
                    height.checked_sub(rows).map(|left| height = left).is_some()
                };
                let lines = Vec::from_iter(report.lines().take_while(fits)).join("\x1b[K\n");
                control(&format!("\x1b[H{lines}\x1b[J"))?
            }
        }
        // The times of running agents go on by themselves.
        let tick = (is_screen && status.counts[&State::Running] > 0).then_some(Duration::from_secs(1));
        loop {
            match live.wait(tick)? {
                Wake::Stop => return Ok(()),
                Wake::Changed => status = Status::read(board)?,
                Wake::Same if !is_screen => continue,
                Wake::Same => {}
            }
            break;
        }
    };
    if !is_screen {
        return follow();
    }
    // The other screen, with no cursor.
    control("\x1b[?1049h\x1b[?25l")?;
    let followed = follow();
    control("\x1b[?25h\x1b[?1049l").and(followed)
}

impl Status {
    fn report(&self) -> String {
        let tally = |name: &str, counts: &Counts| {
            let style = |state| if counts[&state] == 0 { DIM } else { ui::style_of(state) };
            let cell = |state: State| (style(state), format!("{} {state}", counts[&state]));
            [(BOLD, name.to_owned())].into_iter().chain(State::ALL.map(cell)).collect()
        };
        let teams = self.teams.iter().map(|(team, counts)| tally(&format!("  {team}"), counts));
        let service = |(name, pid): (&&str, &Option<u32>)| {
            pid.map_or(format!("{name} stopped"), |pid| format!("{name} running (pid {pid})"))
        };
        let mut parts = vec![
            ui::columns("", &Vec::from_iter([tally("Cards", &self.counts)].into_iter().chain(teams))),
            paint(DIM, &self.services.iter().map(service).collect::<Vec<_>>().join(", ")),
        ];
        let jobs = |wanted: fn(&Row) -> bool| {
            self.jobs.iter().filter(move |job| wanted(&job.row)).map(|job| (&job.row, Some(&job.usage)))
        };
        parts.extend(print::jobs(
            "Needs you",
            YELLOW,
            jobs(|row| row.needs_user && row.state != State::Failed),
        ));
        parts.extend(print::jobs("Failed", RED, jobs(|row| row.state == State::Failed)));
        parts.extend(
            jobs(|row| row.state == State::Failed).next().map(|(row, _)| print::advice_on_failure(row)),
        );
        parts.extend(print::jobs(
            "Running",
            CYAN,
            jobs(|row| !row.needs_user && row.state == State::Running),
        ));
        parts.extend(print::jobs(
            "Waiting",
            PLAIN,
            jobs(|row| !row.needs_user && row.state != State::Running),
        ));
        let rests = self.cooldowns.iter().map(|rest| vec![(PLAIN, rest.describe())]);
        parts.extend(print::table("Providers", rests.collect(), print::MAX_ROWS));
        let or_more = if self.landed.len() == MAX_LANDINGS { " or more" } else { "" };
        let heading = format!("Landed in the last 24 hours: {}{or_more}", self.landed.len());
        parts.extend(print::landings(&heading, &self.landed, MAX_LANDINGS_SHOWN));
        if self.today.runs > 0 {
            let runs = ui::count(self.today.runs as usize, "run");
            parts.push(format!("\n{} {runs}, {}", paint(BOLD, "Today"), ui::usage(&self.today)));
        }
        if self.counts.values().all(|&cards| cards == 0) {
            parts.push("\nThe board is empty. Start with: bop run \"what you want done\"".into());
        }
        parts.join("\n")
    }
}
