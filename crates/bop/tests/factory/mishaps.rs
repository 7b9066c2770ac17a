//! What people do to a repository in a week of use, while it has a board.

use serde_json::json;

use crate::world::{BOP, World, assert_has, send};

#[test]
fn on_a_branch_without_the_boards_files_git_leaves_the_cards_alone_and_none_is_dealt() {
    let world = World::empty("my [repo]");
    world.git(&["init", "-q", "-b", "main"]);
    world.commit("README.md", "# Demo\n");
    world.git(&["branch", "old"]);
    (0..2).for_each(|_| _ = world.ok(&["init"]));
    assert_eq!(world.read(".git/info/exclude").matches("bop's cards").count(), 1);
    // As in a clone, where nobody runs `init`.
    world.sh("rm .git/info/exclude");
    world.ok(&["dispatcher", "--drain"]);
    world.ok(&["new", "implement", "a", "--spec", "Do it"]);
    world.sh("git add -A; git commit -qm board; git switch -q old; git clean -qfd; git add -A");
    assert_eq!(world.git(&["status", "--porcelain"]), "");
    assert_has(&world.fails(&["new", "implement", "b", "--spec", "Do it"]), &["config.toml has vanished"]);
    world.git(&["switch", "-q", "main"]);
    assert_has(
        &world.git(&["ls-files"]),
        &[".cards/config.toml", ".cards/templates/implement.jobcard/meta.json"],
    );
    world.expect("a", "pending");
}

#[test]
fn a_repository_that_is_moved_during_a_run_keeps_its_work_and_the_old_services_go() {
    let mut world = World::new();
    world.agent("[ ! -e first ] || { touch second; exit; }; touch first $SHARED/working; await never");
    world.card("a", json!({}));
    let dispatcher = world.start(&["dispatcher"]);
    world.wait_for_signal("working");
    let before = world.repo.clone();
    world.repo.set_file_name("moved");
    bop_core::disk::rename_new(&before, &world.repo).unwrap();
    assert_has(&dispatcher.finish().stderr, &["has been moved or deleted"]);
    world.ok(&["run"]);
    assert_eq!(world.git(&["ls-files"]), "README.md\nfirst\nsecond");
    assert!(!before.exists());
}

#[test]
fn a_copy_of_a_repository_leaves_the_originals_unsaved_work_alone() {
    let world = World::new();
    world.agent("[ ! -e first ] || { touch second; exit; }; touch first $SHARED/working; await never");
    world.card("a", json!({}));
    let dispatcher = world.start(&["dispatcher"]);
    world.wait_for_signal("working");
    drop(dispatcher);
    send(world.runner("a"), rustix::process::Signal::KILL);
    world.sh(&format!("cp -R . ../copy; cd ../copy; rm -r .cards/running/*; {BOP} dispatcher --drain"));
    world.ok(&["run"]);
    assert_eq!(world.git(&["ls-files"]), "README.md\nfirst\nsecond");
}

#[test]
fn a_service_takes_its_lock_again_when_that_is_cleaned_away() {
    let world = World::new();
    let dispatcher = world.start(&["dispatcher"]);
    let is_known = || world.json(&["status"])["services"]["dispatcher"] == dispatcher.pid();
    world.wait("the dispatcher", is_known);
    world.sh("mv .cards/.locks ../locks");
    world.wait("the dispatcher to be known again", is_known);
    assert_has(&world.fails(&["dispatcher", "--once"]), &[&dispatcher.pid().to_string()]);
}

#[test]
fn a_deleted_branch_is_not_taken_for_an_empty_one_and_can_be_brought_back() {
    let world = World::new();
    world.card("a", json!({"decision_required": true}));
    world.ok(&["run"]);
    let restore = format!("git branch job/a {}", world.git(&["rev-parse", "job/a"]));
    world.git(&["branch", "-D", "job/a"]);
    ["diff", "approve"].iter().for_each(|command| assert_has(&world.fails(&[command, "a"]), &[&restore]));
    world.sh(&restore);
    world.ok(&["approve", "a"]);
    world.ok(&["run"]);
    assert_eq!(world.landed(), ["a"]);
}

#[test]
fn a_review_of_a_mistyped_branch_fails_and_a_full_ref_is_no_branch() {
    let world = World::new();
    world.card("review", json!({"stage_chain": ["qa"], "worktree_branch": "faet"}));
    world.card("full", json!({"worktree_branch": "refs/heads/main"}));
    world.fails(&["run"]);
    assert_has(&world.reason("review"), &["there is no branch faet"]);
    assert_has(&world.reason("full"), &["not a valid branch name"]);
    assert_eq!(world.lines("runs"), [""; 0]);
}

