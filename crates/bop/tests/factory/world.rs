//! A scratch home and repository, and the real `bop` run in them with nothing of the machine's settings.
#![allow(dead_code, reason = "each suite that includes this file uses its own part of it")]

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::process::{Pid, Signal};
use serde_json::{Value, json};

pub const BOP: &str = env!("CARGO_BIN_EXE_bop");
pub const STATES: [&str; 5] = ["pending", "running", "done", "failed", "merged"];

/// Generous, as it only has to end a test that has already failed.
const PATIENCE: Duration = Duration::from_secs(180);

/// What every scripted adapter starts with. `$SHARED` is a folder that agents, checks and the test can all
/// write to. `await x` blocks until the test calls [`World::signal`] with `x`.
const PRELUDE: &str = r#"#!/bin/sh
cd "$1" || exit 1
PROMPT=$2 OUT=$BOP_CARD_DIR/output
await() { until [ -e "$SHARED/$1" ]; do sleep 0.02; done; }
reply() { printf '%s\n' "$@" > "$OUT/result.md"; }
echo "$BOP_CARD_ID" >> "$SHARED/runs"
"#;

pub struct World {
    dir: tempfile::TempDir,
    pub repo: PathBuf,
    pub home: PathBuf,
    pub shared: PathBuf,
    /// The whole environment of every command.
    pub env: Vec<(String, OsString)>,
    outputs: AtomicUsize,
}

#[derive(Debug)]
pub struct Ran {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

/// A `bop` in the background, which is killed with the value.
pub struct Running {
    child: Child,
    outputs: [PathBuf; 2],
}

impl World {
    /// A repository with one commit on `main`, and a board whose default provider is [`Self::agent`].
    pub fn new() -> Self {
        Self::in_folder("repo", "main")
    }

    pub fn in_folder(name: &str, branch: &str) -> Self {
        let world = Self::empty(name);
        world.git(&["init", "-q", "-b", branch]);
        world.commit("README.md", "# Demo\n");
        world.init();
        world
    }

    /// A home with a git identity, and an empty folder to work in.
    pub fn empty(name: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let base = dir.path().canonicalize().unwrap();
        let (repo, home, shared) = (base.join(name), base.join("home"), base.join("shared"));
        for folder in [&repo, &home, &shared, &base.join("bin"), &base.join("outputs")] {
            fs::create_dir_all(folder).unwrap();
        }
        fs::write(home.join(".gitconfig"), "[user]\nname = Tester\nemail = tester@example.com\n").unwrap();
        // Only links to git and the like, as an agent CLI beside them must never be found.
        for program in ["git", "bwrap"].into_iter().filter_map(|name| which::which(name).ok()) {
            std::os::unix::fs::symlink(&program, base.join("bin").join(program.file_name().unwrap()))
                .unwrap();
        }
        // No test may ask the machine's own logind to stay awake.
        std::os::unix::fs::symlink(which::which("true").unwrap(), base.join("bin/systemd-inhibit")).unwrap();
        let env = [
            ("HOME", home.clone().into()),
            ("PATH", env::join_paths([base.join("bin"), "/usr/bin".into(), "/bin".into()]).unwrap()),
            ("SHARED", shared.clone().into()),
            ("GIT_CONFIG_NOSYSTEM", "1".into()),
            ("TZ", "UTC".into()),
        ];
        let env = env.map(|(name, value)| (name.to_owned(), value)).into();
        Self { dir, repo, home, shared, env, outputs: AtomicUsize::new(0) }
    }

