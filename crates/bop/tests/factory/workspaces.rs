//! What a workspace holds, and what is saved from it.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::json;

use crate::world::{BOP, World, assert_has, write_program};

fn dispatch(world: &World, id: &str) {
    world.card(id, json!({}));
    world.ok(&["dispatcher", "--drain"]);
}

fn files(world: &World, revision: &str) -> String {
    world.git(&["ls-tree", "-r", "--name-only", revision]).replace('\n', " ")
}

/// The content of `file` in each commit that was set aside with it.
fn set_aside(world: &World, file: &str) -> String {
    world.sh(&format!(
        "for ref in $(git for-each-ref --format='%(refname)' refs/bop); do git show $ref:{file} || :; done | sort"
    ))
}

#[test]
fn uncommitted_edits_and_new_files_are_saved_and_land() {
    let world = World::new();
    world.implementer("echo edit > README.md; echo new > new");
    dispatch(&world, "a");
    assert_eq!(world.git(&["show", "job/a:README.md", "job/a:new"]), "edit\nnew");
    world.ok(&["merge-gate", "--drain"]);
    assert_eq!(world.sh("cat README.md new"), "edit\nnew");
}

#[test]
fn the_work_of_failed_runs_outlives_their_workspaces() {
    let world = World::new();
    world.agent("echo $BOP_JOB_ID > work; [ $BOP_JOB_ID = a ] || { git checkout -q --detach; git add .; git commit -qm w; }; exit 1");
    for id in ["a", "b"] {
        dispatch(&world, id);
        world.expect(id, "failed");
    }
    world.sh("rm -rf ~/.cache; git gc -q --prune=now");
    assert_eq!(world.git(&["show", "job/a:work", "job/b:work"]), "a\nb");
}

#[test]
fn each_agent_has_a_stash_of_its_own() {
    let world = World::new();
    world.sh("echo mine > README.md; git stash -q");
    let stash = world.git(&["rev-parse", "stash"]);
    world.implementer(
        r#"echo $BOP_JOB_ID > README.md; git stash -q; touch "$SHARED/$BOP_JOB_ID"; await a; await b; git stash pop"#,
    );
    world.card("a", json!({}));
    dispatch(&world, "b");
    assert_eq!(world.git(&["show", "job/a:README.md", "job/b:README.md"]), "a\nb");
    assert_eq!(world.git(&["stash", "list", "--format=%H"]), stash);
}

#[test]
fn other_branches_and_every_stash_of_the_agents_are_set_aside_by_name() {
    let world = World::new();
    world.implementer(
        "git switch -qc side; echo branch > idea; git add .; git commit -qm idea; git switch -q job/a
         for n in 1 2; do echo stash$n > idea; git add .; git stash -q; done; git checkout -q --orphan unborn; echo x > work",
    );
    dispatch(&world, "a");
    assert_eq!(files(&world, "job/a"), "README.md work");
    assert_eq!(set_aside(&world, "idea"), "branch\nstash1\nstash2");
    assert_has(&world.ok(&["logs", "a"]), &["refs/bop/saved/"]);
}

#[test]
fn a_lock_that_a_killed_agent_left_is_cleared_and_logged() {
    let world = World::new();
    world.agent("echo work > work; touch .git/index.lock; kill -9 $$");
    dispatch(&world, "a");
    assert_eq!(files(&world, "job/a"), "README.md work");
    assert_has(&world.ok(&["logs", "a"]), &["index.lock"]);
    world.agent("git add . && git commit -q --allow-empty -m more");
    world.ok(&["retry", "a"]);
    world.ok(&["run"]);
    world.expect("a", "merged");
}

#[test]
fn files_land_whatever_the_agent_did_to_its_repository() {
    for harm in [
        "rm -rf .git",
        "rm -rf .git; git init -q; git add .; git commit -qm fresh",
        "git add .; git commit -qm work; rm -rf .git/objects/??",
        "echo nonsense > .git/HEAD",
        "rm .git/HEAD; mkfifo .git/HEAD",
        "git add .; git commit -qm work; for object in .git/objects/??/*; do rm -f $object; : > $object; done",
        "git add .; git commit -qm work; set .git/objects/??/*; cp -f $1 $2",
        "git add .; git commit -qm work; git repack -qdl; for pack in .git/objects/pack/*.pack; do
            head -c 40 $pack > $TMPDIR/cut; mv -f $TMPDIR/cut $pack; done",
        "git init -q sub; git -C sub add .; git -C sub commit -qm sub; git add .; git commit -qm pointer",
        "git init -q sub; git -C sub add .; git -C sub commit -qm sub; git add .; git commit -qm pointer; rm -rf sub/.git",
    ] {
        let world = World::new();
        world.implementer(&format!("mkdir sub; echo work > sub/work; {harm}"));
        world.card("a", json!({}));
        world.ok(&["run"]);
        assert_eq!(files(&world, "main"), "README.md sub/work", "{harm}");
        world.git(&["fsck", "--no-dangling"]);
    }
}

