//! A scratch card, workdir and home, for running one adapter as the runner would.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use bop_core::disk;
use bop_core::format::report::Report;

pub struct Bench(tempfile::TempDir);

impl Bench {
    pub fn new(prompt: &str) -> Self {
        let bench = Self(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        for folder in ["home", "work", "card/output"] {
            fs::create_dir_all(bench.path(folder)).unwrap();
        }
        bench.write("prompt.md", prompt);
        bench
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    /// A file's text, which is empty if it is missing.
    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&disk::if_found(fs::read(self.path(name))).unwrap().unwrap_or_default())
            .into()
    }

    /// The adapter's command, with nothing of the user's environment.
    pub fn adapter(&self, name: &str, timeout_seconds: u32) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_bop"));
        command.args(["adapter", name, "work", "prompt.md", "stdout.log", "stderr.log"]);
        command.arg(timeout_seconds.to_string()).current_dir(self.0.path()).env_clear();
        command.env("HOME", self.path("home")).env("BOP_CARD_DIR", self.path("card"));
        command
    }

    pub fn report(&self) -> Report {
        disk::read_json(&self.path("card/output/run.json")).unwrap().unwrap_or_default()
    }

    /// Runs an adapter that must exit with `code`.
    #[track_caller]
    pub fn expect(&self, code: i32, adapter: &mut Command) -> Report {
        let output = adapter.output().unwrap();
        let logs = ["stdout.log", "stderr.log"].map(|log| disk::read_tail(&self.path(log), 0, 4000).unwrap());
        let (said, logs) = (String::from_utf8_lossy(&output.stderr), logs.map(Option::unwrap_or_default));
        assert_eq!(output.status.code(), Some(code), "{adapter:?}\n{said}\n{}", logs.join("\n"));
        self.report()
    }
}
