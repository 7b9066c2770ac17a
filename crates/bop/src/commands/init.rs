mod project;

use std::path::PathBuf;
use std::{env, iter, path};

use anyhow::Result;
use bop_core::board::{self, Board};
use bop_core::format::config::Config;
use bop_core::repo::git::{self, Git};
use bop_core::repo::{self, Location};
use serde_json::json;

use crate::ui::{self, BOLD, DIM, YELLOW, paint};
use crate::{App, adapter};
use project::{Proposal, propose};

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
        let proposal = propose(&at.root, &Git::at(&at.git_dir, &at.root).paths(&listing)?);
        proposal.warnings.iter().for_each(ui::warn);
        config(&proposal, &target)
    };
    let (board, written) = Board::init(&dir, &config)?;
    at.exclude_cards(&board)?;
    Ok((board, written))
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

fn config(Proposal { setup, checks, protected, .. }: &Proposal, target: &str) -> String {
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
        include_str!("init/config.toml.in"),
        target = json!(target),
        providers = providers,
        workers = defaults.max_workers,
        timeout = defaults.timeout_seconds,
        checks = list(checks),
        protected = list(protected),
        setup = list(setup),
        keep = list(&defaults.workspace.keep),
    )
}
