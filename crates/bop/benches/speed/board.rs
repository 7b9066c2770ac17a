//! Commands and idle services on a board with a long past, or a long queue.

use std::time::{Duration, Instant};
use std::{fs, thread};

use serde_json::json;

use crate::contenders::{Contender, Rig, Work};
use crate::world::{BOP, World};
use crate::{INSTANT, median, terminate};

/// Each with `{}` for a number that differs from one call to the next.
const COMMANDS: [&str; 17] = [
    "new implement new{} --spec x",
    "inspect held",
    "inspect old0",
    "logs held",
    "diff held",
    "approve held",
    "edit held",
    "kill new{}",
    "retry new{}",
    "inspect typo",
    "dispatcher --once --max-workers 1",
    "status",
    "list",
    "gantt",
    "events",
    "doctor",
    "inspect held --html",
];

/// A board with a job that waits for approval, and `count` copies of one that has merged.
fn board(count: usize) -> World {
    let mut world = World::new();
    world.set_env("EDITOR", "true");
    world.card("old0", json!({}));
    world.card("held", json!({"decision_required": true}));
    world.ok(&["run"]);
    world.configure("default_providers = []");
    let meta = world.read(".cards/merged/old0.jobcard/meta.json");
    for number in 1..count {
        let dir = world.repo.join(format!(".cards/merged/old{number}.jobcard"));
        fs::create_dir(&dir).unwrap();
        fs::write(dir.join("meta.json"), meta.replace("old0", &format!("old{number}"))).unwrap();
    }
    world.sh("sync");
    world
}

fn time(world: &World, program: &str, args: &str, round: usize) -> Duration {
    let mut command = world.command(program);
    command
        .args(args.replace("{}", &round.to_string()).split(' '))
        .stdout(std::process::Stdio::null())
        .stderr(std::process::Stdio::null());
    let began = Instant::now();
    let status = command.status().unwrap();
    assert!(status.success() || ["inspect typo", "doctor"].contains(&args), "{args}: {status}");
    began.elapsed()
}

fn peak_megabytes(world: &World, args: &str) -> f64 {
    let ran = world
        .spawn(world.command("time").args(["-f", "%M", BOP]).args(args.replace("{}", "-last").split(' ')))
        .finish();
    ran.stderr.lines().last().unwrap().parse::<f64>().unwrap() / 1024.0
}

/// A figure in MB from the kernel's account of a process.
fn megabytes(pid: u32, field: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    value.trim_matches(|c: char| !c.is_ascii_digit()).parse::<f64>().unwrap() / 1024.0
}

/// The rest of what is resident is the program's file, which all of bop's processes share.
fn memory(pid: u32) -> String {
    format!("{:.1} MB at its peak, {:.1} MB its own", megabytes(pid, "VmHWM"), megabytes(pid, "RssAnon"))
}

/// The processor time that a process and its children have used.
pub fn ticks(pid: u32) -> u64 {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    stat.rsplit_once(") ")
        .unwrap()
        .1
        .split(' ')
        .skip(11)
        .take(4)
        .map(|ticks| ticks.parse::<u64>().unwrap())
        .sum()
}

pub fn large() {
    let (small, large) = (board(1), board(100_000));
    let listing = median((0..11).map(|round| time(&large, "ls", "-f .cards/merged", round)).collect());
    println!("`ls -f` on 100,000 merged cards: {listing:.1?}");
    for args in COMMANDS {
        let (on_small, on_large): (Vec<_>, Vec<_>) =
            (0..11).map(|round| (time(&small, BOP, args, round), time(&large, BOP, args, round))).unzip();
        let (on_small, on_large) = (median(on_small), median(on_large));
        let ratios = (on_large.div_duration_f64(on_small), on_large.div_duration_f64(listing));
        let peak = peak_megabytes(&large, args);
        println!(
            "{args}: {on_small:.1?} small, {on_large:.1?} large ({:.1}x; {:.1}x `ls -f`), {peak:.0} MB",
            ratios.0, ratios.1
        );
    }

    let began = Instant::now();
    let server = large.start(&["serve", "--port", "0"]);
    large.wait("its address", || server.printed().contains('\n'));
    let page = ureq::get(server.printed().lines().next().unwrap())
        .config()
        .proxy(None)
        .build()
        .call()
        .unwrap()
        .body_mut()
        .read_to_string()
        .unwrap();
    assert!(page.contains("held"));
    println!("serve, from its start to its first page: {:.1?}, {}", began.elapsed(), memory(server.pid()));
    drop(server);

    large.sh("rm -r .cards/pending/*");
    large.configure("");
    large.implementer("touch $SHARED/started; await go; echo x > x");
    let services = [large.start(&["dispatcher"]), large.start(&["merge-gate"])];
    large.card("one", json!({}));
    large.wait_for_signal("started");
    println!("a runner: {}", memory(large.runner("one")));
    large.signal("go");
    large.wait_for("one", "merged");
    thread::sleep(Duration::from_secs(2));
    let before = services.each_ref().map(|service| ticks(service.pid()));
    thread::sleep(Duration::from_secs(60));
    for ((service, before), name) in services.into_iter().zip(before).zip(["dispatcher", "gate"]) {
        println!(
            "the idle {name}: {} ticks of 10 ms in 60 s, {}",
            ticks(service.pid()) - before,
            memory(service.pid())
        );
        terminate(service);
    }
}

/// The first 200 cards of queues of two lengths should take the same time.
pub fn many_pending() {
    for cards in [1000, 10_000] {
        let rig = Rig::new(&Work { cards, ..INSTANT });
        let services = rig.start(Contender::Bop);
        let began = Instant::now();
        rig.world.wait("200 cards", || rig.has_landed(199));
        let (took, peak) = (began.elapsed(), megabytes(services[0].pid(), "VmHWM"));
        services.into_iter().for_each(terminate);
        println!("{cards} pending: the first 200 land in {took:.1?}, with the dispatcher at {peak:.0} MB");
        for args in ["status", "list", "inspect 900", "new implement new{} --spec x"] {
            println!(
                "  {args}: {:.1?}",
                median((0..5).map(|round| time(&rig.world, BOP, args, round)).collect())
            );
        }
    }
}
