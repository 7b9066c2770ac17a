//! One job at the gate: whether it may be tried, and the commit that it would land as.

use std::path::Path;

use anyhow::Result;

use crate::board::card::{Card, NEEDS_APPROVAL};
use crate::board::index::Index;
use crate::board::{Board, State, job};
use crate::disk::MIB;
use crate::factory::Factory;
use crate::format::meta::{IMPLEMENT_STAGE, StageStatus};
use crate::format::report::REVIEW_STAGE;
use crate::format::{names, shorten, some_of, text};
use crate::repo::TRAILER;
use crate::repo::git::{Change, Git, Merge, Oid, short};
use crate::workspace::INCLUDE_FILE;

/// A larger file is data, not source that an agent merged by hand.
const MAX_SCANNED_BYTES: u64 = 8 * MIB;

/// GitHub refuses a push with a larger file.
const MAX_ADDED_BYTES: u64 = 100 * MIB;
/// What virtualenvs, npm, pnpm, Yarn, CMake and cargo write at the top of a folder that they fill.
const GENERATED: [&str; 6] = [
    "pyvenv.cfg",
    ".package-lock.json",
    ".modules.yaml",
    ".yarn-integrity",
    "CMakeCache.txt",
    ".rustc_info.json",
];

/// A job's last card, and the commit that its branch is at.
#[derive(Clone, Debug)]
pub struct Candidate {
    pub card: Card,
    pub head: Option<Oid>,
    /// The job's other cards, or those of the job that it rescues, as they were read.
    earlier: Vec<Card>,
}

/// A job merged onto a base.
#[derive(Clone, Debug)]
pub enum Merged {
    Changes(Oid, Vec<Change>),
    Nothing,
    Refused { reason: String, findings: String },
}

/// Why a job may not land at `head` until the user approves. `concern` is one that its changes raise.
pub fn awaits_approval(card: &Card, head: Option<&str>, concern: Option<String>) -> Option<String> {
    let (meta, job) = (&card.meta, text::typed(card.job()));
    let reviewed = meta.head_commit.as_deref().filter(|_| meta.reviews() || meta.by_hand);
    let why = match (meta.approved_commit.as_deref(), head) {
        (Some(approved), Some(head)) if approved != head => {
            format!("{} was approved, but its branch is now at {}", short(approved), short(head))
        }
        (Some(_), _) => return None,
        _ if meta.decision_required => "it has decision_required".into(),
        _ if concern.is_some() => concern?,
        (None, Some(head)) if reviewed.is_some_and(|reviewed| reviewed != head) => {
            let seen = if meta.by_hand { "handed in" } else { "reviewed" };
            format!("{} was {seen}, but its branch is now at {}", short(reviewed?), short(head))
        }
        _ => return None,
    };
    Some(format!("{NEEDS_APPROVAL}, as {why}; see `bop diff {job}`, then `bop approve {job}`"))
}

impl Candidate {
    pub fn new(index: &Index, git: &Git, mut card: Card) -> Result<Self> {
        let first = index.with_id(card.rescues().unwrap_or(card.job())).max_by_key(|first| first.state);
        let chain = first.into_iter().flat_map(|first| index.chain(first));
        // No event tells the index of an edit inside a card that is not held.
        let earlier =
            chain.filter(|other| other.dir != card.dir).filter_map(|it| Card::read(&index.board, &it.dir));
        let earlier = Vec::from_iter(earlier);
        earlier.iter().for_each(|earlier| card.meta.heed(&earlier.meta));
        if let Some(failed) = earlier.last().filter(|_| card.rescues().is_some()) {
            card.meta.tighten(&failed.meta);
            card.meta.conflicts = failed.meta.conflicts.clone();
        }
        let branch = Some(card.branch()).filter(|branch| names::is_branch(branch));
        Ok(Self { head: branch.map(|branch| git.branch(&branch)).transpose()?.flatten(), card, earlier })
    }

    /// Whether its cards and its branch are as they were.
    pub fn is_unchanged(&self, board: &Board, git: &Git) -> Result<bool> {
        let is_same = |card: &Card| Card::read(board, &card.dir).is_some_and(|now| now.text == card.text);
        Ok(self.earlier.iter().chain([&self.card]).all(is_same)
            && git.branch(&self.card.branch())? == self.head)
    }

