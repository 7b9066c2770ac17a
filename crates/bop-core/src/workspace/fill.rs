//! Readies a workspace: the commit's files, its submodules, and the files that `.worktreeinclude` names.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::mirror::Seed;
use super::{Contents, Submodule, Workspace, changed_at};
use crate::disk::{self, Durability, KIB};
use crate::repo::git::{self, Git};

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
            if git.lookup(&format!("{commit}:{name}"))?.is_none() {
                self.contents.kept.push(format!("/{name}"));
            }
        }
        let mirror = self.mirror();
        mirror.check_out(commit, &self.contents.keep, &self.contents.kept)?;
        disk::remove(&self.dir.join("tmp"))?;
        self.fill_submodules(git, Path::new(""), commit)?;
        self.copy_included(git)?;
        let tags = disk::if_found(fs_err::read(self.factory.pool.dir.join("tags")))?.unwrap_or_default();
        let branches =
            [(repo.target.as_str(), target_tip)].into_iter().chain(branch.map(|branch| (branch, commit)));
        mirror.write_git_dir(&Seed { commit, branch, branches: branches.collect(), tags })?;
        mirror.exclude(&self.contents.kept, &self.contents.included)
    }

    /// Fills submodules from the user's own copies of them, as the network may need keys that are hidden.
    fn fill_submodules(&mut self, git: &Git, within: &Path, commit: &str) -> Result<()> {
        if git.lookup(&format!("{commit}:.gitmodules"))?.is_none() {
            return Ok(());
        }
        let repo = &self.factory.repo;
        for entry in git::fields(&git.feed(&["ls-tree", "-r", "-z", commit], &[])?) {
            let Some(rest) = entry.strip_prefix(b"160000 commit ") else { continue };
            let (commit, path) =
                rest.split_at(rest.iter().position(|&byte| byte == b'\t').unwrap_or_default());
            let (commit, path) =
                (String::from_utf8_lossy(commit).into_owned(), within.join(git::path(&path[1..])));
            if repo
                .shared_settings
                .get(&format!("submodule.{}.active", path.display()))
                .is_some_and(|active| active == "false")
            {
                // git cleans nothing in a submodule's folder.
                disk::entries(&self.tree.join(&path))?.iter().try_for_each(|left| disk::remove(left))?;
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
            let git = Git::discover(&source);
            git.lookup(&commit)?.with_context(advice)?;
            let git_dir = git.run(&["rev-parse", "--path-format=absolute", "--git-common-dir"])?.into();
            let submodule = Submodule { path: path.clone(), git_dir, commit: commit.clone() };
            let mirror = self.submodule_mirror(&submodule);
            mirror.check_out(&commit, &self.contents.keep, &[])?;
            mirror.write_git_dir(&Seed {
                commit: &commit,
                branch: None,
                branches: Vec::new(),
                tags: Vec::new(),
            })?;
            self.contents.submodules.push(submodule);
            self.fill_submodules(&git, &path, &commit)?;
        }
        Ok(())
    }

    fn copy_included(&mut self, git: &Git) -> Result<()> {
        let root = &self.factory.repo.at.root;
        let Some(patterns) = disk::read_text(&root.join(".worktreeinclude"), 1024 * KIB)? else {
            return Ok(());
        };
        let patterns =
            patterns.lines().map(str::trim_end).filter(|line| !line.is_empty() && !line.starts_with('#'));
        let mut args =
            ["ls-files", "-z", "--others", "--ignored", "--exclude=/.no-pattern"].map(String::from).to_vec();
        args.extend(patterns.map(|pattern| format!("--exclude={pattern}")));
        let checkout = if self.factory.repo.at.jj { self.factory.repo.git() } else { Git::discover(root) };
        for file in checkout.paths(&args)?.into_iter().filter(|file| root.join(file).is_file()) {
            let (from, to) = (fs_err::canonicalize(root.join(&file))?, self.tree.join(&file));
            let tracked = git.lookup(&format!("{}:{}", self.contents.commit, file.display()))?.is_some();
            // A link on the job's branch must not lead the copy out of the workspace.
            let linked = file.ancestors().skip(1).any(|folder| self.tree.join(folder).is_symlink());
            if !tracked && !linked && !root.join(&file).starts_with(self.factory.board.dir()) {
                fs_err::create_dir_all(to.parent().unwrap_or(&self.tree))?;
                disk::remove(&to)?;
                disk::clone_tree(&from, &to, Durability::Volatile)?;
                self.contents.included.insert(file);
            }
        }
        Ok(())
    }

    /// Takes note of what set-up has written, so that it is not mistaken for the agent's work.
    pub fn note_setup(&mut self) -> Result<()> {
        let mirror = self.mirror();
        let placed = mirror.changed_files(&self.contents.kept)?;
        self.contents.placed =
            placed.into_iter().map(|file| (file.clone(), changed_at(&self.tree.join(file)))).collect();
        mirror.exclude(&self.contents.kept, self.contents.included.iter().chain(self.contents.placed.keys()))
    }
}
