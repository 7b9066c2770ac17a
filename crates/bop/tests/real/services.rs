//! `bop factory`, under a real `systemd --user`. Each test starts a manager of its own, which needs root.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::world::{BOP, Running, World, assert_has, eventually, send, write_program};

const ODD: &str = "my tools & 100%h $HOME";

/// There is no logind to ask, so this notes for how long it would have been asked.
const INHIBIT: &str = r#"#!/bin/sh
shift 3
touch "$HOME/awake.$$" && "$@" && rm "$HOME/awake.$$""#;

/// It runs in a cgroup and with a `/run` of its own, and all that it started ends with the value.
struct Manager {
    cgroup: PathBuf,
    _process: Running,
}

impl Manager {
    fn start(world: &mut World) -> Self {
        let runtime = world.shared.with_file_name("run");
        fs::create_dir(&runtime).unwrap();
        world.set_env("XDG_RUNTIME_DIR", runtime);
        write_program(&world.bin().join("systemd-inhibit"), INHIBIT);
        let cgroup = world.sh(r#"mktemp -d "$(findmnt -nf -t cgroup2 -o TARGET)/bop-test.XXXXXX""#);
        let inside =
            "mount -t tmpfs tmpfs /run; mkdir -p /run/systemd/system; mount -t cgroup2 none /sys/fs/cgroup
            PATH=/usr/bin:/bin exec /lib/systemd/systemd --user";
        let enter = r#"echo $$ > "$0/cgroup.procs"; exec unshare --cgroup --mount sh -ec "$1""#;
        let process = world.spawn(world.command("sh").args(["-ec", enter, &cgroup, inside]));
        let manager = Self { cgroup: cgroup.into(), _process: process };
        world.sh("until systemctl --user show-environment; do sleep 0.05; done");
        manager
    }
}

impl Drop for Manager {
    fn drop(&mut self) {
        fs::write(self.cgroup.join("cgroup.kill"), "1").unwrap();
        let mut remove = Command::new("find");
        remove.arg(&self.cgroup).args(["-depth", "-type", "d", "-delete"]);
        assert!(eventually(|| remove.output().unwrap().status.success()));
    }
}

fn states(status: &Value) -> Vec<&str> {
    status["services"].as_array().unwrap().iter().map(|service| service["state"].as_str().unwrap()).collect()
}

fn is_awake(world: &World) -> bool {
    fs::read_dir(&world.home)
        .unwrap()
        .any(|file| file.unwrap().file_name().to_string_lossy().starts_with("awake."))
}

#[test]
fn a_card_lands_through_a_restart_and_a_crash_and_uninstall_leaves_nothing() {
    let mut world = World::in_folder(&format!("{ODD} \"it's\" \\"), "main");
    world.set_env("XDG_CONFIG_HOME", world.home.join(ODD));
    let _manager = Manager::start(&mut world);
    world.implementer(r#"await go; echo "$ANTHROPIC_API_KEY $MINE ${OTHER-}" > seen.txt; cat "$XDG_CONFIG_HOME"/bop/*/*/* >> seen.txt || :"#);
    let installer = &mut world.command(BOP);
    installer.envs([("ANTHROPIC_API_KEY", "made-up key"), ("MINE", "$mine"), ("OTHER", "other")]);
    world.spawn(installer.args(["factory", "install", "--env", "MINE"])).finish().ok();
    let status = world.json(&["factory", "status"]);
    assert_eq!(
        (&status["ok"], &status["keys"]),
        (&json!(true), &json!(["ANTHROPIC_API_KEY", "MINE"])),
        "{status}"
    );
    let keys = status["keys_file"].as_str().unwrap();
    assert_eq!(fs::metadata(keys).unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(world.sh("grep -rl made-up ~"), keys);
    assert_eq!(
        world.sh(r#"systemd-analyze --user verify "$XDG_CONFIG_HOME"/systemd/user/*.service 2>&1"#),
        ""
    );
    assert!(!is_awake(&world));

    world.card("a", json!({}));
    world.wait("the run", || world.lines("runs") == ["a"] && is_awake(&world));
    world.ok(&["factory", "stop"]);
    assert_eq!(states(&world.json(&["factory", "status"])), ["stopped"; 3]);
    world.wait("sleep to be allowed", || !is_awake(&world));
    world.ok(&["factory", "start"]);
    let dispatcher = world.json(&["factory", "install"])["services"][0]["pid"].clone();
    send(dispatcher.as_u64().unwrap() as u32, Signal::KILL);
    world.wait("another dispatcher", || {
        let pid = &world.json(&["factory", "status"])["services"][0]["pid"];
        pid.is_u64() && *pid != dispatcher
    });
    world.signal("go");
    world.wait_for("a", "merged");
    assert_eq!(
        (world.lines("runs"), world.read("seen.txt")),
        (vec!["a".into()], "made-up key $mine \n".into())
    );
    world.wait("the thumbnail", || world.dir_of("a").join("QuickLook/Thumbnail.png").exists());
    world.wait("sleep to be allowed", || !is_awake(&world));

    for _ in 0..2 {
        world.ok(&["factory", "uninstall"]);
    }
    assert_eq!(world.sh(r#"cd ~; find "$XDG_CONFIG_HOME" .local/share/applications -name '*bop*' -o ! -type d; systemctl --user --all --no-legend list-units 'sh.bop*'; ls "$OLDPWD/.cards/.locks""#), "");
    assert_eq!(world.json(&["factory", "status"])["installed"], false);
}

#[test]
fn two_boards_and_a_run_by_hand_work_side_by_side() {
    let (mut first, mut second) = (World::new(), World::new());
    let _manager = Manager::start(&mut first);
    second.env = first.env.clone();
    second.configure(&format!("sandbox.writable = [{:?}]", first.shared));
    first.implementer("await go; echo a > a.txt");
    first.card("a", json!({}));
    let run = first.start(&["run"]);
    first.wait_for("a", "running");
    let installed = [&first, &second].map(|world| world.json(&["factory", "install"]));
    assert_eq!((states(&installed[0])[0], states(&installed[1])), ("waiting", vec!["running"; 3]));
    assert_eq!(installed[0]["services"][1]["label"], "sh.bop.merge-gate");
    assert_has(installed[1]["services"][1]["label"].as_str().unwrap(), &["sh.bop.merge-gate-"]);
    first.signal("go");
    run.finish().ok();
    first.wait("the services to take over", || first.json(&["factory", "status"])["ok"] == true);
    first.git(&["switch", "-qc", "mine"]);
    first.commit("mine.txt", "mine\n");
    first.git(&["switch", "-q", "main"]);
    first.ok(&["land", "mine"]);
    assert_eq!(first.read("mine.txt"), "mine\n");

    first.sh("mv .cards moved");
    first.ok(&["factory", "uninstall", "--cards-dir", ".cards/"]);
    assert_eq!(first.sh("ls ~/.config/systemd/user | grep -c sh.bop"), "3");
    second.ok(&["run", "Write b"]);
    assert_eq!(second.landed(), ["write-b"]);
    assert_eq!(second.json(&["factory", "status"])["services"], installed[1]["services"]);
}

#[test]
fn status_names_what_the_services_lack_whatever_the_shell_has_and_no_card_fails_for_it() {
    let mut world = World::new();
    let _manager = Manager::start(&mut world);
    let tools = world.home.join(ODD);
    fs::create_dir(&tools).unwrap();
    let interpreter = "#!/bin/sh\nexec /bin/sh \"$@\"\n";
    write_program(&tools.join("my-node"), interpreter);
    write_program(&tools.join("claude"), "#!/usr/bin/env my-node\n[ -n \"$ANTHROPIC_API_KEY\" ]\n");
    write_program(
        &tools.join("mine"),
        "#!/usr/bin/env my-node\necho \"$BOP_JOB_ID\" > \"$1/$BOP_JOB_ID.txt\"\n",
    );
    world.write(".cards/providers.json", r#"{"providers": {"mine": {"command": "mine"}}}"#);
    world.configure(r#"default_providers = ["mine", "claude"]"#);
    world.set_env("PATH", format!("{}:{}", tools.display(), world.sh("echo $PATH")));
    world.ok(&["factory", "install"]);
    world.card("a", json!({}));
    world.wait_for("a", "merged");

    // From here the shell has all that the services lack.
    bop_core::disk::rename_new(&tools.join("my-node"), &world.home.join("my-node")).unwrap();
    world.set_env("PATH", format!("{}:{}", world.home.display(), world.sh("echo $PATH")));
    world.set_env("ANTHROPIC_API_KEY", "made-up");
    assert_has(&world.ok(&["doctor"]), &["installed and logged in"]);
    world.card("b", json!({}));
    let log =
        PathBuf::from(world.json(&["factory", "status"])["logs"].as_str().unwrap()).join("dispatcher.log");
    world.wait("the dispatcher to say so", || world.read(&log).contains("my-node"));
    assert_has(&world.ok(&["factory", "status"]), &["mine needs `my-node`", "claude needs `my-node`"]);
    world.expect("b", "pending");

    world.sh("rm -r .cards/pending/b.jobcard");
    write_program(&tools.join("my-node"), interpreter);
    assert_has(&world.ok(&["factory", "status"]), &["finds no login"]);
    assert!(!world.ok(&["factory", "install"]).contains("finds no login"));

    fs::write(log.with_file_name("keys.env"), "\nKEY=two words\n").unwrap();
    world.sh("systemctl --user restart sh.bop.dispatcher");
    world.wait("the failure", || world.read(&log).contains("line 2"));
    let status = world.json(&["factory", "status"]);
    assert_eq!(states(&status), ["failing", "running", "running"]);
    assert_has(status["services"][0]["reason"].as_str().unwrap(), &["keys.env: line 2"]);
}

#[test]
fn without_a_manager_install_says_so_and_uninstall_clears_up() {
    let mut world = World::new();
    world.set_env("XDG_RUNTIME_DIR", world.shared.clone());
    assert_has(&world.fails(&["factory", "install"]), &["systemctl --user", "bop run"]);
    world.ok(&["factory", "uninstall"]);
    assert_eq!(world.sh("find ~/.config -name '*bop*'"), "");
    assert_has(&world.fails(&["factory", "start"]), &["bop factory install"]);
}
