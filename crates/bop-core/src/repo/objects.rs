//! git's objects and refs, read and written in this process.
//!
//! A card needs about thirty small answers from the repository, and a git process for each would cost more than all
//! the rest of its run. Whatever takes judgement, such as merging a file's lines or moving a ref, is left to git.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fs::{File, Permissions};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use flate2::Compression;
use flate2::write::ZlibEncoder;
use gix_index::hash::{Kind as Hash, ObjectId};
use gix_object::bstr::BString;
use gix_object::tree::{Entry, EntryKind};
use gix_object::{Exists, Find, FindExt, FindHeader, Kind, ObjectRef, Tree, TreeRef, WriteTo};
use gix_ref::{FullName, Target};
use tempfile::TempPath;

use super::git::{self, Change, Oid};
use crate::{disk, process};

/// Longer histories are left to git, which has a commit graph.
const NEAR_COMMITS: usize = 256;
/// As many symbolic refs in a row as git follows.
const MAX_SYMREFS: usize = 5;

/// Its tree, and its parent if it has just one.
type Commit = (ObjectId, Option<ObjectId>);
/// A file, and the place that it is meant for.
type Staged = (TempPath, PathBuf);
type Entries = BTreeMap<BString, (EntryKind, ObjectId)>;

pub struct Objects {
    git_dir: PathBuf,
    hash: Hash,
    store: gix_odb::Handle,
    /// Each job of a batch walks past the same commits.
    commits: RefCell<HashMap<ObjectId, Commit>>,
}

fn parse(oid: &str) -> Result<ObjectId> {
    oid.parse().ok().with_context(|| format!("{oid:?} names no object"))
}

impl Objects {
    pub fn open(git_dir: &Path) -> Result<Self> {
        // git reads this setting from no other file.
        let config = String::from_utf8_lossy(&fs_err::read(git_dir.join("config"))?).to_lowercase();
        let is_sha256 = config.lines().any(|line| line.replace([' ', '\t'], "") == "objectformat=sha256");
        Self::with_hash(git_dir, if is_sha256 { Hash::Sha256 } else { Hash::Sha1 })
    }

    /// Another repository of the same kind, which nothing is changing. Its settings are not read.
    pub fn beside(&self, git_dir: &Path) -> Result<Self> {
        let mut other = Self::with_hash(git_dir, self.hash)?;
        other.store.refresh_never();
        Ok(other)
    }

    fn with_hash(git_dir: &Path, hash: Hash) -> Result<Self> {
        // The folder that bop was started in may be gone.
        let options =
            gix_odb::store::init::Options { current_dir: Some(git_dir.to_owned()), ..Default::default() };
        let store = gix_odb::at_opts(git_dir.join("objects"), hash, None, options)
            .with_context(|| format!("cannot read the objects in {}", git_dir.display()))?;
        Ok(Self { git_dir: git_dir.to_owned(), hash, store, commits: RefCell::default() })
    }

    fn refs(&self) -> gix_ref::file::Store {
        gix_ref::file::Store::at(self.git_dir.clone(), self.hash)
    }

    /// Only git can read these.
    pub fn has_reftable(&self) -> bool {
        self.git_dir.join("reftable").is_dir()
    }

    /// Where the ref with this full name leads.
    pub fn follow(&self, name: &str) -> Result<Option<Oid>> {
        let (refs, mut name) = (self.refs(), FullName::try_from(name).ok());
        for _ in 0..MAX_SYMREFS {
            let Some(wanted) = name.take() else { break };
            // In git's order, which finds a ref while it is being packed.
            let found = match refs.try_find_loose(&wanted)?.filter(|found| found.name == wanted) {
                Some(loose) => Some(loose.target),
                None => {
                    refs.try_find(&wanted)?.filter(|found| found.name == wanted).map(|found| found.target)
                }
            };
            match found {
                Some(Target::Object(oid)) => return Ok(Some(oid.to_string())),
                Some(Target::Symbolic(next)) => name = Some(next),
                None => {}
            }
        }
        Ok(None)
    }

    /// The branches whose names start with `prefix`, which is empty or ends in a slash. As git does, this passes
    /// over refs that are broken.
    pub fn branches(&self, prefix: &str) -> Result<BTreeMap<String, Oid>> {
        let (refs, prefix) = (self.refs(), git::branch_ref(prefix));
        let all = refs.iter()?;
        let branches = all.prefixed(prefix.as_str().try_into()?)?.flatten();
        Ok(branches
            .filter_map(|it| Some((it.name.shorten().to_string(), it.target.try_id()?.to_string())))
            .collect())
    }

    pub fn has(&self, oid: &str) -> bool {
        parse(oid).is_ok_and(|oid| oid.kind() == self.hash && self.store.exists(&oid))
    }