    /// Makes the board, keeps it out of `git status`, and sets an agent that adds `<job>.txt` and passes reviews.
    pub fn init(&self) {
        self.ok(&["init"]);
        if self.repo.join(".git/info").is_dir() {
            fs::write(self.repo.join(".git/info/exclude"), ".cards/\n").unwrap();
        }
        self.configure("");
        self.implementer(r#"echo "$BOP_JOB_ID" > "./$BOP_JOB_ID.txt""#);
    }

    /// A folder on `PATH`, for stand-ins for programs.
    pub fn bin(&self) -> PathBuf {
        self.dir.path().canonicalize().unwrap().join("bin")
    }

    pub fn set_env(&mut self, name: &str, value: impl Into<OsString>) {
        self.env.retain(|(known, _)| known != name);
        self.env.push((name.to_owned(), value.into()));
    }

    /// Replaces `config.toml` with `settings`, in which tables are written as dotted keys: `gate.checks = []`.
    pub fn configure(&self, settings: &str) {
        let defaults = [("default_providers", json!(["agent"])), ("sandbox.writable", json!([self.shared]))];
        let defaults = defaults
            .iter()
            .filter(|(key, _)| !settings.contains(key))
            .map(|(key, value)| format!("{key} = {value}\n"));
        self.write(".cards/config.toml", &format!("{}{settings}\n", defaults.collect::<String>()));
    }

    /// Sets the default provider to a script.
    pub fn agent(&self, script: &str) {
        self.provider("agent", script);
    }

    /// As [`Self::agent`], with reviews that pass.
    pub fn implementer(&self, script: &str) {
        self.agent(&format!("[ \"$BOP_STAGE\" != qa ] || {{ reply 'VERDICT: PASS'; exit; }}\n{script}"));
    }

    pub fn provider(&self, name: &str, script: &str) {
        let path = self.bin().join(format!("{name}.sh"));
        write_program(&path, &format!("{PRELUDE}{script}\n"));
        let mut providers: Value = serde_json::from_str(&self.read(".cards/providers.json")).unwrap();
        providers["providers"][name] = json!({ "command": path });
        self.write(".cards/providers.json", &providers.to_string());
    }

    /// Makes a card by hand, in `pending/`, with a spec.
    pub fn card(&self, id: &str, meta: Value) {
        self.write(&format!(".cards/pending/{id}.jobcard/spec.md"), &format!("Do {id}.\n"));
        self.write(&format!(".cards/pending/{id}.jobcard/meta.json"), &meta.to_string());
    }

    /// Replaces a file of the repository whole.
    pub fn write(&self, path: &str, text: &str) {
        let path = self.repo.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        bop_core::disk::write_unsynced(&path, text).unwrap();
    }

    #[track_caller]
    pub fn read(&self, path: impl AsRef<Path>) -> String {
        let path = self.repo.join(path);
        String::from_utf8_lossy(
            &fs::read(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display())),
        )
        .into_owned()
    }

    pub fn commit(&self, path: &str, text: &str) {
        self.write(path, text);
        self.git(&["add", "--", path]);
        self.git(&["commit", "-qm", &format!("Write {path}")]);
    }

    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(self.env.iter().cloned()).current_dir(&self.repo).stdin(Stdio::null());
        command
    }

    pub fn spawn(&self, command: &mut Command) -> Running {
        let number = self.outputs.fetch_add(1, Ordering::Relaxed);
        let outputs = ["out", "err"].map(|name| self.dir.path().join(format!("outputs/{number}.{name}")));
        command.stdout(File::create(&outputs[0]).unwrap()).stderr(File::create(&outputs[1]).unwrap());
        Running { child: command.spawn().unwrap(), outputs }
    }

    pub fn start(&self, args: &[&str]) -> Running {
        self.spawn(self.command(BOP).args(args))
    }

    #[track_caller]
    pub fn bop(&self, args: &[&str]) -> Ran {
        self.start(args).finish()
    }

    /// What a `bop` that must succeed prints.
    #[track_caller]
    pub fn ok(&self, args: &[&str]) -> String {
        self.bop(args).ok()
    }

    /// All that a `bop` that must fail prints.
    #[track_caller]
    pub fn fails(&self, args: &[&str]) -> String {
        let ran = self.bop(args);
        assert!(ran.status.code().is_some_and(|code| code != 0), "bop {args:?} should have failed: {ran:#?}");
        ran.stdout + &ran.stderr
    }

    #[track_caller]
    pub fn json(&self, args: &[&str]) -> Value {
        serde_json::from_str(&self.ok(&[&["--json"], args].concat())).unwrap()
    }

    #[track_caller]
    pub fn git(&self, args: &[&str]) -> String {
        self.spawn(self.command("git").args(args)).finish().ok().trim_end().to_owned()
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.spawn(self.command("sh").args(["-ec", script])).finish().ok().trim_end().to_owned()
    }

    /// The folder of the card named `<id>.jobcard`, outside any team.
    #[track_caller]
    pub fn dir_of(&self, id: &str) -> PathBuf {
        self.repo.join(format!(".cards/{}/{id}.jobcard", self.state(id)))
    }

    pub fn is(&self, id: &str, state: &str) -> bool {
        self.repo.join(format!(".cards/{state}/{id}.jobcard")).is_dir()
    }