#[test]
fn a_misplaced_card_and_a_mistaken_board_are_named() {
    let world = World::new();
    world.sh("cd .cards; mkdir -p a.jobcard pendng/b.jobcard");
    for command in ["status", "run"] {
        let warnings = world.bop(&[command]).stderr;
        assert_has(&warnings, &[".cards/a.jobcard is in no state's folder", "pendng/b.jobcard is in no"]);
    }
    assert_has(&world.fails(&["--cards-dir", ".", "status"]), &["is no board", "./.cards"]);
}

#[test]
fn a_run_whose_output_nobody_reads_goes_on_and_still_says_whether_a_job_failed() {
    let world = World::new();
    world.implementer("await go; [ $BOP_JOB_ID = good ] && touch good");
    ["good", "bad"].iter().for_each(|id| world.card(id, json!({})));
    let script = format!(
        "{{ {BOP} run || echo $? > $SHARED/status; }} | {{ read -r _; exec 0<&-; touch $SHARED/go; }}"
    );
    world.sh(&script);
    assert_eq!((world.landed(), world.lines("status")), (vec!["good".to_owned()], vec!["1".to_owned()]));
}

#[test]
fn a_held_or_failed_job_can_be_sent_back_with_what_to_put_right() {
    let world = World::new();
    world.implementer(
        r#"! grep -q 'Give up' "$PROMPT" && { grep '^Use tabs' "$PROMPT" || echo spaces; } > style"#,
    );
    world.card("a", json!({"stage_chain": ["implement", "qa"], "decision_required": true}));
    assert_has(&world.fails(&["retry", "a", "--rework", "Too soon"]), &["a is pending"]);
    world.ok(&["run"]);
    world.card("later", json!({"depends_on": ["a"]}));
    world.ok(&["kill", "later"]);
    assert_has(&world.fails(&["retry", "later", "--rework", "Too soon"]), &["has not run yet"]);
    world.ok(&["retry", "a", "--rework", "Give up"]);
    world.fails(&["run"]);
    assert_has(&world.ok(&["retry", "a", "--rework", "Use tabs."]), &["pending, for its implement stage"]);
    world.ok(&["run"]);
    assert_has(&world.reason("a"), &["needs approval"]);
    world.ok(&["approve", "a"]);
    world.ok(&["run"]);
    assert_eq!(world.read("style"), "Use tabs.\n");
    assert_eq!(world.lines("runs"), ["a", "a-qa", "a-implement", "a-implement-2", "a-qa-2"]);
    assert_eq!(world.json(&["status"])["counts"]["merged"], 5);
}

#[test]
fn a_job_that_is_sent_back_still_hears_why_it_was_rejected() {
    let world = World::new();
    world.card("a", json!({"acceptance_criteria": ["echo assertion-$((6 * 7)); false"]}));
    world.fails(&["run"]);
    world.ok(&["retry", "a", "--rework", "Try the other parser"]);
    assert_has(
        &world.read(world.dir_of("a-implement").join("input/findings.md")),
        &["other parser", "assertion-42"],
    );
}

#[test]
fn a_branch_that_is_deleted_between_stages_lands_no_part_of_its_job() {
    let world = World::new();
    world.write(".cards/stages/docs.md", "Write the docs.");
    world.card("a", json!({"stage_chain": ["implement", "docs"]}));
    world.ok(&["dispatcher", "--once"]);
    let restore = format!("git branch job/a {}", world.git(&["rev-parse", "job/a"]));
    world.git(&["branch", "-D", "job/a"]);
    world.fails(&["run"]);
    assert_has(&world.reason("a"), &[&restore]);
    assert_eq!(world.lines("runs"), ["a"]);
}

#[test]
fn only_a_jobs_own_change_lands_on_a_target_that_was_rewritten() {
    let rewrites = [
        ("git rm -q key; git commit -q --amend -m amended", "README.md\nmodern"),
        ("git commit -q --amend -m reworded", "README.md\nkey\nmodern"),
        ("git reset -q --hard HEAD^", "README.md\nmodern"),
    ];
    for ((rewrite, files), is_reworked) in rewrites.into_iter().flat_map(|case| [(case, false), (case, true)])
    {
        let world = World::new();
        world.commit("legacy", "old\n");
        if rewrite.contains("reset") {
            world.commit("key", "secret\n");
        } else {
            world.sh("echo secret > key; git add key; git commit -q --amend -m both");
        }
        world.implementer("[ -e modern ] || git mv legacy modern");
        world.card("a", json!({"stage_chain": ["implement", "qa"]}));
        world.ok(&["dispatcher", "--drain"]);
        world.sh(rewrite);
        assert_eq!(world.json(&["diff", "a"])["files"], json!(["legacy", "modern"]), "{rewrite}");
        if is_reworked {
            world.ok(&["retry", "a", "--rework", "Look again"]);
        }
        world.ok(&["run"]);
        assert_eq!(world.git(&["ls-files"]), files, "{rewrite}, {is_reworked}");
    }
}

