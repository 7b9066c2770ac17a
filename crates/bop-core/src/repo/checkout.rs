//! Moves the target branch, and keeps the user's checkout of it in step without harming it.
//!
//! `git merge --ff-only` would overwrite ignored files, and if it is killed it leaves a lock that nobody can
//! tell from the user's. So bop takes git's lock itself, in a way that it can recognise later:
//!
//! 1. Link a file that says "bop" to `index.lock`. The user's git can now change nothing.
//! 2. Make sure that no file of the user's is in the way.
//! 3. Move the branch, provided that it has not moved. This is the moment of landing.
//! 4. Update the files and a copy of the index, rename the copy into place, and unlock.
//!
//! After a crash, [`recover`] finishes step 4 if step 3 happened.

use std::collections::HashSet;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};

use super::git::{self, Change, Git, branch_ref};
use super::{Repo, jj};
use crate::disk::{self, KIB, MIB};
use crate::format::some_of;
use crate::process::{self, crash_point};

const LOCK_TEXT: &str =
    "bop is landing commits here. If it was stopped, `bop merge-gate --once` finishes and unlocks.\n";
/// Editors and prompts take the index lock for a moment all the time.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);

/// A working tree of the user's.
pub struct Checkout {
    pub root: PathBuf,
    git_dir: PathBuf,
    pub branch: Option<String>,
}

/// All working trees. They are read from git's folder: `git worktree list` does not say where each one's
/// own git folder is, and that is where a rebase shows.
pub fn all(repo: &Repo) -> Result<Vec<Checkout>> {
    let common = &repo.at.git_dir;
    let mut places = Vec::new();
    if repo.at.root.join(".git").is_dir() {
        places.push((repo.at.root.clone(), common.clone()));
    } else if !repo.at.jj {
        let listed = repo.git().feed(&["worktree", "list", "--porcelain", "-z"], &[])?;
        let mut lines = git::fields(&listed);
        let main = lines.next().and_then(|line| line.strip_prefix(b"worktree ")).map(git::path);
        // In a submodule, git lists its own folder as the working tree.
        let main = main.map(|root| if root == *common { repo.at.root.clone() } else { root });
        places.extend(main.filter(|_| lines.next() != Some(b"bare")).map(|root| (root, common.clone())));
    }
    for git_dir in disk::entries(&common.join("worktrees"))? {
        let link = disk::read_text(&git_dir.join("gitdir"), MIB)?.map(|link| git_dir.join(link.trim_end()));
        places.extend(
            link.filter(|link| link.exists()).and_then(|link| Some((link.parent()?.to_owned(), git_dir))),
        );
    }
    let checkout = |(root, git_dir): (PathBuf, PathBuf)| {
        let head = disk::read_text(&git_dir.join("HEAD"), MIB)?.unwrap_or_default();
        let branch = match head.trim_end().strip_prefix("ref: refs/heads/") {
            // With reftables, the file is a placeholder.
            Some(".invalid") => Some(Git::at(&git_dir, &root).run(&["branch", "--show-current"])?),
            branch => branch.map(String::from),
        };
        Ok(Checkout { root, git_dir, branch })
    };
    places.into_iter().map(checkout).collect()
}

/// The branches that the user is on, is rebasing or, with Jujutsu, has built on.
pub fn branches_in_use(repo: &Repo) -> Result<HashSet<String>> {
    let mut in_use = HashSet::new();
    if repo.at.jj {
        in_use.extend(jj::bookmarks_in_use(&repo.at.root)?);
    }
    for checkout in all(repo)? {
        in_use.extend(checkout.rebasing()?);
        in_use.extend(checkout.branch);
    }
    Ok(in_use)
}

/// What the user is in the middle of, and has not committed, where the target is checked out.
#[derive(Default)]
pub struct Survey {
    busy: Option<String>,
    changed: Vec<(PathBuf, Vec<PathBuf>)>,
}

impl Survey {
    pub fn take(repo: &Repo) -> Result<Self> {
        let mut survey = Self::default();
        for checkout in all(repo)? {
            survey.busy = survey.busy.or(checkout.busy(&repo.target)?);
            if checkout.branch.as_ref() == Some(&repo.target) {
                let is_free = process::wait_until(LOCK_PATIENCE, || Ok(!checkout.lock_path().exists()))?;
                survey.busy = survey.busy.or((!is_free).then(|| checkout.locked()));
                survey.changed.push((checkout.root.clone(), changed_files(&checkout.git())?));
            }
        }
        Ok(survey)
    }

