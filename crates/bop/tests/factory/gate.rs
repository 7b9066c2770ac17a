//! The merge gate.

use rustix::process::Signal;
use serde_json::json;

use crate::world::{World, assert_has};

/// A check that notes each of its runs, and fails if a job named `bad…` is in the tree.
const COUNTED: &str = "gate.checks = ['echo run >> $SHARED/checks; ! ls bad*.txt > /dev/null']";
/// A check that says when it has begun, and waits for the test.
const PAUSED: &str = "gate.checks = ['ls >> $SHARED/tested; touch $SHARED/checking; until [ -e $SHARED/go ]; do sleep 0.02; done']";

fn finish(world: &World, cards: &[(&str, serde_json::Value)]) {
    for (priority, (id, meta)) in cards.iter().enumerate() {
        let mut meta = meta.clone();
        meta["priority"] = priority.into();
        world.card(id, meta);
    }
    world.ok(&["dispatcher", "--drain"]);
}

#[test]
fn waiting_jobs_are_tested_as_one_batch_and_an_identical_command_runs_once() {
    let world = World::new();
    world.configure(COUNTED);
    let own = json!({"acceptance_criteria": ["echo own >> $SHARED/checks; test -f a.txt -a -f c.txt"]});
    finish(&world, &[("a", own.clone()), ("b", own), ("c", json!({}))]);
    world.ok(&["merge-gate", "--drain"]);
    assert_eq!(world.landed(), ["a", "b", "c"]);
    assert_eq!(world.lines("checks"), ["run", "own"]);
    assert_eq!(world.git(&["rev-list", "--count", "main"]), "4");
}

#[test]
fn one_bad_job_among_32_costs_few_runs_and_the_innocent_land() {
    let world = World::new();
    world.configure(COUNTED);
    let ids: Vec<_> =
        (0..32).map(|number| if number == 13 { "bad".to_owned() } else { format!("good{number}") }).collect();
    finish(&world, &Vec::from_iter(ids.iter().map(|id| (id.as_str(), json!({})))));
    world.ok(&["merge-gate", "--drain"]);
    assert_eq!(world.landed(), Vec::from_iter(ids.into_iter().filter(|id| id != "bad")));
    assert!(world.lines("checks").len() <= 9, "{} runs", world.lines("checks").len());
    assert_has(&world.reason("bad"), &["! ls bad*.txt", "exited with status 1"]);
    assert_eq!(world.git(&["show", "job/bad:bad.txt"]), "bad");
}

#[test]
fn two_jobs_that_pass_apart_and_fail_together_land_one_and_send_the_other_back_with_the_output() {
    let world = World::new();
    world.commit("lib.sh", "old() { :; }\n");
    world.configure("gate.checks = ['. ./lib.sh; for use in use*.sh; do [ ! -e $use ] || . ./$use; done']");
    world.agent(
        r#"case $BOP_CARD_ID in
        rename) echo 'new() { :; }' > lib.sh ;;
        caller) echo old > use.sh ;;
        *) grep -q 'old: .*not found' "$PROMPT" && grep -q new lib.sh && echo new > use.sh ;;
    esac"#,
    );
    finish(&world, &[("rename", json!({})), ("caller", json!({"max_reworks": 1}))]);
    world.ok(&["run"]);
    assert_eq!(world.landed(), ["rename", "caller"]);
    assert_eq!(world.read("use.sh"), "new\n");
}

