//! What a factory with nothing to do costs, as Linux's `/proc` counts it.

use std::time::Duration;
use std::{fs, thread};

use serde_json::json;

use crate::world::World;

/// Long enough for a loop that polls every few seconds to show.
const WATCHED: Duration = Duration::from_secs(6);
const MAX_TICKS: u64 = 5;
const MAX_NEW_PAGES: u64 = 256;

struct Cost {
    ticks: u64,
    /// No child can run without some.
    childrens_page_faults: u64,
    resident_pages: u64,
}

fn cost(pid: u32) -> Cost {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let fields = Vec::from_iter(stat.rsplit_once(") ").unwrap().1.split(' '));
    // As proc(5) numbers them.
    let field = |number: usize| fields[number - 3].parse().unwrap();
    Cost { ticks: field(14) + field(15), childrens_page_faults: field(11), resident_pages: field(24) }
}

#[test]
fn idle_services_and_views_do_nothing_and_still_take_up_a_new_card() {
    let world = World::new();
    for number in 0..1000 {
        world.write(&format!(".cards/merged/old-{number}.jobcard/meta.json"), "{}");
    }
    let commands: [&[&str]; 6] = [
        &["dispatcher"],
        &["merge-gate"],
        &["icons"],
        &["status", "--watch"],
        &["events", "--follow"],
        &["serve"],
    ];
    let mut running = commands.map(|command| world.start(command));
    world.card("first", json!({}));
    world.wait_for("first", "merged");

    // They may still be busy with that card, so this waits for the first stretch in which all are quiet.
    world.wait("a stretch with no work, no children and no growth", || {
        let before = running.each_ref().map(|process| cost(process.pid()));
        thread::sleep(WATCHED);
        running.iter().map(|process| cost(process.pid())).zip(before).all(|(after, before)| {
            after.ticks - before.ticks <= MAX_TICKS
                && after.childrens_page_faults == before.childrens_page_faults
                && after.resident_pages <= before.resident_pages + MAX_NEW_PAGES
        })
    });
    assert!(running.iter_mut().all(|process| !process.has_exited()));
    world.card("second", json!({}));
    world.wait_for("second", "merged");
}
