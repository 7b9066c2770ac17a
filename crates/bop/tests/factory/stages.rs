//! Stages, prompts, templates and reviews.

use serde_json::json;

use crate::world::{World, assert_has};

fn prompt(world: &World, id: &str) -> String {
    world.read(world.dir_of(id).join("logs/prompt.md"))
}

#[test]
fn the_full_template_passes_each_result_on_and_lands_one_commit_after_the_last_stage() {
    let world = World::new();
    world.agent(
        r#"echo "$BOP_MODEL" >> $SHARED/models
        case $BOP_STAGE in implement) echo x > x; git add x; git commit -qm one; echo y > y ;; esac
        reply "result of $BOP_STAGE" "$([ $BOP_STAGE = qa ] && echo 'VERDICT: PASS')""#,
    );
    world.ok(&["new", "full", "big", "--spec", "Build the thing\n\nIt must be big.", "--check", "test -f y"]);
    for _ in 0..3 {
        world.ok(&["dispatcher", "--once"]);
        world.ok(&["merge-gate", "--once"]);
    }
    let cards = ["big", "big-plan", "big-implement", "big-qa"];
    assert_eq!(cards.map(|id| world.state(id)), ["done", "done", "done", "pending"]);
    let last = world.meta("big-qa");
    assert_eq!(
        (&last["job"], &last["parent"], &last["worktree_branch"]),
        (&json!("big"), &json!("big-implement"), &json!("job/big"))
    );
    assert_eq!(
        world.meta("big-plan")["stages"],
        json!({"spec": {"status": "done"}, "plan": {"status": "done"}, "implement": {"status": "blocked"}, "qa": {"status": "blocked"}})
    );
    assert_eq!(world.json(&["inspect", "big"])["id"], "big-qa");

    world.ok(&["run"]);
    assert_eq!(cards.map(|id| world.state(id)), ["merged"; 4]);
    assert_eq!(world.lines("models"), ["sonnet", "sonnet", "opus", "sonnet"]);
    assert_has(
        &prompt(&world, "big-implement"),
        &["stage 3 of 4", "It must be big.", "result of spec", "result of plan", "`test -f y`"],
    );
    assert_has(
        &prompt(&world, "big-qa"),
        &["result of spec", "result of implement", "git diff main...HEAD", "+++ b/y", "VERDICT: FAIL"],
    );
    let message =
        "Build the thing\n\nIt must be big.\n\nresult of implement\n\nPassed: test -f y\n\nBop-Card: big";
    assert_eq!(world.git(&["log", "--format=%B", "main^..main"]), message);
    assert_eq!(world.git(&["branch", "--format=%(refname:short)"]), "main");
}

#[test]
fn a_review_without_a_verdict_by_the_users_own_adapter_passes_and_says_so() {
    let world = World::new();
    world.agent("echo x > x; reply 'Looks fine.'");
    world.card("a", json!({"stage_chain": ["implement", "qa"]}));
    let printed = world.ok(&["run"]);
    assert_eq!(printed.matches("no verdict").count(), 1, "{printed}");
    assert_has(&world.ok(&["inspect", "a"]), &["no verdict, so its exit status counts as a pass"]);
    assert_eq!(world.landed(), ["a"]);
}

#[test]
fn the_default_prompt_has_its_layers_in_order() {
    let world = World::new();
    world.configure("gate.checks = ['true']");
    for (file, text) in
        [("system_context.md", "CONTEXT"), ("stages/implement.md", "STAGE"), ("memory/note.md", "NOTE")]
    {
        world.write(&format!(".cards/{file}"), text);
    }
    world.card("one", json!({"glyph": "🂡", "description": "DESCRIPTION"}));
    world.ok(&["run"]);
    let expected = "CONTEXT\n\nSTAGE\n\nCard one 🂡, stage 1 of 1: implement\n\n## Task\n\nDESCRIPTION\n\nDo one.\n\n\
                    ## Checks that must pass\n\n- `true`\n\n## Notes from earlier jobs\n\nNOTE\n\nIf you learn";
    assert!(prompt(&world, "one").starts_with(expected), "{}", prompt(&world, "one"));
}