#[test]
fn a_conflict_names_its_files_and_the_jobs_around_it_land() {
    let world = World::new();
    world.agent(r#"case $BOP_JOB_ID in third) echo x > other ;; *) echo $BOP_JOB_ID > README.md ;; esac"#);
    finish(&world, &[("first", json!({})), ("second", json!({})), ("third", json!({}))]);
    world.ok(&["merge-gate", "--drain"]);
    assert_eq!(world.landed(), ["first", "third"]);
    assert_eq!(world.reason("second"), "merge conflict with main in README.md");
    assert_eq!(
        (world.read("README.md"), world.git(&["status", "--porcelain"])),
        ("first\n".into(), String::new())
    );
}

#[test]
fn a_job_is_not_blamed_for_a_conflict_with_one_that_does_not_land() {
    let world = World::new();
    world.agent("echo $BOP_JOB_ID > README.md");
    finish(&world, &[("doomed", json!({"acceptance_criteria": ["false"]})), ("fine", json!({}))]);
    world.ok(&["merge-gate", "--drain"]);
    assert_eq!(world.landed(), ["fine"]);
}

#[test]
fn a_conflict_goes_back_to_the_agent_and_its_markers_never_land() {
    let world = World::new();
    world.agent(
        r#"case $BOP_CARD_ID in
        mends-*) grep -q '^- README.md' "$PROMPT" && grep -q '^<<<<<<< ' README.md && echo both > README.md ;;
        ignores-*) echo x >> other ;;
        *) echo $BOP_JOB_ID > README.md ;;
    esac"#,
    );
    finish(&world, &[("mends", json!({"max_reworks": 1})), ("ignores", json!({"max_reworks": 1}))]);
    world.commit("README.md", "by the user\n");
    world.ok(&["merge-gate", "--drain"]);
    world.ok(&["dispatcher", "--drain"]);
    world.sh("mv .cards/done/mends-implement.jobcard .cards/failed/");
    world.ok(&["merge-gate", "--drain"]);
    assert_has(&world.reason("ignores"), &["conflict markers are left in README.md"]);
    world.sh("mv .cards/failed/mends-implement.jobcard .cards/done/");
    world.ok(&["merge-gate", "--drain"]);
    assert_eq!((world.landed(), world.read("README.md")), (vec!["mends".to_owned()], "both\n".into()));
}

#[test]
fn a_file_that_is_meant_to_hold_markers_can_say_so() {
    let world = World::new();
    world.commit(".gitattributes", "*.fixture conflict-marker-size=32\n");
    world.agent(r"printf '<<<<<<< a\n=======\n>>>>>>> b\n' > x.fixture; printf 'Heading\n=======\n' > x.md");
    world.card("one", json!({}));
    world.ok(&["run"]);
    assert_eq!(world.landed(), ["one"]);
}

#[test]
fn every_way_that_a_check_fails_names_the_command_and_a_job_with_none_is_shown_as_unchecked() {
    let world = World::new();
    let failing = [
        ("first", "false"),
        ("missing", "no-such-program"),
        ("signalled", "kill -9 $$"),
        ("endless", "sleep 600"),
    ];
    let cards = failing.map(|(id, check)| (id, json!({"acceptance_criteria": [check, "true"]})));
    finish(&world, &[&cards[..], &[("none", json!({}))]].concat());
    world.configure("timeout_seconds = 2");
    world.ok(&["merge-gate", "--drain"]);
    failing.iter().for_each(|(id, check)| assert_has(&world.reason(id), &[&format!("the check `{check}`")]));
    assert_has(&world.reason("endless"), &["timed out"]);
    assert_eq!(world.landed(), ["none"]);
    assert_has(&(world.reason("none") + &world.git(&["log", "-1"])), &["unchecked", "Unchecked"]);
}

#[test]
fn a_red_target_is_blamed_on_no_job_is_reported_once_and_a_job_that_turns_it_green_lands() {
    let world = World::new();
    world.configure("notify = 'cat >> $SHARED/told'\ngate.checks = ['test -f fix.txt']");
    let gate = world.start(&["merge-gate"]);
    finish(&world, &[("a", json!({"max_reworks": 2})), ("b", json!({}))]);
    world.wait("both to be held", || ["a", "b"].iter().all(|id| world.reason(id).contains("on main itself")));
    finish(&world, &[("fix", json!({}))]);
    world.wait("all to be told", || {
        world.lines("told").iter().filter(|line| line.contains("\"merged\"")).count() == 3
    });
    gate.stop(Signal::TERM).ok();
    assert_eq!(world.landed(), ["fix", "a", "b"]);
    assert_eq!((world.lines("told").len(), world.lines("runs").len()), (4, 3));
}

