use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};

use bop_core::board::card::Card;
use bop_core::board::{Board, State};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::world::{World, assert_has, send};

fn parse(lines: &str) -> Vec<Value> {
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn outline(events: &[Value]) -> Vec<String> {
    let words = |event: &Value| {
        format!(
            "{} {} {}",
            event["eventType"], event["job"]["name"], event["run"]["facets"]["bop_run"]["stage"]
        )
    };
    events.iter().map(|event| words(event).replace('"', "")).collect()
}

/// Asserts that each run and turn at the gate that the cards record has a START and one ending, and no other has.
#[track_caller]
pub fn assert_each_run_is_told_once(world: &World, context: &str) {
    let mut recorded = Vec::new();
    let visit = |card: Card| recorded.extend(card.meta.runs.into_iter().chain(card.meta.gate_runs));
    Board::at(&world.repo.join(".cards")).unwrap().each_card(&State::ALL, visit).unwrap();
    let mut expected = Vec::from_iter(
        recorded.iter().flat_map(|run| [true, false].map(|starts| (run.run_id.as_str(), starts))),
    );
    let events = parse(&world.ok(&["events", "--json"]));
    let mut told = Vec::from_iter(
        events.iter().map(|event| (event["run"]["runId"].as_str().unwrap(), event["eventType"] == "START")),
    );
    [&mut expected, &mut told].into_iter().for_each(|runs| runs.sort_by_key(|run| run.0));
    assert_eq!(told, expected, "{context}: {:#?}", outline(&events));
}

#[test]
fn runs_and_landings_carry_their_job_commits_and_usage() {
    let world = World::new();
    world.implementer(r#"echo x > "$BOP_JOB_ID"; echo '{"model": "m", "prompt_tokens": 7, "completion_tokens": 3}' > "$OUT/run.json""#);
    let (base, follower) =
        (world.git(&["rev-parse", "main"]), world.start(&["events", "-f", "--json", "--card", "greet"]));
    world.ok(&["run", "Other"]);
    world.ok(&["run", "Greet"]);
    world.wait("six events", || follower.printed().matches('\n').count() == 6);
    let events = parse(&follower.stop(Signal::INT).ok());
    let expected = ["greet implement", "greet-qa qa", "greet-qa gate"]
        .map(|run| ["START", "COMPLETE"].map(|kind| format!("{kind} {run}")));
    assert_eq!(outline(&events), expected.concat());
    assert!(events.iter().all(|event| event["run"]["facets"]["parent"]["job"]["name"] == "greet"));
    let own = &events[1]["run"]["facets"]["bop_run"];
    assert_eq!(
        json!([own["provider"], own["model"], own["promptTokens"], own["completionTokens"]]),
        json!(["agent", "m", 7, 3])
    );
    let commit = |event: &Value, side: &str| event[side][0]["facets"]["version"]["datasetVersion"].clone();
    assert_eq!(commit(&parse(&world.ok(&["events", "--json"]))[1], "inputs"), base);
    assert_eq!(commit(&events[5], "inputs"), commit(&events[1], "outputs"));
    assert_eq!(commit(&events[5], "outputs"), world.git(&["rev-parse", "main"]));
    assert_eq!(parse(&world.ok(&["events", "--json", "-n", "2"])), events[4..]);
}

#[test]
fn a_run_whose_runner_was_killed_ends_once_with_the_error() {
    let world = World::new();
    world.agent(r#"echo x > x; touch "$SHARED/started"; await go"#);
    world.card("job", json!({}));
    let run = world.start(&["run"]);
    world.wait_for_signal("started");
    send(world.runner("job"), Signal::KILL);
    world.wait("a second run", || world.lines("runs").len() == 2);
    world.signal("go");
    run.finish().ok();
    let events = parse(&world.ok(&["events", "--json"]));
    assert_eq!(
        outline(&events)[..4],
        ["START", "FAIL", "START", "COMPLETE"].map(|kind| format!("{kind} job implement"))
    );
    assert_each_run_is_told_once(&world, "after a killed runner");
    assert_has(
        &world.ok(&["events"]),
        &[events[1]["run"]["facets"]["errorMessage"]["message"].as_str().unwrap()],
    );
}

/// Answers one request with `status`, and returns its body.
fn answer(collector: &TcpListener, status: u16) -> String {
    let mut request = BufReader::new(collector.accept().unwrap().0);
    let head: Vec<_> =
        request.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    assert_eq!(head[0], "POST /api/v1/lineage HTTP/1.1");
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")).unwrap();
    let mut body = String::new();
    request.by_ref().take(length.parse().unwrap()).read_to_string(&mut body).unwrap();
    write!(
        request.get_mut(),
        "HTTP/1.1 {status} X\r\nLocation: /login\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"
    )
    .unwrap();
    body
}

#[test]
fn a_collector_that_was_down_gets_every_event_once_and_in_order() {
    assert_catches_up_after(503);
}

#[test]
fn a_collector_that_was_behind_a_login_page_gets_every_event_once_and_in_order() {
    assert_catches_up_after(302);
}

fn assert_catches_up_after(outage: u16) {
    let mut world = World::new();
    let collector = TcpListener::bind("127.0.0.1:0").unwrap();
    world.set_env("OPENLINEAGE_URL", format!("http://{}", collector.local_addr().unwrap()));
    let (is_up, (sender, received)) = (Arc::new(AtomicBool::new(false)), mpsc::channel());
    let state = Arc::clone(&is_up);
    std::thread::spawn(move || {
        loop {
            let up = state.load(Ordering::SeqCst);
            let body = answer(&collector, if up { 201 } else { outage });
            sender.send((up, body)).unwrap();
        }
    });
    world.ok(&["run", "Greet"]);
    world.wait("the outage to be reported", || {
        world.bop(&["events", "--send"]).stderr.contains(&outage.to_string())
    });
    is_up.store(true, Ordering::SeqCst);
    world.wait("all to be sent", || world.bop(&["events", "--send"]).stdout == "Sent 0 events.\n");
    world.ok(&["run", "Wave"]);
    let mut taken = String::new();
    world.wait("the second job's events", || {
        taken.extend(received.try_iter().filter(|(up, _)| *up).map(|(_, body)| body));
        taken.lines().count() >= 12
    });
    assert_eq!(taken, world.read(".cards/events.jsonl"));
    world.wait("the sender to end", || world.bop(&["events", "--send"]).stdout == "Sent 0 events.\n");
}

#[test]
fn a_collector_that_never_answers_holds_nothing_up() {
    let mut world = World::new();
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    world.set_env("OPENLINEAGE_URL", format!("http://{}", silent.local_addr().unwrap()));
    world.ok(&["run", "Greet"]);
    assert_eq!(world.landed(), ["greet"]);
    world.set_env("OPENLINEAGE_URL", format!("https://{}", silent.local_addr().unwrap()));
    assert_has(&world.fails(&["events", "--send"]), &["http://", "proxy"]);
}
