//! Every recording of a real CLI in `testkit/transcripts`, and what it must be read as.

use bop_core::format::report::Spent;

use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp, ZonedDateTime};

use super::cli::{Stream, Transcript};
use super::progress::Progress;
use super::trouble::Kind::{self, Failed, Limited, LoggedOut, NoCredit, Outage, Setup, UnknownModel};
use super::trouble::Trouble;
use super::{Agent, codex, named};

const CLIS: [&str; 5] = ["claude", "codex", "gemini", "opencode", "aider"];

fn folder(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "../../testkit/transcripts", name].iter().collect()
}

fn transcript_of(name: &str) -> Transcript {
    let Agent::Cli(cli) = &named(name).unwrap().agent else { panic!("{name} is no program") };
    Transcript::new((cli.reader)("implement"))
}

/// The outcome is `None` for a program that hung, and that is still worth waiting for five minutes later.
fn replay(name: &str, case: &str) -> (Option<Result<(), Trouble>>, Progress) {
    let part = |extension| fs_err::read(folder(name).join(case).with_extension(extension)).unwrap();
    let mut progress = Progress::default();
    let mut transcript = transcript_of(name);
    // Lines arrive in pieces.
    part("stdout").chunks(97).for_each(|chunk| transcript.read(Stream::Stdout, chunk, &mut progress));
    transcript.read(Stream::Stderr, &part("stderr"), &mut progress);
    let exit = String::from_utf8(part("exit")).unwrap();
    let outcome = if exit.starts_with("timeout") && case != "sigterm" {
        progress.overdue(progress.clock.elapsed() + Duration::from_mins(5))
    } else {
        let code: i32 = exit.trim_start_matches("timeout").trim().parse().unwrap();
        Some(transcript.conclude(ExitStatus::from_raw(code << 8), &mut progress))
    };
    (outcome, progress)
}

fn expected(name: &str, case: &str) -> Result<(), Kind> {
    Err(match case {
        "success" | "recovered" | "resume" => return Ok(()),
        // Their output is that of a success. Only the empty diff shows it, and the dispatcher looks at that.
        "denied" if ["codex", "gemini"].contains(&name) => return Ok(()),
        "rate_limit" | "long_retry" | "usage_limit" | "usage_limit_midway" | "usage_limit_days" => Limited,
        "overloaded" | "server_error" | "refused" | "refused_forever" | "cut_stream" => Outage,
        "auth" | "logged_out" => LoggedOut,
        "no_credit" => NoCredit,
        "unknown_model" => UnknownModel,
        "unlisted_model" | "root" | "untrusted" => Setup,
        "context_overflow" | "max_turns" | "max_budget" | "sigterm" | "denied" | "slash" | "no_edit" => {
            Failed
        }
        _ => panic!("{name}/{case} has no expected class"),
    })
}

#[test]
fn every_recording_gets_its_class() {
    let (mut seen, mut wrong) = (0, vec![]);
    for name in CLIS {
        for path in bop_core::disk::entries(&folder(name)).unwrap() {
            let Some(case) = path.file_name().unwrap().to_str().unwrap().strip_suffix(".exit") else {
                continue;
            };
            let (outcome, _) = replay(name, case);
            if outcome.clone().map(|outcome| outcome.map_err(|t| t.kind)) != Some(expected(name, case)) {
                wrong.push(format!("{name}/{case}: {outcome:?}"));
            }
            seen += 1;
        }
    }
    assert_eq!((seen, wrong), (89, vec![]));
}

fn trouble(name: &str, case: &str) -> Trouble {
    replay(name, case).0.unwrap().unwrap_err()
}

#[test]
fn the_reset_time_is_the_providers() {
    for (name, case, reset) in [
        ("claude", "usage_limit", Some("2027-01-02T11:04:53Z")),
        ("claude", "usage_limit_midway", Some("2027-01-02T11:09:25Z")),
        ("claude", "rate_limit", None),
        ("codex", "long_retry", None),
        ("gemini", "usage_limit", None),
        ("opencode", "usage_limit", None),
    ] {
        let retry_at = trouble(name, case).retry_at;
        assert_eq!(retry_at.map(|time| time.to_string()).as_deref(), reset, "{name}/{case}");
    }
}

