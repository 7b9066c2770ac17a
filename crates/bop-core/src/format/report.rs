//! What an adapter hands back: its exit code and `output/run.json`.

use std::ops::AddAssign;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// The exit code with which an adapter says that its provider cannot serve now (`EX_TEMPFAIL`).
pub const EXIT_LIMITED: u8 = 75;

/// The stage that reviews. Its result ends in a verdict, and its edits never land.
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
