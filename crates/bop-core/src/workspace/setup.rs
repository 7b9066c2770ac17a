//! Where `workspace.setup` has lately worked.
//!
//! If commands that have worked fail on the bare target, no card is to blame. Cards then wait, or a whole backlog
//! would fail within a minute of a registry going down.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::disk;
use crate::factory::Factory;
use crate::repo::git::Oid;

const FILE: &str = "setup.json";
const REMEMBERED: usize = 32;

#[derive(Default, Serialize, Deserialize)]
struct Record {
    commands: Vec<String>,
    commits: Vec<Oid>,
}

/// The last commits on which the commands that are now set have worked.
pub fn successes(factory: &Factory) -> Vec<Oid> {
    let record: Record = disk::read_cache(&factory.board.state_path(FILE)).unwrap_or_default();
    if record.commands == factory.settings.config.workspace.setup { record.commits } else { Vec::new() }
}

pub fn note_success(factory: &Factory, commit: &str) -> Result<()> {
    let commands = &factory.settings.config.workspace.setup;
    if commands.is_empty() {
        return Ok(());
    }
    factory.board.change_state(FILE, |record: &mut Record| {
        record.commits.retain(|known| known != commit && record.commands == *commands);
        record.commits.insert(0, commit.to_owned());
        record.commits.truncate(REMEMBERED);
        record.commands = commands.clone();
    })
}
