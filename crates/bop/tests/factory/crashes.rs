//! `kill -9` at every step that writes, and at random under load.
//!
//! Test builds have a crash point around each write, rename and git command. `FAILPOINTS` has each process
//! kill itself at its nth.

use bop_core::board::{Board, State};
use bop_core::dispatch::lease::Lease;
use bop_core::process;
use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};
use rustix::process::Signal;
use serde_json::json;

use crate::promises::{AGENT, assert_promises_held, furnish};
use crate::views::events::assert_each_run_is_told_once;
use crate::world::{BOP, Running, World};

/// Crashes `service` at its first step, its second and so on, each time on a fresh board, until it gets
/// through. Returns how many steps that was.
fn sweep(service: &[&str], jobs: &[&str], prepare: impl Fn(&World) + Sync) -> usize {
    let jobs: Vec<_> = jobs.iter().map(|&job| job.to_owned()).collect();
    let crashes_at = |step: &usize| {
        let world = furnish(World::new());
        prepare(&world);
        let ran = world
            .spawn(world.command(BOP).args(service).env("FAILPOINTS", format!("crash={step}*off->return")))
            .finish();
        let has_crashed = ran.status.code().is_none() || ran.stderr.contains("killed by signal 9");
        let context = format!("{service:?} killed at step {step}");
        assert_promises_held(&world, &jobs, &context);
        assert_each_run_is_told_once(&world, &context);
        has_crashed
    };
    (0..).take_while(crashes_at).count()
}

#[test]
fn the_dispatcher_and_a_runner_can_be_killed_at_every_step_of_a_run() {
    let steps = sweep(&["dispatcher", "--once"], &["editor"], |world| {
        world.card("editor", json!({"stage_chain": ["implement", "qa"]}))
    });
    println!("{steps} steps");
    assert!(steps > 20);
}

#[test]
fn a_runner_can_be_killed_at_every_step_of_dealing_cards() {
    let steps = sweep(&["dispatcher", "--once"], &["dealer", "dealt1", "dealt2"], |world| {
        world.card("dealer", json!({}))
    });
    println!("{steps} steps");
    assert!(steps > 20);
}

#[test]
fn the_dispatcher_can_be_killed_at_every_step_of_reaping() {
    let steps = sweep(&["dispatcher", "--once"], &["orphan"], |world| {
        world.agent(&format!("{AGENT}\n[ -e $SHARED/started ] || {{ touch $SHARED/started; await never; }}"));
        world.card("orphan", json!({}));
        let dispatcher = world.start(&["dispatcher"]);
        world.wait_for_signal("started");
        dispatcher.stop(Signal::KILL);
        let lease: Lease =
            serde_json::from_str(&world.read(".cards/running/orphan.jobcard/logs/lease.json")).unwrap();
        crate::world::send(lease.pid, Signal::KILL);
        world.wait("its death", || !process::is_alive(lease.pid, lease.pid_start_time));
    });
    println!("{steps} steps");
    assert!(steps > 15);
}

#[test]
fn the_gate_can_be_killed_at_every_step_of_landing_and_of_sending_back() {
    let steps = sweep(&["merge-gate", "--drain"], &["editor", "plain", "reworked"], |world| {
        world.card("editor", json!({"stage_chain": ["implement", "qa"]}));
        world.card("plain", json!({}));
        world.card("reworked", json!({"acceptance_criteria": ["test -f mended"], "max_reworks": 1}));
        world.ok(&["dispatcher", "--drain"]);
    });
    println!("{steps} steps");
    assert!(steps > 30);
}

#[test]
fn a_landing_whose_git_was_killed_halfway_through_the_files_is_finished_around_the_users_edits() {
    // git advises deleting a lock that is left over, which some users will do.
    for deletes_lock in [false, true] {
        let world = furnish(World::new());
        world.agent(
        "for file in cut edited missing whole README.md; do echo 'the new text' > $file; done; rm old.txt",
    );
        world.card("one", json!({}));
        world.ok(&["dispatcher", "--drain"]);
        let git = which::which("git").unwrap();
        let dies = r#"case "$*" in *"read-tree -m -u "[0-9a-f]*) kill -9 $PPID; exit 1 ;; esac"#;
        crate::world::write_program(
            &world.bin().join("git"),
            &format!("#!/bin/sh\n{dies}\nexec {} \"$@\"", git.display()),
        );
        assert!(!world.bop(&["merge-gate", "--once"]).status.success());
        crate::world::write_program(
            &world.bin().join("git"),
            &format!("#!/bin/sh\nexec {} \"$@\"", git.display()),
        );

        world.sh("printf 'the n' > cut; echo 'by the user' > edited; echo 'the new text' > whole; ! git commit -am 'would undo the landing'");
        if deletes_lock {
            world.sh("rm .git/index.lock");
        }
        world.ok(&["merge-gate", "--once"]);
        assert_eq!((world.state("one"), world.read("edited")), ("merged", "by the user\n".into()));
        assert_eq!(world.git(&["status", "--porcelain"]), " M edited\n M mine.txt\n?? untracked.txt");
    }
}

/// `BOP_SOAK_CARDS=500` is the long form. There are two kills or more for each card.
#[test]
fn the_promises_hold_through_random_kills_under_load() {
    let count = std::env::var("BOP_SOAK_CARDS").map_or(25, |count| count.parse().unwrap());
    let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &[7; 32]);
    let world = furnish(World::new());
    let board = Board::at(&world.repo.join(".cards")).unwrap();
    let jobs: Vec<_> = (0..count).map(|number| format!("c{number}")).collect();
    let names = ["dispatcher", "merge-gate"];
    let mut services: [Running; 2] = names.map(|name| world.start(&[name]));
    let (mut dealt, mut kills) = (0, [0; 3]);
    while dealt < count || kills.iter().sum::<usize>() < 2 * count {
        if dealt < count && (kills.iter().sum::<usize>() >= 2 * dealt) {
            world.card(&jobs[dealt], json!({"stage_chain": &["implement", "qa"][..1 + dealt % 2]}));
            dealt += 1;
        }
        // The pause is what makes the moment random, and waits for nothing.
        std::thread::sleep(std::time::Duration::from_millis(random.random_range(0..100)));
        match random.random_range(0..4) {
            victim @ 0..2 => {
                kills[victim] += usize::from(!services[victim].has_exited());
                // Dropping it kills it.
                drop(std::mem::replace(&mut services[victim], world.spawn(&mut world.command("true"))));
                services[victim] = world.start(&[names[victim]]);
            }
            _ => {
                let mut leases = Vec::new();
                board.each_card(&[State::Running], |card| leases.extend(Lease::of(&card))).unwrap();
                let live = leases.iter().find(|lease| process::is_alive(lease.pid, lease.pid_start_time));
                let pid = live.and_then(|lease| rustix::process::Pid::from_raw(lease.pid as i32));
                kills[2] += usize::from(
                    pid.is_some_and(|pid| rustix::process::kill_process(pid, Signal::KILL).is_ok()),
                );
            }
        }
    }
    drop(services);
    println!("{count} cards; kills of the dispatcher, the gate and runners: {kills:?}");
    assert_promises_held(&world, &jobs, "random kills");
    assert_each_run_is_told_once(&world, "random kills");
}
