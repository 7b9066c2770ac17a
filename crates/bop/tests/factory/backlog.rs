//! Dependencies, cards that deal cards, and a whole night's work.

use serde_json::json;

use crate::world::{BOP, World, assert_has};

#[test]
fn a_dependant_waits_for_the_merge_and_says_for_what() {
    let world = World::new();
    world.card("a", json!({"decision_required": true}));
    world.card("b", json!({"depends_on": ["a"], "acceptance_criteria": ["test -f a.txt"]}));
    world.ok(&["run"]);
    assert_eq!(world.reason("b"), "waiting for a to merge");
    world.ok(&["kill", "a"]);
    assert_has(&world.reason("b"), &["blocked by a, which failed"]);
    world.ok(&["retry", "a"]);
    world.implementer("ls >> $SHARED/seen; echo y > $BOP_JOB_ID.txt");
    world.ok(&["run"]);
    world.ok(&["approve", "a"]);
    world.ok(&["run"]);
    assert_eq!(world.landed(), ["a", "b"]);
    assert_eq!(world.lines("seen"), ["README.md", "a.txt", "README.md", "a.txt"]);
}

#[test]
fn status_names_a_cycle_a_missing_id_and_a_failed_prerequisite() {
    let world = World::new();
    world.agent("[ $BOP_STAGE != qa ] && echo x > x");
    for (id, needs) in [
        ("a", "b"),
        ("b", "c"),
        ("c", "a"),
        ("behind", "b"),
        ("selfish", "selfish"),
        ("lost", "nobody"),
        ("blocked", "doomed"),
    ] {
        world.card(id, json!({"depends_on": [needs]}));
    }
    world.card("doomed", json!({"stage_chain": ["implement", "qa"]}));
    world.fails(&["run"]);
    let expected = [
        "cycle: a → b → c → a",
        "selfish → selfish",
        "depends on \"nobody\", and no card has that id",
        "blocked by doomed, which failed",
    ];
    assert_has(&world.ok(&["status"]), &expected);
    assert_has(&world.reason("behind"), &["dependency cycle"]);
}

#[test]
fn no_dependant_starts_on_a_target_that_has_lost_the_landing_but_a_rebased_one_will_do() {
    let world = World::new();
    world.card("a", json!({}));
    world.ok(&["run"]);
    let landed = world.git(&["rev-parse", "main"]);
    world.git(&["reset", "-q", "--hard", "main^"]);
    world.card("b", json!({"depends_on": ["a"]}));
    world.ok(&["run"]);
    assert_has(&world.reason("b"), &["no longer on main"]);
    world.commit("other", "");
    world.git(&["cherry-pick", &landed]);
    world.ok(&["run"]);
    assert_eq!(world.landed(), ["a", "b"]);
}

#[test]
fn dealt_cards_inherit_what_they_cannot_loosen_and_are_dealt_once() {
    let world = World::new();
    world.provider(
        "planner",
        r#"case $BOP_CARD_ID in
        epic|epic-implement) cat > "$OUT/cards.yaml" <<END
- id: part-1
  description: First part
  decision_required: false
  provider_chain: [mock]
  worktree_branch: job/epic
  acceptance_criteria: [true]
- {id: part-2, spec: Second part, template: implement, depends_on: [part-1], priority: 1}
END
            ;;
        epic-qa) reply 'VERDICT: FAIL' ;;
        *) echo x > $BOP_JOB_ID; reply 'VERDICT: PASS' ;;
    esac"#,
    );
    let meta = json!({"provider_chain": ["planner"], "acceptance_criteria": ["ls"], "decision_required": true, "stage_chain": ["implement", "qa"], "max_reworks": 1});
    world.card("epic", meta);
    world.ok(&["run"]);
    let part = world.meta("part-1");
    let fields = ["provider_chain", "acceptance_criteria", "decision_required", "parent", "worktree_branch"]
        .map(|field| part[field].clone());
    assert_eq!(
        fields,
        [json!(["planner"]), json!(["true", "ls"]), json!(true), json!("epic"), json!("job/part-1")]
    );
    for id in ["epic", "part-1", "part-2"] {
        world.ok(&["approve", id]);
        world.ok(&["run"]);
        world.expect(id, "merged");
    }
    assert_eq!(world.landed(), ["part-1", "part-2"]);
    assert_eq!(
        world.lines("runs").iter().filter(|id| id.starts_with("part")).collect::<Vec<_>>(),
        ["part-1", "part-2", "part-2-qa"]
    );
}

