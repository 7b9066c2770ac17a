//! What keeps cards from moving, on this machine and on a board, and how to put it right.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};
use bop_core::board::index::Index;
use bop_core::board::service::Service;
use bop_core::board::{Board, Settings, State};
use bop_core::confinement::Confinement;
use bop_core::disk::{self, KIB};
use bop_core::dispatch::providers::Adapter;
use bop_core::dispatch::rests::{CLUSTER, Rests};
use bop_core::dispatch::{cluster, lease};
use bop_core::factory::Factory;
use bop_core::format::config::Executor;
use bop_core::repo;
use serde::{Deserialize, Serialize};

use crate::{adapter, collector, machine};

/// git holds a lock for moments, so one that is this old was left by a process that died.
const STALE_GIT_LOCK: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    /// An agent that is not there, which matters only if no other is.
    Absent,
    Warning,
    Error,
}

#[derive(Serialize, Deserialize)]
pub struct Finding {
    pub check: String,
    pub level: Level,
    pub detail: String,
    pub fix: Option<String>,
}

impl Level {
    /// bop's messages give the cause, a semicolon, and then what to do.
    pub fn of(self, check: &str, message: impl Display) -> Finding {
        let message = format!("{message:#}");
        let (detail, fix) =
            message.split_once("; ").map_or((&*message, None), |(detail, fix)| (detail, Some(fix)));
        Finding { check: check.into(), level: self, detail: detail.into(), fix: fix.map(String::from) }
    }

    /// A finding of this level if `result` is an error.
    fn unless(self, check: &str, result: Result<impl Display>, fix: &str) -> Finding {
        result.map_or_else(|error| self.of(check, error).or_fix(fix), |detail| Level::Ok.of(check, detail))
    }
}

impl Finding {
    /// For a message that does not say what to do.
    pub fn or_fix(self, fix: &str) -> Self {
        Self { fix: self.fix.or(Some(fix.into())), ..self }
    }
}

pub fn examine(board: Option<Board>) -> Result<Vec<Finding>> {
    let git = repo::check_git().map(|()| "recent enough");
    let mut findings = vec![Level::Error.unless("git", git, "install a current git")];
    let (mut settings, mut factory) = (Some(Settings::default()), None);
    if let Some(board) = board {
        findings.extend(examine_cards(&board)?);
        let read = board.settings();
        settings = read.as_ref().ok().cloned();
        findings.push(Level::Error.unless("settings", read.map(|_| "readable"), "correct the file"));
        if let Some(settings) = &settings {
            for warning in &settings.warnings {
                findings.push(Level::Warning.of("settings", warning).or_fix("remove or correct it"));
            }
            let target = Factory::open(&board, &machine()?).map(|it| factory.insert(it).repo.target.clone());
            let fix = "keep the board in a git repository with a commit";
            findings.push(Level::Error.unless("target", target, fix));
        }
        findings.extend(examine_collector(&board)?);
    } else {
        let message = "there is none here or above; run `bop init` in your repository";
        findings.push(Level::Warning.of("board", message));
    }
    findings.extend(factory.iter().flat_map(examine_factory));
    let confinement = factory.as_ref().map(|factory| factory.confinement.clone());
    let is_wanted = settings.as_ref().is_none_or(|settings| settings.config.sandbox.enabled);
    findings.push(match confinement.unwrap_or_else(|| Confinement::probe(is_wanted)) {
        Confinement::Bubblewrap(_) => Level::Ok.of("confinement", "bubblewrap works"),
        Confinement::SandboxExec => Level::Ok.of("confinement", "sandbox-exec works"),
        Confinement::Off => Level::Warning.of(
            "confinement",
            "off, so agents can write wherever you can; remove `enabled = false` under `[sandbox]`",
        ),
        Confinement::Missing(advice) => Level::Error.of("confinement", &advice),
    });
    findings.extend(match (&factory, &settings) {
        (Some(factory), _) if factory.settings.config.executor == Executor::Kubernetes => {
            examine_cluster(factory)?
        }
        (_, Some(settings)) => examine_agents(settings, factory.as_ref())?,
        (_, None) => vec![Level::Warning.of("agents", "not checked; correct the settings first")],
    });
    Ok(findings)
}

/// The cards that are not merged, and the services' locks.
fn examine_cards(board: &Board) -> Result<Vec<Finding>> {
    let index = Index::read(board)?;
    let mut findings = vec![Level::Ok.of("board", board.dir().display())];
    for card in index.all() {
        let (id, dir) = (&card.id, card.dir.display());
        if let Some(problem) = &card.problem {
            findings
                .push(Level::Error.of("card", problem).or_fix("correct the file, which bop leaves as it is"));
        } else if index.with_id(id).count() > 1 {
            let message = format!("{dir} shares its id with another card; give it one of its own");
            findings.push(Level::Error.of("card", message));
        } else if card.state == State::Running && lease::live(card)?.is_none() {
            let message = format!("the runner of {id} is gone; `bop run` saves its work and starts it again");
            findings.push(Level::Warning.of("card", message));
        }
    }
    findings.extend(board.strays()?.iter().map(|stray| Level::Warning.of("card", stray)));
    for service in Service::ALL {
        if let Some(owner) = service.owner(board)? {
            findings.push(Level::Ok.of("lock", format!("the {service} is running (pid {})", owner.pid)));
        } else if service.lock_dir(board).exists() {
            let message = format!("the {service} died and left a stale lock; `bop run` reclaims it");
            findings.push(Level::Warning.of("lock", message));
        }
    }
    Ok(findings)
}

