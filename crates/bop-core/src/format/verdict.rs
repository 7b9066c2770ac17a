//! A review's verdict, as models write it.

/// On one line. A model that loops can fill a whole result with the word.
const MAX_MENTIONS: usize = 8;

/// The stricter is the greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Pass,
    Fail,
}

impl Verdict {
    /// The last verdict in a review. Models dress the line in Markdown, so only its words count.
    /// Doubt goes against the change: a verdict line that is not a plain pass is a fail.
    pub fn of(review: &str) -> Option<Self> {
        let review = review.to_ascii_uppercase();
        let lines = Vec::from_iter(review.lines().filter(|line| !words(line).is_empty()));
        let mut is_doubtful = false;
        for (at, line) in lines.iter().enumerate().rev() {
            let below = lines.get(at + 1).copied().unwrap_or_default();
            let mut mentions = line.match_indices("VERDICT").take(MAX_MENTIONS).map(|(at, word)| Mention {
                before: &line[..at],
                after: &line[at + word.len()..],
                below,
            });
            if let Some(verdict) = mentions.clone().filter_map(|mention| mention.verdict()).max() {
                return Some(verdict);
            }
            is_doubtful |= mentions.any(|mention| mention.is_doubtful());
        }
        is_doubtful.then_some(Self::Fail)
    }
}

/// The text around the word "verdict".
struct Mention<'a> {
    before: &'a str,
    after: &'a str,
    below: &'a str,
}

impl Mention<'_> {
    /// The rest of its line or, if it is a heading, the next.
    fn said(&self) -> Vec<&str> {
        Some(words(self.after)).filter(|rest| !rest.is_empty()).unwrap_or_else(|| words(self.below))
    }

    fn verdict(&self) -> Option<Verdict> {
        let lead = words(self.before);
        let opens_line = matches!(lead[..], [] | ["FINAL"]);
        let opens_sentence = opens_line
            || matches!(lead[..], ["MY" | "OVERALL"])
            || self.before.trim_end_matches([' ', '*']).ends_with('.');
        let (said, is_label) = (self.said(), self.after.contains(':'));
        // As in "PASS or FAIL", and not as in "PASS (0 fail)".
        let is_mixed = said.windows(2).any(|pair| pair[1] == "FAIL" && pair[0].parse::<u32>().is_err());
        match said[..] {
            ["FAIL" | "FAILED", ..] | ["IS", "FAIL", ..] => Some(Verdict::Fail),
            ["PASS" | "PASSED"] if opens_sentence => Some(Verdict::Pass),
            [] => None,
            _ if !opens_line || (!is_label && words(self.after).is_empty()) => None,
            ["PASS" | "PASSED", ..] if !is_mixed => Some(Verdict::Pass),
            _ => is_label.then_some(Verdict::Fail),
        }
    }

    /// Whether it gives a short verdict in other words, which counts if the review has no proper one.
    fn is_doubtful(&self) -> bool {
        let is_label = words(self.after).is_empty() || self.after.trim_start_matches('*').starts_with(':');
        is_label
            && matches!(self.said()[..], [first, ref rest @ ..] if !first.starts_with("PASS") && rest.len() < 3)
    }
}

fn words(text: &str) -> Vec<&str> {
    text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use super::Verdict::{self, Fail, Pass};

    #[test]
    fn the_last_verdict_counts_however_it_is_dressed() {
        for (review, verdict) in [
            ("Looks right.\nVERDICT: PASS\n", Some(Pass)),
            ("**Verdict:** pass\r\n\r\n", Some(Pass)),
            ("## Final verdict: PASS (two nits)", Some(Pass)),
            ("All tests pass. VERDICT: PASS", Some(Pass)),
            ("VERDICT: PASS\nOn second thought:\n`VERDICT: FAIL`\nSorry.", Some(Fail)),
            ("It panics, so my verdict: FAIL.", Some(Fail)),
            ("VERDICT: PASS or FAIL", Some(Fail)),
            ("VERDICT: NEEDS WORK", Some(Fail)),
            ("VERDICT: FAIL (the verdict rests on the missing test)", Some(Fail)),
            ("VERDICT: FAIL - it would be VERDICT: PASS with a test", Some(Fail)),
            ("VERDICT: PASS, and that verdict is final", Some(Pass)),
            ("VERDICT:\nFAIL", Some(Fail)),
            ("## Verdict\n\n**Fail**: it panics.", Some(Fail)),
            ("## Verdict\n---\nPASS", Some(Pass)),
            ("## Verdict\nPass rates have halved.", None),
            ("VERDICT:\nNEEDS WORK", Some(Fail)),
            ("Overall verdict: rejected", Some(Fail)),
            ("My verdict is FAIL.", Some(Fail)),
            ("VERDICT: PASS (12 pass, 0 fail)", Some(Pass)),
            ("VERDICT: PASS on style, FAIL on correctness", Some(Fail)),
            ("VERDICT: FAIL\nMy verdict: pass once the panic is fixed.", Some(Fail)),
            ("VERDICT:\nPASS (2 nits)", Some(Pass)),
            ("## Verdict\nREJECTED", Some(Fail)),
            ("## Verdict\n**PASS** with nits", None),
            ("VERDICT: PASS\nOverall verdict: looks good.", Some(Pass)),
            ("VERDICT: PASS\nMy verdict rests on two things: the tests and the diff.", Some(Pass)),
            ("I cannot say VERDICT: PASS", None),
            ("The verdict is left to you.", None),
        ] {
            assert_eq!(Verdict::of(review), verdict, "{review}");
        }
    }
}
