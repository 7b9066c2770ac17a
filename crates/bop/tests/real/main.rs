//! The second suite: what needs real agent CLIs, build tools, bubblewrap, a browser or published data.
//! `.ci/run` installs those and runs it.

mod adapters;
#[path = "../adapters/bench.rs"]
mod bench;
mod browser;
mod cluster;
mod completions;
mod confinement;
mod corpus;
mod desktop;
mod disks;
mod flow;
mod idle;
mod kubernetes;
mod lineage;
mod manual;
#[path = "../factory/promises.rs"]
mod promises;
mod repositories;
mod services;
mod stand_in;
mod worker;
#[path = "../factory/world.rs"]
mod world;
mod zellij;
