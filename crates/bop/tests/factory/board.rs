//! The board and the card format.

use std::collections::{BTreeMap, BTreeSet};
use std::{fs, thread};

use bop_core::disk;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::world::{BOP, STATES, World, assert_has};

#[test]
fn a_card_made_with_mkdir_and_echo_lands_on_a_board_that_has_only_pending() {
    let world = World::new();
    world.sh(
        r#"rm -r .cards && mkdir -p .cards/pending/fix-typo.jobcard && cd .cards/pending/fix-typo.jobcard
        echo '{"provider_chain":["mock"]}' > meta.json && echo 'Fix the typo.' > spec.md"#,
    );
    world.ok(&["run"]);
    assert_eq!(world.landed(), ["fix-typo"]);
    let meta = world.meta("fix-typo");
    assert_eq!(
        (&meta["id"], &meta["stage"], &meta["stages"]["implement"]["status"]),
        (&json!("fix-typo"), &json!("implement"), &json!("done"))
    );
    assert_eq!(meta["landed_commit"], world.git(&["rev-parse", "main"]));
}

#[test]
fn a_card_that_appears_piece_by_piece_waits_with_a_reason_and_starts_when_whole() {
    let world = World::new();
    let dispatcher = world.start(&["dispatcher"]);
    world.sh("mkdir .cards/pending/late.jobcard");
    assert_has(&world.reason("late"), &["meta.json is missing"]);
    world.sh("printf '{' > .cards/pending/late.jobcard/meta.json");
    assert_has(&world.reason("late"), &["meta.json", "line 1"]);
    world.sh("echo '}' >> .cards/pending/late.jobcard/meta.json");
    world.card("other", json!({}));
    world.wait_for("other", "done");
    assert_has(&world.reason("late"), &["no task yet"]);
    world.sh("echo 'Do it.' > .cards/pending/late.jobcard/spec.md");
    world.wait_for("late", "done");
    dispatcher.stop(Signal::TERM).ok();
}

