//! The commits on which `workspace.setup` has lately worked.
//!
//! If it fails on one of them, the cause lies outside the repository, as with a registry that is down. That is
//! waited out, or every card of a backlog would fail of it within a minute.

use anyhow::Result;

use crate::disk;
use crate::factory::Factory;
use crate::format::names;

const FILE: &str = "setup.json";
const REMEMBERED: usize = 32;

fn digest(factory: &Factory, commit: &str) -> String {
    names::digest(format!("{commit} {}", factory.settings.config.workspace.setup.join("\0")))
}

pub fn has_worked(factory: &Factory, commit: &str) -> bool {
    let successes: Option<Vec<String>> = disk::read_cache(&factory.board.state_path(FILE));
    successes.is_some_and(|successes| successes.contains(&digest(factory, commit)))
}

pub fn note_success(factory: &Factory, commit: &str) -> Result<()> {
    if factory.settings.config.workspace.setup.is_empty() || has_worked(factory, commit) {
        return Ok(());
    }
    factory.board.change_state(FILE, |successes: &mut Vec<String>| {
        successes.insert(0, digest(factory, commit));
        successes.truncate(REMEMBERED);
    })
}
