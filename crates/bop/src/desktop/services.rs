//! A board's three services, as the user's service manager runs them.
//!
//! A unit starts `bop factory serve`, which adds the keys and becomes the service. launchd can read no file of
//! variables, and this way both managers run the same thing.

use std::collections::BTreeMap;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fmt};

use anyhow::{Context, Result};
use bop_core::board::Board;
use bop_core::board::service::Service;
use bop_core::disk::{self, Flock, KIB};
use bop_core::process;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::keys::{self, Keys};
use super::launchd::Launchd;
use super::systemd::Systemd;
use super::{IS_MAC, PATIENCE, config_path, digest_of, inherited, program, remove_if_empty, text};

pub const NAMES: [&str; 3] = ["dispatcher", "merge-gate", "icons"];
pub const RESTART_SECONDS: u32 = 5;

const MANAGER: &dyn Manager = if IS_MAC { &Launchd } else { &Systemd };
const FOLDER: &str = "bop/services";
const RECORD: &str = "install.json";

/// What a service manager gives every service, and a shell has too.
const FROM_MANAGER: [&str; 5] = ["USER", "LOGNAME", "TMPDIR", "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS"];

/// A service as a manager must know it.
pub(super) struct Unit {
    pub label: String,
    pub description: String,
    pub command: Vec<String>,
    pub environment: BTreeMap<String, String>,
    pub log: String,
}

/// Starting and stopping last past a reboot, and can be repeated.
pub(super) trait Manager {
    fn file(&self, label: &str) -> Result<PathBuf>;
    fn describe(&self, unit: &Unit) -> Result<Vec<u8>>;
    fn start(&self, labels: &[String]) -> Result<()>;
    fn stop(&self, labels: &[String]) -> Result<()>;
    /// For services whose files are gone.
    fn forget(&self, labels: &[String]) -> Result<()>;
    /// Whether the manager runs the service, or tries to.
    fn is_on(&self, label: &str) -> Result<bool>;
}

#[derive(Serialize, Deserialize)]
pub struct Installation {
    /// Holds this record, the keys, and each service's log and pid.
    #[serde(skip)]
    pub folder: PathBuf,
    board: String,
    /// What the labels end in. The first board's have nothing.
    suffix: String,
    program: String,
    environment: BTreeMap<String, String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Condition {
    Running,
    /// Another process, such as a `bop run`, does its job for now.
    Waiting,
    Stopped,
    Failing,
}

impl fmt::Display for Condition {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(formatter)
    }
}

#[derive(Serialize)]
pub struct Report {
    pub name: &'static str,
    pub label: String,
    pub state: Condition,
    pub pid: Option<u32>,
    pub reason: Option<String>,
}

impl Installation {
    /// The one for the board at this path, which need not exist any more.
    pub fn find(board: &Path) -> Result<Option<Self>> {
        Self::read(config_path(FOLDER)?.join(digest_of(board)))
    }

    fn read(folder: PathBuf) -> Result<Option<Self>> {
        Ok(disk::read_json(&folder.join(RECORD))?.map(|record| Self { folder, ..record }))
    }

    /// Writes the units, or writes them afresh, with this process's program and environment.
    pub fn write(board: &Board, keys: &Keys) -> Result<Self> {
        let (board, program, environment) = (text(board.dir())?, program()?, inherited()?);
        let all = config_path(FOLDER)?;
        let folder = all.join(digest_of(board.as_ref()));
        disk::make_dir(&all)?;
        // Or two boards could each find the plain labels free.
        let _turn = Flock::wait(&all)?;
        let mut is_taken = MANAGER.file(&label(NAMES[0], ""))?.exists();
        for other in disk::entries(&all)? {
            is_taken |= Self::read(other)?.is_some_and(|other| other.suffix.is_empty());
        }
        let suffix = match Self::read(folder.clone())? {
            Some(before) => before.suffix,
            None if is_taken => format!("-{}", digest_of(board.as_ref())),
            None => String::new(),
        };
        let new = Self { folder, board, suffix, program, environment };
        disk::make_private_dir(&new.folder)?;
        disk::write(&new.folder.join(RECORD), disk::json(&new)?)?;
        keys::add(&new.keys_file(), keys)?;
        for name in NAMES {
            let unit = new.unit(name)?;
            let file = MANAGER.file(&unit.label)?;
            disk::make_dir(file.parent().expect("a unit lies in a folder"))?;
            disk::write(&file, MANAGER.describe(&unit)?)?;
            // launchd refuses a file that the user's group can write to.
            fs_err::set_permissions(&file, Permissions::from_mode(0o644))?;
        }
        Ok(new)
    }

