//! A local model, through Ollama. Ollama runs no tools, so the agent's loop is here.

mod server;
mod tools;

use std::io::Write;

use anyhow::{Result, bail, ensure};
use bop_core::disk;
use bop_core::machine::AgentState;
use serde_json::{Value, json};

use super::cli::{items, text};
use super::story::Kind::{Notice, Said};
use super::story::{self, Note};
use super::task::Task;
use super::{Adapter, Agent, Environment, Health, claude, codex, gemini};
use server::Server;

pub const ADAPTER: Adapter = Adapter {
    name: "ollama-local",
    serves,
    state: |_| AgentState::default(),
    tell,
    agent: Agent::Own { work, examine },
};

const SYSTEM: &str = "You are a coding agent, in the root folder of a repository. Files change only through \
    your tools. Read before you edit, and run the tests. When you have finished, reply without a tool call.";
const NUDGE: &str = "Your reply was empty or cut off. Go on, in smaller steps.";
const DROPPED: &str = "[This output was dropped to make room.]";
const MAX_REQUESTS: usize = 200;
const MAX_NUDGES: usize = 2;

/// Any name can be a local model's, but for other agents' names and `provider/model` without a tag.
fn serves(model: &str) -> bool {
    let is_hosted = claude::serves(model) || codex::serves(model) || gemini::serves(model);
    !is_hosted && (!model.contains('/') || model.contains(':'))
}

fn work(task: &mut Task) -> Result<()> {
    let server = Server::find(&Environment::new())?;
    server.check_version(task)?;
    let model = task.model.clone().map_or_else(|| server.pick_model(task), Ok)?;
    task.progress.model = Some(model.clone());
    let mut log = disk::append_to(&task.stdout_log)?;
    let mut messages = vec![
        json!({"role": "system", "content": SYSTEM}),
        json!({"role": "user", "content": task.prompt(&[])?}),
    ];
    let mut add = |messages: &mut Vec<Value>, message: Value| {
        let logged = log.write_all(format!("{message}\n").as_bytes());
        messages.push(message);
        logged
    };
    let mut nudges = 0;
    for _ in 0..MAX_REQUESTS {
        let Some(reply) = server.chat(task, &model, &messages)? else {
            ensure!(
                make_room(&mut messages),
                "the prompt does not fit the context of {model}; shorten the card, raise \
                 OLLAMA_CONTEXT_LENGTH or use another model"
            );
            continue;
        };
        task.progress.spent(reply.usage);
        task.save_usage()?;
        task.may_go_on()?;
        add(&mut messages, json!({"role": "assistant", "content": reply.text, "tool_calls": reply.calls}))?;
        if !reply.calls.is_empty() {
            nudges = 0;
            for call in reply.calls.iter().map(|call| &call["function"]) {
                let output = tools::call(task, text(&call["name"]), &call["arguments"])?;
                add(&mut messages, json!({"role": "tool", "tool_name": call["name"], "content": output}))?;
            }
        } else if reply.is_whole && !reply.text.trim().is_empty() {
            task.progress.said(&reply.text);
            return Ok(());
        } else {
            nudges += 1;
            ensure!(nudges <= MAX_NUDGES, "{model} keeps giving empty or cut replies; use a larger model");
            add(&mut messages, json!({"role": "user", "content": NUDGE}))?;
        }
    }
    bail!("{model} had not finished after {MAX_REQUESTS} requests")
}

/// Drops the older half of the tools' output, and never the prompt. Returns whether there was any.
fn make_room(messages: &mut [Value]) -> bool {
    let is_output = |message: &&mut Value| message["role"] == "tool" && message["content"] != DROPPED;
    let mut outputs: Vec<_> = messages.iter_mut().filter(is_output).collect();
    let older = outputs.len().div_ceil(2);
    outputs[..older].iter_mut().for_each(|message| message["content"] = DROPPED.into());
    older > 0
}

fn tell(message: &Value) -> Option<Vec<Note>> {
    let (content, calls) = (message.get("content")?, items(&message["tool_calls"]).iter());
    let calls = calls.map(|call| story::ran(&call["function"]["name"], &call["function"]["arguments"]));
    Some(match text(&message["role"]) {
        "assistant" => [Said.of(content)].into_iter().chain(calls).collect(),
        "tool" => vec![story::output(content, false)],
        "user" => vec![Notice.of(content)],
        _ => return None,
    })
}

fn examine(environment: &Environment) -> Result<Health> {
    Ok(match Server::find(environment)?.ping() {
        Ok(()) => Health::Ready("its server answers"),
        Err(error) => Health::Absent(format!("{error}; start it with `ollama serve`, or set OLLAMA_HOST")),
    })
}
