//! A landing and the user's own checkout.

use serde_json::json;

use crate::world::{World, assert_has};

/// Takes the card `a` as far as it goes.
fn run_card(world: &World) {
    world.card("a", json!({}));
    world.ok(&["dispatcher", "--drain"]);
    gate(world);
}

fn gate(world: &World) {
    world.ok(&["merge-gate", "--drain"]);
}

#[track_caller]
fn assert_waits(world: &World, why: &[&str]) {
    world.expect("a", "done");
    assert_has(&world.reason("a"), why);
    assert!(world.landed_on("main").is_empty());
}

#[test]
fn a_clean_checkout_gets_the_landed_files_and_stays_clean() {
    let world = World::new();
    run_card(&world);
    assert_eq!(world.read("a.txt"), "a\n");
    assert_eq!(world.git(&["status", "--porcelain"]), "");
}

#[test]
fn staged_unstaged_and_untracked_files_stay_as_they_are() {
    let world = World::new();
    world.commit("staged", "old\n");
    world.sh(
        "echo one > staged; git add staged; echo two >> staged; echo edit >> README.md; echo new > untracked",
    );
    let state = "git status --porcelain; git diff; git diff --cached; cat untracked";
    let before = world.sh(state);
    run_card(&world);
    assert_eq!(world.landed(), ["a"]);
    assert_eq!(world.sh(state), before);
}

#[test]
fn a_job_waits_for_an_edit_to_the_same_file_even_one_that_git_status_hides() {
    for flag in ["--no-assume-unchanged", "--assume-unchanged", "--skip-worktree"] {
        let world = World::new();
        world.implementer("echo theirs > README.md");
        world.git(&["update-index", flag, "README.md"]);
        world.write("README.md", "my own edit\n");
        run_card(&world);
        assert_waits(&world, &["README.md", world.repo.to_str().unwrap()]);
        assert_eq!(world.read("README.md"), "my own edit\n");
        world
            .sh("for flag in assume-unchanged skip-worktree; do git update-index --no-$flag README.md; done");
        world.write("README.md", "# Demo\n");
        gate(&world);
        assert_eq!(world.read("README.md"), "theirs\n", "{flag}");
    }
}

#[test]
fn a_job_waits_for_an_untracked_or_ignored_file_in_its_way() {
    let ways = [("x", "x"), ("x", "x/y/z"), ("x/y/z", "x"), ("x/y", "x/y")];
    for ((mine, theirs), ignored) in ways.into_iter().zip([false, true, true, true]) {
        let world = World::new();
        world.implementer(&format!(
            "mkdir -p $(dirname {theirs}); echo theirs > {theirs}; git add -f x; git commit -qm x"
        ));
        if ignored {
            world.commit(".gitignore", "x\n");
        }
        world.write(mine, "mine\n");
        run_card(&world);
        assert_waits(&world, &[&format!(": {mine};")]);
        assert_eq!(world.read(mine), "mine\n");
        world.sh("rm -r x");
        gate(&world);
        assert_eq!(world.read(theirs), "theirs\n");
    }
}

#[test]
fn an_ignored_file_outlives_the_folder_that_a_job_removes_or_replaces() {
    for (script, state) in [("rm -r docs", "merged"), ("rm -r docs; echo file > docs", "done")] {
        let world = World::new();
        world.commit(".gitignore", "*.log\n");
        world.commit("docs/page", "page\n");
        world.write("docs/mine.log", "mine\n");
        world.implementer(script);
        run_card(&world);
        world.expect("a", state);
        assert_eq!(world.read("docs/mine.log"), "mine\n");
    }
}

#[test]
fn the_target_advances_while_another_branch_is_checked_out() {
    let world = World::new();
    world.configure("target_branch = 'main'");
    world.sh("git switch -qc spike; echo mine > staged; git add staged");
    run_card(&world);
    assert_eq!(world.git(&["ls-tree", "--name-only", "main"]), "README.md\na.txt");
    assert_eq!(world.git(&["status", "--porcelain", "--branch"]), "## spike\nA  staged");
}

