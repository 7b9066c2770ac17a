//! Confinement: what a command in a workspace can see and change.
//!
//! One list of rules, from the most general path to the most particular, becomes arguments for bubblewrap on
//! Linux and a profile for `sandbox-exec` on macOS. `docs/workspaces.md` says what it does not cover.

use std::collections::BTreeSet;
use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Workspace, environment};
use crate::format::config;
use crate::machine::{AgentState, Guarded, IS_MAC, Machine};
use crate::process::{self, Tree};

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
const CACHES: [(&str, &[&str]); 10] = [
    ("cargo", &[".cargo/registry", ".cargo/git"]),
    ("npm", &[".npm/_cacache", ".npm/_logs"]),
    ("pnpm", &[".local/share/pnpm/store", "$CACHE/pnpm"]),
    ("yarn", &["$CACHE/yarn", ".yarn/berry/cache"]),
    ("bun", &[".bun/install/cache"]),
    ("python3", &["$CACHE/pip"]),
    ("poetry", &["$CACHE/pypoetry/cache", "$CACHE/pypoetry/artifacts", "$CACHE/pypoetry/src"]),
    ("uv", &["$CACHE/uv"]),
    ("go", &["go/pkg/mod", "go/pkg/sumdb", "$CACHE/go-build"]),
    ("mvn", &[".m2/repository"]),
];

