//! Anthropic's Claude Code.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use bop_core::format::report::{Spent, sum};
use bop_core::machine::{AgentState, Guarded};
use jiff::Timestamp;
use serde_json::Value;

use super::cli::{Cli, Reader, items, json, text};
use super::progress::{Progress, tokens};
use super::story::Kind::{Failed, Notice, Said};
use super::story::{self, Note};
use super::task::Task;
use super::trouble::{Kind, Trouble};
use super::{Adapter, Agent, state};
use crate::variable;

pub const ADAPTER: Adapter = Adapter {
    name: "claude",
    serves,
    state,
    tell,
    agent: Agent::Cli(Cli {
        install: "`npm install -g @anthropic-ai/claude-code`",
        login: Some(["auth", "status"]),
        reads: &["CLAUDE.md", "AGENTS.md"],
        prompt_bytes: usize::MAX,
        arguments,
        reader: |_| Box::<Events>::default(),
    }),
};

/// A task in the background wakes the agent for another turn when it finishes.
const REST: Duration = Duration::from_mins(10);

/// How it words a tool's result after SIGINT.
const INTERRUPTED: &str = "The user doesn't want to proceed with this tool use";

pub fn serves(model: &str) -> bool {
    let alias = ["opus", "opusplan", "sonnet", "haiku", "fable"].contains(&model.trim_end_matches("[1m]"));
    alias || (model.contains("claude-") && !model.contains('/'))
}

fn state(home: &Path) -> AgentState {
    let root = state::folder("CLAUDE_CONFIG_DIR", home.join(".claude"));
    let folders = [
        "agent-memory",
        "agents",
        "backups",
        "commands",
        "hooks",
        "local",
        "output-styles",
        "plugins",
        "rules",
        "skills",
        "workflows",
        // Each project's memory.
        "projects",
    ];
    let mut files = vec![("CLAUDE.md", ""), ("settings.json", "{}\n"), ("settings.local.json", "{}\n")];
    // The list of MCP servers moves into the folder when the folder is moved.
    files.extend(variable("CLAUDE_CONFIG_DIR").map(|_| (".claude.json", "{}\n")));
    // Scripts that the user's open sessions source before every command. If it cannot write its own, it runs
    // commands in a login shell, which loses `PATH`.
    let scripts = ["session-env", "shell-snapshots"].map(|name| Guarded::Replaced(root.join(name)));
    let mut state = state::guarding(root, &folders, &files);
    state.guarded.extend(scripts);
    state
}

fn arguments(task: &Task, command: &mut Command) -> Result<()> {
    // Only partial messages tell how long a reply was before the run has ended.
    command.args(["-p", "--output-format", "stream-json", "--verbose", "--include-partial-messages"]);
    if task.confined {
        // `IS_SANDBOX` is how it is told that root may use the flag.
        command.args(["--dangerously-skip-permissions", "--no-session-persistence"]).env("IS_SANDBOX", "1");
    } else {
        command.args(["--permission-mode", "acceptEdits", "--allowedTools", "Bash,WebFetch,WebSearch"]);
    }
    if let Some(output) = &task.output {
        command.arg("--add-dir").arg(output);
    }
    command.args(task.model.iter().flat_map(|model| ["--model", model]));
    Ok(())
}

#[derive(Default)]
struct Events {
    /// The id of the reply that is being counted. Each of its parts repeats its usage.
    reply: Value,
    /// Its output tokens so far.
    counted: u64,
    tool_calls: usize,
    /// Commands and subagents that have yet to report back.
    open_tasks: usize,
    resets_at: Option<Timestamp>,
    error: Option<Trouble>,
}

impl Reader for Events {
    fn stdout(&mut self, line: &str, progress: &mut Progress) {
        let event = json(line);
        match (text(&event["type"]), text(&event["subtype"])) {
            ("stream_event", _) => match text(&event["event"]["type"]) {
                "message_start" => progress.spent(self.count(&event["event"]["message"])),
                "message_delta" => progress.spent(self.grow(&event["event"]["usage"])),
                "content_block_delta" => progress.working(),
                _ => {}
            },
            // A subagent's errors and words are the main agent's business.
            ("assistant", _) if !event["parent_tool_use_id"].is_null() => progress.working(),
            ("assistant", _) => self.assistant(&event, progress),
            ("system", "api_retry") => {
                // With no status, it did not get through.
                let status = event["error_status"].as_u64().unwrap_or(503);
                progress.stumbled(Trouble::from_provider(Some(status), &retried(&event)));
            }
            ("system", "task_started") => self.open_tasks += 1,
            ("system", "task_notification") => self.open_tasks = self.open_tasks.saturating_sub(1),
            ("rate_limit_event", _) => {
                let limit = &event["rate_limit_info"];
                let seconds = limit["resetsAt"].as_i64().filter(|_| limit["status"] == "rejected");
                self.resets_at = seconds.and_then(|seconds| Timestamp::from_second(seconds).ok());
            }
            ("result", _) => self.result(&event, progress),
            _ => {}
        }
    }

    fn exit(&mut self, _code: i32, complaint: &str, progress: &mut Progress) {
        if complaint.contains("cannot be used with root") || complaint.contains("unknown option") {
            progress
                .failed(Trouble::new(Kind::Setup, format!("{complaint}; see whether `claude update` helps")));
        }
    }
}

