//! A disk that fills up, and one that loses power. These mount filesystems, so they need root.

use std::path::PathBuf;
use std::process::Command;

use rustix::process::Signal;
use serde_json::json;

use crate::promises::{AGENT, assert_promises_held, furnish};
use crate::world::{BOP, World, assert_has};

/// A small filesystem in a file, which holds a repository, its board and its workspaces.
struct Disk {
    world: World,
    image: PathBuf,
    mount: PathBuf,
}

fn sh(script: &str, paths: [&PathBuf; 2]) {
    let output = Command::new("sh").args(["-ec", script]).args(paths).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
}

impl Disk {
    fn new(megabytes: u32) -> Self {
        let mut world = World::empty("disk/repo");
        let mount = world.repo.parent().unwrap().to_owned();
        let image = mount.with_extension("img");
        sh(
            &format!(
                "truncate -s {megabytes}M $0; mkfs.ext4 -q -m 0 -b 4096 $0; mount -o loop $0 $1; mkdir $1/repo"
            ),
            [&image, &mount],
        );
        world.set_env("XDG_CACHE_HOME", mount.join("cache"));
        world.git(&["init", "-q", "-b", "main"]);
        world.commit("README.md", "# Demo\n");
        world.init();
        Self { world: furnish(world), image, mount }
    }

    fn run(&self, script: &str) {
        sh(script, [&self.image, &self.mount]);
    }

    fn fill(&self) {
        self.run(
            "for size in 1M 4k; do dd if=/dev/zero of=$1/fill$size bs=$size 2> /dev/null || sync -f $1; done",
        );
    }

    fn make_room(&self) {
        self.run("rm $1/fill*; sync -f $1");
    }

    /// Drops whatever has not reached the disk, journal and all, and comes back as after a reboot.
    fn cut_power(&self) {
        // A sandbox of another test may hold the old mount, so it is a copy that comes back.
        self.run("xfs_io -x -c shutdown $1; until umount $1; do sleep 0.05; done");
        self.run("cp $0 $0.copy; mv $0.copy $0; mount -o loop $0 $1");
        // The kernel has not rebooted, so bop's note of the boot is changed instead.
        self.run(r#"find $1 -name claim.json -exec sed -i 's/"boot": [0-9]*/"boot": 1/' {} +"#);
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        self.run("umount --lazy $1");
    }
}

#[test]
fn on_a_full_disk_new_leaves_no_part_of_a_card_and_an_update_leaves_the_old_file_whole() {
    let disk = Disk::new(32);
    let world = &disk.world;
    world.ok(&["new", "implement", "old", "--spec", "Do it"]);
    let before = world.read(".cards/pending/old.jobcard/meta.json");
    disk.fill();
    assert_has(&world.fails(&["new", "implement", "new", "--spec", "Do it"]), &["No space left"]);
    assert_has(&world.fails(&["kill", "old"]), &["No space left"]);
    assert_has(&world.reason("old"), &["No space left"]);
    assert_eq!(
        world.sh("ls -A .cards/pending .cards/pending/old.jobcard | xargs"),
        ".cards/pending: old.jobcard .cards/pending/old.jobcard: meta.json spec.md"
    );
    assert_eq!(world.read(".cards/pending/old.jobcard/meta.json"), before);
    disk.make_room();
    assert_promises_held(world, &["old".into()], "a full disk");
}

#[test]
fn the_promises_hold_when_the_disk_fills_at_any_point_of_a_backlog() {
    let disk = Disk::new(64);
    let world = &disk.world;
    let services = [world.start(&["dispatcher"]), world.start(&["merge-gate"])];
    world.wait("the services", || {
        world.json(&["status"])["services"].as_object().unwrap().values().all(|pid| pid.is_u64())
    });
    // Only what was written counts as work.
    world.agent(&format!("set -e\n{AGENT}"));
    let mut jobs = Vec::new();
    for round in 0..20 {
        for number in 0..3 {
            jobs.push(format!("c{round}-{number}"));
            world.card(&jobs[jobs.len() - 1], json!({"stage_chain": ["implement", "qa"]}));
        }
        // The pauses move the moment at which the disk fills, and give the factory time to run into it.
        std::thread::sleep(std::time::Duration::from_millis(round * 15));
        disk.fill();
        std::thread::sleep(std::time::Duration::from_millis(400));
        disk.make_room();
    }
    world.wait("the backlog", || {
        world
            .sh("find .cards/pending .cards/running .cards/done -mindepth 1 -maxdepth 1 || echo moving")
            .is_empty()
    });
    let printed = services.map(|service| {
        let ran = service.stop(Signal::TERM);
        assert!(ran.status.success(), "{ran:?}");
        ran.stdout + &ran.stderr
    });
    assert_has(&printed.concat(), &["No space left"]);
    assert_promises_held(world, &jobs, &printed.concat());
}

#[test]
fn the_promises_hold_through_a_power_cut_at_every_step() {
    for service in [["dispatcher", "--once"], ["merge-gate", "--once"]] {
        let is_cut_at = |step: &usize| {
            let disk = Disk::new(32);
            let world = &disk.world;
            world.card("editor", json!({}));
            disk.run("sync -f $1");
            if service[0] == "merge-gate" {
                world.ok(&["dispatcher", "--once"]);
            }
            let ran = world
                .spawn(
                    world.command(BOP).args(service).env("FAILPOINTS", format!("crash={step}*off->return")),
                )
                .finish();
            // What an agent has written and bop has not saved is in the kernel's hands, as with any program.
            if !world.is("editor", "done") && !world.is("editor", "merged") {
                std::fs::write(world.shared.join("work"), "").unwrap();
            }
            disk.cut_power();
            assert_promises_held(
                world,
                &["editor".into()],
                &format!("{service:?} lost power at step {step}"),
            );
            assert_eq!(world.git(&["show", "main:mine.txt", "main:README.md"]), "committed\nedited");
            ran.status.code().is_none() || ran.stderr.contains("killed by signal 9")
        };
        let steps = (0..).take_while(is_cut_at).count();
        println!("{service:?}: {steps} steps");
        assert!(steps > 20);
    }
}