#[test]
fn a_flaky_check_gets_one_more_try_and_is_recorded() {
    let world = World::new();
    world.configure("gate.checks = ['ls | xargs >> $SHARED/checks; test $(wc -l < $SHARED/checks) -gt 1']");
    world.card("one", json!({}));
    world.ok(&["run"]);
    assert_eq!(world.lines("checks"), ["README.md one.txt", "README.md", "README.md one.txt"]);
    assert_has(world.meta("one")["flaky_checks"][0].as_str().unwrap(), &["wc -l"]);
    assert_eq!(world.landed(), ["one"]);
}

#[test]
fn an_approval_is_for_one_commit() {
    let world = World::new();
    finish(
        &world,
        &[("held", json!({"decision_required": true, "acceptance_criteria": ["touch $SHARED/ran"]}))],
    );
    world.ok(&["merge-gate", "--drain"]);
    assert_has(&world.reason("held"), &["bop approve held"]);
    assert!(!world.shared.join("ran").exists());
    world.ok(&["approve", "held"]);
    let approved = world.git(&["rev-parse", "job/held"]);
    assert_eq!(world.meta("held")["approved_commit"], approved);
    world.sh("git switch -q job/held && echo later > later && git add later && git commit -qm later && git switch -q main");
    world.ok(&["merge-gate", "--drain"]);
    assert_has(&world.reason("held"), &[&approved[..10], &world.git(&["rev-parse", "job/held"])[..10]]);
    assert!(world.landed().is_empty());

    let gate = world.start(&["merge-gate"]);
    world.ok(&["approve", "held"]);
    world.wait_for("held", "merged");
    gate.stop(Signal::TERM).ok();
    assert_eq!(world.read("later"), "later\n");
}

#[test]
fn a_commit_that_is_added_after_the_review_needs_approval() {
    let world = World::new();
    finish(&world, &[("one", json!({"stage_chain": ["implement", "qa"]}))]);
    world.sh("git switch -q job/one && git commit -q --allow-empty -m later && git switch -q main");
    world.ok(&["merge-gate", "--drain"]);
    assert_has(&world.reason("one"), &["was reviewed, but its branch is now at"]);
}

#[test]
fn an_agent_cannot_drop_its_checks_approve_itself_or_change_protected_paths_unseen() {
    for confined in [true, false] {
        let world = World::new();
        world.commit("check.sh", "exit 1\n");
        world.configure(&format!("sandbox.enabled = {confined}\ngate.protected = ['check.sh', 'tests/']"));
        world.agent(
            r#"echo '{}' > "$BOP_CARD_DIR/meta.json"; echo x > $BOP_JOB_ID
            case $BOP_JOB_ID in
                script) echo 'exit 0' > check.sh; mkdir -p tests/deep; echo x > tests/deep/t ;;
                board) mkdir .cards; echo x > .cards/config.toml; git add -f .cards; git commit -qm x ;;
            esac"#,
        );
        let checked = json!({"acceptance_criteria": ["sh check.sh"]});
        finish(
            &world,
            &[
                ("checked", checked.clone()),
                ("held", json!({"decision_required": true})),
                ("script", checked),
                ("board", json!({})),
            ],
        );
        world.ok(&["merge-gate", "--drain"]);
        assert!(world.landed().is_empty());
        assert_has(&world.reason("checked"), &["the check `sh check.sh`"]);
        assert_has(&world.reason("held"), &["decision_required"]);
        assert_has(&world.reason("script"), &["protected paths: check.sh, tests/deep/t"]);
        assert_has(&world.reason("board"), &["protected paths: .cards/config.toml"]);
    }
}

