//! Runs as Kubernetes Jobs.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::symlink;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use rustix::process::Signal;
use serde_json::json;

use crate::cluster::{Cluster, IMAGE};
use crate::stand_in::{StandIn, path_with};
use crate::world::{BOP, World, assert_has, eventually, send};

const KEY: &str = "sk-not-a-real-key-0123456789";

/// `pause n` is an agent at work, which the host's process table shows by job and pod.
const PRELUDE: &str = r#"#!/bin/sh
cd "$1" || exit 1
OUT=$BOP_CARD_DIR/output
pause() { sh -c "sleep $1; :" "at-work $BOP_JOB_ID $(hostname)"; }
[ "$BOP_STAGE" != qa ] || { git diff main...HEAD --name-only; echo 'VERDICT: PASS'; exit; }
"#;

/// A board that uses the cluster, with an agent that is a script in its repository.
fn world_in(cluster: &Cluster, script: &str) -> World {
    let mut world = World::new();
    symlink(cluster.program(), world.bin().join("kubectl")).unwrap();
    world.set_env("KUBECONFIG", cluster.kubeconfig());
    world.write("tools/agent.sh", &format!("{PRELUDE}{script}\n"));
    world.sh("chmod +x tools/agent.sh; git add tools; git commit -qm agent");
    let providers = ["agent", "limited"].map(|name| (name, json!({ "command": "tools/agent.sh" })));
    world.write(".cards/providers.json", &json!({ "providers": BTreeMap::from(providers) }).to_string());
    configure(&world, "");
    world
}

fn configure(world: &World, settings: &str) {
    let image =
        if settings.contains("image") { String::new() } else { format!("kubernetes.image = '{IMAGE}'") };
    world
        .configure(&format!("executor = 'kubernetes'\nkubernetes.namespace = 'agents'\n{image}\n{settings}"));
}

fn add_submodule(world: &World) {
    world.sh(
        "git init -q ../lib; echo library > ../lib/lib.txt; git -C ../lib add .; git -C ../lib commit -qm lib
        git -c protocol.file.allow=always submodule --quiet add ../lib lib; git commit -qm lib",
    );
}

fn saved_in_submodule(world: &World) -> String {
    world.sh("cd lib; git show $(git for-each-ref --format='%(refname):lib.txt' refs/bop/saved)")
}

fn wait_for_log(world: &World, id: &str, text: &str) {
    world.wait(&format!("{id} to say {text}"), || world.bop(&["logs", id]).stdout.contains(text));
}

fn pod_of(cluster: &Cluster, id: &str) -> [String; 3] {
    let mut pod = None;
    assert!(eventually(|| {
        pod = cluster.pods().into_iter().find(|[card, ..]| card == id);
        pod.is_some()
    }));
    pod.unwrap()
}

fn outcomes(world: &World, id: &str) -> Vec<String> {
    let runs = world.meta(id)["runs"].as_array().unwrap().clone();
    runs.iter().map(|run| run["outcome"].as_str().unwrap().to_owned()).collect()
}

fn assert_nothing_is_left(cluster: &Cluster, world: &World) {
    assert_eq!(cluster.kubectl(&["get", "jobs", "--output=name"]), "");
    world.wait("the pods to go", || cluster.kubectl(&["get", "pods", "--output=name"]).is_empty());
    assert_eq!(world.sh("find ~/.cache -name run.json; git fsck --no-dangling --no-progress 2>&1"), "");
}

/// Runs `story`, and all the while looks for a job with two agents at work.
fn with_one_agent_a_job(world: &World, story: impl FnOnce()) {
    struct Over<'a>(&'a AtomicBool);
    impl Drop for Over<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut seen = 0;
            while !is_over.load(Ordering::Relaxed) {
                let listed =
                    world.sh("ps -eo args | sed -n 's/^sh -c sleep.* at-work //p' | sort -u; sleep 0.3");
                let jobs = BTreeSet::from_iter(listed.lines().map(|line| line.split(' ').next()));
                assert_eq!(jobs.len(), listed.lines().count(), "two agents at once:\n{listed}");
                seen += jobs.len();
            }
            assert!(seen > 0, "no agent was seen at work");
        });
        let _over = Over(&is_over);
        story();
    });
}

