//! A checkout that bop fills and reads through the user's repository and an index of its own.
//!
//! The `.git` in the checkout is the agent's: it is written afresh for each run, and afterwards bop takes
//! only commits from it. So nothing that an agent puts in its config, hooks or index is ever acted on.

use std::collections::{BTreeSet, HashSet};
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use anyhow::Result;

use crate::disk;
use crate::repo::Repo;
use crate::repo::git::{Git, Oid};

/// No git holds a ref's lock for this long, unless it has died.
const STALE_LOCK: Duration = Duration::from_secs(2);

pub struct Mirror {
    pub git: Git,
    source: PathBuf,
    tree: PathBuf,
    index: PathBuf,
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
    pub fn new(repo: &Repo, source: &Path, tree: &Path, index: &Path) -> Self {
        // The user's ways of skipping files are about their own checkout.
        let whole_and_exact = [
            "core.sparseCheckout=false",
            "index.sparse=false",
            "core.splitIndex=false",
            "core.untrackedCache=false",
            "core.ignoreStat=false",
            "core.trustctime=true",
            "core.checkStat=default",
            "core.safecrlf=false",
        ];
        let git = Git::at(source, tree)
            .with_index(index)
            .with_settings(whole_and_exact)
            .with_settings(repo.identity());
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
        Self { git, source: source.to_owned(), tree: tree.to_owned(), index: index.to_owned(), settings }
    }

    fn index_lock(&self) -> PathBuf {
        self.index.with_added_extension("lock")
    }

    pub fn check_out(&self, commit: &str, keep: &[String]) -> Result<()> {
        let attempt = || -> Result<()> {
            // An agent can leave a link where a submodule belongs.
            if self.tree.is_symlink() {
                disk::remove(&self.tree)?;
            }
            let cold = !self.tree.join(".git").exists() && disk::entries(&self.tree)?.is_empty();
            fs_err::create_dir_all(&self.tree)?;
            disk::remove(&self.index_lock())?;
            self.git.run(&["read-tree", "--reset", "-u", commit])?;
            let kept = keep.iter().map(|name| format!("--exclude={}", name.trim_start_matches("./")));
            let clean: Vec<_> = ["clean", "-ffdxq"].map(String::from).into_iter().chain(kept).collect();
            if cold { Ok(()) } else { self.git.run(&clean).map(drop) }
        };
        let discard = || disk::remove(&self.tree).and_then(|()| disk::remove(&self.index));
        // Whatever the last user did to the workspace, a cold start gets past it.
        attempt().or_else(|_| discard().and_then(|()| attempt())).or_else(|error| discard().and(Err(error)))
    }

    /// Writes the agent's `.git` in the layout of gitrepository-layout(5). Having git do it would take five
    /// processes a run.
    pub fn write_git_dir(&self, seed: &Seed) -> Result<()> {
        let dir = self.tree.join(".git");
        disk::remove(&dir)?;
        ["objects/info", "refs", "info"]
            .iter()
            .try_for_each(|folder| fs_err::create_dir_all(dir.join(folder)))?;
        self.write_settings(seed.commit)?;
        let head = seed.branch.map_or(seed.commit.to_owned(), |branch| format!("ref: refs/heads/{branch}"));
        fs_err::write(dir.join("HEAD"), head + "\n")?;
        let branches: String =
            seed.branches.iter().map(|(name, commit)| format!("{commit} refs/heads/{name}\n")).collect();
        fs_err::write(dir.join("packed-refs"), [branches.as_bytes(), &seed.tags].concat())?;
        fs_err::write(
            dir.join("objects/info/alternates"),
            self.source.join("objects").as_os_str().as_encoded_bytes(),
        )?;
        disk::if_found(fs_err::copy(self.source.join("shallow"), dir.join("shallow")))?;
        fs_err::copy(&self.index, dir.join("index"))?;
        // git trusts an entry only if it is older than the index, so the copy must not look newer.
        let written = fs_err::metadata(&self.index)?.modified()?;
        Ok(fs_err::File::open(dir.join("index"))?.set_modified(written)?)
    }

    fn write_settings(&self, commit: &str) -> Result<()> {
        let format = match commit.len() {
            64 => "repositoryformatversion = 1\n[extensions]\n\tobjectformat = sha256",
            _ => "repositoryformatversion = 0",
        };
        let path = self.tree.join(".git/config");
        disk::remove(&path)?;
        Ok(fs_err::write(path, format!("[core]\n\t{format}\n{}", self.settings))?)
    }

