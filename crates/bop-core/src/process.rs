//! The one place that starts and ends processes.
//!
//! Every child leads a process group and has no terminal, so it cannot prompt and Ctrl-C does not cut it
//! short. Descendants are found in two ways: by ancestry while their supervisor lives, and by a *mark*, a
//! variable in their environment, after it has died. macOS hides the environment of Apple's own programs, such as
//! the shell, so there a tree's process group counts too.

use std::collections::{BTreeSet, HashMap};
use std::ffi::{OsStr, OsString};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use sysinfo::{ProcessRefreshKind, ProcessStatus, ProcessesToUpdate, System, UpdateKind};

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

/// Runs a [`command`] to its end and collects its output. `None` means that it was ended at `limit`.
pub fn capture(command: &mut Command, input: &[u8], limit: Duration) -> Result<Option<Output>> {
    if !input.is_empty() {
        command.stdin(Stdio::piped());
    }
    collect(spawn(command.stdout(Stdio::piped()).stderr(Stdio::piped()))?, input, limit)
}

/// The second half of [`capture`], for a child that has been started.
pub fn collect(mut child: Child, input: &[u8], limit: Duration) -> Result<Option<Output>> {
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
        match feeder.map(|feeder| feeder.join().expect("writing does not panic")) {
            // A command that stops reading says why in its own output.
            Some(Err(error)) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok((!watchdog.join().expect("signalling does not panic")?).then_some(output?)),
        }
    })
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

/// Kills a process group if this process dies, which closes the helper's input.
fn sentry(group: Pid) -> Result<Helper> {
    let script = format!("read -r _; kill -s KILL -- -{}", group.as_raw_pid());
    Helper::spawn(command("/bin/sh").args(["-c", &script]).stdin(Stdio::piped()))
}

/// A command and everything that it starts. A process supervises one tree at a time.
pub struct Tree {
    root: Pid,
    mark: String,
    exit: Receiver<std::io::Result<ExitStatus>>,
    exited: bool,
    own_namespace: bool,
    _sentry: Option<Helper>,
}

impl Tree {
    /// Starts a [`command`]. `own_namespace` says that it is a sandbox whose processes all end with it.
    pub fn spawn(command: &mut Command, own_namespace: bool) -> Result<Self> {
        adopt_orphans(true)?;
        let mark = uuid::Uuid::now_v7().to_string();
        let mut child = spawn(command.env(mark_variable(&mark), "1"))?;
        let root = Pid::from_child(&child);
        let (sender, exit) = mpsc::channel();
        thread::spawn(move || sender.send(child.wait()));
        let _sentry = IS_MAC.then(|| sentry(root)).transpose()?;
        Ok(Self { root, mark, exit, exited: false, own_namespace, _sentry })
    }

    /// The command's status, if it exits within `patience`. It is returned once.
    pub fn wait(&mut self, patience: Duration) -> Result<Option<ExitStatus>> {
        match self.exit.recv_timeout(patience) {
            Err(RecvTimeoutError::Timeout) => Ok(None),
            status => {
                self.exited = true;
                Ok(Some(status??))
            }
        }
    }

    /// Waits for the command, then ends the tree. Every `tick`, `interrupt` is told how long the command has
    /// had, and may give a reason to end it early. Time asleep or suspended does not count.
    pub fn supervise<Reason>(
        mut self,
        tick: Duration,
        mut interrupt: impl FnMut(Duration) -> Result<Option<Reason>>,
    ) -> Result<Result<ExitStatus, Reason>> {
        let (mut elapsed, mut last) = (Duration::ZERO, Instant::now());
        let mut watch = || loop {
            if let Some(status) = self.wait(tick)? {
                return Ok(Ok(status));
            }
            elapsed +=
                std::mem::replace(&mut last, Instant::now()).elapsed().min(tick + Duration::from_secs(1));
            if let Some(reason) = interrupt(elapsed)? {
                return Ok(Err(reason));
            }
        };
        let ending = watch();
        self.end()?;
        ending
    }

