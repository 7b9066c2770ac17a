//! Readies a workspace: the commit's files, its submodules, and the files that `.worktreeinclude` names.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::mirror::Seed;
use super::{Contents, Stamps, Submodule, Workspace, changed_at};
use crate::disk::{self, MIB};
use crate::factory::Factory;
use crate::repo::Repo;
use crate::repo::git::{self, Git};

pub const INCLUDE_FILE: &str = ".worktreeinclude";

impl Workspace<'_> {
    /// Makes the workspace hold `commit` and nothing of its last user's, apart from `workspace.keep`.
    /// `branch` is what the agent's own git is on.
    pub fn check_out(&mut self, commit: &str, branch: Option<&str>, target_tip: &str) -> Result<()> {
        let (repo, git) = (&self.factory.repo, &self.git.clone());
        let keep = self.factory.settings.config.workspace.keep.iter();
        let keep = keep.map(|name| name.trim_start_matches("./").trim_end_matches('/').to_owned()).collect();
        self.contents =
            Contents { commit: commit.into(), target_tip: target_tip.into(), keep, ..Contents::default() };
        for name in self.contents.keep.iter().map(|name| name.trim_start_matches('/')) {
            if git.entry(commit, name)?.is_none() {
                self.contents.kept.push(format!("/{name}"));
            }
        }
        let mirror = self.mirror();
        mirror.check_out(commit, &self.contents.keep, &self.contents.kept)?;
        disk::remove(&self.slot.dir.join("tmp"))?;
        self.fill_submodules(commit)?;
        self.copy_included(commit)?;
        let tags = disk::if_found(fs_err::read(self.factory.pool.dir().join("tags")))?.unwrap_or_default();
        let branches =
            [(repo.target.as_str(), target_tip)].into_iter().chain(branch.map(|branch| (branch, commit)));
        mirror.write_git_dir(&Seed { commit, branch, branches: branches.collect(), tags })?;
        mirror.exclude(&self.contents.kept, &self.contents.included)
    }

    /// For when set-up has failed. It may have tripped on what an install that was cut short, or an agent, left in
    /// `workspace.keep`, and would then fail there for ever.
    pub fn drop_caches(&self) -> Result<()> {
        self.mirror().discard()
    }

    fn fill_submodules(&mut self, commit: &str) -> Result<()> {
        for (path, submodule) in submodules(&self.factory.repo, &self.git, Path::new(""), commit)? {
            let Some(submodule) = submodule else {
                // git cleans nothing in a submodule's folder.
                disk::clear(&self.tree.join(&path))?;
                continue;
            };
            let (mirror, commit) = (self.submodule_mirror(&submodule), &submodule.commit);
            mirror.check_out(commit, &self.contents.keep, &[])?;
            mirror.write_git_dir(&Seed { commit, branch: None, branches: Vec::new(), tags: Vec::new() })?;
            self.contents.submodules.push(submodule);
        }
        Ok(())
    }

    fn copy_included(&mut self, commit: &str) -> Result<()> {
        for file in included_files(self.factory, &self.git, commit)? {
            // A link on the job's branch must not lead the copy out of the workspace.
            if !file.ancestors().skip(1).any(|folder| self.tree.join(folder).is_symlink()) {
                let (from, to) = (self.factory.repo.at.root.join(&file), self.tree.join(&file));
                fs_err::create_dir_all(to.parent().unwrap_or(&self.tree))?;
                disk::remove(&to)?;
                disk::clone_tree(&fs_err::canonicalize(from)?, &to)?;
                self.contents.included.insert(file);
            }
        }
        Ok(())
    }

    /// The tracked files that differ from the commit.
    pub fn altered_files(&self) -> Result<Stamps> {
        Ok(self.stamps(self.mirror().git.paths(&["ls-files", "-z", "--modified"])?))
    }

    fn stamps(&self, files: Vec<PathBuf>) -> Stamps {
        files.into_iter().map(|file| (file.clone(), changed_at(&self.tree.join(file)))).collect()
    }

    /// Takes note of what set-up has written, so that it is not mistaken for the agent's work.
    pub fn note_setup(&mut self) -> Result<()> {
        let mirror = self.mirror();
        self.contents.placed = self.stamps(mirror.changed_files(&self.contents.kept)?);
        mirror.exclude(&self.contents.kept, self.contents.included.iter().chain(self.contents.placed.keys()))
    }
}

/// The submodules of `commit`, each before those inside it, and `None` for one that the user goes without. They
/// come from the user's own copies, as the network may need keys that are hidden.
pub fn submodules(
    repo: &Repo,
    git: &Git,
    within: &Path,
    commit: &str,
) -> Result<Vec<(PathBuf, Option<Submodule>)>> {
    let mut found = Vec::new();
    if git.entry(commit, ".gitmodules")?.is_none() {
        return Ok(found);
    }
    for entry in git::fields(&git.feed(&["ls-tree", "-r", "-z", commit], &[])?) {
        let Some(rest) = entry.strip_prefix(b"160000 commit ") else { continue };
        let (commit, path) = rest.split_at(rest.iter().position(|&byte| byte == b'\t').unwrap_or_default());
        let (commit, path) =
            (String::from_utf8_lossy(commit).into_owned(), within.join(git::path(&path[1..])));
        let active = repo.shared_settings.get(&format!("submodule.{}.active", path.display()));
        if active.is_some_and(|active| active == "false") {
            found.push((path, None));
            continue;
        }
        let source = repo.at.root.join(&path);
        let advice = || {
            format!(
                "your checkout lacks commit {} of the submodule {1}; run `git submodule update --init --recursive` there, \
                 or `git config submodule.{1}.active false` to go without it",
                git::short(&commit),
                path.display()
            )
        };
        ensure!(source.join(".git").exists(), advice());
        let git_dir =
            Git::discover(&source).run(&["rev-parse", "--path-format=absolute", "--git-common-dir"])?;
        let (git, git_dir) = (Git::at(git_dir.as_ref(), &source), git_dir.into());
        git.lookup(&commit)?.with_context(advice)?;
        let inner = submodules(repo, &git, &path, &commit)?;
        found.push((path.clone(), Some(Submodule { path, git_dir, commit })));
        found.extend(inner);
    }
    Ok(found)
}

/// The files of the user's checkout that `.worktreeinclude` names, and that `commit` lacks.
pub fn included_files(factory: &Factory, git: &Git, commit: &str) -> Result<Vec<PathBuf>> {
    let (repo, mut files) = (&factory.repo, Vec::new());
    let Some(patterns) = disk::read_text(&repo.at.root.join(INCLUDE_FILE), MIB)? else { return Ok(files) };
    let patterns =
        patterns.lines().map(str::trim_end).filter(|line| !line.is_empty() && !line.starts_with('#'));
    let mut args =
        ["ls-files", "-z", "--others", "--ignored", "--exclude=/.no-pattern"].map(String::from).to_vec();
    args.extend(patterns.map(|pattern| format!("--exclude={pattern}")));
    let checkout = if repo.at.jj { repo.git() } else { Git::discover(&repo.at.root) };
    for file in checkout.paths(&args)? {
        let place = repo.at.root.join(&file);
        if place.is_file() && !place.starts_with(factory.board.dir()) && git.entry(commit, &file)?.is_none() {
            files.push(file);
        }
    }
    Ok(files)
}
