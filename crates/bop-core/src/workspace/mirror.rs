//! A checkout that bop fills and reads through the user's repository and an index of its own.
//!
//! The `.git` in the checkout is the agent's: it is written afresh for each run, and afterwards bop takes
//! only commits from it. So nothing that an agent puts in its config or hooks is ever acted on.

use std::fmt::Write;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::sweep::{self, Sweep};
use crate::disk::{self};
use crate::repo::Repo;
use crate::repo::git::{self, Git};

/// Running Python at all leaves these, so they are ignored whatever the repository says.
pub const LITTER: &str = "__pycache__/";

pub struct Mirror {
    pub git: Git,
    pub tree: PathBuf,
    pub index: PathBuf,
    /// The agent's git settings, in the syntax of a config file.
    settings: String,
}

/// What the agent's git starts with.
pub struct Seed<'a> {
    pub commit: &'a str,
    pub branch: Option<&'a str>,
    pub branches: Vec<(&'a str, &'a str)>,
    /// Lines of `packed-refs`.
    pub tags: Vec<u8>,
}

impl Mirror {
    /// `source` is git in the repository that the checkout is of.
    pub fn new(repo: &Repo, source: &Git, tree: &Path, index: &Path) -> Self {
        // The user's ways of skipping files, and the limits of their disk, are about their own checkout.
        let whole_and_exact = [
            "core.sparseCheckout=false",
            "index.sparse=false",
            "core.splitIndex=false",
            "core.untrackedCache=false",
            "core.ignoreStat=false",
            "core.trustctime=true",
            "core.checkStat=default",
            "core.safecrlf=false",
            "core.fileMode=true",
            "core.symlinks=true",
        ];
        let git = source
            .in_tree(tree)
            .with_index(index)
            .with_settings(whole_and_exact)
            .with_settings(repo.identity());
        Self { git, tree: tree.to_owned(), index: index.to_owned(), settings: agents_settings(repo) }
    }

    /// Leaves the files of `commit`, and what `keep` matches if git ignores it or `kept` names it.
    pub fn check_out(&self, commit: &str, keep: &[String], kept: &[String]) -> Result<()> {
        let clean = |flags: &str, spared: &[String]| {
            let spared = spared.iter().map(|pattern| format!("--exclude={pattern}"));
            self.git.run(&Vec::from_iter(["clean".into(), flags.into()].into_iter().chain(spared))).map(drop)
        };
        let attempt = || -> Result<()> {
            // An agent can leave a link where a submodule belongs.
            if self.tree.is_symlink() {
                disk::remove(&self.tree)?;
            }
            fs_err::create_dir_all(&self.tree)?;
            let sweep = Sweep::of(&self.tree, &self.index, commit, keep)?;
            let cold = disk::entries(&self.tree)?.is_empty();
            let repositories = sweep.repositories.iter().map(|folder| self.tree.join(folder).join(".git"));
            let harmful =
                sweep.kept.iter().map(|path| self.tree.join(path)).filter(|path| !is_safe_to_keep(path));
            let lock = self.index.with_added_extension("lock");
            repositories.chain(harmful).chain([lock]).try_for_each(|path| disk::remove(&path))?;
            let reset = || self.git.run(&["read-tree", "--reset", "-u", commit]).map(drop);
            if cold {
                return reset().and_then(|()| sweep::backdate(&self.tree, &self.index, commit));
            }
            if !sweep.is_complete(kept) {
                reset()?;
                clean("-ffdxq", keep)?;
                return clean("-ffdq", kept);
            }
            // New files go first, as one of them may be a link that a touched file's path leads through.
            let new = sweep.new_files.iter().chain(sweep.new_folders.iter().rev());
            new.map(|path| self.tree.join(path)).try_for_each(|path| disk::remove(&path))?;
            if !sweep.touched.is_empty() {
                sweep.touched.iter().try_for_each(|path| disk::remove(&self.tree.join(path)))?;
                reset()
            } else if sweep.tree == Some(self.git.tree_of(commit)?) {
                Ok(())
            } else {
                // Unlike a reset, this looks only at the files that differ. It refuses to overwrite a cache.
                self.git.run(&["read-tree", "-m", "-u", commit]).map(drop).or_else(|_| reset())
            }
        };
        // Whatever the last user did to the workspace, a cold start gets past it.
        attempt()
            .or_else(|_| self.discard().and_then(|()| attempt()))
            .or_else(|error| self.discard().and(Err(error)))
    }

