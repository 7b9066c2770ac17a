//! Icons and links, through the real gio, gvfs and xdg-utils.

use std::fs;

use serde_json::json;

use crate::world::{BOP, World, assert_has, write_program};

#[test]
fn the_folders_icon_is_set_once_there_is_a_desktop_and_again_after_a_move() {
    let world = World::in_folder("my repo 100%", "main");
    world.card("a", json!({}));
    world.ok(&["icons", "--once"]);
    assert_has(&world.read(world.dir_of("a").join(".directory")), &["Icon=./QuickLook/Thumbnail.png"]);
    let session = r#"for state in pending failed; do
            [ $state = pending ] || mv .cards/pending/a.jobcard .cards/failed
            "$0" icons --once
            until gio info -a metadata::custom-icon .cards/$state/a.jobcard | grep file://.*Thumbnail; do sleep 0.1; done
        done"#;
    let icons =
        world.spawn(world.command("dbus-run-session").args(["sh", "-ec", session, BOP])).finish().ok();
    let picture = |state| format!("/my%20repo%20100%25/.cards/{state}/a.jobcard/QuickLook/Thumbnail.png");
    assert_has(&icons, &[&picture("pending"), &picture("failed")]);
}

/// A home whose terminal takes what is typed from `$SHARED/typed`, and leaves what it showed in `$SHARED/screen`.
fn with_terminal() -> World {
    let mut world = World::new();
    let terminal = r#"#!/bin/bash
        shift
        SHELL=/bin/bash script -qc "${*@Q}" /dev/null < "$SHARED/typed" > "$SHARED/showing"
        mv "$SHARED/showing" "$SHARED/screen""#;
    write_program(&world.bin().join("terminal"), terminal);
    // xdg-open wants a display's name, and uses no display.
    let desktop = [("XDG_CURRENT_DESKTOP", "X-Generic"), ("WAYLAND_DISPLAY", "none"), ("BROWSER", "false")];
    desktop
        .into_iter()
        .chain([("TERMINAL", "terminal")])
        .for_each(|(name, value)| world.set_env(name, value));
    world
}

/// What the window shows after `opener` has been given a link, away from any board.
fn click(world: &World, opener: &str, link: &str, typed: &str) -> String {
    fs::write(world.shared.join("typed"), typed).unwrap();
    world.sh(&format!("cd; rm -f \"$SHARED/screen\"; {opener} 'bop://card/{link}'"));
    world.wait_for_signal("screen");
    world.lines("screen").join("\n")
}

#[test]
fn a_link_opens_a_window_and_stops_a_job_only_on_a_yes() {
    let world = with_terminal();
    world.card("a", json!({}));
    world.ok(&["open", "--register"]);
    for opener in ["gio open", "xdg-open"] {
        assert_has(&click(&world, opener, "a/spec", "\n"), &["Do a.", "Press Enter"]);
    }
    assert_has(&click(&world, "xdg-open", "$(touch%20x)/logs", "\n"), &["has a card \"$(touch x)\""]);
    assert_has(&click(&world, "gio open", "a/stop", "y\n\n"), &["Type yes", "nothing was stopped"]);
    world.expect("a", "pending");
    assert_has(&click(&world, "gio open", "a/stop", "yes\n\n"), &["a is stopped"]);
    world.expect("a", "failed");
    world.ok(&["open", "--unregister"]);
    assert_eq!(
        world.sh("xdg-mime query default x-scheme-handler/bop; grep -rl bop ~/.config ~/.local || :"),
        ""
    );
}

#[test]
fn links_lead_to_every_registered_board_from_a_home_of_any_name() {
    let (mut world, other) = (with_terminal(), World::new());
    world.set_env("XDG_CONFIG_HOME", world.home.join("my \"$settings\" 100%u \\"));
    let other_board = other.repo.join(".cards");
    world.card("both", json!({}));
    other.card("both", json!({}));
    other.card("there", json!({}));
    world.ok(&["open", "--register"]);
    world.ok(&["open", "--register", "--cards-dir", other_board.to_str().unwrap()]);
    world.sh("desktop-file-validate ~/.local/share/applications/sh.bop.desktop");
    assert_has(&click(&world, "gio open", "there/spec", "\n"), &["Do there."]);
    assert_has(
        &world.sh(&format!("cd; ! '{BOP}' open bop://card/both/spec 2>&1")),
        &["choose one with --cards-dir"],
    );
    world.ok(&["open", "--unregister"]);
    assert_has(&click(&world, "gio open", "both/spec", "\n"), &["Do both."]);
}
