//! `bop land`: the user's own branch at the gate.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::world::{BOP, World, assert_has};

/// Commits a file to `branch`, which starts at `main` if it is new, and goes back to `main`.
fn work_on(world: &World, branch: &str, file: &str, text: &str) {
    world.sh(&format!("git switch -q {branch} 2> /dev/null || git switch -qc {branch}"));
    world.commit(file, text);
    world.git(&["switch", "-q", "main"]);
}

#[test]
fn a_branch_lands_alone_as_one_checked_commit_and_is_kept_whatever_its_name() {
    let world = World::new();
    world.card("finished", json!({}));
    world.ok(&["dispatcher", "--drain"]);
    world.card("waiting", json!({}));
    world.configure("gate.checks = ['test -f a -a -f b -a -f later']");
    work_on(&world, "job/mine", "a", "a");
    work_on(&world, "job/mine", "b", "b");
    world.commit("later", "");
    let head = world.git(&["rev-parse", "job/mine"]);

    assert_has(&world.ok(&["land", "job/mine"]), &["Landed as"]);
    assert_eq!(world.landed(), ["land-job-mine"]);
    assert_has(
        &world.git(&["log", "-1", "--format=%B"]),
        &["Write a\n\n- Write a\n- Write b\n\nPassed: test"],
    );
    assert_eq!((world.git(&["rev-parse", "job/mine"]), world.read("b")), (head, "b".into()));
    assert_eq!((world.state("finished"), world.state("waiting")), ("done", "pending"));
    assert_eq!(world.lines("runs"), ["finished"]);

    for (branch, cause) in [
        ("job/mine", "holds nothing that main lacks"),
        ("main", "is the target itself"),
        ("main~1", "no local branch"),
        ("job/finished", "is the branch of the job finished"),
    ] {
        assert_has(&world.fails(&["land", branch]), &[cause]);
    }
}

#[test]
fn a_branch_that_fails_goes_to_no_agent_and_lands_on_the_same_card_once_it_is_mended() {
    let world = World::new();
    world.configure("gate.checks = ['! grep -r wrong *']");
    work_on(&world, "mine", "a", "wrong");
    assert_has(&world.fails(&["land", "mine"]), &["a:wrong", "Not landed: the check", "bop land mine"]);
    assert_has(&world.ok(&["retry", "land-mine"]), &["at the gate"]);
    world.fails(&["run"]);

    work_on(&world, "mine", "a", "right");
    world.commit("a", "conflicting");
    let report: Value = serde_json::from_str(&world.bop(&["land", "mine", "--json"]).stdout).unwrap();
    assert_eq!(
        (&report["state"], &report["reason"]),
        (&json!("failed"), &json!("merge conflict with main in a"))
    );

    world.git(&["reset", "-q", "--hard", "HEAD^"]);
    world.ok(&["land", "mine", "-m", "Get it right", "--check", "grep right a"]);
    assert_has(&world.git(&["log", "-1", "--format=%B"]), &["Get it right\n", "grep right a"]);
    assert_eq!((world.landed(), world.lines("runs")), (vec!["land-mine".to_owned()], vec![]));
}

#[test]
fn beside_the_services_a_held_branch_says_why_and_later_commits_do_not_land_unasked() {
    let world = World::new();
    let _services = ["dispatcher", "merge-gate"].map(|service| world.start(&[service]));
    world.wait("the services to start", || world.repo.join(".cards/.state/target.json").exists());
    work_on(&world, "mine", "a", "a");
    world.write("a", "in the way");
    assert_has(&world.fails(&["land", "mine"]), &["Not landed", "bop kill land-mine"]);

    world.sh("git branch -f mine $(git commit-tree -p mine -m Unfinished mine^{tree}); rm a");
    world.wait("the hold", || world.reason("land-mine").contains("was handed in, but its branch is now at"));
    assert_eq!(world.json(&["land", "mine"])["landed_commit"], world.git(&["rev-parse", "main"]));
}

#[test]
fn an_interrupted_landing_waits_and_another_takes_over_the_gate() {
    let world = World::new();
    world.configure("gate.checks = ['test ! -f slow || { touch $SHARED/checking; sleep 600; }']");
    work_on(&world, "slow", "slow", "");
    work_on(&world, "quick", "quick", "");
    let slow = world.start(&["land", "slow"]);
    world.wait_for_signal("checking");
    let quick = world.start(&["land", "quick"]);
    world.wait_for("land-quick", "done");
    assert_eq!(slow.stop(Signal::INT).status.code(), Some(130));
    quick.finish().ok();
    assert_eq!((world.landed(), world.state("land-slow")), (vec!["land-quick".to_owned()], "done"));
}

