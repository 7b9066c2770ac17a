//! The factory behind `bop`: the card format, the board, the dispatcher and the merge gate.
//!
//! Everything is synchronous, and all state is in files. `ARCHITECTURE.md` follows one card through.

pub mod disk;
pub mod format;
pub mod machine;
pub mod process;