    pub fn discard(&self) -> Result<()> {
        disk::remove(&self.tree).and_then(|()| disk::remove(&self.index))
    }

    /// Writes the agent's `.git` in the layout of gitrepository-layout(5). Having git do it would take five
    /// processes a run.
    pub fn write_git_dir(&self, seed: &Seed) -> Result<()> {
        let dir = self.tree.join(".git");
        disk::remove(&dir)?;
        ["objects/info", "refs"].iter().try_for_each(|folder| fs_err::create_dir_all(dir.join(folder)))?;
        let format = match seed.commit.len() {
            64 => "repositoryformatversion = 1\n[extensions]\n\tobjectformat = sha256",
            _ => "repositoryformatversion = 0",
        };
        fs_err::write(dir.join("config"), format!("[core]\n\t{format}\n{}", self.settings))?;
        let head = seed.branch.map_or(seed.commit.to_owned(), |branch| format!("ref: refs/heads/{branch}"));
        fs_err::write(dir.join("HEAD"), head + "\n")?;
        let branches: String =
            seed.branches.iter().map(|(name, commit)| format!("{commit} refs/heads/{name}\n")).collect();
        fs_err::write(dir.join("packed-refs"), [branches.as_bytes(), &seed.tags].concat())?;
        self.lend_objects()?;
        disk::if_found(fs_err::copy(self.git.dir().join("shallow"), dir.join("shallow")))?;
        fs_err::copy(&self.index, dir.join("index"))?;
        // git trusts an entry only if it is older than the index, so the copy must not look newer.
        let written = fs_err::metadata(&self.index)?.modified()?;
        Ok(fs_err::File::open(dir.join("index"))?.set_modified(written)?)
    }

    /// Keeps the agent's own `git add` off what bop and set-up have put here.
    pub fn exclude<'p>(
        &self,
        patterns: &[String],
        files: impl IntoIterator<Item = &'p PathBuf>,
    ) -> Result<()> {
        let users = disk::if_found(fs_err::read(self.git.dir().join("info/exclude")))?.unwrap_or_default();
        let mut lines = String::from_utf8_lossy(&users).into_owned();
        lines += &format!("\n{LITTER}");
        lines.extend(patterns.iter().map(|pattern| format!("\n{pattern}")));
        lines.extend(files.into_iter().map(|file| format!("\n/{}", git::literal_pattern(file))));
        let info = self.tree.join(".git/info");
        if self.has_git_dir() {
            disk::remove(&info)?;
            fs_err::create_dir(&info)?;
            fs_err::write(info.join("exclude"), lines + "\n")?;
        }
        Ok(())
    }

    pub fn has_git_dir(&self) -> bool {
        self.tree.join(".git").symlink_metadata().is_ok_and(|it| it.is_dir())
    }

    /// Lets the agent's git read the repository's objects.
    pub fn lend_objects(&self) -> Result<()> {
        let (objects, file) =
            (self.git.dir().join("objects"), self.tree.join(".git/objects/info/alternates"));
        ensure!(self.has_git_dir(), "the workspace has no repository");
        Ok(fs_err::write(file, objects.as_os_str().as_encoded_bytes())?)
    }
}

/// A link holds nothing to keep, and may lead to a folder that other checkouts build into. Maven never takes a
/// deleted resource out of its `target`, where tests go on finding it.
fn is_safe_to_keep(path: &Path) -> bool {
    let is_mavens = path.ends_with("target") && path.with_file_name("pom.xml").exists();
    !path.is_symlink() && !is_mavens
}

fn agents_settings(repo: &Repo) -> String {
    // The keys are hidden, and only what lands is signed. Maintenance would outlive the run.
    let own = [
        ("commit.gpgsign", "false"),
        ("tag.gpgsign", "false"),
        ("gc.auto", "0"),
        ("maintenance.auto", "false"),
        ("core.fsmonitor", "false"),
    ];
    let mut settings = String::new();
    for (key, value) in
        repo.shared_settings.iter().map(|(key, value)| (key.as_str(), value.as_str())).chain(own)
    {
        let quoted = |text: &str| {
            format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
        };
        let (section, name) = key.rsplit_once('.').unwrap_or_default();
        let section = section
            .split_once('.')
            .map_or(section.to_owned(), |(section, sub)| format!("{section} {}", quoted(sub)));
        writeln!(settings, "[{section}]\n\t{name} = {}", quoted(value)).expect("a string takes any text");
    }
    settings
}