    fn unit(&self, name: &str) -> Result<Unit> {
        Ok(Unit {
            label: label(name, &self.suffix),
            description: format!("bop {name} for {}", self.board),
            command: [&self.program, "factory", "serve", name, "--cards-dir", &self.board]
                .map(String::from)
                .into(),
            environment: self.environment.clone(),
            log: text(&self.log(name))?,
        })
    }

    fn labels(&self) -> [String; 3] {
        NAMES.map(|name| label(name, &self.suffix))
    }

    pub fn keys_file(&self) -> PathBuf {
        self.folder.join("keys.env")
    }

    fn log(&self, name: &str) -> PathBuf {
        self.folder.join(format!("{name}.log"))
    }

    fn pid_file(&self, name: &str) -> PathBuf {
        self.folder.join(format!("{name}.pid"))
    }

    fn live_pid(&self, name: &str) -> Option<u32> {
        let (pid, started): (u32, Timestamp) = disk::read_cache(&self.pid_file(name))?;
        process::is_alive(pid, started).then_some(pid)
    }

    pub fn start(&self) -> Result<()> {
        MANAGER.start(&self.labels())
    }

    pub fn stop(&self) -> Result<()> {
        MANAGER.stop(&self.labels())
    }

    pub fn remove(self) -> Result<()> {
        let stopped = match self.stop() {
            Err(error) if NAMES.iter().any(|name| self.live_pid(name).is_some()) => return Err(error),
            // An install where there is no manager leaves files too.
            stopped => stopped.is_ok(),
        };
        for label in self.labels() {
            disk::remove(&MANAGER.file(&label)?)?;
        }
        if stopped {
            MANAGER.forget(&self.labels())?;
        }
        disk::remove(&self.folder)?;
        remove_if_empty(&config_path(FOLDER)?)
    }

    /// Turns this process into a service.
    pub fn serve(&self, name: &str) -> Result<()> {
        let mut command = process::in_foreground(&self.program);
        self.prepare(&mut command, &[name])?;
        command.args((name == "icons").then_some("--keep-awake"));
        let me = (std::process::id(), process::start_time(std::process::id()));
        disk::write_unsynced(&self.pid_file(name), disk::json(&me)?)?;
        Err(command.exec()).with_context(|| format!("cannot start {}", self.program))
    }

    fn prepare(&self, command: &mut Command, args: &[&str]) -> Result<()> {
        command.envs(&self.environment).envs(keys::read(&self.keys_file())?);
        command.args(args).args(["--cards-dir", &self.board]);
        Ok(())
    }

    /// What a command of bop's prints when it has the services' program and environment, and not this shell's.
    pub fn ask<T: serde::de::DeserializeOwned>(&self, args: &[&str]) -> Result<T> {
        let mut command = process::command(&self.program);
        command.env_clear().envs(FROM_MANAGER.iter().filter_map(|name| Some((name, env::var_os(name)?))));
        self.prepare(&mut command, args)?;
        let output = process::capture(command.arg("--json").current_dir("/"), &[], PATIENCE)?;
        let complaint = || String::from_utf8_lossy(&output.stderr).trim().to_owned();
        serde_json::from_slice(&output.stdout).ok().with_context(complaint)
    }

    pub fn reports(&self, board: &Board) -> Result<Vec<Report>> {
        NAMES.into_iter().map(|name| self.report(board, name)).collect()
    }

    fn report(&self, board: &Board, name: &'static str) -> Result<Report> {
        let (label, pid) = (label(name, &self.suffix), self.live_pid(name));
        // The dispatcher and the gate are at work only once they have their locks.
        let worker = match Service::ALL.into_iter().find(|service| service.name() == name) {
            Some(service) => service.owner(board)?.map(|owner| owner.pid),
            None => pid,
        };
        let (state, reason) = match worker {
            Some(_) if worker == pid => (Condition::Running, None),
            _ if !MANAGER.is_on(&label)? => (Condition::Stopped, None),
            Some(other) => (Condition::Waiting, Some(format!("it takes over when process {other} ends"))),
            None => {
                let log = disk::read_tail(&self.log(name), 0, 4 * KIB)?.unwrap_or_default();
                let last = log.lines().last().map(|line| format!("its log ends: {line}"));
                (Condition::Failing, last.or(Some("it has not started".into())))
            }
        };
        Ok(Report { name, label, state, pid: pid.filter(|_| state == Condition::Running), reason })
    }
}

fn label(name: &str, suffix: &str) -> String {
    format!("sh.bop.{name}{suffix}")
}