    /// Ends whatever is left of the tree, and returns when it is gone.
    pub fn end(self) -> Result<()> {
        if !(self.own_namespace && self.exited) {
            let mark = OsString::from(mark_variable(&self.mark) + "=1");
            let me = sysinfo::Pid::from_u32(std::process::id());
            // A sandbox takes its processes down at once when it is signalled, which would leave no grace.
            let last = self.own_namespace.then_some(self.root);
            end_all(last, |process| {
                process.environ().contains(&mark)
                    || (IS_MAC && group_of(process) == Some(self.root))
                    || (process.parent() == Some(me) && !helpers().contains(&process.pid().as_u32()))
            })?;
        }
        if !self.exited {
            self.exit.recv()??;
        }
        // A namespace's first process can be waited for only when all the others are gone.
        while self.own_namespace
            && !matches!(rustix::process::waitpgid(self.root, WaitOptions::empty()), Err(Errno::CHILD))
        {
        }
        if !self.own_namespace && !IS_MAC {
            reap_adopted(self.root)?;
        }
        adopt_orphans(false)
    }
}

/// Has the kernel hand this process its orphaned descendants, so that none can slip away. Linux only.
fn adopt_orphans(adopt: bool) -> Result<()> {
    #[cfg(target_os = "linux")]
    rustix::process::set_child_subreaper(adopt.then(rustix::process::getpid))?;
    #[cfg(not(target_os = "linux"))]
    let _ = adopt;
    Ok(())
}

fn reap_adopted(root: Pid) -> Result<()> {
    let me = sysinfo::Pid::from_u32(std::process::id());
    for process in processes(ProcessesToUpdate::All, UpdateKind::Never).processes().values() {
        let pid = pid_of(process);
        if process.parent() == Some(me) && pid != root && !helpers().contains(&process.pid().as_u32()) {
            rustix::process::waitpid(Some(pid), WaitOptions::NOHANG)?;
        }
    }
    Ok(())
}

/// Ends every process that carries `mark`, and their descendants.
pub fn end_marked(mark: &str) -> Result<()> {
    let mark = OsString::from(mark_variable(mark) + "=1");
    end_all(None, |process| process.environ().contains(&mark))
}

/// Ends the processes that `is_root` picks and their descendants: SIGTERM, then SIGKILL after a grace.
/// `last` gets no SIGTERM.
fn end_all(last: Option<Pid>, is_root: impl Fn(&sysinfo::Process) -> bool) -> Result<()> {
    let began = Instant::now();
    // A process stays doomed when its parent goes. The start time tells it from a later one with its pid.
    let mut doomed = HashMap::new();
    loop {
        let system = processes(ProcessesToUpdate::All, UpdateKind::Always);
        let parent = |process: &&sysinfo::Process| system.process(process.parent()?);
        let picked = |process: &sysinfo::Process| {
            process.pid().as_u32() != std::process::id()
                && (is_root(process) || doomed.get(&process.pid()) == Some(&process.start_time()))
        };
        let left: Vec<_> = (system.processes().values())
            .filter(|process| is_live(process) && process.pid().as_u32() != std::process::id())
            .filter(|&process| {
                std::iter::successors(Some(process), parent).take(system.processes().len()).any(picked)
            })
            .collect();
        let Some(survivor) = left.first() else { return Ok(()) };
        if began.elapsed() > 10 * GRACE {
            bail!("process {} does not end, even on SIGKILL", survivor.pid());
        }
        for process in left {
            let (pid, first_seen) =
                (pid_of(process), doomed.insert(process.pid(), process.start_time()).is_none());
            if began.elapsed() > GRACE {
                unless_gone(rustix::process::kill_process(pid, Signal::KILL))?;
            } else if first_seen && Some(pid) != last {
                unless_gone(rustix::process::kill_process(pid, Signal::TERM))?;
            }
        }
        thread::sleep(POLL);
    }
}

fn processes(which: ProcessesToUpdate, environment: UpdateKind) -> System {
    let mut system = System::new().expect("Linux and macOS are supported");
    let wanted = ProcessRefreshKind::nothing().without_tasks().with_environ(environment);
    system.refresh_processes_specifics(which, true, wanted);
    system
}

