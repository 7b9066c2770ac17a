//! `workspace.setup` that fails: by a slip in it, by a job's change, by a damaged cache or in an outage.

use serde_json::json;

use crate::world::{World, assert_has};

/// A board whose set-up has worked on main, and fails for as long as `$SHARED/outage` is there.
fn in_outage() -> World {
    let world = World::new();
    world.configure(
        r#"max_workers = 1
        notify = "cat >> $SHARED/notices"
        gate.checks = ['true']
        workspace.setup = ['! test -e $SHARED/outage || { echo no registry; exit 1; }']"#,
    );
    world.card("first", json!({}));
    world.ok(&["run"]);
    world.signal("outage");
    for id in ["a", "b", "c"] {
        world.card(id, json!({}));
    }
    world
}

#[test]
fn set_up_that_has_never_worked_fails_the_card_and_starts_no_agent() {
    let world = World::new();
    world.configure("workspace.setup = ['echo no such package; exit 3']");
    world.card("a", json!({}));
    world.fails(&["run"]);
    assert_has(&world.reason("a"), &["set-up failed", "no such package"]);
    assert!(world.lines("runs").is_empty());
}

#[test]
fn a_job_that_breaks_set_up_gets_to_mend_it() {
    let world = World::new();
    world.commit("manifest", "good\n");
    world.configure(
        "workspace.setup = ['echo made > placed; grep -qx good manifest']\ngate.checks = ['true']",
    );
    world.implementer(
        r#"echo x > a.txt; if grep -q '^## Set-up fails' "$PROMPT"; then echo good; else echo bad; fi > manifest"#,
    );
    world.card("a", json!({"stage_chain": ["implement", "qa"], "max_reworks": 1}));
    world.ok(&["run"]);
    assert_eq!(world.git(&["ls-tree", "--name-only", "main"]), "README.md\na.txt\nmanifest");
    assert_eq!(world.lines("runs"), ["a", "a-qa", "a-implement", "a-qa-2"]);
}

#[test]
fn a_damaged_cache_fails_no_later_card_in_a_run_or_at_the_gate() {
    let world = World::new();
    let damage = "mkdir -p node_modules; touch node_modules/damaged";
    world.configure(&format!(
        "workspace.setup = ['! test -e node_modules/damaged']\ngate.checks = ['test -e $SHARED/done || {{ {damage}; touch $SHARED/done; }}']"
    ));
    world.implementer(&format!("{damage}; echo x > $BOP_JOB_ID.txt"));
    for id in ["a", "b", "c"] {
        world.card(id, json!({}));
        world.ok(&["run"]);
    }
    assert_eq!(world.landed(), ["a", "b", "c"]);
    assert_eq!(world.lines("runs"), ["a", "b", "c"]);
}

#[test]
fn an_outage_is_waited_out_and_fails_no_card() {
    let world = in_outage();
    let run = world.start(&["run"]);
    world.wait("set-up to rest", || world.reason("a").contains("set-up is cooling down until"));
    assert_has(&world.reason("c"), &["set-up is cooling down until", "no registry"]);

    std::fs::remove_file(world.shared.join("outage")).unwrap();
    world.ok(&["retry", "a"]);
    assert_has(&run.finish().ok(), &["3 landed, 0 failed"]);
    assert_eq!(world.json(&["status"])["cooldowns"], json!([]));
}

#[test]
fn an_outage_that_lasts_needs_the_user_who_is_told_once() {
    let world = in_outage();
    for _ in 0..4 {
        world.ok(&["dispatcher", "--once"]);
        assert_has(&world.reason("b"), &["set-up is cooling down until"]);
        world.ok(&["retry", "a"]);
    }
    for _ in 0..2 {
        assert_has(&world.ok(&["run"]), &["set-up needs you", "no registry", "0 failed, 3 waiting"]);
    }
    let told = || world.lines("notices").iter().filter(|line| line.contains("set-up needs you")).count();
    world.wait("the notice", || told() > 0);
    assert_eq!((told(), world.lines("runs")), (1, vec!["first".into()]));
}

#[test]
fn changed_commands_are_tried_at_once_and_end_the_rest_or_fail_their_card() {
    for (setup, states) in [("true", ["done"; 3]), ("false", ["failed"; 3])] {
        let world = in_outage();
        world.ok(&["dispatcher", "--once"]);
        world.configure(&format!("max_workers = 1\nworkspace.setup = ['{setup}']"));
        world.ok(&["dispatcher", "--drain"]);
        assert_eq!(["a", "b", "c"].map(|id| world.state(id)), states);
    }
}

#[test]
fn on_a_new_commit_cards_wait_for_the_user_unless_an_outage_was_under_way() {
    for (is_under_way, reason) in [(false, "set-up needs you"), (true, "set-up is cooling down")] {
        let world = in_outage();
        if is_under_way {
            world.ok(&["dispatcher", "--once"]);
            world.ok(&["retry", "a"]);
        }
        world.commit("typo", "mended\n");
        world.ok(&["dispatcher", "--once"]);
        assert_has(&world.reason("c"), &[reason]);
        assert_eq!(world.json(&["status"])["counts"]["pending"], 3);
    }
}

#[test]
fn a_job_on_an_old_base_where_set_up_no_longer_works_stops_no_other() {
    let world = World::new();
    world.commit("needs", "old\n");
    world.configure("max_workers = 1\nworkspace.setup = ['test ! -e $SHARED/yanked-$(cat needs)']");
    world.card("a", json!({"stage_chain": ["spec", "plan", "implement"]}));
    world.ok(&["dispatcher", "--once"]);
    world.signal("yanked-old");
    world.commit("needs", "new\n");
    world.card("b", json!({}));
    world.ok(&["run"]);
    assert_eq!(world.landed(), ["a", "b"]);
}

#[test]
fn a_card_starts_afresh_when_the_target_is_mended_during_its_set_up() {
    let world = World::new();
    let wait = "touch $SHARED/began; until [ -e $SHARED/go ]; do sleep 0.02; done";
    world.configure(&format!("workspace.setup = ['{wait}; test -e mended']"));
    world.implementer("cp mended a.txt");
    world.card("a", json!({}));
    let run = world.start(&["run"]);
    world.wait_for_signal("began");
    world.commit("mended", "\n");
    world.signal("go");
    run.finish().ok();
    assert_eq!(world.lines("runs"), ["a"]);
}
