use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use bop_core::board::{self, Board, State, backlog, job};
use bop_core::process;
use bop_core::repo::git::LOCATION_VARIABLES;

use crate::ui::{self, BOLD, DIM, paint};
use crate::{App, machine};

const CONFIG: &str = "default_providers = [\"scripted\"]\n\n[gate]\nchecks = [\"sh test.sh\"]\n";
const PROVIDERS: &str = r#"{"providers": {"scripted": {"command": ".cards/agent.sh"}}}"#;

const INTRODUCTION: &str = "\
The agent here is a script, not a model, so this costs nothing. All the rest is the real factory.
A scratch shell project has a failing test, and three cards each go through implement, review and the gate:
  fix-sum     mends the test
  add-max     has a bug that its review finds, so it is sent back once
  faster-sum  breaks the test and fools its reviewer, so the gate must refuse it";

/// Watch the whole factory work on a scratch repository, with a scripted agent
#[derive(clap::Args)]
pub struct Args {
    /// Keep the scratch repository, to try other commands on
    #[arg(long)]
    keep: bool,
}

impl Args {
    pub fn run(self, app: &App) -> Result<()> {
        // Ctrl-C reaches the `bop run` below too. This process stays to clear up.
        let interrupted = Arc::new(AtomicBool::new(false));
        signal_hook::flag::register(signal_hook::consts::SIGINT, Arc::clone(&interrupted))?;
        let scratch = tempfile::Builder::new().prefix("bop-demo-").disable_cleanup(self.keep).tempdir()?;
        let root = scratch.path().join("tally");
        let command = |program: &Path| in_scratch(scratch.path(), &root, program);
        let shell = |line: &str| -> Result<String> {
            let output = command("/bin/sh".as_ref()).args(["-c", line]).output()?;
            process::printed(output).map(process::as_text).with_context(|| format!("`{line}` failed"))
        };
        let show = |line: &str| {
            shell(line).and_then(|output| {
                ui::say(format!("\n{}\n{}", paint(DIM, &format!("$ {line}")), ui::clean(&output)))
            })
        };

        fs_err::create_dir_all(root.join(board::FOLDER))?;
        let files = [
            ("tally.sh", include_str!("../../demo/tally.sh")),
            ("test.sh", include_str!("../../demo/test.sh")),
            (".cards/agent.sh", include_str!("../../demo/agent.sh")),
            (".cards/providers.json", PROVIDERS),
        ];
        files.iter().try_for_each(|(name, text)| fs_err::write(root.join(name), text))?;
        fs_err::set_permissions(root.join(".cards/agent.sh"), PermissionsExt::from_mode(0o755))?;
        let (board, _) = Board::init(&root.join(board::FOLDER), CONFIG)?;
        shell(
            "git init -q -b main && git add . && git -c user.name=bop -c user.email=bop@localhost commit -qm 'Start tally'",
        )?;
        board.deal(backlog::drafts(&board, include_str!("../../demo/cards.yaml"))?)?;

        if !app.json {
            ui::say(format!("{}\n{INTRODUCTION}", paint(BOLD, "bop demo")))?;
            show("sh test.sh || true")?;
            ui::say(format!("\n{}", paint(DIM, "$ bop run")))?;
        }
        // Its status is 1, for the card that is refused. The board says whether all went as it should.
        command(&machine()?.program).arg("run").args(app.json.then_some("--json")).status()?;
        ensure!(!interrupted.load(Ordering::Relaxed), "the demo was interrupted");
        for (id, expected) in
            [("fix-sum", State::Merged), ("add-max", State::Merged), ("faster-sum", State::Failed)]
        {
            let state = job::live_card(&board, id)?.state;
            ensure!(
                state == expected,
                "the demo went wrong: {id} is {state}, not {expected}; `bop demo --keep` leaves the evidence"
            );
        }
        if app.json {
            return Ok(());
        }
        show("git log --format='%h %s' main")?;
        show("sh test.sh")?;
        ui::say("\nTwo cards merged, and the one that would have broken main was rightly refused.")?;
        ui::say(match self.keep {
            true => format!("The repository is in {}.", root.display()),
            false => "With a real agent, in your own repository: bop run \"what you want done\"".into(),
        })
    }
}

/// A command that knows nothing of the user's own git settings, board or home, and leaves nothing there.
fn in_scratch(home: &Path, root: &Path, program: &Path) -> Command {
    let mut command = process::in_foreground(program);
    for variable in LOCATION_VARIABLES.iter().chain(&[
        "BOP_CARDS_DIR",
        "OPENLINEAGE_URL",
        "XDG_CACHE_HOME",
        "XDG_CONFIG_HOME",
        "GIT_CONFIG_GLOBAL",
    ]) {
        command.env_remove(variable);
    }
    command.current_dir(root).env("HOME", home).env("GIT_CONFIG_NOSYSTEM", "1");
    command
}