fn is_live(process: &sysinfo::Process) -> bool {
    // On macOS, sysinfo calls a process dead while it waits for the disk.
    process.status() != ProcessStatus::Zombie && (IS_MAC || process.status() != ProcessStatus::Dead)
}

/// The kernel is among macOS's processes, with pid 0 and no group.
fn group_of(process: &sysinfo::Process) -> Option<Pid> {
    rustix::process::getpgid(Some(Pid::from_raw(process.pid().as_u32() as i32)?)).ok()
}

fn pid_of(process: &sysinfo::Process) -> Pid {
    Pid::from_raw(process.pid().as_u32() as i32).expect("a descendant's pid is positive")
}

fn unless_gone(signalled: rustix::io::Result<()>) -> Result<()> {
    match signalled {
        Err(Errno::SRCH) => Ok(()),
        // What macOS says of a group that has only zombies left.
        Err(Errno::PERM) if IS_MAC => Ok(()),
        other => other.context("cannot signal a process"),
    }
}

/// When a live process started, to the second.
pub fn start_time(pid: u32) -> Option<Timestamp> {
    let pid = sysinfo::Pid::from_u32(pid);
    let system = processes(ProcessesToUpdate::Some(&[pid]), UpdateKind::Never);
    let process = system.process(pid).filter(|process| is_live(process))?;
    Timestamp::from_second(process.start_time() as i64).ok()
}

/// Whether `pid` still names the process that started at `started`, and not a later one.
pub fn is_alive(pid: u32, started: Timestamp) -> bool {
    // Start times are derived from the boot time, and tools round that differently.
    start_time(pid).is_some_and(|actual| (actual.as_second() - started.as_second()).abs() <= 1)
}

/// Ends a process and its descendants, unless its pid has since gone to another.
pub fn end_process(pid: u32, started: Timestamp) -> Result<()> {
    if !is_alive(pid, started) {
        return Ok(());
    }
    end_all(None, |process| {
        process.pid().as_u32() == pid && process.start_time().abs_diff(started.as_second() as u64) <= 1
    })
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

/// The program that a script's `#!` line names, if `search_path` lacks it. Every run of the script would fail.
pub fn missing_interpreter(script: &Path, search_path: Option<&OsString>) -> Option<String> {
    let mut start = Vec::new();
    std::fs::File::open(script).ok()?.take(1024).read_to_end(&mut start).ok()?;
    let line = str::from_utf8(start.strip_prefix(b"#!")?.split(|&byte| byte == b'\n').next()?).ok()?;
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
    (is_known && which::which_in(interpreter, search_path, "/").is_err()).then(|| interpreter.to_owned())
}

/// Completes "the command …".
pub fn describe(status: ExitStatus) -> String {
    match (status.code(), status.signal()) {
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
    fn a_sentry_kills_its_group_when_its_input_closes_and_not_when_it_is_dropped() {
        let mut child = spawn(command("cat").stdin(Stdio::piped())).unwrap();
        let _input = child.stdin.take();
        drop(sentry(Pid::from_child(&child)).unwrap());
        assert_eq!(child.try_wait().unwrap(), None);
        let mut orphan = sentry(Pid::from_child(&child)).unwrap();
        drop(orphan.0.stdin.take());
        assert_eq!(child.wait().unwrap().signal(), Some(Signal::KILL.as_raw()));
    }

    #[test]
    fn only_an_interpreter_that_is_surely_missing_is_named() {
        for (text, missing) in [
            ("#!/usr/bin/env no-node\n", Some("no-node")),
            ("#!/usr/bin/env -S no-node --flag\n", Some("no-node")),
            ("#! /gone/python -u", Some("/gone/python")),
            ("#!/usr/bin/env sh\n", None),
            ("#!/usr/bin/env -S -u NAME sh\n", None),
            ("#!/usr/bin/env -S A=b sh\n", None),
            ("\x7fELF", None),
        ] {
            let script = tempfile::NamedTempFile::new().unwrap();
            fs_err::write(script.path(), text).unwrap();
            assert_eq!(
                missing_interpreter(script.path(), Some(&"/bin".into())).as_deref(),
                missing,
                "{text}"
            );
        }
    }
}
