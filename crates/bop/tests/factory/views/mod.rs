//! What the user sees, and the places where they step in.

mod doctor;
pub mod events;
mod logs;
mod poker;
mod serve;

use rustix::process::Signal;
use serde_json::{Value, json};
use unicode_width::UnicodeWidthStr;

use crate::world::{BOP, World, assert_has, write_program};

/// A merged card made by hand, with one run that starts `minute` minutes into a day and takes five.
fn merged(world: &World, id: &str, minute: i64, mut meta: Value) {
    let time = |minute: i64| jiff::Timestamp::from_second(1_772_323_200 + 60 * minute).unwrap();
    meta["runs"] = json!([{"stage": "implement", "outcome": "success", "started_at": time(minute), "ended_at": time(minute + 5)}]);
    world.write(&format!(".cards/merged/{id}.jobcard/meta.json"), &meta.to_string());
}

#[test]
fn status_reports_what_needs_the_user_what_failed_and_what_landed() {
    let world = World::new();
    world.card("good", json!({}));
    world.card("held", json!({"decision_required": true}));
    world.card("bad", json!({"acceptance_criteria": ["false"]}));
    world.fails(&["run"]);
    let report = world.ok(&["status"]);
    let places =
        ["Needs you", "bop approve held", "Failed", "bop retry bad", "last 24 hours: 1", "Do good.", "Today"];
    assert_has(&report, &places);
    assert!(places.map(|text| report.find(text)).is_sorted(), "{report}");
    assert_eq!(world.json(&["status"])["landed"][0]["commit"], world.git(&["rev-parse", "main"]));
}

