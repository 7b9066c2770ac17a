//! Reads a [`Mirror`] back: the agent's commits, and a commit of the files that it left.

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::mirror::{LITTER, Mirror};
use super::sweep::{self, Sweep};
use super::{Contents, changed_at};
use crate::disk::{self, KIB, MIB};
use crate::format::some_of;
use crate::repo::git::{self, Git, Merge, Oid};

/// git tries each pathspec on each file, so with more than this it is quicker to give it none.
const MAX_PATHSPECS: usize = 32;

/// A checkout as a run left it.
#[derive(Default)]
pub struct Snapshot {
    pub commit: Oid,
    /// The job's branch, if the agent has gone back from it: to look at the target, to bisect or to rebase.
    left_behind: Option<Oid>,
    /// The commits that the agent's `HEAD` has been at.
    visited: Vec<Oid>,
    /// The agent's other branches and its stashes.
    pub others: BTreeSet<Oid>,
    /// Why some of the agent's own commits are left out, if they are.
    pub trouble: Option<String>,
}

impl Snapshot {
    /// Makes `commit` follow from where the run started, wherever the agent's own git has been. If it is unclear
    /// what the agent meant, its last files are left out, and returned with the reason.
    pub(super) fn bring_to_branch(
        &mut self,
        git: &Git,
        contents: &Contents,
        message: &str,
    ) -> Result<Option<(String, Oid)>> {
        let (start, last, mut doubt) = (&contents.commit, self.commit.clone(), None);
        if let Some(tip) = &self.left_behind {
            // An included file that the agent committed there must not land.
            let has_secrets = contents.included.iter().any(|file| !matches!(git.entry(tip, file), Ok(None)));
            let tip = if has_secrets { start } else { tip };
            self.commit = match git.merge(tip, &last)? {
                Merge::Clean(tree) if tree == git.tree_of(tip)? => tip.clone(),
                Merge::Clean(tree) => git.commit(&tree, &[tip, &last], message, false)?,
                Merge::Conflicted(_, files) => {
                    doubt = Some(format!(
                        "the agent ended away from its branch, which conflicts in {}",
                        some_of(&files)
                    ));
                    tip.clone()
                }
            };
        }
        // It has amended or reset what it was given, so git would not measure its change from there.
        if !git.contains(&self.commit, start)? {
            let undone = self.undone(git, contents)?;
            if undone.is_empty() {
                self.commit =
                    git.commit(&git.tree_of(&self.commit)?, &[start, &self.commit], message, false)?;
            } else {
                doubt = Some(format!(
                    "the agent went back in history, and would undo the target's {}",
                    some_of(&undone)
                ));
                self.commit = start.clone();
            }
        }
        Ok(doubt.map(|why| (why, last)))
    }

    /// The files that the target has changed, and that the agent has in their old form from going back before that.
    fn undone(
        &self,
        git: &Git,
        Contents { commit: start, target_tip, .. }: &Contents,
    ) -> Result<Vec<String>> {
        let is_earlier = |commit: &Oid| commit != start && git.contains(start, commit).unwrap_or(false);
        let base = git.merge_base(start, target_tip)?.filter(|_| self.visited.iter().any(is_earlier));
        let Some(base) = base else { return Ok(Vec::new()) };
        let Some(fork) = git.merge_base(&self.commit, &base)? else { return Ok(Vec::new()) };
        let mut undone = Vec::new();
        for change in git.changes(&fork, &base)? {
            if git.entry(&self.commit, &change.path)? == change.old
                && git.entry(start, &change.path)? != change.old
            {
                undone.push(change.path.display().to_string());
            }
        }
        Ok(undone)
    }
}

impl Mirror {
    /// What differs from the commit that was checked out, and is not ignored.
    pub fn changed_files(&self, kept: &[String]) -> Result<Vec<PathBuf>> {
        changed_files(&self.git, kept, &[])
    }

