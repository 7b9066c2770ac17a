//! bop beside a careful script and beside Sloop, with the same repository, scripted agent and check.
//!
//! `cargo bench --bench speed` runs everything; `cargo bench --bench speed -- backlog` runs one part. It needs
//! Linux, bubblewrap and GNU time. `docs/speed.md` has the method and the figures.

mod board;
#[path = "../../tests/real/cluster.rs"]
#[allow(dead_code, reason = "the tests alone harm the cluster")]
mod cluster;
mod contenders;
mod pods;
#[path = "../../tests/factory/world.rs"]
mod world;

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::Value;

use self::contenders::{Contender, Rig, Work};

const PARTS: [(&str, fn()); 8] = [
    ("backlog", backlog),
    ("latency", latency),
    ("failures", failures),
    ("cargo", cargo_project),
    ("board", board::large),
    ("pending", board::many_pending),
    ("scale", scale),
    ("cluster", pods::beside_bare_jobs),
];

fn main() {
    let wanted: Vec<_> = std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).collect();
    assert!(
        wanted.iter().all(|name| PARTS.iter().any(|(known, _)| known == name)),
        "the parts are {:?}",
        PARTS.map(|(name, _)| name)
    );
    for (name, part) in
        PARTS.iter().filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|wanted| wanted == name))
    {
        println!("\n## {name}\n");
        part();
    }
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}

/// Prints how long each contender takes over `work`, and how many times bop's time that is.
fn race(name: &str, work: &Work, others: &[Contender]) {
    let (landed, own) = Rig::new(work).clear_backlog(Contender::Bop);
    print!("{name}: bop {landed} in {own:.2?}");
    for &other in others {
        let (landed, time) = Rig::new(work).clear_backlog(other);
        print!("; {other:?} {landed} in {time:.2?} ({:.1}x)", time.div_duration_f64(own));
    }
    println!();
}

const SLOW: Work =
    Work { cards: 24, workers: 8, files: 2000, agent: "sleep 1", check: "sleep 1", project: None };
const INSTANT: Work = Work { cards: 60, workers: 4, files: 20, agent: "", check: "true", project: None };
const WIDE: Work = Work { cards: 40, workers: 2, files: 10_000, ..INSTANT };

fn backlog() {
    let all = [Contender::Script, Contender::Sloop];
    race("24 cards, 8 agents of 1 s, a check of 1 s, 2,000 files", &SLOW, &all);
    race("60 instant cards, 4 workers, 20 files", &INSTANT, &all);
    race("60 instant cards, 4 workers, 2,000 files", &Work { files: 2000, ..INSTANT }, &all);
    race("40 instant cards, 2 workers, 10,000 files", &WIDE, &all);
}

/// Ten times the cards, the files or the agents. bop's time should grow tenfold at most.
fn scale() {
    race("240 cards, 8 agents of 1 s, a check of 1 s, 2,000 files", &Work { cards: 240, ..SLOW }, &[]);
    race(
        "192 cards, 64 agents of 1 s, a check of 1 s, 2,000 files",
        &Work { cards: 192, workers: 64, ..SLOW },
        &[],
    );
    race("600 instant cards, 4 workers, 20 files", &Work { cards: 600, ..INSTANT }, &[Contender::Script]);
    race("60 instant cards, 4 workers, 20,000 files", &Work { files: 20_000, ..INSTANT }, &[]);
    race("40 instant cards, 2 workers, 100,000 files", &Work { files: 100_000, ..WIDE }, &[]);
}

fn latency() {
    let work = Work { cards: 0, workers: 4, files: 2000, agent: "echo > $SHARED/started", ..INSTANT };
    let [own, sloop] = [Contender::Bop, Contender::Sloop].map(|contender| {
        let rig = Rig::new(&work);
        rig.world.sh("mkfifo $SHARED/started");
        let services = rig.start(contender);
        let times = (0..21).map(|card| {
            let began = Instant::now();
            let dealing = rig.deal(contender, card);
            fs::read(rig.world.shared.join("started")).unwrap();
            let took = began.elapsed();
            dealing.finish().ok();
            rig.world.wait("the landing", || rig.has_landed(card));
            // A factory that is running, and at rest.
            std::thread::sleep(Duration::from_millis(1200));
            took
        });
        let time = median(times.collect());
        rig.stop(contender, services);
        time
    });
    println!(
        "card dealt to agent started, 2,000 files, median of 21: bop {own:.1?}; Sloop {sloop:.1?} ({:.1}x)",
        sloop.div_duration_f64(own)
    );
}

fn failures() {
    let check = "echo >> $SHARED/checks; ! grep -qs bad card-*";
    let rig = Rig::new(&Work { cards: 32, agent: "[ $CARD != 19 ] || TEXT=bad", check, ..INSTANT });
    rig.queue(Contender::Bop);
    rig.world.ok(&["dispatcher", "--drain"]);
    rig.world.ok(&["merge-gate", "--drain"]);
    println!(
        "one bad card among 32 waiting: {} land, in {} runs of the check",
        rig.landed(),
        rig.world.lines("checks").len()
    );

    let slow_check = "sleep 1; ! grep -qs bad card-*";
    let fails = Work {
        cards: 40,
        agent: "sleep 1; [ $((CARD * 7 % 5)) != 3 ] || TEXT=bad",
        check: slow_check,
        ..SLOW
    };
    race("40 cards, one in five fails a check of 1 s that prints nothing", &fails, &[Contender::Script]);
    let naming = Work { check: "sleep 1; ! grep -ls bad card-* | head -1 | grep .", ..fails };
    race("the same, and the check names the first bad file", &naming, &[Contender::Script]);
    race(
        "the same, instant",
        &Work { agent: "[ $((CARD * 7 % 5)) != 3 ] || TEXT=bad", check: "! grep -qs bad card-*", ..fails },
        &[Contender::Script],
    );
    let conflicts = Work {
        agent: "sleep 1; [ $((CARD % 5)) != 3 ] || echo $CARD > README.md",
        check: "sleep 1",
        ..fails
    };
    race("40 cards, one in five rewrites the same line", &conflicts, &[Contender::Script]);
}

/// The source of `tempfile`, which bop depends on. Each agent adds a test and runs the suite, as does the check.
fn cargo_project() {
    let metadata =
        std::process::Command::new(env!("CARGO")).args(["metadata", "--format-version=1"]).output().unwrap();
    let metadata: Value = serde_json::from_slice(&metadata.stdout).unwrap();
    let package = metadata["packages"]
        .as_array()
        .unwrap()
        .iter()
        .find(|package| package["name"] == "tempfile")
        .unwrap();
    let project = Path::new(package["manifest_path"].as_str().unwrap()).parent();
    let test = "cargo test --offline --tests >> $SHARED/cargo 2>&1";
    let agent = format!(
        "echo \"#[test] fn card_$CARD() {{ tempfile::tempfile().unwrap(); }}\" >> tests/namedtempfile.rs; {test}; git checkout -q tests"
    );
    let work = Work { cards: 8, workers: 2, files: 0, agent: &agent, check: test, project };
    for contender in [Contender::Bop, Contender::Script] {
        let rig = Rig::new(&work);
        let (landed, time) = rig.clear_backlog(contender);
        let count = |text: &str| rig.world.lines("cargo").iter().filter(|line| line.contains(text)).count();
        println!(
            "{contender:?}: {landed} in {time:.1?}; {} builds, {} of them from cold",
            count("Finished"),
            count("Compiling fastrand")
        );
    }
}

/// Ends a service as a user would.
fn terminate(service: world::Running) {
    service.stop(Signal::TERM).ok();
}