#[test]
fn land_can_be_killed_at_every_step() {
    let crashes_at = |step: &usize| {
        let world = World::new();
        work_on(&world, "mine", "a", "a");
        let crash = format!("crash={step}*off->return");
        let ran = world.spawn(world.command(BOP).args(["land", "mine"]).env("FAILPOINTS", crash)).finish();
        let again = world.bop(&["land", "mine"]);
        assert!(again.status.success() || again.stderr.contains("holds nothing"), "{step}: {again:?}");
        assert_eq!((world.landed(), world.state("land-mine")), (vec!["land-mine".to_owned()], "merged"));
        assert_eq!(world.git(&["status", "--porcelain"]), "", "{step}");
        ran.status.code().is_none()
    };
    assert!((0..).take_while(crashes_at).count() > 20);
}

#[test]
fn a_landing_that_was_cut_short_is_not_taken_for_that_of_a_later_commit() {
    let crashes_at = |step: &usize| {
        let world = World::new();
        work_on(&world, "mine", "a", "a");
        let crash = format!("crash={step}*off->return");
        let ran = world.spawn(world.command(BOP).args(["land", "mine"]).env("FAILPOINTS", crash)).finish();
        world.sh("git worktree add -q ../mine mine; cd ../mine; echo b > b; git add b; git commit -qm More");
        world.ok(&["land", "mine"]);
        assert_eq!(world.git(&["ls-tree", "--name-only", "main"]), "README.md\na\nb", "{step}");
        ran.status.code().is_none()
    };
    assert!((0..).take_while(crashes_at).count() > 10);
}

#[test]
fn landing_a_failed_jobs_branch_closes_the_job_and_frees_its_dependants() {
    let world = World::new();
    world.agent("echo x > $BOP_JOB_ID.txt; reply 'VERDICT: FAIL'");
    world.card("a", json!({"stage_chain": ["implement", "qa"], "acceptance_criteria": ["test -e needed"]}));
    world.card("b", json!({"depends_on": ["a"]}));
    world.fails(&["run"]);
    assert_has(&world.fails(&["land", "job/a"]), &["test -e needed"]);
    world.commit("needed", "\n");
    world.ok(&["land", "job/a"]);
    assert_eq!(world.git(&["log", "-1", "--format=%s"]), "Do a.");
    assert_eq!(["a", "a-qa"].map(|id| world.state(id)), ["merged"; 2]);
    world.sh("git commit -q --amend --no-edit --date 2020-01-01T00:00:00Z");
    world.ok(&["run"]);
    assert_eq!(world.landed(), ["land-job-a", "a", "b"]);
}

#[test]
fn a_failed_job_that_only_named_your_branch_does_not_land_with_it() {
    let world = World::new();
    work_on(&world, "mine", "a", "a");
    world.agent("exit 1");
    world.card("tests", json!({"worktree_branch": "mine"}));
    world.fails(&["run"]);
    world.ok(&["land", "mine"]);
    assert_eq!((world.landed(), world.state("tests")), (vec!["land-mine".into()], "failed"));
}

/// A job `a` that has failed on its own criterion.
fn with_failed_job() -> World {
    let world = World::new();
    world.card("a", json!({"acceptance_criteria": ["test -e $SHARED/mended"]}));
    world.fails(&["run"]);
    world.fails(&["land", "job/a"]);
    world
}

#[test]
fn a_failed_jobs_criteria_and_holds_are_read_afresh_when_its_branch_is_landed() {
    let world = with_failed_job();
    let mut meta = world.meta("a");
    meta["acceptance_criteria"] = json!(["true"]);
    meta["conflicts"] = json!(["logo.bin"]);
    world.write(".cards/failed/a.jobcard/meta.json", &meta.to_string());
    assert_has(&world.fails(&["land", "job/a"]), &["needs approval", "logo.bin"]);
    world.ok(&["approve", "land-job-a"]);
    world.ok(&["land", "job/a"]);
    world.expect("a", "merged");
}

#[test]
fn a_job_that_is_retried_lands_once_whatever_becomes_of_the_card_that_was_to_land_it() {
    let world = with_failed_job();
    world.signal("mended");
    assert_eq!(world.ok(&["retry", "--all"]), "Retried 1 job.\n");
    world.ok(&["retry", "land-job-a"]);
    world.fails(&["run"]);
    assert_eq!(world.landed(), ["a"]);
    assert_has(&world.reason("land-job-a"), &["the job a has been retried"]);
}