    /// Copies the agent's commits to the repository, and notes them in `found`. Those that are damaged are left out.
    fn import_commits(&self, known: &[&str], branch: Option<&str>, found: &mut Snapshot) -> Result<()> {
        if !self.has_git_dir() {
            return Ok(());
        }
        let (dir, ours) = (self.tree.join(".git"), self.git.objects()?);
        sweep::keep_plain_files(&dir)?;
        // What it borrows is here already, and the file could lead anywhere.
        disk::remove(&dir.join("objects/info/alternates"))?;
        let theirs = ours.beside(&dir)?;
        let mut note = |error: anyhow::Error| found.trouble = Some(format!("{error:#}"));
        // Before a branch's first commit there is no `HEAD`.
        let head = theirs.follow("HEAD").map_err(&mut note).unwrap_or_default();
        // Only its log has all of the stash.
        let stashes = logged_commits(&dir.join("logs/refs/stash"))?;
        found.visited = logged_commits(&dir.join("logs/HEAD"))?;
        let branches = theirs.branches("").map_err(&mut note).unwrap_or_default();
        let branch_tip = branch.and_then(|branch| branches.get(branch).cloned());
        let mut tips = BTreeSet::from_iter(branches.into_values().chain(stashes).chain(head.clone()));
        tips.retain(|tip| {
            !known.contains(&tip.as_str()) && ours.import(&theirs, tip, known).map_err(&mut note).is_ok()
        });
        // A history that starts from nothing could never be merged.
        let usable = |tip: Option<Oid>| match tip {
            Some(tip)
                if known.contains(&&*tip)
                    || (tips.contains(&tip) && self.git.are_related(&tip, known[0])?) =>
            {
                Ok(Some(tip))
            }
            _ => anyhow::Ok(None),
        };
        found.commit = usable(head)?.unwrap_or(known[0].to_owned());
        if let Some(tip) = usable(branch_tip)?.filter(|tip| *tip != found.commit) {
            let is_rebasing = ["rebase-merge", "rebase-apply"].iter().any(|state| dir.join(state).exists());
            found.left_behind =
                (is_rebasing || known.contains(&&*found.commit) || self.git.contains(&tip, &found.commit)?)
                    .then_some(tip);
        }
        found.others = tips;
        found.others.remove(&found.commit);
        Ok(())
    }

    /// Commits the checkout as it is, on top of whatever the agent committed. `known` starts with the commit
    /// that was checked out.
    pub(super) fn snapshot(
        &self,
        known: &[&str],
        branch: Option<&str>,
        contents: &Contents,
        message: &str,
    ) -> Result<Snapshot> {
        sweep::grant(&self.tree, 0o700)?;
        let mut found = Snapshot { commit: known[0].to_owned(), ..Snapshot::default() };
        // The files are saved even if the agent broke its repository.
        if let Err(error) = self.import_commits(known, branch, &mut found) {
            found.trouble = Some(format!("{error:#}"));
        }
        let head = found.commit.clone();
        if head != known[0] && contents.included.is_empty() && self.is_all_committed(&head, contents)? {
            return Ok(found);
        }

        let git = self.on_copy_of_index(&head, head == known[0])?;
        let sweep = Sweep::of(&self.tree, &self.index_copy(), &head, &contents.keep)?;
        let suspects: Vec<_> = sweep.touched.iter().chain(&sweep.new_files).cloned().collect();
        let only = Some(suspects)
            .filter(|suspects| sweep.is_complete(&contents.kept) && suspects.len() <= MAX_PATHSPECS);
        let (nested, mut gone) = self.nested_repositories(&git, sweep)?;
        let mut files = match only {
            Some(only) if only.is_empty() => Vec::new(),
            only => self.files_to_save(&git, &head, nested, &only.unwrap_or_default(), contents)?,
        };
        let untracked = self.untracked_by_agent(&git, &head)?;
        files.retain(|file| !untracked.contains(file));
        gone.extend(untracked);
        gone.extend(contents.included.iter().filter(|_| head != known[0]).cloned());
        let (aside, files) = self.part_worktrees(files);
        found.commit = self.commit_files(&git, head, files, gone, message)?;
        if !aside.is_empty() {
            found.others.insert(self.commit_files(&git, found.commit.clone(), aside, Vec::new(), message)?);
        }
        Ok(found)
    }

    /// Parts the files in the agent's own `git worktree`s, which are copies of the project, from the others.
    fn part_worktrees(&self, files: Vec<PathBuf>) -> (Vec<PathBuf>, Vec<PathBuf>) {
        let mut worktrees = Vec::new();
        for record in disk::entries(&self.tree.join(".git/worktrees")).unwrap_or_default() {
            let link =
                disk::read_tail(&record.join("gitdir"), 0, 4 * KIB).unwrap_or_default().unwrap_or_default();
            let place = record.join(link.trim_end()).parent().and_then(|place| place.canonicalize().ok());
            worktrees.extend(place.filter(|place| place.starts_with(&self.tree) && *place != self.tree));
        }
        let is_in_one = |file: &Path| {
            worktrees.iter().any(|place| file.starts_with(place)) && file.symlink_metadata().is_ok()
        };
        files.into_iter().partition(|file| is_in_one(&self.tree.join(file)))
    }

