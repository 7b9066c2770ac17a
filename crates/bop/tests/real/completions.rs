//! Tab in real shells, and the man pages in `man`.

use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::{env, fs};

use serde_json::json;

use crate::world::{BOP, World, assert_has};

/// Types a line and Tab at an interactive shell on a terminal of its own, and has the shell write down the
/// line that results. `$1` starts the shell, `$2` loads the completions, and `$3` is the line.
const TYPIST: &str = r#"zmodload zsh/zpty
zpty shell $1
zpty -w shell "$2; touch \$SHARED/ready"
await() { until [[ -e $SHARED/$1 ]]; do while zpty -rt shell; do :; done; sleep 0.02; done; rm $SHARED/$1 }
await ready
zpty -w shell "$3"$'\t\001echo \005 > $SHARED/line; touch $SHARED/typed'
await typed
zpty -d shell"#;

#[test]
fn tab_completes_commands_ids_and_names_in_bash_zsh_and_fish() {
    let tools = env::var_os("BOP_TEST_TOOLS")
        .map_or_else(|| env::home_dir().unwrap().join(".cache/bop-test-tools"), PathBuf::from);
    let mut world = World::new();
    symlink(BOP, world.bin().join("bop")).unwrap();
    for shell in ["zsh", "fish"] {
        symlink(fs::canonicalize(tools.join("bin").join(shell)).unwrap(), world.bin().join(shell)).unwrap();
    }
    world.set_env("TERM", "dumb");
    world.card("fix-login", json!({}));
    world.card("fix-$(touch x)", json!({}));
    world.write(".cards/merged/🂡-landed-long-ago.jobcard/meta.json", "{}");
    world.write(".cards/pending/later.jobcard/meta.json", "{}");
    world.write("other/pending/elsewhere.jobcard/meta.json", "{}");

    for (shell, load) in [
        ("bash --norc -i", r#"eval "$(bop completions bash)""#),
        ("zsh -f -i", "bindkey -e; autoload compinit; compinit -u; source <(bop completions zsh)"),
        ("fish --no-config -i", "bop completions fish | source"),
    ] {
        for (typed, completed) in [
            ("bop insp", "bop inspect"),
            ("bop logs -f fix", "bop logs -f fix-login"),
            ("bop inspect lan", "bop inspect landed-long-ago"),
            ("bop poker open la", "bop poker open later"),
            ("bop --cards-dir other kill e", "bop --cards-dir other kill elsewhere"),
            ("bop new fu", "bop new full"),
            ("bop run --provider ag", "bop run --provider agent"),
        ] {
            world.spawn(world.command("zsh").args(["-fc", TYPIST, "zsh", shell, load, typed])).finish().ok();
            assert_eq!(world.lines("line"), [completed], "{shell}");
        }
    }
}

#[test]
fn man_shows_a_page_for_each_command() {
    let world = World::new();
    world.ok(&["man", "man/man1"]);
    assert_has(
        &world.sh("man --nj --nh -M man bop"),
        &["bop-run(1)", "--cards-dir", env!("CARGO_PKG_VERSION")],
    );
    assert_has(&world.sh("man --nj --nh -M man bop-poker-submit"), &["bop poker submit", "--glyph"]);
    assert!(!world.repo.join("man/man1/bop-runner.1").exists());
}
