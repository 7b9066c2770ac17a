//! aider. It has no tools and no events: it applies the edits that it finds in a reply, and prints prose.

use std::process::Command;

use anyhow::Result;
use bop_core::disk;
use bop_core::format::meta::IMPLEMENT_STAGE;
use bop_core::format::report::Spent;

use super::cli::{Cli, Reader};
use super::progress::{Progress, append_bounded};
use super::task::Task;
use super::trouble::{Kind, Trouble};
use super::{Adapter, Agent, state};

pub const ADAPTER: Adapter = Adapter {
    name: "aider",
    // It knows `sonnet` too, but the user's key may well be another provider's.
    serves: |model| model.contains('/'),
    state: |home| state::guarding(home.join(".aider"), &[], &[("oauth-keys.env", "")]),
    tell: |_| None,
    agent: Agent::Cli(Cli {
        install: "`pipx install aider-chat`",
        login: None,
        reads: &[],
        prompt_bytes: usize::MAX,
        arguments,
        reader: |stage| Box::new(Prose { owes_edit: stage == IMPLEMENT_STAGE, ..Prose::default() }),
    }),
};

fn arguments(task: &Task, command: &mut Command) -> Result<()> {
    command.args(["--message-file", "/dev/stdin", "--yes-always", "--no-pretty", "--no-stream"]);
    command.args(["--no-fancy-input", "--no-auto-commits", "--no-dirty-commits", "--no-gitignore"]);
    command.args(["--no-check-update", "--no-show-release-notes", "--no-analytics", "--no-detect-urls"]);
    command.args(["--no-show-model-warnings", "--no-suggest-shell-commands"]);
    command.args(["--chat-history-file", "/dev/null", "--input-history-file", "/dev/null"]);
    if task.only_reports() {
        command.args(["--chat-mode", "ask"]);
    }
    command.args(task.model.iter().flat_map(|model| ["--model", model]));
    // It wraps its errors at the terminal's width, and accepts its own offers to open a web page.
    command.env("COLUMNS", "100000").env("BROWSER", "true").env("PYTHONUNBUFFERED", "1");

    // Its map is all that it sees of the repository. The map's cache cannot be moved, and must not land.
    let cache = task.workdir.join(".aider.tags.cache.v4");
    fs_err::create_dir_all(&cache)?;
    disk::write_unsynced(&cache.join(".gitignore"), "*\n")
}

/// A reply is printed whole and followed by its token count. So what looks like an error counts only
/// until that line: if it comes, the words were the agent's, or the request has recovered.
#[derive(Default)]
struct Prose {
    owes_edit: bool,
    /// What was printed since the banner, the last retry or the last reply.
    printed: String,
    /// Whether the last request was answered.
    answered: bool,
    gave_up: bool,
}

impl Reader for Prose {
    fn stdout(&mut self, line: &str, progress: &mut Progress) {
        if let Some(usage) = usage(line) {
            progress.usage += usage;
            if line.starts_with("Tokens: ") {
                self.answered = true;
                self.gave_up = false;
                progress.said(&std::mem::take(&mut self.printed));
            }
            return;
        }
        append_bounded(&mut self.printed, &format!("{line}\n"));
        self.owes_edit &= !(self.answered && line.starts_with("Applied edit to "));
        self.gave_up |= line.starts_with("Only ") && line.ends_with(" reflections allowed, stopping.");
        if line.starts_with("Repo-map: ") || line.starts_with("Retrying in ") {
            self.printed.clear();
        }
        if let Some(model) = model(line) {
            progress.model = Some(model.into());
        } else if let Some(trouble) = trouble(line) {
            self.answered = false;
            progress.stumbled(trouble);
        }
    }

    fn exit(&mut self, _code: i32, _complaint: &str, progress: &mut Progress) {
        if !self.answered {
            return;
        }
        if self.gave_up {
            progress.failed(Trouble::new(Kind::Failed, "gave up correcting its edits"));
        } else if self.owes_edit {
            progress.failed(Trouble::new(Kind::Failed, "the reply held no edit that could be applied"));
        } else {
            progress.succeeded();
        }
    }
}

fn model(line: &str) -> Option<&str> {
    let banner = line.strip_prefix("Main model: ").or_else(|| line.strip_prefix("Model: "))?;
    let (model, rest) = banner.split_once(" with ")?;
    rest.contains(" edit format").then_some(model)
}

fn trouble(line: &str) -> Option<Trouble> {
    if line.starts_with("Model ") && line.ends_with(" has hit a token limit!") {
        return Some(Trouble::new(Kind::Failed, line));
    }
    // It would go on to wait for a login in a browser.
    if line.starts_with("No LLM model was specified and no API keys") {
        return Some(Trouble::new(Kind::LoggedOut, line));
    }
    let (class, message) = line.strip_prefix("litellm.")?.split_once(": ")?;
    let status = match class {
        "AuthenticationError" | "PermissionDeniedError" => Some(401),
        "NotFoundError" => Some(404),
        "RateLimitError" => Some(429),
        "APIConnectionError" | "BadGatewayError" | "InternalServerError" | "ServiceUnavailableError" => {
            Some(500)
        }
        _ => None,
    };
    Some(Trouble::from_provider(status, message))
}

/// Reads "Tokens: 2.4k sent, 20 received. Cost: $0.01 message, $0.02 session.", which may be two lines.
fn usage(line: &str) -> Option<Spent> {
    let before = |label| line.split_once(label)?.0.rsplit([' ', '$']).next();
    let count = |label| {
        let figure = before(label)?;
        let (digits, scale) = figure.strip_suffix('k').map_or((figure, 1.0), |digits| (digits, 1000.0));
        Some((digits.parse::<f64>().ok()? * scale).round() as u64)
    };
    let cost = before(" message, ").and_then(|cost| cost.parse().ok());
    match line.split_once(": ")?.0 {
        "Tokens" => Some(Spent { input: Some(count(" sent")?), output: Some(count(" received")?), cost }),
        "Cost" => Some(Spent { cost: Some(cost?), ..Spent::default() }),
        _ => None,
    }
}
