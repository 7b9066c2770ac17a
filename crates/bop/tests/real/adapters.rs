//! Each real CLI through its adapter, with the CLI's own retry policy left as it is.

use std::process::Command;

use jiff::Timestamp;

use crate::bench::Bench;
use crate::stand_in::StandIn;

/// aider has no shell tool, and applies what it finds in the reply.
const REPLY: &str = "It handles HTTP 429 and the usage limit.\n\nhello.txt\n```\nhi\n```";
const COMMAND: &str = "echo hi > hello.txt && echo noted > \"$BOP_CARD_DIR/output/memory.md\"";

fn set_up(cli: &str, stand_in: &StandIn) -> (Bench, Command) {
    let bench = Bench::new("/help\nWrite hi into hello.txt.\n");
    bench.write("work/CLAUDE.md", "Rule of the house: no tabs.\n");
    bench.write("work/AGENTS.md", "Rule of the house: no globals.\n");
    bench.write("home/.gitconfig", "[user]\nname = User\nemail = user@example.com\n");
    let environment = stand_in.configure(cli, &bench.path("home"));
    let mut git = Command::new("sh");
    git.args(["-c", "git init -q && git add . && git commit -qm Start"]).current_dir(bench.path("work"));
    assert!(git.env_clear().envs(environment.clone()).status().unwrap().success());
    let mut adapter = bench.adapter(cli, 240);
    adapter.envs(environment);
    (bench, adapter)
}

fn succeeds(cli: &str) {
    let stand_in = StandIn::start(&["--command", COMMAND, "--text", REPLY]);
    let (bench, mut adapter) = set_up(cli, &stand_in);
    let report = bench.expect(0, &mut adapter);

    assert_eq!(bench.read("work/hello.txt"), "hi\n");
    assert!(bench.read("card/output/result.md").starts_with("It handles HTTP 429"));
    assert_eq!(bench.read("card/output/memory.md"), if cli == "aider" { "" } else { "noted\n" });
    let replies = if cli == "aider" { 1 } else { 2 };
    assert_eq!((report.spent.input, report.spent.output), (Some(100 * replies), Some(20 * replies)));
    assert_eq!(report.spent.cost.is_some(), ["claude", "aider"].contains(&cli));

    let requests = stand_in.requests();
    for text in ["Write hi into hello.txt.", "no tabs.", "no globals."] {
        assert_eq!(requests.lines().last().unwrap().matches(text).count(), 1, "{text}");
    }
    let status = Command::new("git").args(["status", "--porcelain"]).current_dir(bench.path("work")).output();
    let status = String::from_utf8(status.unwrap().stdout).unwrap();
    assert_eq!(status.lines().map(|line| &line[3..]).collect::<Vec<_>>(), ["hello.txt"]);
}

fn meets_a_usage_limit(cli: &str) {
    let stand_in = StandIn::start(&["--case", "usage_limit", "--reset-in", "7200"]);
    let (bench, mut adapter) = set_up(cli, &stand_in);
    let report = bench.expect(75, &mut adapter);

    assert!(report.reason.unwrap().contains("rate-limited"));
    assert_eq!(report.needs_user, None);
    let wait = report.retry_at.map(|time| time.duration_since(Timestamp::now()).as_secs());
    assert_eq!(wait.is_some(), ["claude", "codex"].contains(&cli));
    assert!(wait.is_none_or(|wait| wait.abs_diff(7200) < 90), "{wait:?}");
}

fn has_a_bad_key(cli: &str) {
    let stand_in = StandIn::start(&["--case", "auth"]);
    let (bench, mut adapter) = set_up(cli, &stand_in);
    let report = bench.expect(75, &mut adapter);

    assert!(report.reason.unwrap().contains("not logged in"));
    assert_eq!(report.needs_user, Some(true));
}

macro_rules! for_each_cli {
    ($($cli:ident),*) => {$(
        mod $cli {
            #[test]
            fn succeeds() {
                super::succeeds(stringify!($cli));
            }

            #[test]
            fn meets_a_usage_limit() {
                super::meets_a_usage_limit(stringify!($cli));
            }

            #[test]
            fn has_a_bad_key() {
                super::has_a_bad_key(stringify!($cli));
            }
        }
    )*};
}

for_each_cli!(claude, codex, gemini, opencode, aider);

#[test]
fn a_run_past_its_budget_is_stopped_in_the_middle() {
    for cli in ["claude", "opencode"] {
        let stand_in = StandIn::start(&["--case", "hang", "--after", "1"]);
        let (bench, mut adapter) = set_up(cli, &stand_in);
        let report = bench.expect(1, adapter.env("BOP_TOKEN_BUDGET", "10"));

        assert!(report.reason.unwrap().contains("budget of 10 output tokens"), "{cli}");
        assert_eq!((report.spent.input, report.spent.output), (Some(100), Some(20)), "{cli}");
        assert_eq!(report.spent.cost, (cli == "claude").then_some(0.0004));
    }
}

#[test]
fn a_prompt_that_gemini_does_not_send_is_no_success() {
    let stand_in = StandIn::start(&[]);
    let (bench, mut adapter) = set_up("gemini", &stand_in);
    bench.write("prompt.md", "filler words here\n".repeat(250_000));
    let report = bench.expect(1, &mut adapter);

    assert!(report.reason.unwrap().contains("may not fit"));
    assert_eq!(stand_in.requests(), "");
}
