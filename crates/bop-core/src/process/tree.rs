//! Finds and ends all that a command has started.
//!
//! Descendants are found in two ways: by ancestry while their supervisor lives, and by a *mark*, a variable in
//! their environment, after it has died. macOS hides the environment of Apple's own programs, such as the shell,
//! so there a tree's process group counts too.

use std::collections::HashMap;
use std::ffi::OsString;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use jiff::Timestamp;
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions};
use sysinfo::{ProcessRefreshKind, ProcessStatus, ProcessesToUpdate, System, UpdateKind};

use super::{GRACE, Helper, POLL, Stopwatch, command, helpers, mark_variable, spawn, unless_gone};
use crate::machine::IS_MAC;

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

    /// Sends the command SIGINT, unless it has exited, and gives it `patience` to wind up.
    pub fn interrupt(&mut self, patience: Duration) -> Result<()> {
        if !self.exited && self.wait(Duration::ZERO)?.is_none() {
            unless_gone(rustix::process::kill_process(self.root, Signal::INT))?;
            self.wait(patience)?;
        }
        Ok(())
    }

    /// Waits for the command, then ends the tree. Every `tick`, `interrupt` is told how long the command has
    /// had by a [`Stopwatch`], and may give a reason to end it early.
    pub fn supervise<Reason>(
        mut self,
        tick: Duration,
        mut interrupt: impl FnMut(Duration) -> Result<Option<Reason>>,
    ) -> Result<Result<ExitStatus, Reason>> {
        let clock = Stopwatch::default();
        let mut watch = || loop {
            if let Some(status) = self.wait(tick)? {
                return Ok(Ok(status));
            }
            if let Some(reason) = interrupt(clock.elapsed())? {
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

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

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
}
