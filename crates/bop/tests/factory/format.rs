//! The format as other programs meet it: the schema, the fixtures, versions, and a board saved long ago.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use bop_core::board::card::Card;
use bop_core::board::{Board, State, journal};
use bop_core::disk::{self, MIB};
use bop_core::format::meta::Meta;
use jiff::civil::Date;
use serde_json::{Map, Value, json};

use crate::world::{World, assert_has, source_path};

fn copy_board(from: &str, world: &World) -> Board {
    let dir = world.repo.join(".cards");
    disk::clone_tree(&source_path(from), &dir).unwrap();
    Board::at(&dir).unwrap()
}

/// Everything under `dir`, with the bytes of each file.
fn snapshot(dir: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let entries = disk::entries(dir).unwrap().into_iter();
    entries
        .flat_map(|path| {
            let (mut all, bytes) = if path.is_dir() {
                (snapshot(&path), Vec::new())
            } else {
                (BTreeMap::new(), fs::read(&path).unwrap())
            };
            all.insert(path, bytes);
            all
        })
        .collect()
}

fn reading(card: &Card) -> Value {
    let meta = &card.meta;
    json!({
        "id": card.id, "job": card.job(), "team": card.team, "state": card.state, "branch": card.branch(),
        "stage": meta.stage(), "chain": meta.chain(), "priority": meta.priority(), "created": meta.created,
        "labels": Vec::from_iter(meta.labels.iter().map(|label| label.name())), "task": card.task(&[]).unwrap(),
    })
}

#[test]
fn each_fixture_is_read_as_expected() {
    let world = World::new();
    let board = copy_board("format/fixtures", &world);
    let schema = jsonschema::validator_for(&world.json(&["schema"])).unwrap();
    let expected: Map<_, _> = serde_json::from_str(&world.read(".cards/expected.json")).unwrap();
    let folders = world.sh("cd .cards; find pending platform/done -mindepth 1 -maxdepth 1");
    assert_eq!(BTreeSet::from_iter(folders.lines()), expected.keys().map(String::as_str).collect());

    for (folder, expected) in &expected {
        let dir = board.dir().join(folder);
        let Some(card) = Card::read(&board, &dir) else {
            assert_eq!(expected["ignored"], true, "{folder}");
            continue;
        };
        let text = disk::read_text(&dir.join("meta.json"), MIB).unwrap_or_default().unwrap_or_default();
        let schema_refuses = serde_json::from_str(&text).is_ok_and(|meta| !schema.is_valid(&meta));
        assert_eq!(schema_refuses, expected["schema_refuses"] == true, "{folder}");
        if expected["refused"].is_string() {
            let before = snapshot(&dir);
            assert_has(&world.fails(&["kill", &card.id]), &["meta.json"]);
            assert_eq!(snapshot(&dir), before, "{folder}");
        } else {
            assert_eq!(card.problem, None);
            for (key, value) in expected["reads"].as_object().unwrap() {
                assert_eq!(&reading(&card)[key], value, "{folder}: {key}");
            }
        }
    }
}

#[test]
fn the_schema_accepts_whatever_bop_does_and_the_specification_names_each_field() {
    let schema = Meta::schema().to_value();
    let validator = jsonschema::validator_for(&schema).unwrap();
    let specification = fs::read_to_string(source_path("docs/format.md")).unwrap();
    let keys = |object: &Value| Vec::from_iter(object["properties"].as_object().unwrap().keys().cloned());
    let fields = &schema["properties"];
    let inner_keys = [keys(&fields["runs"]["items"]), keys(&fields["subtasks"]["items"])].concat();

    let scalars =
        [json!(null), json!(true), json!(-1), json!(1), json!(0.5), json!("x"), json!("2026-03-01")];
    let mut values = Vec::from(scalars.clone());
    for scalar in &scalars {
        values.extend([json!([scalar]), json!({ "qa": scalar }), json!({ "qa": { "status": scalar } })]);
        values.extend(inner_keys.iter().map(|key| json!([{ key: scalar }])));
        values.push(json!([{ "name": "x", "kind": scalar }]));
    }
    for field in keys(&schema) {
        assert!(specification.contains(&format!("`{field}")), "docs/format.md does not name `{field}`");
        let metas = values.iter().map(|value| json!({ &field: value }));
        let accepted = Vec::from_iter(metas.filter(|meta| Meta::parse(&meta.to_string()).is_ok()));
        assert!(accepted.len() > 1, "no value but null was tried for {field}");
        accepted.iter().for_each(|meta| assert!(validator.is_valid(meta), "{meta}"));
    }
}

/// Each command under `parent`, with a value for whatever it requires.
fn command_lines(world: &World, parent: &[&str]) -> Vec<Vec<String>> {
    let help = world.ok(&[parent, &["--help"]].concat());
    let Some((_, commands)) = help.split_once("\nCommands:\n") else {
        let usage = help.lines().find_map(|line| line.strip_prefix("Usage: bop ")).unwrap();
        // This passes for an id, a name, a path and a playing card.
        let words = usage.split(' ').filter(|word| !word.starts_with('['));
        return vec![words.map(|word| if word.starts_with('<') { "QH" } else { word }.into()).collect()];
    };
    let names = commands.lines().map_while(|line| line.strip_prefix("  ")?.split(' ').next());
    let names = names.filter(|name| !["", "help"].contains(name));
    names.flat_map(|name| command_lines(world, &[parent, &[name]].concat())).collect()
}

