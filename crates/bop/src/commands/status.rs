use std::collections::BTreeMap;

use anstyle::Style;
use anyhow::Result;
use bop_core::board::index::Index;
use bop_core::board::journal::{Today, Usage};
use bop_core::board::service::Service;
use bop_core::board::{Board, State};
use bop_core::dispatch::providers::{Rest, Rests};
use bop_core::format;
use serde::Serialize;

use crate::overview::{self, Row};
use crate::ui::{self, BOLD, CYAN, DIM, PLAIN, RED, YELLOW, paint};
use crate::{App, machine};

/// Rows of one kind past this many are left to `bop list`.
const MAX_ROWS: usize = 25;

/// Show what runs, what waits and why, and what needs you
#[derive(clap::Args)]
pub struct Args {}

type Counts = BTreeMap<State, usize>;

#[derive(Serialize)]
struct Status {
    /// Cards in each state's folders.
    counts: Counts,
    teams: BTreeMap<String, Counts>,
    /// The pid of each service that is running.
    services: BTreeMap<&'static str, Option<u32>>,
    jobs: Vec<Job>,
    cooldowns: Vec<Rest>,
    today: Usage,
    warnings: Vec<String>,
}

/// A job that is not merged, by its newest card.
#[derive(Serialize)]
struct Job {
    #[serde(flatten)]
    row: Row,
    usage: Usage,
}

impl Args {
    pub fn run(self, app: &App) -> Result<()> {
        let status = Status::read(&app.board()?)?;
        if app.json { ui::json(&status) } else { status.print() }
    }
}

impl Status {
    fn read(board: &Board) -> Result<Self> {
        let mut index = Index::read(board)?;
        let none = || Counts::from(State::ALL.map(|state| (state, 0)));
        let (mut counts, mut teams) = (none(), BTreeMap::new());
        let merged = index.count_merged()?.into_iter().map(|(team, cards)| (team, State::Merged, cards));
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
            cooldowns: Rests::read(board).current().cloned().collect(),
            today: Today::new(board).usage(board)?,
            warnings,
        })
    }

    fn print(&self) -> Result<()> {
        self.warnings.iter().for_each(|warning| ui::complain("warning", warning));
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
        ui::say(ui::columns("", &Vec::from_iter([tally("Cards", &self.counts)].into_iter().chain(teams))))?;
        let service = |(name, pid): (&&str, &Option<u32>)| {
            pid.map_or(format!("{name} stopped"), |pid| format!("{name} running (pid {pid})"))
        };
        ui::say(paint(DIM, &self.services.iter().map(service).collect::<Vec<_>>().join(", ")))?;

        let jobs = |wanted: fn(&Row) -> bool| {
            self.jobs.iter().filter(move |job| wanted(&job.row)).map(|job| (&job.row, Some(&job.usage)))
        };
        section("Failed", RED, jobs(|row| row.state == State::Failed))?;
        section("Needs you", YELLOW, jobs(|row| row.needs_user && row.state != State::Failed))?;
        section("Running", CYAN, jobs(|row| !row.needs_user && row.state == State::Running))?;
        section("Waiting", PLAIN, jobs(|row| !row.needs_user && row.state != State::Running))?;
        if !self.cooldowns.is_empty() {
            ui::say(format!("\n{}", paint(BOLD, "Providers")))?;
            ui::say(ui::columns(
                "  ",
                &Vec::from_iter(self.cooldowns.iter().map(|rest| vec![(PLAIN, rest.describe())])),
            ))?;
        }
        if self.today.runs > 0 {
            ui::say(format!(
                "\n{} {}, {}",
                paint(BOLD, "Today"),
                ui::count(self.today.runs as usize, "run"),
                ui::usage(&self.today)
            ))?;
        }
        if self.counts.values().all(|&cards| cards == 0) {
            ui::say("\nThe board is empty. Start with: bop run \"what you want done\"")?;
        }
        Ok(())
    }
}

/// Prints jobs under a heading, each with what it is doing or why it is not.
pub fn section<'a>(
    heading: &str,
    style: Style,
    jobs: impl Iterator<Item = (&'a Row, Option<&'a Usage>)>,
) -> Result<()> {
    let jobs: Vec<_> = jobs.collect();
    let line = |(row, usage): &(&Row, Option<&Usage>)| {
        let doing = || {
            let since = row
                .started_at
                .map(|started| format!(" for {}", ui::duration(format::now().duration_since(started))));
            format!("{}{}", row.provider.as_deref().unwrap_or("starting"), since.unwrap_or_default())
        };
        let spent = usage.filter(|usage| usage.cost_usd.is_some() || usage.completion_tokens.is_some());
        let spent = spent.map_or(String::new(), |usage| format!(" ({})", ui::usage(usage)));
        vec![
            (style, row.job.clone()),
            (DIM, row.stage.clone()),
            (PLAIN, row.reason.clone().unwrap_or_else(doing) + &spent),
        ]
    };
    if !jobs.is_empty() {
        ui::say(format!("\n{}", paint(BOLD, heading)))?;
        ui::say(ui::columns("  ", &Vec::from_iter(jobs.iter().take(MAX_ROWS).map(line))))?;
    }
    if jobs.len() > MAX_ROWS {
        ui::say(paint(DIM, &format!("  and {} more; `bop list` shows all", jobs.len() - MAX_ROWS)))?;
    }
    Ok(())
}
