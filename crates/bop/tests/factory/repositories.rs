//! Repositories as people have them: their shapes, settings and names.

use serde_json::json;

use crate::world::{BOP, World, assert_has, write_program};

fn land(world: &World, id: &str) {
    world.card(id, json!({}));
    world.ok(&["run"]);
    world.expect(id, "merged");
}

/// An agent that uses its own git, and leaves something uncommitted too.
const COMMITTER: &str =
    "set -e; git log --oneline; echo 1 > one; git add one; git commit -qm one; echo 2 > two";

#[test]
fn any_default_branch_is_the_target() {
    for branch in ["trunk", "master", "release/2.x"] {
        let world = World::in_folder("repo", branch);
        land(&world, "a");
        assert_eq!(world.landed_on(branch), ["a"]);
        assert_eq!(world.git(&["branch", "--format=%(refname:short)"]), branch);
    }
}

#[test]
fn a_sha256_repository_works() {
    let world = World::empty("repo");
    world.git(&["init", "-qb", "main", "--object-format=sha256"]);
    world.commit("README.md", "# Demo\n");
    world.init();
    world.implementer(COMMITTER);
    land(&world, "a");
    assert_eq!(world.sh("git fsck --no-dangling; cat one two"), "1\n2");
}

#[test]
fn a_shallow_clone_works() {
    let mut world = World::new();
    world.commit("second", "2\n");
    world.sh(r#"git clone -q --depth 1 "file://$PWD" ../shallow"#);
    world.repo.set_file_name("shallow");
    world.init();
    world.implementer(COMMITTER);
    land(&world, "a");
    assert_eq!(world.sh("git fsck --no-dangling; git rev-list --count main; cat one two"), "2\n1\n2");
}

#[test]
fn packed_and_symbolic_refs_are_read_and_an_agents_packed_commits_are_kept() {
    let world = World::new();
    world.sh("git symbolic-ref refs/heads/alias refs/heads/theirs; git branch theirs; git gc -q");
    world.implementer("echo 1 > one; git add one; git commit -qm 'its own'; git gc -q; exit 1");
    world.card("a", json!({ "worktree_branch": "alias" }));
    world.fails(&["run"]);
    assert_eq!(world.sh("git fsck --no-dangling; git log --format=%s main..theirs"), "its own");
}

#[test]
fn what_bop_writes_to_a_shared_repository_is_shared() {
    let world = World::empty("repo");
    world.git(&["init", "-qb", "main", "--shared=group"]);
    world.commit("README.md", "# Demo\n");
    world.init();
    world.implementer(COMMITTER);
    world.card("a", json!({}));
    world.sh(&format!("umask 077; '{BOP}' run"));
    world.expect("a", "merged");
    assert_eq!(world.sh("find .git/objects -type d ! -perm -070 -o -type f ! -perm -040"), "");
}

fn with_submodule() -> World {
    let world = World::new();
    world.sh("git init -qb main ../lib; cd ../lib; echo recorded > file; git add .; git commit -qm lib");
    world.sh("git -c protocol.file.allow=always submodule -q add ../lib deps/lib; git commit -qm submodule");
    world
}

#[test]
fn agents_and_checks_see_a_submodule_at_its_recorded_commit() {
    let world = with_submodule();
    world.sh("cd deps/lib; echo later > file; git commit -qam later");
    world.configure("max_workers = 1\ngate.checks = ['grep recorded deps/lib/file']");
    world.implementer("cat deps/lib/* > $BOP_JOB_ID.txt; echo edit > deps/lib/file; echo new > deps/lib/new");
    for id in ["a", "b"] {
        land(&world, id);
        assert_eq!(world.read(format!("{id}.txt")), "recorded\n");
    }
    assert_eq!(world.read("deps/lib/file"), "later\n");
    let saved = "cd deps/lib; git show $(git for-each-ref --count=1 --format='%(refname)' refs/bop):new";
    assert_eq!(world.sh(saved), "new");
}

#[test]
fn a_submodule_that_cannot_be_filled_stops_the_card_before_its_agent() {
    let world = with_submodule();
    world.git(&["submodule", "-q", "deinit", "--all"]);
    world.card("a", json!({}));
    world.fails(&["run"]);
    assert_has(&world.reason("a"), &["deps/lib", "git submodule update"]);
    assert!(world.lines("runs").is_empty());
    world.git(&["config", "submodule.deps/lib.active", "false"]);
    world.ok(&["retry", "a"]);
    world.ok(&["run"]);
    world.expect("a", "merged");
}

#[test]
fn a_link_in_place_of_a_submodule_leads_bop_to_no_other_repository() {
    let world = with_submodule();
    let config = world.read("../lib/.git/config");
    world.implementer(r#"rm -rf deps; ln -s "$SHARED/.." deps"#);
    world.card("a", json!({}));
    world.ok(&["dispatcher", "--drain"]);
    world.expect("a", "done");
    assert_eq!(world.read("../lib/.git/config"), config);
}

#[test]
fn a_file_does_not_replace_a_submodule_that_holds_the_users_work() {
    let world = with_submodule();
    world.write("deps/lib/mine", "mine\n");
    world.implementer("rm -rf deps/lib .gitmodules; echo file > deps/lib");
    world.card("a", json!({}));
    world.bop(&["run"]);
    assert_eq!(world.read("deps/lib/mine"), "mine\n");
    assert_has(&world.reason("a"), &["overwrite", "deps/lib"]);
}

#[test]
fn a_missing_filter_program_is_named_and_a_retry_works_once_it_is_there() {
    let world = World::new();
    world.commit("big.bin", "big\n");
    world.commit(".gitattributes", "*.bin filter=big\n");
    world.sh("for way in clean smudge; do git config filter.big.$way big-files; done; git config filter.big.required true");
    world.card("a", json!({}));
    world.ok(&["dispatcher", "--drain"]);
    assert_has(&world.reason("a"), &["big-files"]);
    assert!(world.lines("runs").is_empty());
    assert_eq!(world.sh("find ~/.cache -name README.md"), "");
    write_program(&world.bin().join("big-files"), "#!/bin/sh\nexec cat\n");
    world.ok(&["retry", "a"]);
    world.ok(&["run"]);
    world.expect("a", "merged");
}

#[test]
fn the_users_hooks_do_not_run_and_init_says_so() {
    for folder in [".git/hooks", ".hooks"] {
        let world = World::new();
        world.commit(".gitignore", ".hooks\n");
        world.sh(&format!("mkdir -p {folder}; git config core.hooksPath {folder}; rm -r .cards"));
        for hook in [
            "pre-commit",
            "commit-msg",
            "post-checkout",
            "post-merge",
            "reference-transaction",
            "post-index-change",
        ] {
            write_program(
                &world.repo.join(folder).join(hook),
                "#!/bin/sh\necho \"$0\" >> \"$SHARED/hooks\"; exit 1\n",
            );
        }
        assert_has(&world.ok(&["init"]), &["git hooks", "not run"]);
        world.init();
        world.implementer(COMMITTER);
        land(&world, "a");
        assert_eq!(world.lines("hooks"), [""; 0]);
    }
}

#[test]
fn a_missing_signer_keeps_the_work_and_lands_nothing_unsigned() {
    let world = World::new();
    world.sh("git config commit.gpgsign true; git config gpg.program no-such-signer");
    world.card("a", json!({}));
    world.bop(&["run"]);
    assert_has(&world.reason("a"), &["signing", "no-such-signer", "its branch"]);
    assert_eq!(world.git(&["show", "job/a:a.txt"]), "a");
    assert!(world.landed().is_empty());
}

#[test]
fn a_signer_that_hangs_is_given_up_on() {
    let world = World::new();
    write_program(
        &world.bin().join("signer"),
        "#!/bin/sh\necho asked >> \"$SHARED/asked\"; exec sleep 1000\n",
    );
    world.sh("git config commit.gpgsign true; git config gpg.program signer");
    world.card("a", json!({}));
    world.card("b", json!({}));
    world.ok(&["dispatcher", "--drain"]);
    world.ok(&["merge-gate", "--drain"]);
    for id in ["a", "b"] {
        assert_has(&world.reason(id), &["signing"]);
        assert_eq!(world.git(&["show", &format!("job/{id}:{id}.txt")]), id);
    }
    assert_eq!(world.lines("asked").len(), 1);
    assert!(world.landed().is_empty());
}

#[test]
fn commits_bear_the_users_identity_or_else_bops_own() {
    let world = World::new();
    let last = || world.git(&["log", "-1", "--format=%an %ae %cn %ce"]);
    land(&world, "a");
    assert_eq!(last(), "Tester tester@example.com Tester tester@example.com");
    world.sh("rm ~/.gitconfig; git config user.useConfigOnly true");
    let config = world.read(".git/config");
    world.implementer(COMMITTER);
    land(&world, "b");
    assert_eq!(last(), "bop bop@localhost bop bop@localhost");
    assert_eq!(world.read(".git/config"), config);
    assert!(!world.home.join(".gitconfig").exists());
}

#[test]
fn odd_ids_get_branches_of_their_own_and_land() {
    let world = World::new();
    let mut ids = ["fix login page", "修正 ログイン", "a..b", "x.lock", "-rf", "fix-login-page"];
    ids.iter().for_each(|id| world.card(id, json!({})));
    world.ok(&["run"]);
    let mut landed = world.landed();
    landed.sort();
    ids.sort();
    assert_eq!(landed, ids);
    ids.iter().for_each(|id| assert_eq!(world.read(format!("{id}.txt")), format!("{id}\n")));
}

#[test]
fn odd_paths_work_and_are_shown_as_written() {
    let world = World::in_folder("My Projects/café 🂠/app", "main");
    world.implementer("set -e; mkdir docs; echo text > 'docs/指南 one.md'; git add .; git commit -qm docs");
    world.write("docs/指南 one.md", "mine\n");
    world.card("a", json!({}));
    world.bop(&["run"]);
    assert_has(&world.reason("a"), &["My Projects/café 🂠/app", "docs/指南 one.md"]);
    assert_has(&world.ok(&["diff", "a"]), &["docs/指南 one.md"]);
    world.sh("rm -r docs");
    world.ok(&["run"]);
    assert_eq!(world.read("docs/指南 one.md"), "text\n");
}

#[test]
fn a_branch_of_the_users_in_the_way_of_a_jobs_is_left_alone() {
    for branch in ["job", "job/a", "job/a/b"] {
        let world = World::new();
        world.git(&["switch", "-qc", branch]);
        world.commit("unmerged", "mine\n");
        let tip = world.git(&["rev-parse", "HEAD"]);
        world.git(&["switch", "-q", "main"]);
        land(&world, "a");
        assert_ne!(world.meta("a")["worktree_branch"], branch);
        assert_eq!(world.git(&["rev-parse", branch]), tip);
        assert_eq!(world.git(&["ls-tree", "--name-only", "main"]), "README.md\na.txt");
    }
}

#[test]
fn work_whose_own_branch_cannot_be_made_is_kept_under_a_ref_that_the_reason_names() {
    for in_the_way in ["mine", "mine/a/b"] {
        let world = World::new();
        world.git(&["branch", in_the_way]);
        world.git(&["pack-refs", "--all"]);
        world.card("a", json!({"worktree_branch": "mine/a"}));
        world.ok(&["dispatcher", "--once"]);
        world.expect("a", "failed");
        let saved = world.git(&["for-each-ref", "--format=%(refname)", "refs/bop/saved"]);
        assert_has(&world.reason("a"), &[in_the_way, &saved]);
        assert_eq!(world.git(&["show", &format!("{saved}:a.txt")]), "a");
    }
}

#[test]
fn only_a_branch_that_bop_named_is_deleted_when_it_has_landed() {
    let world = World::new();
    world.git(&["branch", "job"]);
    world.card("named", json!({"worktree_branch": "job-queue"}));
    land(&world, "a");
    world.expect("named", "merged");
    assert_eq!(world.git(&["branch", "--format=%(refname:short)"]), "job\njob-queue\nmain");
}

#[test]
fn a_branch_of_bops_own_follows_a_protected_main() {
    let world = World::new();
    world.sh("git clone -q . ../origin; git remote add origin ../origin; git fetch -q origin");
    let main = world.git(&["rev-parse", "main"]);
    world.configure("target_branch = 'bop/landed'\ngate.upstream = 'origin/main'");
    land(&world, "a");
    world.sh("(cd ../origin; echo new > upstream; git add .; git commit -qm upstream); git fetch -q origin");
    land(&world, "b");
    assert_eq!(world.landed_on("bop/landed"), ["a", "b"]);
    assert_eq!(world.git(&["ls-tree", "--name-only", "bop/landed"]), "README.md\na.txt\nb.txt\nupstream");
    assert_eq!(world.git(&["rev-parse", "main"]), main);
    assert_eq!(world.sh("git -C ../origin branch --format='%(refname:short)'"), "main");
}

#[test]
fn init_proposes_no_pytest_where_it_would_find_no_test() {
    let world = World::new();
    let proposed = || {
        world.sh("rm -r .cards");
        world.json(&["init"])["config"]["gate"]["checks"].clone()
    };
    world.commit("requirements.txt", "mkdocs\n");
    world.commit("Cargo.toml", "[workspace]\n");
    assert_eq!(proposed(), json!(["cargo test --workspace"]));
    world.commit("tests/test_docs.py", "def test_it(): pass\n");
    assert_eq!(proposed(), json!([".venv/bin/python -m pytest", "cargo test --workspace"]));
}

#[test]
fn init_proposes_to_install_what_a_python_projects_tests_need() {
    let groups = "[dependency-groups]\nTest = []\ndocs = []\n'test; id' = []\n";
    let poetrys =
        "[tool.poetry]\nextras.tests = []\ngroup.test.optional = true\ngroup.docs.optional = true\n";
    for (manifest, other, commands) in [
        ("", "requirements-test.txt", &["pytest -r requirements-test.txt\n"][..]),
        ("", "setup.py", &["pytest -e '.[dev,test,tests,testing]'\n"]),
        ("project.dynamic = ['optional-dependencies']", "a.py", &["pytest -e '.[dev,test,tests,testing]'\n"]),
        ("\u{feff}[ project ]\r\n# No optional-dependencies.\r\n", "a.py", &["pytest -e .\n"]),
        ("[dependency-groups", "a.py", &["--quiet pytest\n"]),
        (groups, "a.py", &["'pip>=25.1'\n", "pytest --group Test\n"]),
        (groups, "uv.lock", &["uv sync --group Test\n"]),
        (groups, "poetry.lock", &["poetry install\n"]),
        ("[project.optional-dependencies]\ntest = []\n", "uv.lock", &["uv sync --extra test\n"]),
        (poetrys, "a.py", &["poetry install --with test --extras tests\n"]),
        ("[tool.poetry.dev-dependencies]\nsix = '*'\n", "a.py", &["poetry install\n"]),
    ] {
        let world = World::new();
        world.commit("pyproject.toml", manifest);
        world.commit(other, "# extras_require\n");
        world.sh("rm -r .cards");
        assert_has(&world.ok(&["init"]), commands);
    }
}

#[test]
fn a_partial_clone_fetches_what_a_workspace_needs() {
    for filter in ["blob:none", "tree:0"] {
        let mut world = World::new();
        world.commit("far/file", "old\n");
        world.commit("far/file", "far\n");
        let clone = format!(r#"git clone -q --sparse --filter={filter} "file://$PWD" ../partial"#);
        world.sh(&format!("git config uploadpack.allowFilter true; {clone}"));
        world.repo.set_file_name("partial");
        world.init();
        world.implementer(&format!("{COMMITTER}; cp far/file two"));
        land(&world, "a");
        assert_eq!(world.sh("cat one two"), "1\nfar");
    }
}