#[test]
fn a_damaged_ref_of_the_agents_costs_none_of_its_other_commits() {
    let world = World::new();
    world.implementer(
        "echo stashed > stashed; git stash -qu; echo work > work; git add .; git commit -qm 'its own'
        : > .git/refs/heads/empty; git rev-parse HEAD | tr 0-9 1-90 > .git/refs/heads/dangling",
    );
    dispatch(&world, "a");
    assert_eq!(world.git(&["log", "-1", "--format=%s", "job/a"]), "its own");
    assert_eq!(
        world.sh("git show $(git for-each-ref --format='%(refname)' refs/bop/saved)^3:stashed"),
        "stashed"
    );
}

#[test]
fn a_tree_with_one_name_twice_hides_no_change_from_the_gate() {
    let world = World::new();
    world.commit("ci/check", "strict\n");
    world.configure("gate.protected = ['ci']");
    world.git(&["branch", "twice"]);
    world.sh(
        r#"hidden=$(printf '100644 blob %s\textra\n' $(echo x | git hash-object -w --stdin) | git mktree)
        tree=$({ printf '040000 tree %s\tci\n' $hidden; git ls-tree main; } | git mktree)
        git update-ref refs/heads/twice $(git commit-tree -p main -m twice $tree)"#,
    );
    world.card("a", json!({ "worktree_branch": "twice" }));
    world.sh("mkdir -p .cards/done; mv .cards/pending/a.jobcard .cards/done/");
    world.ok(&["run"]);
    assert_has(&world.reason("a"), &["a name twice"]);
}

#[test]
fn a_broken_ref_stops_only_its_own_job_even_if_bops_own_folder_is_gone() {
    let world = World::new();
    ["a", "b"].iter().for_each(|id| dispatch(&world, id));
    let gate = format!("'{BOP}' merge-gate --drain --cards-dir '{}/.cards'", world.repo.display());
    world.sh(&format!(": > .git/refs/heads/job/a; mkdir gone; cd gone; rmdir ../gone; {gate}"));
    world.expect("b", "merged");
    assert_has(&world.reason("a"), &["job/a is gone"]);
}

#[test]
fn a_change_of_mode_is_saved_where_the_users_checkout_ignores_modes() {
    let world = World::new();
    world.git(&["config", "core.fileMode", "false"]);
    world.implementer("chmod +x README.md");
    dispatch(&world, "a");
    assert_has(&world.git(&["ls-tree", "job/a"]), &["100755"]);
}

#[test]
fn included_files_and_set_up_reach_agent_and_checks_and_never_land() {
    let world = World::new();
    world.commit(".gitignore", ".env\nnode_modules/\n");
    world.commit(".worktreeinclude", ".env\nconfig/*.key\n");
    world.write(".env", "secret\n");
    world.write("config/local.key", "key\n");
    world.signal("package");
    let ready = "grep secret .env && test -f config/local.key -a -f node_modules/package -a -f generated";
    world.configure(&format!(
        r#"workspace.setup = ['ln -s "$SHARED" node_modules', 'echo x > generated', 'git init -q cloned; touch cloned/file']
           gate.checks = ['{ready}']"#
    ));
    let ways =
        [("a", ":"), ("b", "git add -A; git commit -qm b"), ("c", "git add -f .env; git commit -qm c")];
    for (id, then) in ways {
        world.implementer(&format!("{ready} && echo work > {id} && {{ {then}; }}"));
        world.card(id, json!({}));
        world.ok(&["run"]);
    }
    assert_eq!(files(&world, "main"), ".gitignore .worktreeinclude README.md a b c");
    assert_eq!(world.git(&["log", "--format=%H", "main", "--", ".env"]), "");
}

