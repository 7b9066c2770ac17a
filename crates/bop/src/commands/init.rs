use std::path::{Path, PathBuf};
use std::{env, iter, path};

use anyhow::Result;
use bop_core::board::{self, Board};
use bop_core::disk::{self, MIB};
use bop_core::format::config::Config;
use bop_core::repo::git::{self, Git};
use bop_core::repo::{self, Location};
use serde_json::{Value, json};

use crate::ui::{self, BOLD, DIM, YELLOW, paint};
use crate::{App, adapter};

/// Make a board in this repository, with settings to suit it
///
/// Writes the default stages, templates and settings to .cards/ for you to edit. It never overwrites a file.
#[derive(clap::Args)]
pub struct Args {}

impl Args {
    pub fn run(self, app: &App) -> Result<()> {
        let (board, written) = create(app)?;
        if app.json {
            return ui::json(
                &json!({ "board": board.dir(), "written": written, "config": board.settings()?.config }),
            );
        }
        if written.is_empty() {
            return ui::say(format!(
                "The board in {} is complete; nothing was written.",
                paint(BOLD, &board.dir().to_string_lossy())
            ));
        }
        describe(&board)?;
        ui::say(match agents(&board.settings()?.config).is_empty() {
            true => "\nNext: install an agent; `bop doctor` says how",
            false => "\nNext: bop run \"what you want done\"",
        })
    }
}

/// Returns the board, and the files that were written.
pub fn create(app: &App) -> Result<(Board, Vec<PathBuf>)> {
    repo::check_git()?;
    let here = env::current_dir()?;
    let named = app.cards_dir.as_ref().map(path::absolute).transpose()?;
    let at = named
        .as_ref()
        .and_then(|dir| Location::find(dir.parent()?).ok())
        .map_or_else(|| Location::find(&here), Ok)?;
    let found =
        Board::find(&here)?.map(|board| board.dir().to_owned()).filter(|dir| dir.starts_with(&at.root));
    let dir = named.or(found).unwrap_or(at.root.join(board::FOLDER));
    let config = if dir.join("config.toml").exists() {
        String::new()
    } else {
        let target = at.first_target(&dir)?;
        let listing = ["ls-tree", "-r", "-z", "--name-only", &git::branch_ref(&target)];
        config(&propose(&at.root, &Git::at(&at.git_dir, &at.root).paths(&listing)?), &target)
    };
    Board::init(&dir, &config)
}

pub fn describe(board: &Board) -> Result<()> {
    let config = board.settings()?.config;
    let row = |name: &str, values: &[String], none: &str| {
        vec![
            (DIM, name.to_owned()),
            if values.is_empty() { (YELLOW, none.to_owned()) } else { (ui::PLAIN, values.join(", ")) },
        ]
    };
    let mut rows = vec![
        row("lands on", config.target_branch.as_slice(), "the branch that is checked out"),
        row(
            "checks",
            &config.gate.checks,
            "none found, so jobs land unchecked; add your test command to gate.checks",
        ),
        row("agents", &agents(&config), "none found; install one, such as claude or codex"),
    ];
    rows.push(row("git hooks", &["not run, as the checks take their place".into()], ""));
    let optional = [("set-up", &config.workspace.setup), ("protected", &config.gate.protected)];
    // A line for each, as commands have commas of their own.
    for (name, values) in optional {
        let names = iter::once(name).chain(iter::repeat(""));
        rows.extend(names.zip(values.chunks(1)).map(|(name, value)| row(name, value, "")));
    }
    ui::say(format!(
        "Made a board. Its settings are in {}:",
        paint(BOLD, &board.dir().join("config.toml").to_string_lossy())
    ))?;
    ui::say(ui::columns("  ", &rows))
}

/// The agents that the settings name or, if they name none, those that are installed.
fn agents(config: &Config) -> Vec<String> {
    match config.default_providers == Config::default().default_providers {
        true => installed_agents(),
        false => config.default_providers.clone(),
    }
}

fn installed_agents() -> Vec<String> {
    let is_installed = |name: &String| {
        // ollama-local talks to a server, and needs no program of its own.
        let program =
            adapter::BUILTINS.iter().find(|builtin| builtin.name == name).and_then(|builtin| builtin.program);
        which::which(program.unwrap_or("ollama")).is_ok()
    };
    Config::default().default_providers.into_iter().filter(is_installed).collect()
}

/// The commands with which a project is readied and tested, and the files that define those.
#[derive(Default)]
struct Proposal {
    setup: Vec<String>,
    checks: Vec<String>,
    protected: Vec<String>,
}

