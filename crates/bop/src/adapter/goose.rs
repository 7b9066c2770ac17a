//! goose. This follows its source, and has not been run against the program.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use bop_core::format::report::Spent;
use bop_core::machine::AgentState;
use serde_json::Value;

use super::cli::{Cli, Reader, items, json, text};
use super::progress::{Progress, tokens};
use super::story::Kind::{Failed, Notice, Saying};
use super::story::{self, Note};
use super::task::Task;
use super::trouble::{Kind, Trouble};
use super::{Adapter, Agent, state};
use crate::variable;

pub const ADAPTER: Adapter = Adapter {
    name: "goose",
    serves: |model| model.contains('/'),
    state,
    tell,
    agent: Agent::Cli(Cli {
        install: "the script in its README, at github.com/aaif-goose/goose",
        login: None,
        reads: &["AGENTS.md"],
        prompt_bytes: usize::MAX,
        arguments,
        reader: |_| Box::<Events>::default(),
    }),
};

/// Its sessions and logs. Settings, extensions and hints are in another folder, which stays read-only.
fn state(home: &Path) -> AgentState {
    let folders = [("data", "XDG_DATA_HOME", ".local/share"), ("state", "XDG_STATE_HOME", ".local/state")];
    let [data, logs] = folders.map(|(name, xdg, default)| match variable("GOOSE_PATH_ROOT") {
        Some(root) => Path::new(&root).join(name),
        None => state::folder(xdg, home.join(default)).join("goose"),
    });
    AgentState { writable: vec![data.join("sessions"), logs], guarded: vec![] }
}

fn arguments(task: &Task, command: &mut Command) -> Result<()> {
    command.args(["run", "--instructions", "-", "--output-format", "stream-json"]);
    command.args(["--with-builtin", "developer", "--no-session"]);
    if let Some((provider, model)) = task.model.as_ref().and_then(|model| model.split_once('/')) {
        command.args(["--provider", provider, "--model", model]);
    }
    command.env("GOOSE_MODE", "auto").env("GOOSE_DISABLE_SESSION_NAMING", "true");
    Ok(())
}

#[derive(Default)]
struct Events {
    started: bool,
    answered: bool,
}

impl Reader for Events {
    fn stdout(&mut self, line: &str, progress: &mut Progress) {
        let event = json(line);
        self.started |= event.is_object();
        match text(&event["type"]) {
            "message" if event["message"]["role"] == "assistant" => {
                items(&event["message"]["content"]).iter().for_each(|part| self.part(part, progress));
            }
            "error" => progress.stumbled(Trouble::from_provider(None, text(&event["error"]))),
            "complete" => {
                // Older versions give only a total, which cannot be split.
                progress.usage = Spent { cost: event["cost_usd"].as_f64(), ..tokens(&event) };
                // This event follows an error too.
                match progress.setback() {
                    Some(trouble) => progress.failed(trouble),
                    None if self.answered => progress.succeeded(),
                    None => progress.failed(Trouble::new(Kind::Failed, "ended without an answer")),
                }
            }
            // What keeps it from starting is plain text, on either stream.
            _ if event.is_null() => self.stderr(line, progress),
            _ => {}
        }
    }

    fn stderr(&mut self, line: &str, progress: &mut Progress) {
        if !self.started && line.contains("goose configure") {
            progress.failed(Trouble::new(Kind::Setup, line));
        }
    }
}

impl Events {
    fn part(&mut self, part: &Value, progress: &mut Progress) {
        let (said, notice) = (text(&part["text"]), text(&part["msg"]));
        let error = match text(&part["type"]) {
            "text" => own_error(said),
            "toolRequest" => None,
            "error" => Some(match (text(&part["kind"]), text(&part["message"])) {
                ("creditsExhausted", error) => Trouble::new(Kind::NoCredit, error),
                (_, error) => Trouble::from_provider(None, error),
            }),
            _ if part["notificationType"] == "creditsExhausted" => Some(Trouble::new(Kind::NoCredit, notice)),
            _ if notice.starts_with("Unable to continue") => Some(Trouble::new(Kind::Failed, notice)),
            _ => return,
        };
        self.answered = part["type"] == "text";
        match error {
            Some(error) => progress.stumbled(error),
            None if self.answered => progress.saying(said),
            None => progress.acted(),
        }
    }
}

/// Older versions pass errors off as the agent's words. Only the frame, from first word to last, tells.
fn own_error(said: &str) -> Option<Trouble> {
    let (error, advice) = said.rsplit_once("\n\n")?;
    let error = match advice {
        "Please retry if you think this is a transient or recoverable error." => {
            error.strip_prefix("Ran into this error: ")?
        }
        "Please try again or create a new session" => error.strip_prefix("Ran into this error trying to ")?,
        "Please resend your message to try again." if error.starts_with("Network error: ") => error,
        _ => return None,
    };
    Some(Trouble::from_provider(None, error))
}

fn tell(event: &Value) -> Option<Vec<Note>> {
    let part = |part: &Value| {
        let (call, result) = (&part["toolCall"]["value"], &part["toolResult"]);
        match text(&part["type"]) {
            "text" => Saying.of(&part["text"]),
            "toolRequest" => story::ran(&call["name"], &call["arguments"]),
            "toolResponse" if result["status"] == "error" => story::output(&result["error"], true),
            "toolResponse" => story::output(&result["value"]["content"], result["value"]["isError"] == true),
            "error" => Failed.of(&part["message"]),
            _ => Notice.of(&part["msg"]),
        }
    };
    Some(match text(&event["type"]) {
        "message" => event["message"]["content"].as_array()?.iter().map(part).collect(),
        "error" if event["error"].is_string() => vec![Failed.of(&event["error"])],
        "complete" => vec![],
        _ => return None,
    })
}
