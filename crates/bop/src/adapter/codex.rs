//! OpenAI's Codex CLI.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use bop_core::machine::AgentState;
use jiff::civil::{DateTime, Time};
use jiff::{SignedDuration, Timestamp, ZonedDateTime};
use serde_json::Value;

use super::cli::{Cli, Reader, items, json, text};
use super::progress::{Progress, tokens};
use super::story::Kind::{Failed, Notice, Said};
use super::story::{self, Note};
use super::task::Task;
use super::trouble::Trouble;
use super::{Adapter, Agent, state};

pub const ADAPTER: Adapter = Adapter {
    name: "codex",
    serves,
    state,
    tell,
    agent: Agent::Cli(Cli {
        install: "`npm install -g @openai/codex`",
        login: Some(["login", "status"]),
        reads: &["AGENTS.override.md", "AGENTS.md"],
        prompt_bytes: usize::MAX,
        arguments,
        reader: |_| Box::new(Events),
    }),
};

pub fn serves(model: &str) -> bool {
    let numbered = |lead| model.strip_prefix(lead).is_some_and(|rest| rest.starts_with(char::is_numeric));
    numbered("gpt-") || numbered("o") || model.starts_with("codex-")
}

fn state(home: &Path) -> AgentState {
    let folders = [
        ".tmp",
        "agents",
        "hooks",
        "memories",
        "packages",
        "plugins",
        "prompts",
        "rules",
        "shell_snapshots",
        "skills",
    ];
    let files = [
        (".env", ""),
        ("AGENTS.md", ""),
        ("AGENTS.override.md", ""),
        ("config.toml", ""),
        ("hooks.json", "{}\n"),
    ];
    state::guarding(state::folder("CODEX_HOME", home.join(".codex")), &folders, &files)
}

fn arguments(task: &Task, command: &mut Command) -> Result<()> {
    command.args(["exec", "--json", "--skip-git-repo-check"]);
    if task.confined {
        // Its own sandbox would shut builds out of their download caches, and does not nest on macOS.
        command.arg("--dangerously-bypass-approvals-and-sandbox");
    } else {
        command.args(["--sandbox", "workspace-write", "-c", "approval_policy=never"]);
        command.args(["-c", "sandbox_workspace_write.network_access=true"]);
        if let Some(output) = &task.output {
            command.arg("--add-dir").arg(output);
        }
    }
    // A login shell's /etc/profile may replace `PATH`, as Debian's does.
    command.args(["-c", "allow_login_shell=false"]);
    // Unlike `--disable`, this is accepted by versions that lack the feature.
    command.args(["-c", "features.unbounded_connection_retries=false"]);
    command.args(task.model.iter().flat_map(|model| ["--model", model])).arg("-");
    Ok(())
}

struct Events;

impl Reader for Events {
    fn stdout(&mut self, line: &str, progress: &mut Progress) {
        let event = json(line);
        match (text(&event["type"]), text(&event["item"]["type"])) {
            ("item.completed", "agent_message") => progress.said(text(&event["item"]["text"])),
            // An item of this type is a warning, such as of an unknown model's name.
            (_, "error") => {}
            ("item.started", "command_execution" | "file_change" | "mcp_tool_call") => progress.acted(),
            ("item.started" | "item.updated" | "item.completed", _) => progress.working(),
            ("error", _) => progress.stumbled(trouble(text(&event["message"]))),
            ("turn.failed", _) => progress.failed(trouble(text(&event["error"]["message"]))),
            ("turn.completed", _) => {
                progress.usage = tokens(&event["usage"]);
                progress.succeeded();
            }
            _ => {}
        }
    }
}

/// Its errors are prose, with the status and the time somewhere in it.
fn trouble(message: &str) -> Trouble {
    let status = ["unexpected status ", "last status: "]
        .iter()
        .find_map(|lead| message.split_once(lead)?.1.get(..3)?.parse().ok());
    let trouble = Trouble::from_provider(status, message);
    Trouble { retry_at: reset_time(message, &ZonedDateTime::now()).or(trouble.retry_at), ..trouble }
}

/// Reads "try again at 11:05 AM." and "try again at Jan 5th, 2027 6:22 PM.", which are in local time.
pub fn reset_time(message: &str, now: &ZonedDateTime) -> Option<Timestamp> {
    let when = message.split_once("ry again at ")?.1.split('.').next()?;
    let minute = match when.split_once(", ") {
        Some((day, rest)) => {
            let day = day.trim_end_matches(char::is_alphabetic);
            DateTime::strptime("%b %d %Y %I:%M %p", format!("{day} {rest}")).ok()?
        }
        None => now.date().to_datetime(Time::strptime("%I:%M %p", when).ok()?),
    };
    // The seconds are left out, so only at the end of that minute is the limit sure to be over.
    now.time_zone().to_timestamp(minute).ok()?.checked_add(SignedDuration::from_secs(59)).ok()
}

fn tell(event: &Value) -> Option<Vec<Note>> {
    let item = &event["item"];
    Some(match (text(&event["type"]), text(&item["type"])) {
        ("item.started", "command_execution") => vec![story::ran(&item["type"], item)],
        ("item.started", "mcp_tool_call") => vec![story::ran(&item["tool"], &item["arguments"])],
        ("item.completed", "command_execution") => {
            vec![story::output(&item["aggregated_output"], item["exit_code"] != 0)]
        }
        ("item.completed", "file_change") => {
            items(&item["changes"]).iter().map(|change| story::ran(&change["kind"], change)).collect()
        }
        ("item.completed", "web_search") => vec![story::ran(&item["type"], item)],
        ("item.completed", "agent_message") => vec![Said.of(&item["text"])],
        ("item.completed", "error") => vec![Notice.of(&item["message"])],
        ("error", _) if event["message"].is_string() => vec![Failed.of(&event["message"])],
        ("turn.failed", _) => vec![Failed.of(&event["error"]["message"])],
        (kind, _) if ["thread.", "turn.", "item."].iter().any(|start| kind.starts_with(start)) => vec![],
        _ => return None,
    })
}
