use serde_json::json;

use crate::world::{BOP, World, assert_has};

/// What `logs` makes of `log`.
fn read(world: &World, log: &str) -> String {
    world.card("job", json!({}));
    world.write(".cards/pending/job.jobcard/logs/stdout.log", log);
    world.ok(&["logs", "job"])
}

fn recording(name: &str) -> String {
    std::fs::read_to_string(format!("{}/../../testkit/transcripts/{name}.stdout", env!("CARGO_MANIFEST_DIR")))
        .unwrap()
}

#[test]
fn each_agents_events_read_as_what_it_ran_said_and_failed_at() {
    let world = World::new();
    for agent in ["claude", "codex", "gemini", "opencode"] {
        let success = read(&world, &recording(&format!("{agent}/success")));
        assert_has(&success, &["\n$ ", "echo hi > hello.txt", "\nDone: wrote hello.txt.\n"]);
        let failure = read(&world, &recording(&format!("{agent}/auth")));
        assert_has(&failure, &["  ✗ "]);
        assert!(!(success + &failure).lines().any(|line| line.starts_with('{')), "{agent}");
    }
    assert_has(&read(&world, &recording("claude/denied")), &["✗ Output redirection"]);
}

#[test]
fn pieces_are_joined_partial_events_dropped_and_other_lines_kept() {
    let piece = |text| json!({"type": "message", "timestamp": "", "role": "assistant", "content": text});
    let call = json!({"function": {"name": "read_file", "arguments": {"path": "a.rs"}}});
    let events = [
        json!({"type": "stream_event", "session_id": ""}),
        piece("One "),
        piece("line.\nTwo"),
        json!({"role": "assistant", "content": "", "tool_calls": [call]}),
        json!({"mine": 1}),
    ];
    let log = events.map(|event| format!("{event}\n")).concat() + "plain";
    let world = World::new();
    assert_eq!(
        read(&world, &log),
        "── job stdout.log\nOne line.\nTwo\n$ read_file a.rs\n{\"mine\":1}\nplain\n"
    );
    assert_eq!(world.ok(&["logs", "--raw", "job"]), log);
}

#[test]
fn numbers_are_highlighted_where_there_is_colour() {
    let world = World::new();
    read(&world, "ran 42 tests\n");
    let coloured =
        world.spawn(world.command(BOP).args(["logs", "job"]).env("CLICOLOR_FORCE", "1")).finish().ok();
    assert_has(&coloured, &["ran \x1b[36m42\x1b[0m tests"]);
}

#[test]
fn following_gives_each_line_once_across_folders_stages_and_the_gate() {
    let world = World::new();
    world.agent(r#"printf 'in %s\nhalf ' "$BOP_STAGE"; await "$BOP_STAGE"; echo whole; echo x > x; reply 'VERDICT: PASS'"#);
    world.ok(&["new", "implement", "job", "--spec", "Do it", "--check", "echo checked"]);
    let (follower, run) = (world.start(&["logs", "-f", "job"]), world.start(&["run"]));
    for stage in ["implement", "qa"] {
        world.wait(stage, || follower.printed().contains(&format!("in {stage}")));
        world.signal(stage);
    }
    run.finish().ok();
    let printed = follower.finish().ok();
    let agents = "── job stdout.log\nin implement\nhalf whole\n── job-qa stdout.log\nin qa\nhalf whole\n";
    assert!(printed.starts_with(&format!("{agents}── job-qa gate.log\n")), "{printed}");
    assert!(printed.ends_with("\nchecked\nbop: it passed\njob is merged.\n"), "{printed}");
}
