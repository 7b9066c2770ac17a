//! The cards that are not merged, held in memory and in the order that they would start.

use std::cell::{OnceCell, RefCell};
use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::Result;
use jiff::Timestamp;

use super::card::Card;
use super::{Board, State};
use crate::disk;
use crate::format::names;

/// Priority, then the oldest job, so that started jobs finish.
type Rank = (i64, Timestamp, PathBuf);

#[derive(Debug)]
pub struct Index {
    pub board: Board,
    cards: [BTreeMap<Rank, Card>; 4],
    ranks: HashMap<PathBuf, (State, Rank)>,
    by_id: HashMap<String, Vec<PathBuf>>,
    /// How many jobs' live cards name each branch.
    branches: HashMap<String, BTreeMap<String, usize>>,
    /// Ids that were looked for in `merged/`, and whether they are there.
    merged: RefCell<HashMap<String, bool>>,
    merged_counts: OnceCell<BTreeMap<Option<String>, usize>>,
}

impl Index {
    fn empty(board: &Board) -> Self {
        Self {
            board: board.clone(),
            cards: Default::default(),
            ranks: HashMap::new(),
            by_id: HashMap::new(),
            branches: HashMap::new(),
            merged: RefCell::default(),
            merged_counts: OnceCell::new(),
        }
    }

    /// Enough of the board to explain one job's `cards`: they, their namesakes and all that they depend on.
    pub fn around(board: &Board, cards: &[Card]) -> Result<Self> {
        let (mut index, mut found) = (Self::empty(board), cards.to_vec());
        let mut asked = HashSet::new();
        for card in cards.iter().filter(|card| card.state == State::Pending) {
            // Any card might name the same branch, and any folder hold the same id.
            if card.branch() != names::default_branch(card.job())
                || !card.dir.ends_with(names::folder(&card.id))
            {
                return Self::read(board);
            }
            found.extend(board.cards_named(&card.id, &State::LIVE)?);
        }
        while let Some(card) = found.pop() {
            if card.state != State::Merged && index.at(&card.dir).is_none() {
                for id in
                    card.meta.depends_on.iter().chain(&card.meta.next).filter(|&id| asked.insert(id.clone()))
                {
                    found.extend(board.look_up(id)?);
                }
                index.insert(card);
            }
        }
        Ok(index)
    }

    pub fn read(board: &Board) -> Result<Self> {
        let mut index = Self::empty(board);
        board.each_card(&State::LIVE, |card| index.insert(card))?;
        // A card that moved on during the scan was seen twice.
        let twice: Vec<_> = index.by_id.values().filter(|dirs| dirs.len() > 1).flatten().cloned().collect();
        twice.iter().for_each(|dir| index.refresh(dir));
        Ok(index)
    }

    /// Takes note of whatever is now at `dir`, a card's folder.
    pub fn refresh(&mut self, dir: &Path) {
        self.merged_counts.take();
        if dir.parent().is_some_and(|parent| parent.ends_with(State::Merged.name())) {
            self.merged.get_mut().remove(super::id_of(dir).unwrap_or_default());
            return;
        }
        self.remove(dir);
        if let Some(card) = Card::read(&self.board, dir) {
            for stale in
                self.by_id.get(&card.id).cloned().unwrap_or_default().iter().filter(|other| !other.is_dir())
            {
                self.remove(stale);
            }
            self.insert(card);
        }
    }

    fn insert(&mut self, card: Card) {
        let rank = (card.meta.priority(), card.created(), card.dir.clone());
        self.ranks.insert(card.dir.clone(), (card.state, rank.clone()));
        self.by_id.entry(card.id.clone()).or_default().push(card.dir.clone());
        *self.branches.entry(card.branch()).or_default().entry(card.job().to_owned()).or_default() += 1;
        self.cards[card.state as usize].insert(rank, card);
    }

