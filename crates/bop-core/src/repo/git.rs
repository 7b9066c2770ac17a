//! The one place that talks to git.

use std::cell::RefCell;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{ChildStdout, Command, Output, Stdio};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use crate::process::{self, Helper};

/// `merge-tree --write-tree` came with this release.
pub const MIN_VERSION: (u32, u32) = (2, 38);

/// Long enough for a first checkout of a large repository.
const TIME_LIMIT: Duration = Duration::from_secs(600);
/// A signer that takes longer is waiting for a passphrase or a touch that nobody will give.
const SIGNING_LIMIT: Duration = Duration::from_secs(20);

/// More commits than an agent mostly makes in a run.
const NEAR_COMMITS: usize = 8;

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

type Reader = (Helper, BufReader<ChildStdout>);

/// git, aimed at one repository and one working tree.
#[derive(Clone)]
pub struct Git {
    tree: PathBuf,
    git_dir: Option<PathBuf>,
    index: Option<PathBuf>,
    settings: Vec<String>,
    /// One `cat-file` answers every look-up, as a process for each would cost more than the rest of a run.
    /// Clones share it.
    reader: Rc<RefCell<Option<Reader>>>,
}

impl Git {
    /// In whatever repository `folder` belongs to.
    pub fn discover(folder: &Path) -> Self {
        Self {
            tree: folder.to_owned(),
            git_dir: None,
            index: None,
            settings: Vec::new(),
            reader: Rc::default(),
        }
    }

    pub fn at(git_dir: &Path, tree: &Path) -> Self {
        Self { git_dir: Some(git_dir.to_owned()), ..Self::discover(tree) }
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
        let output = process::capture(&mut self.command(args), input, TIME_LIMIT)?;
        process::crash_point();
        output.with_context(|| {
            format!("git {} took more than {} s", args[0].as_ref().display(), TIME_LIMIT.as_secs())
        })
    }

    /// Runs git with `input`, and returns what it printed.
    pub fn feed<S: AsRef<OsStr>>(&self, args: &[S], input: &[u8]) -> Result<Vec<u8>> {
        succeeded(args[0].as_ref(), self.attempt(args, input)?)
    }

