//! The shell examples in the README and the manual, run as a reader would type them.
//!
//! The line before each `sh` block is one of these comments, which a reader does not see:
//!
//! - `<!-- run -->`: the block must succeed, line by line.
//! - `<!-- run: COMMANDS -->`: the same, after commands that stand for what the reader has or does.
//! - `<!-- not run: REASON -->`.
//!
//! A page's blocks run in order, each from the top of one repository, which has a board and a scripted agent.
//! If a `text` block comes straight after, its lines must be among those printed, with `…` for anything.

use std::fs;
use std::os::unix::fs::symlink;

use bop_core::disk;

use crate::world::{BOP, World, source_path, write_program};

/// An agent's program: it takes the prompt on standard input.
const AGENT: &str = r#"#!/bin/sh
if [ "$BOP_STAGE" = qa ]; then echo 'VERDICT: PASS'; else echo "$BOP_CARD_ID" >> "$BOP_JOB_ID.txt"; fi
"#;

/// Builds nothing, and its tests pass. `.ci/packages.sh` tries the real installation.
const CARGO: &str = r#"#!/bin/sh
[ "$1" = run ] || exit 0
until [ "$1" = -- ]; do shift; done
shift
exec bop "$@"
"#;

struct Example<'a> {
    setup: &'a str,
    script: &'a str,
    output: &'a str,
}

fn examples<'a>(name: &str, page: &'a str) -> Vec<Example<'a>> {
    let parse = |(at, fence): (usize, &str)| {
        let (script, rest) = page[at + fence.len()..].split_once("```").unwrap();
        let comment = page[..at]
            .trim_end()
            .lines()
            .last()
            .and_then(|line| line.trim().strip_prefix("<!-- ")?.strip_suffix(" -->"));
        let setup = match comment.map(|comment| comment.split_once(": ").unwrap_or((comment, ""))) {
            Some(("run", setup)) => setup,
            Some(("not run", reason)) if !reason.is_empty() => return None,
            _ => panic!(
                "{name}: put `<!-- run -->` or `<!-- not run: REASON -->` before this block:\n{script}"
            ),
        };
        let output = rest.strip_prefix("\n\n```text\n").and_then(|text| text.split("```").next());
        Some(Example { setup, script, output: output.unwrap_or_default() })
    };
    page.match_indices("```sh\n").filter_map(parse).collect()
}

fn reader() -> World {
    let world = World::in_folder("your-project", "main");
    world.commit("Cargo.toml", "[package]\nname = \"your-project\"\n");
    symlink(BOP, world.bin().join("bop")).unwrap();
    write_program(&world.bin().join("cargo"), CARGO);
    // `bop init` finds this agent, and the entry keeps the built-in adapter from being used for it.
    write_program(&world.bin().join("claude"), AGENT);
    world.provider("claude", "exec claude < \"$PROMPT\"");
    world.configure("default_providers = ['claude']");
    world
}

fn is_shown(shown: &str, printed: &str) -> bool {
    let words = |line: &str| format!(" {} ", Vec::from_iter(line.split_whitespace()).join(" "));
    let (shown, printed) = (words(shown), words(printed));
    let mut parts = shown.split('…');
    let rest = printed.strip_prefix(parts.next().unwrap());
    let rest = parts.fold(rest, |rest, part| Some(rest?.split_once(part)?.1));
    rest.is_some_and(|rest| rest.is_empty() || shown.ends_with("… "))
}

#[test]
fn the_examples_work() {
    let mut pages = disk::entries(&source_path("docs")).unwrap();
    pages.retain(|page| page.extension().is_some_and(|extension| extension == "md"));
    pages.push(source_path("README.md"));
    let mut ran = 0;
    for path in pages {
        let (name, page) = (path.file_name().unwrap().to_str().unwrap(), fs::read_to_string(&path).unwrap());
        let mut world = None;
        for Example { setup, script, output } in examples(name, &page) {
            let world = world.get_or_insert_with(reader);
            let result =
                world.spawn(world.command("sh").args(["-ec", &format!("{setup}\n{script}")])).finish();
            let context = format!("{name}:\n{script}\n\n{}{}", result.stdout, result.stderr);
            assert!(result.status.success(), "{context}");
            for shown in output.lines().filter(|line| !["", "…"].contains(&line.trim())) {
                assert!(
                    result.stdout.lines().any(|printed| is_shown(shown, printed)),
                    "no {shown:?} in {context}"
                );
            }
            // `bop run` also succeeds when every job waits.
            assert!(!script.contains("bop run") || !world.landed().is_empty(), "nothing landed in {context}");
            ran += 1;
        }
    }
    assert!(ran > 0);
}

/// The first column of its tables quotes bop, with `…` where the words depend on the case.
#[test]
fn the_troubleshooting_page_quotes_messages_that_are_in_the_source() {
    let world = World::empty("anywhere");
    let mut grep = world.command("grep");
    grep.args(["-rh", "--include=*.rs", "\""])
        .args(["crates/bop/src", "crates/bop-core/src"].map(source_path));
    let source = world.spawn(&mut grep).finish().ok();
    let page = fs::read_to_string(source_path("docs/troubleshooting.md")).unwrap();
    let cells = page.lines().filter_map(|row| row.strip_prefix("| `")?.split(" | ").next());
    let quotes = cells.filter(|cell| !cell.ends_with(" says")).flat_map(|cell| cell.split('`').step_by(2));
    let phrases = Vec::from_iter(quotes.flat_map(|quote| quote.split('…')));
    assert!(phrases.len() > 50);
    assert_eq!(Vec::from_iter(phrases.into_iter().filter(|phrase| !source.contains(phrase.trim()))), [""; 0]);
}
