//! Unicode playing cards, which mark a card's team and priority.

/// One character of Unicode's Playing Cards block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Glyph(char);

impl Glyph {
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
        let suit = ['♠', '♥', '♦', '♣'].get(offset as usize / 16)?;
        Some((*suit, offset % 16))
    }

    pub fn suit(self) -> Option<char> {
        self.suit_and_rank().filter(|(_, rank)| (1..=14).contains(rank)).map(|(suit, _)| suit)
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