#[test]
fn agents_deal_at_most_200_cards_and_three_levels_deep() {
    let world = World::new();
    world.agent(
        r#"case $BOP_JOB_ID in
        flood) seq 201 | sed 's/.*/- {id: n&, description: x}/' ;;
        *) echo "- {id: ${BOP_JOB_ID}x, description: Go deeper}" ;;
    esac > "$OUT/cards.yaml""#,
    );
    world.card("flood", json!({}));
    world.card("x", json!({}));
    world.fails(&["run"]);
    assert_has(&world.reason("flood"), &["dealt nothing", "201 entries"]);
    assert_has(&world.reason("xxxx"), &["3 levels deep"]);
    assert_eq!(
        world.json(&["status"])["counts"],
        json!({"pending": 0, "running": 0, "done": 0, "failed": 2, "merged": 3})
    );
}

#[test]
fn a_malformed_file_deals_nothing_and_says_which_entry_is_wrong() {
    let world = World::new();
    world.card("taken", json!({}));
    let bomb = (1..12).fold("- a0: &a0 [x, x]\n".to_owned(), |text, n| {
        text + &format!("  a{n}: &a{n} [{}]\n", vec![format!("*a{}", n - 1); 9].join(", "))
    });
    for (second, expected) in [
        ("- description: no id", "entry 2: it has no `id`"),
        ("- id: b", "entry 2 (b): it has no `description` or `spec`"),
        ("- {id: a, spec: again}", "entry 2 (a): an earlier entry has the same id"),
        ("- {id: b, spec: x, template: nope}", "entry 2 (b): unknown template"),
        ("- {id: b, spec: x, stage_chain: [deploy]}", "entry 2 (b): unknown stage"),
        ("- {id: b, spec: x, priority: high}", "entry 2 (b): priority: invalid type"),
        ("- {id: b, spec: x, depend_on: [a]}", "entry 2 (b): `depend_on` is not a field"),
        ("- {id: b, spec: x, approved_commit: abc}", "`approved_commit` is not a field"),
        ("- {id: ../b, spec: x}", "entry 2 (../b): the id"),
        ("- {id: b, spec: x, depends_on: {a: b}}", "entry 2: "),
        ("- id: b\n  spec: Fix this: now", "line 3"),
        ("- {id: taken, spec: x}", "the id \"taken\" is taken"),
        (&bomb, "entry 2: "),
        ("- id: b\n  spec: Make it  #ff0000", "line 3: YAML would drop all from the `#` on"),
        ("- id: b\n  title: x\n  description: #12 crashes", "line 4: YAML would drop all from the `#` on"),
        ("- id: b\n  spec: &mut borrows last too long", "line 3: YAML would drop the word with the `&`"),
        (
            "- id: b\n  spec: x\n  acceptance_criteria:\n  - ! grep -q TODO f",
            "line 5: YAML would drop the `!`",
        ),
        ("- id: b\n  spec: x\n  acceptance_criteria: [!test -f x]", "line 4: YAML would drop the `!`"),
        ("- id: b\n  spec: Mend café #12 in the parser", "line 3: YAML would drop all from the `#` on"),
        ("- id: b\n  spec: x\n  acceptance_criteria:\n  - [ -f x ]", "put text in quotes"),
        ("- {id: b, spec: x, depends_on: 1}", "entry 2: depends_on: "),
        ("---\n- {id: b, spec: x}", "line 2: a second document"),
    ] {
        world.write("cards.yaml", &format!("- {{id: a, spec: fine}}\n{second}\n"));
        assert_has(&world.fails(&["import", "cards.yaml"]), &["cards.yaml dealt nothing", expected]);
    }
    world.write("cards.yaml", "cards:\n  - id: a\n");
    assert_has(&world.fails(&["import", "cards.yaml"]), &["must be a list of entries"]);
    assert_eq!(world.sh("ls .cards/pending"), "taken.jobcard");

    world.agent(r#"echo x > x; printf -- '- {id: a, spec: fine}\n- id: b\n' > "$OUT/cards.yaml""#);
    world.fails(&["run"]);
    assert_has(&world.reason("taken"), &["output/cards.yaml dealt nothing: entry 2 (b)"]);
    assert_eq!(world.sh("ls .cards/pending"), "");
}

#[test]
fn thirty_cards_reach_their_right_end_through_limits_reviews_checks_and_conflicts() {
    let world = World::new();
    world.commit("shared.txt", "start\n");
    world.configure("default_providers = ['main', 'spare']\ngate.checks = ['! grep -l BROKEN *.txt']");
    let work = r#"is_rework() { grep -q 'Why the work was sent back' "$PROMPT"; }
        if [ $BOP_STAGE = qa ]; then
            if grep -q SLOPPY $BOP_JOB_ID.txt; then reply "$BOP_JOB_ID.txt is sloppy" 'VERDICT: FAIL'; else reply 'VERDICT: PASS'; fi
            exit
        fi
        case $BOP_JOB_ID in
            sloppy*) if grep -q 'is sloppy' "$PROMPT"; then echo good; else echo SLOPPY; fi ;;
            broken*) if is_rework && grep -q "^$BOP_JOB_ID.txt" "$PROMPT"; then echo good; else echo BROKEN; fi ;;
            hopeless) echo BROKEN ;;
            clash*) { grep -v '^[<=>]' shared.txt; echo $BOP_JOB_ID; } | sort -u > merged; mv merged shared.txt; echo good ;;
            chain*) [ $BOP_JOB_ID = chain1 ] || test -f chain$((${BOP_JOB_ID#chain} - 1)).txt || exit 1; echo good ;;
            *) echo good ;;
        esac > $BOP_JOB_ID.txt"#;
    world.provider("main", &format!("[ $(wc -l < $SHARED/runs) -le 35 ] || exit 75\n{work}"));
    world.provider("spare", work);

    let mut backlog = String::new();
    let mut entry = |id: String, more: &str| {
        backlog += &format!("- {{id: {id}, description: Do {id}, template: implement, {more}}}\n")
    };
    (1..=3).for_each(|n| entry(format!("clash{n}"), "priority: 1"));
    (1..=4).for_each(|n| entry(format!("sloppy{n}"), ""));
    (1..=4).for_each(|n| entry(format!("broken{n}"), ""));
    (1..=6).for_each(|n| {
        entry(
            format!("chain{n}"),
            &if n > 1 { format!("depends_on: [chain{}]", n - 1) } else { String::new() },
        )
    });
    (1..=10).for_each(|n| entry(format!("plain{n}"), ""));
    entry("hopeless".into(), "");
    entry("stranded".into(), "depends_on: [hopeless]");
    entry("finale".into(), "depends_on: [chain6, sloppy4, broken4, clash3]");
    world.write("cards.yaml", &backlog);
    assert_has(&world.ok(&["import", "cards.yaml"]), &["Dealt 30 cards"]);

    assert_has(
        &world.fails(&["run"]),
        &[
            "28 landed, 1 failed, 1 waiting",
            "main is cooling down",
            "sent back: merge conflict",
            "sent back: the review",
            "sent back: the check",
        ],
    );
    assert_eq!(std::collections::BTreeSet::from_iter(world.landed()).len(), 28);
    assert_eq!(world.landed().len(), 28);
    assert_has(&world.reason("hopeless"), &["! grep -l BROKEN", "after 2 of 2 reworks"]);
    assert_has(&world.reason("stranded"), &["blocked by hopeless"]);
    assert_eq!(world.read("shared.txt"), "clash1\nclash2\nclash3\nstart\n");
    assert_eq!(world.git(&["log", "--format=%h", "-G", "BROKEN|SLOPPY|^<<<<<<<"]), "");
    assert_eq!(world.git(&["status", "--porcelain"]), "?? cards.yaml");
}

#[test]
fn an_import_that_is_killed_at_any_step_is_finished_by_the_next_and_takes_no_other_card_for_its_own() {
    let backlog = "- {id: a, spec: One}\n- {id: b, spec: Two, template: implement}\n- {id: c, spec: Three}\n";
    let crashes_at = |step: &usize| {
        let (world, crash) = (World::new(), format!("crash={step}*off->return"));
        world.write("cards.yaml", backlog);
        let ran = world.spawn(world.command(BOP).args(["import", "cards.yaml"]).env("FAILPOINTS", crash));
        let crashed = ran.finish().status.code().is_none();
        world.ok(&["run"]);
        assert_eq!(world.is("c", "merged"), !world.bop(&["import", "cards.yaml"]).status.success(), "{step}");
        world.ok(&["run"]);
        assert_eq!(world.sh("git log --format=%s | sort | xargs"), "One Three Two Write README.md");
        crashed
    };
    assert!((0..).take_while(crashes_at).count() >= 6);

    let world = World::new();
    world.write("cards.yaml", backlog);
    for other in ["{id: a, spec: Other}", "{id: a, spec: One, acceptance_criteria: ['true']}"] {
        world.sh(&format!("rm -rf .cards/pending/*; echo \"- {other}\" > other.yaml"));
        world.ok(&["import", "other.yaml"]);
        assert_has(&world.fails(&["import", "cards.yaml"]), &["dealt nothing", r#""a" is taken"#]);
    }
}

#[test]
fn an_import_keeps_quoted_signs_and_warns_of_dependencies_that_cannot_be_met() {
    let world = World::new();
    world.write(
        "cards.yaml",
        "---\n- {id: !!str a, spec: 'Mend #12', acceptance_criteria: ['! false'], depends_on: [b]} # 1st
- {id: b, spec: &task x, depends_on: [a]}\n#c\n- id: c # a comment\n  title:\n#more\n  spec: *task\n  depends_on: [nowhere]\n",
    );
    let ran = world.bop(&["import", "cards.yaml"]);
    assert_has(&ran.stderr, &["a: dependency cycle", "c: it depends on \"nowhere\""]);
    ran.ok();
    assert_eq!(world.meta("a")["acceptance_criteria"], json!(["! false"]));
    assert_eq!(world.read(world.dir_of("a").join("spec.md")), "Mend #12\n");
}
