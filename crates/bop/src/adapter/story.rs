//! An agent's events as a person reads them: what it said, what it ran, and what failed.
//!
//! This does not use the readers that judge a run. They know whose output they read, and see it from its start.
//! A log may be opened anywhere, and shows what they pass over, such as tools' output and subagents' words.

use bop_core::format::shorten;
use serde::Serialize;
use serde_json::Value;

use super::ADAPTERS;
use super::cli::{items, json, text};

/// How much of the end of a tool's output is shown, when it succeeded and when it failed.
const OUTPUT_LINES: usize = 4;
const FAILURE_LINES: usize = 20;
const OUTPUT_WIDTH: usize = 300;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Said,
    /// A piece of what it says. [`Story`] joins these.
    Saying,
    Ran,
    Output,
    Failed,
    /// What the program says of itself.
    Notice,
    /// A line that is no agent's event.
    Text,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Note {
    pub kind: Kind,
    pub text: String,
}

impl Kind {
    pub(super) fn of(self, field: &Value) -> Note {
        Note { kind: self, text: text(field).into() }
    }
}

/// A call of a tool, by the argument that says most.
pub(super) fn ran(tool: &Value, input: &Value) -> Note {
    let subjects = ["file_path", "filePath", "path", "pattern", "url", "query", "description"];
    let text = match (input["command"].as_str(), subjects.iter().find_map(|key| input[key].as_str())) {
        (Some(command), _) => shorten(command, 2000),
        (None, Some(subject)) => format!("{} {subject}", text(tool)),
        (None, None) if input.is_null() => text(tool).into(),
        (None, None) => format!("{} {}", text(tool), shorten(&input.to_string(), OUTPUT_WIDTH)),
    };
    Note { kind: Kind::Ran, text }
}

/// The end of what a tool gave back, as text or as a list of parts.
pub(super) fn output(content: &Value, failed: bool) -> Note {
    let parts = items(content).iter().map(|part| &part["text"]).chain([content]);
    let lines: Vec<_> = parts.flat_map(|part| text(part).trim_end().lines()).collect();
    let skipped = lines.len().saturating_sub(if failed { FAILURE_LINES } else { OUTPUT_LINES });
    let gap = (skipped > 0).then(|| format!("… {}", crate::ui::count(skipped, "earlier line")));
    let shown = gap.into_iter().chain(lines[skipped..].iter().map(|line| shorten(line, OUTPUT_WIDTH)));
    let text = if failed && lines.is_empty() { "it failed".into() } else { Vec::from_iter(shown).join("\n") };
    Note { kind: if failed { Kind::Failed } else { Kind::Output }, text }
}

/// Reads a log a line at a time. After a failover it holds several agents' events, so each is asked in turn.
#[derive(Default)]
pub struct Story {
    /// The unfinished line of what the agent is saying.
    saying: String,
}

impl Story {
    pub fn read(&mut self, line: &str) -> Vec<Note> {
        let event = if line.starts_with('{') { json(line) } else { Value::Null };
        let told = ADAPTERS.iter().find_map(|adapter| (adapter.tell)(&event));
        let mut notes = Vec::new();
        for note in told.unwrap_or_else(|| vec![Note { kind: Kind::Text, text: line.into() }]) {
            if note.kind == Kind::Saying {
                self.saying += &note.text;
                if let Some(end) = note.text.contains('\n').then(|| self.saying.rfind('\n')).flatten() {
                    notes.push(Note { kind: Kind::Said, text: self.saying[..end].into() });
                    self.saying.drain(..=end);
                }
            } else {
                notes.extend(self.finish());
                if note.kind == Kind::Text || !note.text.trim().is_empty() {
                    notes.push(note);
                }
            }
        }
        notes
    }

    /// What the agent was in the middle of saying.
    pub fn finish(&mut self) -> Option<Note> {
        (!self.saying.is_empty()).then(|| Note { kind: Kind::Said, text: std::mem::take(&mut self.saying) })
    }
}