    /// Why `changes` cannot land now.
    pub fn obstacle(&self, changes: &[Change]) -> Option<String> {
        self.busy
            .clone()
            .or_else(|| self.changed.iter().find_map(|(root, changed)| overwrites(root, changed, changes)))
    }
}

fn changed_files(git: &Git) -> Result<Vec<PathBuf>> {
    let args =
        ["status", "--porcelain", "-z", "--untracked-files=no", "--no-renames", "--ignore-submodules=all"];
    Ok(git::fields(&git.feed(&args, &[])?).map(|line| git::path(&line[3..])).collect())
}

fn overwrites(root: &Path, changed: &[PathBuf], changes: &[Change]) -> Option<String> {
    let files: Vec<_> =
        in_the_way(root, changed, changes).iter().map(|file| file.display().to_string()).collect();
    let advice = "commit or move them, and it lands";
    (!files.is_empty()).then(|| {
        format!("it would overwrite uncommitted files in {}: {}; {advice}", root.display(), some_of(&files))
    })
}

/// The user's files that `changes` would touch: those in `changed`, and those that git does not track.
pub(super) fn in_the_way(root: &Path, changed: &[PathBuf], changes: &[Change]) -> Vec<PathBuf> {
    let changed: HashSet<_> = changed.iter().map(PathBuf::as_path).collect();
    let removed: HashSet<_> =
        changes.iter().filter(|change| change.new.is_none()).map(|change| &*change.path).collect();
    let mut files = Vec::new();
    // git leaves a submodule's folder as it is, unless a file takes its place: then it deletes all in it.
    let is_folder = |change: &Change| root.join(&change.path).symlink_metadata().is_ok_and(|it| it.is_dir());
    let is_spared = |change: &Change| {
        change.is_submodule && is_folder(change) && (change.becomes_submodule || change.new.is_none())
    };
    for change in changes.iter().filter(|change| !is_spared(change)) {
        let mut above = change.path.ancestors().skip(1).filter(|folder| !folder.as_os_str().is_empty());
        if changed.contains(&*change.path) {
            files.push(change.path.clone());
        } else if change.old.is_some() && !is_folder(change) {
            continue;
        } else if let Some(file) =
            above.find(|folder| root.join(folder).symlink_metadata().is_ok_and(|it| !it.is_dir()))
        {
            files.extend((!removed.contains(file)).then(|| file.to_owned()));
        } else {
            let below =
                disk::walk(&root.join(&change.path)).flatten().filter(|entry| !entry.file_type().is_dir());
            let mut below = below.filter_map(|entry| Some(entry.path().strip_prefix(root).ok()?.to_owned()));
            files
                .extend(below.find(|file| !removed.contains(&**file) && !is_same_file(root, file, &removed)));
        }
    }
    files.dedup();
    files
}

/// Where file names ignore case, a rename to another case finds its own old file in the way.
fn is_same_file(root: &Path, file: &Path, removed: &HashSet<&Path>) -> bool {
    use std::os::unix::fs::MetadataExt;
    let inode = |file: &Path| root.join(file).symlink_metadata().map(|file| file.ino()).ok();
    removed.iter().any(|old| old.as_os_str().eq_ignore_ascii_case(file) && inode(old) == inode(file))
}

impl Checkout {
    fn git(&self) -> Git {
        Git::at(&self.git_dir, &self.root)
    }

    fn lock_path(&self) -> PathBuf {
        self.git_dir.join("index.lock")
    }

    fn index_copy(&self) -> PathBuf {
        self.git_dir.join("index.bop")
    }

    fn locked(&self) -> String {
        format!(
            "{} exists; it lands when that git command ends, or when you delete a stale lock",
            self.lock_path().display()
        )
    }

    /// The branches that a rebase here will move when it ends.
    fn rebasing(&self) -> Result<Vec<String>> {
        let mut branches = Vec::new();
        for name in ["rebase-merge/head-name", "rebase-apply/head-name", "rebase-merge/update-refs"] {
            let refs = disk::read_text(&self.git_dir.join(name), MIB)?.unwrap_or_default();
            branches
                .extend(refs.lines().filter_map(|name| name.strip_prefix("refs/heads/")).map(String::from));
        }
        Ok(branches)
    }

    fn busy(&self, target: &str) -> Result<Option<String>> {
        let mut operation = self.rebasing()?.iter().any(|branch| branch == target).then_some("rebase");
        if self.branch.as_deref() == Some(target) {
            let signs = [
                ("MERGE_HEAD", "merge"),
                ("CHERRY_PICK_HEAD", "cherry-pick"),
                ("REVERT_HEAD", "revert"),
                ("rebase-apply", "`git am`"),
            ];
            operation = operation
                .or(signs.iter().find(|(file, _)| self.git_dir.join(file).exists()).map(|(_, name)| *name));
        }
        Ok(operation.map(|name| {
            format!(
                "a {name} on {target} is under way in {}; it lands once you finish or abort that",
                self.root.display()
            )
        }))
    }