#[test]
fn a_watched_status_reports_each_change_and_starts_no_git_for_a_mere_wake() {
    let world = World::new();
    let git = which::which("git").unwrap();
    write_program(
        &world.bin().join("git"),
        &format!("#!/bin/sh\necho \"$*\" >> \"$SHARED/git\"\nexec {} \"$@\"\n", git.display()),
    );
    world.card("first", json!({}));
    // The first look at a board finds its target, which takes one more call.
    world.sh(&format!("'{BOP}' status && rm \"$SHARED/git\""));
    let watch = world.start(&["status", "--watch", "--json"]);
    world.wait("the first report", || watch.printed().ends_with('\n'));
    let calls = world.lines("git").len();
    world.sh("touch .cards/pending .cards/pending/first.jobcard .cards/events.jsonl");
    world.sh("cp -R .cards/pending/first.jobcard second.jobcard && mv second.jobcard .cards/pending");
    world.wait("the second card", || watch.printed().contains(r#""pending":2"#));
    let reports = watch.stop(Signal::TERM).ok().lines().count();
    assert_eq!((reports, world.lines("git").len()), (2, 2 * calls));
}

#[test]
fn list_shows_the_recent_merged_jobs_unless_all_are_asked_for() {
    let world = World::new();
    (0..60).for_each(|number| merged(&world, &format!("old-{number}"), number, json!({})));
    world.card("fresh", json!({}));
    world.ok(&["run"]);
    let recent = world.ok(&["list"]);
    assert!(recent.starts_with("fresh ") && recent.ends_with("`bop list --all` shows them.\n"), "{recent}");
    assert_eq!(recent.lines().count(), 51);
    assert_eq!(world.ok(&["list", "--all"]).lines().count(), 61);
    assert_eq!(world.json(&["list"]).as_array().unwrap().len(), 61);
}

#[test]
fn gantt_fits_any_width_and_keeps_its_bars_in_line_whatever_the_glyph() {
    let world = World::new();
    for (id, glyph) in [
        ("jack", json!("🂻")),
        ("joker", json!("🃏")),
        ("修正", json!(null)),
        (&"long".repeat(30), json!("🃟")),
    ] {
        merged(&world, id, 0, json!({ "glyph": glyph }));
    }
    for width in [20, 33, 59, 60, 80, 200] {
        let chart = world.ok(&["gantt", "-w", &width.to_string()]);
        assert!(chart.lines().all(|line| line.width() <= width), "{chart}");
        let starts: Vec<_> =
            chart.lines().skip(3).take(4).map(|line| line.split_once('█').unwrap().0.width()).collect();
        assert_eq!(starts, [starts[0]; 4], "{chart}");
    }
}

#[test]
fn gantt_shows_a_jobs_stages_waits_and_gate_in_order() {
    let world = World::new();
    world.ok(&["run", "Greet"]);
    let spans = world.json(&["gantt"])["jobs"][0]["spans"].clone();
    let kinds: Vec<_> = spans.as_array().unwrap().iter().map(|span| span["kind"].as_str().unwrap()).collect();
    assert_eq!(kinds, ["wait", "implement", "wait", "qa", "wait", "gate"]);
}

#[test]
fn gantt_of_a_thousand_runs_is_a_screenful_and_leaves_idle_weeks_out() {
    let world = World::new();
    (0..1000).for_each(|number| {
        merged(&world, &format!("job-{number}"), 2 * number + 20_000 * (number / 990), json!({}))
    });
    let chart = world.ok(&["gantt"]);
    assert_has(&chart, &["The last 40 jobs", "up to 3 at once", "idle, left out"]);
    assert!(chart.lines().count() < 50, "{chart}");
    assert_eq!(world.json(&["gantt", "-n", "1000"])["jobs"].as_array().unwrap().len(), 1000);
}

#[test]
fn text_from_cards_and_agents_stays_text_in_every_view() {
    const HOSTILE: &str =
        "\x1b[2J\x1b]0;title\x07\x1b]52;c;eA==\x07\u{9b}2J\u{202e}<script>f()</script>\"><img src=x>";
    let mut world = World::new();
    std::fs::write(world.shared.join("hostile"), HOSTILE).unwrap();
    std::fs::write(world.shared.join("report"), json!({"reason": HOSTILE, "model": HOSTILE}).to_string())
        .unwrap();
    world.agent(r#"cat "$SHARED/hostile" | tee "$OUT/result.md" change; printf '\377\0\n'; cp "$SHARED/report" "$OUT/run.json"; exit 1"#);
    let id = "<img src=x>\"";
    world.card(id, json!({"title": HOSTILE, "description": HOSTILE, "glyph": HOSTILE, "labels": [HOSTILE], "subtasks": [{"title": HOSTILE}]}));
    world.fails(&["run"]);
    // `doctor` must find no real agent.
    world.set_env("PATH", world.bin());
    world.write(".cards/pending/\x1b[2J.jobcard/meta.json", "{}");
    let views: [&[&str]; 7] =
        [&["status"], &["list"], &["inspect", id], &["logs", id], &["events"], &["gantt"], &["doctor"]];
    for view in views {
        let coloured = world.spawn(world.command(BOP).args(view).env("CLICOLOR_FORCE", "1")).finish();
        let text = coloured.stdout + &coloured.stderr + &world.bop(&[view, &["--json"]].concat()).stdout;
        let is_colour = |rest: &str| rest.trim_start_matches(|c| "[;0123456789".contains(c)).starts_with('m');
        assert!(
            text.split('\x1b').skip(1).all(is_colour) && !text.contains(['\x07', '\0', '\u{9b}']),
            "{view:?}: {text:?}"
        );
    }
    world.ok(&["gantt", "--html"]);
    for page in [
        world.ok(&["inspect", "--html", id]),
        world.read(".cards/bop-gantt.html"),
        serve::Site::start(&world).get("/"),
    ] {
        assert_has(&page, &["&lt;img src=x&gt;"]);
        assert!(
            !["<script>", "<img", "\x1b", "\u{202e}"].iter().any(|markup| page.contains(markup)),
            "{page}"
        );
    }
    assert_has(&world.ok(&["logs", "--raw", id]), &[HOSTILE]);
}

#[test]
fn a_cards_page_stands_alone_with_its_spec_result_diff_and_log() {
    let world = World::new();
    world.implementer("echo 'a new line' > file; echo 'said in the log'; reply 'It is **done**.'");
    world.card("page", json!({}));
    world.ok(&["run"]);
    let page = world.ok(&["inspect", "--html", "page"]);
    assert_has(&page, &["<p>Do page.</p>", "<strong>done</strong>", "+a new line", "said in the log"]);
    assert!(
        !["<script", "<form", " src=", "href=\"/", "href=\"http"]
            .iter()
            .any(|outside| page.contains(outside)),
        "{page}"
    );
}
