//! Repositories that need other tools: LFS, signing, Jujutsu, virtualenvs, cargo and XFS.

use std::env;
use std::os::unix::fs::symlink;

use serde_json::json;

use crate::confinement::world_with_toolchains;
use crate::stand_in;
use crate::world::{BOP, World, assert_has};

fn land(world: &World, id: &str) {
    world.card(id, json!({}));
    world.ok(&["run"]);
    world.expect(id, "merged");
}

#[test]
fn large_files_are_whole_in_workspaces_and_pointers_in_commits() {
    let world = World::new();
    world.sh("git lfs install --local --skip-repo; git lfs track '*.bin'; echo old > old.bin; git add .; git commit -qm lfs");
    world.configure("gate.checks = ['grep -x old committed.bin && grep -x left left.bin']");
    world.implementer(
        "set -e; rm old.bin; git checkout old.bin; cp old.bin committed.bin; echo new >> committed.bin
         git add .; git commit -qm new; echo left > left.bin",
    );
    land(&world, "a");
    assert_eq!(world.sh("cat committed.bin left.bin; git status --porcelain"), "old\nnew\nleft");
    for file in ["main:committed.bin", "main:left.bin"] {
        assert_has(&world.git(&["show", file]), &["oid sha256:"]);
    }
    world.git(&["lfs", "fsck"]);
}

