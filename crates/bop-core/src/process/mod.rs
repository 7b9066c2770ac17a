//! The one place that starts and ends processes.
//!
//! Every child leads a process group and has no terminal, so it cannot prompt and Ctrl-C does not cut it short.

mod tree;

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::io::Errno;
use rustix::process::{Pid, Signal};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use sysinfo::System;

pub use self::tree::{Tree, end_marked, end_process, is_alive, start_time};
use crate::machine::IS_MAC;

/// How long a process has between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(10);

static OWN_MARK: OnceLock<String> = OnceLock::new();
/// Children that this process keeps on purpose, which ending a [`Tree`] must spare.
static HELPERS: Mutex<BTreeSet<u32>> = Mutex::new(BTreeSet::new());

fn helpers() -> MutexGuard<'static, BTreeSet<u32>> {
    HELPERS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The mark is in the variable's name, so that nested marks add up.
fn mark_variable(mark: &str) -> String {
    format!("BOP_MARK_{}", mark.replace(|c: char| !c.is_ascii_alphanumeric(), ""))
}

/// Marks all that this process starts from now on, for [`end_marked`] to find if it dies.
pub fn mark_children(mark: &str) {
    OWN_MARK.get_or_init(|| mark_variable(mark));
}

/// A command with no terminal, in a process group of its own, with nothing on its standard input.
#[allow(unsafe_code)]
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.stdin(Stdio::null()).envs(OWN_MARK.get().map(|mark| (mark, "1")));
    static HAS_TERMINAL: LazyLock<bool> = LazyLock::new(|| std::fs::File::open("/dev/tty").is_ok());
    if *HAS_TERMINAL {
        // SAFETY: `setsid` is async-signal-safe, and the closure allocates nothing.
        unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
    } else {
        // This needs no `fork`, which makes it cheaper.
        command.process_group(0);
    }
    command
}

/// A command that shares this process's terminal, such as the user's editor.
pub fn in_foreground(program: impl AsRef<OsStr>) -> Command {
    Command::new(program)
}

pub fn spawn(command: &mut Command) -> Result<Child> {
    command.spawn().with_context(|| format!("cannot start `{}`", command.get_program().display()))
}

/// What a [`command`] that must succeed prints, without the last newline.
pub fn run(command: &mut Command, limit: Duration) -> Result<String> {
    let printed = printed(capture(command, &[], limit)?);
    printed.map(as_text).with_context(|| format!("`{}` failed", command.get_program().display()))
}

/// The standard output of a command that has succeeded. The error is what one that failed had to say.
pub fn printed(output: Output) -> Result<Vec<u8>> {
    let said = String::from_utf8_lossy(&output.stderr);
    let said = Vec::from_iter(said.lines().map(str::trim).filter(|line| !line.is_empty()).take(6)).join("; ");
    ensure!(output.status.success(), if said.is_empty() { describe(output.status) } else { said });
    Ok(output.stdout)
}

pub fn as_text(printed: Vec<u8>) -> String {
    String::from_utf8_lossy(&printed).trim_end_matches('\n').to_owned()
}

/// Runs a [`command`] to its end, whatever its status. One that is still running at `limit` is ended.
pub fn capture(command: &mut Command, input: &[u8], limit: Duration) -> Result<Output> {
    collect(command.stdin(Stdio::piped()).stdout(Stdio::piped()), input, limit)
}

/// As [`capture`], for a command that has been given its standard input and output.
pub fn collect(command: &mut Command, input: &[u8], limit: Duration) -> Result<Output> {
    let mut child = spawn(command.stderr(Stdio::piped()))?;
    let group = Pid::from_child(&child);
    let stdin = child.stdin.take().filter(|_| !input.is_empty());
    let (finished, wait) = mpsc::channel::<()>();
    thread::scope(|scope| {
        let feeder = stdin.map(|mut stdin| scope.spawn(move || stdin.write_all(input)));
        let watchdog = scope.spawn(move || -> Result<bool> {
            let late = wait.recv_timeout(limit) == Err(RecvTimeoutError::Timeout);
            if late {
                unless_gone(rustix::process::kill_process_group(group, Signal::TERM))?;
                if wait.recv_timeout(GRACE) == Err(RecvTimeoutError::Timeout) {
                    unless_gone(rustix::process::kill_process_group(group, Signal::KILL))?;
                }
            }
            Ok(late)
        });
        let output = child.wait_with_output();
        drop(finished);
        let is_late = watchdog.join().expect("signalling does not panic")?;
        ensure!(
            !is_late,
            "`{}` gave no answer within {} s",
            command.get_program().display(),
            limit.as_secs()
        );
        match feeder.map(|feeder| feeder.join().expect("writing does not panic")) {
            // A command that stops reading says why in its own output.
            Some(Err(error)) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(output?),
        }
    })
}

/// Looks until `holds` is true, for `patience` at most. Returns whether it is.
pub fn wait_until(patience: Duration, mut holds: impl FnMut() -> Result<bool>) -> Result<bool> {
    let began = Instant::now();
    while !holds()? {
        if began.elapsed() >= patience {
            return Ok(false);
        }
        thread::sleep(POLL);
    }
    Ok(true)
}

