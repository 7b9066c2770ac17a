//! An adapter's side of the contract: what it is given, and what it hands back.

use std::io::Write;
use std::path::{self, Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bop_core::disk::{self, MIB};
use bop_core::format::meta::IMPLEMENT_STAGE;
use bop_core::format::report::{EXIT_LIMITED, REVIEW_STAGE, Report, timed_out};
use bop_core::format::verdict::Verdict;
use bop_core::process::{self, StopSignal};
use jiff::Timestamp;

use super::progress::Progress;
use super::trouble::{Kind, Trouble};
use super::{Adapter, Args};
use crate::variable;

/// How often a waiting adapter looks at the clock and at its signals.
pub const POLL: Duration = Duration::from_millis(50);
const TEXT_LIMIT: u64 = 32 * MIB;

pub struct Task {
    pub adapter: &'static str,
    pub workdir: PathBuf,
    pub stdout_log: PathBuf,
    pub stderr_log: PathBuf,
    /// The card's `output/`. An adapter that runs by itself has none.
    pub output: Option<PathBuf>,
    pub stage: String,
    pub model: Option<String>,
    /// Whether bop's sandbox is around this process, so that the agent needs none of its own.
    pub confined: bool,
    pub progress: Progress,
    prompt_file: PathBuf,
    timeout: Option<Duration>,
    signal: StopSignal,
}

impl Task {
    pub fn new(args: Args, adapter: &Adapter) -> Result<Self> {
        let signal = StopSignal::catch()?;
        let workdir = fs_err::canonicalize(args.workdir)?;
        let output = variable("BOP_CARD_DIR").map(|card| path::absolute(Path::new(&card).join("output")));
        let output = output.transpose()?;
        output.iter().try_for_each(fs_err::create_dir_all)?;
        let budget = variable("BOP_TOKEN_BUDGET").map(|budget| budget.parse()).transpose();
        Ok(Self {
            adapter: adapter.name,
            workdir,
            stdout_log: args.stdout_log,
            stderr_log: args.stderr_log,
            output,
            stage: variable("BOP_STAGE").unwrap_or_else(|| IMPLEMENT_STAGE.into()),
            model: variable("BOP_MODEL").filter(|model| (adapter.serves)(model)),
            confined: variable("BOP_CONFINED").is_some_and(|value| value == "1"),
            progress: Progress::new(budget.context("BOP_TOKEN_BUDGET must be a whole number of tokens")?),
            prompt_file: args.prompt_file,
            timeout: args.timeout_seconds.map(Duration::from_secs),
            signal,
        })
    }

    /// Whether the stage delivers text, and no change to the code.
    pub fn only_reports(&self) -> bool {
        ["spec", "plan", REVIEW_STAGE].contains(&self.stage.as_str())
    }

    /// A command that runs in the workdir.
    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = process::command(program.as_ref());
        // opencode believes `PWD` over its working directory.
        command.current_dir(&self.workdir).env("PWD", &self.workdir);
        command
    }

    /// The prompt, after the repository's instructions. The agent finds the first of `reads` by itself.
    ///
    /// It opens with a heading, because agents take a leading `/` or `!` for a command.
    pub fn prompt(&self, reads: &[&str]) -> Result<String> {
        let present = |name: &&&str| self.workdir.join(name).is_file();
        let own = reads.iter().find(present).map(|name| read_lossy(&self.workdir.join(name)));
        let own = own.transpose()?.unwrap_or_default();
        let mut prompt = String::new();
        for name in ["AGENTS.md", "CLAUDE.md"].iter().filter(present) {
            let text = read_lossy(&self.workdir.join(name))?;
            let text = text.trim();
            // One of the two is often a copy of the other, a link to it, or imports it.
            let imported = reads.contains(name) && own.contains(&format!("@{name}"));
            if !(own.contains(text) || prompt.contains(text) || imported) {
                prompt += &format!("# The repository's instructions\n\n{text}\n\n");
            }
        }
        Ok(prompt + "# Your task\n\n" + &read_lossy(&self.prompt_file)?)
    }

    /// Fails once the run has to stop, whatever the agent is doing.
    pub fn may_go_on(&self) -> Result<(), Trouble> {
        if self.signal.has_come() {
            return Err(Trouble::new(Kind::Failed, "was stopped by a signal"));
        }
        self.progress.within_budget()?;
        match self.timeout.filter(|&timeout| self.progress.clock.elapsed() >= timeout) {
            Some(timeout) => Err(self
                .progress
                .setback()
                .unwrap_or_else(|| Trouble::new(Kind::Failed, timed_out(timeout.as_secs())))),
            None => Ok(()),
        }
    }

    /// Writes down what the run has used so far, in case this process is killed.
    pub fn save_usage(&self) -> Result<()> {
        self.save(&self.report(), disk::write_unsynced)
    }

    /// Writes the result and the report, and gives the exit code.
    pub fn hand_back(&self, outcome: Result<()>) -> Result<ExitCode> {
        let delivered = self.deliver();
        let mut report = self.report();
        let mut code = ExitCode::SUCCESS;
        if let Err(error) = outcome.and(delivered) {
            let trouble =
                error.downcast().unwrap_or_else(|error| Trouble::new(Kind::Failed, format!("{error:#}")));
            let reason = format!("{}: {trouble}", self.adapter);
            eprintln!("bop: {reason}");
            // Whatever tells of a provider that cannot serve names it already.
            report.reason = Some(if trouble.kind == Kind::Failed { reason } else { trouble.to_string() });
            // A time that has passed would have the dispatcher try again at once, over and over.
            report.retry_at = trouble.retry_at.filter(|&time| time > Timestamp::now());
            report.needs_user = trouble.kind.needs_user().then_some(true);
            code = if trouble.kind == Kind::Failed { ExitCode::FAILURE } else { EXIT_LIMITED.into() };
        }
        self.save(&report, disk::write)?;
        Ok(code)
    }

    /// Makes the final message the result, unless the agent wrote one. A review must end in a verdict.
    fn deliver(&self) -> Result<()> {
        let message = self.progress.message();
        let is_review = self.stage == REVIEW_STAGE;
        let mut verdict = Verdict::of(message);
        if let Some(path) = self.output.as_ref().map(|output| output.join("result.md")) {
            match disk::read_tail(&path, 0, MIB)?.filter(|own| !own.trim().is_empty()) {
                None if message.is_empty() => {}
                None => disk::write(&path, format!("{message}\n"))?,
                // The last verdict counts, and where the two disagree the fail must be the last.
                Some(own) => match (Verdict::of(&own), verdict) {
                    (None, Some(_)) | (Some(Verdict::Pass), Some(Verdict::Fail)) if is_review => {
                        writeln!(disk::append_to(&path)?, "\n\n{message}")?;
                        disk::sync(&path)?;
                    }
                    (written, _) => verdict = written,
                },
            }
        }
        ensure!(
            !is_review || verdict.is_some(),
            "the review ended without a line `VERDICT: PASS` or `VERDICT: FAIL`"
        );
        Ok(())
    }

    fn report(&self) -> Report {
        Report {
            model: self.progress.model.clone().or_else(|| self.model.clone()),
            spent: self.progress.usage,
            ..Report::default()
        }
    }

    fn save(&self, report: &Report, write: fn(&Path, String) -> Result<()>) -> Result<()> {
        let Some(output) = &self.output else { return Ok(()) };
        write(&output.join("run.json"), disk::json(report)?)
    }
}

/// A stray byte in a prompt is no reason to fail a card.
fn read_lossy(path: &Path) -> Result<String> {
    ensure!(disk::size(path)? <= TEXT_LIMIT, "{} is larger than {} MiB", path.display(), TEXT_LIMIT / MIB);
    Ok(String::from_utf8_lossy(&fs_err::read(path)?).into_owned())
}
