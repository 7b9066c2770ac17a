//! `bop export` and `bop import` of a zip.

use std::fs::{self, File};
use std::io::Write;

use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};
use serde_json::json;
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use crate::world::{BOP, World, assert_has};

const CHECK: &str = "echo checked >> $SHARED/checks";

fn clone_of(origin: &World) -> World {
    let world = World::empty("clone");
    world.git(&["clone", "-q", "--no-local", origin.repo.to_str().unwrap(), "."]);
    world.init();
    world
}

fn export(world: &World, id: &str) -> String {
    let path = world.shared.join(format!("{id}.zip")).display().to_string();
    world.ok(&["export", id, "-o", &path]);
    path
}

fn zip(world: &World, name: &str, entries: &[(&str, &str)]) {
    let mut zip = ZipWriter::new(File::create(world.repo.join(name)).unwrap());
    for (name, text) in entries {
        match text.strip_prefix("-> ") {
            Some(target) => zip.add_symlink(name, target, SimpleFileOptions::default()).unwrap(),
            None => {
                zip.start_file(name, SimpleFileOptions::default()).unwrap();
                zip.write_all(text.as_bytes()).unwrap();
            }
        }
    }
    zip.finish().unwrap();
}

/// Lets the factory do what it will, which must be nothing.
fn assert_nothing_runs(world: &World, ids: &[&str]) {
    world.ok(&["run"]);
    assert_eq!([world.lines("runs"), world.lines("checks"), world.landed()].concat(), [""; 0]);
    for id in ids {
        assert_has(&world.reason(id), &["needs approval, as it was imported"]);
    }
}

#[test]
fn a_job_travels_in_any_state_and_runs_only_once_it_is_approved() {
    let here = World::new();
    let there = clone_of(&here);
    here.commit("unpushed", "");
    here.implementer(
        r#"echo $BOP_JOB_ID > $BOP_JOB_ID.txt; echo said so; [ $BOP_JOB_ID != failed ] || exit 1
        [ $BOP_JOB_ID != running ] || { touch $SHARED/started; await never; }"#,
    );
    let meta = json!({"stage_chain": ["implement", "qa"], "acceptance_criteria": [CHECK], "mine": [1.5]});
    let ids = ["merged", "failed", "done", "running", "pending"];
    for id in ids {
        here.card(id, meta.clone());
        match id {
            "merged" => drop(here.ok(&["run"])),
            "failed" | "done" => drop(here.ok(&["dispatcher", "--drain"])),
            "running" => {
                let _dispatcher = here.start(&["dispatcher"]);
                here.wait_for_signal("started");
            }
            _ => {}
        }
    }
    here.ok(&["approve", "done"]);
    there.git(&["branch", "job/done"]);
    for id in ids {
        there.ok(&["import", &export(&here, id)]);
    }
    assert_eq!(ids.map(|id| there.state(id)), ["done", "failed", "done", "pending", "pending"]);
    assert_eq!(there.ok(&["logs", "done"]), here.ok(&["logs", "done"]));
    assert_has(&there.ok(&["diff", "failed"]), &["+failed"]);
    let meta = there.meta("done-qa");
    assert_eq!((&meta["mine"], &meta["approved_commit"]), (&json!([1.5]), &json!(null)));
    assert!(!there.dir_of("running").join("logs/lease.json").exists());
    there.ok(&["retry", "failed"]);
    assert_has(&there.fails(&["land", meta["worktree_branch"].as_str().unwrap()]), &["needs approval"]);
    assert_nothing_runs(&there, &ids);

    ids.iter().for_each(|id| drop(there.ok(&["approve", id])));
    assert_has(&there.ok(&["run"]), &["5 landed"]);
    assert_eq!(there.sh("cat merged.txt done.txt"), "merged\ndone");
    assert_eq!(there.git(&["rev-parse", "job/done"]), there.git(&["rev-parse", "origin/main"]));
    assert!(!there.lines("runs").iter().any(|run| run.starts_with("done") || run.starts_with("merged")));

    let archive = here.shared.join("merged.zip").display().to_string();
    assert_has(&there.fails(&["import", &archive]), &["is taken", "replaces none"]);
    assert_has(&here.fails(&["export", "merged", "-o", &archive]), &["exists"]);
    let later = clone_of(&here);
    assert_has(&later.ok(&["import", &archive, "--team", "past"]), &["has landed on main already"]);
    assert_eq!(later.json(&["inspect", "merged"])["landed_commit"], here.meta("merged")["landed_commit"]);
    assert_eq!(here.git(&["for-each-ref", "refs/bop/export"]), "");
}