fn propose(root: &Path, tracked: &[PathBuf]) -> Proposal {
    let has = |name: &str| root.join(name).exists();
    // A manifest that cannot be read proposes nothing.
    let read = |name: &str| disk::read_text(&root.join(name), MIB).unwrap_or_default().unwrap_or_default();
    let mut proposal = Proposal::default();
    let Proposal { setup, checks, protected } = &mut proposal;

    if has("package.json") {
        let locks =
            [("pnpm-lock.yaml", "pnpm"), ("yarn.lock", "yarn"), ("bun.lock", "bun"), ("bun.lockb", "bun")];
        let manager = locks.iter().find(|(lock, _)| has(lock)).map_or("npm", |(_, manager)| manager);
        setup.push(format!("{manager} install"));
        let manifest: Value = serde_json::from_str(&read("package.json")).unwrap_or_default();
        if manifest["scripts"]["test"].as_str().is_some_and(|script| !script.contains("no test specified")) {
            checks.push(if manager == "bun" { "bun run test".into() } else { format!("{manager} test") });
        }
    }
    // pytest fails where it finds no test, and that would hold up every job.
    let has_python_tests = tracked
        .iter()
        .filter_map(|file| file.file_name()?.to_str()?.strip_suffix(".py"))
        .any(|name| name.starts_with("test_") || name.ends_with("_test"));
    if has("uv.lock") {
        setup.push("uv sync".into());
        checks.extend(has_python_tests.then(|| "uv run --with pytest pytest".into()));
    } else if ["pyproject.toml", "setup.py", "requirements.txt", "pytest.ini"].into_iter().any(has) {
        let package = (has("setup.py")
            || ["[project]", "[build-system]"].iter().any(|table| read("pyproject.toml").contains(table)))
        .then(|| {
            // pip passes over an extra that the project does not have.
            let extras = read("pyproject.toml").contains("optional-dependencies")
                || ["setup.py", "setup.cfg"].iter().any(|name| read(name).contains("extras_require"));
            if extras { " -e '.[dev,test,tests,testing]'" } else { " -e ." }.into()
        });
        let lists = [
            "requirements.txt",
            "requirements-dev.txt",
            "requirements-test.txt",
            "dev-requirements.txt",
            "test-requirements.txt",
        ]
        .into_iter()
        .filter(|list| has(list))
        .map(|list| format!(" -r {list}"));
        setup.push("test -x .venv/bin/pip || python3 -m venv .venv".into());
        setup.push(format!(
            ".venv/bin/pip install --quiet pytest{}",
            package.into_iter().chain(lists).collect::<String>()
        ));
        checks.extend(has_python_tests.then(|| ".venv/bin/python -m pytest".into()));
    }
    let by_manifest = [
        (
            "Cargo.toml",
            if read("Cargo.toml").contains("[workspace") { "cargo test --workspace" } else { "cargo test" },
        ),
        ("go.mod", "go test ./..."),
        ("pom.xml", "mvn --batch-mode test"),
        ("gradlew", "./gradlew test"),
    ];
    checks
        .extend(by_manifest.iter().filter(|(manifest, _)| has(manifest)).map(|(_, check)| check.to_string()));

    let scripts: Vec<_> =
        ["test.sh", "check.sh", "run_tests.sh", "scripts/test.sh", "scripts/check.sh", "script/test"]
            .into_iter()
            .filter(|script| has(script))
            .collect();
    if checks.is_empty() {
        if let Some(target) = ["test", "check"]
            .iter()
            .find(|target| read("Makefile").lines().any(|line| line.starts_with(&format!("{target}:"))))
        {
            checks.push(format!("make {target}"));
            protected.push("/Makefile".into());
        } else if let Some(script) = scripts.first() {
            checks.push(if which::which(root.join(script)).is_ok() {
                format!("./{script}")
            } else {
                format!("sh {script}")
            });
        }
    }
    protected.extend(scripts.iter().map(|script| format!("/{script}")));
    // Workflows run with the forge's secrets, so a first one needs approval too.
    protected.push("/.github/workflows/".into());
    let ci = [".ci/", ".circleci/", ".gitlab-ci.yml", ".buildkite/", "Jenkinsfile", "azure-pipelines.yml"];
    protected.extend(ci.into_iter().filter(|path| has(path)).map(|path| format!("/{path}")));
    proposal
}

fn config(Proposal { setup, checks, protected }: &Proposal, target: &str) -> String {
    // A JSON string is a TOML string too.
    let list = |items: &[String]| {
        format!("[{}]", items.iter().map(|item| json!(item).to_string()).collect::<Vec<_>>().join(", "))
    };
    let defaults = Config::default();
    let providers = match installed_agents() {
        found if found.is_empty() => format!("# default_providers = {}", list(&defaults.default_providers)),
        found => format!("default_providers = {}", list(&found)),
    };
    format!(
        r#"target_branch = {target}
max_workers = {workers}
# For each run of an agent, and for each check.
timeout_seconds = {timeout}
# Tried in order, for a card that names no provider.
{providers}
# No new run starts once the day's runs have cost this many US dollars.
# max_cost_per_day = 50.0
# Gets the event as JSON on stdin when a job merges, fails or needs you.
# notify = "cat >> ~/bop-events.jsonl"

[gate]
# Must pass on the merged result before any job lands. They take the place of git hooks, which do not run.
checks = {checks}
# A job that changes these paths waits for `bop approve`.
protected = {protected}

[workspace]
# Readies a workspace, before each run and each round of checks.
setup = {setup}
# Stays in a workspace from one card to the next.
keep = {keep}

[sandbox]
enabled = true
# More folders that agents and checks may write to.
writable = []
# Hidden paths and variables that they may see, such as "~/.ssh" or "GH_TOKEN".
expose = []
"#,
        target = json!(target),
        workers = defaults.max_workers,
        timeout = defaults.timeout_seconds,
        checks = list(checks),
        protected = list(protected),
        setup = list(setup),
        keep = list(&defaults.workspace.keep),
    )
}
