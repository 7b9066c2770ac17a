//! The user's repository: where it is, what its target branch is, and what bop must know of its settings.

pub mod checkout;
pub mod git;
mod jj;
pub mod objects;

use std::collections::BTreeMap;
use std::env;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use self::git::{Git, Oid};
use crate::board::Board;
use crate::disk::{self};
use crate::format::config::Config;

/// The trailer that ties a commit on the target to its job.
pub const TRAILER: &str = "Bop-Card";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Location {
    /// The top of the user's checkout.
    pub root: PathBuf,
    /// The folder with the objects and refs, which linked worktrees share.
    pub git_dir: PathBuf,
    pub jj: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Repo {
    pub at: Location,
    pub target: String,
    pub upstream: Option<String>,
    pub signs: bool,
    /// The settings that a workspace needs, so that git behaves there as in the user's checkout.
    pub shared_settings: BTreeMap<String, String>,
}

impl Location {
    /// The repository that `folder` is in.
    pub fn find(folder: &Path) -> Result<Self> {
        let nearest =
            folder.ancestors().find(|folder| folder.join(".git").exists() || folder.join(".jj").is_dir());
        let jj = nearest.is_some_and(|root| root.join(".jj").is_dir());
        if let Some(root) = nearest.filter(|root| !root.join(".git").exists()) {
            return Ok(Self { root: root.to_owned(), git_dir: jj::git_dir(root)?, jj });
        }
        ensure!(
            nearest.is_some(),
            "{} is not in a git repository; run `git init` there and make a commit",
            folder.display()
        );
        let git = Git::discover(folder);
        let found =
            git.run(&["rev-parse", "--path-format=absolute", "--show-toplevel", "--git-common-dir"])?;
        let (root, git_dir) = found.split_once('\n').context("git does not say where the repository is")?;
        Ok(Self { root: root.into(), git_dir: git_dir.into(), jj })
    }

    /// The repository that a board works on: the one that it is in, or else the one it was first used from.
    fn of(board: &Board) -> Result<Self> {
        let around = Self::find(board.dir().parent().unwrap_or(board.dir()));
        if around.is_ok() {
            return around;
        }
        if let Some(root) = disk::read_json::<PathBuf>(&board.state_path("repository.json"))? {
            return Self::find(&root);
        }
        let Ok(here) = Self::find(&env::current_dir()?) else { return around };
        disk::write(&board.prepare_state("repository.json")?, disk::json(&here.root)?)?;
        Ok(here)
    }

    /// The target for a board in `dir` that has no settings yet: the one that it has been using, or else the
    /// branch that the user is on.
    pub fn first_target(&self, dir: &Path) -> Result<String> {
        let used =
            dir.is_dir().then(|| disk::read_json(&Board::at(dir)?.state_path("target.json"))).transpose()?;
        let target = used.flatten().map_or_else(|| self.current_branch(), Ok)?;
        let repo =
            Repo { at: self.clone(), target, upstream: None, signs: false, shared_settings: BTreeMap::new() };
        repo.refresh()?;
        repo.tip(&repo.git()).map(|_| repo.target)
    }

    /// Repeats the board's `.gitignore` in `info/exclude`. That file is not on every branch, and without it
    /// `git clean` or `git add` would take the cards.
    pub fn exclude_cards(&self, board: &Board) -> Result<()> {
        let Ok(within) = board.dir().strip_prefix(&self.root) else { return Ok(()) };
        let place = format!("/{}/", git::literal_pattern(within));
        let rules = String::from_iter(
            board.ignore_patterns()?.iter().map(|pattern| pattern.replacen('/', &place, 1) + "\n"),
        );
        let path = self.git_dir.join("info/exclude");
        if !String::from_utf8_lossy(&disk::if_found(fs_err::read(&path))?.unwrap_or_default())
            .contains(&rules)
        {
            disk::make_dir(&self.git_dir.join("info"))?;
            write!(disk::append_to(&path)?, "\n# bop's cards stay out of git on every branch.\n{rules}")?;
        }
        Ok(())
    }

    fn current_branch(&self) -> Result<String> {
        let branch = if self.jj {
            jj::nearest_bookmark(&self.root)?
        } else {
            Git::discover(&self.root).run(&["branch", "--show-current"])?
        };
        ensure!(
            !branch.is_empty(),
            "no branch is checked out; switch to one, or set `target_branch` in config.toml"
        );
        Ok(branch)
    }
}

impl Repo {
    pub fn open(board: &Board, config: &Config) -> Result<Self> {
        let at = Location::of(board)?;
        let remembered = disk::read_json::<String>(&board.state_path("target.json"))?;
        let (target, first_use) = match config.target_branch.clone().or(remembered) {
            Some(target) => (target, false),
            None => (at.current_branch()?, true),
        };
        let listed = Git::discover(&at.root);
        let listed = if at.jj { Git::at(&at.git_dir, &at.root) } else { listed }
            .feed(&["config", "--list", "-z"], &[])?;
        let listed = String::from_utf8_lossy(&listed);
        let mut settings: BTreeMap<_, _> =
            (listed.split('\0').map(|entry| entry.split_once('\n').unwrap_or((entry, "true"))))
                .map(|(key, value)| (key.to_owned(), value.to_owned()))
                .collect();
        let signs = settings
            .get("commit.gpgsign")
            .is_some_and(|value| !["false", "no", "off", "0", ""].contains(&&*value.to_lowercase()));
        for (key, fallback) in [("user.name", "bop"), ("user.email", "bop@localhost")] {
            if settings.get(key).is_none_or(String::is_empty) {
                let own = if at.jj { jj::setting(&at.root, key)? } else { None };
                let own = own.or(env::var("EMAIL").ok().filter(|_| key == "user.email"));
                settings.insert(key.into(), own.unwrap_or(fallback.into()));
            }
        }
        settings.retain(|key, _| is_shared(key));
        let repo =
            Self { at, target, upstream: config.gate.upstream.clone(), signs, shared_settings: settings };
        repo.refresh()?;
        repo.tip(&repo.git())?;
        if first_use {
            disk::write(&board.prepare_state("target.json")?, disk::json(&repo.target)?)?;
        }
        Ok(repo)
    }

    pub fn git(&self) -> Git {
        Git::at(&self.at.git_dir, &self.at.root).with_settings(self.identity())
    }

    pub fn identity(&self) -> impl Iterator<Item = String> {
        ["user.name", "user.email"]
            .into_iter()
            .filter_map(|key| Some(format!("{key}={}", self.shared_settings.get(key)?)))
    }

    /// Brings git's refs and Jujutsu's into step. Jujutsu keeps its own, and tells git only now and then.
    pub fn refresh(&self) -> Result<()> {
        if self.at.jj { jj::exchange_refs(&self.at.root) } else { Ok(()) }
    }

    /// The upstream's commit, if there is an upstream.
    pub fn upstream_tip(&self, git: &Git) -> Result<Option<Oid>> {
        let Some(upstream) = &self.upstream else { return Ok(None) };
        let tip = git.lookup(&format!("{upstream}^{{commit}}"))?;
        tip.with_context(|| format!("gate.upstream is {upstream:?}, which git does not know; fetch it"))
            .map(Some)
    }

    /// The target's commit. A target that follows an upstream starts there.
    pub fn tip(&self, git: &Git) -> Result<Oid> {
        if let Some(tip) =
            git.branch(&self.target)?.map_or_else(|| self.upstream_tip(git), |tip| Ok(Some(tip)))?
        {
            return Ok(tip);
        }
        if git.branches("")?.is_empty() {
            bail!("the repository in {} has no commit yet; make a first one", self.at.root.display());
        }
        bail!(
            "the target branch {:?} does not exist; create it, or set `target_branch` in config.toml",
            self.target
        )
    }

    pub fn has_on_target(&self, git: &Git, commit: &str) -> Result<bool> {
        git.lookup(commit)?.map_or(Ok(false), |commit| git.contains(&self.tip(git)?, &commit))
    }

    /// The commit after `since` with which `job` landed on the target.
    pub fn landing_of(&self, git: &Git, job: &str, since: Option<&str>) -> Result<Option<Oid>> {
        let (range, trailer) = (
            since.map_or(String::new(), |since| format!("{since}..")) + &self.tip(git)?,
            format!("{TRAILER}: {job}"),
        );
        let format = format!("--format=%H%n%(trailers:key={TRAILER})");
        let found = git.run(&[
            "log",
            "-z",
            "--no-show-signature",
            &format,
            "--fixed-strings",
            "--grep",
            &trailer,
            &range,
            "--",
        ])?;
        let exact = found.split('\0').find(|entry| entry.lines().any(|line| line == trailer));
        Ok(exact.and_then(|entry| entry.lines().next()).map(String::from))
    }
}

/// Identity and content conversion are shared. Remotes and credentials are not.
fn is_shared(key: &str) -> bool {
    let named =
        ["user.name", "user.email", "core.autocrlf", "core.eol", "core.ignorecase", "core.precomposeunicode"];
    named.contains(&key)
        || key.starts_with("filter.")
        || (key.starts_with("submodule.") && key.ends_with(".active"))
}

/// Refuses a git that lacks what bop uses.
pub fn check_git() -> Result<()> {
    let printed = Git::discover(Path::new("/")).run(&["version"]).context("bop needs git on PATH")?;
    let mut numbers = printed.split([' ', '.']).filter_map(|part| part.parse().ok());
    let (major, minor) = git::MIN_VERSION;
    ensure!(
        numbers.next().zip(numbers.next()) >= Some((major, minor)),
        "bop needs git {major}.{minor} or later, and this is {printed}"
    );
    Ok(())
}
