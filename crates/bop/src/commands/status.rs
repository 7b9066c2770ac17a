use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::Duration;

use anstyle::Style;
use anyhow::Result;
use bop_core::board::index::Index;
use bop_core::board::journal::{self, Landing, Today, Usage};
use bop_core::board::service::Service;
use bop_core::board::{Board, State};
use bop_core::dispatch::providers::{Rest, Rests};
use bop_core::format;
use bop_core::repo::git::short;
use jiff::SignedDuration;
use serde::Serialize;
use unicode_width::UnicodeWidthStr;

use crate::live::{Live, Wake};
use crate::overview::{self, Row};
use crate::ui::{self, BOLD, CYAN, DIM, GREEN, PLAIN, RED, YELLOW, paint};
use crate::{App, machine};

/// Rows of one kind past this many are left to `bop list`.
const MAX_ROWS: usize = 25;
const MAX_LANDINGS_SHOWN: usize = 10;
pub const MAX_LANDINGS: usize = 200;

/// Report what needs you, what failed, what runs, what waits and why, and what landed
#[derive(clap::Args)]
pub struct Args {
    /// Stay, and keep the report current
    #[arg(short, long)]
    watch: bool,
}

type Counts = BTreeMap<State, usize>;

#[derive(Serialize)]
pub struct Status {
    /// Cards in each state's folders.
    pub counts: Counts,
    teams: BTreeMap<String, Counts>,
    /// The pid of each service that is running.
    services: BTreeMap<&'static str, Option<u32>>,
    pub jobs: Vec<Job>,
    /// In the last 24 hours, newest first.
    landed: Vec<Landing>,
    pub cooldowns: Vec<Rest>,
    today: Usage,
    warnings: Vec<String>,
}

/// A job that is not merged, by its newest card.
#[derive(Serialize)]
pub struct Job {
    #[serde(flatten)]
    pub row: Row,
    pub usage: Usage,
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
        status.warnings.iter().for_each(|warning| ui::complain("warning", warning));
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
    pub fn read(board: &Board) -> Result<Self> {
        let index = Index::read(board)?;
        let none = || Counts::from(State::ALL.map(|state| (state, 0)));
        let (mut counts, mut teams) = (none(), BTreeMap::new());
        let merged = index.count_merged()?.iter().map(|(team, &cards)| (team.clone(), State::Merged, cards));
        for (team, state, cards) in merged.chain(index.all().map(|card| (card.team.clone(), card.state, 1))) {
            *counts.entry(state).or_default() += cards;
            if let Some(team) = team.filter(|_| cards > 0) {
                *teams.entry(team).or_insert_with(none).entry(state).or_default() += cards;
            }
        }
        let rows = overview::rows(&index, &machine()?, overview::live_jobs(&index))?;
        let services = Service::ALL
            .into_iter()
            .map(|service| Ok((service.name(), service.owner(board)?.map(|owner| owner.pid))));
        let mut warnings =
            board.settings().map_or_else(|error| vec![format!("{error:#}")], |settings| settings.warnings);
        warnings.extend(
            board
                .strays()?
                .iter()
                .map(|dir| format!("{} is no card, as its name does not end in .jobcard", dir.display())),
        );
        Ok(Self {
            counts,
            teams,
            services: services.collect::<Result<_>>()?,
            jobs: rows
                .into_iter()
                .map(|row| Job { usage: overview::job_usage(&index, &row.job), row })
                .collect(),
            landed: journal::landings(board, format::now() - SignedDuration::from_hours(24), MAX_LANDINGS)?,
            cooldowns: Rests::read(board).current().cloned().collect(),
            today: Today::new(board).usage(board)?,
            warnings,
        })
    }

    fn report(&self) -> String {
        let tally = |name: &str, counts: &Counts| {
            let cell = |state: State| {
                (
                    if counts[&state] == 0 { DIM } else { ui::style_of(state) },
                    format!("{} {state}", counts[&state]),
                )
            };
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
        parts.extend(rows("Needs you", YELLOW, jobs(|row| row.needs_user && row.state != State::Failed)));
        parts.extend(rows("Failed", RED, jobs(|row| row.state == State::Failed)));
        parts.extend(jobs(|row| row.state == State::Failed).next().map(|(row, _)| advice_on_failure(row)));
        parts.extend(rows("Running", CYAN, jobs(|row| !row.needs_user && row.state == State::Running)));
        parts.extend(rows("Waiting", PLAIN, jobs(|row| !row.needs_user && row.state != State::Running)));
        let rests = self.cooldowns.iter().map(|rest| vec![(PLAIN, rest.describe())]);
        parts.extend(table("Providers", rests.collect(), MAX_ROWS));
        let landing = |landing: &Landing| {
            vec![
                (GREEN, landing.id.clone()),
                (DIM, landing.commit.as_deref().map_or("no commit", short).into()),
                (PLAIN, landing.title.clone()),
                (YELLOW, if landing.unchecked { "unchecked" } else { "" }.into()),
            ]
        };
        let or_more = if self.landed.len() == MAX_LANDINGS { " or more" } else { "" };
        let heading = format!("Landed in the last 24 hours: {}{or_more}", self.landed.len());
        parts.extend(table(&heading, self.landed.iter().map(landing).collect(), MAX_LANDINGS_SHOWN));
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

pub fn advice_on_failure(row: &Row) -> String {
    let id = ui::typed(&row.job);
    paint(DIM, &format!("  `bop inspect {id}` shows more, and `bop retry {id}` tries again."))
}

fn table(heading: &str, rows: Vec<Vec<(Style, String)>>, limit: usize) -> Option<String> {
    let shown = Some(&rows[..rows.len().min(limit)]).filter(|shown| !shown.is_empty())?;
    let rest = match rows.len() - shown.len() {
        0 => String::new(),
        more => paint(DIM, &format!("\n  and {more} more; `bop list` shows them")),
    };
    Some(format!("\n{}\n{}{rest}", paint(BOLD, heading), ui::wrapped_columns("  ", shown)))
}

/// Prints jobs under a heading, each with what it is doing or why it is not.
pub fn section<'a>(
    heading: &str,
    style: Style,
    jobs: impl Iterator<Item = (&'a Row, Option<&'a Usage>)>,
) -> Result<()> {
    rows(heading, style, jobs).map_or(Ok(()), ui::say)
}

fn rows<'a>(
    heading: &str,
    style: Style,
    jobs: impl Iterator<Item = (&'a Row, Option<&'a Usage>)>,
) -> Option<String> {
    let line = |(row, usage): (&Row, Option<&Usage>)| {
        let doing = || {
            let since = row
                .started_at
                .map(|started| format!(" for {}", ui::duration(format::now().duration_since(started))));
            format!("{}{}", row.provider.as_deref().unwrap_or("starting"), since.unwrap_or_default())
        };
        let cost = usage.and_then(|usage| usage.cost_usd).map(ui::dollars);
        vec![
            (style, row.job.clone()),
            (DIM, row.stage.clone()),
            (DIM, cost.unwrap_or_default()),
            (PLAIN, row.reason.clone().unwrap_or_else(doing)),
        ]
    };
    table(heading, jobs.map(line).collect(), MAX_ROWS)
}
