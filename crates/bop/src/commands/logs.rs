use std::io::{self, Write};

use anyhow::Result;
use bop_core::board::State;
use bop_core::board::watch::Watch;
use serde_json::json;

use crate::App;
use crate::adapter::story::{Kind, Note, Story};
use crate::desktop::zellij;
use crate::print;
use crate::ui::{self, BOLD, RED, paint};
use crate::views::log;

/// Print a job's logs, stage by stage: what its agents said, what they ran, and what failed
#[derive(clap::Args)]
pub struct Args {
    /// The job's id
    id: String,
    /// Go on through later stages and the gate, until the job has merged or failed
    #[arg(short, long)]
    follow: bool,
    /// Print the logs as they were written. A terminal still gets no control characters
    #[arg(long)]
    raw: bool,
    /// Be the job's Zellij pane: say so on its running cards, and end when its agents are done
    #[arg(long, hide = true, requires = "follow")]
    pane: bool,
}

impl Args {
    pub fn run(self, app: &App) -> Result<()> {
        let board = app.board()?;
        let mut watch = self.follow.then(|| Watch::start(&board)).transpose()?;
        let mut cursor = log::Cursor::default();
        let mut printer = Printer { json: app.json, raw: self.raw, source: None, story: Story::default() };
        let mut recorded = None;
        loop {
            let cards = cursor
                .read(&board, &self.id, self.follow, |card, file, line| printer.line(&card.id, file, line))?;
            let card = cards.last().expect("a job has a card");
            // Once a run, or two sessions' panes would take turns for ever.
            let run = card.meta.runs.last().map(|run| run.run_id.clone());
            if self.pane && card.state == State::Running && card.problem.is_none() && recorded != run {
                zellij::record_pane(&board, card)?;
                recorded = run;
            }
            let is_over = matches!(card.state, State::Merged | State::Failed)
                || (self.pane && !zellij::is_at_work(card));
            let Some(watch) = watch.as_mut().filter(|watch| !is_over && !watch.stopping) else {
                printer.finish()?;
                return match &card.meta.failure_reason {
                    _ if app.json || self.raw => Ok(()),
                    Some(reason) => ui::say(paint(RED, &format!("{} failed: {reason}", card.job()))),
                    None if self.follow => {
                        ui::say(paint(BOLD, &format!("{} is {}.", card.job(), card.state)))
                    }
                    None if printer.source.is_none() => {
                        ui::say(format!("{} has no logs yet.", ui::clean(&self.id)))
                    }
                    None => Ok(()),
                };
            };
            watch.watch_inside(
                [card.dir.clone(), card.logs()].into_iter().filter(|dir| dir.is_dir()).collect(),
            )?;
            watch.wait(None)?;
        }
    }
}

struct Printer {
    json: bool,
    raw: bool,
    /// The card and the file that the last line came from.
    source: Option<(String, &'static str)>,
    story: Story,
}

impl Printer {
    fn line(&mut self, card: &str, file: &'static str, bytes: &[u8]) -> Result<()> {
        if self.raw && !self.json && !io::IsTerminal::is_terminal(&io::stdout()) {
            return ui::written(io::stdout().write_all(bytes));
        }
        if self.source.as_ref().is_none_or(|source| source.0 != card || source.1 != file) {
            self.finish()?;
            self.source = Some((card.to_owned(), file));
            if !self.json {
                ui::say(paint(BOLD, &format!("── {card} {file}")))?;
            }
        }
        let line = String::from_utf8_lossy(bytes.strip_suffix(b"\n").unwrap_or(bytes));
        let notes = if self.raw {
            vec![Note { kind: Kind::Text, text: line.into() }]
        } else {
            self.story.read(&line)
        };
        notes.iter().try_for_each(|note| self.print(note))
    }

    fn finish(&mut self) -> Result<()> {
        self.story.finish().map_or(Ok(()), |note| self.print(&note))
    }

    fn print(&self, note: &Note) -> Result<()> {
        match self.source.as_ref().filter(|_| self.json) {
            Some((id, file)) => {
                ui::json_line(&json!({"id": id, "file": file, "kind": note.kind, "line": note.text}))
            }
            None => ui::say(print::note(note)),
        }
    }
}