    fn commit(&self, oid: ObjectId) -> Result<Commit> {
        if let Some(&known) = self.commits.borrow().get(&oid) {
            return Ok(known);
        }
        let mut bytes = Vec::new();
        let mut commit = self
            .store
            .find_commit_iter(&oid, &mut bytes)
            .with_context(|| format!("the commit {oid} is missing"))?;
        let (tree, parents) = (commit.tree_id()?, Vec::from_iter(commit.parent_ids()));
        Ok(*self
            .commits
            .borrow_mut()
            .entry(oid)
            .or_insert((tree, parents.first().copied().filter(|_| parents.len() == 1))))
    }

    /// The tree of a commit, or a tree itself.
    fn tree(&self, oid: &str) -> Result<ObjectId> {
        let oid = parse(oid)?;
        self.commit(oid).map(|(tree, _)| tree).or_else(|error| match self.store.try_header(&oid)? {
            Some(header) if header.kind == Kind::Tree => Ok(oid),
            _ => Err(error),
        })
    }

    pub fn tree_of(&self, commit: &str) -> Result<Oid> {
        self.tree(commit).map(|tree| tree.to_string())
    }

    fn entries(&self, tree: Option<ObjectId>) -> Result<Entries> {
        let (Some(tree), mut bytes) = (tree, Vec::new()) else { return Ok(Entries::new()) };
        if !self.store.exists(&tree) {
            // In a partial clone, asking git for an object fetches it.
            git::Git::at(&self.git_dir, &self.git_dir)
                .attempt(&["cat-file", "-e", &tree.to_string()], &[])?;
        }
        entries_of(&self.store.find_tree(&tree, &mut bytes)?)
    }

    /// What `commit` has at `path`.
    pub fn entry(&self, commit: &str, path: impl AsRef<Path>) -> Result<Option<Oid>> {
        let mut at = Some((EntryKind::Tree, self.tree(commit)?));
        for name in path.as_ref().iter().filter(|&name| name != ".") {
            at = self.entries(subtree(at))?.get(name.as_bytes()).copied();
        }
        Ok(at.map(|(_, oid)| oid.to_string()))
    }

    pub fn size(&self, oid: &str) -> Result<Option<u64>> {
        Ok(self.store.try_header(&parse(oid)?)?.map(|header| header.size))
    }

    /// An object's bytes, unless it is missing or larger than `limit`.
    pub fn read(&self, oid: &str, limit: u64) -> Result<Option<Vec<u8>>> {
        if self.size(oid)?.is_none_or(|size| size > limit) {
            return Ok(None);
        }
        Ok(self.store.try_find(&parse(oid)?, &mut Vec::new())?.map(|object| object.data.to_vec()))
    }

    /// The files that differ between two commits or trees.
    pub fn changes(&self, old: &str, new: &str) -> Result<Vec<Change>> {
        let (mut changes, mut folders) =
            (Vec::new(), vec![(PathBuf::new(), Some(self.tree(old)?), Some(self.tree(new)?))]);
        while let Some((folder, old, new)) = folders.pop() {
            let (old, new) = (self.entries(old)?, self.entries(new)?);
            for name in BTreeSet::from_iter(old.keys().chain(new.keys())) {
                let (old, new) = (old.get(name).copied(), new.get(name).copied());
                let path = || folder.join(git::path(name));
                if subtree(old) != subtree(new) {
                    folders.push((path(), subtree(old), subtree(new)));
                }
                let [old, new] = [old, new].map(|side| side.filter(|(kind, _)| *kind != EntryKind::Tree));
                if old != new {
                    let [was, is] =
                        [old, new].map(|side| side.is_some_and(|(kind, _)| kind == EntryKind::Commit));
                    let [old, new] = [old, new].map(|side| side.map(|(_, oid)| oid.to_string()));
                    changes.push(Change {
                        path: path(),
                        old,
                        new,
                        is_submodule: was || is,
                        becomes_submodule: is,
                    });
                }
            }
        }
        changes.sort_by(|one, other| one.path.as_os_str().cmp(other.path.as_os_str()));
        Ok(changes)
    }

    /// Where two commits parted, if that was lately and neither has merged anything since. Then no other commit
    /// can be their merge base.
    pub fn fork(&self, one: &str, other: &str) -> Result<Option<Oid>> {
        let (mut ends, mut seen) = ([Some(parse(one)?), Some(parse(other)?)], HashSet::new());
        for _ in 0..NEAR_COMMITS {
            for end in &mut ends {
                let Some(commit) = *end else { continue };
                // A shallow clone's history ends in a commit that is missing.
                let found = self.commit(commit).ok();
                if found.is_some() && !seen.insert(commit) {
                    return Ok(Some(commit.to_string()));
                }
                *end = found.and_then(|(_, parent)| parent);
            }
        }
        Ok(None)
    }