#[test]
fn a_wait_counts_from_when_it_was_read() {
    for (name, case, seconds) in
        [("gemini", "long_retry", 3600), ("opencode", "rate_limit", 1), ("aider", "rate_limit", 1)]
    {
        let before = Timestamp::now();
        let start = trouble(name, case).retry_at.unwrap() - SignedDuration::from_secs(seconds);
        assert!((before..=Timestamp::now()).contains(&start), "{name}/{case}");
    }
}

#[test]
fn codex_gives_its_reset_in_local_time() {
    for (case, now, reset) in [
        ("usage_limit", "2027-01-02T09:05Z[+00:00]", "2027-01-02T11:05:59Z"),
        ("usage_limit", "2027-01-02T09:05-05:00[-05:00]", "2027-01-02T16:05:59Z"),
        ("usage_limit_days", "2027-01-02T18:09+09:00[+09:00]", "2027-01-05T09:22:59Z"),
    ] {
        let (trouble, now) = (trouble("codex", case), now.parse::<ZonedDateTime>().unwrap());
        assert!(trouble.retry_at.is_some(), "{case}");
        assert_eq!(codex::reset_time(&trouble.message, &now).unwrap().to_string(), reset);
    }
}

#[test]
fn usage_is_what_was_reported_and_no_more() {
    for (name, case, tokens, cost) in [
        ("claude", "success", Some((200, 40)), Some(0.0008)),
        ("claude", "usage_limit_midway", Some((100, 20)), Some(0.0004)),
        ("claude", "sigterm", Some((100, 1)), None),
        ("codex", "success", Some((200, 40)), None),
        ("codex", "usage_limit_midway", None, None),
        ("gemini", "success", Some((200, 40)), None),
        ("gemini", "usage_limit_midway", Some((100, 20)), None),
        ("opencode", "success", Some((200, 40)), None),
        ("opencode", "usage_limit_midway", Some((100, 20)), None),
        ("aider", "success", Some((100, 20)), Some(0.00045)),
        ("aider", "auth", None, None),
    ] {
        let (input, output) = tokens.unzip();
        assert_eq!(replay(name, case).1.usage, Spent { input, output, cost }, "{name}/{case}");
    }
}

#[test]
fn the_final_message_is_the_agents_alone() {
    for name in CLIS {
        let progress = replay(name, "success").1;
        let opening = if name == "aider" { "Done.\n" } else { "Done: wrote hello.txt." };
        assert!(progress.message().starts_with(opening), "{name}: {}", progress.message());
        assert_eq!(replay(name, "auth").1.message(), "", "{name}");
    }
}

#[test]
fn a_retry_is_given_time_but_a_loop_is_not() {
    for (name, case, seconds) in
        [("codex", "long_retry", 60), ("opencode", "usage_limit", 5), ("opencode", "cut_stream", 1)]
    {
        let progress = replay(name, case).1;
        let is_overdue = |start, seconds| progress.overdue(start + Duration::from_secs(seconds)).is_some();
        assert!(!is_overdue(Duration::ZERO, seconds - 1), "{name}/{case}");
        assert!(is_overdue(progress.clock.elapsed(), seconds), "{name}/{case}");
    }
}

#[test]
fn gemini_is_not_waited_for_once_its_log_shows_a_lasting_limit() {
    for (case, kind) in [("rate_limit", Limited), ("no_credit", NoCredit)] {
        let log = fs_err::read_to_string(folder("gemini").join(case).with_extension("stderr")).unwrap();
        let first = log.lines().find(|line| line.starts_with("Attempt 1")).unwrap();
        let (mut transcript, mut progress) = (transcript_of("gemini"), Progress::default());
        for (attempt, expected) in [("1", None), ("2", None), ("3", Some(kind))] {
            transcript.read(
                Stream::Stderr,
                (first.replacen('1', attempt, 1) + "\n").as_bytes(),
                &mut progress,
            );
            let outcome = progress.overdue(progress.clock.elapsed() + Duration::from_mins(1));
            assert_eq!(outcome.map(|outcome| outcome.unwrap_err().kind), expected, "{case}, {attempt}");
        }
    }
}