#[test]
fn a_branch_that_builds_on_what_a_clone_lacks_asks_for_a_fetch() {
    let origin = World::new();
    let behind = clone_of(&origin);
    origin.commit("new", "");
    let ahead = clone_of(&origin);
    ahead.card("a", json!({}));
    ahead.ok(&["dispatcher", "--drain"]);
    let archive = export(&ahead, "a");
    assert_has(&behind.fails(&["import", &archive]), &["git fetch"]);
    behind.git(&["fetch", "-q"]);
    behind.ok(&["import", &archive]);
    assert_eq!(behind.git(&["rev-parse", "job/a"]), ahead.git(&["rev-parse", "job/a"]));
}

#[test]
fn an_archive_cannot_approve_itself_claim_a_landing_or_take_a_branch() {
    let world = World::new();
    world.sh("git switch -qc private; echo secret > secret; git add secret; git commit -qm Secret; git switch -q main");
    let [main, private] = ["main", "private"].map(|branch| world.git(&["rev-parse", branch]));
    let meta = json!({
        "quarantined": false, "approved_commit": private, "landed_commit": main, "worktree_branch": "private",
        "acceptance_criteria": [CHECK], "stages": {"implement": {"status": "done"}},
    });
    zip(&world, "a.zip", &[("merged/a.jobcard/meta.json", &meta.to_string())]);
    world.ok(&["import", "a.zip"]);
    assert_nothing_runs(&world, &["a"]);
    world.ok(&["approve", "a"]);
    assert_has(&world.fails(&["run"]), &["no changes"]);
    assert_eq!((world.git(&["rev-parse", "main"]), world.git(&["rev-parse", "private"])), (main, private));
}

#[test]
fn the_zips_of_finder_and_ditto_open() {
    let world = World::new();
    let finder = [
        ("🂡-café.jobcard/meta.json", "\u{feff}{}\r\n"),
        ("🂡-café.jobcard/spec.md", "Do it."),
        ("🂡-café.jobcard/Icon\r", ""),
        ("🂡-café.jobcard/.DS_Store", ""),
        ("__MACOSX/🂡-café.jobcard/._meta.json", "\0"),
    ];
    zip(&world, "Archive.zip", &finder);
    zip(&world, "bare.jobcard.zip", &[("meta.json", "{}"), ("._meta.json", "\0"), ("spec.md", "Do it.")]);
    for (archive, id) in [("Archive.zip", "café"), ("bare.jobcard.zip", "bare")] {
        world.ok(&["import", archive]);
        assert_eq!(world.sh(&format!("ls -A .cards/pending/{id}.jobcard")), "meta.json\nspec.md");
    }
    assert_nothing_runs(&world, &["café", "bare"]);
}