#[test]
fn the_users_index_lock_is_waited_for_and_never_deleted() {
    let world = World::new();
    world.write(".git/index.lock", "mine");
    run_card(&world);
    assert_waits(&world, &[".git/index.lock"]);
    assert_eq!(world.read(".git/index.lock"), "mine");
    world.sh("rm .git/index.lock");
    gate(&world);
    assert_eq!(world.landed(), ["a"]);
}

#[test]
fn a_job_waits_while_the_target_is_being_rebased() {
    for backend in ["--merge", "--apply"] {
        let world = World::new();
        world.configure("target_branch = 'main'");
        world.git(&["branch", "side"]);
        world.commit("README.md", "main\n");
        world.sh("git switch -q side; echo side > README.md; git commit -qam side; git switch -q main");
        world.sh(&format!("! git rebase {backend} side"));
        run_card(&world);
        assert_waits(&world, &["rebase"]);
        world.git(&["rebase", "--abort"]);
        gate(&world);
        assert_eq!(world.landed(), ["a"]);
    }
}

#[test]
fn a_rebase_that_starts_during_the_checks_holds_the_landing() {
    let world = World::new();
    world.commit("second", "2\n");
    world.configure(
        r#"gate.checks = ['touch "$SHARED/checking"; until [ -e "$SHARED/go" ]; do sleep 0.02; done']"#,
    );
    world.card("a", json!({}));
    world.ok(&["dispatcher", "--drain"]);
    let checking = world.start(&["merge-gate", "--drain"]);
    world.wait_for_signal("checking");
    world.sh("! git rebase --exec false HEAD~");
    world.signal("go");
    checking.finish().ok();
    assert_waits(&world, &["rebase"]);
}

#[test]
fn a_target_that_is_checked_out_in_another_worktree_is_updated_there() {
    let world = World::new();
    world.configure("target_branch = 'main'");
    world.sh("git switch -qc spike; git worktree add -q ../other main; echo mine > ../other/a.txt");
    run_card(&world);
    assert_waits(&world, &["other", "a.txt"]);
    world.sh("rm ../other/a.txt");
    gate(&world);
    assert_eq!(world.sh("cd ../other; git status --porcelain; cat a.txt"), "a");
    assert!(!world.repo.join("a.txt").exists());
}

#[test]
fn a_board_in_a_linked_worktree_lands_in_the_main_one() {
    let mut world = World::new();
    world.sh("rm -r .cards; git worktree add -qb spike ../linked");
    world.repo.set_file_name("linked");
    world.init();
    world.configure("target_branch = 'main'");
    run_card(&world);
    assert_eq!(world.sh("cd ../repo; git status --porcelain; cat a.txt"), "a");
    world.configure("target_branch = 'spike'");
    world.card("b", json!({}));
    world.ok(&["run"]);
    assert_eq!(world.sh("git status --porcelain; cat b.txt"), "b");
}

#[test]
fn a_sparse_checkout_stays_sparse_while_agents_and_checks_see_everything() {
    for index in ["--no-sparse-index", "--sparse-index"] {
        let world = World::new();
        world.commit("in/file", "in\n");
        world.commit("out/file", "out\n");
        world.git(&["sparse-checkout", "set", "--cone", index, "in"]);
        world.configure("gate.checks = ['test -f out/file']");
        world.implementer("cat out/file >> in/file && cp out/file out/new && echo more >> out/file");
        run_card(&world);
        assert_eq!(world.read("in/file"), "in\nout\n");
        assert_eq!(world.git(&["show", "main:out/new", "main:out/file"]), "out\nout\nmore");
        assert!(!world.repo.join("out").exists());
        assert_eq!(world.git(&["status", "--porcelain"]), "");
    }
}

#[test]
fn an_edit_that_git_status_hides_holds_only_the_job_that_it_concerns() {
    let world = World::new();
    world.implementer("if [ $BOP_JOB_ID = b ]; then echo theirs > README.md; else echo x > $BOP_JOB_ID; fi");
    world.git(&["update-index", "--skip-worktree", "README.md"]);
    world.write("README.md", "my own edit\n");
    for id in ["a", "b", "c"] {
        world.card(id, json!({}));
    }
    world.ok(&["dispatcher", "--drain"]);
    gate(&world);
    assert_eq!(["a", "b", "c"].map(|id| world.state(id)), ["merged", "done", "merged"]);
    assert_has(&world.reason("b"), &["README.md"]);
}
