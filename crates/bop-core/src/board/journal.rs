//! What happened, day by day, and the `notify` command that tells the user.
//!
//! The cards hold the same facts. The journal lets a day's spending and landings be read without opening
//! every merged card.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use jiff::Timestamp;
use jiff::civil::Date;
use serde::{Deserialize, Serialize};

use super::{Board, lineage};
use crate::format::config::Config;
use crate::format::meta::Run;
use crate::format::report::Spent;
use crate::{disk, format, process};

/// `id` is the job's.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    RunStarted {
        id: String,
        card: String,
        run: Run,
    },
    RunEnded {
        id: String,
        card: String,
        run: Run,
    },
    /// The gate landed a job or turned it away.
    GateDecided {
        id: String,
        card: String,
        run: Run,
    },
    Rework {
        id: String,
        reason: String,
    },
    Merged {
        id: String,
        title: String,
        commit: Option<String>,
        unchecked: bool,
    },
    Failed {
        id: String,
        reason: String,
    },
    /// `id` is absent when the trouble is a provider's or the whole board's.
    NeedsUser {
        id: Option<String>,
        reason: String,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    #[serde(flatten)]
    pub event: Event,
    pub at: Timestamp,
}

fn file_name(day: Date) -> String {
    format!("journal/{day}.jsonl")
}

/// Writes the event down and, if the user would want to know, starts `notify` without waiting for it.
pub fn record(board: &Board, config: &Config, event: Event) -> Result<()> {
    let tell = config
        .notify
        .as_ref()
        .filter(|_| matches!(event, Event::Merged { .. } | Event::Failed { .. } | Event::NeedsUser { .. }));
    if let Event::RunStarted { id, card, run }
    | Event::RunEnded { id, card, run }
    | Event::GateDecided { id, card, run } = &event
    {
        lineage::record(board, id, card, run)?;
    }
    let line = serde_json::to_string(&Entry { event, at: format::now() })? + "\n";
    // The leading newline keeps this entry apart from one that a full disk cut short.
    disk::append_to(&board.prepare_state(&file_name(format::today()))?)?
        .write_all(format!("\n{line}").as_bytes())?;
    if let Some(command) = tell {
        let mut input = tempfile::tempfile_in(board.state_path(""))?;
        input.write_all(line.as_bytes())?;
        input.rewind()?;
        let log = disk::append_to(&board.state_path("notify.log"))?;
        let mut shell = process::command("/bin/sh");
        shell.args(["-c", command]).current_dir(board.dir().parent().unwrap_or(board.dir()));
        process::leave_running(shell.stdin(input).stdout(log.try_clone()?).stderr(log))?;
    }
    Ok(())
}

/// A job that has merged.
#[derive(Clone, Debug, Serialize)]
pub struct Landing {
    pub id: String,
    pub title: String,
    pub commit: Option<String>,
    pub unchecked: bool,
    pub at: Timestamp,
}

/// The last `limit` landings after `since`, newest first.
pub fn landings(board: &Board, since: Timestamp, limit: usize) -> Result<Vec<Landing>> {
    let mut days = disk::entries(&board.state_path("journal"))?;
    days.sort();
    let mut landings = Vec::<Landing>::new();
    for day in days.iter().rev() {
        for line in lines_backwards(day)? {
            // Parsing is most of the cost, and most lines are about runs.
            let line = line?;
            let entry = line.starts_with(br#"{"event":"merged""#).then(|| serde_json::from_slice(&line));
            let Some(Ok(Entry { event: Event::Merged { id, title, commit, unchecked }, at })) = entry else {
                continue;
            };
            if at < since || landings.len() == limit {
                return Ok(landings);
            }
            if landings.iter().all(|known| known.id != id) {
                landings.push(Landing { id, title, commit, unchecked, at });
            }
        }
    }
    Ok(landings)
}

/// The lines of a file that only grows, last first. A missing file has none.
pub fn lines_backwards(path: &Path) -> Result<impl Iterator<Item = io::Result<Vec<u8>>> + use<>> {
    Ok(disk::if_found(fs_err::File::open(path))?.map(rev_lines::RawRevLines::new).into_iter().flatten())
}

/// Visits each whole line after `offset`, and moves `offset` past those whose visit succeeded.
pub fn lines_after(path: &Path, offset: &mut u64, mut visit: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let Some(mut file) = disk::if_found(fs_err::File::open(path))? else { return Ok(()) };
    // A file that has shrunk was started afresh.
    if file.metadata()?.len() < *offset {
        *offset = 0;
    }
    file.seek(SeekFrom::Start(*offset))?;
    let (mut file, mut line) = (BufReader::new(file), Vec::new());
    while file.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
        visit(&line)?;
        *offset += line.len() as u64;
        line.clear();
    }
    Ok(())
}

/// Reads one day's entries as they are added.
#[derive(Debug)]
pub struct Reader {
    path: PathBuf,
    pub day: Date,
    offset: u64,
}

impl Reader {
    pub fn new(board: &Board, day: Date) -> Self {
        Self { path: board.state_path(&file_name(day)), day, offset: 0 }
    }

    /// Visits the entries added since the last call. A step that is repeated after a crash repeats its entry.
    pub fn read(&mut self, mut visit: impl FnMut(Entry)) -> Result<()> {
        lines_after(&self.path, &mut self.offset, |line| {
            serde_json::from_slice(line).into_iter().for_each(&mut visit);
            Ok(())
        })
    }
}

/// What some runs have used, as far as they reported it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Usage {
    pub runs: u64,
    #[serde(flatten)]
    pub spent: Spent,
    pub runs_of_unknown_cost: u64,
}

impl Usage {
    pub fn of<'a>(runs: impl IntoIterator<Item = &'a Run>) -> Self {
        let mut usage = Self::default();
        for run in runs {
            usage.runs += 1;
            usage.spent +=
                Spent { input: run.prompt_tokens, output: run.completion_tokens, cost: run.cost_usd };
            usage.runs_of_unknown_cost += u64::from(run.cost_usd.is_none());
        }
        usage
    }
}

/// The runs that ended today, local time.
#[derive(Debug)]
pub struct Today {
    reader: Reader,
    runs: HashMap<String, Run>,
}

impl Today {
    pub fn new(board: &Board) -> Self {
        Self { reader: Reader::new(board, format::today()), runs: HashMap::new() }
    }

    pub fn usage(&mut self, board: &Board) -> Result<Usage> {
        if self.reader.day != format::today() {
            *self = Self::new(board);
        }
        self.reader.read(|entry| {
            if let Event::RunEnded { run, .. } = entry.event {
                self.runs.insert(run.run_id.clone(), run);
            }
        })?;
        Ok(Usage::of(self.runs.values()))
    }
}
