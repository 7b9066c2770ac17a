//! What any agent does, in one vocabulary, and how a run stands after it.

use std::time::Duration;

use bop_core::format::report::Spent;
use bop_core::process::Stopwatch;
use serde_json::Value;

use super::trouble::{Kind, Trouble};

/// How long a program may stay after its last word.
const LINGER: Duration = Duration::from_secs(5);
/// More setbacks in a row than any of the programs' own retry policies has: this is a loop.
const LOOP: u32 = 12;
const MESSAGE_BYTES: usize = 1 << 20;

/// The counts of tokens under the names that most programs give them.
pub fn tokens(counts: &Value) -> Spent {
    Spent { input: counts["input_tokens"].as_u64(), output: counts["output_tokens"].as_u64(), cost: None }
}

/// How the run ends if the agent does no more, and until when it may.
struct Standing {
    outcome: Result<(), Trouble>,
    until: Duration,
}

#[derive(Default)]
pub struct Progress {
    /// It has run since the adapter started, and gives all times here.
    pub clock: Stopwatch,
    pub model: Option<String>,
    /// A figure that comes when stopping would save nothing is put here, and not through [`Self::spent`].
    pub usage: Spent,
    budget: Option<u64>,
    message: String,
    standing: Option<Standing>,
    setbacks: u32,
    overspent: bool,
}

impl Progress {
    pub fn new(budget: Option<u64>) -> Self {
        Self { budget, ..Self::default() }
    }

    /// Another request has begun, which may yet fail as the last one did.
    pub fn asked(&mut self) {
        // The count of setbacks stays, so that a loop of requests that break off is seen as one.
        if self.setbacks < LOOP {
            self.standing = None;
        }
    }

    /// The model is answering, so whatever went wrong before is over.
    pub fn working(&mut self) {
        self.standing = None;
        self.setbacks = 0;
    }

    /// A whole message of the agent's.
    pub fn said(&mut self, message: &str) {
        self.working();
        self.message = message.into();
    }

    /// A piece of one.
    pub fn saying(&mut self, piece: &str) {
        self.working();
        append_bounded(&mut self.message, piece);
    }

    /// The agent used a tool, so what it said before was not its final message.
    pub fn acted(&mut self) {
        self.said("");
    }

    /// More usage, reported as the run goes. This is what a budget stops.
    pub fn spent(&mut self, usage: Spent) {
        self.usage += usage;
        self.overspent |= self.budget.is_some() && self.usage.output > self.budget;
    }

    /// A request failed. The program may try again.
    pub fn stumbled(&mut self, trouble: Trouble) {
        self.setbacks = self.setbacks.saturating_add(1);
        let patience = Duration::from_secs(match trouble.kind {
            _ if self.setbacks >= LOOP => 1,
            // Time enough to renew a token.
            kind if kind.needs_user() => 10,
            // Waiting longer is the dispatcher's job, which has other providers to turn to.
            Kind::Limited => 60,
            // A model that is reached again may think for minutes before there is a sign of it.
            _ => 300,
        });
        let earlier = self.standing.as_ref().filter(|standing| standing.outcome.is_err());
        let until =
            earlier.map_or(Duration::MAX, |standing| standing.until).min(self.clock.elapsed() + patience);
        self.standing = Some(Standing { outcome: Err(trouble), until });
    }

    /// The work is done, unless more follows within `rest`.
    pub fn resting(&mut self, rest: Duration) {
        self.standing = Some(Standing { outcome: Ok(()), until: self.clock.elapsed() + rest });
    }

    pub fn succeeded(&mut self) {
        self.resting(LINGER);
    }

    pub fn failed(&mut self, trouble: Trouble) {
        self.standing = Some(Standing { outcome: Err(trouble), until: self.clock.elapsed() + LINGER });
    }

    /// The agent's last words.
    pub fn message(&self) -> &str {
        self.message.trim()
    }

    /// How the run ends if the program exits now. `None` means that it has not said.
    pub fn outcome(&self) -> Option<Result<(), Trouble>> {
        self.standing.as_ref().map(|standing| standing.outcome.clone())
    }

    /// The outcome, once the program is no longer worth waiting for.
    pub fn overdue(&self, now: Duration) -> Option<Result<(), Trouble>> {
        self.standing.as_ref().filter(|standing| now >= standing.until).and_then(|_| self.outcome())
    }

    /// What the agent has not recovered from.
    pub fn setback(&self) -> Option<Trouble> {
        self.outcome()?.err()
    }

    pub fn tokens_left(&self) -> Option<u64> {
        Some(self.budget?.saturating_sub(self.usage.output.unwrap_or(0)))
    }

    pub fn within_budget(&self) -> Result<(), Trouble> {
        let Some(budget) = self.budget.filter(|_| self.overspent) else { return Ok(()) };
        let advice = "raise `stage_budgets`, or split the card";
        Err(Trouble::new(Kind::Failed, format!("passed its budget of {budget} output tokens; {advice}")))
    }
}

/// Of an endless message the end is kept, which is where a verdict is.
pub fn append_bounded(message: &mut String, piece: &str) {
    message.push_str(piece);
    if message.len() > 2 * MESSAGE_BYTES {
        message.drain(..message.ceil_char_boundary(message.len() - MESSAGE_BYTES));
    }
}
