//! opencode, which serves any provider's models.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use bop_core::format::report::{Spent, sum};
use bop_core::machine::{AgentState, Guarded};
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use super::cli::{Cli, Reader, json, text};
use super::progress::Progress;
use super::story::Kind::{Failed, Said};
use super::story::{self, Note};
use super::task::Task;
use super::trouble::{Kind, Trouble};
use super::{Adapter, Agent, state};

pub const ADAPTER: Adapter = Adapter {
    name: "opencode",
    serves: |model| model.contains('/'),
    state,
    tell,
    agent: Agent::Cli(Cli {
        install: "`npm install -g opencode-ai`",
        login: None,
        reads: &["AGENTS.md", "CLAUDE.md"],
        prompt_bytes: usize::MAX,
        arguments,
        reader: |_| Box::<Events>::default(),
    }),
};

/// It has no final event: a step that sums up a long conversation ends as the last one does.
const REST: Duration = Duration::from_mins(2);

fn state(home: &Path) -> AgentState {
    let own = |variable, default| state::folder(variable, home.join(default)).join("opencode");
    let (data, cache) = (own("XDG_DATA_HOME", ".local/share"), own("XDG_CACHE_HOME", ".cache"));
    let config = own("XDG_CONFIG_HOME", ".config");
    let programs = [data.join("bin"), cache.join("bin"), cache.join("node_modules"), cache.join("packages")];
    let folders = programs.into_iter().chain([config.clone()]).map(Guarded::Folder);
    // It does not start until its settings folder holds this file. After that it needs no writing there.
    let ignored = "node_modules\npackage.json\npackage-lock.json\nbun.lock\n.gitignore\n";
    AgentState {
        guarded: folders.chain([Guarded::File(config.join(".gitignore"), ignored)]).collect(),
        writable: vec![data, cache, config, own("XDG_STATE_HOME", ".local/state")],
    }
}

fn arguments(task: &Task, command: &mut Command) -> Result<()> {
    // A title saves the request that would make one up.
    command.args(["run", "--format", "json", "--auto", "--title", "bop", "--dir"]).arg(&task.workdir);
    // While it waits out a limit, its log is the only sign.
    command.args(["--print-logs", "--log-level", "ERROR"]);
    command.args(task.model.iter().flat_map(|model| ["--model", model]));
    Ok(())
}

#[derive(Default)]
struct Events {
    /// When the last event was, in milliseconds. The log is another stream, and may be read out of turn.
    latest: Option<i64>,
}

impl Reader for Events {
    fn stdout(&mut self, line: &str, progress: &mut Progress) {
        let event = json(line);
        let part = &event["part"];
        self.latest = event["timestamp"].as_i64().or(self.latest);
        match text(&event["type"]) {
            "text" => progress.said(text(&part["text"])),
            "tool_use" => progress.acted(),
            "step_start" => progress.asked(),
            "step_finish" => {
                let tokens = &part["tokens"];
                let input = [&tokens["input"], &tokens["cache"]["read"], &tokens["cache"]["write"]];
                progress.spent(Spent {
                    input: sum(input.map(Value::as_u64)),
                    output: sum([&tokens["output"], &tokens["reasoning"]].map(Value::as_u64)),
                    // Zero is what it gives for a model whose price it does not know.
                    cost: part["cost"].as_f64().filter(|&cost| cost > 0.0),
                });
                match text(&part["reason"]) {
                    "stop" => progress.resting(REST),
                    "unknown" => progress.stumbled(Trouble::new(Kind::Outage, "its replies break off")),
                    _ => progress.working(),
                }
            }
            "error" => progress.stumbled(trouble(&event["error"])),
            _ => {}
        }
    }

    fn stderr(&mut self, line: &str, progress: &mut Progress) {
        let Some((fields, error)) = line.split_once(" error.error=") else { return };
        let is_fresh = logged_at(fields).is_some_and(|time| Some(time.as_millisecond()) >= self.latest);
        if !is_fresh || !fields.contains(r#"message="stream error""#) || fields.contains("small=true") {
            return;
        }
        let mut trouble = Trouble::from_provider(None, error.trim_matches('"'));
        // The line has no status. If no event follows it, the request is one that is worth trying again.
        if trouble.kind == Kind::Failed {
            trouble.kind = Kind::Outage;
        }
        if error.contains("usage limit") {
            // It would sleep for the hours that this lasts.
            progress.failed(trouble);
        } else if !fields.contains("mode=subagent") {
            // A subagent prints no events, so its recovery would go unseen.
            progress.stumbled(trouble);
        }
    }
}

fn logged_at(line: &str) -> Option<Timestamp> {
    line.strip_prefix("timestamp=")?.split(' ').next()?.parse().ok()
}

fn trouble(error: &Value) -> Trouble {
    let data = &error["data"];
    let message = text(&data["message"]);
    match text(&error["name"]) {
        "APIError" => {
            let trouble = Trouble::from_provider(data["statusCode"].as_u64(), message);
            let wait = text(&data["responseHeaders"]["retry-after"]).parse().map(SignedDuration::from_secs);
            let retry_at = wait.ok().and_then(|wait| Timestamp::now().checked_add(wait).ok());
            Trouble { retry_at: retry_at.or(trouble.retry_at), ..trouble }
        }
        "ProviderAuthError" => Trouble::new(Kind::LoggedOut, message),
        "UnknownError" if message.starts_with("Unexpected server error") => {
            Trouble::new(Kind::Setup, "could not start; check that `opencode models` lists the model")
        }
        name => Trouble::new(Kind::Failed, format!("{name}: {message}")),
    }
}

fn tell(event: &Value) -> Option<Vec<Note>> {
    let (part, state) = (&event["part"], &event["part"]["state"]);
    event.get("sessionID")?;
    Some(match text(&event["type"]) {
        "text" => vec![Said.of(&part["text"])],
        "tool_use" => {
            let failed = state["status"] == "error"
                || state["metadata"]["exit"].as_i64().is_some_and(|code| code != 0);
            let output = state.get("error").unwrap_or(&state["output"]);
            vec![story::ran(&part["tool"], &state["input"]), story::output(output, failed)]
        }
        "error" => vec![Failed.of(event["error"]["data"].get("message").unwrap_or(&event["error"]["name"]))],
        "step_start" | "step_finish" | "reasoning" => vec![],
        _ => return None,
    })
}
