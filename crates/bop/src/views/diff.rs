//! What a job would land on the target as it is now, or what it did land.

use anyhow::{Context, Result, bail};
use bop_core::board::{State, job};
use bop_core::factory::Factory;
use bop_core::repo::git::{Merge, Oid};
use serde::Serialize;

#[derive(Serialize)]
pub struct Diff {
    pub id: String,
    pub commit: Option<Oid>,
    pub files: Vec<String>,
    pub conflicts: Vec<String>,
    /// The patch as text.
    pub diff: String,
    #[serde(skip)]
    pub patch: Vec<u8>,
}

impl Diff {
    /// `form` is git's option for it: `--patch`, `--binary` or `--stat`.
    pub fn read(factory: &Factory, id: &str, form: &str) -> Result<Self> {
        let (card, git) = (job::live_card(&factory.board, id)?, factory.repo.git());
        let tip = factory.repo.tip(&git)?;
        let head = git.branch(&card.branch())?.filter(|_| card.has_branch());
        let (old, new, conflicts) = match (&card.meta.landed_commit, &head) {
            (Some(commit), _) => {
                let [old, new] = [format!("{commit}^"), commit.clone()].map(|revision| git.lookup(&revision));
                let (old, new) = old?
                    .zip(new?)
                    .with_context(|| format!("its commit {commit} is not in this repository"))?;
                (old, new, Vec::new())
            }
            (None, None) => {
                match job::lost_branch(&factory.board, &card)?.filter(|_| card.state != State::Merged) {
                    Some(lost) => bail!(lost),
                    None => (tip.clone(), tip, Vec::new()),
                }
            }
            (None, Some(head)) => match git.merge_since(&tip, head, card.meta.base_commit.as_deref())? {
                Merge::Clean(tree) => (tip, tree, Vec::new()),
                Merge::Conflicted(tree, files) => (tip, tree, files),
            },
        };
        let patch =
            git.feed(&["diff-tree", "-r", "--find-renames", form, "--end-of-options", &old, &new], &[])?;
        Ok(Self {
            id: card.job().to_owned(),
            commit: card.meta.landed_commit.or(head),
            files: git.changes(&old, &new)?.iter().map(|change| change.path.display().to_string()).collect(),
            conflicts,
            diff: String::from_utf8_lossy(&patch).into_owned(),
            patch,
        })
    }
}