/// Folders where programs leave sockets and scratch files. Each command gets empty ones.
const PRIVATE: [&str; 3] = ["/tmp", "/var/tmp", "/run"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Confinement {
    Bubblewrap(PathBuf),
    SandboxExec,
    /// The user has turned it off.
    Off,
    /// None is to be had. This says why, and what to do.
    Missing(String),
}

const BUBBLEWRAP_ARGS: [&str; 12] = [
    "--ro-bind",
    "/",
    "/",
    "--dev",
    "/dev",
    "--proc",
    "/proc",
    "--unshare-user",
    "--unshare-pid",
    "--cap-drop",
    "ALL",
    "--die-with-parent",
];
const SANDBOX_EXEC: &str = "/usr/bin/sandbox-exec";
const PROBE_LIMIT: Duration = Duration::from_secs(30);

impl Confinement {
    /// Tries it for real, as being installed does not mean being allowed.
    pub fn probe(settings: &config::Sandbox) -> Self {
        if !settings.enabled {
            return Self::Off;
        }
        let (confinement, mut command);
        if IS_MAC {
            (confinement, command) = (Self::SandboxExec, process::command(SANDBOX_EXEC));
            command.args(["-p", "(version 1)(allow default)"]);
        } else if let Ok(program) = which::which("bwrap") {
            (confinement, command) = (Self::Bubblewrap(program.clone()), process::command(program));
            command.args(BUBBLEWRAP_ARGS);
        } else {
            return Self::Missing(
                "bubblewrap is not installed; install it (`apt install bubblewrap`)".into(),
            );
        }
        match process::run(command.args(["/bin/sh", "-c", ":"]), PROBE_LIMIT) {
            Ok(_) => confinement,
            Err(refusal) => Self::Missing(format!(
                "the sandbox does not work here ({refusal:#}); allow it unprivileged user namespaces"
            )),
        }
    }

    pub fn is_on(&self) -> bool {
        matches!(self, Self::Bubblewrap(_) | Self::SandboxExec)
    }
}

/// What one command needs beyond its workspace.
#[derive(Debug, Default)]
pub struct Access {
    pub writable: Vec<PathBuf>,
    pub readable: Vec<PathBuf>,
    pub agent: AgentState,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Rule {
    Private,
    Hidden,
    ReadOnly,
    Writable,
}

impl Workspace<'_> {
    /// A command that runs `program` in the workspace, confined if that can be done.
    pub fn command(&self, machine: &Machine, program: &Path, access: &Access) -> Result<Command> {
        let factory = self.factory;
        let mut scratch = self.dir.join("tmp");
        let mut command = match &factory.confinement {
            Confinement::Bubblewrap(bubblewrap) => {
                scratch = "/tmp".into();
                let empty = self.dir.join("empty");
                if !empty.exists() {
                    fs_err::write(&empty, "")?;
                }
                let mut command = process::command(bubblewrap);
                command.args(BUBBLEWRAP_ARGS).args(mounts(&self.rules(machine, program, access)?, &empty));
                command.arg("--chdir").arg(&self.tree).arg("--").arg(program);
                command
            }
            Confinement::SandboxExec => {
                fs_err::create_dir_all(&scratch)?;
                let mut rules = self.rules(machine, program, access)?;
                rules.push((scratch.clone(), Rule::Writable));
                let mut command = process::command(SANDBOX_EXEC);
                command.args(profile(&rules)).arg(program);
                command
            }
            Confinement::Off | Confinement::Missing(_) => {
                fs_err::create_dir_all(&scratch)?;
                process::command(program)
            }
        };
        environment::aim(&mut command, &machine.home, &factory.repo.at.root, &self.tree)?;
        command.env("TMPDIR", scratch).env("BOP_SLOT", self.slot.to_string()).env_remove("BOP_CONFINED");
        if factory.confinement.is_on() {
            let exposed = &factory.settings.config.sandbox.expose;
            for secret in
                environment::SECRETS.iter().filter(|secret| !exposed.iter().any(|name| name == *secret))
            {
                command.env_remove(secret);
            }
            command.env("BOP_CONFINED", "1");
        }
        Ok(command)
    }

    /// A [`Self::command`] that runs a line of shell, with all its output going to `log`.
    pub fn shell(&self, machine: &Machine, line: &str, log: &Path) -> Result<Command> {
        let mut command = self.command(
            machine,
            Path::new("/bin/sh"),
            &Access { writable: vec![log.to_owned()], ..Access::default() },
        )?;
        let log = crate::disk::append_to(log)?;
        command.args(["-c", line]).stdout(log.try_clone()?).stderr(log);
        Ok(command)
    }

    pub fn spawn(&self, command: &mut Command) -> Result<Tree> {
        self.let_clock_tick()?;
        Tree::spawn(command, matches!(self.factory.confinement, Confinement::Bubblewrap(_)))
    }

    fn rules(&self, machine: &Machine, program: &Path, access: &Access) -> Result<Vec<(PathBuf, Rule)>> {
        let (factory, home) = (self.factory, &machine.home);
        let (repo, settings) = (&factory.repo.at, &factory.settings.config.sandbox);
        let mut rules = Rules::default();
        rules.add(
            Rule::Private,
            PRIVATE.map(PathBuf::from).into_iter().chain(env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from)),
        );
        rules.add(Rule::Private, mac_scratch_folders());

        rules.add(Rule::Writable, access.writable.iter().cloned().chain([self.tree.clone()]));
        let granted: Vec<_> =
            settings.writable.iter().map(|path| machine.resolve(&repo.root, path)).collect();
        for folder in caches(machine).iter().chain(&access.agent.writable).chain(&granted) {
            // With a home folder that cannot be written to, the command goes without, as it would unconfined.
            if folder.exists() || fs_err::create_dir_all(folder).is_ok() {
                rules.add(Rule::Writable, [folder.clone()]);
            }
        }
        let locks = CARGO_LOCKS.map(|name| environment::cargo_home(home).join(name));
        rules.add(Rule::Writable, locks.into_iter().filter(|lock| crate::disk::append_to(lock).is_ok()));
        for guarded in &access.agent.guarded {
            let (Guarded::Folder(path) | Guarded::Replaced(path) | Guarded::File(path, _)) = guarded;
            if rules.of(path) == Some(Rule::Writable) && path.symlink_metadata().is_err() {
                match guarded {
                    Guarded::Folder(_) | Guarded::Replaced(_) => fs_err::create_dir_all(path)?,
                    Guarded::File(_, content) => {
                        fs_err::create_dir_all(path.parent().unwrap_or(home))?;
                        fs_err::write(path, content)?;
                    }
                }
            }
        }
        for guarded in &access.agent.guarded {
            match guarded {
                Guarded::Folder(path) | Guarded::File(path, _) => rules.add(Rule::ReadOnly, [path.clone()]),
                Guarded::Replaced(path) => rules.add(Rule::Hidden, [path.clone()]),
            }
        }

        // The user may grant even what an agent guards.
        rules.add(Rule::Writable, granted.iter().cloned());
        // These stay read-only even below a folder that the user made writable.
        let submodules = self.contents.submodules.iter().map(|submodule| submodule.git_dir.clone());
        for path in [repo.root.clone(), repo.git_dir.clone(), factory.board.dir().to_owned()]
            .into_iter()
            .chain(submodules.clone())
        {
            if rules.of(&path).is_some_and(|rule| rule != Rule::ReadOnly) && !granted.contains(&path) {
                rules.add(Rule::ReadOnly, [path]);
            }
        }

        let exposed = settings.expose.iter().map(|name| match env::var_os(name) {
            Some(value) => value
                .to_str()
                .and_then(|value| value.strip_prefix("unix://"))
                .map_or(PathBuf::from(&value), PathBuf::from),
            None => machine.resolve(&repo.root, name.as_ref()),
        });
        let exposed: Vec<_> = exposed.filter_map(|path| path.canonicalize().ok()).collect();
        // A repository's config may hold a token in a remote's address.
        let configs = submodules.chain([repo.git_dir.clone()]).map(|git_dir| git_dir.join("config"));
        let moved = HIDDEN_BY_VARIABLE.into_iter().filter_map(env::var_os);
        let moved = moved.flat_map(|value| Vec::from_iter(env::split_paths(&value)));
        let secrets = HIDDEN.iter().flat_map(|name| [home.join(name), in_home(machine, name)]);
        let secrets: BTreeSet<_> =
            secrets.chain(configs).chain(moved).filter_map(|path| path.canonicalize().ok()).collect();
        let secrets: Vec<_> =
            secrets.into_iter().filter(|path| !exposed.iter().any(|shown| path.starts_with(shown))).collect();
        rules.add(Rule::Hidden, secrets);
        rules.add(
            Rule::ReadOnly,
            exposed.into_iter().filter(|path| rules.of(path) != Some(Rule::Writable)).collect::<Vec<_>>(),
        );

        // What the command needs to read may lie in a private folder.
        let search_path = env::var_os("PATH").unwrap_or_default();
        let tools = env::split_paths(&search_path)
            .flat_map(|bin| [bin.parent().map(Path::to_owned), Some(bin)])
            .flatten();
        let programs = [program, &machine.program]
            .into_iter()
            .flat_map(|program| program.ancestors().take(2).map(Path::to_owned));
        let system = ["/etc/resolv.conf", "/run/current-system"].map(PathBuf::from);
        rules.reveal(
            [home.clone()]
                .into_iter()
                .chain(tools)
                .chain(programs)
                .chain(system)
                .chain(access.readable.iter().cloned()),
        );

        rules.0.sort_by_key(|(path, _)| path.components().count());
        Ok(rules.0)
    }
}