#[test]
fn a_pod_gets_a_whole_workspace_and_no_more_and_gives_back_all_but_its_keys() {
    let cluster = Cluster::start(&[BOP]);
    cluster.kubectl(&["create", "secret", "generic", "keys", &format!("--from-literal=API_KEY={KEY}")]);
    let world = world_in(
        &cluster,
        r#"case $BOP_JOB_ID in
        looks)
            echo "user $(id -u), slot $BOP_SLOT, $(cat .env lib/lib.txt prepared $BOP_CARD_DIR/sketch.txt | xargs)" > seen.txt
            echo "commits $(git rev-list --count HEAD), key ${#API_KEY}, token $(ls /var/run/secrets 2>/dev/null | wc -l)" >> seen.txt
            git add seen.txt; git commit -qm 'its own commit'
            echo changed > lib/lib.txt; echo left > left.txt
            printf 'the key is %s\n\377\r\n' "$API_KEY"; echo "$API_KEY" >&2
            echo "Used $API_KEY." | tee "$OUT/result.md" > "$OUT/memory.md"
            echo '[{id: dealt, spec: x}]' > "$OUT/cards.yaml"
            echo '{"completion_tokens": 7}' > "$OUT/run.json" ;;
        leaks) echo "bad key $API_KEY" >&2; exit 1 ;;
        sealed) echo x > sealed.txt; mkdir "$OUT/a"; echo x > "$OUT/a/b"; chmod 0 "$OUT/a/b" ;;
        chatty) head -c 5000000 /dev/zero; echo x > chatty.txt ;;
        killed | slow) echo $BOP_JOB_ID > $BOP_JOB_ID.txt; echo at work; pause 600 ;;
        spendthrift) echo '{"completion_tokens": 99}' > "$OUT/run.json"; pause 600 ;;
        *) [ $BOP_PROVIDER != limited ] || exit 75; echo x > $BOP_JOB_ID.txt ;;
        esac"#,
    );
    add_submodule(&world);
    world.sh("echo .env > .worktreeinclude; echo .env > .gitignore; echo private > .env; git add .; git commit -qm more");
    let settings = "kubernetes.secret = 'keys'\nkubernetes.resources.requests.cpu = '10m'\nworkspace.setup = ['echo ready > prepared']";
    configure(&world, &format!("{settings}\nmax_workers = 8"));
    assert_has(&world.ok(&["doctor"]), &["a pod starts, and has agent"]);

    world.card("looks", json!({ "stage_chain": ["implement", "qa"] }));
    world.write(".cards/pending/looks.jobcard/sketch.txt", "attached\n");
    world.card("slow", json!({ "timeout_seconds": 2 }));
    world.card("spendthrift", json!({ "stage_budgets": { "implement": 50 } }));
    world.card("failover", json!({ "provider_chain": ["claude", "limited", "agent"] }));
    world.card("builtin", json!({ "provider_chain": ["mock"] }));
    ["leaks", "chatty", "killed", "sealed"].iter().for_each(|id| world.card(id, json!({})));
    let (follower, run) = (world.start(&["logs", "-f", "killed"]), world.start(&["run"]));
    world.wait("the log to be followed", || follower.printed().contains("at work"));
    assert!(!cluster.kubectl(&["get", "jobs,pods", "--output=json"]).contains(KEY));
    world.ok(&["kill", "killed"]);
    assert_has(&run.finish().stdout, &["5 landed, 5 failed"]);

    let seen = "user 1000, slot N, private library ready attached\ncommits 1, key 28, token 0\n";
    assert_eq!(world.sh("sed 's/slot [1-8],/slot N,/' seen.txt") + "\n", seen);
    assert_eq!(world.git(&["ls-files", "left.txt", "prepared", ".env"]), "left.txt");
    assert_eq!(saved_in_submodule(&world), "changed");
    let log = std::fs::read(world.dir_of("looks").join("logs/stdout.log")).unwrap();
    assert_eq!(log, [b"the key is ", "*".repeat(KEY.len()).as_bytes(), b"\n\xff\r\n"].concat());
    assert_eq!(world.sh(&format!("grep -rl {KEY} .cards || :; git log | grep {KEY} || :")), "");
    assert_eq!(world.meta("looks")["runs"][0]["completion_tokens"], 7);
    assert_eq!(
        world.read(world.dir_of("looks-qa").join("logs/stdout.log")),
        "left.txt\nseen.txt\nVERDICT: PASS\n"
    );
    assert_eq!(world.dir_of("chatty").join("logs/stdout.log").metadata().unwrap().len(), 5_000_000);
    assert_eq!(outcomes(&world, "failover"), ["rate_limited", "rate_limited", "success"]);
    assert_has(&world.ok(&["status"]), &["in the pod, claude is not installed"]);
    for (id, reason) in [
        ("leaks", "bad key ****"),
        ("slow", "timed out after 2 s"),
        ("spendthrift", "budget of 50"),
        ("sealed", "could not send back"),
    ] {
        assert_has(&world.reason(id), &[reason]);
    }
    assert_eq!(
        world.git(&["show", "job/killed:killed.txt", "job/slow:slow.txt", "job/sealed:sealed.txt"]),
        "killed\nslow\nx"
    );
    assert_nothing_is_left(&cluster, &world);
}

