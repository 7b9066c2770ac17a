//! Anthropic's Claude Code.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use bop_core::machine::{AgentState, Builtin, Guarded};
use jiff::{SignedDuration, Timestamp, ZonedDateTime};
use serde_json::Value;

use super::cli::{Cli, Reader, items, json, text};
use super::progress::{Event, Usage, sum};
use super::story::Kind::{Failed, Notice, Said};
use super::story::{self, Note};
use super::task::Task;
use super::trouble::{Kind, Trouble};
use super::{Adapter, state};
use crate::variable;

pub const ADAPTER: Adapter = Adapter {
    builtin: Builtin { name: "claude", program: Some("claude"), serves, state },
    work: |task, progress| CLI.run(task, progress),
    tell: Some(tell),
    examine: |environment| CLI.examine("claude", Some(["auth", "status"]), environment),
};

pub const CLI: Cli = Cli {
    install: "`npm install -g @anthropic-ai/claude-code`",
    reads: &["CLAUDE.md", "AGENTS.md"],
    prompt_bytes: usize::MAX,
    arguments,
    reader: |_| Box::<Events>::default(),
};

/// A task in the background wakes the agent for another turn when it finishes.
const REST: SignedDuration = SignedDuration::from_mins(10);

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
    /// The reply that is being counted, and its output tokens so far. Each of its parts repeats its usage.
    reply: (Value, u64),
    tool_calls: usize,
    /// Commands and subagents that have yet to report back.
    open_tasks: usize,
    resets_at: Option<Timestamp>,
    error: Option<Trouble>,
}

impl Reader for Events {
    fn stdout(&mut self, line: &str, now: &ZonedDateTime) -> Vec<Event> {
        let event = json(line);
        match (text(&event["type"]), text(&event["subtype"])) {
            ("stream_event", _) => match (text(&event["event"]["type"]), &event["event"]) {
                ("message_start", part) => vec![self.count(&part["message"])],
                ("message_delta", part) => vec![Event::Spent(self.grow(&part["usage"]))],
                ("content_block_delta", _) => vec![Event::Working],
                _ => vec![],
            },
            ("assistant", _) => self.assistant(&event, now),
            ("system", "api_retry") => {
                let message = format!("the request failed: {}", text(&event["error"]));
                // With no status, it did not get through.
                let status = event["error_status"].as_u64().unwrap_or(503);
                vec![Event::Setback(Trouble::from_provider(Some(status), &message, now.timestamp()))]
            }
            ("system", step @ ("task_started" | "task_notification")) => {
                self.open_tasks =
                    self.open_tasks.saturating_add_signed(if step == "task_started" { 1 } else { -1 });
                vec![]
            }
            ("rate_limit_event", _) => {
                let limit = &event["rate_limit_info"];
                let seconds = limit["resetsAt"].as_i64().filter(|_| limit["status"] == "rejected");
                self.resets_at = seconds.and_then(|seconds| Timestamp::from_second(seconds).ok());
                vec![]
            }
            ("result", _) => self.result(&event, now),
            _ => vec![],
        }
    }

    fn exit(&mut self, _code: i32, complaint: &str, _now: &ZonedDateTime) -> Option<Event> {
        let refused = complaint.contains("cannot be used with root") || complaint.contains("unknown option");
        let message = format!("{complaint}; see whether `claude update` helps");
        refused.then(|| Event::Ended(Err(Trouble::new(Kind::Setup, message))))
    }
}

impl Events {
    fn assistant(&mut self, event: &Value, now: &ZonedDateTime) -> Vec<Event> {
        let message = &event["message"];
        let parts = items(&message["content"]);
        let said: String = parts.iter().map(|part| text(&part["text"])).collect();
        // A subagent's errors and words are the main agent's business.
        if !event["parent_tool_use_id"].is_null() {
            return vec![Event::Working];
        }
        // The program's own notices come dressed as messages.
        if let Some(error) = event["error"].as_str() {
            self.error = Some(match error {
                "rate_limit" => Trouble::new(Kind::Limited, said),
                "server_error" | "overloaded" => Trouble::new(Kind::Outage, said),
                "authentication_failed" => Trouble::new(Kind::LoggedOut, said),
                "billing_error" => Trouble::new(Kind::NoCredit, said),
                "model_not_found" => Trouble::new(Kind::UnknownModel, said),
                _ => Trouble::from_provider(event["api_error_status"].as_u64(), &said, now.timestamp()),
            });
            return self.error.iter().map(|error| Event::Setback(self.with_reset(error.clone()))).collect();
        }
        if message["model"] == "<synthetic>" {
            return vec![];
        }
        self.error = None;
        let calls = parts.iter().filter(|part| part["type"] == "tool_use").count();
        self.tool_calls += calls;
        let model = message["model"].as_str().map(|model| Event::Model(model.into()));
        let deed = match calls {
            0 if said.is_empty() => Event::Working,
            0 => Event::Said(said),
            _ => Event::Acted,
        };
        model.into_iter().chain([self.count(message), deed]).collect()
    }