    /// Takes the index lock, unless the user holds it, and makes the copy of the index to work on.
    fn lock(&self) -> Result<Option<Git>> {
        let label = self.git_dir.join("index.lock.bop");
        disk::write(&label, LOCK_TEXT)?;
        let locked =
            process::wait_until(LOCK_PATIENCE, || match fs_err::hard_link(&label, self.lock_path()) {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error.into()),
                linked => Ok(linked.is_ok()),
            })?;
        disk::remove(&label)?;
        crash_point();
        locked.then(|| self.copy_index()).transpose()
    }

    fn copy_index(&self) -> Result<Git> {
        self.remove_index_copy()?;
        // git replaces an index and never writes into one, so a link will do, and it keeps the file's time.
        disk::if_found(fs_err::hard_link(self.git_dir.join("index"), self.index_copy()))?;
        Ok(self.git().with_index(&self.index_copy()))
    }

    fn remove_index_copy(&self) -> Result<()> {
        disk::remove(&self.index_copy())?;
        disk::remove(&self.git_dir.join("index.bop.lock"))
    }

    fn is_locked_by_bop(&self) -> Result<bool> {
        Ok(disk::read_tail(&self.lock_path(), 0, KIB)?.as_deref() == Some(LOCK_TEXT))
    }

    fn unlock(&self) -> Result<()> {
        self.remove_index_copy()?;
        if self.is_locked_by_bop()? { disk::remove(&self.lock_path()) } else { Ok(()) }
    }

    /// Puts the updated index in place, once the files that it describes are safe on disk.
    fn commit_index(&self, changes: &[Change]) -> Result<()> {
        let written = changes.iter().map(|change| self.root.join(&change.path));
        disk::sync_all(&Vec::from_iter(
            written.filter(|file| file.symlink_metadata().is_ok_and(|file| file.is_file())),
        ))?;
        disk::replace(&self.index_copy(), &self.git_dir.join("index"))?;
        self.unlock()
    }

    /// Whether the index still has `commit`'s versions of the files in `changes`.
    fn has_index_of(&self, commit: &str, changes: &[Change]) -> Result<bool> {
        let staged = HashSet::<PathBuf>::from_iter(self.git().paths(&[
            "diff-index",
            "--cached",
            "--name-only",
            "-z",
            commit,
        ])?);
        Ok(!changes.is_empty() && changes.iter().all(|change| !staged.contains(&change.path)))
    }

    /// Step 4 again, on files that may be old, new, half written, or edited since.
    fn catch_up(&self, old: &str, new: &str, changes: &[Change]) -> Result<()> {
        let git = self.copy_index()?;
        let mut stale = Vec::new();
        for change in changes.iter().filter(|change| !change.is_submodule) {
            let file = self.root.join(&change.path);
            let content = if file.is_symlink() {
                Some(fs_err::read_link(&file)?.into_os_string().into_encoded_bytes())
            } else {
                file.is_file().then(|| fs_err::read(&file)).transpose()?
            };
            let version = |oid: &Option<String>| {
                let mut path = OsString::from("--path=");
                path.push(&change.path);
                let read = |oid: &str| {
                    git.feed(&["cat-file".as_ref(), "--filters".as_ref(), &*path, oid.as_ref()], &[])
                };
                oid.as_deref().map(read).transpose()
            };
            let (before, after) = (version(&change.old)?, version(&change.new)?);
            // A file that was cut short is the start of its new version. Anything else is the user's edit.
            if content.is_none_or(|content| {
                before.as_ref() == Some(&content) || after.is_some_and(|after| after.starts_with(&content))
            }) {
                stale.push(change);
            }
        }
        for file in
            stale.iter().filter(|change| change.new.is_none()).map(|change| self.root.join(&change.path))
        {
            if !file.is_dir() {
                disk::remove(&file)?;
            }
        }
        git.run(&["read-tree", "-m", "-i", old, new])?;
        let written: Vec<_> =
            stale.iter().filter(|change| change.new.is_some()).map(|change| &change.path).collect();
        git.feed_paths(&["checkout-index", "--force", "--index", "-z", "--stdin"], &written)?;
        self.commit_index(changes)
    }
}

pub enum Advance {
    Done,
    /// The target is no longer where it was.
    TargetMoved,
    Blocked(String),
}