#[test]
fn broken_cards_are_named_left_untouched_and_stop_no_other() {
    let world = World::new();
    let broken = [
        ("empty", ""),
        ("cut", r#"{"title": "ab"#),
        ("newer", r#"{"format_version": 2}"#),
        ("typed", r#"{"priority": "high"}"#),
    ];
    for (id, text) in broken {
        world.card(id, json!({}));
        world.write(&format!(".cards/pending/{id}.jobcard/meta.json"), text);
    }
    world.card("good", json!({}));
    world.card("odd-stage", json!({"stage": "deploy"}));
    world.sh("mkdir .cards/pending/no-suffix");
    world.ok(&["run"]);
    assert_eq!(world.landed(), ["good"]);
    let status = world.bop(&["status"]);
    assert_has(
        &status.stdout,
        &[
            "the file is empty",
            "line 1 column 13",
            "upgrade bop",
            "priority: invalid type",
            "unknown stage \"deploy\"",
        ],
    );
    assert_has(&status.stderr, &["no-suffix is no card"]);
    for (id, text) in broken {
        assert_eq!(world.read(format!(".cards/pending/{id}.jobcard/meta.json")), text);
    }
}

/// Reads each `meta.json` and lease with no lock, as an outside tool would. Gives the states they were in.
fn read_good_cards(world: &World) -> Vec<&'static str> {
    let mut seen = Vec::new();
    for state in STATES {
        let cards = disk::entries(&world.repo.join(".cards").join(state)).unwrap();
        for card in cards.iter().filter(|card| card.to_str().unwrap().contains("/good-")) {
            for file in ["meta.json", "logs/lease.json"].map(|name| card.join(name)) {
                // The card may have moved on.
                let Some(bytes) = disk::if_found(fs::read(&file)).unwrap() else { continue };
                let parsed = serde_json::from_slice::<Value>(&bytes);
                assert!(parsed.is_ok(), "{}, of {} bytes: {parsed:?}", file.display(), bytes.len());
                seen.push(state);
            }
        }
    }
    seen
}

#[test]
fn readers_of_a_busy_board_never_see_half_a_file_and_always_see_the_broken_cards() {
    let world = World::new();
    let cut = r#"{"title": "ab"#;
    let broken = [("empty", "", "the file is empty"), ("cut", cut, "line 1 column 13")];
    let meta_of = |id: &str| format!(".cards/pending/{id}.jobcard/meta.json");
    for (id, text) in [("empty", ""), ("cut", cut), ("late", cut)] {
        world.card(id, json!({}));
        world.write(&meta_of(id), text);
    }
    // A large file takes long enough to write for a reader to meet it.
    let good = json!({"stage_chain": ["implement", "qa"], "padding": "x".repeat(100_000)});
    (0..12).for_each(|number| world.card(&format!("good-{number}"), good.clone()));

    let _services = ["dispatcher", "merge-gate"].map(|service| world.start(&[service]));
    let poll_until = |landings: usize, broken: &[(&str, &str, &str)]| {
        world.wait("the jobs to land", || {
            let status = world.json(&["status"]);
            let unreadable = status["jobs"].as_array().unwrap().iter().filter_map(|job| {
                Some((job["id"].as_str()?, job["reason"].as_str().filter(|why| why.contains("meta.json"))?))
            });
            let unreadable = BTreeMap::from_iter(unreadable);
            assert_eq!((unreadable.len(), &status["warnings"]), (broken.len(), &json!([])), "{status:#}");
            broken.iter().for_each(|(id, _, reason)| assert_has(unreadable[id], &[reason]));
            status["landed"].as_array().unwrap().len() >= landings
        });
    };
    let mut states = BTreeSet::new();
    thread::scope(|scope| {
        let poller = scope.spawn(|| {
            poll_until(4, &[broken[0], broken[1], ("late", cut, "line 1 column 13")]);
            world.sh(&format!(r#"echo 'c"}}' >> {}"#, meta_of("late")));
            poll_until(13, &broken);
        });
        while !poller.is_finished() {
            states.extend(read_good_cards(&world));
        }
    });
    assert!(states.contains("running") && states.contains("done"), "the reader saw only {states:?}");
    assert!(world.landed().contains(&"late".into()));
    broken.iter().for_each(|(id, text, _)| assert_eq!(world.read(meta_of(id)), *text));
}

#[test]
fn cards_keep_their_team_their_folder_names_and_their_unknown_fields() {
    let world = World::new();
    for (folder, meta) in [
        ("red/pending/🂡-ace.jobcard", r#"{"glyph": "🂡", "mine": {"n": 1.10}, "title": null}"#),
        ("blue/pending/old.bop", "{}"),
        ("pending/any name.jobcard", r#"{"id": "renamed"}"#),
    ] {
        world.write(&format!(".cards/{folder}/spec.md"), "Do it.");
        world.write(&format!(".cards/{folder}/meta.json"), meta);
    }
    assert_has(&world.fails(&["new", "implement", "renamed"]), &["is taken"]);
    world.ok(&["run"]);
    assert_has(
        &world.read(".cards/red/merged/🂡-ace.jobcard/meta.json"),
        &[r#""mine": {"n": 1.10}"#, r#""title": null"#, r#""token": "♠""#],
    );
    assert!(world.repo.join(".cards/blue/merged/old.bop").is_dir());
    for id in ["ace", "old", "renamed"] {
        assert_eq!(world.json(&["inspect", id])["state"], "merged");
    }
    let status = world.json(&["status"]);
    assert_eq!((&status["counts"]["merged"], &status["teams"]["red"]["merged"]), (&json!(3), &json!(1)));
    assert_has(&world.fails(&["inspect", "ac"]), &["no card has the id \"ac\""]);
}

#[test]
fn cards_start_by_priority_then_glyph_then_age_and_started_jobs_finish_first() {
    let world = World::new();
    world.configure("max_workers = 1");
    world.card("a-plain-new", json!({"created": "2026-02-01"}));
    world.card("b-plain-old", json!({"created": "2026-01-01T00:00:00Z", "stage_chain": ["implement", "qa"]}));
    world.card("c-jack", json!({"glyph": "🂫"}));
    world.card("d-first", json!({"glyph": "🂫", "priority": 1}));
    world.card("e-joker", json!({"glyph": "🃏"}));
    world.ok(&["dispatcher", "--drain"]);
    assert_eq!(
        world.lines("runs"),
        ["e-joker", "d-first", "c-jack", "b-plain-old", "b-plain-old-qa", "a-plain-new"]
    );
}

#[test]
fn a_duplicate_id_waits_and_never_replaces_the_card_that_has_it() {
    let world = World::new();
    world.card("one", json!({}));
    world.ok(&["run"]);
    let merged = world.read(".cards/merged/one.jobcard/meta.json");
    world.card("one", json!({}));
    world.card("twin-a", json!({"id": "twin"}));
    world.card("twin-b", json!({"id": "twin"}));
    let report = world.ok(&["run"]);
    assert_has(&report, &["duplicate id: \"one\"", "merged/", "duplicate id: \"twin\""]);
    assert_eq!(world.lines("runs"), ["one"]);
    assert_eq!(world.read(".cards/merged/one.jobcard/meta.json"), merged);
}

#[test]
fn a_copied_card_does_not_share_its_originals_branch() {
    let world = World::new();
    world.card("first", json!({"worktree_branch": "job/first"}));
    world.card("copy", json!({"worktree_branch": "job/first"}));
    world.card("on-main", json!({"worktree_branch": "main"}));
    assert_has(&world.reason("copy"), &["the same worktree_branch"]);
    world.ok(&["run"]);
    assert_eq!(world.landed(), ["first", "copy"]);
    assert_has(&world.reason("on-main"), &["may not be the target branch"]);
}

#[test]
fn the_board_is_found_from_a_subfolder_by_flag_and_by_variable() {
    let world = World::new();
    world.card("here", json!({}));
    let board = world.repo.join(".cards");
    let listed = |command: &mut std::process::Command| world.spawn(command.arg("list")).finish().ok();
    world.sh("mkdir -p deep/er");
    assert_has(&listed(world.command(BOP).current_dir(world.repo.join("deep/er"))), &["here"]);
    assert_has(
        &listed(world.command(BOP).current_dir(&world.home).arg("--cards-dir").arg(&board)),
        &["here"],
    );
    assert_has(&listed(world.command(BOP).current_dir(&world.home).env("BOP_CARDS_DIR", &board)), &["here"]);
}

#[test]
fn init_keeps_cards_out_of_git_and_never_overwrites_a_file() {
    let world = World::new();
    world.sh("rm .git/info/exclude .cards/stages/plan.md; echo mine > .cards/stages/qa.md");
    world.card("private", json!({}));
    world.ok(&["run"]);
    assert_eq!(world.json(&["init"])["written"], json!(["stages/plan.md"]));
    assert_eq!(world.read(".cards/stages/qa.md"), "mine\n");
    let seen = world.git(&["status", "--porcelain", "-uall"]);
    assert_has(&seen, &[".cards/config.toml", ".cards/templates/full.jobcard/meta.json"]);
    assert!(!seen.contains("private") && !seen.contains(".state") && !seen.contains(".locks"), "{seen}");
}

#[test]
fn an_unknown_setting_is_a_warning_and_a_misplaced_check_is_an_error() {
    let world = World::new();
    world.configure("max_wrokers = 2\nworkspace.kep = []");
    assert_has(&world.bop(&["status"]).stderr, &["unknown key `max_wrokers`", "unknown key `workspace.kep`"]);
    world.configure("checks = ['false']");
    assert_has(&world.fails(&["run"]), &["`checks` is no setting", "[gate]"]);
    world.configure("max_workers = 'many'");
    assert_has(&world.fails(&["run"]), &["config.toml: line 3, `max_workers = 'many'`"]);
}

#[test]
fn a_merged_card_keeps_its_id_when_its_folder_is_renamed() {
    let world = World::new();
    world.card("one", json!({}));
    world.ok(&["run"]);
    world.sh("mv .cards/merged/one.jobcard .cards/merged/001.jobcard");
    assert_has(&world.fails(&["new", "implement", "one"]), &["is taken"]);
    world.card("two", json!({"depends_on": ["one"]}));
    assert_has(&world.fails(&["run", "two"]), &["two is a card"]);
    world.ok(&["run"]);
    assert_eq!(world.landed(), ["one", "two"]);
}

#[test]
fn a_folder_of_the_board_is_not_taken_for_a_board_without_checks() {
    let world = World::new();
    world.ok(&["new", "implement", "a", "--team", "red", "--spec", "Do it."]);
    for part in [".cards/red", ".cards/pending", ".cards/red/pending"] {
        assert_has(&world.fails(&["--cards-dir", part, "run"]), &["is part of a board", "/.cards instead"]);
    }
    assert!(world.lines("runs").is_empty());
}

#[test]
fn a_linked_worktree_with_the_committed_settings_uses_the_main_checkouts_board() {
    let world = World::new();
    world.card("a", json!({}));
    world.sh("git add -f .cards/config.toml; git commit -qm Board; git worktree add -q ../linked -b feature");
    let linked = world.repo.with_file_name("linked");
    let list = world.spawn(world.command(crate::world::BOP).current_dir(linked).arg("list")).finish().ok();
    assert_has(&list, &["Do a."]);
}

#[test]
fn a_setting_in_the_wrong_table_is_given_its_place_and_a_misplaced_safeguard_stops_the_board() {
    let world = World::new();
    world.configure("[workspace]\nmax_workers = 2\nexpose = []");
    assert_has(
        &world.bop(&["status"]).stderr,
        &["write `max_workers` above the first `[table]`", "write `expose` under `[sandbox]`"],
    );
    for setting in ["max_cost_per_day = 5.0", "target_branch = 'main'"] {
        world.configure(&format!("[workspace]\n{setting}"));
        assert_has(&world.fails(&["run"]), &["guards nothing", "above the first `[table]`"]);
        assert_has(&world.fails(&["doctor"]), &["not checked"]);
    }
}
