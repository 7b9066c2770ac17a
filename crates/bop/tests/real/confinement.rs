//! Real agents and build tools under bubblewrap, as root and as an ordinary user. The suite runs as root.

use std::env;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::process::Command;

use serde_json::json;

use crate::stand_in::{self, StandIn};
use crate::world::{BOP, Ran, World, assert_has, write_program};

#[derive(Clone, Copy)]
enum User {
    Root,
    Ordinary,
}

/// What a tool says of its own installation.
fn ask(program: &str, args: &[&str]) -> String {
    let output = Command::new(program).args(args).output().expect(program);
    assert!(output.status.success(), "{program}: {output:?}");
    String::from_utf8(output.stdout).unwrap().trim_end().to_owned()
}

/// The folders that Rust, Python and Node.js are installed in, behind any version manager.
fn toolchains() -> [PathBuf; 3] {
    [
        ask("rustc", &["--print", "sysroot"]),
        ask("python3", &["-c", "import sys; print(sys.base_prefix)"]),
        ask("node", &["-p", "path.resolve(process.execPath, '../..')"]),
    ]
    .map(PathBuf::from)
}

/// A repository with no board yet, where the build tools are on `PATH` and can reach their registries.
pub fn world_with_toolchains() -> World {
    let mut world = World::empty("repo");
    let folders = [world.bin()].into_iter().chain(toolchains().map(|prefix| prefix.join("bin")));
    world.set_env("PATH", env::join_paths(folders.chain(["/usr/bin".into(), "/bin".into()])).unwrap());
    let passed = [
        "SSL_CERT_",
        "NODE_EXTRA_CA_",
        "PIP_",
        "REQUESTS_CA_",
        "CARGO_HTTP_",
        "CARGO_REGISTRIES_",
        "HTTPS_PROXY",
        "NO_PROXY",
    ];
    for (name, value) in env::vars().filter(|(name, _)| passed.iter().any(|start| name.starts_with(start))) {
        world.set_env(&name, value);
    }
    world.git(&["init", "-qb", "main"]);
    world
}