/// Starts a [`command`] that may outlive this process. Nothing that bop does later ends it.
pub fn leave_running(command: &mut Command) -> Result<()> {
    if let Some(mark) = OWN_MARK.get() {
        command.env_remove(mark);
    }
    let mut child = spawn(command)?;
    helpers().insert(child.id());
    thread::spawn(move || child.wait().map(|_| helpers().remove(&child.id())));
    Ok(())
}

/// A child that works beside this process, and is ended with the value.
#[derive(Debug)]
pub struct Helper(pub Child);

impl Helper {
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let child = spawn(command)?;
        helpers().insert(child.id());
        Ok(Self(child))
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        helpers().remove(&self.0.id());
        if let Err(error) = self.0.kill().and_then(|()| self.0.wait()) {
            eprintln!("bop: cannot end process {}: {error}", self.0.id());
        }
    }
}

fn unless_gone(signalled: rustix::io::Result<()>) -> Result<()> {
    match signalled {
        Err(Errno::SRCH) => Ok(()),
        // What macOS says of a group that has only zombies left.
        Err(Errno::PERM) if IS_MAC => Ok(()),
        other => other.context("cannot signal a process"),
    }
}

/// Counts the time in which this process runs, for one who looks at it often. Time asleep or suspended shows as a
/// long gap between two looks, and counts for a second at most.
pub struct Stopwatch {
    looked: Cell<Instant>,
    elapsed: Cell<Duration>,
}

impl Default for Stopwatch {
    fn default() -> Self {
        Self { looked: Instant::now().into(), elapsed: Cell::default() }
    }
}

impl Stopwatch {
    pub fn elapsed(&self) -> Duration {
        let gap = self.looked.replace(Instant::now()).elapsed();
        self.elapsed.update(|elapsed| elapsed + gap.min(Duration::from_secs(1)));
        self.elapsed.get()
    }
}

/// Whether this process has been asked to stop.
pub struct StopSignal(Arc<AtomicBool>);

impl StopSignal {
    pub fn catch() -> Result<Self> {
        let flag = Arc::default();
        for signal in [SIGTERM, SIGINT, SIGHUP] {
            signal_hook::flag::register(signal, Arc::clone(&flag))?;
        }
        Ok(Self(flag))
    }

    pub fn has_come(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

/// Asks a process to stop.
pub fn terminate(pid: u32) -> Result<()> {
    let pid = i32::try_from(pid).ok().and_then(Pid::from_raw).context("not a process id")?;
    unless_gone(rustix::process::kill_process(pid, Signal::TERM))
}

/// In Unix seconds.
pub fn boot_time() -> u64 {
    System::boot_time().expect("Linux and macOS are supported")
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Why every run of a script would fail, going by its `#!` line, and what to do. It follows the script's name.
pub fn unrunnable(script: &Path, search_path: Option<&OsString>) -> Option<String> {
    let mut start = Vec::new();
    std::fs::File::open(script).ok()?.take(1024).read_to_end(&mut start).ok()?;
    let line = str::from_utf8(start.strip_prefix(b"#!")?.split(|&byte| byte == b'\n').next()?).ok()?;
    if line.ends_with('\r') {
        return Some("has Windows line endings; save it with LF".into());
    }
    let interpreter = match Vec::from_iter(line.split_whitespace())[..] {
        [env, "-S", name, ..] | [env, name]
            if env.ends_with("/env") && !name.starts_with('-') && !name.contains('=') =>
        {
            name
        }
        [name, ..] if name.starts_with('/') => name,
        _ => return None,
    };
    // A relative folder is looked in from wherever the script will run.
    let is_known =
        search_path.is_some_and(|path| std::env::split_paths(path).all(|folder| folder.is_absolute()));
    (is_known && which::which_in(interpreter, search_path, "/").is_err())
        .then(|| format!("needs `{interpreter}`, which is not there; install that"))
}

/// Completes "the command …".
pub fn describe(status: ExitStatus) -> String {
    match (status.code(), status.signal()) {
        // How a shell and bubblewrap pass on a crash, and a kill for want of memory.
        (Some(code @ (134 | 137 | 139)), _) => {
            format!("exited with status {code}, as after signal {}", code - 128)
        }
        (Some(code), _) => format!("exited with status {code}"),
        (_, signal) => format!("was killed by signal {}", signal.unwrap_or_default()),
    }
}

/// A place where the crash tests may kill this process. It is compiled into test builds only.
pub(crate) fn crash_point() {
    fail::fail_point!("crash", |_| {
        rustix::process::kill_process(rustix::process::getpid(), Signal::KILL)
            .expect("a process can kill itself")
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_interpreter_that_is_surely_missing_is_named() {
        for (text, missing) in [
            ("#!/usr/bin/env no-node\n", Some("needs `no-node`, which is not there")),
            ("#!/usr/bin/env -S no-node --flag\n", Some("needs `no-node`, which is not there")),
            ("#! /gone/python -u", Some("needs `/gone/python`, which is not there")),
            ("#!/bin/sh\r\n", Some("has Windows line endings")),
            ("#!/usr/bin/env sh\n", None),
            ("#!/usr/bin/env -S -u NAME sh\n", None),
            ("#!/usr/bin/env -S A=b sh\n", None),
            ("\x7fELF", None),
        ] {
            let script = tempfile::NamedTempFile::new().unwrap();
            fs_err::write(script.path(), text).unwrap();
            let why = unrunnable(script.path(), Some(&"/bin".into()));
            assert_eq!(why.as_ref().and_then(|why| why.split(';').next()), missing, "{text}");
        }
    }
}