#[test]
fn claude_works_in_a_pod_with_its_key_from_the_secret_and_the_job_lands() {
    const PORT: &str = "8080";
    let programs =
        ["claude", "bash"].map(|name| which::which_in(name, Some(path_with("claude")), "/").unwrap());
    let cluster = Cluster::start(&[BOP, programs[0].to_str().unwrap(), programs[1].to_str().unwrap()]);
    let world = world_in(&cluster, "");
    let variables = format!(
        "ANTHROPIC_API_KEY={KEY}\nANTHROPIC_BASE_URL=http://127.0.0.1:{PORT}\n\
         CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1\nDISABLE_AUTOUPDATER=1\n"
    );
    let file = world.home.join("keys.env");
    std::fs::write(&file, variables).unwrap();
    cluster.kubectl(&["create", "secret", "generic", "keys", "--from-env-file", file.to_str().unwrap()]);
    // Set-up holds the agent back until its model is there, and shows the pod in the host's process table.
    // The gate runs it too, without the Secret.
    let wait = r#"sh -c "until [ -e /tmp/model ]; do sleep 0.1; done" "model-for $(hostname)""#;
    let setup = format!(r#"[ -z "$ANTHROPIC_API_KEY" ] || {wait}"#);
    configure(&world, &format!("kubernetes.secret = 'keys'\nworkspace.setup = ['{setup}']"));
    let check = "grep -x 'hi from user 1000' hello.txt";
    world.card("hello", json!({ "provider_chain": ["claude"], "acceptance_criteria": [check] }));

    let run = world.start(&["run"]);
    let [_, pod, _] = pod_of(&cluster, "hello");
    let find = format!("pgrep --oldest -f '[m]odel-for {pod}$' || :");
    world.wait("set-up to begin", || !world.sh(&find).is_empty());
    let work = r#"echo "hi from user $(id -u)" > hello.txt; echo "the key is $ANTHROPIC_API_KEY""#;
    let model = StandIn::start_beside(
        world.sh(&find).parse().unwrap(),
        &["--port", PORT, "--key", KEY, "--command", work, "--text", "Said hello."],
    );
    cluster.kubectl(&["exec", &pod, "--", "touch", "/tmp/model"]);
    run.finish().ok();

    assert_eq!((world.landed(), outcomes(&world, "hello")), (vec!["hello".into()], vec!["success".into()]));
    assert_eq!(world.git(&["diff", "--name-only", "main~", "main"]), "hello.txt");
    assert_eq!(world.read(world.dir_of("hello").join("output/result.md")), "Said hello.\n");
    assert_eq!(world.meta("hello")["runs"][0]["completion_tokens"], 40);
    assert_has(&model.requests(), &["Do hello."]);
    assert_has(&world.ok(&["logs", "hello"]), &["the key is ****"]);
    assert_eq!(world.sh(&format!("grep -rl {KEY} .cards || :")), "");
    assert_nothing_is_left(&cluster, &world);
}

#[test]
fn what_keeps_pods_from_starting_is_a_reason_and_fails_no_card() {
    let cluster = Cluster::start(&[BOP]);
    let world = world_in(&cluster, "echo x > x.txt");
    world.card("a", json!({}));
    let is_told = |settings: &str, reason: &str| {
        configure(&world, settings);
        world.bop(&["run"]);
        world.expect("a", "pending");
        assert_has(&world.reason("a"), &["kubernetes needs you", reason]);
        let findings = world.bop(&["--json", "doctor"]).stdout.parse::<serde_json::Value>().unwrap();
        let error =
            findings["findings"].as_array().unwrap().iter().find(|finding| finding["level"] == "error");
        assert_has(&error.unwrap().to_string(), &[reason]);
    };
    is_told("kubernetes.image = 'localhost/absent:1'", "localhost/absent:1");
    is_told("kubernetes.image = 'localhost/pause:test'", "executable file not found");
    is_told("kubernetes.secret = 'absent'", "not found");
    is_told("kubernetes.resources.requests.cpu = 1000\nkubernetes.start_seconds = 2", "Insufficient cpu");
    for (rule, reason) in [(0, "cannot create resource"), (1, "cannot list resource"), (2, "pods/exec")] {
        let role = cluster.kubectl(&["get", "role", "bop", "--output=jsonpath={.rules}"]);
        let removal = json!([{ "op": "remove", "path": format!("/rules/{rule}") }]).to_string();
        cluster.kubectl(&["patch", "role", "bop", "--type=json", "--patch", &removal]);
        is_told("", reason);
        cluster.kubectl(&["patch", "role", "bop", "--patch", &format!(r#"{{"rules": {role}}}"#)]);
    }
    world.ok(&["run"]);
    assert_eq!(world.landed(), ["a"]);
    assert_nothing_is_left(&cluster, &world);
}

#[test]
fn no_work_is_lost_with_a_transfer_a_runner_a_pod_or_the_api_server() {
    let cluster = Cluster::start(&[BOP]);
    let world = world_in(
        &cluster,
        r#"[ $BOP_JOB_ID != large ] || { head -c 3000000 /dev/urandom > made.bin; md5sum *.bin > sums; exit; }
        [ ! -e $BOP_JOB_ID.txt ] || { echo second >> $BOP_JOB_ID.txt; exit; }
        echo first > $BOP_JOB_ID.txt; echo at work; pause 600"#,
    );
    world.sh("head -c 3000000 /dev/urandom > given.bin; git add .; git commit -qm large");
    cluster.cuts.iter().for_each(|cuts| cuts.store(2, Ordering::SeqCst));
    world.card("large", json!({}));
    world.ok(&["run"]);
    assert_eq!(cluster.cuts.each_ref().map(|cuts| cuts.load(Ordering::SeqCst)), [0, 0]);
    assert_eq!(
        (world.sh("md5sum *.bin") + "\n", outcomes(&world, "large")),
        (world.read("sums"), vec!["success".into()])
    );

    let ids = ["orphaned", "deleted", "waiting"];
    ids.iter().for_each(|id| world.card(id, json!({})));
    with_one_agent_a_job(&world, || {
        let run = world.start(&["run"]);
        ids.iter().for_each(|id| wait_for_log(&world, id, "at work"));
        send(world.runner("orphaned"), Signal::KILL);
        cluster.kubectl(&["delete", "pod", &pod_of(&cluster, "deleted")[1], "--wait=false"]);
        ["orphaned", "deleted"].iter().for_each(|id| world.wait_for(id, "merged"));

        let server = cluster.api_server();
        send(server, Signal::STOP);
        world.wait("the reason", || world.reason("waiting").contains("the cluster cannot be reached"));
        world.wait("the agent to stop", || world.sh("pgrep -f 'at-work [w]aiting' || :").is_empty());
        send(server, Signal::CONT);
        run.finish().ok();
    });
    for (id, first) in ids.into_iter().zip(["died", "died", "interrupted"]) {
        assert_eq!(outcomes(&world, id), [first, "success"], "{id}");
        assert_eq!(world.read(format!("{id}.txt")), "first\nsecond\n");
    }
    assert_nothing_is_left(&cluster, &world);
}

#[test]
fn forty_jobs_land_once_each_while_a_pod_is_deleted_a_node_is_cut_off_and_the_dispatcher_is_killed() {
    let cluster = Cluster::start(&[BOP]);
    let world = world_in(
        &cluster,
        r#"if [ $BOP_JOB_ID = stranded ] && [ ! -e stranded.txt ]; then
            echo fetched | tee lib/lib.txt > stranded.txt; echo note > "$OUT/memory.md"
            until [ -e /tmp/cut ]; do pause 1; done
            pause 5; echo superseded >> stranded.txt; pause 600
        fi
        [ $BOP_JOB_ID != deleted ] || [ -e deleted.txt ] || { touch deleted.txt; echo at work; pause 600; }
        pause 1; echo done >> $BOP_JOB_ID.txt"#,
    );
    add_submodule(&world);
    configure(&world, "max_workers = 8\nkubernetes.resources.requests.cpu = '100m'");
    let mut ids = Vec::from_iter(
        ["deleted".into(), "stranded".into()].into_iter().chain((3..=40).map(|n| format!("job-{n:02}"))),
    );
    let deal = |id: &String| world.card(id, json!({ "stage_chain": ["implement", "qa"] }));
    let mut nodes = BTreeSet::new();
    with_one_agent_a_job(&world, || {
        ids[..2].iter().for_each(deal);
        let (dispatcher, _gate) = (world.start(&["dispatcher"]), world.start(&["merge-gate"]));
        // A checkpoint brings the agent's note with its work.
        world.wait("a checkpoint", || {
            world.repo.join(".cards/running/stranded.jobcard/output/memory.md").exists()
        });
        ids[2..].iter().for_each(deal);
        world.wait("both nodes to be used", || {
            nodes.extend(cluster.pods().into_iter().map(|[.., node]| node));
            nodes.len() == 2
        });
        cluster.kubectl(&["delete", "pod", &pod_of(&cluster, "deleted")[1], "--wait=false"]);
        world.wait("its run to end", || world.bop(&["--json", "inspect", "deleted"]).stdout.contains("died"));
        let [_, pod, node] = pod_of(&cluster, "stranded");
        cluster.kubectl(&["exec", &pod, "--", "touch", "/tmp/cut"]);
        cluster.set_link(&node, "down");
        dispatcher.stop(Signal::KILL);
        let _dispatcher = world.start(&["dispatcher"]);
        world.wait("the pod to be given up", || {
            world.bop(&["--json", "inspect", "stranded"]).stdout.contains("died")
        });
        cluster.set_link(&node, "up");
        ids.iter().for_each(|id| world.wait_for(id, "merged"));
    });
    let mut landed = world.landed();
    landed.sort();
    ids.sort();
    assert_eq!(landed, ids);
    assert_eq!(world.read("stranded.txt"), "fetched\ndone\n");
    assert_eq!(saved_in_submodule(&world), "fetched");
    assert_has(&world.ok(&["logs", "stranded"]), &["saved the changes to the submodule lib"]);
    assert_eq!(world.read("deleted.txt"), "done\n");
    assert_nothing_is_left(&cluster, &world);
}