#[test]
fn kept_folders_stay_and_nothing_else_of_the_last_card_does() {
    let world = World::new();
    world.commit(".gitignore", "node_modules/\ndist/\n");
    world.commit("src/lib", "lib\n");
    world.implementer(
        r#"mkdir -p target web/node_modules dist src/target empty; git init -q src; mkfifo pipe; ln -s src .venv
           touch target/cache web/node_modules/package dist/stale src/target/code untracked "$TMPDIR/left""#,
    );
    dispatch(&world, "a");
    assert_eq!(files(&world, "job/a"), ".gitignore README.md src/lib src/target/code untracked");
    world.implementer(
        r#"test ! -e "$TMPDIR/left" && find . -path ./.git -prune -o -print | sort > "$SHARED/seen""#,
    );
    dispatch(&world, "b");
    assert_eq!(
        world.lines("seen").join(" "),
        ". ./.gitignore ./README.md ./src ./src/lib ./target ./target/cache ./web ./web/node_modules ./web/node_modules/package"
    );
}

#[test]
fn stale_build_output_passes_no_broken_code() {
    let world = World::new();
    world.commit(".gitignore", "dist/\n");
    world.commit("source", "good\n");
    world.configure("gate.checks = ['mkdir -p dist; cp source dist/app; grep good dist/app']");
    world.card("a", json!({}));
    world.ok(&["run"]);
    world.implementer("mkdir dist; mv source dist/app");
    world.card("b", json!({}));
    world.fails(&["run"]);
    assert_eq!(world.landed(), ["a"]);
}

#[test]
fn a_folder_of_the_checkout_on_path_means_the_workspaces_own() {
    let mut world = World::new();
    world.sh("mkdir tools; ln -s repo ../alias");
    write_program(&world.repo.join("tools/verify"), "#!/bin/sh\n");
    world.sh("git add .; git commit -qm tools");
    world.set_env("PATH", world.sh("echo \"$(dirname \"$PWD\")/alias/tools:$PATH\""));
    world.configure("gate.checks = ['verify']");
    world.implementer("echo 'exit 1' >> tools/verify");
    world.card("a", json!({}));
    world.fails(&["run"]);
    assert_has(&world.reason("a"), &["the check `verify`"]);
}

#[test]
fn git_settings_that_an_agent_writes_are_never_acted_on() {
    let world = World::new();
    world.sh("git init -q ../lib; cd ../lib; echo lib > file; git add .; git commit -qm lib");
    world.sh("git -c protocol.file.allow=always submodule -q add ../lib lib; git commit -qm submodule");
    let marker = world.bin().join("marker");
    write_program(&marker, "#!/bin/sh\necho \"$0 $*\" >> \"$SHARED/ran\"; cat\n");
    world.configure("max_workers = 1\ngate.checks = ['true']");
    world.implementer(&format!(
        r#"set -e; mkdir $BOP_JOB_ID; git init -q $BOP_JOB_ID
        for repository in $BOP_JOB_ID lib .; do (
            cd $repository; echo one > own-$BOP_JOB_ID; git add own-$BOP_JOB_ID; git commit -qm one
            echo two > own-$BOP_JOB_ID; echo '* filter=own diff=own merge=own' > .gitattributes
            mkdir -p .git/hooks
            for hook in pre-commit post-commit post-checkout post-index-change reference-transaction; do
                cp {0} .git/hooks/$hook
            done
            for key in core.fsmonitor filter.own.clean filter.own.smudge diff.own.textconv merge.own.driver \
                core.alternateRefsCommand uploadpack.packObjectsHook core.pager; do git config $key {0}; done
        ) done"#,
        marker.display()
    ));
    for id in ["a", "b"] {
        world.card(id, json!({ "stage_chain": ["implement", "qa"] }));
        world.ok(&["run"]);
    }
    assert_eq!(world.sh("cat own-b b/own-b"), "two\ntwo");
    assert_eq!(world.lines("ran"), [""; 0]);
}

/// `survey` prints each file's path, kind and content, and `clear` makes room at a path.
const TOOLS: &str = r#"
survey() {
    find . -name .git -prune -o ! -type d -print | sort | while read -r file; do
        if [ -L "$file" ]; then echo "$file -> $(readlink "$file")"
        else echo "$file $(ls -l "$file" | cut -c4) $(cat "$file")"; fi
    done
}
clear() { above=$(dirname "$1"); [ -d "$above" -a ! -L "$above" ] || { rm -f "$above"; mkdir "$above"; }; rm -rf "$1"; }
"#;