#[test]
fn a_bad_archive_is_refused_and_leaves_nothing() {
    let world = World::new();
    let card = ("a.jobcard/meta.json", "{}");
    let (outside, many) = (
        world.shared.join("escaped").display().to_string(),
        Vec::from_iter((0..10_001).map(|n| n.to_string())),
    );
    let refused = |cause: &str| {
        assert_has(&world.fails(&["import", "bad.zip"]), &["bad.zip is not imported", cause]);
        assert_eq!(
            world.sh("find .. -name escaped; find .cards/pending .cards/.state/import -mindepth 1"),
            ""
        );
    };
    for (entries, cause) in [
        (vec![card, ("a.jobcard/../../../../../escaped", "")], "leads outside"),
        (vec![card, (outside.as_str(), "")], "leads outside"),
        (vec![card, ("a.jobcard/logs", "-> ../../../../.."), ("a.jobcard/logs/escaped", "")], "is a link"),
        (vec![("meta.json", r#"{"id": "../escaped"}"#)], "may not start with a dot"),
        (vec![("a.jobcard/meta.json", "{")], "a.jobcard/meta.json: EOF"),
        (vec![card, ("b.jobcard/meta.json", "{}")], "more than one job"),
        (vec![card, ("a.jobcard/branch.bundle", "junk")], "its branch is damaged"),
        (vec![("photo.jpg", "")], "holds no card"),
        (many.iter().map(|name| (name.as_str(), "")).collect(), "limit of 10000 files"),
    ] {
        zip(&world, "bad.zip", &entries);
        refused(cause);
    }

    zip(&world, "bad.zip", &[card]);
    let (path, whole) = (world.repo.join("bad.zip"), fs::read(world.repo.join("bad.zip")).unwrap());
    let size_at = whole.windows(4).position(|bytes| bytes == b"PK\x01\x02").unwrap() + 24;
    for (size, cause) in [(0xF000_0000u32, "limit of 2048 MiB"), (1, "meta.json")] {
        fs::write(&path, [&whole[..size_at], &size.to_le_bytes(), &whole[size_at + 4..]].concat()).unwrap();
        refused(cause);
    }
    fs::write(&path, &whole[..whole.len() / 2]).unwrap();
    refused("not a whole zip");
    File::create(&path).unwrap().set_len(3 << 30).unwrap();
    refused("limit of 2048 MiB");
}

#[test]
fn a_damaged_archive_is_refused_or_gives_the_same_card() {
    let (world, mut random) = (World::new(), TestRng::from_seed(RngAlgorithm::ChaCha, &[7; 32]));
    world.card("a", json!({"title": "Whole"}));
    let archive = export(&world, "a");
    let whole = fs::read(&archive).unwrap();
    for _ in 0..60 {
        world.sh("rm -rf .cards/pending/*");
        let mut damaged = whole.clone();
        damaged[random.random_range(0..whole.len())] ^= 1 << random.random_range(0..8);
        fs::write(&archive, damaged).unwrap();
        match world.bop(&["import", &archive]).status.code() {
            // A zip has no checksum of names, so the folder may have another.
            Some(0) => {
                assert_has(&world.sh("cat .cards/pending/*/meta.json"), &["Whole", r#""quarantined": true"#])
            }
            code => assert_eq!((code, world.sh("ls .cards/pending")), (Some(1), String::new())),
        }
    }
}

#[test]
fn an_import_that_is_killed_at_any_step_is_finished_by_the_next() {
    let here = World::new();
    here.card("a", json!({"stage_chain": ["implement", "qa"], "acceptance_criteria": [CHECK]}));
    here.ok(&["dispatcher", "--drain"]);
    let archive = export(&here, "a");
    let crashes_at = |step: &usize| {
        let (there, crash) = (clone_of(&here), format!("crash={step}*off->return"));
        let ran =
            there.spawn(there.command(BOP).args(["import", &archive]).env("FAILPOINTS", crash)).finish();
        assert_nothing_runs(&there, &[]);
        assert_eq!(there.is("a-qa", "done"), !there.bop(&["import", &archive]).status.success(), "{step}");
        there.ok(&["approve", "a"]);
        there.ok(&["run"]);
        assert_eq!(
            (there.landed(), there.git(&["branch", "--list", "job*"])),
            (vec!["a".to_owned()], String::new())
        );
        ran.status.code().is_none()
    };
    assert!((0..).take_while(crashes_at).count() > 10);
}

#[test]
fn all_that_an_approval_would_run_is_shown_first() {
    let world = World::new();
    let first = json!({"next": "a;b-qa", "passed_on": "edited", "acceptance_criteria": ["echo earlier"]});
    let last = json!({
        "job": "a;b", "parent": "a;b", "stage": "qa", "acceptance_criteria": ["true \u{1b}]0; echo hidden \u{7}"],
    });
    let entries = [
        ("a;b.jobcard/meta.json", &*first.to_string()),
        ("a;b-qa.jobcard/meta.json", &last.to_string()),
        ("a;b-qa.jobcard/prompt.md", "Do something else."),
        ("a;b-qa.jobcard/output/cards.yaml", "[]"),
        ("a;b-qa.jobcard/QuickLook/Preview.html", "All is well."),
    ];
    zip(&world, "a.zip", &entries);
    let checks = ["echo earlier", "echo hidden"];
    let said = world.ok(&["import", "a.zip"]);
    assert_has(&said, &[&checks[..], &["prompt.md", "cards.yaml"]].concat());
    assert_has(&world.ok(&["inspect", "a;b"]), &[&checks[..], &["`bop approve 'a;b'`"]].concat());
    assert_has(&world.ok(&["inspect", "--html", "a;b"]), &checks);
    assert!(!world.dir_of("a;b-qa").join("QuickLook").exists());
}

#[test]
fn an_approval_holds_no_lock_while_it_waits_for_one_that_an_export_may_have() {
    let here = World::new();
    here.card("a", json!({"stage_chain": ["implement", "qa"]}));
    here.ok(&["dispatcher", "--drain"]);
    let there = clone_of(&here);
    there.ok(&["import", &export(&here, "a")]);
    let newest = bop_core::disk::Flock::wait(&there.dir_of("a-qa")).unwrap();
    let approval = there.start(&["approve", "a"]);
    there.wait("the first card's turn", || there.meta("a")["quarantined"] != true);
    drop(newest);
    assert_has(&approval.finish().ok(), &["Approved a"]);
}

#[test]
fn commits_that_were_not_pushed_land_with_the_job_that_builds_on_them() {
    let here = World::new();
    let there = clone_of(&here);
    here.commit("unpushed", "needed\n");
    here.card("a", json!({}));
    here.ok(&["dispatcher", "--drain"]);
    there.ok(&["import", &export(&here, "a")]);
    there.ok(&["approve", "a"]);
    there.ok(&["run"]);
    assert_eq!(there.sh("cat a.txt unpushed"), "a\nneeded");
}
