//! An agent that spends nothing, for trying a board out. It writes one file, and passes reviews.

use std::io::Write;

use anyhow::Result;
use bop_core::disk;
use bop_core::format::report::REVIEW_STAGE;
use bop_core::machine::AgentState;

use super::task::Task;
use super::{Adapter, Agent, Health};
use crate::variable;

pub const ADAPTER: Adapter = Adapter {
    name: "mock",
    serves: |_| false,
    state: |_| AgentState::default(),
    tell: |_| None,
    agent: Agent::Own { work, examine: |_| Ok(Health::Ready("built in")) },
};

fn work(task: &mut Task) -> Result<()> {
    let message = if task.stage == REVIEW_STAGE {
        "The mock agent reviewed nothing.\n\nVERDICT: PASS".into()
    } else if task.only_reports() {
        format!("The mock agent wrote no {}.", task.stage)
    } else {
        // A file for each job, so that no two conflict; a line for each run, so that a rework is a change.
        let job = variable("BOP_JOB_ID").or_else(|| variable("BOP_CARD_ID")).unwrap_or_else(|| "run".into());
        let name = format!("mock-{}.txt", job.replace('/', "-"));
        writeln!(disk::append_to(&task.workdir.join(&name))?, "The mock agent ran {}.", task.stage)?;
        format!("The mock agent wrote {name}.")
    };
    writeln!(disk::append_to(&task.stdout_log)?, "{message}")?;
    task.progress.said(&message);
    Ok(())
}
