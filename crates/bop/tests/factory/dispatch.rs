//! The dispatcher and the adapter contract.

use std::process::Stdio;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::world::{BOP, World, assert_has};

#[test]
fn an_adapter_gets_its_arguments_its_environment_and_a_lease_written_before_it_starts() {
    let world = World::new();
    world.agent(r#"printf '%s\n' "$@" > $SHARED/args; env > $SHARED/env; cp "$BOP_CARD_DIR"/logs/lease.json "$BOP_CARD_DIR"/logs/pid $SHARED
        echo to-stdout; echo to-file >> "$3"; echo to-stderr >&2; echo x > x"#);
    world.sh(r#"mkdir tools && mv ../bin/agent.sh tools/
        echo '{"providers": {"agent": {"command": "tools/agent.sh", "env": {"KEY": "a value"}}}}' > .cards/providers.json"#);
    world.card("one", json!({"timeout_seconds": 77, "stage_models": {"implement": "big"}, "stage_budgets": {"implement": 900}}));
    world.ok(&["dispatcher", "--once"]);

    let (args, running) =
        (world.lines("args"), world.repo.join(".cards/running/one.jobcard").display().to_string());
    assert!(!args[0].starts_with(world.repo.to_str().unwrap()), "{args:?}");
    assert_eq!(
        args[1..],
        [
            format!("{running}/logs/prompt.md"),
            format!("{running}/logs/stdout.log"),
            format!("{running}/logs/stderr.log"),
            "77".into()
        ]
    );
    let expected = [
        "BOP_SLOT=1",
        "BOP_CARD_ID=one",
        "BOP_JOB_ID=one",
        "BOP_STAGE=implement",
        "BOP_PROVIDER=agent",
        "BOP_MODEL=big",
        "BOP_TOKEN_BUDGET=900",
        "KEY=a value",
    ];
    let places =
        [format!("BOP_CARD_DIR={running}"), format!("BOP_CARDS_DIR={}/.cards", world.repo.display())];
    for line in expected.map(String::from).iter().chain(&places) {
        assert!(world.lines("env").contains(line), "{line}");
    }
    let lease: Value = serde_json::from_str(&world.read(world.shared.join("lease.json"))).unwrap();
    assert_eq!(
        (lease["pid"].to_string(), &lease["run_id"]),
        (world.lines("pid").concat(), &world.meta("one")["runs"][0]["run_id"])
    );
    for time in ["pid_start_time", "started_at", "heartbeat_at"] {
        lease[time].as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    }
    let done = world.dir_of("one");
    assert_eq!(world.read(done.join("logs/stdout.log")), "to-stdout\nto-file\n");
    assert_eq!(world.read(done.join("logs/stderr.log")), "to-stderr\n");
    assert_eq!(world.read(done.join("output/result.md")), "to-stdout\nto-file\n");
}

#[test]
fn agents_run_in_parallel_up_to_max_workers_each_in_its_own_slot() {
    let world = World::new();
    world.agent("echo $BOP_SLOT >> $SHARED/slots; await go; echo x > $BOP_JOB_ID");
    (0..5).for_each(|number| world.card(&format!("c{number}"), json!({})));
    let dispatcher = world.start(&["dispatcher", "--drain", "--max-workers", "3"]);
    world.wait("three agents", || world.lines("slots").len() == 3);
    assert_eq!(
        world.json(&["status"])["counts"],
        json!({"pending": 2, "running": 3, "done": 0, "failed": 0, "merged": 0})
    );
    world.signal("go");
    dispatcher.finish().ok();
    let slots = std::collections::BTreeSet::from_iter(world.lines("slots"));
    assert_eq!(
        (Vec::from_iter(slots).concat(), world.json(&["status"])["counts"]["done"].clone()),
        ("123".into(), json!(5))
    );
}

#[test]
fn once_takes_one_card_and_exits_also_when_there_is_none() {
    let world = World::new();
    assert_has(&world.ok(&["dispatcher", "--once"]), &["no card is ready"]);
    assert_has(&world.ok(&["merge-gate", "--once"]), &["no job can land"]);
    world.card("a", json!({"priority": 1}));
    world.card("b", json!({}));
    world.ok(&["dispatcher", "--once"]);
    assert_eq!([world.state("a"), world.state("b")], ["done", "pending"]);
    world.ok(&["dispatcher", "--once"]);
    world.ok(&["merge-gate", "--once"]);
    assert_eq!([world.state("a"), world.state("b")], ["merged", "done"]);
}

#[test]
fn work_is_saved_to_the_branch_on_every_way_out_and_a_retry_goes_on_from_it() {
    let world = World::new();
    world.agent(
        r#"[ ! -e "$BOP_JOB_ID" ] || { echo second >> "$BOP_JOB_ID"; exit; }
        echo first > "$BOP_JOB_ID"
        case $BOP_JOB_ID in
            fails) echo 'no such table' >&2; exit 3 ;;
            signalled) kill -9 $$ ;;
            explained) echo '{"reason": "the spec contradicts itself"}' > "$OUT/run.json"; exit 1 ;;
            *) touch "$SHARED/$BOP_JOB_ID"; await never ;;
        esac"#,
    );
    let ways = [
        ("fails", "agent exited with status 3: no such table"),
        ("signalled", "agent "),
        ("explained", "the spec contradicts itself"),
        ("late", "timed out after 3 s"),
        ("killed", "killed by `bop kill`"),
    ];
    ways.iter()
        .for_each(|(id, _)| world.card(id, json!({"timeout_seconds": if *id == "late" { 3 } else { 600 }})));
    let dispatcher = world.start(&["dispatcher", "--drain"]);
    world.wait_for_signal("killed");
    world.ok(&["kill", "killed"]);
    dispatcher.finish().ok();
    for (id, reason) in ways {
        world.expect(id, "failed");
        assert_has(&world.reason(id), &[reason]);
        assert_eq!(world.git(&["show", &format!("job/{id}:{id}")]), "first");
        // Both can be repeated.
        for command in ["kill", "retry", "retry"] {
            world.ok(&[command, id]);
        }
        let meta = world.meta(id);
        assert_eq!(
            (&meta["failure_reason"], &meta["retry_count"], &meta["stages"]["implement"]["status"]),
            (&Value::Null, &json!(1), &json!("pending"))
        );
    }
    world.ok(&["run"]);
    ways.iter().for_each(|(id, _)| assert_eq!(world.read(id), "first\nsecond\n"));
}