    /// The merge of two commits, if no path was changed by both. With none, git's handling of renames has nothing
    /// to act on either.
    pub fn merge_apart(&self, ours: &str, theirs: &str) -> Result<Option<Oid>> {
        let Some(base) = self.fork(ours, theirs)? else { return Ok(None) };
        Ok(self
            .merge_trees([self.tree(&base)?, self.tree(ours)?, self.tree(theirs)?])?
            .map(|tree| tree.to_string()))
    }

    fn merge_trees(&self, [base, ours, theirs]: [ObjectId; 3]) -> Result<Option<ObjectId>> {
        if base == ours || base == theirs {
            return Ok(Some(if base == ours { theirs } else { ours }));
        }
        let (base, mut merged, theirs) =
            (self.entries(Some(base))?, self.entries(Some(ours))?, self.entries(Some(theirs))?);
        for name in BTreeSet::from_iter(base.keys().chain(theirs.keys())) {
            let sides @ [base, ours, theirs] = [&base, &merged, &theirs].map(|side| side.get(name).copied());
            let entry = match sides.map(subtree) {
                _ if theirs == base => continue,
                _ if ours == base => theirs,
                [Some(base), Some(ours), Some(theirs)] => match self.merge_trees([base, ours, theirs])? {
                    Some(tree) => Some((EntryKind::Tree, tree)).filter(|_| !tree.is_empty_tree()),
                    None => return Ok(None),
                },
                _ => return Ok(None),
            };
            match entry {
                Some(entry) => merged.insert(name.clone(), entry),
                None => merged.remove(name),
            };
        }
        let entries =
            merged.into_iter().map(|(filename, (kind, oid))| Entry { mode: kind.into(), filename, oid });
        let (mut tree, mut bytes) = (Tree { entries: entries.collect() }, Vec::new());
        tree.entries.sort();
        tree.write_to(&mut bytes)?;
        self.write(Kind::Tree, &bytes).map(Some)
    }

    /// `people` are the lines that name the author and the committer.
    pub fn write_commit(&self, tree: &str, parents: &[&str], people: &str, message: &str) -> Result<Oid> {
        let parents: String = parents.iter().map(|parent| format!("parent {parent}\n")).collect();
        let text = format!("tree {tree}\n{parents}{people}\n{}", message.replace('\0', ""));
        self.write(Kind::Commit, text.as_bytes()).map(|commit| commit.to_string())
    }

    fn write(&self, kind: Kind, bytes: &[u8]) -> Result<ObjectId> {
        let oid = gix_object::compute_hash(self.hash, kind, bytes)?;
        publish(Vec::from_iter(self.stage(oid, kind, bytes)?)).map(|()| oid)
    }

    /// Writes a loose object under another name, unless it is here. The library's own way would not sync it.
    fn stage(&self, oid: ObjectId, kind: Kind, bytes: &[u8]) -> Result<Option<Staged>> {
        let (name, objects) = (oid.to_string(), self.git_dir.join("objects"));
        let (folder, path) = (objects.join(&name[..2]), objects.join(&name[..2]).join(&name[2..]));
        if self.store.exists(&oid) {
            // This keeps `git gc` from pruning a loose one that nothing has used for long.
            File::open(&path).and_then(|file| file.set_modified(SystemTime::now())).unwrap_or(());
            return Ok(None);
        }
        // Where a repository is shared, its folder shows with whom.
        let shared = fs_err::metadata(&objects)?.permissions();
        if fs_err::create_dir(&folder).is_ok() {
            fs_err::set_permissions(&folder, shared.clone())?;
        }
        let attempt = || -> std::io::Result<TempPath> {
            // Under this name, `git gc` clears up after a crash.
            let file = tempfile::Builder::new().prefix("tmp_obj_").tempfile_in(&folder)?;
            let mut packer = ZlibEncoder::new(file, Compression::fast());
            packer.write_all(&gix_object::encode::loose_header(kind, bytes.len() as u64))?;
            packer.write_all(bytes)?;
            let file = packer.finish()?;
            file.as_file().set_permissions(Permissions::from_mode(shared.mode() & 0o444))?;
            Ok(file.into_temp_path())
        };
        Ok(Some((
            attempt().with_context(|| format!("cannot write an object in {}", objects.display()))?,
            path,
        )))
    }

