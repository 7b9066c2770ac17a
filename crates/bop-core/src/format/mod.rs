//! The files that people and other programs write, as `docs/format.md` specifies them.

pub mod report;
