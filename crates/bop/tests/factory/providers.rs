//! Failover, cooldowns, money and `notify`.

use jiff::{SignedDuration, Timestamp};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::world::{World, assert_has, write_program};

fn providers_of(world: &World, id: &str) -> Vec<String> {
    let runs = world.meta(id)["runs"].as_array().unwrap().clone();
    runs.iter()
        .map(|run| format!("{} {}", run["provider"].as_str().unwrap(), run["outcome"].as_str().unwrap()))
        .collect()
}

#[test]
fn the_next_provider_takes_over_at_once_and_finds_the_work_so_far() {
    let world = World::new();
    world.configure("max_workers = 1");
    world.provider("first", "echo half > $BOP_JOB_ID; exit 75");
    world.provider("second", "echo rest >> $BOP_JOB_ID");
    world.card(
        "a",
        json!({"priority": 1, "stage_providers": {"implement": "first"}, "provider_chain": ["second"]}),
    );
    world.card("b", json!({"provider_chain": ["first", "second"]}));
    world.ok(&["run"]);
    assert_eq!(world.read("a"), "half\nrest\n");
    assert_eq!(providers_of(&world, "a"), ["first rate_limited", "second success"]);
    assert_eq!(providers_of(&world, "b"), ["second success"]);
    assert_has(&world.ok(&["status"]), &["first is cooling down until"]);
}

