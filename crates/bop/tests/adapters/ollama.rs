//! `ollama-local`, against a server that gives prepared replies, most of them recorded from a real Ollama.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::process::Command;
use std::sync::mpsc::{self, Receiver};

use serde_json::{Value, json};

use crate::bench::Bench;
use crate::world::World;

type Reply = (u16, String);

fn recorded(case: &str) -> Reply {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../testkit/transcripts/ollama");
    let part = |extension| fs::read_to_string(format!("{folder}/{case}.{extension}")).unwrap();
    (part("status").trim().parse().unwrap(), part("body"))
}

fn ok(body: Value) -> Reply {
    (200, body.to_string())
}

fn calls(tool: &str, arguments: Value) -> Reply {
    let call = json!({"function": {"name": tool, "arguments": arguments}});
    ok(json!({"message": {"tool_calls": [call]}, "done": true}))
}

fn served(bench: &Bench, replies: Vec<Reply>, timeout_seconds: u32) -> (Command, Receiver<Value>) {
    served_by("0.24.0", bench, replies, timeout_seconds)
}

/// A server's address, and the requests that it gets. After the last reply it falls silent.
fn server(version: &str, mut replies: Vec<Reply>) -> (String, Receiver<Value>) {
    replies.insert(0, ok(json!({"version": version})));
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let (sender, requests) = mpsc::channel();
    std::thread::spawn(move || {
        for (status, body) in replies {
            let mut stream = BufReader::new(listener.accept().unwrap().0);
            let head = (&mut stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
            let head: Vec<_> = head.collect();
            assert!(head[0].contains(" /api/"), "asked as a proxy: {}", head[0]);
            let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
            let mut request = vec![0; length.unwrap_or(0)];
            stream.read_exact(&mut request).unwrap();
            sender.send(serde_json::from_slice(&request).unwrap_or_default()).unwrap();
            write!(stream.get_mut(), "HTTP/1.1 {status} Prepared\r\nconnection: close\r\n\r\n{body}")
                .unwrap();
        }
        loop {
            std::thread::park();
        }
    });
    (address, requests)
}

/// The adapter, and the requests that it makes.
fn served_by(
    version: &str,
    bench: &Bench,
    replies: Vec<Reply>,
    timeout_seconds: u32,
) -> (Command, Receiver<Value>) {
    let (address, requests) = server(version, replies);
    let mut adapter = bench.adapter("ollama-local", timeout_seconds);
    adapter.env("OLLAMA_HOST", &address).env("ALL_PROXY", format!("http://{address}"));
    adapter.env("BOP_MODEL", "smol").env("PATH", "/usr/bin:/bin");
    (adapter, requests)
}

#[test]
fn it_edits_files_and_hears_of_its_mistakes() {
    let bench = Bench::new("Greet.");
    let replies = vec![
        recorded("tool_call"),
        calls("write_file", json!({"path": "src/a.txt", "content": "one two two"})),
        calls("edit_file", json!({"path": "src/a.txt", "old": "two", "new": "2"})),
        calls("edit_file", json!({"path": "src/a.txt", "old": "one", "new": "1"})),
        calls("bash", json!({"command": "seq 100000; exit 3"})),
        recorded("success"),
    ];
    let (mut adapter, requests) = served(&bench, replies, 60);
    let report = bench.expect(0, &mut adapter);

    assert_eq!([bench.read("work/hello.txt"), bench.read("work/src/a.txt")], ["hi\n", "1 two two"]);
    assert!(bench.read("card/output/result.md").ends_with("cultural significance.\n"));
    assert_eq!((report.spent.input, report.spent.output, report.spent.cost), (Some(77), Some(54), None));
    let last = requests.try_iter().last().unwrap().to_string();
    for told in ["occurs 2 times", "is left out", r"100000\n\n[The command exited with status 3.]"] {
        assert!(last.contains(told), "{told}");
    }
}

#[test]
fn only_a_whole_reply_finishes_it() {
    for (case, code, reason) in [
        ("length", 1, "empty or cut"),
        ("swallowed_tool_call", 1, "empty or cut"),
        ("truncated_silently", 1, "empty or cut"),
        ("history_dropped", 1, "empty or cut"),
        ("context_overflow", 1, "does not fit"),
        ("unknown_model", 75, "run `ollama pull smol`"),
        ("no_tools", 75, "does not support tools; run `ollama pull"),
    ] {
        let bench = Bench::new("Greet.");
        let (mut adapter, _requests) = served(&bench, vec![recorded(case); 3], 60);
        let report = bench.expect(code, &mut adapter);
        assert!(report.reason.unwrap().contains(reason), "{case}");
        assert_eq!(report.needs_user.is_some(), code == 75, "{case}");
    }
}

#[test]
fn a_full_context_costs_old_output_and_never_the_prompt() {
    let prompt = format!("--help {}", "needle ".repeat(450_000));
    let bench = Bench::new(&prompt);
    let replies = ["tool_call", "context_overflow", "success"].map(recorded).into();
    let (mut adapter, requests) = served(&bench, replies, 60);
    bench.expect(0, &mut adapter);

    let last = requests.try_iter().last().unwrap();
    assert_eq!((&last["truncate"], &last["shift"]), (&json!(false), &json!(false)));
    assert!(last["messages"][1]["content"].as_str().unwrap().ends_with(&prompt));
    assert_eq!(last["messages"][3]["content"], "[This output was dropped to make room.]");
}

#[test]
fn a_server_that_would_cut_a_prompt_silently_is_refused() {
    let bench = Bench::new("Greet.");
    let (mut adapter, _requests) = served_by("0.9.6", &bench, vec![recorded("success")], 60);
    assert!(bench.expect(75, &mut adapter).reason.unwrap().contains("update it"));
}

#[test]
fn an_answer_about_rate_limits_is_no_rate_limit() {
    let bench = Bench::new("Handle rate limits.");
    let reply = ok(json!({"message": {"content": "HTTP 429: the usage limit was hit."}, "done": true}));
    let (mut adapter, _requests) = served(&bench, vec![reply], 60);
    assert_eq!(bench.expect(0, &mut adapter).reason, None);
}

#[test]
fn without_a_model_it_picks_one_that_has_tools_or_says_what_to_pull() {
    let bench = Bench::new("Greet.");
    let listing =
        ok(json!({"models": [{"name": "far", "remote_host": "x"}, {"name": "plain"}, {"name": "handy"}]}));
    let can = |capability| ok(json!({"capabilities": [capability]}));

    let replies = vec![listing.clone(), can("completion"), can("tools"), recorded("success")];
    let (mut adapter, _requests) = served(&bench, replies, 60);
    assert_eq!(bench.expect(0, adapter.env("BOP_MODEL", "sonnet")).model.unwrap(), "handy");

    let (mut adapter, _requests) = served(&bench, vec![listing, can("completion"), can("embedding")], 60);
    assert!(bench.expect(75, adapter.env("BOP_MODEL", "")).reason.unwrap().contains("ollama pull"));
}

#[test]
fn budget_and_timeout_stop_it() {
    let bench = Bench::new("Greet.");
    let (mut adapter, _requests) = served(&bench, vec![recorded("tool_call"); 2], 60);
    assert!(bench.expect(1, adapter.env("BOP_TOKEN_BUDGET", "50")).reason.unwrap().contains("budget of 50"));

    for replies in [vec![], vec![calls("bash", json!({"command": "sleep 600"}))]] {
        let (mut adapter, _requests) = served(&bench, replies, 1);
        assert!(bench.expect(1, &mut adapter).reason.unwrap().contains("timed out"));
    }
}

#[test]
fn a_server_that_is_not_running_needs_the_user() {
    let bench = Bench::new("Greet.");
    // The port of a connection's own end is held, so no other test can listen there.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let held = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let mut adapter = bench.adapter("ollama-local", 60);
    let report = bench.expect(75, adapter.env("OLLAMA_HOST", held.local_addr().unwrap().to_string()));
    assert!(report.reason.unwrap().contains("ollama serve"));
    assert_eq!(report.needs_user, Some(true));
}

#[test]
fn the_cheap_template_lands_what_the_local_model_wrote() {
    let replies = vec![
        ok(json!({"models": [{"name": "handy"}]})),
        ok(json!({"capabilities": ["tools"]})),
        calls("edit_file", json!({"path": "README.md", "old": "Demo", "new": "Hello"})),
        recorded("success"),
    ];
    let (address, _requests) = server("0.24.0", replies);
    let mut world = World::new();
    world.set_env("OLLAMA_HOST", address);
    // This suite must pass where there is no sandbox to be had.
    world.configure("sandbox.enabled = false");
    world.ok(&["new", "cheap", "greet", "--spec", "Greet in the README"]);
    world.ok(&["run"]);
    assert_eq!((world.landed(), world.read("README.md")), (vec!["greet".to_owned()], "# Hello\n".into()));
}