#[derive(Default)]
struct Rules(Vec<(PathBuf, Rule)>);

impl Rules {
    /// Adds a rule for those of `paths` that exist.
    fn add(&mut self, rule: Rule, paths: impl IntoIterator<Item = PathBuf>) {
        self.0.extend(paths.into_iter().filter_map(|path| Some((path.canonicalize().ok()?, rule))));
    }

    /// The rule that `path` falls under so far.
    fn of(&self, path: &Path) -> Option<Rule> {
        let real = path.ancestors().find_map(|path| path.canonicalize().ok())?;
        self.as_spelled(&real)
    }

    fn as_spelled(&self, path: &Path) -> Option<Rule> {
        let above = self.0.iter().filter(|(ruled, _)| path.starts_with(ruled));
        above.max_by_key(|(ruled, _)| ruled.components().count()).map(|(_, rule)| *rule)
    }

    /// Makes readable those of `paths` that lie inside a private folder. Some are links there, such as the
    /// folder that fnm puts on `PATH`, so each is needed both as it is spelled and where it leads.
    fn reveal(&mut self, paths: impl Iterator<Item = PathBuf>) {
        let plain = paths.filter(|path| path.is_absolute() && path.iter().all(|part| part != ".."));
        let both = plain.filter_map(|path| Some([path.canonicalize().ok()?, path])).flatten();
        // In order, so that a folder comes before the links in it, which cannot be mounted on.
        for path in BTreeSet::from_iter(both) {
            if self.as_spelled(&path) == Some(Rule::Private)
                && !self.0.iter().any(|(ruled, _)| *ruled == path)
            {
                self.0.push((path, Rule::ReadOnly));
            }
        }
    }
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

/// The user's temporary and cache folders, which Apple's `mktemp`, `xcrun` and compilers use whatever TMPDIR says.
fn mac_scratch_folders() -> Vec<PathBuf> {
    let own = Some(env::temp_dir()).filter(|dir| IS_MAC && dir.starts_with("/var/folders"));
    own.into_iter().flat_map(|dir| [dir.with_file_name("C"), dir]).collect()
}

fn caches(machine: &Machine) -> Vec<PathBuf> {
    let in_use = CACHES.iter().filter(|(program, _)| which::which(program).is_ok());
    in_use.flat_map(|(_, folders)| folders.iter().map(|folder| in_home(machine, folder))).collect()
}

fn mounts(rules: &[(PathBuf, Rule)], empty_file: &Path) -> Vec<OsString> {
    let mount = |(path, rule): &(PathBuf, Rule)| -> Vec<OsString> {
        match rule {
            Rule::Private | Rule::Hidden if path.is_dir() => vec!["--tmpfs".into(), path.into()],
            Rule::Private | Rule::Hidden => vec!["--ro-bind".into(), empty_file.into(), path.into()],
            Rule::ReadOnly => vec!["--ro-bind".into(), path.into(), path.into()],
            Rule::Writable => vec!["--bind".into(), path.into(), path.into()],
        }
    };
    rules.iter().flat_map(mount).collect()
}

/// Arguments for `sandbox-exec`. Later rules win. Paths go in as parameters, so that none needs quoting.
fn profile(rules: &[(PathBuf, Rule)]) -> Vec<OsString> {
    let mut profile = String::from(
        r#"(version 1) (allow default) (deny file-write*) (allow file-write* (subpath "/dev"))
        (deny signal) (allow signal (target same-sandbox))
        (deny network-outbound (remote unix-socket))
        (allow network-outbound (remote unix-socket (path-literal "/private/var/run/mDNSResponder")))"#,
    );
    let mut args = Vec::new();
    for (number, (path, rule)) in rules.iter().enumerate() {
        let place = format!(r#"(subpath (param "P{number}"))"#);
        let connect = format!("(allow network-outbound (remote unix-socket {place}))");
        profile += &match rule {
            // There are no private mounts, so programs that ignore TMPDIR share the machine's.
            Rule::Private => format!("\n(allow file-write* {place})"),
            Rule::Hidden => format!("\n(deny file-read* file-write* {place})"),
            Rule::ReadOnly => format!("\n(allow file-read* {place}) (deny file-write* {place}) {connect}"),
            Rule::Writable => format!("\n(allow file-read* file-write* {place}) {connect}"),
        };
        let mut parameter = OsString::from(format!("P{number}="));
        parameter.push(path);
        args.extend(["-D".into(), parameter]);
    }
    args.extend(["-p".into(), profile.into()]);
    args
}
