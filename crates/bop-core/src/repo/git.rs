//! The one place that starts git.

use std::cell::{Cell, OnceCell};
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::objects::Objects;
use crate::format::names;
use crate::process;

/// `merge-tree --write-tree` came with this release.
pub const MIN_VERSION: (u32, u32) = (2, 38);

/// Long enough for a first checkout of a large repository.
pub(super) const TIME_LIMIT: Duration = Duration::from_secs(600);
/// A signer that takes longer is waiting for a passphrase or a touch that nobody will give.
const SIGNING_LIMIT: Duration = Duration::from_secs(20);

/// Variables with which a caller, such as a git hook, would point git at another repository.
pub const LOCATION_VARIABLES: [&str; 9] = [
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_COMMON_DIR",
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
    "GIT_NAMESPACE",
    "GIT_PREFIX",
    "GIT_QUARANTINE_PATH",
];

/// An object's name, in hexadecimal.
pub type Oid = String;

pub enum Merge {
    Clean(Oid),
    /// The tree holds conflict markers.
    Conflicted(Oid, Vec<String>),
}

/// One file that differs between two trees. A side that lacks the file has no object.
#[derive(Clone, Debug)]
pub struct Change {
    pub path: PathBuf,
    pub old: Option<Oid>,
    pub new: Option<Oid>,
    /// On either side.
    pub is_submodule: bool,
    pub becomes_submodule: bool,
}

/// git, aimed at one repository and one working tree.
#[derive(Clone)]
pub struct Git {
    tree: PathBuf,
    git_dir: Option<PathBuf>,
    index: Option<PathBuf>,
    settings: Vec<String>,
    /// Clones share these.
    objects: Rc<OnceCell<Objects>>,
    people: Rc<Cell<Option<(Instant, String)>>>,
}

impl Git {
    /// In whatever repository `folder` belongs to.
    pub fn discover(folder: &Path) -> Self {
        Self {
            tree: folder.to_owned(),
            git_dir: None,
            index: None,
            settings: Vec::new(),
            objects: Rc::default(),
            people: Rc::default(),
        }
    }

    pub fn at(git_dir: &Path, tree: &Path) -> Self {
        Self { git_dir: Some(git_dir.to_owned()), ..Self::discover(tree) }
    }

    /// The folder with the objects and refs.
    pub fn dir(&self) -> &Path {
        self.git_dir.as_ref().expect("only a git that was aimed `at` a repository is asked")
    }

    /// The same repository, with another working tree.
    pub fn in_tree(&self, tree: &Path) -> Self {
        Self { tree: tree.to_owned(), ..self.clone() }
    }

    pub fn with_index(self, index: &Path) -> Self {
        Self { index: Some(index.to_owned()), ..self }
    }

    /// Overrides settings, each given as `key=value`.
    pub fn with_settings(mut self, settings: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.settings.extend(settings.into_iter().map(Into::into));
        self
    }

    pub fn command<S: AsRef<OsStr>>(&self, args: &[S]) -> Command {
        let mut git = process::command("git");
        for variable in LOCATION_VARIABLES {
            git.env_remove(variable);
        }
        git.current_dir(&self.tree).envs(self.index.iter().map(|index| ("GIT_INDEX_FILE", index)));
        if let Some(git_dir) = &self.git_dir {
            git.env("GIT_DIR", git_dir).env("GIT_WORK_TREE", &self.tree);
        }
        git.envs([("LC_ALL", "C"), ("GIT_TERMINAL_PROMPT", "0"), ("GIT_LITERAL_PATHSPECS", "1")]);
        // As in bop's own reading, an object is what its name says.
        git.env("GIT_NO_REPLACE_OBJECTS", "1");
        // Looking must not take the lock on the user's index.
        git.env("GIT_OPTIONAL_LOCKS", "0");
        let always = [
            // The checks take the place of hooks.
            "core.hooksPath=/dev/null",
            "core.fsmonitor=false",
            "submodule.recurse=false",
            "core.quotePath=false",
            // By default git syncs neither loose objects nor refs.
            "core.fsync=objects,reference",
        ];
        for setting in always.into_iter().chain(self.settings.iter().map(String::as_str)) {
            git.args(["-c", setting]);
        }
        git.args(args);
        git
    }

