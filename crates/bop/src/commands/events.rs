use std::path::Path;

use anyhow::Result;
use bop_core::board::watch::Watch;
use bop_core::board::{journal, lineage};
use bop_core::disk;
use bop_core::format::local_time;
use bop_core::repo::git::short;
use serde_json::{Value, json};

use crate::ui::{self, BOLD, CYAN, DIM, GREEN, PLAIN, RED, YELLOW, paint};
use crate::{App, collector};

const RECENT: usize = 50;

/// Print the OpenLineage events of runs and landings
///
/// With --json it prints one RunEvent a line. With OPENLINEAGE_URL set, the dispatcher and the merge gate also
/// send each event there.
#[derive(clap::Args)]
pub struct Args {
    /// Only those of this card, or of this job's cards
    #[arg(long, value_name = "ID")]
    card: Option<String>,
    /// Go on printing events as they come
    #[arg(short, long)]
    follow: bool,
    /// Only the last N [default: 50, or all with --json or --card]
    #[arg(short = 'n', long, value_name = "N")]
    last: Option<usize>,
    /// Send the collector at OPENLINEAGE_URL what it has not had yet
    #[arg(long, conflicts_with_all = ["card", "follow", "last"])]
    send: bool,
}

impl Args {
    pub fn run(self, app: &App) -> Result<()> {
        let board = app.board()?;
        if self.send {
            let sent = collector::send(&board)?;
            let text = sent.map(|sent| format!("Sent {}.", ui::count(sent, "event")));
            return app
                .report(json!({ "sent": sent }), text.unwrap_or("Another process is sending them.".into()));
        }
        let mut watch = self.follow.then(|| Watch::start(&board)).transpose()?;
        let (path, mut offset, mut is_empty) = (lineage::path(&board), 0, true);
        let mut print = |event: &Value| {
            is_empty = false;
            if app.json { ui::json_line(event) } else { ui::say(describe(event)) }
        };
        if let Some(last) = self.last.or((!app.json && self.card.is_none()).then_some(RECENT)) {
            offset = self.start_of_last(&path, last)?;
            if offset > 0 && self.last.is_none() {
                ui::say(paint(DIM, &format!("The last {RECENT}; -n shows more.")))?;
            }
        }
        loop {
            journal::lines_after(&path, &mut offset, |line| {
                self.wanted(line).as_ref().map_or(Ok(()), &mut print)
            })?;
            let Some(watch) = watch.as_mut().filter(|watch| !watch.stopping) else { break };
            watch.wait(None)?;
        }
        if let Some(id) = self.card.as_ref().filter(|_| is_empty && !self.follow) {
            board.card(id)?;
        }
        if is_empty && !app.json && !self.follow { ui::say("No events yet.") } else { Ok(()) }
    }

    /// The event on a line, if it is one that was asked for.
    fn wanted(&self, line: &[u8]) -> Option<Value> {
        let event = serde_json::from_slice(line).ok().filter(Value::is_object)?;
        let is_of = |id: &String| {
            [&event["job"], &event["run"]["facets"]["parent"]["job"]].iter().any(|job| job["name"] == *id)
        };
        self.card.as_ref().is_none_or(is_of).then_some(event)
    }

    fn start_of_last(&self, path: &Path, mut events: usize) -> Result<u64> {
        // Writers lock it too, so the size and the lines agree.
        let Some(file) = disk::if_found(fs_err::File::open(path))? else { return Ok(0) };
        file.file().lock_shared()?;
        let (mut offset, mut lines) = (file.metadata()?.len(), journal::lines_backwards(path)?.peekable());
        lines.peek();
        drop(file);
        while let Some(line) = lines.next().filter(|_| events > 0).transpose()? {
            offset = offset.saturating_sub(line.len() as u64 + 1);
            events -= usize::from(self.wanted(&line).is_some());
        }
        Ok(offset)
    }
}

fn describe(event: &Value) -> String {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let (facets, kind) = (&event["run"]["facets"], text(&event["eventType"]));
    let own = &facets["bop_run"];
    let commit = |side: &str| short(&text(&event[side][0]["facets"]["version"]["datasetVersion"])).to_owned();
    let tokens =
        |key: &str, word| own[key].as_u64().map(|tokens| format!("{tokens} {word}")).unwrap_or_default();
    let mut commits = vec![commit("inputs"), commit("outputs")];
    commits.retain(|commit| !commit.is_empty());
    commits.dedup();
    let mut details = vec![
        text(&own["provider"]),
        text(&own["model"]),
        tokens("promptTokens", "in"),
        tokens("completionTokens", "out"),
        commits.join(" → "),
        text(&facets["errorMessage"]["message"]),
    ];
    details.retain(|detail| !detail.is_empty());
    let style = match kind.as_str() {
        "START" => CYAN,
        "COMPLETE" => GREEN,
        "FAIL" => RED,
        _ => YELLOW,
    };
    let cells = vec![
        (DIM, text(&event["eventTime"]).parse().map(local_time).unwrap_or_default()),
        (style, format!("{kind:8}")),
        (BOLD, format!("{:24}", text(&event["job"]["name"]))),
        (PLAIN, format!("{:9}", text(&own["stage"]))),
        (DIM, details.join(", ")),
    ];
    ui::wrapped_columns("", &[cells])
}
