//! The second suite: what needs real agent CLIs, build tools, bubblewrap, a browser or published data.
//! `.ci/run` installs those and runs it.

mod adapters;
#[path = "../adapters/bench.rs"]
mod bench;
mod browser;
mod confinement;
mod corpus;
mod flow;
mod full_disk;
mod lineage;
mod repositories;
mod stand_in;
#[path = "../factory/world.rs"]
mod world;