#[test]
fn a_landed_commit_is_signed_and_verifies() {
    let world = World::new();
    world.sh(r#"mkdir ~/.ssh; ssh-keygen -qt ed25519 -N '' -f ~/.ssh/key
        echo "tester@example.com $(cat ~/.ssh/key.pub)" > ~/signers
        git config --global gpg.format ssh; git config --global user.signingKey ~/.ssh/key
        git config --global gpg.ssh.allowedSignersFile ~/signers; git config --global commit.gpgSign true"#);
    world.implementer("echo work > work && git add . && git commit -qm work");
    land(&world, "a");
    assert_eq!(world.git(&["log", "-1", "--format=%G? %GS"]), "G tester@example.com");
}

/// A Jujutsu repository whose working copy is on top of `main`, and whose user git does not know.
fn jj_world(init: &str) -> World {
    let world = World::empty("repo");
    let jj = env::split_paths(&stand_in::path_with("")).next().unwrap().join("jj");
    assert!(jj.exists(), "{} is missing; run testkit/install-tools.sh", jj.display());
    symlink(jj, world.bin().join("jj")).unwrap();
    world.sh("rm ~/.gitconfig; jj config set --user user.name Jay; jj config set --user user.email jay@example.com");
    world.sh(&format!("echo demo > README.md; echo .cards > .gitignore; {init}"));
    world.init();
    world
}

const JJ_INITS: [&str; 3] = [
    "jj git init --colocate; jj commit -m first; jj bookmark create main -r @-",
    "jj git init --no-colocate; jj commit -m first; jj bookmark create main -r @-",
    // git's `HEAD` is still on the branch.
    "git init -qb main; git add .; git -c user.name=G -c user.email=g@example.com commit -qm first; jj git init --colocate",
];

#[test]
fn a_jj_working_copy_follows_landings_and_keeps_its_edits() {
    for init in JJ_INITS {
        let world = jj_world(init);
        world.write("README.md", "mine\n");
        land(&world, "a");
        assert_eq!(world.sh("cat a.txt README.md; jj diff --summary"), "a\nmine\nM README.md", "{init}");
        assert_has(&world.sh("jj log -r 'main & @-' -T 'author ++ description'"), &["Jay", "Bop-Card: a"]);

        world.sh("jj commit -m mine; jj bookmark move main --to @-");
        world.implementer("cp README.md b.txt");
        land(&world, "b");
        assert_eq!(world.sh("cat b.txt; jj diff --summary"), "mine", "{init}");
        assert_eq!(world.sh("jj bookmark list -T name"), "main");
        assert_eq!(world.sh("jj log --no-graph -r '~::@' -T commit_id"), "", "{init}");
    }
}

#[test]
fn a_jj_working_copy_stays_behind_rather_than_conflict() {
    for init in &JJ_INITS[..2] {
        let world = jj_world(init);
        world.write("README.md", "mine\n");
        world.implementer("echo theirs > README.md");
        land(&world, "a");
        assert_eq!(world.sh("cat README.md; jj file show -r main README.md"), "mine\ntheirs", "{init}");
        assert_eq!(world.sh("jj log --no-graph -r 'conflicts()' -T commit_id"), "");
    }
}

#[test]
fn a_landing_puts_no_conflict_in_a_jj_users_commits_or_bookmarks() {
    for init in &JJ_INITS[..2] {
        for (work, kept) in [
            // On top of the job's branch, with a later commit that touches its file, and with main on the working copy.
            ("jj git import; jj new job/a; echo more >> a.txt", "a.txt"),
            ("echo mine > mine; jj new; echo later > a.txt; jj edit @-", "mine"),
            ("jj describe -m mine; jj bookmark set main -r @; echo mine > mine", "mine"),
        ] {
            let world = jj_world(init);
            world.card("a", json!({}));
            world.ok(&["dispatcher", "--drain"]);
            world.sh(work);
            let before = world.read(kept);
            world.ok(&["merge-gate", "--drain"]);
            world.expect("a", "merged");
            assert_eq!(world.sh("jj log --no-graph -r 'conflicts()' -T commit_id"), "", "{init}; {work}");
            assert_eq!((world.sh("jj file show -r main a.txt"), world.read(kept)), ("a".into(), before));
        }
    }
}

#[test]
fn a_stale_jj_working_copy_holds_up_no_landing() {
    let world = jj_world(JJ_INITS[1]);
    world.sh("jj --ignore-working-copy restore --from 'root()' README.md; ! jj status");
    land(&world, "a");
    assert_eq!(world.sh("cat README.md; jj --ignore-working-copy file show -r main a.txt"), "demo\na");
}

#[test]
fn an_editable_virtualenv_of_the_checkout_passes_no_broken_code() {
    for place in ["repo/.venv", "home/venv"] {
        let mut world = world_with_toolchains();
        world.commit("pyproject.toml", "[project]\nname = 'app'\nversion = '1'\n");
        world.commit("src/app/__init__.py", "ANSWER = 42\n");
        world.init();
        let venv = world.repo.with_file_name(place);
        world.set_env("VIRTUAL_ENV", &venv);
        world.set_env("PATH", world.sh("echo $VIRTUAL_ENV/bin:$PATH"));
        world.sh("python3 -m venv $VIRTUAL_ENV; $VIRTUAL_ENV/bin/pip install -qe .");
        // A project's own code comes last, as it does for a tool that falls back to it.
        let check =
            r#"python3 -c "import sys; sys.path.append(\"src\"); import app; assert app.ANSWER == 42""#;
        world.sh(check);
        world.configure(&format!("gate.checks = ['{check}']"));
        land(&world, "good");
        world.implementer("echo ANSWER = 41 > src/app/__init__.py");
        world.card("bad", json!({}));
        world.fails(&["run"]);
        assert_eq!(world.landed(), ["good"]);
    }
}

#[test]
fn a_shared_cargo_target_folder_passes_no_broken_code() {
    for config in [None, Some("../home/.cargo/config.toml"), Some(".cargo/config.toml")] {
        let mut world = world_with_toolchains();
        let shared = world.shared.join("target");
        world.write("Cargo.toml", "[package]\nname = 'app'\nedition = '2021'\n[lib]\ndoctest = false\n");
        world.write("src/lib.rs", "#[test] fn it() { assert_eq!(42, 6 * 7) }\n");
        match config {
            Some(path) => world.write(path, &format!("build.target-dir = {}\n", json!(shared))),
            None => world.set_env("CARGO_TARGET_DIR", &shared),
        }
        world.sh("git add .; git commit -qm app");
        world.init();
        world.configure("gate.checks = ['cargo test']");
        land(&world, "good");
        world.implementer("sed -i s/42/41/ src/lib.rs");
        world.card("bad", json!({}));
        world.fails(&["run"]);
        assert_eq!(world.landed(), ["good"]);
        assert!(!shared.exists(), "{config:?}");
    }
}

#[test]
fn a_new_card_shares_its_templates_blocks_on_xfs() {
    let world = World::new();
    let script = r#"PATH=$PATH:/usr/sbin:/sbin
        truncate -s 320M ~/disk; mkfs.xfs -q -m reflink=1 ~/disk; mkdir ~/xfs; mount -o loop ~/disk ~/xfs
        cp -a . ~/xfs/repo; cd ~/xfs/repo
        head -c 1M /dev/urandom > .cards/templates/implement.jobcard/data
        "$0" new implement a --spec 'Do a.'
        cmp .cards/templates/implement.jobcard/data .cards/pending/*a.jobcard/data
        filefrag -v .cards/pending/*a.jobcard/data"#;
    let extents =
        world.spawn(world.command("unshare").args(["--mount", "sh", "-ec", script, BOP])).finish().ok();
    assert!(extents.lines().any(|line| line.contains("last,") && line.contains("shared")), "{extents}");
}

#[test]
fn a_jj_bookmark_lands_by_hand_unless_it_has_conflicts() {
    for init in &JJ_INITS[..2] {
        let world = jj_world(init);
        world.sh("echo mine > a; jj commit -m Mine; jj bookmark create mine -r @-
            jj new main; echo other > a; jj commit -m Other; jj bookmark create other -r @-; jj new main");
        world.ok(&["land", "mine"]);
        assert_eq!(
            world.sh("cat a; jj log --no-graph -r 'main | mine' -T 'description.first_line()'"),
            "mine\nMineMine"
        );
        world.sh("jj rebase -r other -d main");
        assert_has(&world.fails(&["land", "other"]), &["other has conflicts"]);
    }
}

/// It needs git 2.45.
#[test]
fn a_repository_with_reftables_works() {
    let world = World::empty("repo");
    world.git(&["init", "-qb", "main", "--ref-format=reftable"]);
    world.commit("README.md", "# Demo\n");
    world.init();
    world.card("a", json!({ "stage_chain": ["implement", "qa"] }));
    land(&world, "b");
    assert_eq!(world.sh("git fsck --no-dangling; cat a.txt b.txt; git branch"), "a\nb\n* main");
}