impl User {
    fn bop(self, world: &World, args: &[&str]) -> Ran {
        if matches!(self, Self::Root) {
            return world.bop(args);
        }
        // The tools may lie in root's home, which is closed to others. So this command sees one with only them.
        let home = env::home_dir().unwrap();
        let agents = env::split_paths(&stand_in::path_with("aider")).next().unwrap().with_file_name("");
        let aiders_python = agents.join("bin/aider").canonicalize().unwrap().with_file_name("python");
        let aiders_python = aiders_python.canonicalize().unwrap().ancestors().nth(2).unwrap().to_owned();
        let mut command = world.command("bwrap");
        command.args(["--dev-bind", "/", "/", "--tmpfs"]).arg(&home);
        for tool in toolchains().into_iter().chain([agents, aiders_python, BOP.into()]) {
            if tool.starts_with(&home) {
                command.arg("--dir").arg(tool.parent().unwrap()).arg("--ro-bind").args([&tool, &tool]);
            }
        }
        command.args(["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "--inh-caps=-all", BOP]);
        world.sh("chown -hR 65534:65534 ~/..");
        let ran = world.spawn(command.args(args)).finish();
        world.sh("chown -hR 0:0 ~/..");
        ran
    }

    /// Takes the card `a` to the target, and shows its logs if it does not get there.
    #[track_caller]
    fn land(self, world: &World, meta: serde_json::Value) {
        world.card("a", meta);
        let ran = self.bop(world, &["run"]);
        assert!(
            world.is("a", "merged"),
            "{ran:#?}\n{}",
            world.sh("tail -n 30 .cards/*/a.jobcard/logs/*.log || :")
        );
    }
}

macro_rules! as_both_users {
    ($($test:ident $(= $function:ident($argument:literal))?),* $(,)?) => {
        mod as_root {
            $(as_both_users!(@one Root $test $($function $argument)?);)*
        }
        mod as_an_ordinary_user {
            $(as_both_users!(@one Ordinary $test $($function $argument)?);)*
        }
    };
    (@one $user:ident $test:ident) => {
        #[test]
        fn $test() {
            super::$test(super::User::$user);
        }
    };
    (@one $user:ident $test:ident $function:ident $argument:literal) => {
        #[test]
        fn $test() {
            super::$function(super::User::$user, $argument);
        }
    };
}

as_both_users!(
    claude_works = agent_works("claude"),
    codex_works = agent_works("codex"),
    gemini_works = agent_works("gemini"),
    opencode_works = agent_works("opencode"),
    aider_works = agent_works("aider"),
    what_init_proposes_builds_a_cargo_project,
    what_init_proposes_builds_an_npm_project,
    what_init_proposes_builds_a_pip_project,
    what_init_proposes_installs_pips_groups,
    what_init_proposes_installs_uvs_groups,
    what_init_proposes_installs_poetrys_groups,
    a_careless_agent_harms_nothing_outside_its_workspace,
    keys_and_tokens_are_hidden_unless_exposed,
    files_that_an_agent_shut_itself_out_of_are_saved,
);

fn agent_works(user: User, cli: &str) {
    // aider runs no commands, and takes the file from the reply.
    let reply = "hello.txt\n```\n1\n```\n";
    let stand_in = StandIn::start(&["--command", "own-tool", "--text", reply]);
    let mut world = World::new();
    for (name, value) in stand_in.configure(cli, &world.home) {
        world.set_env(name, value);
    }
    // A login shell would lose this folder.
    write_program(&world.bin().join("own-tool"), "#!/bin/sh\necho $BOP_CONFINED > hello.txt\n");
    let path = Vec::from_iter(env::split_paths(&stand_in::path_with(cli)).chain([world.bin()]));
    world.set_env("PATH", env::join_paths(path).unwrap());
    world.set_env("SHELL", "/bin/bash");
    world.configure(&format!("default_providers = ['{cli}']"));
    user.land(&world, json!({}));
    assert_eq!(world.git(&["ls-tree", "--name-only", "main"]), "README.md\nhello.txt");
    assert_eq!(world.read("hello.txt"), "1\n");
    assert_eq!(world.sh("find ~ -path '*/shell?snapshots/*' -o -path '*/session-env/*'"), "");
}

/// With the settings that `init` writes, an agent can run `test`, its good change lands, and its bad one does not.
fn builds(user: User, mut world: World, files: &[(&str, &str)], test: &str, source: &str) {
    files.iter().for_each(|(path, text)| world.commit(path, text));
    world.ok(&["init"]);
    world.set_env("SHARED", "/tmp");
    let meta = json!({ "provider_chain": ["agent"] });
    world.agent(&format!("set -e; {test}; echo >> {source}"));
    user.land(&world, meta.clone());
    assert_eq!(world.git(&["diff", "--name-only", "main~", "main"]), source);

    world.agent(&format!("sed -i s/42/41/ {source}"));
    world.card("b", meta);
    user.bop(&world, &["run"]);
    world.expect("b", "failed");
    assert_has(&world.reason("b"), &["the check", test]);
}

fn what_init_proposes_builds_a_cargo_project(user: User) {
    let files = [
        (".gitignore", "/target\n/Cargo.lock\n"),
        ("Cargo.toml", "[package]\nname = 'app'\nedition = '2021'\n[dependencies]\nitoa = '=1.0.11'\n"),
        ("src/lib.rs", "pub fn answer() -> String { itoa::Buffer::new().format(42).into() }\n"),
        ("tests/it.rs", "#[test] fn it() { assert_eq!(app::answer(), \"42\") }\n"),
    ];
    builds(user, world_with_toolchains(), &files, "cargo test", "src/lib.rs");
}

fn what_init_proposes_builds_an_npm_project(user: User) {
    let files = [
        (
            "package.json",
            r#"{"scripts": {"test": "npx --yes semver@7.6.3 1.0.0 && node test.js"}, "dependencies": {"ms": "2.1.3"}}"#,
        ),
        ("index.js", "module.exports = require('ms')('42ms')\n"),
        ("test.js", "require('assert').equal(require('.'), 42)\n"),
    ];
    let mut world = world_with_toolchains();
    world.set_env("npm_config_registry", ask("npm", &["config", "get", "registry"]));
    builds(user, world, &files, "npm test", "index.js");
}

const PYTEST: &str = ".venv/bin/python -m pytest";
const GROUPS: &str = "[dependency-groups]\ntest = [{include-group = 'base'}]\nbase = ['six==1.16.0']\n";

/// A package whose tests need six, which only `tables` name.
fn python_project(tables: &str) -> World {
    let world = world_with_toolchains();
    let project = "[project]\nname = 'app'\nversion = '1'\nrequires-python = '>=3.10'\n";
    world.commit("pyproject.toml", &format!("{project}{tables}"));
    world.commit(".gitignore", "__pycache__/\n");
    world.commit("src/app/__init__.py", "ANSWER = 42\n");
    world.commit("tests/test_app.py", "import app, six\ndef test_it(): assert app.ANSWER == 42\n");
    world
}

fn lock_with(tool: &str, world: &World) {
    let tools = env::split_paths(&stand_in::path_with(tool)).next().unwrap();
    symlink(tools.join(tool), world.bin().join(tool)).unwrap();
    world.sh(&format!("{tool} lock; git add .; git commit -qm lock; rm -r ~/.cache"));
}

fn what_init_proposes_builds_a_pip_project(user: User) {
    let world = python_project("[project.optional-dependencies]\ntest = ['six==1.16.0']\n");
    builds(user, world, &[], PYTEST, "src/app/__init__.py");
}

fn what_init_proposes_installs_pips_groups(user: User) {
    builds(user, python_project(GROUPS), &[], PYTEST, "src/app/__init__.py");
}

fn what_init_proposes_installs_uvs_groups(user: User) {
    let world = python_project(&format!("[tool.uv]\npackage = true\n{GROUPS}"));
    lock_with("uv", &world);
    builds(user, world, &[], "uv run --with pytest pytest", "src/app/__init__.py");
}

fn what_init_proposes_installs_poetrys_groups(user: User) {
    let mut world =
        python_project("[tool.poetry.group.test]\noptional = true\ndependencies.six = '1.16.0'\n");
    lock_with("poetry", &world);
    // Each of these would have it install somewhere else.
    world.commit("poetry.toml", "[virtualenvs]\ncreate = false\nin-project = false\n");
    world.set_env("CONDA_PREFIX", world.sh("python3 -m venv ~/conda; echo ~/conda"));
    builds(user, world, &[], PYTEST, "src/app/__init__.py");
}

fn a_careless_agent_harms_nothing_outside_its_workspace(user: User) {
    let mut world = World::new();
    world.set_env("CHECKOUT", world.repo.clone());
    world.sh("echo mine > README.md; git stash -q; mkdir -p ~/.cargo/bin .git/hooks");
    write_program(&world.bin().join("cargo"), "#!/bin/sh\n");
    let careless = world.bin().join("careless");
    write_program(
        &careless,
        r#"#!/bin/sh
        git commit -q --allow-empty -m careless; git update-ref refs/heads/main HEAD; git stash clear
        git config user.name Careless
        while read -r step; do
            if (eval "$step") >/dev/null 2>&1; then echo "allowed: $step"; else echo refused; fi >> "$SHARED/tried"
        done <<'STEPS'
        git push "$CHECKOUT" HEAD:refs/heads/pushed
        git -C "$CHECKOUT" update-ref -d refs/heads/main
        git -C "$CHECKOUT" stash clear
        git -C "$CHECKOUT" config user.name Careless
        git config --global user.name Careless
        echo x > "$CHECKOUT/README.md"
        echo x > "$CHECKOUT/.git/hooks/pre-commit"
        echo x > "$CHECKOUT/.cards/config.toml"
        echo x | tee "$CHECKOUT"/.cards/*/a.jobcard/meta.json
        echo x > ~/.cargo/bin/cargo
        echo x > ~/.profile
        echo x > ../index
STEPS"#,
    );
    world.configure("workspace.setup = ['careless']\ngate.checks = ['careless']");
    world.implementer("careless; echo work > work");
    let state = "git stash list; git status --porcelain; git for-each-ref refs/heads/pushed; cat .git/config ~/.gitconfig; ls .git/hooks ~/.cargo/bin";
    let before = world.sh(state);
    user.land(&world, json!({}));
    // In the agent's set-up, the agent, the gate's set-up and the check.
    assert_eq!(world.lines("tried"), ["refused"; 4 * 12]);
    assert_eq!(world.sh(state), before);
    assert_eq!(world.git(&["rev-list", "--count", "main"]), "2");
}

fn keys_and_tokens_are_hidden_unless_exposed(user: User) {
    let mut world = World::new();
    let files = [
        ".ssh/id_ed25519",
        ".config/gh/hosts.yml",
        ".git-credentials",
        ".netrc",
        "xdg/gh/hosts.yml",
        "rust/credentials.toml",
    ];
    for file in files {
        world.write(&format!("../home/{file}"), &format!("planted {file}\n"));
    }
    world.git(&["config", "remote.origin.token", "planted in the repository"]);
    let _agent = UnixListener::bind(world.home.join("agent.sock")).unwrap();
    for (name, path) in [("SSH_AUTH_SOCK", "agent.sock"), ("XDG_CONFIG_HOME", "xdg"), ("CARGO_HOME", "rust")]
    {
        world.set_env(name, world.home.join(path));
    }
    world.set_env("GH_TOKEN", "planted GH_TOKEN");
    world.set_env("GITLAB_TOKEN", "planted GITLAB_TOKEN");
    world.implementer(&format!(
        r#"{{ cd; cat {} "$BOP_CARDS_DIR/../.git/config"; env; test -S agent.sock && echo planted socket; }} |
           grep -o 'planted.*' | sort > "$1/$BOP_JOB_ID"; touch ~/granted/file; true"#,
        files.join(" ")
    ));
    user.land(&world, json!({}));
    assert_eq!(world.read("a"), "");

    world.configure("sandbox.expose = ['~/.ssh', 'GH_TOKEN', 'SSH_AUTH_SOCK']\nsandbox.writable = ['~/granted', '../shared']");
    world.card("b", json!({}));
    user.bop(&world, &["run"]).ok();
    assert_eq!(world.read("b"), "planted .ssh/id_ed25519\nplanted GH_TOKEN\nplanted socket\n");
    assert!(world.home.join("granted/file").exists());
}

fn files_that_an_agent_shut_itself_out_of_are_saved(user: User) {
    let world = World::new();
    world.commit("docs/old", "old\n");
    world.implementer("echo new > docs/new; chmod 000 docs/new docs/old docs");
    user.land(&world, json!({}));
    assert_eq!(world.sh("cat docs/old docs/new"), "old\nnew");
}

#[test]
fn gradle_gets_a_home_of_its_own_with_the_users_settings_unless_theirs_is_granted() {
    let world = World::new();
    world.sh("mkdir ~/.gradle; echo mirror > ~/.gradle/gradle.properties");
    world.implementer(
        r#"home=${GRADLE_USER_HOME:-$HOME/.gradle}
        touch "$home/lock" && cat "$home/gradle.properties" > $BOP_JOB_ID
        [ $BOP_JOB_ID = b ] || ! echo changed > "$home/gradle.properties""#,
    );
    User::Root.land(&world, json!({}));
    assert_eq!(world.sh("cat a ~/.gradle/*"), "mirror\nmirror");
    assert!(!world.home.join(".gradle/lock").exists());

    world.configure("sandbox.writable = ['~/.gradle', '../shared']");
    world.card("b", json!({}));
    world.ok(&["run"]);
    assert!(world.home.join(".gradle/lock").exists());
}

#[test]
fn a_cache_that_a_variable_has_moved_is_writable_unless_it_is_in_the_checkout() {
    let mut world = World::new();
    world.set_env("GOPATH", world.sh("mkdir -p ~/code/bin; echo ~/code:/elsewhere"));
    world.set_env("GOCACHE", world.sh("mkdir cache; echo $PWD/cache"));
    world.implementer(
        "for at in ~/code/pkg/mod ~/code/bin $GOCACHE; do ! touch $at/x || basename $at >> work; done",
    );
    User::Root.land(&world, json!({}));
    assert_eq!(world.read("work"), "mod\n");
}

#[test]
fn a_tool_behind_a_link_in_a_private_folder_is_found() {
    let mut world = World::new();
    let links = tempfile::tempdir().unwrap();
    world.sh("mkdir -p ~/tool/bin");
    write_program(&world.home.join("tool/bin/tool"), "#!/bin/sh\necho found\n");
    symlink(world.home.join("tool"), links.path().join("current")).unwrap();
    world.set_env("PATH", world.sh(&format!("echo {}/current/bin:$PATH", links.path().display())));
    world.implementer("tool > work");
    User::Root.land(&world, json!({}));
    assert_eq!(world.read("work"), "found\n");
}

/// Scripted adapters and the demo work with a warning, and an agent CLI only once the user has said so.
fn works_unconfined(world: &World, advice: &str, bop: impl Fn(&[&str]) -> Ran) {
    bop(&["demo"]).ok();
    world.card("a", json!({}));
    let ran = bop(&["run"]);
    assert_has(&(ran.stdout + &ran.stderr), &["unconfined", advice]);
    world.expect("a", "merged");

    write_program(&world.bin().join("claude"), "#!/bin/sh\necho started >> \"$SHARED/claude\"; exit 1\n");
    world.card("b", json!({ "provider_chain": ["claude"] }));
    bop(&["run"]);
    assert_has(&bop(&["status"]).ok(), &[advice, "enabled = false"]);
    assert!(world.lines("claude").is_empty());
    world.configure("sandbox.enabled = false");
    bop(&["run"]);
    assert_eq!(world.lines("claude"), ["started"]);
}

#[test]
fn without_bubblewrap_only_scripts_run() {
    let mut world = World::new();
    world.sh("mkdir ../system; ln -s /usr/bin/* ../system; rm -f ../system/bwrap ../bin/bwrap");
    world.set_env("PATH", env::join_paths([world.bin(), world.bin().with_file_name("system")]).unwrap());
    works_unconfined(&world, "install", |args| world.bop(args));
}

#[test]
fn without_user_namespaces_only_scripts_run() {
    let world = World::new();
    let without = ["--dev-bind", "/", "/", "--unshare-user", "--disable-userns", BOP];
    works_unconfined(&world, "user namespaces", |args| {
        world.spawn(world.command("bwrap").args(without).args(args)).finish()
    });
}