    /// As [`Self::snapshot`], without the agent's commits and other repositories. It leaves the checkout alone.
    pub(super) fn checkpoint(&self, contents: &Contents, message: &str) -> Result<Oid> {
        let (git, head) = (self.on_copy_of_index(&contents.commit, true)?, &contents.commit);
        let mut files = self.files_to_save(&git, head, Vec::new(), &[], contents)?;
        // It would point to a commit that is nowhere else.
        files.retain(|file| !contents.submodules.iter().any(|submodule| submodule.path == *file));
        self.commit_files(&git, head.clone(), self.part_worktrees(files).1, Vec::new(), message)
    }

    fn index_copy(&self) -> PathBuf {
        self.index.with_added_extension("saving")
    }

    /// Saving works on a copy, so that it can be repeated, and so that the next checkout writes afresh all that
    /// the agent touched. git replaces an index and never writes into one, so a link will do.
    fn on_copy_of_index(&self, head: &str, is_checked_out: bool) -> Result<Git> {
        let copy = self.index_copy();
        disk::remove(&copy)?;
        disk::remove(&copy.with_added_extension("lock"))?;
        let linked = disk::if_found(fs_err::hard_link(&self.index, &copy))?.is_some();
        let git = self.git.clone().with_index(&copy);
        if !is_checked_out || !linked {
            git.run(&["read-tree", "--reset", "-i", head])?;
        }
        Ok(git)
    }

    /// What the agent changed since `head`, also in `nested` repositories. Those would be committed as pointers to
    /// nowhere, but git looks into any folder where it tracks a file. So each is given one that does not exist,
    /// and that is then listed as deleted.
    fn files_to_save(
        &self,
        git: &Git,
        head: &str,
        mut nested: Vec<PathBuf>,
        only: &[PathBuf],
        contents: &Contents,
    ) -> Result<Vec<PathBuf>> {
        let is_placed = |file: &Path| {
            contents.placed.get(file).is_some_and(|&at| at == changed_at(&self.tree.join(file)))
        };
        let (mut opened, mut files) = (BTreeSet::new(), None);
        loop {
            nested.retain(|folder| !folder.ancestors().any(is_placed) && opened.insert(folder.clone()));
            if let Some(files) = files.filter(|_| nested.is_empty()) {
                return Ok(files);
            }
            let entry = |folder: &PathBuf| {
                let mut entry = OsString::from(format!("100644 {head}\t"));
                entry.push(folder.join(".bop-absent"));
                entry
            };
            git.feed_paths(
                &["update-index", "-z", "--index-info"],
                &Vec::from_iter(nested.iter().map(entry)),
            )?;
            let mut listed = changed_files(git, &contents.kept, only)?;
            listed.retain(|file| !is_placed(file) && !contents.included.contains(file));
            // The sweep does not look into a folder that is named like a cache.
            let is_folder = |file: &&PathBuf| file.as_os_str().as_encoded_bytes().ends_with(b"/");
            nested = listed.iter().filter(is_folder).cloned().collect();
            files = Some(listed);
        }
    }

    /// `head`, or a commit after it that has `files` as they are now and lacks what is `gone`.
    fn commit_files(
        &self,
        git: &Git,
        head: Oid,
        files: Vec<PathBuf>,
        mut gone: Vec<PathBuf>,
        message: &str,
    ) -> Result<Oid> {
        let (mut present, sparse) = (Vec::new(), LazyCell::new(|| self.left_out_by_agent(&head)));
        for file in files {
            let place = self.tree.join(&file);
            let below_link = file.ancestors().skip(1).any(|above| self.tree.join(above).is_symlink());
            let kind = if below_link { None } else { disk::if_found(fs_err::symlink_metadata(&place))? };
            // The only folder that git records is a submodule.
            if kind.is_some_and(|kind| !kind.is_dir() || place.join(".git").exists()) {
                sweep::grant(&place, 0o400)?;
                present.push(file);
            } else if !file.ancestors().any(|above| sparse.contains(above)) {
                gone.push(file);
            }
        }
        let mut commit = head.clone();
        if !present.is_empty() || !gone.is_empty() {
            git.feed_paths(&["update-index", "--force-remove", "-z", "--stdin"], &gone)?;
            git.feed_paths(&["update-index", "--add", "--remove", "--replace", "-z", "--stdin"], &present)?;
            let tree = git.run(&["write-tree"])?;
            if tree != self.git.tree_of(&commit)? {
                commit = self.git.commit(&tree, &[&commit], message, false)?;
            }
        }
        Ok(commit)
    }

    fn agents_index(&self) -> Option<PathBuf> {
        Some(self.tree.join(".git/index"))
            .filter(|index| index.symlink_metadata().is_ok_and(|index| index.is_file()))
    }

