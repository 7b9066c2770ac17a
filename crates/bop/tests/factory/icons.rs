//! Thumbnails and their watcher. The second suite has the icons, which need a desktop.

use std::fs;
use std::path::Path;
use std::time::SystemTime;

use resvg::tiny_skia::Pixmap;
use rustix::process::Signal;
use serde_json::json;

use crate::world::World;

const THUMBNAIL: &str = "QuickLook/Thumbnail.png";

/// The state that the colour of a thumbnail's frame stands for.
fn shown_state(card: &Path) -> Option<&'static str> {
    let frame = Pixmap::decode_png(&fs::read(card.join(THUMBNAIL)).ok()?).unwrap().pixel(71, 256).unwrap();
    let states = [
        (0x66736c, "pending"),
        (0x1f62c4, "running"),
        (0xc07c06, "done"),
        (0xbd2430, "failed"),
        (0x17734b, "merged"),
    ];
    let colour = u32::from_be_bytes([0, frame.red(), frame.green(), frame.blue()]);
    states.into_iter().find(|state| state.0 == colour).map(|state| state.1)
}

#[test]
fn whatever_a_card_shows_changes_its_picture_and_nothing_else_does() {
    let world = World::new();
    let mut pictures = Vec::new();
    for meta in [
        json!({}),
        json!({"title": "</text><image href=\"/etc/hostname\"/> & \u{1}\u{ffff}"}),
        json!({"title": "Исправить вход"}),
        json!({"title": "修复登录"}),
        json!({"glyph": "🂽"}),
        json!({"glyph": "🃏"}),
        json!({"stage": "qa"}),
        json!({"stage_chain": Vec::from_iter((0..100).map(|number| format!("s{number}")))}),
        json!({"progress": 40}),
        json!({"subtasks": [{"id": "a", "title": "A", "done": true}]}),
        json!({"poker_round": "open"}),
    ] {
        world.card("a", meta.clone());
        assert_eq!(world.json(&["icons", "--once"]), json!({"cards": 1, "drawn": 1}), "{meta}");
        let picture = fs::read(world.dir_of("a").join(THUMBNAIL)).unwrap();
        assert!(!pictures.contains(&picture), "{meta}");
        pictures.push(picture);
    }
    world.card("a", json!({"poker_round": "open", "estimates": {"north": "🂽"}}));
    // A Mac's preview says who has played.
    assert_eq!(world.json(&["icons", "--once"])["drawn"], u8::from(cfg!(target_os = "macos")));
    fs::remove_file(world.dir_of("a").join(THUMBNAIL)).unwrap();
    assert_eq!(world.json(&["icons", "--once"])["drawn"], 1);
}

#[test]
fn the_watcher_follows_a_job_to_merged_and_leaves_no_folder_behind() {
    let world = World::new();
    world.implementer("await go; echo a > a.txt");
    let watcher = world.start(&["icons"]);
    let shows = |id: &str, state| {
        let card = world.repo.join(format!(".cards/{state}/{id}.jobcard"));
        world.wait(&format!("{id} to show {state}"), || shown_state(&card) == Some(state));
    };
    world.card("a", json!({"stage_chain": ["implement", "qa"]}));
    shows("a", "pending");
    let run = world.start(&["run"]);
    shows("a", "running");
    world.signal("go");
    run.finish().ok();
    shows("a", "merged");
    shows("a-qa", "merged");

    world.card("b", json!({}));
    world.sh(
        "cd .cards; for i in $(seq 200); do mv pending/b.jobcard failed; mv failed/b.jobcard pending; done
         mv pending/b.jobcard failed",
    );
    shows("b", "failed");
    let stopped = watcher.stop(Signal::TERM);
    assert!(stopped.status.success(), "{stopped:?}");
    assert_eq!(["a", "a-qa", "b"].map(|id| world.state(id)), ["merged", "merged", "failed"]);
}

#[test]
fn a_card_that_is_current_or_unreadable_is_not_touched_and_a_merged_one_keeps_its_age() {
    let world = World::new();
    world.card("good", json!({}));
    world.write(".cards/pending/bad.jobcard/meta.json", "{");
    world.write(".cards/merged/old.jobcard/meta.json", "{}");
    fs::File::open(world.dir_of("old")).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    assert_eq!(world.json(&["icons", "--once"]), json!({"cards": 2, "drawn": 2}));
    assert_eq!(world.sh("ls -A .cards/pending/bad.jobcard"), "meta.json");
    assert_eq!(world.dir_of("old").metadata().unwrap().modified().unwrap(), SystemTime::UNIX_EPOCH);
    world.sh(r#"touch "$SHARED/then""#);
    world.ok(&["icons", "--once"]);
    assert_eq!(world.sh(r#"find .cards -newer "$SHARED/then""#), "");
}

#[test]
fn consensus_draws_the_card() {
    let world = World::new();
    world.card("big", json!({}));
    world.ok(&["poker", "open", "big"]);
    world.ok(&["poker", "consensus", "big", "--glyph", "AH"]);
    assert_eq!(shown_state(&world.dir_of("🂱-big")), Some("pending"));
    assert_eq!(world.json(&["icons", "--once"])["drawn"], 0);
}