    /// Copies what `source` holds of the history of `tip`, down to the `known` commits, and checks each object
    /// against its name. All the rest must be here.
    pub fn import(&self, source: &Self, tip: &str, known: &[&str]) -> Result<()> {
        let mut seen = known.iter().map(|commit| parse(commit)).collect::<Result<HashSet<_>>>()?;
        let (mut wanted, mut staged, mut bytes) = (vec![parse(tip)?], Vec::new(), Vec::new());
        while let Some(oid) = wanted.pop() {
            if !seen.insert(oid) {
                continue;
            }
            let Some(object) = source.store.try_find(&oid, &mut bytes)? else {
                ensure!(self.store.exists(&oid), "the object {oid} is missing");
                continue;
            };
            object.verify_checksum(&oid)?;
            match object.decode()? {
                ObjectRef::Commit(commit) => wanted.extend(commit.parents().chain([commit.tree()])),
                ObjectRef::Tree(tree) => {
                    let entries = entries_of(&tree)?.into_values();
                    wanted.extend(entries.filter(|(kind, _)| *kind != EntryKind::Commit).map(|(_, oid)| oid))
                }
                ObjectRef::Tag(_) => bail!("{oid} is a tag"),
                ObjectRef::Blob(_) => {}
            }
            staged.extend(self.stage(oid, object.kind, object.data)?);
        }
        publish(staged)?;
        self.commit(parse(tip)?).map(drop)
    }
}

/// An object has its name only once it is on the disk, as git trusts whatever has one.
fn publish(staged: Vec<Staged>) -> Result<()> {
    disk::sync_all(&Vec::from_iter(staged.iter().map(|(file, _)| file)))?;
    process::crash_point();
    staged.into_iter().rev().try_for_each(|(file, path)| Ok(file.persist(path)?))
}

/// git would check out both of two entries with one name, where a comparison by name sees one.
fn entries_of(tree: &TreeRef) -> Result<Entries> {
    let entries =
        tree.entries.iter().map(|entry| (entry.filename.into(), (entry.mode.kind(), entry.oid.into())));
    let entries = Entries::from_iter(entries);
    let is_sound = entries.len() == tree.entries.len() && entries.keys().all(|name| !name.contains(&b'/'));
    ensure!(is_sound, "a tree has a name twice, or a name with a slash; `git fsck` shows which");
    Ok(entries)
}

fn subtree(entry: Option<(EntryKind, ObjectId)>) -> Option<ObjectId> {
    entry.filter(|(kind, _)| *kind == EntryKind::Tree).map(|(_, oid)| oid)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::git::Git;
    use super::*;

    /// A path that is `None` is deleted. Some paths are both files and folders, and equal contents look like renames.
    fn edits() -> impl Strategy<Value = Vec<(String, Option<(&'static str, u8)>)>> {
        let mode = prop::sample::select(vec!["100644", "100644", "100755", "120000"]);
        prop::collection::vec(
            ("[abc](\\.x|/[de](/[fg])?)?", prop::option::weighted(0.7, (mode, 0..3u8))),
            0..5,
        )
    }

    proptest! {
        #![proptest_config(crate::seeded(150))]

        #[test]
        fn merges_and_differences_are_those_of_git(start in edits(), more in edits(), ours in edits(), theirs in edits()) {
            let dir = tempfile::tempdir().unwrap();
            let git = Git::discover(dir.path());
            git.run(&["init", "--quiet", "--template="]).unwrap();
            let mut script = String::new();
            for (branch, from, edits) in [("base", "", start), ("base", "", more), ("ours", "base", ours), ("theirs", "base", theirs)] {
                script += &format!("commit refs/heads/{branch}\ncommitter t <t@t> 0 +0000\ndata {}\n{branch}\n", branch.len());
                script.extend((!from.is_empty()).then(|| format!("from refs/heads/{from}\n")));
                script.extend(edits.iter().map(|(path, content)| match content {
                    Some((mode, text)) => format!("M {mode} inline {path}\ndata 1\n{text}\n"),
                    None => format!("D {path}\n"),
                }));
            }
            git.feed(&["-c", "core.fsync=none", "fast-import", "--quiet"], script.as_bytes()).unwrap();
            let objects = Objects::open(&dir.path().join(".git")).unwrap();
            let [ours, theirs] = ["ours", "theirs"].map(|name| objects.follow(&git::branch_ref(name)).unwrap().unwrap());

            let changed = objects.changes(&ours, &theirs).unwrap().into_iter().map(|change| change.path);
            prop_assert_eq!(Vec::from_iter(changed), git.paths(&["diff-tree", "-r", "-z", "--name-only", &ours, &theirs]).unwrap());
            if let Some(tree) = objects.merge_apart(&ours, &theirs).unwrap() {
                git.run(&["fsck", "--strict", "--no-dangling"]).unwrap();
                prop_assert_eq!(tree, git.run(&["merge-tree", "--write-tree", &ours, &theirs]).unwrap());
            }
        }
    }
}
