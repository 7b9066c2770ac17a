//! Runs an agent's program, and reads its output as it comes.
//!
//! The exit status says little: these programs exit 0 on errors, and some never exit. So a run succeeds only
//! on a good final event, and is ended when [`Progress`] finds it no longer worth waiting for.

use std::fs::File;
use std::io::{self, BufRead, BufReader, PipeWriter, Seek, Write};
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bop_core::disk;
use bop_core::process::{self, Tree};
use serde_json::Value;

use super::progress::Progress;
use super::task::{POLL, Task};
use super::trouble::{Kind, Trouble};
use super::{Environment, Health};

/// A longer line reaches the log, but is not read.
const LINE_BYTES: usize = 4 << 20;
/// How long the pipes may stay open after the last process that could be found has gone.
const DRAIN: Duration = Duration::from_secs(2);

/// How long a program has after SIGINT. That makes claude say what the run has cost, which SIGTERM does not.
const WIND_UP: Duration = Duration::from_secs(1);
const LOGIN_PATIENCE: Duration = Duration::from_secs(20);

/// An agent's program. It has the adapter's name, and takes the prompt on its standard input.
pub struct Cli {
    /// Completes "install it with".
    pub install: &'static str,
    /// The arguments with which it exits 0 if it is logged in, without asking a model.
    pub login: Option<[&'static str; 2]>,
    /// The repository's instruction files, of which it reads the first that exists.
    pub reads: &'static [&'static str],
    /// The size beyond which it would cut a prompt, or refuse it without saying why.
    pub prompt_bytes: usize,
    pub arguments: fn(&Task, &mut Command) -> Result<()>,
    pub reader: fn(stage: &str) -> Box<dyn Reader>,
}

/// Tells [`Progress`] what one program's output means, a line at a time.
pub trait Reader {
    fn stdout(&mut self, line: &str, progress: &mut Progress);

    fn stderr(&mut self, _line: &str, _progress: &mut Progress) {}

    /// What the exit code adds, given the last line on standard error.
    fn exit(&mut self, _code: i32, _complaint: &str, _progress: &mut Progress) {}
}

/// A line of JSON. Any other line has no fields.
pub fn json(line: &str) -> Value {
    serde_json::from_str(line).unwrap_or_default()
}

/// A field's text, which is empty if it has none.
pub fn text(field: &Value) -> &str {
    field.as_str().unwrap_or_default()
}

pub fn items(field: &Value) -> &[Value] {
    field.as_array().map_or(&[], Vec::as_slice)
}

impl Cli {
    pub fn run(&self, task: &mut Task) -> Result<()> {
        let program = which::which(task.adapter).map_err(|_| {
            Trouble::new(Kind::Setup, format!("not found on PATH; install it with {}", self.install))
        })?;
        let mut command = task.command(program);
        (self.arguments)(task, &mut command)?;
        let (sender, chunks) = mpsc::sync_channel(16);
        command.stdin(self.prompt_file(task)?);
        command.stdout(pump(Stream::Stdout, &task.stdout_log, sender.clone())?);
        command.stderr(pump(Stream::Stderr, &task.stderr_log, sender)?);
        let mut tree = Tree::spawn(&mut command, false)
            .map_err(|error| Trouble::new(Kind::Setup, format!("{error:#}; install it again")))?;
        // It holds the pipes' writing ends, and they close only when all holders have gone.
        drop(command);

        let mut transcript = Transcript::new((self.reader)(&task.stage));
        let ending = watch(task, &mut tree, &chunks, &mut transcript);
        // A program that is being ended still writes, and must not block on a full pipe.
        let ender = thread::spawn(move || tree.interrupt(WIND_UP).and(tree.end()));
        let drained = transcript.drain(&chunks, &mut task.progress, || ender.is_finished());
        ender.join().expect("ending a tree does not panic")?;
        drained?;
        match ending? {
            Some(status) => Ok(transcript.conclude(status, &mut task.progress)?),
            None => Ok(()),
        }
    }

    pub fn examine(&self, name: &str, environment: &Environment) -> Result<Health> {
        let path = environment.get("PATH").map(Into::into).or(std::env::var_os("PATH"));
        let Ok(program) = which::which_in(name, path.as_ref(), "/") else {
            return Ok(Health::Absent(format!("not installed; install it with {}", self.install)));
        };
        if let Some(why) = process::unrunnable(&program, path.as_ref()) {
            return Ok(Health::Absent(why));
        }
        let Some(login) = self.login else {
            return Ok(Health::Ready("installed, and only a run can test its login"));
        };
        let answer =
            process::capture(process::command(program).args(login).envs(environment), &[], LOGIN_PATIENCE)?;
        anyhow::ensure!(
            answer.status.success(),
            "`{name} {}` finds no login; start `{name}` and log in, unless it gets its key another way",
            login.join(" ")
        );
        Ok(Health::Ready("installed and logged in"))
    }

    /// A file, unlike a pipe, needs no one to feed it, and always ends.
    fn prompt_file(&self, task: &Task) -> Result<File> {
        let prompt = task.prompt(self.reads)?;
        let (size, limit) = (prompt.len(), self.prompt_bytes);
        anyhow::ensure!(size <= limit, "the prompt has {size} bytes, and it takes at most {limit}");
        let mut file = tempfile::tempfile().context("cannot make a temporary file for the prompt")?;
        file.write_all(prompt.as_bytes())?;
        file.rewind()?;
        Ok(file)
    }
}