#[test]
fn every_command_refuses_a_newer_board_and_leaves_it_untouched() {
    const NEED_NO_BOARD: [&str; 6] = ["adapter", "completions", "demo", "man", "schema", "skill"];
    let world = World::new();
    world.card("QH", json!({}));
    world.sh("rm -r .cards/stages .cards/failed; echo 2 > .cards/format_version");
    let before = snapshot(&world.repo);
    let mut lines = command_lines(&world, &[]);
    lines.retain(|line| !NEED_NO_BOARD.contains(&line[0].as_str()));
    for line in lines.iter_mut().filter(|line| line[0] == "open") {
        *line = vec!["open".into(), "bop://card/QH/logs".into()];
    }
    lines.iter_mut().filter(|line| line[0] == "retry").for_each(|line| line.push("--all".into()));
    lines.push(vec!["run".into(), "a goal".into()]);
    assert!(lines.len() > 20, "{lines:?}");
    for line in &lines {
        let said = world.fails(&Vec::from_iter(line.iter().map(String::as_str)));
        assert!(
            said.contains("the board has format_version 2, and this bop reads up to 1; upgrade bop"),
            "{line:?}: {said}"
        );
    }
    let elsewhere = World::new();
    let dir = world.repo.join(".cards");
    assert_has(&elsewhere.fails(&["init", "--cards-dir", dir.to_str().unwrap()]), &["upgrade bop"]);
    assert!(snapshot(&world.repo) == before);

    world.write(".cards/format_version", "two\n");
    assert_has(&world.fails(&["status"]), &["format_version: it must hold a whole number"]);
    world.write(".cards/format_version", "\u{FEFF}1\r\n");
    assert_eq!(world.json(&["status"])["counts"]["pending"], 1);
}

#[test]
fn the_board_saved_by_version_1_opens_whole_and_its_jobs_go_on() {
    let world = World::empty("project");
    world.git(&["init", "-q", "-b", "main"]);
    let history = File::open(source_path("format/saved/1/repository.fast-export")).unwrap();
    world.spawn(world.command("git").args(["fast-import", "--quiet"]).stdin(history)).finish().ok();
    world.git(&["reset", "-q", "--hard"]);
    let board = copy_board("format/saved/1/board", &world);

    let cards = world.json(&["list"]);
    let cards = cards.as_array().unwrap();
    let text = |card: &Value, key: &str| card[key].as_str().unwrap_or_default().to_owned();
    let found =
        BTreeSet::from_iter(cards.iter().map(|card| format!("{} {}", text(card, "state"), text(card, "id"))));
    let expected = [
        "done cut-short",
        "done held",
        "failed broken",
        "merged landed",
        "merged landed-implement",
        "merged landed-qa",
        "merged landed-qa-2",
        "pending estimated",
        "pending follow-up",
        "running orphan",
    ];
    assert_eq!(Vec::from_iter(found), expected);
    for card in cards {
        assert_eq!(board.card(&text(card, "id")).unwrap().problem, None);
        world.ok(&["inspect", &text(card, "id")]);
    }
    let landed = world.json(&["inspect", "landed"]);
    assert_eq!(landed["meta"]["landed_commit"], world.git(&["rev-parse", "main"]));
    assert_has(&world.reason("held"), &["needs approval"]);
    assert_has(&world.reason("broken"), &["exited with status 1"]);
    assert_has(&world.ok(&["logs", "broken"]), &["it cannot be done"]);
    assert_has(&world.ok(&["gantt"]), &["landed"]);

    // bop's own records.
    let status = world.json(&["status"]);
    assert_eq!((&status["warnings"], &status["cooldowns"][0]["provider"]), (&json!([]), &json!("limited")));
    assert_eq!(
        world.ok(&["events", "--json"]).lines().count(),
        world.read(".cards/events.jsonl").lines().count()
    );
    let (day, mut entries) = (Date::constant(2027, 1, 2), 0);
    journal::Reader::new(&board, day).read(|_| entries += 1).unwrap();
    assert_eq!(
        entries,
        world.read(format!(".cards/.state/journal/{day}.jsonl")).matches("{\"event\"").count()
    );
    assert!(board.state_path("landing/plan.json").exists());

    // Its lease is another host's, which a dispatcher would have to watch for a while.
    world.ok(&["kill", "orphan"]);
    world.implementer(r#"echo done > "./$BOP_JOB_ID.txt""#);
    world.configure("gate.checks = ['test -f README.md']");
    for line in [
        "retry orphan",
        "retry broken",
        "approve held",
        "poker reveal estimated",
        "poker consensus estimated --glyph 3S",
        "run",
    ] {
        world.ok(&Vec::from_iter(line.split(' ')));
    }
    let mut landed = world.landed();
    landed.sort();
    assert_eq!(landed, ["broken", "cut-short", "estimated", "follow-up", "held", "landed", "orphan"]);

    let schema = jsonschema::validator_for(&world.json(&["schema"])).unwrap();
    let check = |card: Card| {
        assert_eq!(card.state, State::Merged, "{}", card.id);
        schema.validate(&serde_json::from_str(&card.text).unwrap()).unwrap();
    };
    board.each_card(&State::ALL, check).unwrap();
}