fn operation() -> impl Strategy<Value = String> {
    let on_path = prop::sample::select(vec![
        "clear $p; echo $n > $p",
        "[ ! -f $p -o -L $p ] || echo $n > $p",
        "clear $p",
        "[ ! -f $p -o -L $p ] || chmod +x $p",
        "[ ! -f $p -o -L $p ] || chmod 444 $p",
        "clear $p; ln -s e $p",
        "clear $p; ln -s nowhere $p",
        "clear $p; mkdir $p; echo $n > $p/x",
        "clear $p; git init -q $p; echo $n > $p/y",
        "clear $p; git init -q $p; echo $n > $p/x; git -C $p add .; git -C $p commit -qm $n",
        "git rm -rq --cached $p",
    ]);
    let on_repository = prop::sample::select(vec![
        "git add -A",
        "git add -A; git commit -qm $n",
        "git commit -qam $n",
        "git commit -qa --amend -m $n",
        "git checkout -q --detach",
        "git stash -qu",
        "git stash pop",
        "git checkout -qb branch$n",
        "git checkout -q main",
        "git reset -q --hard HEAD~",
        "rm -rf .git",
        "git init -q",
    ]);
    let path = prop::sample::select(vec!["a", "b", "d", "d/x", "d/y", "a/x"]);
    (prop_oneof![on_path, on_repository], path, 0..10)
        .prop_map(|(step, path, n)| format!("p={path} n={n}; {step}"))
}

proptest! {
    #![proptest_config(Config { cases: 24, max_shrink_iters: 40, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn whatever_an_agent_does_is_saved_exactly_and_the_next_workspace_is_exact(
        steps in prop::collection::vec(operation(), 1..20),
    ) {
        let world = World::new();
        world.sh("mkdir d e; for file in a d/x e/x; do echo 0 > $file; done; git add .; git commit -qm files");
        let survey_of = |commit: &str| {
            world.sh(&format!("{TOOLS} tree=$(mktemp -d ~/tree.XXXXXX); git archive {commit} | tar -xC $tree; cd $tree; survey"))
        };
        world.agent(&format!("{TOOLS}{}\necho done > last; survey > \"$SHARED/left\"", steps.join("\n")));
        dispatch(&world, "a");
        let left = world.lines("left").join("\n");
        if steps.iter().any(|step| step.ends_with("main") || step.ends_with("HEAD~")) {
            // After going back, its files may have been merged with its branch, or set aside.
            let kept = world.git(&["rev-list", "job/a", "--glob=refs/bop/saved"]);
            prop_assert!(kept.lines().any(|commit| survey_of(commit) == left));
        } else {
            world.expect("a", "done");
            prop_assert_eq!(survey_of("job/a"), left);
        }

        world.agent(&format!(
            r#"{TOOLS} {{ survey; git status --porcelain; git stash list; find . -mindepth 2 -name .git; }} > "$SHARED/found""#
        ));
        dispatch(&world, "b");
        prop_assert_eq!(survey_of("main"), world.lines("found").join("\n"));
    }
}

#[test]
fn what_lands_is_the_agents_change_whatever_it_did_with_its_own_git() {
    let renamed = "README.md docs/b new src/a";
    let added = "README.md docs/b last src/a work";
    for (script, expected) in [
        ("git mv last new; git commit -q --amend --no-edit", renamed),
        ("git reset -q --soft HEAD~2; echo x > work; git add .; git commit -qm again", added),
        ("git checkout -q --detach; git mv last new; git commit -q --amend --no-edit", renamed),
        (
            "echo x > work; git add .; git commit -qm work; GIT_SEQUENCE_EDITOR='perl -pi -e s/^pick/edit/' git rebase -fi HEAD~3",
            added,
        ),
        ("git sparse-checkout set docs; echo x > work", added),
        (
            "git sparse-checkout set --sparse-index docs; echo x > work; git add work; git commit -qm work",
            added,
        ),
        ("git sparse-checkout set docs; rm docs/b", "README.md last src/a"),
        ("git worktree add -q .trees/x -b x; echo idea > .trees/x/idea; echo x > work", added),
        ("git worktree add -q x; echo x > work; git add .; git commit -qm all", added),
        ("echo x > work; git add .; git commit -qm work; git checkout -q main", added),
        ("echo x > work; git add .; git commit -qm work; git checkout -q HEAD~3", added),
    ] {
        let world = World::new();
        ["docs/b", "src/a", "last"].iter().for_each(|file| world.commit(file, file));
        world.implementer(&format!("set -e; {script}"));
        world.card("a", json!({}));
        world.ok(&["run"]);
        assert_eq!(files(&world, "main"), expected, "{script}");
        if script.contains("idea") {
            assert_eq!(set_aside(&world, ".trees/x/idea"), "idea");
        }
    }
}

