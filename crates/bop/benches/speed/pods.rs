//! Runs in a real cluster, beside bare Jobs that only sleep, and what each run costs the board's host.

use std::os::unix::fs::symlink;
use std::time::{Duration, Instant};
use std::{fs, thread};

use serde_json::json;

use crate::board::ticks;
use crate::cluster::{Cluster, IMAGE};
use crate::contenders::{Contender, Rig, Work};
use crate::world::{BOP, World};
use crate::{INSTANT, median, terminate};

const AGENT: &str = r#"#!/bin/sh
du -sk /bop/order/repo/.git/objects | cut -f1
case $BOP_JOB_ID in
    held*) while sleep 1; do echo at work; date >> log; done ;;
    *) sleep 2; echo x > card-$BOP_JOB_ID ;;
esac"#;

fn bare_job(cluster: &Cluster, name: &str) {
    let container = json!({
        "name": "sleep", "image": IMAGE, "command": ["sleep", "2"],
        "securityContext": { "allowPrivilegeEscalation": false, "capabilities": { "drop": ["ALL"] } },
    });
    let user =
        json!({ "runAsNonRoot": true, "runAsUser": 1000, "seccompProfile": { "type": "RuntimeDefault" } });
    let pod = json!({ "restartPolicy": "Never", "securityContext": user, "containers": [container] });
    let job = json!({ "apiVersion": "batch/v1", "kind": "Job", "metadata": { "name": name }, "spec": { "template": { "spec": pod } } });
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, job.to_string()).unwrap();
    cluster.kubectl(&["create", "--validate=false", "--filename", file.path().to_str().unwrap()]);
    cluster.kubectl(&["wait", "--for=condition=Complete", "--timeout=5m", &format!("job/{name}")]);
}

fn timed(work: impl FnOnce()) -> Duration {
    let began = Instant::now();
    work();
    began.elapsed()
}

/// The processes below `pid`.
fn descendants(world: &World, pid: u32) -> Vec<u32> {
    let children = world.sh(&format!("pgrep -P {pid} || :"));
    let children = children.lines().map(|child| child.parse().unwrap());
    children.flat_map(|child| [vec![child], descendants(world, child)].concat()).collect()
}

pub fn beside_bare_jobs() {
    let cluster = Cluster::start(&[BOP]);
    let mut rig = Rig::new(&Work { cards: 0, files: 2000, ..INSTANT });
    rig.queue(Contender::Bop);
    symlink(cluster.program(), rig.world.bin().join("kubectl")).unwrap();
    rig.world.set_env("KUBECONFIG", cluster.kubeconfig());
    let world = &rig.world;
    world.write("agent.sh", AGENT);
    world.sh(
        "for n in $(seq 20); do head -c 1000000 /dev/urandom > old; git add old; git commit -qm old; done
        chmod +x agent.sh; git rm -q old; git add agent.sh; git commit -qm agent; git gc -q",
    );
    world.write(
        ".cards/providers.json",
        &json!({"providers": {"agent": {"command": "./agent.sh"}}}).to_string(),
    );
    let configure = |workers: usize| {
        let cluster = format!("kubernetes.namespace = 'agents'\nkubernetes.image = '{IMAGE}'");
        world.configure(&format!("executor = 'kubernetes'\nmax_workers = {workers}\n{cluster}"));
    };
    let run = |ids: &[String]| {
        ids.iter().for_each(|id| world.card(id, json!({})));
        ids.iter().for_each(|id| world.wait_for(id, "done"));
    };
    configure(8);
    let dispatcher = world.start(&["dispatcher"]);

    let round = |number| {
        let name = format!("one{number}");
        (timed(|| bare_job(&cluster, &name)), timed(|| run(std::slice::from_ref(&name))))
    };
    let (bare, own): (Vec<_>, Vec<_>) = (0..11).map(round).unzip();
    println!("one run of 2 s, median of 11: a bare Job {:.2?}; bop {:.2?}", median(bare), median(own));
    let shipped = world.read(world.dir_of("one0").join("logs/stdout.log"));
    println!(
        "{} KB of objects are shipped, of {} KB",
        shipped.trim(),
        world.sh("du -sk .git/objects | cut -f1")
    );

    let ids = Vec::from_iter((0..40).map(|number| format!("many{number}")));
    let bare = timed(|| {
        let lane = |ids: &[String]| ids.iter().for_each(|id| bare_job(&cluster, id));
        thread::scope(|scope| ids.chunks(5).for_each(|ids| _ = scope.spawn(|| lane(ids))));
    });
    let (before, own) = (ticks(dispatcher.pid()), timed(|| run(&ids)));
    world.wait("the runners to end", || descendants(world, dispatcher.pid()).is_empty());
    let cost = (ticks(dispatcher.pid()) - before) * 10 / 40;
    println!(
        "40 such runs, 8 at a time: bare Jobs {bare:.1?}; bop {own:.1?}, with {cost} ms of the host's processor a run"
    );

    configure(40);
    let ids = Vec::from_iter((0..40).map(|number| format!("held{number}")));
    ids.iter().for_each(|id| world.card(id, json!({})));
    ids.iter().for_each(|id| world.wait("its log", || world.ok(&["logs", id]).contains("at work")));
    let processes = descendants(world, dispatcher.pid());
    let all_ticks = || processes.iter().map(|&pid| ticks(pid)).sum::<u64>();
    let before = all_ticks();
    thread::sleep(Duration::from_secs(60));
    let share = |pid| {
        world.sh(&format!("awk '/^Pss:/ {{ print $2 }}' /proc/{pid}/smaps_rollup")).parse::<f64>().unwrap()
    };
    println!(
        "40 at work, each with a line a second and a change at each checkpoint: {:.1} MB and {:.2}% of a core each",
        processes.iter().map(share).sum::<f64>() / 1024.0 / 40.0,
        (all_ticks() - before) as f64 / 60.0 / 40.0
    );
    ids.iter().for_each(|id| drop(world.ok(&["kill", id])));
    terminate(dispatcher);
}