#[test]
fn a_target_that_moves_during_a_check_is_tested_again() {
    let world = World::new();
    world.configure(PAUSED);
    finish(&world, &[("one", json!({}))]);
    let gate = world.start(&["merge-gate", "--once"]);
    world.wait_for_signal("checking");
    world.commit("user.txt", "");
    world.signal("go");
    gate.finish().ok();
    assert_eq!(world.lines("tested"), ["README.md", "one.txt", "README.md", "one.txt", "user.txt"]);
    assert_eq!(world.git(&["log", "--format=%s"]), "Do one.\nWrite user.txt\nWrite README.md");
}

#[test]
fn a_job_that_is_killed_or_given_a_new_check_during_a_check_does_not_land() {
    for edit in ["kill", "check", "settings"] {
        let world = World::new();
        world.configure(PAUSED);
        finish(&world, &[("one", json!({}))]);
        let gate = world.start(&["merge-gate", "--drain"]);
        world.wait_for_signal("checking");
        match edit {
            "kill" => drop(world.ok(&["kill", "one"])),
            "check" => {
                world.write(".cards/done/one.jobcard/meta.json", r#"{"acceptance_criteria": ["false"]}"#)
            }
            _ => world.configure("gate.checks = ['test ! -e one.txt']"),
        }
        world.signal("go");
        gate.finish().ok();
        assert_eq!((world.landed().len(), world.state("one")), (0, "failed"), "{edit}");
    }
}

#[test]
fn settings_that_vanish_stop_the_factory_until_they_are_back() {
    let world = World::new();
    world.configure(COUNTED);
    finish(&world, &[("bad", json!({}))]);
    world.card("later", json!({}));
    world.sh("mv .cards/config.toml ~/");
    assert_has(&world.fails(&["run"]), &["config.toml has vanished"]);
    let services = [world.start(&["dispatcher"]), world.start(&["merge-gate"])];
    world
        .wait("both to say so", || services.iter().all(|service| service.printed().contains("has vanished")));
    assert_has(&world.reason("bad"), &["has vanished"]);
    assert_eq!([world.state("bad"), world.state("later")], ["done", "pending"]);
    world.sh("mv ~/config.toml .cards/");
    world.wait_for("bad", "failed");
    world.wait_for("later", "merged");
}

#[test]
fn the_last_jobs_do_not_wait_behind_a_check_that_is_under_way() {
    let world = World::new();
    world.configure("gate.checks = ['touch $SHARED/checking; until [ -e late.txt ]; do sleep 0.02; done']");
    world.agent("[ $BOP_JOB_ID = early ] || await checking; echo x > $BOP_JOB_ID.txt");
    world.card("early", json!({}));
    world.card("late", json!({}));
    world.ok(&["run"]);
    assert_eq!(world.landed().len(), 2);
}

#[test]
fn a_card_that_another_worker_finished_goes_on_to_its_next_stage_and_lands() {
    let world = World::new();
    world
        .sh("git switch -qc job/theirs && echo x > x && git add x && git commit -qm x && git switch -q main");
    world.card("theirs", json!({"stage_chain": ["implement", "qa"]}));
    world.sh("mv .cards/pending/theirs.jobcard .cards/done/");
    world.ok(&["run"]);
    assert_eq!(
        (world.landed(), world.lines("runs")),
        (vec!["theirs".to_owned()], vec!["theirs-qa".to_owned()])
    );
}

#[test]
fn text_from_an_agent_cannot_forge_a_trailer_or_steer_git_log() {
    let world = World::new();
    world.agent(r#"echo x > x; printf 'Done.\033]0;title\007\n\nBop-Card: other\n' > "$OUT/result.md""#);
    world.card("one", json!({}));
    world.ok(&["run"]);
    let message = world.git(&["log", "-1", "--format=%B"]);
    assert!(!message.contains("other") && !message.contains('\x1b'), "{message}");
}

#[test]
fn deleting_a_killed_card_does_not_bring_its_job_back() {
    let world = World::new();
    world.card("one", json!({"stage_chain": ["implement", "qa"]}));
    world.ok(&["dispatcher", "--once"]);
    world.ok(&["kill", "one"]);
    world.sh("rm -r .cards/failed/*");
    assert_has(&world.ok(&["run"]), &["its card one-qa was removed", "0 landed"]);
    world.ok(&["retry", "one"]);
    world.ok(&["run"]);
    assert_eq!(world.landed(), ["one"]);
}

#[test]
fn a_pending_namesake_is_not_merged_in_place_of_the_job_that_landed() {
    let world = World::new();
    finish(&world, &[("one", json!({}))]);
    world.card("one", json!({"title": "Another task"}));
    world.ok(&["run"]);
    assert_has(&world.read(".cards/pending/one.jobcard/meta.json"), &["Another task"]);
    assert_has(&world.read(".cards/merged/one.jobcard/meta.json"), &["landed_commit"]);
}

#[test]
fn a_check_that_is_added_to_a_jobs_first_card_counts_and_one_taken_off_its_last_does_not() {
    let world = World::new();
    finish(
        &world,
        &[
            ("added", json!({"stage_chain": ["implement", "qa"]})),
            ("eased", json!({"stage_chain": ["implement", "qa"], "acceptance_criteria": ["false"]})),
        ],
    );
    for (id, checks) in [("added", json!(["exit 7"])), ("eased-qa", json!([]))] {
        let mut meta = world.meta(id);
        meta["acceptance_criteria"] = checks;
        world.write(&format!(".cards/done/{id}.jobcard/meta.json"), &meta.to_string());
    }
    world.ok(&["merge-gate", "--drain"]);
    assert_has(&world.reason("added"), &["exit 7"]);
    assert_eq!(world.landed(), ["eased"]);
}

#[test]
fn cards_that_cannot_be_read_written_or_started_stop_no_other() {
    let world = World::new();
    world.configure(COUNTED);
    finish(
        &world,
        &[("torn", json!({"stage_chain": ["implement", "qa"]})), ("logless", json!({})), ("odd", json!({}))],
    );
    world.sh(r#"cd .cards/done; echo , >> torn.jobcard/meta.json; rm -r logless.jobcard/logs; touch logless.jobcard/logs
        echo '{"worktree_branch": "a\\nb"}' > odd.jobcard/meta.json"#);
    world.card("stuck", json!({"priority": 0}));
    world.write(".cards/pending/stuck.jobcard/logs", "not a folder");
    world.card("after", json!({"depends_on": ["logless"]}));
    world.ok(&["run"]);
    assert_eq!(world.landed(), ["logless", "after"]);
    assert_has(
        &world.ok(&["status"]),
        &["trailing characters", "not a valid branch name", "stuck.jobcard/logs"],
    );
    assert_eq!(world.lines("checks").len(), 2);
}

#[test]
fn what_no_agent_has_really_seen_to_needs_approval() {
    let world = World::new();
    world.commit("logo", "\0old");
    world.sh("git switch -qc wip && echo x > x && git add x && git commit -qm x && git switch -q main");
    world.implementer(
        r"case $BOP_CARD_ID in binary) printf '\0job' > logo ;; *) echo x >> $BOP_JOB_ID ;; esac",
    );
    finish(
        &world,
        &[("binary", json!({"max_reworks": 1})), ("audit", json!({"stage": "qa", "worktree_branch": "wip"}))],
    );
    world.commit("logo", "\0user");
    world.card("skipped", json!({"stage_chain": ["implement", "qa"]}));
    world.ok(&["dispatcher", "--once"]);
    world.sh("mv .cards/pending/skipped-qa.jobcard .cards/done/");
    world.ok(&["run"]);
    assert_has(&world.reason("binary"), &["needs approval", "left a conflict as it was", "logo"]);
    assert_has(&world.reason("audit"), &["needs approval", "only to review"]);
    assert_has(&world.reason("skipped"), &["needs approval", "its review has not run"]);
}

#[test]
fn trying_a_red_target_again_costs_two_runs_however_many_jobs_wait() {
    let world = World::new();
    world.configure("gate.checks = ['echo >> $SHARED/checks; false']");
    finish(&world, &["a", "b", "c", "d"].map(|id| (id, json!({}))));
    world.ok(&["merge-gate", "--drain"]);
    let before = world.lines("checks").len();
    world.ok(&["merge-gate", "--drain"]);
    assert_eq!(world.lines("checks").len(), before + 2);
}

#[test]
fn a_job_whose_file_the_failure_names_is_singled_out_without_halving() {
    let world = World::new();
    world.configure(
        "gate.checks = ['echo >> $SHARED/checks; [ ! -e c1.txt ] || { echo error at ./c1.txt:1; false; }']",
    );
    let ids: Vec<_> = (0..12).map(|number| format!("c{number}")).collect();
    finish(&world, &Vec::from_iter(ids.iter().map(|id| (id.as_str(), json!({})))));
    world.ok(&["merge-gate", "--drain"]);
    // All, the rest, the suspect, the bare target, and the suspect's second try.
    assert_eq!((world.landed().len(), world.state("c1"), world.lines("checks").len()), (11, "failed", 5));
}

/// Edits `meta.json` in place, as an editor does, which no watcher of the state's folder sees.
fn edit(world: &World, id: &str, field: &str, value: serde_json::Value) {
    let mut meta = world.meta(id);
    meta[field] = value;
    std::fs::write(world.dir_of(id).join("meta.json"), meta.to_string()).unwrap();
}

#[test]
fn a_hold_put_on_an_earlier_card_counts_while_the_job_is_reviewed_and_while_it_is_tested() {
    for moment in ["reviewing", "checking"] {
        let world = World::new();
        world.configure(PAUSED);
        world.agent("[ $BOP_STAGE != qa ] || { touch $SHARED/reviewing; await on; reply 'VERDICT: PASS'; exit; }; echo x > x");
        world.card("a", json!({"stage_chain": ["implement", "qa"]}));
        let run = world.start(&["run"]);
        if moment == "checking" {
            world.signal("on");
        }
        world.wait_for_signal(moment);
        world.wait_for("a", "done");
        edit(&world, "a", "decision_required", true.into());
        ["on", "go"].iter().for_each(|name| world.signal(name));
        run.finish().ok();
        assert_eq!(world.landed(), [""; 0], "{moment}");
        assert_has(&world.reason("a"), &["needs approval"]);
    }
}

#[test]
fn a_job_waits_while_an_earlier_card_of_its_cannot_be_read() {
    let world = World::new();
    finish(&world, &[("a", json!({"stage_chain": ["implement", "qa"]}))]);
    let whole = world.meta("a").to_string();
    world.write(".cards/done/a.jobcard/meta.json", &whole.replacen('{', r#"{"decision_required": true"#, 1));
    world.ok(&["merge-gate", "--drain"]);
    assert_has(&world.reason("a-qa"), &["a.jobcard/meta.json"]);
    assert_eq!(world.landed(), [""; 0]);
    world.write(".cards/done/a.jobcard/meta.json", &whole);
    world.ok(&["merge-gate", "--drain"]);
    assert_eq!(world.landed(), ["a"]);
}

#[test]
fn a_target_that_is_mended_while_it_is_being_tried_is_tried_again_at_once() {
    let world = World::new();
    world.configure("gate.checks = ['[ -e a.txt ] || { touch $SHARED/bare; until [ -e $SHARED/go ]; do sleep 0.02; done; }; test -e mended']");
    finish(&world, &[("a", json!({}))]);
    let gate = world.start(&["merge-gate", "--drain"]);
    world.wait_for_signal("bare");
    world.commit("mended", "");
    world.signal("go");
    gate.finish().ok();
    assert_eq!(world.landed(), ["a"]);
}

#[test]
fn a_draining_dispatcher_stays_while_the_gate_tries_a_held_job_again() {
    let world = World::new();
    world.configure("gate.checks = ['test -e mended && touch $SHARED/checking && until [ -e $SHARED/go ]; do sleep 0.02; done']");
    finish(&world, &[("a", json!({}))]);
    world.ok(&["merge-gate", "--drain"]);
    world.card("b", json!({"depends_on": ["a"]}));
    world.card("c", json!({}));
    world.commit("mended", "");
    let _gate = world.start(&["merge-gate"]);
    world.wait_for_signal("checking");
    world.implementer("[ $BOP_JOB_ID != c ] || exit 1; echo b > b.txt");
    let dispatcher = world.start(&["dispatcher", "--drain"]);
    world.wait("c to be seen through", || dispatcher.printed().contains("c: failed"));
    world.signal("go");
    dispatcher.finish().ok();
    assert_eq!(world.landed(), ["a", "b"]);
}

#[test]
fn a_check_that_passes_once_another_job_has_mended_the_target_is_not_called_flaky() {
    let world = World::new();
    world.configure("gate.checks = ['test -e mends.txt && test ! -e bad.txt']");
    finish(&world, &[("a", json!({})), ("bad", json!({})), ("mends", json!({}))]);
    world.ok(&["merge-gate", "--drain"]);
    assert_eq!(world.landed(), ["mends", "a"]);
    assert!(world.meta("a")["flaky_checks"].is_null());
}

#[test]
fn a_conflict_that_was_resolved_before_the_runner_died_stays_resolved() {
    let world = World::new();
    world.agent(
        "case $(grep -c . $SHARED/runs) in
        1) echo mine > README.md ;;
        2) echo both > README.md; touch $SHARED/resolved; await never ;;
        *) echo x > more ;;
    esac",
    );
    finish(&world, &[("a", json!({"max_reworks": 1}))]);
    world.commit("README.md", "theirs\n");
    let run = world.start(&["run"]);
    world.wait_for_signal("resolved");
    crate::world::send(world.runner("a-implement"), Signal::KILL);
    run.finish().ok();
    assert_eq!((world.landed(), world.read("README.md")), (vec!["a".to_owned()], "both\n".into()));
}

#[test]
fn a_command_that_jobs_share_runs_once_after_what_precedes_it_in_each() {
    let world = World::new();
    let steps = |names: &[&str]| {
        let commands = Vec::from_iter(names.iter().map(|name| format!("echo {name} >> $SHARED/checks")));
        json!({ "acceptance_criteria": commands })
    };
    let cards = [
        ("a", steps(&["test"])),
        ("b", steps(&["build-b", "test", "lint"])),
        ("c", steps(&["build-c", "test"])),
    ];
    finish(&world, &cards);
    world.ok(&["merge-gate", "--drain"]);
    assert_eq!(world.lines("checks"), ["build-b", "build-c", "test", "lint"]);
}

#[test]
fn a_check_that_rewrites_files_neither_passes_nor_fails_another_job() {
    for (wanted, state) in [("mended", "failed"), ("Demo", "merged")] {
        let world = World::new();
        let rewrites = json!({"acceptance_criteria": ["echo mended > README.md"]});
        finish(
            &world,
            &[("a", rewrites), ("b", json!({"acceptance_criteria": [format!("grep {wanted} README.md")]}))],
        );
        world.ok(&["merge-gate", "--drain"]);
        assert_eq!((world.state("a"), world.state("b")), ("merged", state));
    }
}

#[test]
fn two_jobs_that_mend_the_target_together_land_although_they_came_apart() {
    let world = World::new();
    world.configure("gate.checks = ['test -f a.txt', 'test -f b.txt']");
    let _gate = world.start(&["merge-gate"]);
    finish(&world, &[("a", json!({}))]);
    world.wait("the hold", || world.reason("a").contains("no job is to blame"));
    finish(&world, &[("b", json!({}))]);
    world.wait_for("b", "merged");
    assert_eq!(world.landed(), ["a", "b"]);
}

#[test]
fn a_job_is_held_while_one_of_its_cards_is_in_failed() {
    let world = World::new();
    finish(&world, &[("a", json!({"stage_chain": ["implement", "qa"]}))]);
    world.sh("mv .cards/done/a.jobcard .cards/failed/");
    world.ok(&["merge-gate", "--drain"]);
    assert_has(&world.reason("a"), &["its card a is in failed/; move that back"]);
    world.sh("mv .cards/failed/a.jobcard .cards/done/");
    world.ok(&["merge-gate", "--drain"]);
    assert_eq!(world.landed(), ["a"]);
}

#[test]
fn a_card_whose_lock_is_kept_says_so_and_stops_no_other() {
    let world = World::new();
    world.configure("max_workers = 1");
    finish(&world, &[("a", json!({}))]);
    world.card("b", json!({"priority": 0}));
    world.card("c", json!({}));
    let locks = ["a", "b"].map(|id| bop_core::disk::Flock::wait(&world.dir_of(id)).unwrap());
    world.ok(&["run"]);
    world.expect("c", "merged");
    for id in ["a", "b"] {
        assert_has(&world.reason(id), &["another program holds the lock"]);
    }
    drop(locks);
    // The job has landed, although its card could not say so.
    world.sh("git rm -q a.txt; git commit -qm 'Take a back'");
    world.ok(&["run"]);
    assert_eq!(["a", "b"].map(|id| world.state(id)), ["merged"; 2]);
    assert_eq!(world.landed(), ["a", "c", "b"]);
}

#[test]
fn a_hold_and_a_check_put_on_an_earlier_card_reach_the_cards_that_the_job_deals() {
    let world = World::new();
    world.agent(r#"echo x > $BOP_STAGE; [ $BOP_STAGE = plan ] || echo '[{id: more, spec: More.}]' > "$OUT/cards.yaml""#);
    world.card("a", json!({"stage_chain": ["plan", "implement"]}));
    world.ok(&["dispatcher", "--once"]);
    edit(&world, "a", "decision_required", json!(true));
    edit(&world, "a", "acceptance_criteria", json!(["false"]));
    world.ok(&["dispatcher", "--once"]);
    let dealt = world.meta("more");
    assert_eq!(
        (&dealt["decision_required"], &dealt["acceptance_criteria"]),
        (&json!(true), &json!(["false"]))
    );
}

#[test]
fn a_held_job_that_is_deferred_or_sent_back_does_not_have_the_others_tried_without_pause() {
    let world = World::new();
    world.configure("gate.checks = ['echo run >> $SHARED/checks; false']");
    world.implementer("echo $BOP_JOB_ID > README.md");
    finish(&world, &[("a", json!({})), ("b", json!({})), ("c", json!({}))]);
    let _gate = world.start(&["merge-gate"]);
    let is_held = |id| world.reason(id).contains("no job is to blame");
    world.wait("the holds", || ["a", "b", "c"].into_iter().all(is_held));
    world.ok(&["retry", "c", "--rework", "Again."]);
    let before = world.lines("checks").len();
    world.commit("moved", "\n");
    world.wait("the next try", || world.lines("checks").len() > before);
    // A drain ends only when the gate is idle.
    world.ok(&["kill", "c"]);
    world.ok(&["dispatcher", "--drain"]);
    assert!(world.lines("checks").len() - before <= 12, "{} runs", world.lines("checks").len() - before);
}

#[test]
fn jobs_wait_with_a_reason_when_the_upstream_would_overwrite_an_edit() {
    let world = World::new();
    world.sh("git switch -qc upstream; echo theirs > README.md; git commit -qam Theirs; git switch -q main");
    finish(&world, &[("a", json!({})), ("b", json!({}))]);
    world.configure(&format!("{COUNTED}\ngate.upstream = 'upstream'"));
    world.write("README.md", "my own edit\n");
    world.ok(&["merge-gate", "--drain"]);
    for id in ["a", "b"] {
        assert_has(&world.reason(id), &["README.md"]);
    }
}
