//! The files that people and other programs write, as `docs/format.md` specifies them.

pub mod config;
pub mod glyph;
pub mod meta;
pub mod names;
mod patch;
pub mod report;
pub mod text;
pub mod verdict;

use std::sync::OnceLock;

use jiff::civil::Date;
use jiff::tz::{Offset, TimeZone};
use jiff::{SignedDuration, Timestamp, Unit};

pub use self::text::{shorten, some_of};

/// The newest version of the format that this bop reads, and the one that it writes.
pub const VERSION: u64 = 1;

/// Refuses a card or a board, as `kind` says, that this bop might misread.
pub fn check_version(kind: &str, version: u64) -> anyhow::Result<()> {
    anyhow::ensure!(
        version <= VERSION,
        "the {kind} has format_version {version}, and this bop reads up to {VERSION}; upgrade bop"
    );
    Ok(())
}

/// The time, to the precision that bop stores.
pub fn now() -> Timestamp {
    Timestamp::now().round(Unit::Microsecond).expect("the present is in range")
}

static OFFSET: OnceLock<Offset> = OnceLock::new();

/// How many seconds local time is ahead of UTC.
pub fn utc_offset() -> i32 {
    OFFSET.get().copied().unwrap_or_else(|| TimeZone::system().to_offset(now())).seconds()
}

/// For a short-lived process, as finding the time zone means listing all of them.
pub fn assume_utc_offset(seconds: i32) -> anyhow::Result<()> {
    let offset = Offset::from_seconds(seconds)?;
    OFFSET.get_or_init(|| offset);
    Ok(())
}

/// The local date.
pub fn today() -> Date {
    Offset::UTC.to_datetime(now() + SignedDuration::from_secs(utc_offset().into())).date()
}

/// A moment as a person at this machine reads it: the time, and the day unless it is today.
pub fn local_time(moment: Timestamp) -> String {
    let zoned = moment.to_zoned_datetime(TimeZone::system());
    zoned.strftime(if zoned.date() == today() { "%H:%M:%S %Z" } else { "%Y-%m-%d %H:%M %Z" }).to_string()
}
