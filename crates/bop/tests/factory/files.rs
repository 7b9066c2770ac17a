//! Files as people really save them, and files past the limits.

use std::fs;

use bop_core::board::{Board, backlog};
use bop_core::format::config::Config;
use bop_core::format::verdict::Verdict;
use proptest::prelude::*;
use proptest::test_runner::{Config as Cases, RngSeed, TestRunner};
use serde_json::{Value, json};

use crate::world::{BOP, World, assert_has};

/// The ways in which editors and shells save the same text.
fn as_saved(text: &str) -> [(&'static str, Vec<u8>); 7] {
    let windows = text.replace('\n', "\r\n");
    let utf16 =
        |bytes: fn(u16) -> [u8; 2]| format!("\u{FEFF}{windows}").encode_utf16().flat_map(bytes).collect();
    [
        ("clean", text.into()),
        ("bom", format!("\u{FEFF}{text}").into()),
        ("crlf", windows.clone().into()),
        ("cr", text.replace('\n', "\r").into()),
        ("utf16le", utf16(u16::to_le_bytes)),
        ("utf16be", utf16(u16::to_be_bytes)),
        ("untidy", format!("\n\n{}", text.trim_end()).into()),
    ]
}

#[test]
fn every_typed_file_gives_the_same_result_however_it_was_saved() {
    let config = "default_providers = ['agent']\n[gate]\nchecks = ['''\ntest -f README.md\n''']\n";
    let meta = "{\n  \"title\": \"Café\",\n  \"created\": \"2026-03-01\",\n  \"acceptance_criteria\": [\"true\"]\n}\n";
    let backlog =
        "- id: dealt\n  spec: |\n    Naïve\n    second line\n  acceptance_criteria:\n    - |\n      true\n";
    let files = [
        (".cards/config.toml", config),
        (".cards/stages/implement.md", "Do it,\nwell.\n"),
        (".cards/pending/typed.jobcard/meta.json", meta),
        (".cards/pending/typed.jobcard/spec.md", "# Café\n\nTwo\nlines\n"),
        ("cards.yaml", backlog),
    ];
    let results = [0, 1, 2, 3, 4, 5, 6].map(|form| {
        let world = World::new();
        world.card("typed", json!({}));
        world.agent("echo x > $BOP_JOB_ID");
        let providers = world.read(".cards/providers.json");
        for (path, text) in files.into_iter().chain([(".cards/providers.json", providers.as_str())]) {
            fs::write(world.repo.join(path), &as_saved(text)[form].1).unwrap();
        }
        world.ok(&["import", "cards.yaml"]);
        world.ok(&["run"]);
        let prompts = ["typed", "dealt"].map(|id| world.read(world.dir_of(id).join("logs/prompt.md")));
        let messages = ["typed", "dealt"].map(|id| {
            world.git(&["log", "-1", "--format=%B", world.meta(id)["landed_commit"].as_str().unwrap()])
        });
        assert_eq!(world.meta("typed")["created"], "2026-03-01");
        [prompts, messages].concat().concat().replace(world.repo.to_str().unwrap(), "")
    });
    assert_has(&results[0], &["Do it,\nwell.", "# Café\n\nTwo\nlines", "Naïve\nsecond line"]);
    for (result, (form, _)) in results.iter().zip(as_saved("")) {
        assert_eq!(*result, results[0], "{form}");
    }
}

#[test]
fn a_file_that_could_mean_several_things_waits_untouched_with_its_place_and_cause() {
    let world = World::new();
    let cases: [(&str, &[u8], &str); 6] = [
        ("spec.md", b"Fine.\nCaf\xe9\n", "spec.md: line 2 is not UTF-8 text"),
        ("meta.json", b"{\0}\0", "meta.json: line 1 is not UTF-8 text"),
        ("meta.json", "{\n\u{201C}id\u{201D}: 1}".as_bytes(), "meta.json: key must be a string at line 2"),
        ("meta.json", b"{\"priority\": 1,\n}", "meta.json: trailing comma at line 2"),
        ("meta.json", br#"{"decision_required": "no"}"#, "decision_required: invalid type"),
        ("meta.json", br#"{"created": "01/02/2026"}"#, "created: \"01/02/2026\" is not a time such as"),
    ];
    let path =
        |number: usize, file: &str| world.repo.join(format!(".cards/pending/c{number}.jobcard/{file}"));
    for (number, (file, bytes, _)) in cases.iter().enumerate() {
        world.card(&format!("c{number}"), json!({}));
        fs::write(path(number, file), bytes).unwrap();
    }
    world.ok(&["run"]);
    let status = world.ok(&["status"]);
    for (number, (file, bytes, reason)) in cases.iter().enumerate() {
        assert_has(&status, &[reason]);
        assert_eq!(fs::read(path(number, file)).unwrap(), *bytes);
    }
}

/// Runs bop with room for 200 MB of data, and 20 s of processor time.
fn capped(world: &World, args: &str) -> crate::world::Ran {
    let script = format!("ulimit -d 200000; ulimit -t 20; exec \"$0\" {args}");
    world.spawn(world.command("sh").args(["-c", &script, BOP])).finish()
}

fn make_huge(path: std::path::PathBuf) {
    fs::OpenOptions::new().create(true).append(true).open(path).unwrap().set_len(1 << 30).unwrap();
}

#[test]
fn input_past_a_limit_is_refused_within_a_cap_on_memory_and_time() {
    let world = World::new();
    for (id, file) in [("a", "meta.json"), ("b", "spec.md")] {
        world.card(id, json!({}));
        make_huge(world.dir_of(id).join(file));
    }
    world.card("deep", json!({}));
    world.write(".cards/pending/deep.jobcard/meta.json", &format!("{{\"x\": {}", "[".repeat(500_000)));
    let expected = [
        "meta.json is larger than the limit of 1 MiB",
        "spec.md is larger than the limit of 4 MiB",
        "recursion limit",
    ];
    assert_has(&capped(&world, "status").ok(), &expected);
    make_huge(world.repo.join("huge"));
    world.write("deep.yaml", &"[".repeat(500_000));
    for (args, expected) in [
        ("import huge", "limit of 1 MiB"),
        ("import deep.yaml", "dealt nothing"),
        ("new implement c --spec-file huge", "limit of 4 MiB"),
        ("new implement c --spec-file - < /dev/zero", "limit of 4 MiB"),
    ] {
        assert_has(&capped(&world, args).stderr, &[expected]);
    }
}

#[test]
fn a_spec_just_below_the_limit_reaches_the_agent_whole() {
    let world = World::new();
    world.agent(r#"grep -c '^-- line$' "$PROMPT" > count"#);
    world.write("spec", &"-- line\n".repeat(500_000));
    world.ok(&["new", "cheap", "big", "--provider", "agent", "--spec-file", "spec"]);
    world.ok(&["run"]);
    assert_eq!(world.read("count"), "500000\n");
}

#[test]
fn a_gigabyte_of_log_and_of_result_costs_no_memory() {
    let world = World::new();
    world.configure("max_log_mb = 4096");
    world.agent(r#"echo x > x; for file in "$3" "$OUT/result.md"; do perl -e 'open(my $f, ">>", shift); truncate($f, 2**30)' "$file"
        printf '\377the end\nVERDICT: PASS\n' >> "$file"; done"#);
    world.card("loud", json!({"stage_chain": ["implement", "qa"]}));
    capped(&world, "run").ok();
    let card: Value = serde_json::from_str(&capped(&world, "inspect loud --json").ok()).unwrap();
    assert!(
        card["state"] == "merged" && card["result"].as_str().unwrap().ends_with("the end\nVERDICT: PASS\n")
    );
}

#[test]
fn no_damage_to_a_typed_file_makes_its_parser_panic() {
    let world = World::new();
    let board = Board::at(&world.repo.join(".cards")).unwrap();
    let samples = [
        world.read(".cards/templates/full.jobcard/meta.json"),
        "max_workers = 4\n[gate]\nchecks = ['é']\nprotected = ['a/**']\n".into(),
        "- id: é\n  spec: |\n    x\n  labels: [{name: a}]\n  stage_chain: &a [qa]\n  depends_on: *a\n".into(),
        "Fine.\n**VERDICT: PASS**\n".into(),
    ];
    let edits = prop::collection::vec(
        (any::<prop::sample::Index>(), 0..4usize, r#"[\[\]{}"':,&*!|>#=\n \\é🂡a1-]{0,3}"#),
        1..5,
    );
    let cases =
        Cases { cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Cases::default() };
    let accepted = std::cell::Cell::new(0);
    let fuzzed =
        TestRunner::new(cases).run(&(prop::sample::select(samples.to_vec()), edits), |(sample, edits)| {
            let mut text: Vec<char> = sample.chars().collect();
            for (at, removed, inserted) in edits {
                let at = at.index(text.len() + 1);
                text.splice(at..(at + removed).min(text.len()), inserted.chars());
            }
            let text = String::from_iter(text);
            let meta = bop_core::format::meta::Meta::parse(&text);
            if let Ok(meta) = &meta {
                prop_assert_eq!(
                    &bop_core::format::meta::Meta::parse(&meta.rewrite(&text).unwrap()).unwrap(),
                    meta
                );
            }
            let read = [
                meta.is_ok(),
                Config::parse(&text).is_ok(),
                backlog::drafts(&board, &text).is_ok(),
                Verdict::of(&text).is_some(),
            ];
            accepted.set(accepted.get() + usize::from(read.contains(&true)));
            Ok(())
        });
    fuzzed.unwrap();
    assert!((100..2900).contains(&accepted.get()), "the edits should both break files and spare some");
}