    fn remove(&mut self, dir: &Path) {
        let Some((state, rank)) = self.ranks.remove(dir) else { return };
        let Some(card) = self.cards[state as usize].remove(&rank) else { return };
        self.merged.get_mut().remove(&card.id);
        let dirs = self.by_id.entry(card.id.clone()).or_default();
        dirs.retain(|other| other != dir);
        if dirs.is_empty() {
            self.by_id.remove(&card.id);
        }
        let jobs = self.branches.entry(card.branch()).or_default();
        jobs.entry(card.job().to_owned()).and_modify(|cards| *cards -= 1);
        jobs.retain(|_, cards| *cards > 0);
        if jobs.is_empty() {
            self.branches.remove(&card.branch());
        }
    }

    /// The cards of a live state, in order.
    pub fn cards(&self, state: State) -> impl ExactSizeIterator<Item = &Card> {
        self.cards[state as usize].values()
    }

    pub fn all(&self) -> impl Iterator<Item = &Card> {
        self.cards.iter().flat_map(BTreeMap::values)
    }

    pub fn at(&self, dir: &Path) -> Option<&Card> {
        let (state, rank) = self.ranks.get(dir)?;
        self.cards[*state as usize].get(rank)
    }

    /// The live cards with this id. There should be one at most.
    pub fn with_id(&self, id: &str) -> impl Iterator<Item = &Card> {
        self.by_id.get(id).into_iter().flatten().filter_map(|dir| self.at(dir))
    }

    /// The card that carries `card`'s job on, if one has been dealt.
    pub fn successor(&self, card: &Card) -> Option<&Card> {
        self.with_id(card.meta.next.as_ref()?).find(|next| super::job::follows(next, card))
    }

    /// `card`, and the live cards that follow it.
    pub fn chain<'a>(&'a self, card: &'a Card) -> impl Iterator<Item = &'a Card> {
        // Cards that were edited by hand can name each other.
        std::iter::successors(Some(card), |card| self.successor(card)).take(self.ranks.len())
    }

    /// The newest card of `card`'s job.
    pub fn latest<'a>(&'a self, card: &'a Card) -> &'a Card {
        self.chain(card).last().unwrap_or(card)
    }

    /// The jobs with a live card that names this branch.
    pub fn jobs_on(&self, branch: &str) -> impl Iterator<Item = &str> {
        self.branches.get(branch).into_iter().flat_map(BTreeMap::keys).map(String::as_str)
    }

    pub fn is_merged(&self, id: &str) -> Result<bool> {
        if let Some(&known) = self.merged.borrow().get(id) {
            return Ok(known);
        }
        let merged = self.board.card_named(id, &[State::Merged])?.is_some();
        self.merged.borrow_mut().insert(id.to_owned(), merged);
        Ok(merged)
    }

    /// Counts each team's merged cards. The same pass answers [`Self::is_merged`] for all pending cards.
    pub fn count_merged(&self) -> Result<&BTreeMap<Option<String>, usize>> {
        if let Some(counts) = self.merged_counts.get() {
            return Ok(counts);
        }
        let ids = self.cards(State::Pending).flat_map(|card| card.meta.depends_on.iter().chain([&card.id]));
        let mut absent: HashMap<_, _> = ids.map(|id| (id.clone(), false)).collect();
        let mut counts = BTreeMap::new();
        for team in self.board.teams()? {
            let dir = self.board.state_dir(team.as_deref(), State::Merged);
            let count = counts.entry(team).or_default();
            for entry in disk::if_found(fs_err::read_dir(dir))?.into_iter().flatten() {
                if let Some(id) = names::id_of_folder(&entry?.file_name().to_string_lossy()) {
                    *count += 1;
                    if !absent.is_empty() {
                        absent.remove(id);
                    }
                }
            }
        }
        self.merged.borrow_mut().extend(absent);
        Ok(self.merged_counts.get_or_init(|| counts))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merged_is_listed_once_until_the_board_changes() {
        let dir = tempfile::tempdir().unwrap();
        let mut index = Index::read(&Board::at(dir.path()).unwrap()).unwrap();
        let card = index.board.dir().join("merged/a.jobcard");
        assert_eq!(index.count_merged().unwrap()[&None], 0);
        fs_err::create_dir_all(&card).unwrap();
        assert_eq!(index.count_merged().unwrap()[&None], 0);
        index.refresh(&card);
        assert_eq!(index.count_merged().unwrap()[&None], 1);
    }
}
