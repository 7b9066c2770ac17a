//! `bop open`, given a link by hand. The second suite has the desktop give it one.

use serde_json::json;

use crate::world::{BOP, World, assert_has};

#[test]
fn a_link_shows_the_view_that_it_names_and_starts_nothing() {
    let world = World::new();
    world.card("-é 100%", json!({}));
    world.write(".cards/pending/-é 100%.jobcard/logs/stdout.log", "thinking hard\n");
    let open = |view: &str| world.ok(&["open", &format!("bop://card/-%C3%A9%20100%25{view}")]);
    assert_has(&open("/spec"), &["Do -é 100%."]);
    assert_has(&open("/logs"), &["thinking hard"]);
    assert_has(&open(""), &["pending", "Spec"]);
    let tail = world.start(&["open", "bop://card/-%C3%A9%20100%25/tail"]);
    world.wait("the log", || tail.printed().contains("thinking hard"));
    world.expect("-é 100%", "pending");
    world.ok(&["run"]);
    assert_has(&tail.finish().ok(), &["is merged"]);
}

#[test]
fn a_link_stops_nothing_without_a_terminal_to_ask_in() {
    let world = World::new();
    world.card("a", json!({}));
    assert_has(&world.sh(&format!("! echo yes | '{BOP}' open bop://card/a/stop 2>&1")), &["bop kill a"]);
    assert_has(&world.fails(&["open", "bop://card/a/approve"]), &["no link to a card"]);
    assert_has(&world.fails(&["open", "bop://card/b/logs"]), &["bop open --register"]);
    world.expect("a", "pending");
}

#[cfg(target_os = "linux")]
#[test]
fn a_link_stays_text_in_a_terminal_that_hands_its_command_to_a_shell() {
    let mut world = World::new();
    let terminal = "#!/bin/sh\nshift; sh -c \"$*\" > $SHARED/screen 2>&1; touch $SHARED/closed";
    crate::world::write_program(&world.bin().join("terminal"), terminal);
    world.set_env("TERMINAL", "terminal");
    world.ok(&["open", "--window", "bop://card/$(touch a);touch b/logs?;touch c"]);
    world.wait_for_signal("closed");
    assert_eq!(world.sh("ls"), "README.md");
    assert!(world.lines("screen")[0].contains(r#"has a card "$(touch a);touch b""#));
}