    /// The one state that the card is in. The board must be still.
    #[track_caller]
    pub fn state(&self, id: &str) -> &'static str {
        let states: Vec<_> = STATES.into_iter().filter(|state| self.is(id, state)).collect();
        assert_eq!(states.len(), 1, "{id} is in {states:?}");
        states[0]
    }

    /// Asserts the card's state, and shows the board if it is another.
    #[track_caller]
    pub fn expect(&self, id: &str, state: &str) {
        assert_eq!(self.state(id), state, "{id}:\n{}", self.ok(&["status"]));
    }

    #[track_caller]
    pub fn meta(&self, id: &str) -> Value {
        serde_json::from_str(&self.read(self.dir_of(id).join("meta.json"))).unwrap()
    }

    /// Why the job does not move, or why it failed.
    #[track_caller]
    pub fn reason(&self, id: &str) -> String {
        self.json(&["inspect", "--", id])["reason"].as_str().unwrap_or_default().to_owned()
    }

    /// The jobs on the first-parent line of `HEAD`'s branch, oldest first.
    pub fn landed(&self) -> Vec<String> {
        self.landed_on("HEAD")
    }

    pub fn landed_on(&self, branch: &str) -> Vec<String> {
        let trailers = self.git(&[
            "log",
            "--reverse",
            "--first-parent",
            "--format=%(trailers:key=Bop-Card,valueonly)",
            branch,
        ]);
        trailers.lines().filter(|line| !line.is_empty()).map(String::from).collect()
    }

    /// The lines of a file in `$SHARED`. `runs` has the card's id for each run of a scripted adapter.
    pub fn lines(&self, name: &str) -> Vec<String> {
        fs::read_to_string(self.shared.join(name)).unwrap_or_default().lines().map(String::from).collect()
    }

    pub fn signal(&self, name: &str) {
        fs::write(self.shared.join(name), "").unwrap();
    }

    /// Waits for a file in `$SHARED`.
    #[track_caller]
    pub fn wait_for_signal(&self, name: &str) {
        self.wait(name, || self.shared.join(name).exists());
    }

    #[track_caller]
    pub fn wait_for(&self, id: &str, state: &str) {
        self.wait(&format!("{id} to be {state}"), || self.is(id, state));
    }

    #[track_caller]
    pub fn wait(&self, what: &str, condition: impl FnMut() -> bool) {
        assert!(eventually(condition), "gave up waiting for {what}:\n{:#?}", self.bop(&["status"]));
    }

    /// The pid of a running card's runner.
    pub fn runner(&self, id: &str) -> u32 {
        self.read(format!(".cards/running/{id}.jobcard/logs/pid")).trim().parse().unwrap()
    }
}

impl Drop for World {
    /// Runners are detached, so those of a test that failed would outlive it.
    fn drop(&mut self) {
        let Ok(board) = bop_core::board::Board::at(&self.repo.join(".cards")) else { return };
        let ended = board.each_card(&bop_core::board::State::LIVE, |card| {
            if let Some(lease) = bop_core::dispatch::lease::Lease::of(&card)
                .filter(|_| card.state == bop_core::board::State::Running)
            {
                bop_core::process::end_process(lease.pid, lease.pid_start_time).unwrap();
                bop_core::process::end_marked(&lease.run_id).unwrap();
            }
        });
        ended.unwrap();
    }
}

impl Ran {
    #[track_caller]
    pub fn ok(self) -> String {
        assert!(self.status.success(), "{}\n{}\n{}", self.status, self.stdout, self.stderr);
        self.stdout
    }
}

impl Running {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// What it has printed so far, on both streams.
    pub fn printed(&self) -> String {
        self.outputs
            .iter()
            .map(|path| String::from_utf8_lossy(&fs::read(path).unwrap()).into_owned())
            .collect()
    }

    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    #[track_caller]
    pub fn finish(mut self) -> Ran {
        assert!(eventually(|| self.has_exited()), "the command did not end:\n{}", self.printed());
        let [stdout, stderr] = self
            .outputs
            .each_ref()
            .map(|path| String::from_utf8_lossy(&fs::read(path).unwrap()).into_owned());
        Ran { status: self.child.wait().unwrap(), stdout, stderr }
    }

    #[track_caller]
    pub fn stop(self, signal: Signal) -> Ran {
        send(self.pid(), signal);
        self.finish()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}

/// A file of bop's own repository.
pub fn source_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(name)
}

pub fn send(pid: u32, signal: Signal) {
    rustix::process::kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

pub fn eventually(mut condition: impl FnMut() -> bool) -> bool {
    let began = Instant::now();
    while !condition() {
        if began.elapsed() > PATIENCE {
            return false;
        }
        thread::sleep((began.elapsed() / 10).clamp(Duration::from_millis(1), Duration::from_millis(20)));
    }
    true
}

/// Through another process, as a file that this one held open while a sibling test forked could not be run.
pub fn write_program(path: &Path, text: &str) {
    let source = path.with_added_extension("text");
    fs::write(&source, text).unwrap();
    fs::set_permissions(&source, PermissionsExt::from_mode(0o755)).unwrap();
    assert!(
        Command::new("sh")
            .args(["-c", r#"cp "$1" "$1.new" && mv "$1.new" "$2" && rm "$1""#, "sh"])
            .args([&source, path])
            .status()
            .unwrap()
            .success()
    );
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}
