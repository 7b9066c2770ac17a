//! The factory behind `bop`: the card format, the board, the dispatcher and the merge gate.
//!
//! Everything is synchronous, and all state is in files. `ARCHITECTURE.md` follows one card through.

pub mod archive;
pub mod board;
pub mod confinement;
pub mod disk;
pub mod dispatch;
pub mod factory;
pub mod format;
pub mod gate;
pub mod machine;
pub mod pool;
pub mod process;
pub mod prune;
pub mod repo;
pub mod serve;
pub mod shift;
pub mod steer;
pub mod workspace;

/// Settings for a property test that runs the same cases every time.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