impl Events {
    fn assistant(&mut self, event: &Value, progress: &mut Progress) {
        let message = &event["message"];
        let parts = items(&message["content"]);
        let said: String = parts.iter().map(|part| text(&part["text"])).collect();
        // The program's own notices come dressed as messages.
        if let Some(error) = event["error"].as_str() {
            let trouble = match error {
                "rate_limit" => Trouble::new(Kind::Limited, said),
                "server_error" | "overloaded" => Trouble::new(Kind::Outage, said),
                "authentication_failed" => Trouble::new(Kind::LoggedOut, said),
                "billing_error" => Trouble::new(Kind::NoCredit, said),
                "model_not_found" => Trouble::new(Kind::UnknownModel, said),
                _ => Trouble::from_provider(event["api_error_status"].as_u64(), &said),
            };
            self.error = Some(trouble.clone());
            return progress.stumbled(self.with_reset(trouble));
        }
        if message["model"] == "<synthetic>" {
            return;
        }
        self.error = None;
        if let Some(model) = message["model"].as_str() {
            progress.model = Some(model.into());
        }
        progress.spent(self.count(message));
        match parts.iter().filter(|part| part["type"] == "tool_use").count() {
            0 if said.is_empty() => progress.working(),
            0 => progress.said(&said),
            calls => {
                self.tool_calls += calls;
                progress.acted();
            }
        }
    }

    /// What a part of a reply adds to the usage.
    fn count(&mut self, message: &Value) -> Spent {
        if !message["id"].is_null() && message["id"] == self.reply {
            return self.grow(&message["usage"]);
        }
        let usage = usage(&message["usage"]);
        self.reply = message["id"].clone();
        self.counted = usage.output.unwrap_or(0);
        usage
    }

    fn grow(&mut self, usage: &Value) -> Spent {
        let output = usage["output_tokens"].as_u64().map(|tokens| tokens.saturating_sub(self.counted));
        self.counted += output.unwrap_or(0);
        Spent { output, ..Spent::default() }
    }

    fn with_reset(&self, trouble: Trouble) -> Trouble {
        let resets_at = self.resets_at.filter(|_| trouble.kind == Kind::Limited);
        Trouble { retry_at: resets_at.or(trouble.retry_at), ..trouble }
    }

    fn result(&mut self, result: &Value, progress: &mut Progress) {
        progress.usage = total(result);
        let said = text(&result["result"]);
        let denials = items(&result["permission_denials"]).len();
        // `subtype` reads "success" on errors too.
        let trouble = if result["is_error"] == true {
            self.error.take().unwrap_or_else(|| match result["api_error_status"].as_u64() {
                None => Trouble::new(Kind::Failed, result["errors"][0].as_str().unwrap_or(said)),
                status => Trouble::from_provider(status, said),
            })
        } else if result["num_turns"] == 0 {
            Trouble::new(Kind::Failed, format!("the model was never asked: {said}"))
        } else if denials > 0 && denials >= self.tool_calls {
            Trouble::new(Kind::Failed, "was denied every tool that it tried; check its permission settings")
        } else {
            if !said.is_empty() {
                progress.said(said);
            }
            return if self.open_tasks > 0 { progress.resting(REST) } else { progress.succeeded() };
        };
        progress.failed(self.with_reset(trouble));
    }
}

fn usage(usage: &Value) -> Spent {
    let input = ["input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"];
    Spent { input: sum(input.map(|key| usage[key].as_u64())), ..tokens(usage) }
}

fn total(result: &Value) -> Spent {
    let cost = result["total_cost_usd"].as_f64();
    // `usage` leaves out the subagents.
    let Some(models) = result["modelUsage"].as_object().filter(|models| !models.is_empty()) else {
        return Spent { cost, ..usage(&result["usage"]) };
    };
    let count = |key| sum(models.values().map(|model| model[key].as_u64()));
    let input = sum(["inputTokens", "cacheReadInputTokens", "cacheCreationInputTokens"].map(count));
    Spent { input, output: count("outputTokens"), cost }
}

fn retried(event: &Value) -> String {
    format!("the request failed: {}", text(&event["error"]))
}

fn tell(event: &Value) -> Option<Vec<Note>> {
    let part = |part: &Value| match text(&part["type"]) {
        "text" if event["error"].is_string() => Some(Failed.of(&part["text"])),
        "text" if event["type"] == "assistant" => Some(Said.of(&part["text"])),
        "tool_use" => Some(story::ran(&part["name"], &part["input"])),
        "tool_result" if text(&part["content"]).starts_with(INTERRUPTED) => {
            Some(Note { kind: Notice, text: "the run was stopped here".into() })
        }
        "tool_result" => Some(story::output(&part["content"], part["is_error"] == true)),
        _ => None,
    };
    event.get("session_id")?;
    Some(match (text(&event["type"]), text(&event["subtype"])) {
        ("assistant" | "user", _) => items(&event["message"]["content"]).iter().filter_map(part).collect(),
        ("system", "init") => vec![Notice.of(&event["model"])],
        ("system", "api_retry") => vec![Note { kind: Failed, text: retried(event) }],
        ("result", _) => {
            let errors =
                items(&event["errors"]).iter().filter(|error| !text(error).starts_with("[ede_diagnostic]"));
            errors.map(|error| Failed.of(error)).collect()
        }
        ("system" | "stream_event" | "rate_limit_event" | "tool_progress", _) => vec![],
        _ => return None,
    })
}
