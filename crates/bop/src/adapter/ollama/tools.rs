//! The three tools of a local model. Small models do better with few.

use std::collections::VecDeque;
use std::io::{self, BufReader, Read};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bop_core::process::{self, Tree};
use serde_json::{Map, Value, json};

use crate::adapter::task::{POLL, Task};
use crate::adapter::trouble::Trouble;

const COMMAND_LIMIT: Duration = Duration::from_secs(600);
const OUTPUT_BYTES: usize = 16 << 10;

pub fn definitions() -> [Value; 3] {
    let tools: [(_, _, &[&str]); 3] = [
        ("bash", "Run a shell command, to list, search, read or test.", &["command"]),
        ("write_file", "Create a file, or replace all of it.", &["path", "content"]),
        (
            "edit_file",
            "Replace the one place where `old` occurs in a file by `new`.",
            &["path", "old", "new"],
        ),
    ];
    tools.map(|(name, description, fields)| {
        let property = |&key: &&str| (key.into(), json!({"type": "string"}));
        let properties: Map<_, _> = fields.iter().map(property).collect();
        let parameters = json!({"type": "object", "properties": properties, "required": fields});
        let function = json!({"name": name, "description": description, "parameters": parameters});
        json!({"type": "function", "function": function})
    })
}

/// What to tell the model. A tool's failure is for the model to mend; only a [`Trouble`] ends the run.
pub fn call(task: &Task, name: &str, arguments: &Value) -> Result<String, Trouble> {
    attempt(task, name, arguments)
        .or_else(|error| error.downcast().map_or_else(|error| Ok(format!("Error: {error:#}")), Err))
}

fn attempt(task: &Task, name: &str, arguments: &Value) -> Result<String> {
    let argument = |key: &str| arguments[key].as_str().with_context(|| format!("`{key}` must be a string"));
    let path = || argument("path").map(|path| task.workdir.join(path));
    let content = match name {
        "bash" => return shell(task, argument("command")?),
        "write_file" => argument("content")?.to_owned(),
        "edit_file" => {
            ensure!(path()?.is_file(), "there is no such file");
            let (content, old) = (fs_err::read_to_string(path()?)?, argument("old")?);
            let places = content.matches(old).count();
            ensure!(places == 1, "`old` occurs {places} times, and must occur once");
            content.replacen(old, argument("new")?, 1)
        }
        _ => bail!("there is no tool named `{name}`"),
    };
    let path = path()?;
    ensure!(path.is_file() || !path.exists(), "that is not a plain file");
    path.parent().map(fs_err::create_dir_all).transpose()?;
    // In place, so that a script stays executable.
    fs_err::write(path, content)?;
    Ok("Written.".into())
}

fn shell(task: &Task, script: &str) -> Result<String> {
    let (reader, writer) = io::pipe()?;
    let mut command = task.command(which::which("bash").unwrap_or_else(|_| "sh".into()));
    let tree = Tree::spawn(command.args(["-c", script]).stdout(writer.try_clone()?).stderr(writer), false)?;
    drop(command);
    let (sender, output) = mpsc::channel();
    thread::spawn(move || sender.send(tail(reader)));
    let ending = tree.supervise(POLL, |elapsed| {
        task.may_go_on()?;
        Ok((elapsed > COMMAND_LIMIT).then_some("took too long, and was ended"))
    })?;
    let ending = ending.map_or_else(String::from, process::describe);
    let output =
        output.recv_timeout(Duration::from_secs(2)).context("the command left a process running")??;
    Ok(format!("{output}\n[The command {ending}.]"))
}

/// The end of an output of any length, which is where a failure is explained.
fn tail(output: impl Read) -> io::Result<String> {
    let (mut kept, mut notice) = (VecDeque::new(), "");
    for byte in BufReader::new(output).bytes() {
        kept.push_back(byte?);
        if kept.len() > OUTPUT_BYTES {
            kept.pop_front();
            notice = "[The start of this output is left out.]\n";
        }
    }
    Ok(notice.to_owned() + &String::from_utf8_lossy(kept.make_contiguous()))
}