    fn count(&mut self, message: &Value) -> Event {
        let mut input = None;
        if message["id"].is_null() || self.reply.0 != message["id"] {
            self.reply = (message["id"].clone(), 0);
            input = usage(&message["usage"]).input;
        }
        Event::Spent(Usage { input, ..self.grow(&message["usage"]) })
    }

    fn grow(&mut self, usage: &Value) -> Usage {
        let output = usage["output_tokens"].as_u64().map(|tokens| tokens.saturating_sub(self.reply.1));
        self.reply.1 += output.unwrap_or(0);
        Usage { output, ..Usage::default() }
    }

    fn with_reset(&self, trouble: Trouble) -> Trouble {
        let resets_at = self.resets_at.filter(|_| trouble.kind == Kind::Limited);
        Trouble { retry_at: resets_at.or(trouble.retry_at), ..trouble }
    }

    fn result(&mut self, result: &Value, now: &ZonedDateTime) -> Vec<Event> {
        // `usage` leaves out the subagents.
        let models = result["modelUsage"].as_object().into_iter().flat_map(|models| models.values());
        let tokens = models.map(|model| Usage {
            input: sum(["inputTokens", "cacheReadInputTokens", "cacheCreationInputTokens"]
                .map(|key| model[key].as_u64())),
            output: model["outputTokens"].as_u64(),
            cost: None,
        });
        let tokens = tokens.reduce(|all, model| all + model).unwrap_or_else(|| usage(&result["usage"]));
        let total = Event::Total(Usage { cost: result["total_cost_usd"].as_f64(), ..tokens });

        let said = text(&result["result"]);
        let denials = items(&result["permission_denials"]).len();
        // `subtype` reads "success" on errors too.
        let trouble = if result["is_error"] == true {
            self.error.take().unwrap_or_else(|| match result["api_error_status"].as_u64() {
                None => Trouble::new(Kind::Failed, result["errors"][0].as_str().unwrap_or(said)),
                status => Trouble::from_provider(status, said, now.timestamp()),
            })
        } else if result["num_turns"] == 0 {
            Trouble::new(Kind::Failed, format!("the model was never asked: {said}"))
        } else if denials > 0 && denials >= self.tool_calls {
            Trouble::new(Kind::Failed, "was denied every tool that it tried; check its permission settings")
        } else {
            let message = (!said.is_empty()).then(|| Event::Said(said.into()));
            let end = if self.open_tasks > 0 { Event::Resting(REST) } else { Event::Ended(Ok(())) };
            return message.into_iter().chain([total, end]).collect();
        };
        vec![total, Event::Ended(Err(self.with_reset(trouble)))]
    }
}

fn usage(usage: &Value) -> Usage {
    let input = ["input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"];
    let input = sum(input.map(|key| usage[key].as_u64()));
    Usage { input, output: usage["output_tokens"].as_u64(), cost: None }
}

fn tell(event: &Value) -> Option<Vec<Note>> {
    let part = |part: &Value| match text(&part["type"]) {
        "text" if event["error"].is_string() => Some(Failed.of(&part["text"])),
        "text" if event["type"] == "assistant" => Some(Said.of(&part["text"])),
        "tool_use" => Some(story::ran(&part["name"], &part["input"])),
        "tool_result" => Some(story::output(&part["content"], part["is_error"] == true)),
        _ => None,
    };
    event.get("session_id")?;
    Some(match (text(&event["type"]), text(&event["subtype"])) {
        ("assistant" | "user", _) => items(&event["message"]["content"]).iter().filter_map(part).collect(),
        ("system", "init") => vec![Notice.of(&event["model"])],
        ("system", "api_retry") => {
            vec![Note { kind: Failed, text: format!("the request failed: {}", text(&event["error"])) }]
        }
        ("result", _) => items(&event["errors"]).iter().map(|error| Failed.of(error)).collect(),
        ("system" | "stream_event" | "rate_limit_event" | "tool_progress", _) => vec![],
        _ => return None,
    })
}