    /// Runs git to its end, whatever its status.
    pub fn attempt<S: AsRef<OsStr>>(&self, args: &[S], input: &[u8]) -> Result<Output> {
        finish(self.command(args).stdin(Stdio::piped()).stdout(Stdio::piped()), input)
    }

    /// Runs git with `input`, and returns what it printed.
    pub fn feed<S: AsRef<OsStr>>(&self, args: &[S], input: &[u8]) -> Result<Vec<u8>> {
        succeeded(&args[0], self.attempt(args, input)?)
    }

    /// Runs git, and returns what it printed without the last newline.
    pub fn run<S: AsRef<OsStr>>(&self, args: &[S]) -> Result<String> {
        self.feed(args, &[]).map(process::as_text)
    }

    /// Runs a command that prints paths, each ended by a NUL.
    pub fn paths<S: AsRef<OsStr>>(&self, args: &[S]) -> Result<Vec<PathBuf>> {
        Ok(fields(&self.feed(args, &[])?).map(path).collect())
    }

    /// Runs a command that reads paths, each ended by a NUL.
    pub fn feed_paths(&self, args: &[&str], paths: &[impl AsRef<Path>]) -> Result<Vec<u8>> {
        let input: Vec<_> =
            paths.iter().flat_map(|path| [path.as_ref().as_os_str().as_bytes(), b"\0"].concat()).collect();
        if paths.is_empty() { Ok(Vec::new()) } else { self.feed(args, &input) }
    }

    pub fn objects(&self) -> Result<&Objects> {
        if let Some(objects) = self.objects.get() {
            return Ok(objects);
        }
        let objects = Objects::open(self.dir())?;
        Ok(self.objects.get_or_init(|| objects))
    }

    /// The object that a revision names, if it is there.
    pub fn lookup(&self, revision: &str) -> Result<Option<Oid>> {
        if self.objects()?.has(revision) {
            return Ok(Some(revision.to_ascii_lowercase()));
        }
        let wanted = format!("{revision}^{{object}}");
        let mut git = self.command(&["rev-parse", "--verify", "--quiet", "--end-of-options", &wanted]);
        // A partial clone would otherwise wait on the network.
        answer("rev-parse", finish(git.env("GIT_NO_LAZY_FETCH", "1").stdout(Stdio::piped()), &[])?)
    }

    pub fn branch(&self, name: &str) -> Result<Option<Oid>> {
        let (objects, name) = (self.objects()?, branch_ref(name));
        // git also has the last word on a ref that is broken.
        (!objects.has_reftable())
            .then(|| objects.follow(&name).ok())
            .flatten()
            .map_or_else(|| self.lookup(&name), Ok)
    }

    /// The names of the branches that start with `prefix`, which is empty or ends in a slash.
    pub fn branches(&self, prefix: &str) -> Result<BTreeSet<String>> {
        if !self.objects()?.has_reftable() {
            return Ok(self.objects()?.branches(prefix)?.into_keys().collect());
        }
        let listed = self.run(&["for-each-ref", "--format=%(refname:strip=2)", &branch_ref(prefix)])?;
        Ok(listed.lines().map(String::from).collect())
    }

    /// Whether another branch keeps one of this name from being made: git cannot have both `a` and `a/b`.
    pub fn is_blocked(&self, name: &str) -> Result<bool> {
        for (end, _) in name.match_indices('/') {
            if self.branch(&name[..end])?.is_some() {
                return Ok(true);
            }
        }
        Ok(!self.branches(&format!("{name}/"))?.is_empty())
    }

