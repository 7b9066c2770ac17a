//! Jujutsu. bop works on the git repository that backs it, and has `jj` exchange refs with that.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::git::{Change, TIME_LIMIT};
use crate::process;

fn jj(root: &Path, args: &[&str]) -> Result<String> {
    let mut command = process::command("jj");
    command.current_dir(root).args(["--no-pager", "--color=never"]).args(args);
    let output = process::capture(&mut command, &[], TIME_LIMIT).context("this is a Jujutsu repository")?;
    process::printed(output).map(process::as_text).with_context(|| format!("jj {}", args.join(" ")))
}

/// Runs jj without recording or changing the user's files.
fn aside(root: &Path, args: &[&str]) -> Result<String> {
    jj(root, &[&["--ignore-working-copy"], args].concat())
}

pub fn git_dir(root: &Path) -> Result<PathBuf> {
    aside(root, &["git", "root"]).map(PathBuf::from)
}

pub fn setting(root: &Path, key: &str) -> Result<Option<String>> {
    Ok(Some(aside(root, &["config", "get", key])?).filter(|value| !value.is_empty()))
}

fn bookmarks(root: &Path, revisions: &str) -> Result<Vec<String>> {
    let template = r#"local_bookmarks.map(|bookmark| bookmark.name() ++ "\n").join("")"#;
    Ok(aside(root, &["log", "--no-graph", "-r", revisions, "-T", template])?
        .lines()
        .map(String::from)
        .collect())
}

/// The bookmark that the working copy is built on, or nothing.
pub fn nearest_bookmark(root: &Path) -> Result<String> {
    let names = bookmarks(root, "heads(::@ & bookmarks())")?;
    let usual = names.iter().find(|name| ["main", "master", "trunk"].contains(&name.as_str()));
    Ok(usual.or(names.first()).cloned().unwrap_or_default())
}

/// With such a bookmark, jj would drop its commits from under the user's own.
pub fn bookmarks_in_use(root: &Path) -> Result<Vec<String>> {
    bookmarks(root, "bookmarks() & (working_copies() | mutable()-)")
}

/// A target that is on the working copy moves when jj records an edit. After a landing, that would split it in two.
pub fn record_edits(root: &Path, target: &str) -> Result<()> {
    if bookmarks(root, "@")?.iter().any(|name| name == target) {
        jj(root, &["git", "export"])?;
    }
    Ok(())
}

/// Gives git the bookmarks that jj has moved, and jj the branches that bop has.
pub fn exchange_refs(root: &Path) -> Result<()> {
    aside(root, &["git", "export"])?;
    // Colocated, jj looks at git's refs by itself.
    if root.join(".git").exists() { Ok(()) } else { aside(root, &["git", "import"]).map(drop) }
}

/// Tells jj of a landing. A working copy that sat on the old tip moves to the new one, unless it has
/// children or the landing touches a file that the user has changed or that jj does not track.
pub fn follow(root: &Path, old: &str, new: &str, changes: &[Change]) -> Result<()> {
    // jj refuses to look at a working copy that is stale. That one stays where it is, and holds up no landing.
    if jj(root, &["git", "import"]).is_err() {
        return aside(root, &["git", "import"]).map(drop);
    }
    if jj(root, &["log", "--no-graph", "-r", "parents(mutable() & @ & visible_heads())", "-T", "commit_id"])?
        != old
    {
        return Ok(());
    }
    let template = r#"source.path() ++ "\0" ++ target.path() ++ "\0""#;
    let own = jj(root, &["diff", "-r", "@", "-T", template])?;
    let own: Vec<_> = own.split_terminator('\0').map(PathBuf::from).collect();
    if super::checkout::in_the_way(root, &own, changes).is_empty() {
        jj(root, &["rebase", "-s", "@", "-d", new])?;
    }
    Ok(())
}
