//! Why a run did not succeed, and whether waiting or the user can help.

use std::fmt;

use jiff::{SignedDuration, Timestamp};

/// Enough of a message to act on. The logs have the rest.
const MESSAGE_CHARS: usize = 400;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Limited,
    Outage,
    LoggedOut,
    NoCredit,
    UnknownModel,
    /// Something else that only the user can put right. The message says what.
    Setup,
    /// The run's own failure, which another provider would not cure.
    Failed,
}

impl Kind {
    pub fn needs_user(self) -> bool {
        matches!(self, Self::LoggedOut | Self::NoCredit | Self::UnknownModel | Self::Setup)
    }

    fn of_status(status: u64) -> Option<Self> {
        match status {
            401 | 403 => Some(Self::LoggedOut),
            402 => Some(Self::NoCredit),
            404 => Some(Self::UnknownModel),
            429 => Some(Self::Limited),
            408 | 500..=599 => Some(Self::Outage),
            _ => None,
        }
    }
}

/// Words that say more than the status: an empty account is a 429 too, and a bad key may be a 400.
const OVER_STATUS: &[(Kind, &[&str])] = &[
    (Kind::Limited, &["usage limit", "daily quota"]),
    (Kind::NoCredit, &["plan and billing", "credit balance", "credits are depleted", "insufficient credits"]),
    (Kind::LoggedOut, &["api key not valid"]),
];

/// Words for the errors that come with no status.
const WITHOUT_STATUS: &[(Kind, &[&str])] = &[
    (Kind::Limited, &["rate limit", "too many requests"]),
    (Kind::LoggedOut, &["authenticat", "api key", "sign in again", "missing environment variable"]),
    (Kind::UnknownModel, &["do not have access to it", "is not found for api", "model is not supported"]),
    (Kind::Outage, &["overloaded", "at capacity", "high demand", "server error", "had an error"]),
    (Kind::Outage, &["connect", "fetch failed", "network", "timed out"]),
];

#[derive(Clone, Debug, PartialEq)]
pub struct Trouble {
    pub kind: Kind,
    pub message: String,
    pub retry_at: Option<Timestamp>,
}

impl Trouble {
    pub fn new(kind: Kind, message: impl AsRef<str>) -> Self {
        let line = message.as_ref().trim().chars().map(|c| if c.is_control() { ' ' } else { c });
        Self { kind, message: line.take(MESSAGE_CHARS).collect(), retry_at: None }
    }

    /// Reads an error that a provider sent. It must never be given what the agent said.
    pub fn from_provider(status: Option<u64>, message: &str) -> Self {
        let text = message.to_lowercase();
        let by_words = |table: &[(Kind, &[&str])]| {
            table.iter().find(|(_, words)| words.iter().any(|word| text.contains(word))).map(|row| row.0)
        };
        let retry_at = ["retry after ", "retry in ", "try again in "].iter().find_map(|lead| {
            let wait = text.split_once(lead)?.1.split_whitespace().next()?;
            let wait: SignedDuration = wait.trim_end_matches(|c: char| !c.is_alphabetic()).parse().ok()?;
            Timestamp::now().checked_add(wait).ok()
        });
        // A time to come back settles it: Google words a plain rate limit as OpenAI does an empty account.
        let kind = (retry_at.map(|_| Kind::Limited))
            .or_else(|| by_words(OVER_STATUS))
            .or_else(|| status.map_or_else(|| by_words(WITHOUT_STATUS), Kind::of_status));
        Self { retry_at, ..Self::new(kind.unwrap_or(Kind::Failed), message) }
    }
}

impl fmt::Display for Trouble {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let summary = match self.kind {
            Kind::Limited => "rate-limited",
            Kind::Outage => "its provider is not answering",
            Kind::LoggedOut => "not logged in; log in to it, or give it a valid API key",
            Kind::NoCredit => "out of credit; top up the account",
            Kind::UnknownModel => {
                "the model is not available; name another in `stage_models` or its settings"
            }
            Kind::Setup | Kind::Failed => return f.write_str(&self.message),
        };
        write!(f, "{summary} ({})", self.message)
    }
}

impl std::error::Error for Trouble {}
