//! What the adapters of agent programs share.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use bop_core::process;
use serde_json::json;

use crate::bench::Bench;

const CLIS: [&str; 6] = ["claude", "codex", "gemini", "opencode", "aider", "goose"];

/// The adapter, with a script for its program. The script runs in `work/`, and `../answer` holds what that
/// program prints when it succeeds with `message`.
fn stubbed(bench: &Bench, cli: &str, script: &str, message: &str, timeout_seconds: u32) -> Command {
    let events = match cli {
        "claude" => vec![json!({"type": "result", "is_error": false, "result": message})],
        "codex" => vec![
            json!({"type": "item.completed", "item": {"type": "agent_message", "text": message}}),
            json!({"type": "turn.completed", "usage": {"input_tokens": 100, "output_tokens": 20}}),
        ],
        "gemini" => vec![
            json!({"type": "message", "role": "assistant", "content": message}),
            json!({"type": "result", "status": "success"}),
        ],
        "opencode" => vec![
            json!({"type": "text", "part": {"text": message}}),
            json!({"type": "step_finish", "part": {"reason": "stop"}}),
        ],
        "goose" => vec![
            json!({"type": "message", "message": {
                "role": "assistant", "content": [{"type": "text", "text": message}],
            }}),
            json!({"type": "complete", "total_tokens": 120}),
        ],
        _ => vec![],
    };
    let prose =
        format!("Repo-map: disabled\n{message}\nTokens: 1.2k sent, 20 received.\nApplied edit to a\n");
    let lines: String = events.iter().map(|event| format!("{event}\n")).collect();
    bench.write("answer", if cli == "aider" { prose } else { lines });
    bench.write("script", script);
    // A program that was just written can be too busy to run, while another test forks.
    symlink(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/adapters/stub.sh"), bench.path("home").join(cli))
        .unwrap();
    let mut adapter = bench.adapter(cli, timeout_seconds);
    adapter.env("PATH", format!("{}:/usr/bin:/bin", bench.path("home").display()));
    adapter
}

fn recording(name: &str) -> String {
    format!("'{}/../../testkit/transcripts/{name}.stdout'", env!("CARGO_MANIFEST_DIR"))
}

fn wait_until(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "waited in vain");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Starts a process that outlives its parent, and writes down its id.
const STRAY: &str = "(sleep 600 & echo $! > ../stray)";

fn stray_is_gone(bench: &Bench) -> bool {
    process::start_time(bench.read("stray").trim().parse().unwrap()).is_none()
}

#[test]
fn an_answer_about_rate_limits_is_no_rate_limit() {
    let message = "I handled HTTP 429: You’ve hit your usage limit. Quota exceeded, try again in 20s.\n\
        litellm.RateLimitError: RateLimitError: rate limit\n\
        Ran into this error: Rate limit exceeded: slow down.";
    for cli in CLIS {
        let bench = Bench::new("Handle rate limits.");
        let report = bench.expect(0, &mut stubbed(&bench, cli, "cat ../answer", message, 60));
        assert_eq!((report.reason, report.retry_at, report.spent.cost), (None, None, None), "{cli}");
        assert_eq!(bench.read("card/output/result.md").trim(), message, "{cli}");
    }
}

#[test]
fn a_huge_prompt_arrives_whole_and_never_as_an_argument_or_a_command() {
    for (cli, lead) in CLIS.into_iter().zip(["--", "/", "!"].into_iter().cycle()) {
        let prompt = format!("{lead}help {}\nThe end.\n", "needle é ".repeat(450_000));
        let bench = Bench::new(&prompt);
        let script = "cat > ../received; { echo \"$@\"; env; } > ../given; cat ../answer";
        bench.expect(0, &mut stubbed(&bench, cli, script, "Done.", 60));
        assert!(bench.read("received") == format!("# Your task\n\n{prompt}"), "{cli}");
        assert!(!bench.read("given").contains("needle"), "{cli}");
    }
}

#[test]
fn a_prompt_that_would_be_cut_is_refused() {
    let bench = Bench::new(&"x".repeat(9 << 20));
    let report = bench.expect(1, &mut stubbed(&bench, "gemini", "cat ../answer", "Done.", 60));
    assert!(report.reason.unwrap().contains("takes at most"));
}

#[test]
fn instructions_are_added_for_an_agent_that_would_miss_them() {
    for (cli, claude_md, added) in [
        ("codex", "No tabs.", &["No tabs."][..]),
        ("codex", "No globals.", &[]),
        ("claude", "No tabs.", &["No globals."]),
        ("claude", "@AGENTS.md", &[]),
        ("gemini", "No tabs.", &["No globals.", "No tabs."]),
        ("aider", "No globals.", &["No globals."]),
    ] {
        let bench = Bench::new("No more.");
        bench.write("work/AGENTS.md", "No globals.");
        bench.write("work/CLAUDE.md", claude_md);
        bench.expect(0, &mut stubbed(&bench, cli, "cat > ../received; cat ../answer", "Done.", 60));
        let received = bench.read("received");
        let rules: Vec<_> = received.lines().filter(|line| line.starts_with("No ")).collect();
        assert_eq!(rules, [added, &["No more."]].concat(), "{cli}");
    }
}

#[test]
fn a_model_goes_only_to_an_agent_that_serves_it() {
    for (model, takers) in [
        ("sonnet", &["claude"][..]),
        ("gpt-5.5", &["codex"]),
        ("gemini-2.5-pro", &["gemini"]),
        ("anthropic/claude-opus-5", &["opencode", "aider", "goose"]),
        ("gpt-oss:20b", &[]),
    ] {
        for cli in CLIS {
            let bench = Bench::new("Go.");
            let mut adapter = stubbed(&bench, cli, "echo \"$@\" > ../given; cat ../answer", "Done.", 60);
            bench.expect(0, adapter.env("BOP_MODEL", model));
            assert_eq!(bench.read("given").contains("--model"), takers.contains(&cli), "{model} to {cli}");
        }
    }
}

#[test]
fn a_review_needs_a_verdict_and_keeps_the_stricter() {
    for (written, message, code, ending) in [
        ("", "Looks fine.", 1, "Looks fine."),
        ("Notes.", "Looks fine.", 1, "Notes."),
        ("", "VERDICT: FAIL", 0, "VERDICT: FAIL"),
        ("Notes.", "VERDICT: PASS", 0, "Notes.\n\nVERDICT: PASS"),
        ("VERDICT: PASS", "See the file.", 0, "VERDICT: PASS"),
        ("VERDICT: PASS", "VERDICT: FAIL", 0, "VERDICT: PASS\n\nVERDICT: FAIL"),
        ("VERDICT: FAIL", "VERDICT: PASS", 0, "VERDICT: FAIL"),
    ] {
        let bench = Bench::new("Review.");
        let script = format!("printf '{written}' > \"$BOP_CARD_DIR/output/result.md\"; cat ../answer");
        bench.expect(code, stubbed(&bench, "claude", &script, message, 60).env("BOP_STAGE", "qa"));
        assert_eq!(bench.read("card/output/result.md").trim(), ending);
    }
}

#[test]
fn logs_keep_earlier_runs_and_any_bytes() {
    let bench = Bench::new("Go.");
    bench.write("stdout.log", "earlier\n");
    let script = r"printf '\377\000\n' | tee ../card/output/result.md >&2
        head -c 30000000 /dev/zero; echo; cat ../answer";
    bench.expect(0, &mut stubbed(&bench, "codex", script, "Done.", 60));
    let expected = [b"earlier\n", &vec![0; 30_000_000][..], b"\n", bench.read("answer").as_bytes()].concat();
    assert!(fs::read(bench.path("stdout.log")).unwrap() == expected);
    for name in ["stderr.log", "card/output/result.md"] {
        assert_eq!(fs::read(bench.path(name)).unwrap(), b"\xff\0\n");
    }
}

#[test]
fn exit_zero_without_a_final_event_is_a_failure() {
    for cli in CLIS {
        let bench = Bench::new("Go.");
        let report = bench.expect(1, &mut stubbed(&bench, cli, "echo 'no luck' >&2", "", 60));
        assert!(report.reason.unwrap().ends_with("before it had finished: no luck"), "{cli}");
    }
}

#[test]
fn a_program_that_stays_after_its_final_event_is_ended() {
    let bench = Bench::new("Go.");
    bench.expect(
        0,
        &mut stubbed(&bench, "claude", &format!("{STRAY}; cat ../answer; sleep 600"), "Done.", 60),
    );
    assert!(stray_is_gone(&bench));
}

#[test]
fn a_timeout_ends_the_whole_tree_however_much_it_prints() {
    let bench = Bench::new("Go.");
    let script = format!("{STRAY}; while :; do printf 'no end of line'; done");
    let report = bench.expect(1, &mut stubbed(&bench, "codex", &script, "", 2));
    assert!(report.reason.unwrap().starts_with("codex: timed out after 2 s; raise"));
    assert!(stray_is_gone(&bench));
}

#[test]
fn a_program_that_loops_or_sleeps_through_a_limit_counts_as_limited() {
    for (cli, case, timeout_seconds) in [("opencode", "cut_stream", 600), ("codex", "long_retry", 2)] {
        let bench = Bench::new("Go.");
        let script = format!("cat {}; sleep 600", recording(&format!("{cli}/{case}")));
        let report = bench.expect(75, &mut stubbed(&bench, cli, &script, "", timeout_seconds));
        assert_eq!(report.needs_user, None);
    }
}

#[test]
fn usage_is_on_disk_while_it_runs_and_a_signal_ends_the_tree() {
    let bench = Bench::new("Go.");
    let script = format!("{STRAY}; cat {}; sleep 600", recording("opencode/usage_limit_midway"));
    let mut adapter = stubbed(&bench, "opencode", &script, "", 600).stderr(Stdio::null()).spawn().unwrap();
    wait_until(|| bench.report().spent.output == Some(20));
    process::terminate(adapter.id()).unwrap();
    assert_eq!(adapter.wait().unwrap().code(), Some(1));
    assert_eq!(bench.report().spent.input, Some(100));
    assert!(stray_is_gone(&bench));
}

#[test]
fn a_budget_stops_a_run_unless_usage_comes_only_at_its_end() {
    let bench = Bench::new("Go.");
    let script = format!("cat {}; sleep 600", recording("opencode/usage_limit_midway"));
    let report = bench.expect(1, stubbed(&bench, "opencode", &script, "", 600).env("BOP_TOKEN_BUDGET", "19"));
    assert!(report.reason.unwrap().contains("budget of 19 output tokens"));

    let mut codex = stubbed(&bench, "codex", "cat ../answer", "Done.", 60);
    assert_eq!(bench.expect(0, codex.env("BOP_TOKEN_BUDGET", "19")).spent.output, Some(20));
}

#[test]
fn goose_says_when_it_needs_the_user() {
    let part = json!({"type": "error", "kind": "creditsExhausted", "message": "Credits exhausted."});
    let broke = json!({"type": "message", "message": {"role": "assistant", "content": [part]}});
    for script in [
        format!("head -n 1 ../answer; echo '{broke}'; tail -n 1 ../answer"),
        "echo \"  error: No provider configured. Run 'goose configure' first.\"; exit 1".into(),
    ] {
        let bench = Bench::new("Go.");
        let report = bench.expect(75, &mut stubbed(&bench, "goose", &script, "Let me see.", 60));
        assert_eq!(report.needs_user, Some(true), "{script}");
    }
}

#[test]
fn goose_errors_are_told_from_the_agents_words_by_their_frame() {
    let retry = "\n\nPlease retry if you think this is a transient or recoverable error.";
    for (message, code, needs_user) in [
        (format!("Ran into this error: Rate limit exceeded: Slow down.{retry}"), 75, None),
        (format!("Ran into this error: Server error: 500.{retry}"), 75, None),
        (format!("Ran into this error: Authentication error: Bad key.{retry}"), 75, Some(true)),
        (format!("Ran into this error: Request failed: Malformed.{retry}"), 1, None),
        ("Network error: Reset\n\nPlease resend your message to try again.".into(), 75, None),
    ] {
        let bench = Bench::new("Go.");
        let report = bench.expect(code, &mut stubbed(&bench, "goose", "cat ../answer", &message, 60));
        assert_eq!(report.needs_user, needs_user, "{message}");
    }
}