    /// Runs git, and returns what it printed without the last newline.
    pub fn run<S: AsRef<OsStr>>(&self, args: &[S]) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.feed(args, &[])?).trim_end_matches('\n').to_owned())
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

    /// Asks `cat-file` about an object. Returns its name, its size and, for `contents`, its bytes.
    fn ask(&self, question: &str, revision: &str) -> Result<Option<(Oid, u64, Vec<u8>)>> {
        ensure!(!revision.contains('\n'), "{revision:?} is not a revision");
        let mut reader = self.reader.borrow_mut();
        if reader.is_none() {
            let mut git = self.command(&["cat-file", "--batch-command"]);
            // It may outlast a workspace.
            git.current_dir(self.git_dir.as_ref().unwrap_or(&self.tree));
            // A partial clone would otherwise wait on the network, with no time limit.
            git.env("GIT_NO_LAZY_FETCH", "1")
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .stderr(Stdio::null());
            let mut helper = Helper::spawn(&mut git)?;
            let answers = BufReader::new(helper.0.stdout.take().expect("it is piped"));
            *reader = Some((helper, answers));
        }
        let (helper, answers) = reader.as_mut().expect("it was just started");
        let mut line = String::new();
        let asked = helper
            .0
            .stdin
            .as_ref()
            .expect("it is piped")
            .write_all(format!("{question} {revision}\n").as_bytes());
        if !matches!(asked.and_then(|()| answers.read_line(&mut line)), Ok(1..)) {
            *reader = None;
            bail!("git cannot read {revision} in {}", self.tree.display());
        }
        let [oid, _kind, size] = line.split_whitespace().collect::<Vec<_>>()[..] else { return Ok(None) };
        let Ok(size) = size.parse() else { return Ok(None) };
        let mut bytes = Vec::new();
        if question == "contents" {
            answers.take(size + 1).read_to_end(&mut bytes)?;
            bytes.pop();
        }
        Ok(Some((oid.to_owned(), size, bytes)))
    }

    pub fn lookup(&self, revision: &str) -> Result<Option<Oid>> {
        Ok(self.ask("info", revision)?.map(|(oid, ..)| oid))
    }

    pub fn branch(&self, name: &str) -> Result<Option<Oid>> {
        self.lookup(&branch_ref(name))
    }

    pub fn tree_of(&self, commit: &str) -> Result<Oid> {
        self.lookup(&format!("{commit}^{{tree}}"))?.with_context(|| format!("the commit {commit} is missing"))
    }

    /// An object's bytes, unless it is missing or larger than `limit`.
    pub fn read(&self, revision: &str, limit: u64) -> Result<Option<Vec<u8>>> {
        if self.ask("info", revision)?.is_none_or(|(_, size, _)| size > limit) {
            return Ok(None);
        }
        Ok(self.ask("contents", revision)?.map(|(.., bytes)| bytes))
    }

    /// Whether `commit` is `ancestor` or comes after it.
    pub fn contains(&self, commit: &str, ancestor: &str) -> Result<bool> {
        Ok(self.follows_closely(commit, ancestor)?
            || self.merge_base(&["--is-ancestor", ancestor, commit])?)
    }

    /// Whether two commits have any history in common.
    pub fn are_related(&self, commit: &str, other: &str) -> Result<bool> {
        Ok(self.follows_closely(commit, other)? || self.merge_base(&[commit, other])?)
    }

    /// Settles the usual case without a process.
    fn follows_closely(&self, commit: &str, ancestor: &str) -> Result<bool> {
        let mut at = Some(commit.to_owned());
        for _ in 0..NEAR_COMMITS {
            let Some(commit) = at.as_ref().filter(|&commit| commit != ancestor) else { break };
            at = self.lookup(&format!("{commit}^"))?;
        }
        Ok(at.as_deref() == Some(ancestor))
    }

    fn merge_base(&self, args: &[&str]) -> Result<bool> {
        let output = self.attempt(&[&["merge-base"], args].concat(), &[])?;
        Ok(output.status.code() != Some(1) && succeeded("merge-base".as_ref(), output).map(|_| true)?)
    }

    /// Merges two commits without touching a working tree.
    pub fn merge(&self, ours: &str, theirs: &str) -> Result<Merge> {
        if self.lookup(&format!("{theirs}^"))?.as_deref() == Some(ours) {
            return self.tree_of(theirs).map(Merge::Clean);
        }
        let output = self.attempt(
            &["merge-tree", "--write-tree", "-z", "--name-only", "--no-messages", ours, theirs],
            &[],
        )?;
        // Status 1 is also how it refuses a bad argument, but then it prints no tree.
        let conflicted = output.status.code() == Some(1) && !output.stdout.is_empty();
        let printed = if conflicted { output.stdout } else { succeeded("merge-tree".as_ref(), output)? };
        let mut fields = fields(&printed).map(|field| String::from_utf8_lossy(field).into_owned());
        let tree = fields.next().context("git merge-tree printed no tree")?;
        Ok(if conflicted { Merge::Conflicted(tree, fields.collect()) } else { Merge::Clean(tree) })
    }

    pub fn changes(&self, old: &str, new: &str) -> Result<Vec<Change>> {
        let printed =
            self.feed(&["diff-tree", "-r", "-z", "--no-renames", "--ignore-submodules=none", old, new], &[])?;
        let fields: Vec<_> = fields(&printed).collect();
        let change = |pair: &[&[u8]]| {
            let header = String::from_utf8_lossy(pair[0]);
            let [old_mode, new_mode, old, new, _] = header.split(' ').collect::<Vec<_>>()[..] else {
                bail!("git diff-tree printed {header:?}")
            };
            let present = |oid: &str| oid.contains(|digit| digit != '0').then(|| oid.to_owned());
            let is_submodule = [old_mode, new_mode].iter().any(|mode| mode.ends_with("160000"));
            Ok(Change {
                path: path(pair[1]),
                old: present(old),
                new: present(new),
                is_submodule,
                becomes_submodule: new_mode == "160000",
            })
        };
        fields.chunks_exact(2).map(change).collect()
    }

    pub fn commit(&self, tree: &str, parents: &[&str], message: &str, sign: bool) -> Result<Oid> {
        let mut args = vec!["commit-tree", if sign { "--gpg-sign" } else { "--no-gpg-sign" }];
        args.extend(parents.iter().flat_map(|&parent| ["-p", parent]).chain([tree]));
        let limit = if sign { SIGNING_LIMIT } else { TIME_LIMIT };
        let output = process::capture(&mut self.command(&args), message.as_bytes(), limit)?;
        let printed = output.with_context(|| format!("git gave no answer within {} s", limit.as_secs()));
        let printed = printed.and_then(|output| succeeded("commit-tree".as_ref(), output));
        let printed = if sign { printed.context("signing the commit failed")? } else { printed? };
        Ok(String::from_utf8(printed)?.trim_end().to_owned())
    }

    /// Moves a ref, provided that it is at `old`. `None` means that it must not exist.
    pub fn move_ref(&self, name: &str, old: Option<&str>, new: &str, why: &str) -> Result<()> {
        self.run(&["update-ref", "-m", why, name, new, old.unwrap_or("")]).map(drop)
    }

    /// Writes a pack of what `revisions` need, which are lines as `git pack-objects --revs` reads them.
    pub fn pack(&self, revisions: &str, to: File) -> Result<()> {
        let mut pack =
            self.command(&["pack-objects", "--revs", "--stdout", "--window=0", "--delta-base-offset", "-q"]);
        self.finish("pack-objects", pack.stdin(Stdio::piped()).stdout(to), revisions)
    }

    /// Runs a command that reads a pack.
    pub fn read_pack(&self, args: &[&str], pack: File) -> Result<()> {
        self.finish(args[0], self.command(args).stdin(pack).stdout(Stdio::null()), "")
    }

    fn finish(&self, name: &str, command: &mut Command, input: &str) -> Result<()> {
        let output =
            process::collect(process::spawn(command.stderr(Stdio::piped()))?, input.as_bytes(), TIME_LIMIT)?;
        succeeded(name.as_ref(), output.with_context(|| format!("git {name} took too long"))?).map(drop)
    }

    /// Copies what `tips` need from `source`, apart from what `known` commits hold. git checks each object.
    pub fn import(&self, source: &Git, tips: &[&str], known: &[&str]) -> Result<()> {
        let revisions =
            tips.iter().map(|tip| format!("{tip}\n")).chain(known.iter().map(|known| format!("^{known}\n")));
        let mut pack = source.command(&[
            "pack-objects",
            "--revs",
            "--stdout",
            "--local",
            "--window=0",
            "--threads=1",
            "-q",
        ]);
        let mut packer =
            process::spawn(pack.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()))?;
        let mut unpack = self.command(&["unpack-objects", "-q"]);
        let unpacker =
            process::spawn(unpack.stdin(packer.stdout.take().expect("it is piped")).stderr(Stdio::piped()));
        // Otherwise this process would hold the pipe open, and the packer would never learn of a failure.
        drop(unpack);
        let packed = process::collect(packer, revisions.collect::<String>().as_bytes(), TIME_LIMIT)?;
        let unpacked = process::collect(unpacker?, &[], TIME_LIMIT)?;
        let outputs = packed.zip(unpacked).context("copying the agent's commits took too long")?;
        let unpacked = succeeded("unpack-objects".as_ref(), outputs.1);
        match succeeded("pack-objects".as_ref(), outputs.0) {
            Err(error) => Err(unpacked.err().into_iter().fold(error, |error, also| error.context(also))),
            Ok(_) => unpacked.map(drop),
        }
    }
}

pub fn branch_ref(name: &str) -> String {
    format!("refs/heads/{name}")
}

pub fn short(oid: &str) -> &str {
    oid.get(..10).unwrap_or(oid)
}

pub fn fields(printed: &[u8]) -> impl Iterator<Item = &[u8]> {
    printed.split(|&byte| byte == 0).filter(|field| !field.is_empty())
}

pub fn path(bytes: &[u8]) -> PathBuf {
    OsString::from(OsStr::from_bytes(bytes)).into()
}

fn succeeded(command: &OsStr, output: Output) -> Result<Vec<u8>> {
    let said = String::from_utf8_lossy(&output.stderr);
    let said =
        said.lines().map(str::trim).filter(|line| !line.is_empty()).take(6).collect::<Vec<_>>().join("; ");
    let said = if said.is_empty() { process::describe(output.status) } else { said };
    ensure!(output.status.success(), "git {}: {said}", command.display());
    Ok(output.stdout)
}