    /// The files and folders that the agent's `git sparse-checkout` took off the disk, and did not delete.
    fn left_out_by_agent(&self, commit: &str) -> BTreeSet<PathBuf> {
        self.agents_index().and_then(|index| sweep::skipped(&index, commit).ok()).unwrap_or_default()
    }

    /// The ignored files that the agent has taken out of its index and left on the disk, as by `git rm --cached`.
    fn untracked_by_agent(&self, git: &Git, head: &str) -> Result<BTreeSet<PathBuf>> {
        let written = |index: &Path| index.metadata().and_then(|index| index.modified()).ok();
        let tree = self.git.tree_of(head)?;
        let index = self.agents_index().filter(|index| written(index) != written(&self.index));
        let Some(Ok(mut dropped)) = index.map(|index| sweep::lacking(&index, &self.index_copy(), &tree))
        else {
            return Ok(BTreeSet::new());
        };
        dropped.retain(|file| self.tree.join(file).symlink_metadata().is_ok());
        if dropped.is_empty() {
            return Ok(dropped);
        }
        let ignored = git.paths(&["ls-files", "-z", "--cached", "--ignored", "--exclude-standard"])?;
        Ok(ignored.into_iter().filter(|file| dropped.contains(file)).collect())
    }

    /// Whether the agent's own index shows that the checkout is exactly `head`, which spares two processes.
    /// It is only read, and by bop itself. An agent that forged it would lose nothing but its own work.
    fn is_all_committed(&self, head: &str, contents: &Contents) -> Result<bool> {
        let Some(Ok(sweep)) =
            self.agents_index().map(|index| Sweep::of(&self.tree, &index, head, &contents.keep))
        else {
            return Ok(false);
        };
        let is_exact = sweep.touched.is_empty() && sweep.new_files.is_empty() && !sweep.is_racy;
        Ok(is_exact && sweep.is_complete(&contents.kept) && sweep.tree == Some(self.git.tree_of(head)?))
    }

    /// The repositories within that are not submodules, and the folders that the agent committed as if they were.
    /// Also returns the pointers that it dropped from the index, as their folders are gone.
    fn nested_repositories(&self, git: &Git, sweep: Sweep) -> Result<(Vec<PathBuf>, Vec<PathBuf>)> {
        let mut found = sweep.repositories;
        let entries =
            if sweep.has_pointers { git.feed(&["ls-files", "-z", "--stage"], &[])? } else { Vec::new() };
        let mut gone = Vec::new();
        let pointers = git::fields(&entries).filter(|entry| entry.starts_with(b"160000 "));
        for pointer in pointers.filter_map(|entry| after(b'\t', entry)) {
            let place = self.tree.join(&pointer);
            if !place.is_dir() || fs_err::canonicalize(&place)? != place {
                gone.push(pointer);
            } else if !disk::entries(&place)?.is_empty() {
                found.push(pointer);
            }
        }
        // git lists nothing while a link is in a pointer's way.
        git.feed_paths(&["update-index", "--force-remove", "-z", "--stdin"], &gone)?;
        if !found.is_empty() && self.tree.join(".gitmodules").is_file() {
            let args = ["config", "--file=.gitmodules", "--no-includes", "-z", "--get-regexp", r"\.path$"];
            // It fails if the file names no submodule.
            for submodule in
                git::fields(&git.attempt(&args, &[])?.stdout).filter_map(|entry| after(b'\n', entry))
            {
                found.retain(|folder| !folder.starts_with(&submodule));
            }
        }
        Ok((found, gone))
    }
}

/// Each line of a ref's log starts with the old commit and the new.
fn logged_commits(log: &Path) -> Result<Vec<Oid>> {
    let log = disk::read_tail(log, 0, MIB)?.unwrap_or_default();
    let is_name = |word: &&str| word.bytes().all(|byte| byte.is_ascii_hexdigit());
    Ok(log.lines().filter_map(|line| line.split(' ').nth(1)).filter(is_name).map(String::from).collect())
}

/// The path that ends an entry of a listing.
fn after(separator: u8, entry: &[u8]) -> Option<PathBuf> {
    entry.splitn(2, |&byte| byte == separator).nth(1).map(git::path)
}

/// `git status` and `git add` would not do: they run git in any nested repository, under settings that the
/// agent wrote. If `only` is empty, git looks at the whole checkout.
fn changed_files(git: &Git, kept: &[String], only: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut args =
        ["ls-files", "-z", "--others", "--modified", "--exclude-standard"].map(PathBuf::from).to_vec();
    args.extend(
        kept.iter().map(String::as_str).chain([LITTER]).map(|pattern| format!("--exclude={pattern}").into()),
    );
    args.extend([PathBuf::from("--")].into_iter().chain(only.iter().cloned()));
    git.paths(&args)
}
