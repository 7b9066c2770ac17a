//! Sends `events.jsonl` to the OpenLineage collector at `OPENLINEAGE_URL`.
//!
//! A process of its own does that, so that a collector that is down holds nothing up. It keeps its place in
//! the file, so what could not be sent goes with the next event.

use std::env;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bop_core::board::{Board, journal, lineage};
use bop_core::disk::{self, Flock};
use bop_core::process;
use serde::de::IgnoredAny;

use crate::{ui, variable};

const PLACE: &str = "collector/sent.json";
/// What the last attempt in the background had to say.
pub const LOG: &str = "collector/last.log";
const TIMEOUT: Duration = Duration::from_secs(10);

pub fn url() -> Option<String> {
    variable("OPENLINEAGE_URL")
}

pub fn endpoint() -> Result<String> {
    let url =
        url().context("OPENLINEAGE_URL is not set; set it to your collector, as in http://localhost:5000")?;
    ensure!(
        url.starts_with("http://"),
        "OPENLINEAGE_URL must start with http://, as bop has no TLS; for an https collector, name a local proxy"
    );
    let path = env::var("OPENLINEAGE_ENDPOINT").unwrap_or("api/v1/lineage".into());
    Ok(format!("{}/{}", url.trim_end_matches('/'), path.trim_start_matches('/')))
}

pub fn send_in_background(board: &Board) {
    let start = || {
        let log = board.prepare_state(LOG)?;
        if Flock::is_held(&board.state_path("collector"))? {
            return Ok(());
        }
        let mut command = process::command(env::current_exe()?);
        command.args(["events", "--send", "--cards-dir"]).arg(board.dir()).current_dir("/");
        process::leave_running(command.stdout(Stdio::null()).stderr(fs_err::File::create(log)?.into_file()))
    };
    start().unwrap_or_else(|error| ui::warn(format!("cannot send the events: {error:#}")));
}

fn sent_bytes(board: &Board) -> Result<u64> {
    let size = disk::size(&lineage::path(board))?;
    let sent = disk::read_cache(&board.state_path(PLACE));
    Ok(sent.filter(|&sent| sent <= size).unwrap_or(0))
}

pub fn is_up_to_date(board: &Board) -> Result<bool> {
    Ok(sent_bytes(board)? == disk::size(&lineage::path(board))?)
}

/// Sends what has not been sent, and returns how many that was. `None` means that another process is at it.
pub fn send(board: &Board) -> Result<Option<usize>> {
    let (endpoint, place, path) = (endpoint()?, board.prepare_state(PLACE)?, lineage::path(board));
    let config = ureq::Agent::config_builder().timeout_global(Some(TIMEOUT));
    // A redirect, as to a login page, would be followed without the event and end in success.
    let config = config.max_redirects(0);
    let client: ureq::Agent = config.build().into();
    let post = |event: &[u8]| {
        let mut request = client.post(&endpoint).content_type("application/json");
        if let Ok(key) = env::var("OPENLINEAGE_API_KEY") {
            request = request.header("Authorization", format!("Bearer {key}"));
        }
        match request.send(event)?.status() {
            status if status.is_success() => Ok(()),
            status => Err(ureq::Error::StatusCode(status.as_u16())),
        }
    };
    let mut sent = None;
    while let Some(turn) = Flock::try_take(&board.state_path("collector"))? {
        let (size, sent) = (disk::size(&path)?, sent.get_or_insert(0));
        let mut offset = sent_bytes(board)?;
        journal::lines_after(&path, &mut offset.clone(), |line| {
            // A line that a full disk cut short is no event.
            if serde_json::from_slice::<IgnoredAny>(line).is_ok() {
                match post(line) {
                    Ok(()) => *sent += 1,
                    // It would never take this one, which must not hold up those behind it.
                    Err(ureq::Error::StatusCode(status @ (400 | 413 | 422))) => ui::warn(format!(
                        "the collector refused the event at byte {offset} with status {status}"
                    )),
                    Err(error) => Err(error)
                        .context("the collector did not take the events; `bop events --send` tries again")?,
                }
            }
            offset += line.len() as u64;
            disk::write_unsynced(&place, offset.to_string())
        })?;
        // Whoever added an event while this process had the turn left the sending to it.
        drop(turn);
        if disk::size(&path)? == size {
            break;
        }
    }
    Ok(sent)
}