    /// A new branch's name: `wanted`, which has a slash, or one like it for `job`. A branch that is at `own` is
    /// taken for one that an earlier try made.
    pub fn free_branch(&self, wanted: &str, job: &str, own: Option<&str>) -> Result<String> {
        let (kind, rest) = wanted.split_once('/').unwrap_or_default();
        let prefix = format!("{kind}{}", if self.branch(kind)?.is_some() { '-' } else { '/' });
        let spares = names::spare_branches(&prefix, job);
        for name in
            [format!("{prefix}{rest}")].into_iter().filter(|name| names::is_branch(name)).chain(spares)
        {
            if self.branch(&name)?.is_none_or(|there| Some(&*there) == own) && !self.is_blocked(&name)? {
                return Ok(name);
            }
        }
        bail!("every name for its branch is taken; delete some that start with {prefix}")
    }

    pub fn tree_of(&self, commit: &str) -> Result<Oid> {
        self.objects()?.tree_of(commit)
    }

    pub fn entry(&self, commit: &str, path: impl AsRef<Path>) -> Result<Option<Oid>> {
        self.objects()?.entry(commit, path)
    }

    pub fn changes(&self, old: &str, new: &str) -> Result<Vec<Change>> {
        self.objects()?.changes(old, new)
    }

    /// Whether `commit` is `ancestor` or comes after it.
    pub fn contains(&self, commit: &str, ancestor: &str) -> Result<bool> {
        Ok(self.merge_base(commit, ancestor)?.is_some_and(|base| base == ancestor))
    }

    /// Whether two commits have any history in common.
    pub fn are_related(&self, commit: &str, other: &str) -> Result<bool> {
        Ok(self.merge_base(commit, other)?.is_some())
    }

    pub fn merge_base(&self, commit: &str, other: &str) -> Result<Option<Oid>> {
        match self.objects()?.fork(commit, other)? {
            Some(fork) => Ok(Some(fork)),
            None => answer("merge-base", self.attempt(&["merge-base", commit, other], &[])?),
        }
    }

    /// Merges into `tip` just what `head` has changed since `base`.
    pub fn merge_since(&self, tip: &str, head: &str, base: Option<&str>) -> Result<Merge> {
        self.merge(&self.grafted(tip, head, base)?, head)
    }

    /// What to merge `head` with so as to bring just its changes since `base` to `tip`. If the target has been
    /// rewritten, git would go further back, and take what the user has amended or dropped for part of the job.
    pub fn grafted(&self, tip: &str, head: &str, base: Option<&str>) -> Result<Oid> {
        match base.map(|base| self.lookup(base)).transpose()?.flatten() {
            Some(base) if !self.contains(tip, &base)? && self.contains(head, &base)? => self.commit(
                &self.tree_of(tip)?,
                &[tip, &base],
                "The target, as if it had never been rewritten\n",
                false,
            ),
            _ => Ok(tip.to_owned()),
        }
    }

    /// Merges two commits without touching a working tree.
    pub fn merge(&self, ours: &str, theirs: &str) -> Result<Merge> {
        if let Some(tree) = self.objects()?.merge_apart(ours, theirs)? {
            return Ok(Merge::Clean(tree));
        }
        let output = self.attempt(
            &["merge-tree", "--write-tree", "-z", "--name-only", "--no-messages", ours, theirs],
            &[],
        )?;
        // Status 1 is also how it refuses a bad argument, but then it prints no tree.
        let conflicted = output.status.code() == Some(1) && !output.stdout.is_empty();
        let printed = if conflicted { output.stdout } else { succeeded("merge-tree", output)? };
        let mut fields = fields(&printed).map(|field| String::from_utf8_lossy(field).into_owned());
        let tree = fields.next().context("git merge-tree printed no tree")?;
        Ok(if conflicted { Merge::Conflicted(tree, fields.collect()) } else { Merge::Clean(tree) })
    }