#[test]
fn with_every_provider_cooling_cards_wait_across_a_restart_until_the_reset_and_use_no_attempts() {
    let world = World::new();
    world.configure("max_workers = 1\ndefault_providers = ['dated', 'undated']");
    world.provider("dated", r#"[ -e $SHARED/reset ] && { echo x > $BOP_JOB_ID; exit; }; cp $SHARED/report "$OUT/run.json"; exit 75"#);
    world.provider("undated", "exit 9");
    let mut providers: Value = serde_json::from_str(&world.read(".cards/providers.json")).unwrap();
    providers["providers"]["undated"]["rate_limit_exit"] = 9.into();
    world.write(".cards/providers.json", &providers.to_string());
    (0..10).for_each(|number| world.card(&format!("c{number}"), json!({"priority": number})));
    let reset = Timestamp::from_second(Timestamp::now().as_second() + 7200).unwrap();
    std::fs::write(world.shared.join("report"), json!({"retry_at": reset}).to_string()).unwrap();
    for _ in 0..2 {
        world.ok(&["dispatcher", "--once"]);
    }
    assert_has(&world.ok(&["dispatcher", "--once"]), &["no card is ready"]);
    assert_eq!(providers_of(&world, "c0"), ["dated rate_limited", "undated rate_limited"]);
    assert_has(&world.reason("c9"), &["dated is cooling down until", &reset.strftime("%H:%M").to_string()]);
    let mut cooldowns = world.json(&["status"])["cooldowns"].clone();
    assert_eq!(cooldowns[0]["until"], json!(reset));

    // The clock cannot be moved, so the reset is.
    let reset = Timestamp::now() + SignedDuration::from_secs(2);
    cooldowns[0]["until"] = json!(reset);
    world.write(".cards/.state/cooldowns.json", &cooldowns.to_string());
    world.signal("reset");
    world.ok(&["run"]);
    assert_eq!((world.landed().len(), world.lines("runs").len()), (10, 12));
    let meta = world.meta("c0");
    assert!(meta["runs"][2]["started_at"].as_str().unwrap().parse::<Timestamp>().unwrap() >= reset);
    assert!(meta["retry_count"].is_null() && meta["reworks"].is_null());
}

#[test]
fn a_provider_that_is_missing_or_logged_out_is_reported_once_and_used_again_when_fixed() {
    let world = World::new();
    world.configure("max_workers = 1\nnotify = 'cat >> $SHARED/told'\ndefault_providers = ['gone', 'agent']");
    world.provider("gone", "echo x > $BOP_JOB_ID");
    world.sh("mv ../bin/gone.sh ~/");
    world.agent(
        r#"[ -e $SHARED/login ] && { echo x > $BOP_JOB_ID; exit; }
        echo '{"needs_user": true, "reason": "logged out; log in"}' > "$OUT/run.json"; exit 75"#,
    );
    (0..5).for_each(|number| world.card(&format!("c{number}"), json!({})));
    assert_has(
        &world.ok(&["run"]),
        &["agent needs you: logged out; log in", "gone.sh is not there", "0 failed"],
    );
    assert_eq!(world.lines("runs").len(), 1);
    world.wait("two reports", || world.lines("told").len() >= 2);
    assert_eq!(world.lines("told").len(), 2, "{:?}", world.lines("told"));

    world.signal("login");
    world.ok(&["run"]);
    assert_eq!(world.landed().len(), 5);
    assert_eq!(world.json(&["status"])["cooldowns"], json!([]));
}

#[test]
fn a_running_dispatcher_notices_that_a_provider_has_been_installed() {
    let world = World::new();
    world.sh("mv ../bin/agent.sh ~/");
    world.card("one", json!({}));
    let dispatcher = world.start(&["dispatcher"]);
    world.wait("the report", || dispatcher.printed().contains("is not there"));
    world.sh("mv ~/agent.sh ../bin/");
    world.wait_for("one", "done");
    dispatcher.stop(Signal::TERM).ok();
}

#[test]
fn a_model_goes_only_to_a_provider_that_serves_it() {
    let world = World::new();
    world.configure("sandbox.enabled = false");
    let events = r#"{"type":"item.completed","item":{"type":"agent_message","text":"Done."}}\n{"type":"turn.completed","usage":{}}\n"#;
    write_program(
        &world.bin().join("codex"),
        &format!("#!/bin/sh\necho \"$*\" > $SHARED/$BOP_JOB_ID; echo x > $BOP_JOB_ID; printf '{events}'"),
    );
    for (id, model) in [("foreign", "sonnet"), ("own", "gpt-5.5")] {
        world.card(id, json!({"provider_chain": ["codex"], "stage_models": {"implement": model}}));
    }
    world.ok(&["run"]);
    assert!(!world.lines("foreign").concat().contains("sonnet"));
    assert_has(&world.lines("own").concat(), &["gpt-5.5"]);
}

#[test]
fn cost_adds_up_by_run_job_and_day_and_what_is_not_reported_is_unknown() {
    let world = World::new();
    world.agent(r#"echo x > $BOP_JOB_ID; reply 'VERDICT: PASS'
        [ $BOP_JOB_ID = silent ] || echo '{"model": "m", "prompt_tokens": 100, "completion_tokens": 20, "cost_usd": 0.25, "retry_at": "soon"}' > "$OUT/run.json""#);
    world.card("priced", json!({"stage_chain": ["implement", "qa"], "decision_required": true}));
    world.card("silent", json!({}));
    world.ok(&["run"]);
    let usage = json!({"runs": 2, "prompt_tokens": 200, "completion_tokens": 40, "cost_usd": 0.5, "runs_of_unknown_cost": 0});
    assert_eq!(world.json(&["inspect", "priced"])["usage"], usage);
    assert_eq!(world.meta("priced")["runs"][0]["model"], "m");
    assert_has(&world.ok(&["inspect", "priced"]), &["$0.25", "$0.50"]);
    assert_has(&world.ok(&["inspect", "silent"]), &["cost unknown"]);
    assert!(world.meta("silent")["runs"][0]["cost_usd"].is_null());
    assert_has(&world.ok(&["status"]), &["$0.50 and 1 run of unknown cost"]);
}

#[test]
fn no_run_starts_past_the_days_cap_until_it_is_raised() {
    let world = World::new();
    world.configure("max_workers = 1\nmax_cost_per_day = 1");
    world.agent(r#"echo x > $BOP_JOB_ID; echo '{"cost_usd": 0.6}' > "$OUT/run.json""#);
    (0..3).for_each(|number| world.card(&format!("c{number}"), json!({"priority": number})));
    world.ok(&["run"]);
    assert_eq!(world.landed(), ["c0", "c1"]);
    assert_has(&world.reason("c2"), &["max_cost_per_day ($1.00 for "]);
    world.configure("max_cost_per_day = 2.5");
    world.ok(&["run"]);
    world.expect("c2", "merged");
}

#[test]
fn a_run_past_its_budget_is_stopped_and_an_overrun_that_is_told_at_the_end_is_shown() {
    let world = World::new();
    world.agent(r#"echo x > $BOP_JOB_ID; echo '{"completion_tokens": 5000}' > "$OUT/run.json"; [ $BOP_JOB_ID = ends ] || await never"#);
    world.card("ends", json!({"stage_budgets": {"implement": 1000}}));
    world.card("runaway", json!({"stage_budgets": {"implement": 1000}}));
    world.fails(&["run"]);
    assert_has(&world.reason("runaway"), &["5000 output tokens", "budget of 1000"]);
    assert_has(&world.ok(&["inspect", "ends"]), &["over budget: 5000 output tokens of 1000"]);
    world.expect("ends", "merged");
}

#[test]
fn notify_hears_of_merges_failures_and_holds_and_a_slow_or_broken_one_holds_nothing_up() {
    let world = World::new();
    world.configure("notify = 'cat >> $SHARED/told; until [ -e $SHARED/go ] || [ ! -d $SHARED ]; do sleep 0.05; done; no-such-program'");
    world.card("good", json!({}));
    world.card("bad", json!({"acceptance_criteria": ["false"]}));
    world.card("held", json!({"decision_required": true}));
    world.fails(&["run"]);
    world.wait("three events", || world.lines("told").len() == 3);
    let events = world.lines("told").into_iter().map(|line| serde_json::from_str::<Value>(&line).unwrap());
    let mut events: Vec<_> = events.map(|event| format!("{} {}", event["id"], event["event"])).collect();
    events.sort();
    assert_eq!(events, [r#""bad" "failed""#, r#""good" "merged""#, r#""held" "needs_user""#]);
    world.signal("go");
    world.wait("its complaint", || {
        world.read(".cards/.state/notify.log").matches("no-such-program").count() == 3
    });
}