    /// Keeps the agent's own `git add` off what bop and set-up have put here.
    pub fn exclude<'p>(
        &self,
        patterns: &[String],
        files: impl IntoIterator<Item = &'p PathBuf>,
    ) -> Result<()> {
        let mut lines =
            disk::read_tail(&fs_err::canonicalize(&self.source)?.join("info/exclude"), 0, disk::MIB)
                .unwrap_or_default()
                .unwrap_or_default();
        lines.extend(patterns.iter().map(|pattern| format!("\n{pattern}")));
        for file in files {
            let literal: String = file
                .to_string_lossy()
                .chars()
                .flat_map(|c| "\\*?[ ".contains(c).then_some('\\').into_iter().chain([c]))
                .collect();
            lines.push_str(&format!("\n/{literal}"));
        }
        let info = self.tree.join(".git/info");
        if self.has_git_dir() {
            disk::remove(&info)?;
            fs_err::create_dir(&info)?;
            fs_err::write(info.join("exclude"), lines + "\n")?;
        }
        Ok(())
    }

    fn has_git_dir(&self) -> bool {
        self.tree.join(".git").symlink_metadata().is_ok_and(|it| it.is_dir())
    }

    /// What differs from the index and is not ignored. `git status` and `git add` would not do: they run git
    /// in any nested repository, under settings that the agent wrote.
    pub fn changed_files(&self, kept: &[String]) -> Result<Vec<PathBuf>> {
        let mut args =
            ["ls-files", "-z", "--others", "--modified", "--exclude-standard"].map(String::from).to_vec();
        args.extend(kept.iter().map(|pattern| format!("--exclude={pattern}")));
        self.git.paths(&args)
    }

    /// The agent's `HEAD` and its other branches, with their objects copied to the repository.
    fn import_commits(&self, known: &[&str]) -> Result<Vec<Oid>> {
        if !self.has_git_dir() {
            return Ok(Vec::new());
        }
        let dir = self.tree.join(".git");
        self.write_settings(known[0])?;
        ["commondir", "config.worktree"].iter().try_for_each(|name| disk::remove(&dir.join(name)))?;
        let theirs = Git::at(&dir, &self.tree);
        // A repository that the agent broke has nothing to give, and the files are saved all the same.
        let Ok(tips) = theirs.run(&["rev-parse", "HEAD", "--branches", "--glob=refs/stas[h]", "--"]) else {
            return Ok(Vec::new());
        };
        let tips: Vec<_> = tips.lines().filter(|&line| line != "--").map(String::from).collect();
        let new: BTreeSet<_> = tips.iter().map(String::as_str).filter(|tip| !known.contains(tip)).collect();
        if !new.is_empty() {
            // The agent may have started a repository of its own, which knows nothing of ours.
            let borrows = dir.join("objects/info/alternates").exists();
            self.git.import(&theirs, &Vec::from_iter(new), if borrows { known } else { &[] })?;
        }
        Ok(tips)
    }

    /// Commits the checkout as it is, on top of whatever the agent committed. `known` starts with the commit
    /// that was checked out. Returns the commit, and the agent's other branches.
    pub fn snapshot(
        &self,
        known: &[&str],
        kept: &[String],
        never: &BTreeSet<PathBuf>,
        is_work: impl Fn(&Path) -> bool,
        message: &str,
    ) -> Result<(Oid, BTreeSet<Oid>)> {
        disk::remove(&self.index_lock())?;
        let tips = self.import_commits(known)?;
        let head = tips.first().map_or(known[0], String::as_str);
        let others =
            tips.iter().filter(|&tip| tip != head && !known.contains(&tip.as_str())).cloned().collect();
        // An earlier attempt at this may have been cut short, so the index is set even if nothing moved.
        self.git.run(&["read-tree", "--reset", "-i", head])?;

        let mut files = self.changed_files(kept)?;
        // A repository within is listed as a folder, and would be committed as a pointer to nowhere.
        while let Some(nested) = files.iter().find(|file| {
            is_folder(file) && is_work(file) && self.tree.join(file).join(".git").symlink_metadata().is_ok()
        }) {
            disk::remove(&self.tree.join(nested).join(".git"))?;
            files = self.changed_files(kept)?;
        }
        // git refuses a path below a link, and drops it anyway when the link is added.
        let links: HashSet<_> =
            files.iter().filter(|file| self.tree.join(file).is_symlink()).cloned().collect();
        files.retain(|file| {
            is_work(file)
                && !never.contains(file)
                && !file.ancestors().skip(1).any(|above| links.contains(above))
        });
        if files.is_empty() && never.is_empty() {
            return Ok((head.to_owned(), others));
        }
        let (present, gone): (Vec<_>, Vec<_>) =
            files.iter().partition(|file| self.tree.join(file).symlink_metadata().is_ok());
        self.git.feed_paths(
            &["update-index", "--force-remove", "-z", "--stdin"],
            &gone.into_iter().chain(never).collect::<Vec<_>>(),
        )?;
        self.git
            .feed_paths(&["update-index", "--add", "--remove", "--replace", "-z", "--stdin"], &present)?;
        let tree = self.git.run(&["write-tree"])?;
        let commit = if tree == self.git.tree_of(head)? {
            head.to_owned()
        } else {
            self.git.commit(&tree, &[head], message, false)?
        };
        Ok((commit, others))
    }

    /// Clears the lock on a job's branch that a killed git left.
    pub fn clear_stale_lock(&self, name: &str) -> Result<()> {
        let lock = self.source.join(format!("{name}.lock"));
        if lock.exists() {
            thread::sleep(STALE_LOCK);
            disk::remove(&lock)?;
        }
        Ok(())
    }
}

fn is_folder(listed: &Path) -> bool {
    listed.as_os_str().as_encoded_bytes().ends_with(b"/")
}
