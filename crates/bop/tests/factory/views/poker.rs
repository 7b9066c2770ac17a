use serde_json::{Value, json};

use super::serve::Site;
use crate::world::{World, assert_has};

fn in_round(meta: Value) -> World {
    let world = World::new();
    world.card("big", meta);
    world.ok(&["poker", "open", "big"]);
    world
}

#[test]
fn a_round_holds_the_card_and_consensus_names_it_without_changing_its_urgency() {
    let world = in_round(json!({"glyph": "🃛", "token": "♣"}));
    world.ok(&["dispatcher", "--drain"]);
    assert!(world.is("🂠-big", "pending") && world.reason("big").contains("poker"));
    for (name, glyph) in [("north", "qh"), ("south", "🂣")] {
        world.ok(&["poker", "submit", "big", "--name", name, "--glyph", glyph]);
    }
    assert_has(
        &world.ok(&["poker", "reveal", "big"]),
        &["Q♥, effort 21", "3♠, complexity 3", "Spread 18", "median 12."],
    );
    assert_has(&world.fails(&["poker", "submit", "big", "--name", "late", "--glyph", "2S"]), &["revealed"]);
    world.ok(&["poker", "consensus", "big", "--glyph", "AH"]);
    assert_eq!(world.meta("🂱-big"), json!({"glyph": "🂱", "token": "♥", "priority": 3}));
    world.ok(&["run"]);
    assert_eq!(world.landed(), ["big"]);
    assert_has(&world.ok(&["list"]), &["big  merged"]);
}

#[test]
fn twenty_estimates_at_once_are_all_kept() {
    let world = in_round(json!({}));
    let submit = |player: u32| {
        world.start(&["poker", "submit", "big", "--glyph", "5D", "--name", &player.to_string()])
    };
    Vec::from_iter((0..20).map(submit)).into_iter().for_each(|player| _ = player.finish().ok());
    assert_eq!(world.json(&["poker", "reveal", "big"])["estimates"].as_array().unwrap().len(), 20);
}

#[test]
fn no_view_shows_an_estimate_before_the_reveal() {
    let world = in_round(json!({}));
    let site = Site::start(&world);
    let mut seen = world.ok(&["--json", "poker", "submit", "big", "--glyph", "QH", "--name", "north"]);
    let views: [&[&str]; 4] = [&["status"], &["list"], &["inspect", "big"], &["poker", "open", "big"]];
    seen.extend(views.iter().map(|view| world.ok(view) + &world.ok(&[view, &["--json"][..]].concat())));
    seen.extend([world.ok(&["inspect", "--html", "big"]), site.get("/"), site.get("/card/big")]);
    assert!(seen.contains("north") && !seen.contains('🂽'), "{seen}");
    world.ok(&["poker", "reveal", "big"]);
    assert_eq!(world.json(&["inspect", "big"])["meta"]["estimates"]["north"], "🂽");
}

#[test]
fn a_joker_blocks_consensus_until_another_round() {
    let world = in_round(json!({}));
    assert_has(&world.fails(&["poker", "consensus", "big", "--glyph", "🃟"]), &["broken down"]);
    world.ok(&["poker", "submit", "big", "--glyph", "joker", "--name", "north"]);
    assert_eq!(world.json(&["poker", "reveal", "big"])["joker"], true);
    assert_has(&world.fails(&["poker", "consensus", "big", "--glyph", "5S"]), &["broken down"]);
    world.ok(&["poker", "open", "big"]);
    world.ok(&["poker", "consensus", "big", "--glyph", "5S"]);
    world.expect("🂥-big", "pending");
}

#[test]
fn a_step_that_is_refused_says_why_and_changes_nothing() {
    let world = in_round(json!({}));
    let before = world.meta("🂠-big");
    assert_has(&world.fails(&["poker", "submit", "big", "--glyph", "x"]), &["QH", "🂽"]);
    assert_has(&world.fails(&["poker", "submit", "big", "--name", "north"]), &["--glyph"]);
    world.card("🂥-big", json!({"id": "other"}));
    assert_has(&world.fails(&["poker", "consensus", "big", "--glyph", "5S"]), &["🂥-big.jobcard"]);
    assert_has(&world.fails(&["poker", "reveal", "other"]), &["bop poker open other"]);
    world.sh("mkdir -p .cards/running && mv .cards/pending/🂠-big.jobcard .cards/running");
    assert_has(&world.fails(&["poker", "consensus", "big", "--glyph", "6S"]), &["is running"]);
    assert_eq!((world.meta("🂠-big"), world.meta("🂥-big")), (before, json!({"id": "other"})));
}