    pub fn commit(&self, tree: &str, parents: &[&str], message: &str, sign: bool) -> Result<Oid> {
        if !sign {
            return self.objects()?.write_commit(tree, parents, &self.people()?, message);
        }
        let mut args = vec!["commit-tree", "--gpg-sign"];
        args.extend(parents.iter().flat_map(|&parent| ["-p", parent]).chain([tree]));
        let signed = process::capture(&mut self.command(&args), message.as_bytes(), SIGNING_LIMIT);
        signed.and_then(process::printed).map(process::as_text).context("signing the commit failed")
    }

    /// The lines of a commit that git would make now, which name its author and its committer with the time.
    fn people(&self) -> Result<String> {
        let (asked, people) = match self.people.take().filter(|(asked, _)| asked.elapsed().as_secs() < 1) {
            Some(known) => known,
            None => {
                // The settings come first in this list.
                let listed = self.run(&["var", "-l"])?;
                let [author, committer] = ["GIT_AUTHOR_IDENT=", "GIT_COMMITTER_IDENT="]
                    .map(|name| listed.lines().rev().find_map(|line| line.strip_prefix(name)));
                let (author, committer) = author.zip(committer).context("git does not say who commits")?;
                (Instant::now(), format!("author {author}\ncommitter {committer}\n"))
            }
        };
        self.people.set(Some((asked, people.clone())));
        Ok(people)
    }

    /// Moves a ref, provided that it is at `old`. `None` means that it must not exist.
    pub fn move_ref(&self, name: &str, old: Option<&str>, new: &str, why: &str) -> Result<()> {
        self.run(&["update-ref", "-m", why, name, new, old.unwrap_or("")]).map(drop)
    }

    /// Fails unless every object is here that `tips` need beyond what `known` does.
    pub fn check_whole(&self, tips: &[&str], known: &str) -> Result<()> {
        self.run(&[&["rev-list", "--quiet", "--objects"], tips, &["--not", known]].concat()).map(drop)
    }

    /// Writes a pack of what `revisions` need, which are lines as `git pack-objects --revs` reads them.
    pub fn pack(&self, revisions: &str, to: File) -> Result<()> {
        let mut pack =
            self.command(&["pack-objects", "--revs", "--stdout", "--window=0", "--delta-base-offset", "-q"]);
        succeeded("pack-objects", finish(pack.stdin(Stdio::piped()).stdout(to), revisions.as_bytes())?)
            .map(drop)
    }

    /// Runs a command that reads a pack.
    pub fn read_pack(&self, args: &[&str], pack: File) -> Result<()> {
        succeeded(args[0], finish(self.command(args).stdin(pack).stdout(Stdio::null()), &[])?).map(drop)
    }
}

pub fn branch_ref(name: &str) -> String {
    format!("refs/heads/{name}")
}

/// A gitignore pattern that matches just this path.
pub fn literal_pattern(path: &Path) -> String {
    path.to_string_lossy()
        .chars()
        .flat_map(|c| "\\*?[ ".contains(c).then_some('\\').into_iter().chain([c]))
        .collect()
}

pub fn short(oid: &str) -> &str {
    oid.get(..10).unwrap_or(oid)
}

pub fn fields(printed: &[u8]) -> impl Iterator<Item = &[u8]> {
    printed.split(|&byte| byte == 0).filter(|field| !field.is_empty())
}

pub fn path(bytes: &[u8]) -> PathBuf {
    OsStr::from_bytes(bytes).into()
}

fn finish(git: &mut Command, input: &[u8]) -> Result<Output> {
    let output = process::collect(git, input, TIME_LIMIT)?;
    process::crash_point();
    Ok(output)
}

fn succeeded(command: impl AsRef<OsStr>, output: Output) -> Result<Vec<u8>> {
    process::printed(output).with_context(|| format!("git {}", command.as_ref().display()))
}

/// What a command prints that exits with 1 when it finds nothing.
fn answer(command: &str, output: Output) -> Result<Option<String>> {
    let is_there = output.status.code() != Some(1);
    is_there.then(|| succeeded(command, output).map(process::as_text)).transpose()
}