#[test]
fn a_custom_template_with_a_custom_stage_and_layout_gets_every_variable_in_one_pass() {
    let world = World::new();
    world.agent(r#"echo x > "$BOP_STAGE"; reply "$BOP_STAGE said {{id}}""#);
    let layout = "{{system_context}}|{{stage_instructions}}|{{stage}}|{{stage_index}}|{{stage_count}}|{{id}}|{{glyph}}|{{provider}}|\
                  {{worktree_branch}}|{{spec}}|{{plan}}|{{prior_stage_output}}|{{acceptance_criteria}}|{{memory}}|{{other}} ${#a[@]}";
    for (file, text) in [
        ("system_context.md", "CONTEXT"),
        ("stages/docs.md", "DOCS"),
        ("memory/note.md", "NOTE"),
        ("templates/mine.jobcard/prompt.md", layout),
        ("templates/mine.jobcard/extra/notes.txt", "kept"),
        (
            "templates/mine.jobcard/meta.json",
            r#"{"id": "old", "created": "2020-01-01", "glyph": "🂮", "stage_chain": ["plan", "implement", "docs"], "own": 1}"#,
        ),
    ] {
        world.write(&format!(".cards/{file}"), text);
    }
    world.ok(&["new", "mine", "job", "--spec", "Keep {{plan}} as typed", "--check", "true"]);
    assert_eq!(world.read(".cards/pending/job.jobcard/extra/notes.txt"), "kept");
    assert!(world.meta("job")["created"].as_str().unwrap() > "2026");
    world.ok(&["run"]);
    let expected = "CONTEXT|DOCS|docs|3|3|job-docs|🂮|agent|job/job|Keep {{plan}} as typed|plan said {{id}}|implement said {{id}}|- `true`|NOTE|{{other}} ${#a[@]}\n";
    assert_eq!(prompt(&world, "job-docs"), expected);
    assert_eq!(world.meta("job-docs")["own"], 1);
}

#[test]
fn a_review_that_says_fail_never_lands_even_if_the_card_is_moved_to_done() {
    let world = World::new();
    world.agent(r#"echo x > x; [ $BOP_STAGE != qa ] || reply 'x is wrong.' '**VERDICT: FAIL**'"#);
    world.card("one", json!({"stage_chain": ["implement", "qa"]}));
    world.fails(&["run"]);
    assert_eq!([world.state("one"), world.state("one-qa")], ["done", "failed"]);
    assert_eq!(world.reason("one"), "the review's verdict was FAIL: x is wrong.");
    world.sh("mv .cards/failed/one-qa.jobcard .cards/done/ && echo '{\"job\":\"one\",\"parent\":\"one\",\"stage\":\"qa\"}' > .cards/done/one-qa.jobcard/meta.json");
    world.fails(&["run"]);
    assert!(world.landed().is_empty());
}

#[test]
fn a_failed_review_sends_the_findings_back_until_the_jobs_reworks_are_spent() {
    let world = World::new();
    world.agent(r#"[ $BOP_STAGE != qa ] && { echo try >> $BOP_JOB_ID; exit; }
        [ $BOP_JOB_ID = mended ] && [ "$(wc -l < mended)" -eq 2 ] && reply 'VERDICT: PASS' || reply "finding $(wc -l < $BOP_JOB_ID)" 'VERDICT: FAIL'"#);
    world.ok(&["new", "implement", "mended", "--spec", "Do it"]);
    world.ok(&["new", "implement", "hopeless", "--spec", "Do it"]);
    world.fails(&["run"]);
    assert_eq!(world.landed(), ["mended"]);
    assert_eq!(
        ["mended", "mended-qa", "mended-implement", "mended-qa-2"].map(|id| world.state(id)),
        ["merged"; 4]
    );
    assert_has(&prompt(&world, "hopeless-implement-2"), &["Why the work was sent back", "finding 2"]);
    assert_has(&world.reason("hopeless"), &["finding 3", "after 2 of 2 reworks"]);
    assert_eq!(world.meta("hopeless-qa-3")["reworks"], 2);

    world.implementer("echo fixed >> hopeless");
    world.ok(&["retry", "hopeless"]);
    world.ok(&["run"]);
    assert_has(&prompt(&world, "hopeless-qa-3"), &["stage 1 of 2: implement", "finding 3"]);
    assert_eq!(world.read("hopeless"), "try\ntry\ntry\nfixed\n");
}

#[test]
fn a_reviewers_edits_do_not_land_and_are_not_lost() {
    let world = World::new();
    world
        .agent(r#"echo $BOP_STAGE > $BOP_STAGE.txt; git add -A; git commit -qm mine; reply 'VERDICT: PASS'"#);
    world.card("one", json!({"stage_chain": ["implement", "qa"]}));
    world.ok(&["run"]);
    assert_eq!(world.git(&["ls-files"]), "README.md\nimplement.txt");
    let saved = world.git(&["for-each-ref", "--format=%(refname)", "refs/bop/saved"]);
    assert_eq!(world.git(&["show", &format!("{saved}:qa.txt")]), "qa");
    assert_has(&world.ok(&["logs", "one"]), &[&saved]);
}

#[test]
fn an_implement_stage_that_changes_nothing_fails_and_releases_no_dependant() {
    let world = World::new();
    world.agent("reply 'All done!'");
    world.card("idle", json!({"acceptance_criteria": ["true"]}));
    world.card("after", json!({"depends_on": ["idle"]}));
    world.fails(&["run"]);
    assert_has(&world.reason("idle"), &["no changes"]);
    assert_has(&world.reason("after"), &["blocked by idle"]);
    assert_eq!(world.lines("runs"), ["idle"]);
}

#[test]
fn a_job_that_only_reports_ends_in_merged_with_no_commit() {
    let world = World::new();
    world.agent("reply 'Nothing amiss.' 'VERDICT: PASS'");
    world.ok(&["new", "qa-only", "audit", "--spec", "Audit the README"]);
    world.card("outline", json!({"stage": "spec"}));
    let before = world.git(&["rev-parse", "main"]);
    assert_has(&world.ok(&["run"]), &["no commit"]);
    for id in ["audit", "outline"] {
        let card = world.json(&["inspect", id]);
        assert!(card["state"] == "merged" && card["landed_commit"].is_null(), "{card}");
        assert_has(card["result"].as_str().unwrap(), &["Nothing amiss."]);
    }
    assert_eq!(world.git(&["rev-parse", "main"]), before);
}

#[test]
fn a_child_card_takes_another_id_when_its_own_is_taken() {
    let world = World::new();
    world.card("one", json!({"stage_chain": ["implement", "qa"]}));
    world.card("one-qa", json!({}));
    world.ok(&["run"]);
    assert_eq!(world.meta("one-qa-2")["job"], "one");
    assert_eq!(world.landed().len(), 2);
}

#[test]
fn a_note_reaches_later_prompts_when_its_job_lands_and_memory_stays_bounded() {
    let world = World::new();
    world.agent(r#"echo x > $BOP_JOB_ID; { echo "note of $BOP_JOB_ID"; yes 'and so on' | head -500; } > "$OUT/memory.md""#);
    (0..110).for_each(|number| {
        world.write(
            &format!(".cards/memory/card-old{number}.md"),
            &format!("old {number} {}", "word ".repeat(100)),
        )
    });
    world.write(".cards/memory/mine.md", "the user's own");
    world.card("refused", json!({"acceptance_criteria": ["false"]}));
    world.card("first", json!({}));
    world.fails(&["run"]);
    world.card("second", json!({}));
    world.ok(&["run"]);
    let prompt = prompt(&world, "second");
    assert_has(&prompt, &["the user's own", "note of first", "`memory.md`", "`cards.yaml`"]);
    assert!(!prompt.contains("note of refused") && prompt.len() < 6000, "{prompt}");
    assert_eq!(world.sh("ls .cards/memory").lines().count(), 101);
}

#[test]
fn a_review_that_comes_first_leads_to_implement_whatever_its_verdict() {
    for verdict in ["PASS", "FAIL"] {
        let world = World::new();
        world.agent(&format!("echo x > x; reply 'Found a slip.' 'VERDICT: {verdict}'"));
        world.card("a", json!({"stage_chain": ["qa", "implement"], "max_reworks": 1}));
        world.ok(&["run"]);
        assert_eq!(
            (world.landed(), world.lines("runs").join(" ")),
            (vec!["a".into()], "a a-implement".into())
        );
        assert_has(&prompt(&world, "a-implement"), &["Found a slip."]);
    }
}

#[test]
fn a_job_that_its_first_review_has_failed_is_retried_at_implement() {
    let world = World::new();
    world.agent("echo x > x; reply 'VERDICT: FAIL'");
    world.card("a", json!({"stage_chain": ["qa", "implement"]}));
    world.fails(&["run"]);
    world.ok(&["retry", "a"]);
    world.ok(&["run"]);
    assert_eq!(world.landed(), ["a"]);
}

#[test]
fn a_later_card_waits_for_a_dependency_that_is_added_to_it() {
    let world = World::new();
    world.card("a", json!({"stage_chain": ["implement", "qa"]}));
    world.ok(&["dispatcher", "--once"]);
    world.card("held", json!({"decision_required": true}));
    let mut meta = world.meta("a-qa");
    meta["depends_on"] = json!(["held"]);
    world.write(".cards/pending/a-qa.jobcard/meta.json", &meta.to_string());
    world.ok(&["run"]);
    assert_eq!(world.reason("a"), "waiting for held to merge");
    world.ok(&["approve", "held"]);
    world.ok(&["run"]);
    assert_eq!(world.landed(), ["held", "a"]);
}

#[test]
fn a_note_that_does_not_fit_is_cut_and_not_left_out() {
    let world = World::new();
    for name in ["one", "two"] {
        world.write(&format!(".cards/memory/{name}.md"), &format!("Note {name}. {}", "word ".repeat(600)));
    }
    world.card("a", json!({}));
    world.ok(&["run"]);
    assert_has(&prompt(&world, "a"), &["Note one.", "Note two.", "…"]);
}
