//! The commands, as a user meets them.

use rustix::process::Signal;
use serde_json::json;

use crate::world::{BOP, World, assert_has};

#[test]
fn the_demo_lands_two_cards_refuses_one_and_says_that_its_agent_is_scripted() {
    let world = World::empty("anywhere");
    assert_has(
        &world.ok(&["demo"]),
        &["is a script, not a model", "2 landed, 1 failed", "all tests pass", "faster-sum  failed"],
    );
    assert_eq!(
        world.sh("ls -A . ~").split_whitespace().filter(|name| !name.ends_with(':')).collect::<Vec<_>>(),
        [".gitconfig"]
    );
}

#[test]
fn run_takes_a_goal_to_a_commit() {
    let world = World::new();
    assert_has(
        &world.ok(&["run", "Greet the user"]),
        &["implement started, with agent", "1 landed, 0 failed", "unchecked"],
    );
    assert_eq!(world.landed(), ["greet-the-user"]);
    assert_eq!(world.read("greet-the-user.txt"), "greet-the-user\n");
    assert_eq!(world.git(&["status", "--porcelain"]), "");
}

#[test]
fn run_with_a_goal_makes_the_board_and_without_an_agent_says_so_and_runs_no_mock() {
    let world = World::new();
    world.sh("rm -r .cards");
    // Nothing listens there, and no default address is tried.
    let unused = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let ran = world
        .spawn(
            world
                .command(BOP)
                .env("PATH", world.bin())
                .env("OLLAMA_HOST", unused.to_string())
                .args(["run", "Do a thing"]),
        )
        .finish();
    assert_has(&ran.ok(), &["Made a board", "Needs you", "no other agent is on PATH", "0 landed"]);
    world.expect("do-a-thing", "pending");
}

#[test]
fn run_ends_with_what_landed_what_failed_and_what_needs_the_user() {
    let world = World::new();
    world.card("good", json!({"acceptance_criteria": ["true"]}));
    world.card("bad", json!({"acceptance_criteria": ["exit 3"]}));
    world.card("held", json!({"decision_required": true}));
    let ran = world.bop(&["run", "--json"]);
    assert_eq!(ran.status.code(), Some(1));
    let report: serde_json::Value = serde_json::from_str(&ran.stdout).unwrap();
    let ids = ["landed", "failed", "needs_user"]
        .map(|list| report[list].as_array().unwrap().iter().map(|job| job["id"].clone()).collect::<Vec<_>>());
    assert_eq!(ids, [["good"], ["bad"], ["held"]]);
    assert_eq!(report["failed"][0]["reason"], "the check `exit 3` exited with status 3");
    // What failed earlier is still shown, but is not this run's failure.
    assert_has(&world.ok(&["run"]), &["Failed earlier\n  bad", "Needs you\n  held", "0 failed, 1 waiting"]);
}

#[test]
fn after_ctrl_c_the_agent_goes_on_and_the_user_is_told_how_to_stop_it() {
    let world = World::new();
    world.agent("touch $SHARED/started; await go; echo x > x");
    world.card("slow", json!({}));
    let run = world.start(&["run"]);
    world.wait_for_signal("started");
    let ran = run.stop(Signal::INT);
    assert_eq!(ran.status.code(), Some(130));
    assert_has(&ran.stdout, &["Still running", "bop kill slow", "`bop run` picks up"]);
    assert_eq!(world.json(&["status"])["services"], json!({"dispatcher": null, "merge-gate": null}));
    world.signal("go");
    world.ok(&["run"]);
    assert_eq!((world.landed(), world.lines("runs")), (vec!["slow".to_owned()], vec!["slow".to_owned()]));
}

#[test]
fn run_watches_services_that_are_already_running() {
    let world = World::new();
    let services = [world.start(&["dispatcher"]), world.start(&["merge-gate"])];
    let pids = json!({"dispatcher": services[0].pid(), "merge-gate": services[1].pid()});
    world.wait("the services", || world.json(&["status"])["services"] == pids);
    assert_has(&world.ok(&["run", "One"]), &["1 landed"]);
    assert_eq!(world.json(&["status"])["services"], pids);
}

