//! `events.jsonl`: an OpenLineage START and one ending for each run, and for each turn at the gate.
//!
//! A step that is repeated after a crash must not repeat its event, and the file is too long to search. So
//! before an event is appended, its offset is noted in a small file named for its run. A note counts only if
//! the event is really there, which makes the two writes as good as one.

use std::io::{BufRead, BufReader, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::OnceLock;

use anyhow::Result;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};
use uuid::Uuid;

use super::Board;
use crate::disk;
use crate::format;
use crate::format::meta::{Outcome, Run};

const PRODUCER: &str = concat!("pkg:cargo/bop@", env!("CARGO_PKG_VERSION"));
const SPEC: &str = "https://openlineage.io/spec";
const NAMESPACE: &str = "bop";
/// Notes are kept for this many of the days on which runs started.
const DAYS_OF_NOTES: usize = 7;

/// Called when events have been added, by a program that sends them on. It must not wait for that.
pub static ON_APPEND: OnceLock<fn(&Board)> = OnceLock::new();

pub fn path(board: &Board) -> PathBuf {
    board.dir().join("events.jsonl")
}

/// Appends whichever of the run's events are due and not there yet.
pub(super) fn record(board: &Board, job: &str, card: &str, run: &Run) -> Result<()> {
    let started = run.started_at.or(run.ended_at).unwrap_or_else(format::now);
    let id = run.run_id.parse().unwrap_or_else(|_| derived_id(&format!("{card} {} {started}", run.run_id)));
    let mut file = fs_err::OpenOptions::new().create(true).read(true).append(true).open(path(board))?;
    file.file().lock()?;
    let notes = notes_path(board, started, id)?;
    let written = written(&file, &disk::if_found(fs_err::read_to_string(&notes))?.unwrap_or_default(), id)?;

    let start = Run { outcome: None, ..run.clone() };
    for run in [&start].into_iter().chain(run.outcome.and(Some(run))) {
        if written.iter().any(|kind| (kind == "START") == run.outcome.is_none()) {
            continue;
        }
        let (size, mut last) = (file.metadata()?.len(), [b'\n']);
        file.file().read_at(&mut last, size.saturating_sub(1))?;
        // A full disk may have cut the last line short.
        let gap = if last == [b'\n'] { "" } else { "\n" };
        disk::append_to(&notes)?.write_all(format!(" {}", size + gap.len() as u64).as_bytes())?;
        let time = run.outcome.and(run.ended_at).unwrap_or(started);
        file.write_all(format!("{gap}{}\n", event(board, job, card, run, id, time)).as_bytes())?;
    }
    drop(file);
    ON_APPEND.get().into_iter().for_each(|send| send(board));
    Ok(())
}

fn notes_path(board: &Board, started: Timestamp, id: Uuid) -> Result<PathBuf> {
    let name = format!("lineage/{}/{id}", started.strftime("%F"));
    let path = board.state_path(&name);
    if path.parent().is_some_and(|day| day.is_dir()) {
        return Ok(path);
    }
    let mut days = disk::entries(&board.state_path("lineage"))?;
    days.sort();
    days.iter().rev().skip(DAYS_OF_NOTES).try_for_each(|day| disk::remove(day))?;
    board.prepare_state(&name)
}

/// The types of the run's events that are at the noted offsets.
fn written(file: &fs_err::File, notes: &str, id: Uuid) -> Result<Vec<String>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Written {
        event_type: String,
        run: Value,
    }
    let mut kinds = Vec::new();
    for offset in notes.split(' ').filter_map(|offset| offset.parse().ok()) {
        let (mut reader, mut line) = (BufReader::new(file), Vec::new());
        reader.seek(SeekFrom::Start(offset))?;
        reader.read_until(b'\n', &mut line)?;
        let event = serde_json::from_slice::<Written>(&line).into_iter();
        kinds
            .extend(event.filter(|event| event.run["runId"] == id.to_string()).map(|event| event.event_type));
    }
    Ok(kinds)
}

/// OpenLineage wants a UUID, which a job lacks, and a run of another worker's may.
fn derived_id(name: &str) -> Uuid {
    Uuid::new_v5(&Uuid::NAMESPACE_URL, name.as_bytes())
}

