//! The example worker, which shares no code with bop, beside a live dispatcher and gate.

use rustix::process::Signal;
use serde_json::json;

use crate::world::{Running, World, assert_has, source_path};

/// Names its file after the last word of the task's first line, and notes that it ran.
const AGENT: &str =
    r#"read -r _ job; job=${job%.}; echo "$job" >> "$SHARED/shell-runs"; echo shell >> "$job.txt""#;

fn one_card(world: &World, agent: &str) -> Running {
    world.spawn(world.command("sh").arg(source_path("format/worker.sh")).args(["main", "sh", "-c", agent]))
}

/// Takes cards for as long as the test lasts.
fn start_worker(world: &World, agent: &str) -> Running {
    let again = r#"while sh "$@" || [ $? = 3 ]; do sleep 0.02; done"#;
    let script = source_path("format/worker.sh");
    world.spawn(world.command("sh").args(["-c", again, "sh"]).arg(script).args(["main", "sh", "-c", agent]))
}

fn start_services(world: &World) -> [Running; 2] {
    [world.start(&["dispatcher", "--max-workers", "2"]), world.start(&["merge-gate"])]
}

#[test]
fn a_workers_card_is_reviewed_sent_back_and_landed_by_bop() {
    let world = World::new();
    let _running = (start_services(&world), start_worker(&world, AGENT));
    world.card(
        "twice",
        json!({ "stage_chain": ["implement", "qa"], "stage_providers": { "implement": "shell" }, "max_reworks": 1,
            "acceptance_criteria": ["test $(wc -l < twice.txt) = 2"] }),
    );
    world.wait_for("twice-qa-2", "merged");
    assert_eq!(world.lines("shell-runs"), ["twice", "twice"]);
    assert_eq!(world.lines("runs"), ["twice-qa", "twice-qa-2"]);
    assert_eq!((world.landed(), world.read("twice.txt")), (vec!["twice".into()], "shell\nshell\n".into()));
}

#[test]
fn the_worker_takes_only_cards_that_are_ready_and_fails_one_whose_agent_fails() {
    let world = World::new();
    let unready = [
        ("estimated", "poker_round", json!("open")),
        ("dependant", "depends_on", json!(["blank"])),
        ("newer", "format_version", json!(2)),
        ("imported", "quarantined", json!(true)),
        ("blank", "title", json!(null)),
    ];
    for (id, field, value) in &unready {
        world.card(id, json!({ "stage_providers": { "implement": "shell" }, *field: value }));
    }
    world.sh("cp .cards/templates/full.jobcard/spec.md .cards/pending/blank.jobcard");
    world.card("ready", json!({ "stage_providers": { "implement": "shell" } }));
    let codes = [(); 2].map(|()| one_card(&world, "echo half > half.txt; exit 1").finish().status.code());
    assert_eq!(codes, [Some(0), Some(3)]);
    world.expect("ready", "failed");
    assert_eq!(world.git(&["show", "job/ready:half.txt"]), "half");
    unready.iter().for_each(|(id, ..)| world.expect(id, "pending"));
}

#[test]
fn workers_that_race_bop_for_cards_run_each_once() {
    let world = World::new();
    // Neither side finishes before the other has a card.
    world.agent(r#"await shell-runs; echo bop > "$BOP_JOB_ID.txt""#);
    let agent = format!(r#"{AGENT}; until [ -e "$SHARED/runs" ]; do sleep 0.02; done"#);
    let jobs = Vec::from_iter((10..40).map(|number| format!("card-{number}")));
    for job in &jobs {
        world.card(job, json!({ "stage_providers": { "implement": "shell" }, "provider_chain": ["agent"] }));
    }
    let _running = (start_services(&world), start_worker(&world, &agent), start_worker(&world, &agent));
    jobs.iter().for_each(|job| world.wait_for(job, "merged"));
    let (mut runs, mut landed) = ([world.lines("runs"), world.lines("shell-runs")].concat(), world.landed());
    runs.sort();
    landed.sort();
    assert_eq!((&runs, &landed), (&jobs, &jobs));
}

#[test]
fn bop_honours_a_workers_lease_kills_its_run_and_reaps_it_when_it_dies() {
    let world = World::new();
    let _services = start_services(&world);
    let agent = format!(r#"{AGENT}; until [ -e "$SHARED/end" ] || [ ! -d "$SHARED" ]; do sleep 0.02; done"#);
    let start = || one_card(&world, &agent);
    world.card("slow", json!({ "stage_providers": { "implement": "shell" } }));
    let worker = start();
    world.wait_for_signal("shell-runs");
    let lease = || world.read(".cards/running/slow.jobcard/logs/lease.json");
    let first = lease();
    world.wait("a heartbeat", || lease() != first);
    assert_eq!(world.reason("slow"), "");

    world.ok(&["kill", "slow"]);
    worker.finish().ok();
    assert_has(&world.reason("slow"), &["killed"]);
    assert_eq!(world.git(&["show", "job/slow:slow.txt"]), "shell");

    world.ok(&["retry", "slow"]);
    let worker = start();
    world.wait("a second run", || world.lines("shell-runs").len() == 2);
    worker.stop(Signal::KILL);
    world.wait_for("slow", "pending");
    assert_eq!(world.meta("slow")["deaths"], 1);

    world.signal("end");
    start().finish().ok();
    world.wait_for("slow", "merged");
    assert_eq!(world.read("slow.txt"), "shell\nshell\n");
}
