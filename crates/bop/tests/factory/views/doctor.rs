use serde_json::{Value, json};

use crate::world::{BOP, World, assert_has, write_program};

/// Each finding as a line: its level, check, detail and fix. No real agent is on its `PATH`.
fn findings(world: &World) -> (bool, String) {
    let ran = world.spawn(world.command(BOP).args(["doctor", "--json"]).env("PATH", world.bin())).finish();
    let report: Value = serde_json::from_str(&ran.stdout).unwrap();
    let line = |finding: &Value| {
        assert!(finding["level"] == "ok" || finding["fix"].is_string(), "{finding}");
        format!("{} {} {} {}\n", finding["level"], finding["check"], finding["detail"], finding["fix"])
            .replace('"', "")
    };
    (ran.status.success(), report["findings"].as_array().unwrap().iter().map(line).collect())
}

#[test]
fn a_sound_board_passes_and_each_fault_is_named_with_its_fix() {
    let world = World::new();
    world.configure("sandbox.enabled = false");
    let (passed, report) = findings(&world);
    assert!(passed, "{report}");
    assert_has(&report, &["ok git", "ok target main", "ok agent", "warning confinement", "warning checks"]);

    world.write(".cards/pending/cut.jobcard/meta.json", "{\"id\": ");
    world.write(".cards/.locks/dispatcher.lock/owner.json", &json!({"pid": 1, "flock": true}).to_string());
    world.sh("touch -t 202001010000 .git/index.lock");
    std::fs::remove_file(world.bin().join("agent.sh")).unwrap();
    let (passed, report) = findings(&world);
    assert!(!passed);
    assert_has(
        &report,
        &["cut.jobcard/meta.json", "stale lock", "index.lock is stale", "error agent ", "error agents"],
    );

    world.configure("target_branch = 'trunk'");
    assert_has(&findings(&world).1, &["error target", "trunk", "create it"]);
}

#[test]
fn an_agent_is_asked_only_whether_it_is_logged_in() {
    let world = World::new();
    world.configure("default_providers = ['claude', 'codex']");
    write_program(
        &world.bin().join("claude"),
        "#!/bin/sh\necho \"$*\" >> \"$SHARED/asked\"\n[ -e \"$SHARED/in\" ]\n",
    );
    assert_has(&findings(&world).1, &["warning claude", "log in", "absent codex", "npm install"]);
    world.signal("in");
    assert_has(&findings(&world).1, &["ok claude installed and logged in"]);
    assert_eq!(world.lines("asked"), ["auth status"; 2]);
}
