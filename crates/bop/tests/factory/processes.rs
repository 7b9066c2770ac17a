//! Runs that outlive their dispatcher, runners that die, and process trees.

use std::process::Command;

use bop_core::process;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::world::{World, assert_has, send, write_program};

/// Starts children that are hard to end. Each appends to `$SHARED/alive` for as long as it lives.
const STUBBORN: &str = r#"beat='while [ -d "$0" ]; do echo >> "$0/alive"; sleep 0.02; done'
    sh -c "trap '' TERM; touch $SHARED/deaf; $beat" $SHARED &
    (perl -e 'use POSIX; setsid(); exec @ARGV' env -i PATH=$PATH sh -c "touch $SHARED/detached; $beat" $SHARED &)
    await deaf; await detached; echo x > x; touch $SHARED/started"#;

/// Whether a process that [`STUBBORN`] started is left.
fn survivors(world: &World) -> Vec<String> {
    let listed = Command::new("ps").args(["-axww", "-o", "stat=,args="]).output().unwrap();
    let shared = world.shared.to_str().unwrap();
    String::from_utf8_lossy(&listed.stdout)
        .lines()
        .filter(|line| line.contains(shared) && !line.starts_with('Z'))
        .map(String::from)
        .collect()
}

#[test]
fn a_kill_a_timeout_and_a_normal_exit_each_end_the_whole_tree() {
    for (confined, way) in
        [true, false].into_iter().flat_map(|confined| ["kill", "timeout", "exit"].map(|way| (confined, way)))
    {
        let world = World::new();
        world.configure(&format!("sandbox.enabled = {confined}"));
        world.agent(&format!("{STUBBORN}\nawait go"));
        world.card("one", json!({"timeout_seconds": if way == "timeout" { 3 } else { 600 }}));
        let dispatcher = world.start(&["dispatcher", "--drain"]);
        world.wait_for_signal("started");
        match way {
            "kill" => {
                assert!(survivors(&world).len() >= 2);
                world.ok(&["kill", "one"]);
            }
            "exit" => world.signal("go"),
            _ => {}
        }
        dispatcher.finish().ok();
        assert_eq!(survivors(&world), [""; 0], "{way}, confined: {confined}");
        world.expect("one", if way == "exit" { "done" } else { "failed" });
        assert_eq!(world.lines("runs"), ["one"]);
    }
}

#[test]
fn a_checks_leftovers_are_ended_too() {
    for confined in [true, false] {
        let world = World::new();
        world.configure(&format!("sandbox.enabled = {confined}"));
        let check = format!("await() {{ until [ -e $SHARED/$1 ]; do sleep 0.02; done; }}\n{STUBBORN}");
        world.card("one", json!({"acceptance_criteria": [check]}));
        world.ok(&["run"]);
        assert_eq!((survivors(&world), world.state("one")), (vec![], "merged"));
    }
}

#[test]
fn the_next_dispatcher_adopts_a_run_and_counts_it_as_a_worker() {
    let world = World::new();
    world.configure("max_workers = 1");
    world.agent("touch $SHARED/started; await go; echo x > $BOP_JOB_ID");
    world.card("first", json!({"priority": 1}));
    world.card("second", json!({}));
    let dispatcher = world.start(&["dispatcher"]);
    world.wait_for_signal("started");
    dispatcher.stop(Signal::KILL);
    world.ok(&["dispatcher", "--once"]);
    assert_eq!([world.state("first"), world.state("second")], ["running", "pending"]);
    let next = world.start(&["dispatcher", "--drain"]);
    world.signal("go");
    next.finish().ok();
    assert_eq!(world.lines("runs"), ["first", "second"]);
}

