//! What a command in a workspace can see and change. `docs/workspaces.md` says what that does not cover.

use std::collections::BTreeSet;
use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::{Workspace, environment};
use crate::confinement::{Rule, Rules};
use crate::disk;
use crate::factory::Factory;
use crate::machine::{AgentState, Guarded, IS_MAC, Machine};

/// Under the home folder: keys, tokens, and the sockets of the programs that hold them.
const HIDDEN: [&str; 20] = [
    ".ssh",
    ".gnupg",
    ".netrc",
    ".git-credentials",
    ".git-credential-cache",
    ".cache/git/credential",
    ".config/bop",
    ".config/git/credentials",
    ".config/gh",
    ".config/hub",
    ".config/glab-cli",
    ".config/tea",
    ".docker",
    ".colima",
    ".orbstack",
    ".1password",
    ".kube",
    ".cargo/credentials.toml",
    ".cargo/credentials",
    ".pypirc",
];

/// Variables that move such things elsewhere.
const HIDDEN_BY_VARIABLE: [&str; 7] = [
    "SSH_AUTH_SOCK",
    "ZELLIJ_SOCKET_DIR",
    "GNUPGHOME",
    "GH_CONFIG_DIR",
    "GLAB_CONFIG_DIR",
    "DOCKER_CONFIG",
    "KUBECONFIG",
];

/// Without its locks, cargo in one workspace would read what cargo in another is still unpacking.
const CARGO_LOCKS: [&str; 2] = [".package-cache", ".package-cache-mutate"];

/// Download caches under the home folder, by the program that fills them. Installed programs, as in
/// `~/.cargo/bin` or `~/.npm/_npx`, are left out.
const CACHES: [(&str, &[&str]); 12] = [
    ("cargo", &[".cargo/registry", ".cargo/git"]),
    ("npm", &[".npm/_cacache", ".npm/_logs"]),
    ("pnpm", &[".local/share/pnpm/store", "$CACHE/pnpm"]),
    ("yarn", &["$CACHE/yarn", ".yarn/berry/cache"]),
    ("bun", &[".bun/install/cache"]),
    ("python3", &["$CACHE/pip"]),
    ("poetry", &["$CACHE/pypoetry/cache", "$CACHE/pypoetry/artifacts", "$CACHE/pypoetry/src"]),
    ("uv", &["$CACHE/uv"]),
    ("go", &["go/pkg/mod", "go/pkg/sumdb", "$CACHE/go-build"]),
    ("java", &[".m2/repository"]),
    ("ccache", &["$CACHE/ccache"]),
    ("golangci-lint", &["$CACHE/golangci-lint"]),
];

/// Variables that move those, each with the cache's place in the folder that it names.
const MOVED_CACHES: [(&str, &str); 10] = [
    ("GOPATH", "pkg/mod"),
    ("GOPATH", "pkg/sumdb"),
    ("GOMODCACHE", ""),
    ("GOCACHE", ""),
    ("npm_config_cache", "_cacache"),
    ("NPM_CONFIG_CACHE", "_cacache"),
    ("YARN_CACHE_FOLDER", ""),
    ("PIP_CACHE_DIR", ""),
    ("UV_CACHE_DIR", ""),
    ("CCACHE_DIR", ""),
];

const GRADLE_HOME: &str = "GRADLE_USER_HOME";
const GRADLE_SETTINGS: [&str; 4] = ["gradle.properties", "init.gradle", "init.gradle.kts", "init.d"];

/// What one command needs beyond its workspace.
#[derive(Debug, Default)]
pub struct Access {
    pub writable: Vec<PathBuf>,
    pub readable: Vec<PathBuf>,
    pub agent: AgentState,
}

