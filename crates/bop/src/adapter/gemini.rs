//! Google's Gemini CLI.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use bop_core::machine::AgentState;
use serde_json::Value;

use super::cli::{Cli, Reader, json, text};
use super::progress::{Progress, tokens};
use super::story::Kind::{Failed, Notice, Saying};
use super::story::{self, Note};
use super::task::Task;
use super::trouble::{Kind, Trouble};
use super::{Adapter, Agent, state};

pub const ADAPTER: Adapter = Adapter {
    name: "gemini",
    serves,
    state,
    tell,
    agent: Agent::Cli(Cli {
        install: "`npm install -g @google/gemini-cli`",
        login: None,
        reads: &["GEMINI.md"],
        prompt_bytes: 8 << 20,
        arguments,
        reader: |_| Box::<Events>::default(),
    }),
};

/// A subagent prints no events, so its recovery from a failed attempt or two would go unseen.
const LASTING: u32 = 3;

pub fn serves(model: &str) -> bool {
    model.starts_with("gemini-") || ["pro", "flash", "flash-lite"].contains(&model)
}

fn state(home: &Path) -> AgentState {
    let root = state::folder("GEMINI_CLI_HOME", home.into()).join(".gemini");
    let folders = ["agents", "commands", "extensions", "hooks", "policies", "skills", "tmp/bin"];
    let mut files = vec![
        ("GEMINI.md", ""),
        ("settings.json", "{}\n"),
        ("trustedFolders.json", "{}\n"),
        ("trusted_hooks.json", "{}\n"),
    ];
    // An empty one would hide `~/.env` from it.
    if root.join(".env").exists() || !home.join(".env").exists() {
        files.push((".env", ""));
    }
    state::guarding(root, &folders, &files)
}

fn arguments(task: &Task, command: &mut Command) -> Result<()> {
    command.args(["--output-format", "stream-json", "--approval-mode", "yolo", "--skip-trust"]);
    if let Some(output) = &task.output {
        command.arg("--include-directories").arg(output);
    }
    command.args(task.model.iter().flat_map(|model| ["--model", model]));
    Ok(())
}

#[derive(Default)]
struct Events {
    /// The provider's error, whose status comes only with the exit code.
    error: Option<String>,
    /// The program's own last complaint.
    notice: String,
    /// Whether the prompt was taken, and the model has yet to say or do anything.
    unanswered: bool,
    has_ended: bool,
}

impl Reader for Events {
    fn stdout(&mut self, line: &str, progress: &mut Progress) {
        let event = json(line);
        self.unanswered |= event["type"] == "init";
        self.unanswered &= event["role"] != "assistant" && event["type"] != "tool_use";
        match text(&event["type"]) {
            "init" => progress.model = event["model"].as_str().map(String::from),
            "message" if event["role"] == "assistant" => progress.saying(text(&event["content"])),
            "tool_use" => progress.acted(),
            "error" => self.notice = text(&event["message"]).into(),
            "result" => {
                self.has_ended = true;
                progress.usage = tokens(&event["stats"]);
                self.error = event["error"]["message"].as_str().map(String::from);
                if event["status"] == "success" {
                    return progress.succeeded();
                }
                progress.failed(match &self.error {
                    Some(error) => Trouble::from_provider(None, error),
                    None if self.notice.contains("stream ended") => Trouble::new(Kind::Outage, &self.notice),
                    None => Trouble::new(Kind::Failed, format!("gave up: {}", self.notice)),
                });
            }
            _ => {}
        }
    }

    /// Only its log shows that it is waiting out a limit, which would go on for minutes.
    fn stderr(&mut self, line: &str, progress: &mut Progress) {
        let Some((attempt, rest)) = line.strip_prefix("Attempt ").and_then(|it| it.split_once(" failed"))
        else {
            return;
        };
        if self.has_ended || !attempt.parse().is_ok_and(|attempt: u32| attempt >= LASTING) {
            return;
        }
        if let Some(message) = rest.strip_prefix(": ") {
            progress.stumbled(Trouble::new(Kind::Limited, message));
        } else if let Some(message) = rest.strip_prefix(" with status 429. ") {
            progress.stumbled(Trouble::from_provider(Some(429), message));
        }
    }

    fn exit(&mut self, code: i32, complaint: &str, progress: &mut Progress) {
        progress.failed(match (code, &self.error) {
            // An HTTP status, modulo 256.
            (144.., Some(error)) => Trouble::from_provider(Some(code as u64 + 256), error),
            // It does not send a prompt that it finds too long, and calls that a success.
            (0, None) if self.unanswered && self.notice.is_empty() => {
                Trouble::new(Kind::Failed, "the model was never asked; the prompt may not fit its context")
            }
            (41, _) => Trouble::new(Kind::LoggedOut, complaint),
            // Its sandbox, its settings and an untrusted folder.
            (44 | 52 | 55, _) => Trouble::new(Kind::Setup, complaint),
            _ => return,
        });
    }
}

fn tell(event: &Value) -> Option<Vec<Note>> {
    event["timestamp"].as_str()?;
    Some(vec![match text(&event["type"]) {
        "init" => Notice.of(&event["model"]),
        "message" if event["role"] == "assistant" => Saying.of(&event["content"]),
        "message" if event["role"] == "user" => return Some(vec![]),
        "tool_use" => story::ran(&event["tool_name"], &event["parameters"]),
        "tool_result" if event["status"] == "error" => story::output(&event["error"]["message"], true),
        "tool_result" => story::output(&event["output"], false),
        "result" if event["stats"].is_object() => Failed.of(&event["error"]["message"]),
        "error" => Failed.of(&event["message"]),
        _ => return None,
    }])
}
