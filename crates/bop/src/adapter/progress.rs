//! What any agent does, in one vocabulary, and how a run stands after it. No disk, process or clock.

use std::ops::Add;

use jiff::{SignedDuration, Timestamp};

use super::trouble::{Kind, Trouble};

/// How long a program may stay after its last word.
const LINGER: SignedDuration = SignedDuration::from_secs(5);
/// More setbacks in a row than any of the programs' own retry policies has: this is a loop.
const LOOP: u32 = 12;
const MESSAGE_BYTES: usize = 1 << 20;

/// An absent figure is unknown, which is not zero.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    /// Cached tokens included.
    pub input: Option<u64>,
    /// Reasoning included.
    pub output: Option<u64>,
    pub cost: Option<f64>,
}

impl Add for Usage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            input: sum([self.input, other.input]),
            output: sum([self.output, other.output]),
            cost: self.cost.into_iter().chain(other.cost).reduce(f64::add),
        }
    }
}

/// The sum of the counts that are known, if any is.
pub fn sum(counts: impl IntoIterator<Item = Option<u64>>) -> Option<u64> {
    counts.into_iter().flatten().reduce(u64::saturating_add)
}

#[derive(Debug)]
pub enum Event {
    Model(String),
    /// Another request has begun, which may yet fail as the last one did.
    Asked,
    /// The model is answering, so whatever went wrong before is over.
    Working,
    /// A whole message of the agent's.
    Said(String),
    /// A piece of one.
    Saying(String),
    /// The agent used a tool, so what it said before was not its final message.
    Acted,
    /// More usage, reported as the run goes. This is what a budget stops.
    Spent(Usage),
    /// All usage so far, reported when stopping would save nothing.
    Total(Usage),
    /// A request failed. The program may try again.
    Setback(Trouble),
    /// The work is done, unless more follows within this long.
    Resting(SignedDuration),
    Ended(Result<(), Trouble>),
}

/// How the run ends if the agent does no more, and until when it may.
struct Standing {
    outcome: Result<(), Trouble>,
    until: Timestamp,
}

#[derive(Default)]
pub struct Progress {
    pub model: Option<String>,
    pub usage: Usage,
    message: String,
    standing: Option<Standing>,
    setbacks: u32,
    budget: Option<u64>,
    overspent: bool,
}

impl Progress {
    pub fn new(budget: Option<u64>) -> Self {
        Self { budget, ..Self::default() }
    }

    pub fn record(&mut self, event: Event, now: Timestamp) {
        if matches!(event, Event::Working | Event::Said(_) | Event::Saying(_) | Event::Acted) {
            (self.standing, self.setbacks) = (None, 0);
        }
        match event {
            Event::Model(model) => self.model = Some(model),
            // The count of setbacks stays, so that a loop of requests that break off is seen as one.
            Event::Asked => self.standing = self.standing.take().filter(|_| self.setbacks >= LOOP),
            Event::Working => {}
            Event::Said(message) => self.message = message,
            Event::Saying(piece) => append_bounded(&mut self.message, &piece),
            Event::Acted => self.message.clear(),
            Event::Spent(usage) => {
                self.usage = self.usage + usage;
                self.overspent |= self.budget.is_some() && self.usage.output > self.budget;
            }
            Event::Total(usage) => self.usage = usage,
            Event::Setback(trouble) => {
                self.setbacks = self.setbacks.saturating_add(1);
                let patience = SignedDuration::from_secs(match trouble.kind {
                    _ if self.setbacks >= LOOP => 1,
                    // Time enough to renew a token.
                    kind if kind.needs_user() => 10,
                    // Waiting longer is the dispatcher's job, which has other providers to turn to.
                    Kind::Limited => 60,
                    // A model that is reached again may think for minutes before there is a sign of it.
                    _ => 300,
                });
                let earlier = self.standing.as_ref().filter(|standing| standing.outcome.is_err());
                let until = earlier.map_or(Timestamp::MAX, |standing| standing.until).min(now + patience);
                self.standing = Some(Standing { outcome: Err(trouble), until });
            }
            Event::Resting(rest) => self.standing = Some(Standing { outcome: Ok(()), until: now + rest }),
            Event::Ended(outcome) => self.standing = Some(Standing { outcome, until: now + LINGER }),
        }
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
    pub fn overdue(&self, now: Timestamp) -> Option<Result<(), Trouble>> {
        self.standing.as_ref().filter(|standing| now >= standing.until).and_then(|_| self.outcome())
    }

    /// What the agent has not recovered from.
    pub fn setback(&self) -> Option<Trouble> {
        self.outcome()?.err()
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