impl Workspace<'_> {
    /// A command that runs `program` in the workspace, confined if that can be done.
    pub fn command(&self, program: &Path, access: &Access) -> Result<Command> {
        let Factory { confinement, machine, repo, settings, .. } = self.factory;
        let mut rules = if confinement.is_on() { self.rules(program, access)? } else { Rules::default() };
        let gradle_home = if confinement.is_on() { self.gradle_home(&rules)? } else { None };
        rules.add(Rule::Writable, &gradle_home);
        let mut command = confinement.command(program, rules, &self.tree, &self.slot.dir)?;
        command.envs(gradle_home.map(|home| (GRADLE_HOME, home)));
        environment::aim(&mut command, &machine.home, &repo.at.root, &self.tree)?;
        command.env("BOP_SLOT", self.slot.number.to_string()).env_remove("BOP_CONFINED");
        if confinement.is_on() {
            let exposed = &settings.config.sandbox.expose;
            for secret in
                environment::SECRETS.iter().filter(|secret| !exposed.iter().any(|name| name == *secret))
            {
                command.env_remove(secret);
            }
            command.env("BOP_CONFINED", "1");
        }
        Ok(command)
    }

    /// Gradle does not start without writing to its home, which holds programs and scripts that later run
    /// unconfined. So each slot has one of its own, with links to the user's settings.
    fn gradle_home(&self, rules: &Rules) -> Result<Option<PathBuf>> {
        let users = env::var_os(GRADLE_HOME).map_or(self.factory.machine.home.join(".gradle"), PathBuf::from);
        let is_used = users.is_dir() || self.tree.join("gradlew").exists();
        if !is_used || rules.of(&users) == Some(Rule::Writable) {
            return Ok(None);
        }
        let own = self.slot.dir.join(".gradle");
        fs_err::create_dir_all(&own)?;
        for name in GRADLE_SETTINGS {
            disk::remove(&own.join(name))?;
            fs_err::os::unix::fs::symlink(users.join(name), own.join(name))?;
        }
        Ok(Some(own))
    }

    /// Of two rules for one path, the later wins.
    fn rules(&self, program: &Path, access: &Access) -> Result<Rules> {
        let Factory { machine, repo, settings, .. } = self.factory;
        let granted =
            settings.config.sandbox.writable.iter().map(|path| machine.resolve(&repo.at.root, path));
        let (granted, mut rules) = (Vec::from_iter(granted), Rules::default());
        rules.add(Rule::Private, private_folders());
        rules.add(Rule::Writable, access.writable.iter().chain([&self.tree]));
        for folder in caches(machine, &repo.at.root).iter().chain(&access.agent.writable).chain(&granted) {
            // With a home folder that cannot be written to, the command goes without, as it would unconfined.
            if folder.exists() || fs_err::create_dir_all(folder).is_ok() {
                rules.add(Rule::Writable, [folder]);
            }
        }
        let locks = CARGO_LOCKS.map(|name| environment::cargo_home(&machine.home).join(name));
        rules.add(Rule::Writable, locks.iter().filter(|lock| disk::append_to(lock).is_ok()));
        guard(&mut rules, &access.agent.guarded)?;
        // What npx installs there would later run unconfined, so on Linux it gets an empty folder in its place.
        let npx = machine.home.join(".npm/_npx");
        if !IS_MAC && machine.home.join(".npm").is_dir() && fs_err::create_dir_all(&npx).is_ok() {
            rules.add(Rule::Private, [npx]);
        }
        // The user may grant even what an agent guards.
        rules.add(Rule::Writable, &granted);
        // These stay read-only even below a folder that the user made writable.
        for path in [&*repo.at.root, self.factory.board.dir()].into_iter().chain(self.git_dirs()) {
            if rules.of(path).is_some_and(|rule| rule != Rule::ReadOnly)
                && !granted.iter().any(|it| it == path)
            {
                rules.add(Rule::ReadOnly, [path]);
            }
        }
        self.hide_secrets(&mut rules);
        rules.reveal(needed(machine, program).into_iter().chain(access.readable.clone()));
        Ok(rules)
    }

    /// The repository's, and its submodules'.
    fn git_dirs(&self) -> impl Iterator<Item = &Path> {
        let submodules = self.contents.submodules.iter().map(|submodule| &*submodule.git_dir);
        submodules.chain([&*self.factory.repo.at.git_dir])
    }

    fn hide_secrets(&self, rules: &mut Rules) {
        let Factory { machine, repo, settings, .. } = self.factory;
        let exposed = settings.config.sandbox.expose.iter().map(|name| match env::var_os(name) {
            Some(value) => value
                .to_str()
                .and_then(|it| it.strip_prefix("unix://"))
                .map_or((&value).into(), PathBuf::from),
            None => machine.resolve(&repo.at.root, name.as_ref()),
        });
        let mut exposed = Vec::from_iter(exposed.filter_map(|path| path.canonicalize().ok()));
        // A repository's config may hold a token in a remote's address.
        let configs = self.git_dirs().map(|git_dir| git_dir.join("config"));
        let moved = HIDDEN_BY_VARIABLE.into_iter().filter_map(env::var_os);
        let moved = moved.flat_map(|value| Vec::from_iter(env::split_paths(&value)));
        let usual = HIDDEN.iter().flat_map(|name| [machine.home.join(name), in_home(machine, name)]);
        let secrets = BTreeSet::from_iter(
            usual.chain(configs).chain(moved).filter_map(|path| path.canonicalize().ok()),
        );
        rules.add(
            Rule::Hidden,
            secrets.iter().filter(|path| !exposed.iter().any(|shown| path.starts_with(shown))),
        );
        exposed.retain(|path| rules.of(path) != Some(Rule::Writable));
        rules.add(Rule::ReadOnly, exposed);
    }
}