/// Moves the target from `old` to `new`, which differ by `changes`. After an error, call [`recover`].
pub fn advance(repo: &Repo, git: &Git, old: Option<&str>, new: &str, changes: &[Change]) -> Result<Advance> {
    if repo.at.jj {
        jj::record_edits(&repo.at.root, &repo.target)?;
    }
    let mut locked = Vec::new();
    let mut obstacle = None;
    for checkout in all(repo)?.into_iter().filter(|checkout| checkout.branch.as_ref() == Some(&repo.target)) {
        match checkout.lock()? {
            Some(index) => locked.push((checkout, index)),
            None => obstacle = Some(checkout.locked()),
        }
    }
    repo.refresh()?;
    let now = all(repo)?;
    let on_target = now
        .iter()
        .filter(|checkout| checkout.branch.as_ref() == Some(&repo.target))
        .map(|checkout| &checkout.root);
    let switched = obstacle.is_none() && !on_target.eq(locked.iter().map(|(checkout, _)| &checkout.root));
    let moved = switched || git.branch(&repo.target)?.as_deref() != old;
    for checkout in &now {
        obstacle = obstacle.or(checkout.busy(&repo.target)?);
    }
    for (checkout, index) in locked.iter().filter(|_| !moved) {
        obstacle = obstacle.or(checkout.obstacle(index, old.unwrap_or(new), new, changes)?);
    }
    if moved || obstacle.is_some() {
        locked.iter().try_for_each(|(checkout, _)| checkout.unlock())?;
        return Ok(obstacle.filter(|_| !moved).map_or(Advance::TargetMoved, Advance::Blocked));
    }

    git.move_ref(&branch_ref(&repo.target), old, new, "bop: land")?;
    for (checkout, index) in &locked {
        index.run(&["read-tree", "-m", "-u", old.unwrap_or(new), new])?;
        checkout.commit_index(changes)?;
    }
    if repo.at.jj {
        jj::follow(&repo.at.root, old.unwrap_or(new), new, changes)?;
    }
    Ok(Advance::Done)
}

impl Checkout {
    /// Why the files cannot be updated. git has the last word, as it knows of changes that `status` hides.
    fn obstacle(&self, index: &Git, old: &str, new: &str, changes: &[Change]) -> Result<Option<String>> {
        if let Some(untracked) = overwrites(&self.root, &[], changes) {
            return Ok(Some(untracked));
        }
        let dry_run = || index.run(&["read-tree", "-m", "-u", "--dry-run", old, new]);
        if dry_run().is_ok() {
            return Ok(None);
        }
        // A file that was only touched looks changed until the index is refreshed.
        index.attempt(&["update-index", "-q", "--refresh"], &[])?;
        let Err(refusal) = dry_run() else { return Ok(None) };
        let named = overwrites(&self.root, &changed_files(index)?, changes);
        Ok(named.or(Some(format!("the files in {} cannot be updated: {refusal:#}", self.root.display()))))
    }
}

/// Puts things right after an [`advance`] that was cut short, once its processes are gone. Returns whether
/// the target has `new`.
pub fn recover(repo: &Repo, git: &Git, old: Option<&str>, new: &str) -> Result<bool> {
    let tip = git.branch(&repo.target)?;
    let landed =
        git.lookup(new)?.is_some() && tip.as_ref().map_or(Ok(false), |tip| git.contains(tip, new))?;
    let (old, checkouts) = (old.unwrap_or(new), all(repo)?);
    // git writes the new value into the ref's lock, which tells bop's own from the user's.
    let ref_lock = repo.at.git_dir.join(branch_ref(&repo.target) + ".lock");
    if disk::read_tail(&ref_lock, 0, KIB)?.is_some_and(|value| value.trim_end() == new) {
        disk::remove(&ref_lock)?;
    }
    for checkout in &checkouts {
        // git itself advises deleting a lock that is left over, and the user may have done so.
        let is_behind = tip.as_deref() == Some(new) && checkout.branch.as_ref() == Some(&repo.target);
        if !checkout.is_locked_by_bop()? {
            if !is_behind || !checkout.has_index_of(old, &git.changes(old, new)?)? {
                continue;
            }
            checkout.lock()?.with_context(|| checkout.locked())?;
        }
        if landed && checkout.branch.as_ref() == Some(&repo.target) {
            let caught_up = checkout.catch_up(old, new, &git.changes(old, new)?);
            caught_up.with_context(|| {
                format!("cannot finish updating the files in {}", checkout.root.display())
            })?;
        } else {
            checkout.unlock()?;
        }
    }
    if landed && repo.at.jj {
        jj::follow(&repo.at.root, old, new, &git.changes(old, new)?)?;
    }
    Ok(landed)
}
