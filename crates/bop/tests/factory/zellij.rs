//! bop where Zellij is missing or stuck. The second suite has the real one.

use serde_json::json;

use crate::world::{World, assert_has, write_program};

#[test]
fn without_zellij_its_commands_say_so_and_deal_nothing() {
    let mut world = World::new();
    world.set_env("PATH", world.bin());
    world.card("a", json!({}));
    assert_has(&world.fails(&["run", "--zellij", "A goal"]), &["zellij is not on PATH"]);
    assert_has(&world.fails(&["focus", "a"]), &["zellij is not on PATH"]);
    assert!(!world.is("a-goal", "pending"));
}

#[test]
fn no_run_waits_for_a_zellij_that_does_not_answer() {
    let mut world = World::new();
    let stuck = "#!/bin/sh\ntouch $SHARED/asked; while kill -0 $PPID; do sleep 0.05; done";
    write_program(&world.bin().join("zellij"), stuck);
    world.set_env("ZELLIJ_SESSION_NAME", "stuck");
    world.implementer("await asked; echo a > a");
    world.card("a", json!({}));
    world.ok(&["run"]);
    world.expect("a", "merged");
}
