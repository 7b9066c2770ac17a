//! `bop maintain`.

use rustix::process::Signal;
use serde_json::json;

use crate::world::{BOP, World, assert_has, send};

const EVERYTHING: [&str; 3] = ["maintain", "--days", "0"];

/// A board with a merged and a failed job, whose logs are long.
fn used_board() -> World {
    let world = World::new();
    world.configure("max_workers = 1");
    world.implementer(
        "seq 3000; echo $BOP_JOB_ID > $BOP_JOB_ID.txt; mkdir -p target; touch target/a target/b
         [ $BOP_JOB_ID != failed ] || [ -e $SHARED/mended ]",
    );
    world.card("merged", json!({}));
    world.card("failed", json!({}));
    world.fails(&["run"]);
    world
}

fn views(world: &World) -> Vec<String> {
    let commands = [&["logs"][..], &["logs", "--raw"], &["inspect"], &["inspect", "--html"]];
    let of = |id| commands.map(|command| world.ok(&[command, &[id]].concat()));
    ["merged", "failed"].map(of).concat()
}

#[test]
fn cold_cards_shrink_and_open_as_before_in_every_command() {
    let world = used_board();
    let files = || world.sh("find .cards/merged .cards/failed ~/.cache -type f | sort; git for-each-ref");
    let before = (views(&world), files());
    let plan = world.json(&["maintain", "--days", "0", "--dry-run"]);
    assert_eq!((&plan["thumbnails"], files()), (&json!(2), before.1));
    assert_has(
        &world.ok(&["maintain"]),
        &["Refreshed 2 thumbnails", "Compressed 0", "Pruned 0", "Freed 0 B"],
    );
    let report = world.json(&EVERYTHING);
    assert_eq!((&report["compressed"], &report["thumbnails"]), (&json!(["failed", "merged"]), &json!(0)));
    assert_eq!(report["freed_bytes"], plan["freed_bytes"]);
    assert_eq!(
        world.sh("gzip -dc .cards/failed/*/logs/stdout.log.1.gz | wc -l; find ~/.cache -name target").trim(),
        "3000"
    );
    assert_eq!(views(&world), before.0);

    world.sh("git branch kept job/failed");
    world.ok(&["export", "failed"]);
    world.sh("rm -r .cards/failed/*");
    world.ok(&["import", "failed.zip"]);
    world.ok(&["approve", "failed"]);
    world.signal("mended");
    world.ok(&["retry", "failed"]);
    world.ok(&["run"]);
    for _ in 0..2 {
        assert_eq!(world.ok(&["logs", "--raw", "failed"]), world.sh("seq 3000; seq 3000") + "\n");
        world.ok(&EVERYTHING);
    }
    assert!(world.dir_of("failed").join("logs/stdout.log.2.gz").exists());
}

#[test]
fn maintain_can_be_killed_at_every_step() {
    let world = World::new();
    world.implementer("seq 3000; ls | xargs > $SHARED/found; echo work > work; mkdir -p target; touch target/a target/b; exit 1");
    world.card("a", json!({}));
    let mut runs = 0;
    let crashes_at = |step: &usize| {
        world.ok(&["retry", "a"]);
        world.ok(&["dispatcher", "--drain"]);
        runs += 1;
        // The last crash left the workspace whole or gone.
        assert!(
            runs == 1 || ["README.md work", "README.md target work"].contains(&&*world.lines("found")[0])
        );
        let crash = format!("crash={step}*off->return");
        let ran = world.spawn(world.command(BOP).args(EVERYTHING).env("FAILPOINTS", crash)).finish();
        assert_eq!(world.ok(&["logs", "--raw", "a"]), (world.sh("seq 3000") + "\n").repeat(runs), "{step}");
        assert_ne!(
            world.sh("find ~/.cache/bop/*/1/repo -path '*/target/*' 2> /dev/null | wc -l").trim(),
            "1"
        );
        ran.status.code().is_none()
    };
    assert!((0..).take_while(crashes_at).count() > 8);
    assert_eq!(world.sh("find .cards -name 'stdout.log*' ! -name '*.gz' -o -name .compressing"), "");
}