#[test]
fn bad_input_gets_an_error_that_says_what_to_do_and_deals_nothing() {
    let world = World::new();
    world.ok(&["new", "implement", "taken"]);
    world.write(".cards/templates/odd.jobcard/meta.json", r#"{"stage_chain": ["deploy"]}"#);
    world.write(".cards/templates/broken.jobcard/meta.json", "{oops");
    let long = "x".repeat(161);
    let cases: [(&[&str], &str); 14] = [
        (
            &["new", "nope", "a"],
            "unknown template \"nope\"; choose from broken, cheap, full, implement, odd, qa-only",
        ),
        (&["new", "odd", "a"], "unknown stage \"deploy\"; write"),
        (&["new", "broken", "a"], "broken.jobcard/meta.json: key must be a string at line 1"),
        (&["new", "implement", "taken"], "the id \"taken\" is taken"),
        (&["new", "implement", "taken", "--team", "red"], "the id \"taken\" is taken"),
        (&["new", "implement", "../a"], "may not start with a dot"),
        (&["new", "implement", "a/b"], "may not contain a slash"),
        (&["new", "implement", &long], "longer than 160 bytes"),
        (&["new", "implement", "a", "--team", "done"], "cannot be a team"),
        (&["new", "implement", "a", "--provider", "clade"], "unknown provider \"clade\"; choose from claude"),
        (&["new", "implement", "a", "--spec-file", "nope.md"], "there is no file nope.md"),
        (&["new", "implement", "a", "--after", "a"], "cannot depend on itself"),
        (&["approve", "taken"], "taken is not finished"),
        (&["run", " "], "the goal is empty"),
    ];
    for (args, expected) in cases {
        assert_has(&world.fails(args), &["error: ", expected]);
    }
    for command in ["inspect", "logs", "diff", "edit", "approve", "retry", "kill"] {
        assert_has(&world.fails(&[command, "take"]), &["no card has the id \"take\"; `bop list`"]);
    }
    assert_eq!(
        world.sh("find .cards/pending .cards/.state/staging -mindepth 1 -maxdepth 1"),
        ".cards/pending/taken.jobcard"
    );
}

#[test]
fn a_folder_that_is_no_repository_or_has_no_commit_is_refused_and_nothing_is_lost() {
    let world = World::empty("plain");
    assert_has(&world.fails(&["status"]), &["there is no board", "bop init"]);
    assert_has(&world.fails(&["init"]), &["is not in a git repository; run `git init`"]);
    world.git(&["init", "-q"]);
    assert_has(&world.fails(&["run", "Do it"]), &["has no commit yet"]);
    assert!(!world.repo.join(".cards").exists());

    world.card("early", json!({"provider_chain": ["mock"]}));
    for command in ["run", "dispatcher", "merge-gate"] {
        assert_has(&world.fails(&[command]), &["has no commit yet"]);
    }
    assert_has(&world.reason("early"), &["has no commit yet"]);
    world.commit("first", "");
    world.ok(&["run"]);
    assert_eq!(world.landed(), ["early"]);
}

#[test]
fn new_applies_its_flags_and_a_card_with_an_untouched_spec_waits_until_it_is_edited() {
    let mut world = World::new();
    world.card("base", json!({}));
    world.ok(&[
        "new",
        "cheap",
        "next",
        "--check",
        "test -f base.txt",
        "--after",
        "base",
        "--provider",
        "agent",
        "--team",
        "red",
    ]);
    let meta = &world.json(&["inspect", "next"])["meta"];
    let fields = ["acceptance_criteria", "depends_on", "provider_chain", "worktree_branch"]
        .map(|field| meta[field].clone());
    assert_eq!(fields, [json!(["test -f base.txt"]), json!(["base"]), json!(["agent"]), json!("job/next")]);
    world.ok(&["new", "implement", "free", "--provider", "mock"]);
    world.ok(&["run"]);
    assert_has(&world.reason("next"), &["no task yet", "bop edit next"]);
    world.expect("free", "merged");

    world.set_env("EDITOR", "printf 'Write the next thing.\\n' >>");
    world.ok(&["edit", "next"]);
    world.ok(&["run"]);
    assert_eq!(world.git(&["log", "-1", "--format=%s"]), "Write the next thing.");
    assert_has(&world.fails(&["edit", "next"]), &["merged already"]);
}

#[test]
fn diff_shows_what_would_land_and_then_what_did() {
    let world = World::new();
    world.card("held", json!({"decision_required": true, "stage_chain": ["implement", "qa"]}));
    world.ok(&["run"]);
    world.commit("unrelated.txt", "by the user\n");
    let before = world.ok(&["diff", "held"]);
    assert_has(&before, &["+++ b/held.txt\n@@ -0,0 +1 @@\n+held\n"]);
    assert_eq!(world.json(&["diff", "held"])["files"], json!(["held.txt"]));
    world.ok(&["approve", "held"]);
    world.ok(&["run"]);
    assert_eq!(world.ok(&["diff", "held"]), before);
}

#[cfg(target_os = "linux")]
#[test]
fn a_run_keeps_the_machine_awake_however_it_ends() {
    let world = World::new();
    let inhibit = "#!/bin/sh\nshift 3; touch $SHARED/awake; \"$@\"; mv $SHARED/awake $SHARED/let-go";
    crate::world::write_program(&world.bin().join("systemd-inhibit"), inhibit);
    world.implementer("touch $SHARED/started; await never");
    world.card("a", json!({}));
    let run = world.start(&["run"]);
    ["started", "awake"].into_iter().for_each(|signal| world.wait_for_signal(signal));
    run.stop(rustix::process::Signal::KILL);
    world.wait_for_signal("let-go");
}

#[test]
fn colour_codes_stay_out_of_a_commit_and_hide_no_code_from_a_page() {
    let world = World::new();
    world.implementer(r"printf 'a \033]0;hidden\007\n' > a.txt");
    world.ok(&[
        "new",
        "implement",
        "a",
        "--spec",
        "\x1b[1m# \x1b[32mGo green\x1b[0m\n\nAnd \x1b[31mstay\x1b[0m so.",
    ]);
    world.ok(&["run"]);
    assert!(world.git(&["log", "-1", "--format=%B"]).starts_with("Go green\n\nAnd stay so.\n"));
    assert_has(&world.ok(&["inspect", "--html", "a"]), &[r"+a \u{1b}]0;hidden\u{7}"]);
}

#[test]
fn an_edit_replaces_a_description_that_stood_as_the_spec() {
    let mut world = World::new();
    world.write(
        "cards.yaml",
        "[{id: edited, description: Delete it.}, {id: by-hand, description: Delete it.}]",
    );
    world.ok(&["import", "cards.yaml"]);
    world.write(".cards/pending/bare.jobcard/meta.json", r#"{"description": "Delete it."}"#);
    world.write(".cards/pending/by-hand.jobcard/spec.md", "Keep it.\n");
    world.set_env("EDITOR", "perl -pi -e s/Delete/Keep/");
    world.ok(&["edit", "edited"]);
    world.ok(&["edit", "bare"]);
    world.ok(&["run"]);
    assert_eq!(world.git(&["log", "-3", "--format=%s"]), ["Keep it."; 3].join("\n"));
    assert_eq!(world.sh("! grep -l Delete .cards/merged/*/logs/prompt.md"), "");
}

#[test]
fn an_edit_to_a_job_that_lands_meanwhile_is_kept_aside() {
    let mut world = World::new();
    world.card("a", json!({}));
    world.set_env("TMPDIR", world.shared.clone());
    world.set_env("EDITOR", format!("'{}' run && echo More. >>", crate::world::BOP));
    let said = world.fails(&["edit", "a"]);
    assert_has(&said, &["has merged already", "your text is kept in"]);
    assert_eq!(world.read(said.rsplit(' ').next().unwrap().trim_end()), "Do a.\nMore.\n");
    assert_eq!(world.read(".cards/merged/a.jobcard/spec.md"), "Do a.\n");
}

#[test]
fn a_slip_is_met_with_the_step_that_works() {
    let world = World::new();
    world.card("blocked", json!({"depends_on": ["nobody"]}));
    let retried = world.ok(&["retry", "blocked"]);
    assert!(retried.contains("cannot start: it depends on") && !retried.contains("bop run"), "{retried}");
    assert_has(&world.fails(&["export", "blocked", "-o", "out/"]), &["does not exist"]);
    for (entry, advice) in [
        ("depends_on: blocked", "write a list"),
        ("acceptance_criteria: 'cargo test'", "write a list"),
        ("stage_budgets: {implment: 5}", "unknown stage \"implment\""),
    ] {
        world.write("cards.yaml", &format!("- id: a\n  spec: Do it.\n  {entry}\n"));
        assert_has(&world.fails(&["import", "cards.yaml"]), &[advice]);
    }
    assert_has(&world.fails(&["run", "cards.yaml"]), &["is a file", "bop import"]);
    world.write("cards.yaml", "[{id: a, spec: Do it., glyph: AS}]");
    world.ok(&["import", "cards.yaml"]);
    assert_eq!(world.meta("a")["glyph"], "🂡");
}

#[test]
fn init_proposes_wrappers_and_builds_and_names_what_it_leaves_unchecked() {
    let world = World::empty("repo");
    world.git(&["init", "-qb", "main"]);
    let package =
        json!({"packageManager": "pnpm@10.0.0", "scripts": {"build": "tsc", "test": "node dist/test.js"}});
    world.commit("package.json", &package.to_string());
    for file in ["pom.xml", "mvnw", "backend/pyproject.toml", "web/package.json"] {
        world.commit(file, "\n");
    }
    let ran = world.bop(&["init", "--json"]);
    assert_has(
        &ran.stderr,
        &["no check is proposed for backend/pyproject.toml;", "no .gitignore is committed"],
    );
    let made: serde_json::Value = serde_json::from_str(&ran.stdout).unwrap();
    assert_eq!(
        made["config"]["gate"]["checks"],
        json!(["pnpm run build", "pnpm test", "./mvnw --batch-mode test"])
    );
}

#[test]
fn a_diff_that_is_piped_on_applies_with_its_binary_files() {
    let world = World::new();
    world.implementer(r"printf 'a\0b' > logo");
    world.card("a", json!({}));
    world.ok(&["dispatcher", "--drain"]);
    world.sh(&format!("'{}' diff a | git apply", crate::world::BOP));
    assert_eq!(world.read("logo"), "a\0b");
}