#[test]
fn a_run_that_ends_where_its_meaning_is_unclear_fails_and_keeps_its_files() {
    for (script, reason) in [
        (
            "git reset -q --hard HEAD^; echo last > idea; git add .; git commit -qm idea",
            "would undo the target's theirs",
        ),
        (
            "git switch -qc other HEAD^; echo last > idea; git add .; git commit -qm idea",
            "would undo the target's theirs",
        ),
        (
            "echo first > idea; git add .; git commit -qm idea; git switch -qc other main; echo last > idea",
            "conflicts in idea",
        ),
    ] {
        let world = World::new();
        world.commit("theirs", "");
        world.implementer(script);
        world.card("a", json!({}));
        world.fails(&["run"]);
        assert_has(&world.reason("a"), &[reason, "refs/bop/saved/"]);
        assert_eq!(set_aside(&world, "idea"), "last");
        assert_has(&files(&world, "job/a"), &["theirs"]);
    }
}

#[test]
fn a_run_that_is_cut_off_away_from_its_branch_leaves_the_next_all_the_work_so_far() {
    let world = World::new();
    world.provider(
        "limited",
        "echo x > feature; git add .; git commit -qm feature; git checkout -q main; echo x > notes; exit 75",
    );
    world.card("a", json!({"provider_chain": ["limited", "agent"]}));
    world.ok(&["run"]);
    assert_eq!(files(&world, "main"), "README.md a.txt feature notes");
}

#[test]
fn a_stage_whose_only_work_was_set_aside_says_where_that_is() {
    let world = World::new();
    world.agent("echo x > idea; git stash -qu");
    world.card("a", json!({}));
    world.fails(&["run"]);
    assert_has(&world.reason("a"), &["no changes", "refs/bop/saved/"]);
}

#[test]
fn mavens_target_is_not_kept_as_tests_would_find_deleted_resources_there() {
    let world = World::new();
    world.commit(".gitignore", "target/\n");
    world.commit("app/pom.xml", "\n");
    world.commit("app/resource", "\n");
    world.configure(
        "gate.checks = ['mkdir -p app/target; cp app/re* app/target; test -e app/target/resource']",
    );
    world.implementer("if [ $BOP_JOB_ID = b ]; then mv app/resource app/renamed; else echo x > x; fi");
    world.card("a", json!({}));
    world.card("b", json!({"depends_on": ["a"]}));
    world.fails(&["run"]);
    assert_eq!((world.state("a"), world.state("b")), ("merged", "failed"));
}

#[test]
fn pythons_caches_never_land_and_a_virtualenv_or_a_huge_file_needs_approval() {
    let world = World::new();
    world.implementer(
        r#"mkdir -p src/__pycache__; echo $BOP_JOB_ID | tee src/__pycache__/a.pyc > $BOP_JOB_ID.py
        case $BOP_JOB_ID in
        commits) git add .; git commit -qm All ;;
        venv) mkdir env; echo home > env/pyvenv.cfg ;;
        huge) dd if=/dev/zero of=dump bs=1048576 count=101 ;;
        esac"#,
    );
    for id in ["leaves", "commits", "venv", "huge"] {
        world.card(id, json!({}));
    }
    world.ok(&["run"]);
    assert_eq!(files(&world, "main"), "README.md commits.py leaves.py");
    assert_has(&world.reason("venv"), &["needs approval", "env/pyvenv.cfg"]);
    assert_has(&world.reason("huge"), &["needs approval", "over 100 MiB: dump"]);
}

#[test]
fn a_file_that_the_agent_untracks_and_ignores_leaves_the_target_although_it_commits_nothing() {
    let world = World::new();
    world.commit("settings.local", "mine\n");
    world.commit("unstaged", "stays\n");
    world.implementer("git rm -q --cached settings.local unstaged; echo settings.local > .gitignore");
    dispatch(&world, "a");
    assert_eq!(files(&world, "job/a"), ".gitignore README.md unstaged");
}