#[test]
fn workspaces_with_unsaved_work_stay_however_old_they_are_and_so_do_those_in_use() {
    let world = World::new();
    world.implementer(
        "echo work > $BOP_JOB_ID.txt
         [ $BOP_JOB_ID != detached ] || { git switch -q --detach; git add .; git commit -qm Work; }
         touch $SHARED/$BOP_JOB_ID; await go",
    );
    let ids = ["untracked", "detached", "live"];
    ids.iter().for_each(|id| world.card(id, json!({})));
    let dispatcher = world.start(&["dispatcher"]);
    ids.iter().for_each(|id| world.wait_for_signal(id));
    dispatcher.stop(Signal::KILL);
    for id in &ids[..2] {
        send(world.runner(id), Signal::KILL);
        world.wait("its death", || world.reason(id).contains("runner is gone"));
        world.sh(&format!("mkdir -p .cards/failed; mv .cards/running/{id}.jobcard .cards/failed"));
    }
    world.sh("touch -t 200001010000 ~/.cache/bop/*/* .cards/failed/*");
    assert_has(
        &world.ok(&EVERYTHING),
        &["Pruned 0", r#"unsaved work of "untracked""#, r#"unsaved work of "detached""#],
    );

    world.signal("go");
    world.ok(&["run"]);
    assert_has(&world.ok(&EVERYTHING), &["Pruned 3", "Deleted 0"]);
    assert_eq!(
        world.sh("git show job/untracked:untracked.txt job/detached:detached.txt main:live.txt"),
        "work\nwork\nwork"
    );
}

#[test]
fn only_branches_of_bops_own_that_have_landed_whole_are_deleted() {
    let world = World::new();
    let ids = ["landed", "grown", "in-use", "named", "undone"];
    for id in ids {
        world.card(id, json!({"worktree_branch": (id == "named").then_some("mine")}));
        world.ok(&["dispatcher", "--drain"]);
        // The gate leaves a branch that is checked out.
        world.sh(&format!("[ {id} = named ] || git worktree add -q ../{id} job/{id}"));
        world.ok(&["run"]);
    }
    world.sh("(cd ../grown; echo more > more; git add more; git commit -qm More)
        git reset -q --hard HEAD^; git update-ref refs/bop/saved/old job/undone
        for id in landed grown undone; do git worktree remove ../$id; done");
    let refs = || world.git(&["for-each-ref", "--format=%(refname)"]);
    let before = refs();
    assert_has(&world.ok(&["maintain", "--dry-run"]), &["Would delete 1 merged branch", "job/landed"]);
    assert_eq!(refs(), before);
    world.ok(&EVERYTHING);
    assert_eq!(refs(), before.replace("refs/heads/job/landed\n", ""));
}

#[test]
fn a_busy_factory_does_not_notice_it() {
    let world = World::new();
    world.implementer("seq 3000; echo work > $BOP_JOB_ID.txt");
    (0..12).for_each(|number| world.card(&format!("c{number}"), json!({"stage_chain": ["implement", "qa"]})));
    let mut run = world.start(&["run"]);
    while !run.has_exited() {
        world.ok(&EVERYTHING);
    }
    assert_has(&run.finish().ok(), &["12 landed, 0 failed", "24 runs"]);
}

#[test]
fn a_merged_card_is_read_again_only_while_something_is_left_to_do_for_it() {
    let world = World::new();
    // The hundred newer cards are empty, so that none has to be drawn.
    world.sh("cd .cards/merged; for id in settled warm; do mkdir -p $id.jobcard/logs; echo {} > $id.jobcard/meta.json; done
        seq 3000 > warm.jobcard/logs/stdout.log; touch -t 200001010000 *; mkdir $(seq -f %g.jobcard 100)");
    assert_eq!(world.json(&["maintain"])["compressed"], json!([]));
    world.sh("seq 3000 > .cards/merged/settled.jobcard/logs/stdout.log");
    assert_eq!(world.json(&EVERYTHING)["compressed"], json!(["warm"]));
    world.sh("rm .cards/.state/maintained.json");
    assert_eq!(world.json(&EVERYTHING)["compressed"], json!(["settled"]));
}

#[test]
fn a_merged_branch_that_is_being_rebased_stays() {
    let world = World::new();
    world.card("a", json!({}));
    world.ok(&["dispatcher", "--drain"]);
    world.sh("git switch -q job/a; GIT_SEQUENCE_EDITOR='perl -pi -e s/^pick/edit/' git rebase -i HEAD~");
    world.ok(&["merge-gate", "--drain"]);
    world.expect("a", "merged");
    world.ok(&EVERYTHING);
    world.git(&["rebase", "--continue"]);
    assert_eq!(world.git(&["branch", "--show-current"]), "job/a");
}

#[test]
fn the_pieces_of_a_log_stay_in_order_when_an_old_one_is_deleted() {
    let world = used_board();
    world.agent("seq 3000; wc -l < $SHARED/runs | xargs echo run; exit 1");
    for run in 3..6 {
        world.ok(&EVERYTHING);
        if run == 4 {
            world.sh("rm .cards/failed/*/logs/stdout.log.1.gz");
        }
        world.ok(&["retry", "failed"]);
        world.fails(&["run"]);
    }
    let logs = world.ok(&["logs", "--raw", "failed"]);
    assert_eq!(
        Vec::from_iter(logs.lines().filter(|line| line.starts_with("run"))),
        ["run 3", "run 4", "run 5"]
    );
}
