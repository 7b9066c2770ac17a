//! The main job: cards go to main through the real claude and codex, with a real build as the check.

use serde_json::json;

use crate::stand_in::StandIn;
use crate::world::{World, assert_has};

/// What the model has the agent's shell do. The card called `broken` does not compile.
const WORK: &str = r##"[ "$BOP_STAGE" = qa ] || case $BOP_JOB_ID in
    broken) echo 'fn main() { oops }' > src/main.rs ;;
    *) mkdir -p tests && echo "#[test] fn $BOP_JOB_ID() { assert_eq!(1 + 1, 2); }" > tests/$BOP_JOB_ID.rs ;;
esac"##;

#[test]
fn three_cards_land_through_claude_and_codex_and_one_that_breaks_the_build_does_not() {
    let mut world = World::new();
    let models = ["claude", "codex"].map(|cli| {
        let model = StandIn::start(&["--command", WORK, "--text", "Added a test.\n\nVERDICT: PASS"]);
        model.configure(cli, &world.home).into_iter().for_each(|(name, value)| world.set_env(name, value));
        model
    });
    // The toolchain's own folder, as rustup's proxies would look for it in the scratch home.
    let toolchain = std::path::Path::new(env!("CARGO")).parent().unwrap().to_owned();
    let path =
        std::env::split_paths(&crate::stand_in::path_with("claude")).chain([toolchain]).collect::<Vec<_>>();
    world.set_env("PATH", std::env::join_paths(path).unwrap());
    world.sh("cargo init -q --name small --vcs none && cargo generate-lockfile -q --offline && echo /target > .gitignore
        git add -A && git commit -qm 'Start the crate' && rm -r .cards");
    assert_has(&world.ok(&["init"]), &["cargo test", "claude, codex"]);

    for (id, providers) in [
        ("first", ["claude", "codex"]),
        ("second", ["codex", "claude"]),
        ("third", ["claude", "claude"]),
        ("broken", ["codex", "codex"]),
    ] {
        world.ok(&["new", "implement", id, "--spec", &format!("Add the {id} test")]);
        let mut meta = world.meta(id);
        (meta["stage_providers"], meta["max_reworks"]) =
            (json!({"implement": providers[0], "qa": providers[1]}), json!(1));
        world.write(&format!(".cards/pending/{id}.jobcard/meta.json"), &meta.to_string());
    }
    assert_has(&world.fails(&["run"]), &["3 landed, 1 failed"]);

    let mut landed = world.landed();
    landed.sort();
    assert_eq!(landed, ["first", "second", "third"]);
    assert_has(&world.reason("broken"), &["the check `cargo test`"]);
    assert_has(
        &world.sh("cargo test --offline 2>&1"),
        &["test first ... ok", "test second ... ok", "test third ... ok"],
    );
    assert_eq!(world.git(&["status", "--porcelain"]), "");
    let run = &world.meta("first")["runs"][0];
    assert!(run["completion_tokens"] == 40 && run["cost_usd"].as_f64().unwrap() > 0.0, "{run}");
    assert_has(&models[0].requests(), &["Add the first test", "opus", "+++ b/tests/second.rs"]);
    assert_has(&models[1].requests(), &["Add the second test", "cannot find value `oops`"]);
}