    /// What is wrong with one of its earlier cards. One that cannot be read may hold a check or a hold.
    pub fn problem(&self) -> Option<String> {
        self.earlier.iter().find_map(|card| {
            let advice = format!("move that back to done/, or `bop kill {}`", text::typed(card.job()));
            let moved = (card.state == State::Failed && self.card.rescues().is_none())
                .then(|| format!("its card {} is in failed/; {advice}", card.id));
            card.problem.clone().or(moved)
        })
    }

    /// The job that this one was to rescue, if that has been retried since, and so lands by itself.
    pub fn overtaken_by(&self, board: &Board) -> Result<Option<&str>> {
        let Some(job) = self.card.rescues() else { return Ok(None) };
        let is_overtaken = match self.earlier.last() {
            Some(last) => last.state != State::Failed,
            None => board.look_up(job)?.is_some(),
        };
        Ok(is_overtaken.then_some(job))
    }

    /// Why the user should see `changes` before they land.
    pub fn concern(&self, factory: &Factory, git: &Git, changes: &[Change]) -> Result<Option<String>> {
        let (meta, protected) = (&self.card.meta, protected(factory, changes)?);
        let is_users = meta.by_hand && self.card.rescues().is_none();
        let bulk = if is_users { Vec::new() } else { bulk(git, changes)? };
        let unreviewed = meta.reviews()
            && meta.status().is_some_and(|status| status != StageStatus::Done)
            && self.card.result()?.is_none();
        Ok(if !protected.is_empty() {
            Some(format!("it changes protected paths: {}", some_of(&protected)))
        } else if !bulk.is_empty() {
            Some(format!(
                "it adds build output, installed packages or a file over 100 MiB: {}",
                some_of(&bulk)
            ))
        } else if !meta.conflicts.is_empty() {
            // A conflict in a binary or a deleted file leaves no markers to find.
            Some(format!(
                "its agent left a conflict as it was, which may undo a change on {}: {}",
                factory.repo.target,
                some_of(&meta.conflicts)
            ))
        } else if unreviewed {
            Some("its review has not run".into())
        } else if meta.chain() == [REVIEW_STAGE] && !self.card.branch().starts_with("job/") {
            Some(format!("it would land {}, which it was only to review", self.card.branch()))
        } else {
            None
        })
    }

    pub fn merge_onto(&self, factory: &Factory, git: &Git, base: &str) -> Result<Merged> {
        let Some(head) = &self.head else { return Ok(Merged::Nothing) };
        let refused = |what: String, files: &[String]| {
            let findings =
                files.iter().take(1000).map(|file| format!("- {file}")).collect::<Vec<_>>().join("\n");
            Ok(Merged::Refused { reason: format!("{what} in {}", some_of(files)), findings })
        };
        let tree = match git.merge_since(base, head, self.card.meta.base_commit.as_deref())? {
            Merge::Clean(tree) => tree,
            Merge::Conflicted(_, files) => {
                return refused(format!("merge conflict with {}", factory.repo.target), &files);
            }
        };
        if tree == git.tree_of(base)? {
            return Ok(Merged::Nothing);
        }
        let changes = git.changes(base, &tree)?;
        let mut marked = Vec::new();
        for change in changes.iter().filter(|change| !change.is_submodule) {
            marked.extend(adds_conflict_markers(git, change)?.then(|| change.path.display().to_string()));
        }
        if marked.is_empty() {
            Ok(Merged::Changes(tree, changes))
        } else {
            refused("conflict markers are left".into(), &marked)
        }
    }

    /// Why a job that changes nothing has failed, unless it was only to report or to deal cards.
    pub fn idle_reason(&self, factory: &Factory) -> Result<Option<String>> {
        if self.head.is_none()
            && let Some(lost) = job::lost_branch(&factory.board, &self.card)?
        {
            return Ok(Some(lost));
        }
        let (meta, target) = (&self.card.meta, &factory.repo.target);
        let builds = meta.chain().contains(&IMPLEMENT_STAGE) && meta.dealt.is_empty();
        let advice = "if you merged it yourself, move its cards to merged/";
        Ok(builds.then(|| format!("no changes: its branch holds nothing that {target} lacks; {advice}")))
    }