#[test]
fn a_second_service_exits_and_names_the_owner() {
    let world = World::new();
    for service in ["dispatcher", "merge-gate"] {
        let first = world.start(&[service]);
        world.wait("the lock", || world.json(&["status"])["services"][service] == first.pid());
        let owner: Value =
            serde_json::from_str(&world.read(format!(".cards/.locks/{service}.lock/owner.json"))).unwrap();
        assert!(
            owner["pid"] == first.pid() && owner["host"].is_string() && owner["pid_start_time"].is_string()
        );
        assert_has(&world.fails(&[service, "--once"]), &[&format!("pid {}", first.pid())]);
        first.stop(Signal::TERM).ok();
        assert!(!world.repo.join(format!(".cards/.locks/{service}.lock")).exists());
    }
}

#[test]
fn racing_dispatchers_run_each_card_once() {
    let world = World::new();
    let ids: Vec<_> = (10..30).map(|number| format!("c{number}")).collect();
    ids.iter().for_each(|id| world.card(id, json!({})));
    while !world.sh("ls .cards/pending").is_empty() {
        let racers: Vec<_> = (0..8).map(|_| world.start(&["dispatcher", "--once"])).collect();
        for loser in racers.into_iter().map(|racer| racer.finish()).filter(|ran| !ran.status.success()) {
            assert_has(&loser.stderr, &["already running"]);
        }
    }
    let mut runs = world.lines("runs");
    runs.sort();
    assert_eq!(runs, ids);
}

#[test]
fn agents_and_checks_see_the_end_of_their_input_although_bops_own_never_ends() {
    let world = World::new();
    world.agent("cat; echo x > x");
    world.card("one", json!({"acceptance_criteria": ["cat"]}));
    for service in ["dispatcher", "merge-gate"] {
        world.spawn(world.command(BOP).args([service, "--drain"]).stdin(Stdio::piped())).finish().ok();
    }
    world.expect("one", "merged");
}