#[test]
fn a_dead_runners_agent_is_ended_its_work_is_kept_and_three_deaths_fail_the_card() {
    for confined in [true, false] {
        let world = World::new();
        world.configure(&format!("sandbox.enabled = {confined}"));
        world.agent(r#"echo run >> work; touch $SHARED/started$(wc -l < work | tr -d ' '); sh -c 'until [ ! -d "$0" ]; do sleep 0.02; done' $SHARED"#);
        world.card("one", json!({}));
        for death in 1..=3 {
            let dispatcher = world.start(&["dispatcher"]);
            world.wait_for_signal(&format!("started{death}"));
            dispatcher.stop(Signal::KILL);
            send(world.runner("one"), Signal::KILL);
            world.wait("the reason", || world.reason("one").contains("its runner is gone"));
        }
        world.ok(&["dispatcher", "--drain"]);
        assert_has(&world.reason("one"), &["its runner died 3 times"]);
        assert_eq!(
            (world.git(&["show", "job/one:work"]), survivors(&world)),
            ("run\nrun\nrun".into(), vec![])
        );
    }
}

#[test]
fn a_runner_that_is_asked_to_stop_gives_its_card_back_with_no_attempt_used() {
    let world = World::new();
    world.agent("echo x >> x; touch $SHARED/started; await never");
    world.card("one", json!({}));
    let dispatcher = world.start(&["dispatcher", "--once"]);
    world.wait_for_signal("started");
    send(world.runner("one"), Signal::TERM);
    dispatcher.finish().ok();
    world.expect("one", "pending");
    assert!(world.meta("one")["deaths"].is_null() && world.git(&["show", "job/one:x"]) == "x");
}

#[test]
fn a_card_that_is_moved_by_hand_during_its_run_stays_there_and_keeps_its_work() {
    let world = World::new();
    world.agent("echo x > x; touch $SHARED/started; await never");
    world.card("one", json!({}));
    let dispatcher = world.start(&["dispatcher", "--drain"]);
    world.wait_for_signal("started");
    world.sh("mv .cards/running/one.jobcard .cards/failed/");
    dispatcher.finish().ok();
    assert_eq!((world.state("one"), world.git(&["show", "job/one:x"])), ("failed", "x".into()));
}

fn forge_run(world: &World, id: &str, lease: Option<Value>) {
    world.card(id, json!({"stages": {"implement": {"status": "running"}}, "depends_on": ["never"]}));
    lease.iter().for_each(|lease| {
        world.write(&format!(".cards/pending/{id}.jobcard/logs/lease.json"), &lease.to_string())
    });
    world.sh(&format!("mv .cards/pending/{id}.jobcard .cards/running/"));
}

fn lease(pid: u32, started: jiff::Timestamp, heartbeat: jiff::Timestamp) -> Option<Value> {
    Some(
        json!({"run_id": "r", "pid": pid, "pid_start_time": started, "started_at": started, "heartbeat_at": heartbeat, "host": process::host_name()}),
    )
}

#[test]
fn a_missing_or_unreadable_lease_is_an_orphan_and_a_reused_pid_is_never_signalled() {
    let world = World::new();
    let mut bystander = world.spawn(world.command("sleep").arg("600"));
    let reused = lease(bystander.pid(), "2020-01-01T00:00:00Z".parse().unwrap(), jiff::Timestamp::now());
    forge_run(&world, "killed", reused.clone());
    world.ok(&["kill", "killed"]);
    world.expect("killed", "failed");
    for (id, lease) in [("reused", reused), ("missing", None), ("unreadable", Some(json!("garbage")))] {
        forge_run(&world, id, lease);
        world.ok(&["dispatcher", "--once"]);
        assert_eq!(
            (world.state(id), &world.meta(id)["stages"]["implement"]["status"]),
            ("pending", &json!("pending"))
        );
    }
    assert!(!bystander.has_exited());
}

#[test]
fn a_worker_whose_heartbeat_has_stopped_is_ended_and_one_that_slept_with_the_machine_is_not() {
    let world = World::new();
    world.agent("touch $SHARED/started; await go; echo x > x");
    world.card("sleeper", json!({"timeout_seconds": 30}));
    let dispatcher = world.start(&["dispatcher", "--drain"]);
    world.wait_for_signal("started");
    let mut hung = world.spawn(world.command("sleep").arg("600"));
    let started = process::start_time(hung.pid()).unwrap();

    // What a machine's sleep looks like from inside: everything stands still, and the leases grow old.
    let runner = world.runner("sleeper");
    [dispatcher.pid(), runner].into_iter().for_each(|pid| send(pid, Signal::STOP));
    forge_run(&world, "hung", lease(hung.pid(), started, started));
    let stopped = jiff::Timestamp::now();
    world.wait("the leases to be stale", || jiff::Timestamp::now().duration_since(stopped).as_secs() > 32);
    [dispatcher.pid(), runner].into_iter().for_each(|pid| send(pid, Signal::CONT));

    world.wait_for("hung", "pending");
    assert!(hung.has_exited());
    world.signal("go");
    dispatcher.finish().ok();
    assert_eq!((world.state("sleeper"), world.lines("runs").len()), ("done", 1));
}

/// A process and its descendants, parents first.
fn tree_of(world: &World, root: u32) -> Vec<u32> {
    let listed = world.sh(&format!("ps -axo pid=,ppid= | awk '$2 == {root} {{ print $1 }}'"));
    [root]
        .into_iter()
        .chain(listed.lines().flat_map(|child| tree_of(world, child.parse().unwrap())))
        .collect()
}

/// Stays a single process, so that none is missed, and works on for some of its supervisor's ticks after `go`.
const STEADY: &str = r#"echo x > x; exec perl -e 'open(my $started, ">", "$ENV{SHARED}/started");
    select(undef, undef, undef, 0.02) until -e "$ENV{SHARED}/go"; sleep 1; print qq({"type": "turn.completed"}\n)'"#;

/// Stops all of a [`STEADY`] run for more than 10 s, and expects that run to succeed.
fn succeeds_after_a_standstill(world: &World, meta: Value) {
    world.card("one", meta);
    let dispatcher = world.start(&["dispatcher", "--drain"]);
    world.wait_for_signal("started");
    let all = [vec![dispatcher.pid()], tree_of(world, world.runner("one"))].concat();
    assert!(all.len() >= 3, "the dispatcher, the runner and the agent: {all:?}");
    all.iter().for_each(|&pid| send(pid, Signal::STOP));
    let stopped = jiff::Timestamp::now();
    world.wait("the time to pass", || jiff::Timestamp::now().duration_since(stopped).as_secs() > 10);
    world.signal("go");
    all.iter().rev().for_each(|&pid| send(pid, Signal::CONT));
    dispatcher.finish().ok();

    world.expect("one", "done");
    let meta = world.meta("one");
    assert_eq!((meta["runs"].as_array().unwrap().len(), &meta["deaths"]), (1, &Value::Null));
    assert_eq!(world.json(&["status"])["cooldowns"], json!([]));
}

#[test]
fn time_that_a_run_stands_still_does_not_count_towards_its_timeout() {
    let world = World::new();
    world.agent(STEADY);
    succeeds_after_a_standstill(&world, json!({"timeout_seconds": 10}));
}

#[test]
fn time_that_a_built_in_adapter_stands_still_does_not_count_towards_its_timeout() {
    let world = World::new();
    write_program(&world.bin().join("codex"), &format!("#!/bin/sh\n{STEADY}\n"));
    succeeds_after_a_standstill(&world, json!({"timeout_seconds": 10, "provider_chain": ["codex"]}));
}

#[test]
fn time_that_a_built_in_adapter_stands_still_does_not_use_up_its_patience_with_a_setback() {
    let world = World::new();
    let setback = json!({"type": "error", "message": "unexpected status 401 Unauthorized"});
    write_program(&world.bin().join("codex"), &format!("#!/bin/sh\necho '{setback}'; sleep 1\n{STEADY}\n"));
    succeeds_after_a_standstill(&world, json!({"provider_chain": ["codex"]}));
}

#[test]
fn a_dead_owners_lock_is_reclaimed_by_exactly_one_contender() {
    let world = World::new();
    for service in ["dispatcher", "merge-gate"] {
        let mut owner = world.start(&[service]);
        world.wait("the lock", || world.json(&["status"])["services"][service] == owner.pid());
        for _ in 0..3 {
            owner.stop(Signal::KILL);
            let mut contenders: Vec<_> = (0..6).map(|_| world.start(&[service])).collect();
            world.wait("all but one to give up", || {
                contenders.retain_mut(|contender| !contender.has_exited());
                contenders.len() <= 1
            });
            owner = contenders.pop().unwrap();
            assert_eq!(world.json(&["status"])["services"][service], owner.pid());
        }
    }
}

#[test]
fn a_heartbeat_that_stands_still_in_the_future_is_reaped() {
    let world = World::new();
    let mut lease = lease(1, jiff::Timestamp::UNIX_EPOCH, "2999-01-01T00:00:00Z".parse().unwrap());
    lease.as_mut().unwrap()["host"] = json!("another");
    forge_run(&world, "ahead", lease);
    let _dispatcher = world.start(&["dispatcher"]);
    world.wait("it to be reaped", || !world.is("ahead", "running"));
}

#[test]
fn a_lock_of_another_make_is_respected_while_its_owner_lives() {
    let world = World::new();
    let owner = world.spawn(world.command("sleep").arg("600"));
    let mut record = json!({"pid": owner.pid(), "pid_start_time": process::start_time(owner.pid()), "host": process::host_name()});
    world.write(".cards/.locks/dispatcher.lock/owner.json", &record.to_string());
    assert_has(&world.fails(&["dispatcher", "--once"]), &[&format!("pid {}", owner.pid())]);
    record["pid_start_time"] = json!(1_798_761_600);
    world.write(".cards/.locks/dispatcher.lock/owner.json", &record.to_string());
    assert_has(&world.fails(&["dispatcher", "--once"]), &[&format!("pid {}", owner.pid())]);
    record["pid_start_time"] = json!("2020-01-01T00:00:00Z");
    world.write(".cards/.locks/dispatcher.lock/owner.json", &record.to_string());
    world.ok(&["dispatcher", "--once"]);
}

#[test]
fn a_run_that_had_ended_is_not_run_again_when_its_lease_is_lost() {
    let world = World::new();
    world.card("one", json!({"stage_chain": ["implement", "qa"]}));
    world.ok(&["dispatcher", "--once"]);
    world.sh(": > .cards/done/one.jobcard/logs/lease.json; mv .cards/done/one.jobcard .cards/running/");
    world.ok(&["run"]);
    assert_eq!(world.lines("runs"), ["one", "one-qa"]);
}

#[test]
fn kill_stops_an_agent_whose_card_cannot_be_read() {
    let world = World::new();
    world.agent("echo x > x; touch $SHARED/started; await never");
    world.card("one", json!({}));
    let _dispatcher = world.start(&["dispatcher"]);
    world.wait_for_signal("started");
    let meta = world.read(".cards/running/one.jobcard/meta.json");
    world.write(".cards/running/one.jobcard/meta.json", "{oops");
    let killed = world.bop(&["kill", "one"]);
    assert_has(&killed.stderr, &["its agent is stopped"]);
    assert_eq!(world.git(&["show", "job/one:x"]), "x");
    if world.is("one", "running") {
        world.write(".cards/running/one.jobcard/meta.json", &meta);
    }
    world.wait_for("one", "failed");
}