    /// What the job was for, what its agent said of the work, and what it passed.
    pub fn message(&self, factory: &Factory) -> Result<String> {
        let (card, title) = (&self.card, job::title(&self.card));
        let task = card.task(&factory.board.template_specs()?).unwrap_or_default();
        let asked = task.lines().filter(|line| job::as_title(line) != title).collect::<Vec<_>>().join("\n");
        let checks = factory.settings.config.checks([&card.meta]).into_iter();
        let checks = Vec::from_iter(checks.map(|check| shorten(&check.replace('\n', "; "), 100)));
        let checks = if checks.is_empty() {
            "Unchecked: it had no checks.".into()
        } else {
            format!("Passed: {}", some_of(&checks))
        };
        let mut message = title;
        for paragraph in [shorten(asked.trim(), 1000), card.meta.summary.clone().unwrap_or_default(), checks]
        {
            // `git log` prints these to a terminal, and a trailer or a line of dashes would mislead tools.
            let mut lines = Vec::from_iter(paragraph.lines().map(text::clean));
            lines.retain(|line| !line.to_lowercase().starts_with("bop-card") && !line.starts_with("---"));
            if !lines.is_empty() {
                message += &format!("\n\n{}", lines.join("\n").trim());
            }
        }
        let jobs = [card.job()].into_iter().chain(card.rescues());
        Ok(format!("{message}\n\n{}", String::from_iter(jobs.map(|job| format!("{TRAILER}: {job}\n")))))
    }
}

/// The changed paths that need the user's approval.
fn protected(factory: &Factory, changes: &[Change]) -> Result<Vec<String>> {
    let patterns = factory.settings.config.gate.protected_paths()?;
    let board = factory.board.dir().strip_prefix(&factory.repo.at.root).ok();
    // Where file names ignore case, `.Cards` is the board too.
    let settings = [Path::new(crate::board::FOLDER), Path::new(INCLUDE_FILE)].into_iter().chain(board);
    let is_protected = |path: &Path| {
        let is_setting =
            |above: &Path| settings.clone().any(|setting| above.as_os_str().eq_ignore_ascii_case(setting));
        path.ancestors().any(is_setting) || patterns.matched_path_or_any_parents(path, false).is_ignore()
    };
    Ok(changes
        .iter()
        .filter(|change| is_protected(&change.path))
        .map(|change| change.path.display().to_string())
        .collect())
}

/// What an agent has probably left behind by accident, and what would stay in the history for ever.
fn bulk(git: &Git, changes: &[Change]) -> Result<Vec<String>> {
    let mut bulk = Vec::new();
    for Change { path, new, .. } in changes.iter().filter(|change| change.old.is_none()) {
        let size = new.as_ref().map(|oid| git.objects()?.size(oid)).transpose()?.flatten();
        if size > Some(MAX_ADDED_BYTES) || GENERATED.iter().any(|name| path.ends_with(name)) {
            bulk.push(path.display().to_string());
        }
    }
    Ok(bulk)
}

/// Whether the file has more conflict markers than it had. A file that is meant to hold some can set the
/// `conflict-marker-size` attribute, as it must for git's own sake.
fn adds_conflict_markers(git: &Git, change: &Change) -> Result<bool> {
    let markers = |oid: &Option<Oid>| -> Result<Vec<usize>> {
        let content = oid
            .as_ref()
            .map(|oid| git.objects()?.read(oid, MAX_SCANNED_BYTES))
            .transpose()?
            .flatten()
            .unwrap_or_default();
        let size = |line: &[u8]| {
            let size = line.iter().take_while(|byte| Some(*byte) == line.first()).count();
            (matches!(line.first(), Some(b'<' | b'>')) && size >= 7 && line.get(size) == Some(&b' '))
                .then_some(size)
        };
        Ok(if content.contains(&0) {
            Vec::new()
        } else {
            content.split(|&byte| byte == b'\n').filter_map(size).collect()
        })
    };
    let new = markers(&change.new)?;
    if new.is_empty() {
        return Ok(false);
    }
    let attribute =
        git.feed_paths(&["check-attr", "-z", "--stdin", "conflict-marker-size"], &[&change.path])?;
    let size = String::from_utf8_lossy(&attribute)
        .split('\0')
        .nth(2)
        .and_then(|size| size.parse().ok())
        .unwrap_or(7);
    let count = |markers: &[usize]| markers.iter().filter(|&&marker| marker == size).count();
    Ok(count(&new) > count(&markers(&change.old)?))
}
