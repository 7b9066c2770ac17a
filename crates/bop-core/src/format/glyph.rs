//! Unicode playing cards, which mark a card's team and priority.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result};

/// Each suit's symbol, its letter, and its point of view in planning poker.
pub const SUITS: [(char, char, &str); 4] =
    [('♠', 'S', "complexity"), ('♥', 'H', "effort"), ('♦', 'D', "risk"), ('♣', 'C', "value")];

/// Each rank's name, its place in Unicode's row, and its size. The knight, at 12, is not in the deck.
pub const RANKS: [(&str, u32, u32); 13] = [
    ("A", 1, 1),
    ("2", 2, 2),
    ("3", 3, 3),
    ("4", 4, 4),
    ("5", 5, 5),
    ("6", 6, 6),
    ("7", 7, 7),
    ("8", 8, 8),
    ("9", 9, 9),
    ("10", 10, 10),
    ("J", 11, 13),
    ("Q", 13, 21),
    ("K", 14, 40),
];

/// One character of Unicode's Playing Cards block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Glyph(char);

impl Glyph {
    pub const BACK: Self = Self('🂠');
    pub const JOKER: Self = Self('🃏');
    const FIRST: char = '\u{1F0A0}';
    const LAST: char = '\u{1F0F5}';

    pub fn all() -> impl Iterator<Item = char> {
        Self::FIRST..=Self::LAST
    }

    /// The glyph that `text` starts with.
    pub fn leading(text: &str) -> Option<Self> {
        text.chars().next().filter(|first| (Self::FIRST..=Self::LAST).contains(first)).map(Self)
    }

    /// The block has a row of sixteen for each suit: the ace is 1, the king 14, and 15 is a joker.
    fn suit_and_rank(self) -> Option<(char, u32)> {
        let offset = self.0 as u32 - Self::FIRST as u32;
        Some((SUITS.get(offset as usize / 16)?.0, offset % 16))
    }

    pub fn suit(self) -> Option<char> {
        self.suit_and_rank().filter(|(_, rank)| (1..=14).contains(rank)).map(|(suit, _)| suit)
    }

    /// The name and the size of its rank.
    pub fn rank(self) -> Option<(&'static str, u32)> {
        let (_, place) = self.suit_and_rank()?;
        RANKS.iter().find(|rank| rank.1 == place).map(|&(name, _, size)| (name, size))
    }

    pub fn point_of_view(self) -> Option<&'static str> {
        SUITS.iter().find(|suit| Some(suit.0) == self.suit()).map(|suit| suit.2)
    }

    pub fn is_joker(self) -> bool {
        matches!(self.0, '🂿' | '🃏' | '🃟')
    }

    pub fn priority(self) -> Option<i64> {
        match self.suit_and_rank()?.1 {
            15 => Some(0),
            1 => Some(1),
            13 | 14 => Some(2),
            11 => Some(3),
            _ => None,
        }
    }
}

impl fmt::Display for Glyph {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// Reads a card of the deck as people type it: the glyph itself, a rank and a suit, or `joker`.
impl FromStr for Glyph {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        // Emoji keyboards add a variation selector.
        let typed = text.trim().replace(['\u{FE0E}', '\u{FE0F}'], "").to_uppercase();
        let is_meant =
            |glyph: &Self| match (glyph.rank(), SUITS.iter().find(|suit| Some(suit.0) == glyph.suit())) {
                (Some((rank, _)), Some(&(symbol, letter, _))) => {
                    typed == glyph.to_string() || typed.strip_suffix([symbol, letter]) == Some(rank)
                }
                _ => glyph.is_joker() && typed == glyph.to_string(),
            };
        Self::all().map(Self).find(is_meant).or((typed == "JOKER").then_some(Self::JOKER)).context(
            "that is no playing card; give a rank (A, 2 to 10, J, Q, K) and a suit (S, H, D, C) as in QH or \
             10S, a glyph such as 🂽 or 🂪, or `joker`",
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_card_of_the_deck_can_be_typed_in_three_ways() {
        for ((symbol, letter, view), (rank, _, size)) in
            SUITS.iter().flat_map(|&suit| RANKS.map(|rank| (suit, rank)))
        {
            let glyph: Glyph = format!("{rank}{letter}").to_lowercase().parse().unwrap();
            assert_eq!((glyph.rank(), glyph.point_of_view()), (Some((rank, size)), Some(view)));
            assert_eq!(format!("{rank}{symbol}").parse::<Glyph>().unwrap(), glyph);
            assert_eq!(glyph.to_string().parse::<Glyph>().unwrap(), glyph);
        }
        assert_eq!("QH".parse::<Glyph>().unwrap().to_string(), "🂽");
    }

    #[test]
    fn jokers_are_in_the_deck_and_knights_backs_and_trumps_are_not() {
        assert!(["joker", "🃏\u{FE0F}", "🃟"].iter().all(|text| text.parse::<Glyph>().unwrap().is_joker()));
        assert!(["", "🂬", "🂠", "🃡", "1H", "🂡🂡", "H"].iter().all(|text| text.parse::<Glyph>().is_err()));
    }
}