/// A repository whose last commit, which adds `key`, is about to be dropped.
fn with_a_commit_to_drop(script: &str) -> World {
    let world = World::new();
    world.commit("key", "secret\n");
    world.git(&["branch", "dropped"]);
    world.implementer(&format!("echo mine > mine; {script}"));
    world
}

#[test]
fn a_dropped_commit_stays_out_of_a_job_whose_runner_dies_and_out_of_its_review() {
    let world = with_a_commit_to_drop("[ -e $SHARED/working ] || { touch $SHARED/working; await never; }");
    world.card("a", json!({"stage_chain": ["implement", "qa"]}));
    let dispatcher = world.start(&["dispatcher", "--once"]);
    world.wait_for_signal("working");
    drop(dispatcher);
    world.sh("git reset -q --hard HEAD^");
    send(world.runner("a"), rustix::process::Signal::KILL);
    world.ok(&["dispatcher", "--once"]);
    world.sh("git commit -q --amend -m 'another root'");
    world.ok(&["run"]);
    assert_eq!(world.git(&["ls-files"]), "README.md\nmine");
    let changes = world.read(world.dir_of("a-qa").join("logs/changes.diff"));
    assert_eq!(changes.matches("diff --git").count(), 1, "{changes}");
}

#[test]
fn a_later_stage_that_merges_or_squashes_onto_the_target_undoes_nothing_of_the_users() {
    for step in
        ["git reset -q --soft main; git commit -qm all", "git merge -q --no-edit main", "git rebase -q main"]
    {
        let world = with_a_commit_to_drop(&format!(
            "[ $BOP_STAGE = docs ] || exit 0; set -e; touch docs; git add .; git commit -qm docs; {step}"
        ));
        world.write(".cards/stages/docs.md", "Write the docs.");
        world.card("a", json!({"stage_chain": ["implement", "docs"]}));
        world.ok(&["dispatcher", "--once"]);
        world.sh("git reset -q --hard HEAD^");
        world.commit("other", "");
        world.ok(&["dispatcher", "--once"]);
        world.commit("key", "secret\n");
        world.ok(&["run"]);
        assert_eq!(world.git(&["ls-files"]), "README.md\ndocs\nkey\nmine\nother", "{step}");
    }
}

#[test]
fn a_branch_that_is_brought_back_still_has_its_base() {
    let world = with_a_commit_to_drop("");
    world.card("a", json!({"stage_chain": ["implement", "qa"]}));
    world.ok(&["dispatcher", "--once"]);
    world.sh("git branch -m job/a kept; git reset -q --hard HEAD^");
    world.fails(&["run"]);
    world.git(&["branch", "-m", "kept", "job/a"]);
    world.ok(&["retry", "a"]);
    world.ok(&["run"]);
    assert_eq!(world.git(&["ls-files"]), "README.md\nmine");
}

#[test]
fn a_commit_that_leaves_the_target_and_comes_back_is_not_undone() {
    for branch in ["job/a", "users-own"] {
        let world = with_a_commit_to_drop("");
        world.card("a", json!({"worktree_branch": branch}));
        world.ok(&["dispatcher", "--drain"]);
        world.sh("git reset -q --hard HEAD^");
        world.ok(&["retry", "a", "--rework", "Look again"]);
        world.ok(&["dispatcher", "--drain"]);
        world.sh("git merge -q dropped");
        world.ok(&["run"]);
        assert_eq!(world.git(&["ls-files"]), "README.md\nkey\nmine");
    }
}

#[test]
fn a_failed_jobs_branch_that_the_user_merges_into_and_lands_brings_back_nothing_that_was_dropped() {
    let world = with_a_commit_to_drop("exit 1");
    world.card("a", json!({}));
    world.fails(&["run"]);
    world.sh("git reset -q --hard HEAD^");
    world.commit("passing", "");
    world.sh("git switch -q job/a; git merge -q --no-edit main; git switch -q main; git rm -q passing; git commit -qm gone");
    world.ok(&["land", "job/a"]);
    assert_eq!(world.git(&["ls-files"]), "README.md\nmine");
}

