//! The web board in Chromium, which `browser/tour.mjs` drives as a user would.

use std::process::Command;

use serde_json::json;

use crate::world::World;

#[test]
fn a_user_can_watch_deal_approve_kill_and_retry_in_the_browser() {
    let world = World::new();
    world.implementer(
        r#"echo "$BOP_JOB_ID" > "./$BOP_JOB_ID.txt"
        [ "$BOP_JOB_ID" != slow ] || { echo 'first words'; await speak; echo 'later words'; await finish; }"#,
    );
    world.card(
        "held",
        json!({"title": "<img src=x onerror=alert(1)>", "decision_required": true, "glyph": "🂽"}),
    );
    world.card("slow", json!({"labels": ["a".repeat(200)], "subtasks": [{"title": "one", "done": true}]}));
    let services = ["serve", "dispatcher", "merge-gate"].map(|service| world.start(&[service]));
    world.wait("the address", || services[0].printed().contains('\n'));

    let mut tour = Command::new("node");
    tour.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/real/browser/tour.mjs"));
    tour.arg(which::which("chromium").expect("chromium is on PATH"));
    world.spawn(tour.arg(services[0].printed().trim()).arg(&world.shared)).finish().ok();
    assert_eq!(world.landed(), ["greet-the-user", "held", "slow"]);
}