fn examine_factory(factory: &Factory) -> Vec<Finding> {
    let checks = &factory.settings.config.gate.checks;
    let mut findings = vec![match checks.is_empty() {
        true => Level::Warning.of("checks", "none, so a card without its own lands unchecked; add your test command to `checks` under `[gate]`"),
        false => Finding { detail: checks.join(", "), ..Level::Ok.of("checks", "") },
    }];
    findings.extend(factory.full_disk().map(|full| Level::Error.of("disk", full)));
    for name in ["index.lock".to_owned(), format!("refs/heads/{}.lock", factory.repo.target)] {
        let lock = factory.repo.at.git_dir.join(name);
        if lock.metadata().is_ok_and(|lock| disk::is_older(&lock, STALE_GIT_LOCK)) {
            let message = format!("{} is stale; if no git is running, delete it", lock.display());
            findings.push(Level::Error.of("lock", message));
        }
    }
    let rests = Rests::read(&factory.board);
    // The cluster is tried afresh.
    let resting = rests.current().filter(|rest| !rest.covers(CLUSTER));
    findings.extend(resting.map(|rest| Level::Warning.of(&rest.provider, rest.describe())));
    findings
}

fn examine_collector(board: &Board) -> Result<Option<Finding>> {
    let complaint = disk::read_tail(&board.state_path(collector::LOG), 0, KIB)?.unwrap_or_default();
    let works = || match (collector::endpoint()?, complaint.lines().last()) {
        (_, Some(complaint)) if !collector::is_up_to_date(board)? => bail!("{complaint}"),
        _ => Ok("events go to OPENLINEAGE_URL"),
    };
    Ok(collector::url().map(|_| Level::Warning.unless("lineage", works(), "run `bop events --send`")))
}

/// The cluster, and which of the default providers its image has.
fn examine_cluster(factory: &Factory) -> Result<Vec<Finding>> {
    let (machine, Settings { config, providers, .. }) = (machine()?, &factory.settings);
    let program = |name: &String| match providers.providers.get(name).and_then(|entry| entry.command.as_ref())
    {
        Some(command) if command.is_relative() && factory.repo.at.root.join(command).is_file() => Some("bop"),
        Some(command) => command.to_str(),
        None => machine.builtin(name).map(|builtin| builtin.program.unwrap_or("bop")),
    };
    let programs = Vec::from_iter(config.default_providers.iter().filter_map(program).chain(["git"]));
    let found = match cluster::examine(factory, &programs) {
        Ok(found) => found,
        Err(error) => {
            let fix = "see to the image, the Secret and your role, which `[kubernetes]` in config.toml names";
            let finding = Level::Error.of("kubernetes", "").or_fix(fix);
            return Ok(vec![Finding { detail: format!("{error:#}"), ..finding }]);
        }
    };
    let has = |program: &str| found.iter().any(|it| it == program);
    let agents = Vec::from_iter(
        config.default_providers.iter().filter(|name| program(name).is_some_and(has)).cloned(),
    );
    Ok(vec![if !has("git") {
        Level::Error.of("kubernetes", "the image has no git; add it")
    } else if agents.is_empty() {
        Level::Error.of("kubernetes", "the image has none of `default_providers`; add one, or name another")
    } else {
        Level::Ok.of("kubernetes", format!("a pod starts, and has {}", agents.join(", ")))
    }])
}

/// The default providers, the user's own, and any other that is installed.
fn examine_agents(settings: &Settings, factory: Option<&Factory>) -> Result<Vec<Finding>> {
    let (machine, defaults, own) =
        (machine()?, &settings.config.default_providers, &settings.providers.providers);
    let installed = machine
        .builtins
        .iter()
        .filter(|builtin| builtin.program.is_some_and(|name| which::which(name).is_ok()));
    let names = BTreeSet::from_iter(
        defaults.iter().chain(own.keys()).map(String::as_str).chain(installed.map(|builtin| builtin.name)),
    );
    let examine = |name: &str| {
        let entry = own.get(name).cloned().unwrap_or_default();
        match factory {
            _ if entry.command.is_none() && machine.builtin(name).is_some() => {
                match adapter::examine(name, &entry.env) {
                    Ok(adapter::Health::Ready(detail)) => Level::Ok.of(name, detail),
                    Ok(adapter::Health::Absent(advice)) => Level::Absent.of(name, &advice),
                    Err(error) => Level::Warning.of(name, error).or_fix("install it again"),
                }
            }
            Some(factory) => match Adapter::resolve(factory, name, None) {
                Ok(_) => Level::Ok.of(name, "its command is there"),
                Err(why) => Level::Error.of(name, why.reason).or_fix("correct config.toml or providers.json"),
            },
            None => Level::Warning.of(name, "not checked; fix the errors above first"),
        }
    };
    // Some take a second to say whether they are logged in.
    let mut findings: Vec<_> = thread::scope(|scope| {
        let checks = Vec::from_iter(names.iter().map(|name| scope.spawn(|| examine(name))));
        checks.into_iter().map(|check| check.join().expect("a check does not panic")).collect()
    });
    let can_run = |agent: &Finding| matches!(agent.level, Level::Ok | Level::Warning);
    if !findings.iter().any(|agent| defaults.contains(&agent.check) && can_run(agent)) {
        let message = "none of `default_providers` can run; install one, or name yours in config.toml";
        findings.push(Level::Error.of("agents", message));
    }
    Ok(findings)
}
