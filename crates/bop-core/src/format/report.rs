//! What an adapter hands back: its exit code, `output/run.json`, and a review's verdict.

use std::ops::AddAssign;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// The exit code with which an adapter says that its provider cannot serve now (`EX_TEMPFAIL`).
pub const EXIT_LIMITED: u8 = 75;

/// The stage that reviews. Its result ends in a [`Verdict`], and its edits never land.
pub const REVIEW_STAGE: &str = "qa";

/// Tokens and US dollars. An absent figure is unknown, which is not zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Spent {
    /// Cached tokens included.
    #[serde(rename = "prompt_tokens")]
    pub input: Option<u64>,
    /// Reasoning included.
    #[serde(rename = "completion_tokens")]
    pub output: Option<u64>,
    #[serde(rename = "cost_usd")]
    pub cost: Option<f64>,
}

impl AddAssign for Spent {
    fn add_assign(&mut self, more: Self) {
        self.input = sum([self.input, more.input]);
        self.output = sum([self.output, more.output]);
        self.cost = more.cost.map(|cost| cost + self.cost.unwrap_or(0.0)).or(self.cost);
    }
}

/// The sum of the counts that are known, if any is.
pub fn sum(counts: impl IntoIterator<Item = Option<u64>>) -> Option<u64> {
    counts.into_iter().flatten().reduce(u64::saturating_add)
}

/// `output/run.json`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub reason: Option<String>,
    pub model: Option<String>,
    #[serde(flatten)]
    pub spent: Spent,
    /// With [`EXIT_LIMITED`]: when the provider serves again.
    pub retry_at: Option<Timestamp>,
    /// With [`EXIT_LIMITED`]: waiting will not help, as when logged out.
    pub needs_user: Option<bool>,
}

pub fn timed_out(seconds: u64) -> String {
    format!("timed out after {seconds} s; raise timeout_seconds, or retry to go on from its work so far")
}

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
        let mut below = "";
        review.lines().rev().filter(|line| !words(line).is_empty()).find_map(|line| {
            let next_line = std::mem::replace(&mut below, line);
            let mentions =
                line.match_indices("VERDICT").map(|(at, word)| (&line[..at], &line[at + word.len()..]));
            mentions.filter_map(|(before, after)| Self::between(before, after, next_line)).max()
        })
    }

    /// What the word "verdict" says, given the rest of its line.
    fn between(before: &str, after: &str, next_line: &str) -> Option<Self> {
        let opens_line = words(before).iter().all(|word| ["FINAL", "OVERALL", "MY"].contains(word));
        let opens_sentence = opens_line || before.trim_end_matches([' ', '*']).ends_with('.');
        let is_heading = words(after).is_empty();
        match words(if is_heading { next_line } else { after })[..] {
            ["FAIL" | "FAILED", ..] | ["IS", "FAIL", ..] => Some(Self::Fail),
            ["PASS" | "PASSED"] if opens_sentence => Some(Self::Pass),
            _ if !opens_line => None,
            // Under a heading, a sentence is no verdict.
            ref said if is_heading => (1..=3).contains(&said.len()).then_some(Self::Fail),
            ["PASS", "FAIL", ..] | ["PASS", "OR", ..] => Some(Self::Fail),
            ["PASS" | "PASSED", ..] => Some(Self::Pass),
            _ => after.contains(':').then_some(Self::Fail),
        }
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
            ("I cannot say VERDICT: PASS", None),
            ("The verdict is left to you.", None),
        ] {
            assert_eq!(Verdict::of(review), verdict, "{review}");
        }
    }
}