#[derive(Clone, Copy)]
pub enum Stream {
    Stdout,
    Stderr,
}

type Chunk = Result<(Stream, Vec<u8>)>;

/// A pipe whose bytes go to the log, and then to `sender`.
fn pump(stream: Stream, path: &Path, sender: SyncSender<Chunk>) -> Result<PipeWriter> {
    let (mut log, path) = (disk::append_to(path)?, path.to_owned());
    let (reader, writer) = io::pipe()?;
    let mut reader = BufReader::with_capacity(64 << 10, reader);
    let mut next = move || -> Result<Vec<u8>> {
        let bytes = reader.fill_buf()?.to_vec();
        reader.consume(bytes.len());
        log.write_all(&bytes).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(bytes)
    };
    thread::spawn(move || {
        loop {
            let bytes = next();
            let is_last = !bytes.as_ref().is_ok_and(|bytes| !bytes.is_empty());
            if sender.send(bytes.map(|bytes| (stream, bytes))).is_err() || is_last {
                break;
            }
        }
    });
    Ok(writer)
}

/// Reads until the program exits or has to be ended. `None` means that it succeeded, but stayed.
fn watch(
    task: &mut Task,
    tree: &mut Tree,
    chunks: &Receiver<Chunk>,
    transcript: &mut Transcript,
) -> Result<Option<ExitStatus>> {
    let mut saved = task.progress.usage;
    loop {
        let is_open = transcript.receive(chunks, &mut task.progress)?;
        if let Some(status) = tree.wait(if is_open { Duration::ZERO } else { POLL })? {
            return Ok(Some(status));
        }
        task.may_go_on()?;
        if let Some(outcome) = task.progress.overdue(task.progress.clock.elapsed()) {
            return Ok(outcome.map(|()| None)?);
        }
        if saved != task.progress.usage {
            saved = task.progress.usage;
            task.save_usage()?;
        }
    }
}

/// Cuts a program's output into lines, and records what they mean.
pub struct Transcript {
    reader: Box<dyn Reader>,
    /// The unfinished line of each stream.
    lines: [Vec<u8>; 2],
    complaint: String,
}

impl Transcript {
    pub fn new(reader: Box<dyn Reader>) -> Self {
        Self { reader, lines: Default::default(), complaint: String::new() }
    }

    /// Reads the next chunk, if one comes soon. Returns whether there may be more.
    fn receive(&mut self, chunks: &Receiver<Chunk>, progress: &mut Progress) -> Result<bool> {
        match chunks.recv_timeout(POLL) {
            Ok(chunk) => chunk.map(|(stream, bytes)| self.read(stream, &bytes, progress))?,
            Err(error) => return Ok(error == RecvTimeoutError::Timeout),
        }
        Ok(true)
    }

    fn drain(
        &mut self,
        chunks: &Receiver<Chunk>,
        progress: &mut Progress,
        is_gone: impl Fn() -> bool,
    ) -> Result<()> {
        let mut last_alive = Instant::now();
        while self.receive(chunks, progress)? && last_alive.elapsed() < DRAIN {
            if !is_gone() {
                last_alive = Instant::now();
            }
        }
        Ok(())
    }

    pub fn read(&mut self, stream: Stream, bytes: &[u8], progress: &mut Progress) {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            let line = &mut self.lines[stream as usize];
            if line.len() <= LINE_BYTES {
                line.extend_from_slice(piece);
            }
            if piece.ends_with(b"\n") {
                self.end_line(stream, progress);
            }
        }
    }

    fn end_line(&mut self, stream: Stream, progress: &mut Progress) {
        let line = std::mem::take(&mut self.lines[stream as usize]);
        if line.is_empty() || line.len() > LINE_BYTES {
            return;
        }
        let line = String::from_utf8_lossy(&line);
        let line = line.trim_end();
        match stream {
            Stream::Stdout => self.reader.stdout(line, progress),
            Stream::Stderr => {
                // Indented lines are stack frames, and usage follows the error that it explains.
                if !line.is_empty() && !line.starts_with([' ', '}']) && !line.contains("--help") {
                    self.complaint = anstream::adapter::strip_str(line).to_string();
                }
                self.reader.stderr(line, progress);
            }
        }
    }

    /// How the run went, now that the program has exited by itself.
    pub fn conclude(&mut self, status: ExitStatus, progress: &mut Progress) -> Result<(), Trouble> {
        self.end_line(Stream::Stdout, progress);
        self.end_line(Stream::Stderr, progress);
        if let Some(code) = status.code() {
            self.reader.exit(code, &self.complaint, progress);
        }
        progress.within_budget()?;
        if progress.outcome().transpose()?.is_some() && status.success() {
            return Ok(());
        }
        let complaint = if self.complaint.is_empty() { "see the logs" } else { &self.complaint };
        let message = format!("{} before it had finished: {complaint}", process::describe(status));
        Err(Trouble::new(Kind::Failed, message))
    }
}