/// Only what exists can be protected, so what the agent could make is made first.
fn guard(rules: &mut Rules, all: &[Guarded]) -> Result<()> {
    for guarded in all {
        let (Guarded::Folder(path) | Guarded::Replaced(path) | Guarded::File(path, _)) = guarded;
        if rules.of(path) == Some(Rule::Writable) && path.symlink_metadata().is_err() {
            if let Guarded::File(_, content) = guarded {
                path.parent().map(fs_err::create_dir_all).transpose()?;
                fs_err::write(path, content)?;
            } else {
                fs_err::create_dir_all(path)?;
            }
        }
    }
    for guarded in all {
        match guarded {
            Guarded::Folder(path) | Guarded::File(path, _) => rules.add(Rule::ReadOnly, [path]),
            Guarded::Replaced(path) => rules.add(Rule::Hidden, [path]),
        }
    }
    Ok(())
}

/// What a command needs to read, which may lie in a private folder.
fn needed(machine: &Machine, program: &Path) -> Vec<PathBuf> {
    let mut programs = Vec::from_iter(env::split_paths(&env::var_os("PATH").unwrap_or_default()));
    programs.extend([program.to_owned(), machine.program.clone()]);
    let others = [&*machine.home, Path::new("/etc/resolv.conf"), Path::new("/run/current-system")];
    programs.iter().flat_map(|path| path.ancestors().take(2)).chain(others).map(Path::to_owned).collect()
}

/// Where a path under the home folder is, given the variables that move parts of that.
fn in_home(machine: &Machine, path: &str) -> PathBuf {
    let home = &machine.home;
    match path.split_once('/') {
        Some(("$CACHE", rest)) if IS_MAC => home.join("Library/Caches").join(rest),
        Some((".local", "share/pnpm/store")) if IS_MAC => home.join("Library/pnpm/store"),
        Some(("$CACHE" | ".cache", rest)) => machine.cache.join(rest),
        Some((".cargo", rest)) => environment::cargo_home(home).join(rest),
        Some((".config", rest)) => {
            env::var_os("XDG_CONFIG_HOME").map_or(home.join(".config"), PathBuf::from).join(rest)
        }
        _ => home.join(path),
    }
}

/// Where programs leave sockets and scratch files.
fn private_folders() -> Vec<PathBuf> {
    let mut folders = ["/tmp", "/var/tmp", "/run"].map(PathBuf::from).to_vec();
    folders.extend(env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from));
    // Apple's `mktemp`, `xcrun` and compilers use the user's temporary and cache folders, whatever TMPDIR says.
    if IS_MAC && env::temp_dir().starts_with("/var/folders") {
        folders.extend([env::temp_dir().with_file_name("C"), env::temp_dir()]);
    }
    folders
}

fn caches(machine: &Machine, checkout: &Path) -> Vec<PathBuf> {
    let in_use = CACHES.iter().filter(|(program, _)| which::which(program).is_ok());
    let usual = in_use.flat_map(|(_, folders)| folders.iter().map(|folder| in_home(machine, folder)));
    // Of a list, as `GOPATH` may be, the first is written to.
    let moved = MOVED_CACHES.iter().filter_map(|(variable, within)| {
        Some(env::split_paths(&env::var_os(variable)?).next()?.join(within))
    });
    let is_apart = |cache: &PathBuf| {
        cache.is_absolute() && !cache.starts_with(checkout) && !machine.home.starts_with(cache)
    };
    usual.chain(moved.filter(is_apart)).collect()
}