#[test]
fn a_run_that_prints_without_end_is_stopped_at_the_limit() {
    let world = World::new();
    world.configure("max_log_mb = 2");
    world.agent("while :; do head -c 100000 /dev/zero; done");
    world.card("noisy", json!({}));
    world.fails(&["run"]);
    assert_has(&world.reason("noisy"), &["max_log_mb (2 MiB)"]);
    assert!(world.ok(&["inspect", "noisy"]).len() < 20_000);
}

#[test]
fn any_bytes_in_logs_results_and_check_output_are_kept_and_change_no_outcome() {
    let world = World::new();
    world.agent(r#"printf 'a\377\000b\n' | tee "$OUT/result.md" | tee /dev/stderr >> "$3"; echo x > x; cp "$PROMPT" $SHARED/prompt"#);
    world.card(
        "raw",
        json!({"stage_chain": ["implement", "qa"], "acceptance_criteria": [r"printf '\377\000'"]}),
    );
    world.ok(&["run"]);
    assert_eq!(std::fs::read(world.dir_of("raw").join("logs/stdout.log")).unwrap(), b"a\xff\0b\n");
    assert_has(&world.read(world.shared.join("prompt")), &["a\u{FFFD}\u{FFFD}b"]);
    assert_has(&(world.ok(&["logs", "raw"]) + &world.ok(&["inspect", "raw"])), &["a\u{FFFD}"]);
    assert_eq!(world.landed(), ["raw"]);
}

#[test]
fn a_link_or_a_pipe_in_the_agents_output_is_not_followed() {
    let world = World::new();
    world.sh("echo 'private key' > ~/secret");
    world.agent(r#"echo x > $BOP_JOB_ID; case $BOP_JOB_ID in link) ln -s ~/secret "$OUT/result.md" ;; pipe) mkfifo "$OUT/cards.yaml" ;; esac"#);
    world.card("link", json!({}));
    world.card("pipe", json!({}));
    world.fails(&["run"]);
    assert_eq!([world.state("link"), world.state("pipe")], ["failed", "failed"]);
    assert!(!world.ok(&["inspect", "link"]).contains("private key"));
}

#[test]
fn no_cluster_is_a_reason_to_wait_and_lfs_is_a_reason_not_to_go_there() {
    let world = World::new();
    world.configure("executor = 'kubernetes'\nkubernetes.image = 'agent'");
    world.card("a", json!({}));
    world.ok(&["run"]);
    world.expect("a", "pending");
    assert_has(&world.reason("a"), &["kubernetes needs you", "point it at the cluster"]);

    world.commit("assets/.gitattributes", "*.png filter=lfs\n");
    world.fails(&["run"]);
    assert_has(&world.reason("a"), &["uses Git LFS"]);
}

#[test]
fn an_orphan_that_cannot_be_reaped_yet_holds_up_no_other_card() {
    let world = World::new();
    world.card("orphan", json!({}));
    world.sh("mv .cards/pending/orphan.jobcard .cards/running/");
    let held = bop_core::disk::Flock::wait(&world.dir_of("orphan")).unwrap();
    world.card("other", json!({}));
    let dispatcher = world.start(&["dispatcher", "--drain"]);
    world.wait_for("other", "done");
    assert!(world.is("orphan", "running"));
    drop(held);
    dispatcher.finish().ok();
    world.expect("orphan", "done");
    assert_eq!(world.lines("runs"), ["other", "orphan"]);
}

#[test]
fn the_services_print_a_line_of_json_for_each_thing_that_they_do() {
    let world = World::new();
    world.card("a", json!({}));
    for (service, last) in [("dispatcher", "a: implement done"), ("merge-gate", "a: merged as")] {
        let printed = world.ok(&[service, "--once", "--json"]);
        let lines = Vec::from_iter(printed.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
        assert!(lines.iter().all(|line| line["at"].as_str().unwrap().parse::<jiff::Timestamp>().is_ok()));
        assert_has(lines.last().unwrap()["message"].as_str().unwrap(), &[last]);
    }
}