fn event(board: &Board, job: &str, card: &str, run: &Run, id: Uuid, time: Timestamp) -> Value {
    let facet = |schema: &str, mut fields: Value| {
        fields.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
        (fields["_producer"], fields["_schemaURL"]) = (PRODUCER.into(), format!("{SPEC}/{schema}").into());
        fields
    };
    let standard =
        |version, name, fields| facet(&format!("facets/{version}/{name}.json#/$defs/{name}"), fields);
    let repository = board.dir().parent().unwrap_or(board.dir()).to_string_lossy();
    let commits = |commit: Option<&String>| {
        Vec::from_iter(commit.map(|commit| {
            let version = standard("1-0-1", "DatasetVersionDatasetFacet", json!({"datasetVersion": commit}));
            json!({"namespace": "file", "name": repository, "facets": {"version": version}})
        }))
    };
    let kind = match run.outcome {
        None => "START",
        Some(Outcome::Success) => "COMPLETE",
        Some(Outcome::Killed | Outcome::RateLimited | Outcome::Interrupted) => "ABORT",
        Some(Outcome::Failed | Outcome::Timeout | Outcome::Died | Outcome::Unknown) => "FAIL",
    };
    let ended = run.outcome.and(Some(run));
    let parent = json!({
        "run": {"runId": derived_id(&format!("{repository} {job}")).to_string()},
        "job": {"namespace": NAMESPACE, "name": job},
    });
    let own = json!({
        "stage": run.stage, "provider": run.provider, "model": run.model, "outcome": run.outcome,
        "promptTokens": ended.and_then(|run| run.prompt_tokens),
        "completionTokens": ended.and_then(|run| run.completion_tokens),
        "costUsd": ended.and_then(|run| run.cost_usd),
    });
    let mut facets = json!({
        "parent": standard("1-0-1", "ParentRunFacet", parent),
        "bop_run": facet("2-0-2/OpenLineage.json#/$defs/RunFacet", own),
    });
    if let Some(reason) = run.reason.as_ref().filter(|_| matches!(kind, "FAIL" | "ABORT")) {
        let error = json!({"message": reason, "programmingLanguage": "text"});
        facets["errorMessage"] = standard("1-0-1", "ErrorMessageRunFacet", error);
    }
    json!({
        "eventType": kind,
        "eventTime": time,
        "job": {"namespace": NAMESPACE, "name": card},
        "run": {"runId": id.to_string(), "facets": facets},
        "inputs": commits(run.start_commit.as_ref()),
        "outputs": commits(ended.and_then(|run| run.end_commit.as_ref())),
        "producer": PRODUCER,
        "schemaURL": format!("{SPEC}/2-0-2/OpenLineage.json#/$defs/RunEvent"),
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(60))]

        /// A step is a run, whether it has ended, and how many bytes of what it appends are lost in a crash.
        #[test]
        fn each_run_has_one_start_and_one_ending_however_steps_are_lost_cut_and_repeated(
            steps in prop::collection::vec((0..4u8, any::<bool>(), prop_oneof![Just(0), Just(1), 0..3000u64]), 0..20),
        ) {
            let folder = tempfile::tempdir().unwrap();
            let board = Board::at(folder.path()).unwrap();
            for (number, ended, lost) in steps.into_iter().chain((0..4).map(|number| (number, true, 0))) {
                let outcome = ended.then_some(Outcome::Success);
                let started_at = Some(Timestamp::UNIX_EPOCH);
                let run = Run { run_id: number.to_string(), started_at, outcome, ..Run::default() };
                let before = disk::size(&path(&board)).unwrap();
                record(&board, "job", &run.run_id, &run).unwrap();
                let file = disk::append_to(&path(&board)).unwrap();
                file.set_len(file.metadata().unwrap().len().saturating_sub(lost).max(before)).unwrap();
            }
            let text = fs_err::read_to_string(path(&board)).unwrap();
            let events: Vec<Value> = text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
            for name in ["0", "1", "2", "3"] {
                let kinds = events.iter().filter(|event| event["job"]["name"] == name).map(|event| &event["eventType"]);
                prop_assert_eq!(Vec::from_iter(kinds), ["START", "COMPLETE"]);
            }
        }
    }
}
