//! The second suite: the real agent CLIs, against a stand-in for their model.
//!
//! ```sh
//! testkit/install-agents.sh && cargo test --features second-suite --test agents
//! ```

mod adapters;
#[path = "../adapters/bench.rs"]
mod bench;
mod stand_in;