#[test]
fn what_the_user_amends_on_a_jobs_branch_during_a_run_stays_amended() {
    let world = World::new();
    world.implementer(
        "[ -e mine ] || { echo x > mine; echo junk > junk; exit 1; }; touch more $SHARED/working; await go",
    );
    world.card("a", json!({}));
    world.fails(&["run"]);
    world.ok(&["retry", "a"]);
    let run = world.start(&["run"]);
    world.wait_for_signal("working");
    world.sh("git switch -q job/a; git rm -q junk; git commit -q --amend -m clean; git switch -q main");
    world.signal("go");
    run.finish().ok();
    assert_eq!(world.git(&["ls-files"]), "README.md\nmine\nmore");
}

#[test]
fn an_agents_cards_wait_for_the_boards_own_templates() {
    let world = World::new();
    world.write(".cards/templates/implement.jobcard/meta.json", r#"{"decision_required": true}"#);
    world.implementer(r#"echo '[{id: b, spec: x, template: implement}]' > $OUT/cards.yaml; touch $SHARED/working; await go"#);
    world.card("a", json!({}));
    let dispatcher = world.start(&["dispatcher", "--once"]);
    world.wait_for_signal("working");
    world.sh("mkdir ../away; mv .cards/config.toml .cards/templates ../away");
    world.signal("go");
    world.wait_for("a", "pending");
    world.sh("mv ../away/* .cards");
    dispatcher.finish().ok();
    world.ok(&["dispatcher", "--once"]);
    assert_eq!(world.meta("b")["decision_required"], true);
}

#[test]
fn a_failure_is_not_lost_with_the_reader_of_a_commands_output() {
    let world = World::new();
    world.write(".cards/pending/broken.jobcard/meta.json", "{");
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let doctor = world.command(BOP).arg("doctor").stdout(writer).stderr(std::process::Stdio::null()).status();
    assert_eq!(doctor.unwrap().code(), Some(1));
}

#[test]
fn cards_wait_while_the_target_is_missing_and_the_user_is_told_each_time() {
    let world = World::new();
    let dispatcher = world.start(&["dispatcher"]);
    world.card("a", json!({}));
    world.wait_for("a", "done");
    for (id, times) in [("b", 1), ("c", 2)] {
        world.git(&["branch", "-m", "main", "trunk"]);
        world.card(id, json!({}));
        let told = || world.sh("cat .cards/.state/journal/*").matches("does not exist").count();
        world.wait("the reason", || told() >= times);
        assert!(world.is(id, "pending") && world.meta(id)["runs"].is_null());
        world.git(&["branch", "-m", "trunk", "main"]);
        world.wait_for(id, "done");
    }
    assert_has(&dispatcher.printed(), &["\"main\" does not exist"]);
}

#[test]
fn what_a_run_has_spent_counts_although_its_card_is_moved_by_hand() {
    let world = World::new();
    world.agent(r#"echo '{"cost_usd": 5}' > $OUT/run.json; touch $SHARED/working; await never"#);
    world.card("a", json!({}));
    let dispatcher = world.start(&["dispatcher", "--once"]);
    world.wait_for_signal("working");
    world.sh("mv .cards/running/a.jobcard .cards/failed/");
    dispatcher.finish().ok();
    assert_eq!(world.json(&["status"])["today"]["cost_usd"], 5.0);
}

#[test]
fn after_an_outage_one_command_retries_all_that_failed_and_was_not_killed() {
    let world = World::new();
    world.configure("workspace.setup = ['test -e $SHARED/mended']");
    ["a", "b", "unwanted"].iter().for_each(|id| world.card(id, json!({})));
    world.ok(&["kill", "unwanted"]);
    world.fails(&["run"]);
    world.signal("mended");
    assert_eq!(world.json(&["retry", "--all"]).as_array().unwrap().len(), 2);
    world.ok(&["run"]);
    assert_eq!(world.landed().len(), 2);
    world.expect("unwanted", "failed");
}

#[test]
fn retrying_a_job_that_waits_ends_a_cooldown() {
    let world = World::new();
    world.agent(r#"[ ! -e $SHARED/lifted ] || { touch x; exit; }; echo '{"retry_at": "2099-01-01T00:00:00Z"}' > $OUT/run.json; exit 75"#);
    world.card("a", json!({}));
    world.ok(&["dispatcher", "--once"]);
    assert_has(&world.reason("a"), &["cooling down"]);
    world.signal("lifted");
    world.ok(&["retry", "a"]);
    world.ok(&["run"]);
    world.ok(&["export", "a", "-o", ".."]);
    assert!(world.repo.with_file_name("a.zip").is_file());
    assert_has(&world.fails(&["events", "--card", "b"]), &["no card has the id"]);
}
