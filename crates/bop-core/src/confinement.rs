//! How a command is confined. One list of rules, from the most general path to the most particular, becomes
//! arguments for bubblewrap on Linux and a profile for `sandbox-exec` on macOS.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::machine::IS_MAC;
use crate::{disk, process};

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
    pub fn probe(enabled: bool) -> Self {
        if !enabled {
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

    /// A command that runs `program` in `folder`, under `rules`. It may leave files of its own in `scratch`.
    pub fn command(
        &self,
        program: &Path,
        mut rules: Rules,
        folder: &Path,
        scratch: &Path,
    ) -> Result<Command> {
        rules.0.sort_by_key(|(path, _)| path.components().count());
        let (temporary, empty) = (scratch.join("tmp"), scratch.join("empty"));
        let mut command;
        if let Self::Bubblewrap(bubblewrap) = self {
            disk::append_to(&empty)?;
            command = process::command(bubblewrap);
            command.args(BUBBLEWRAP_ARGS).args(mounts(&rules.0, &empty)).env("TMPDIR", "/tmp");
            command.arg("--chdir").arg(folder).arg("--").arg(program);
            return Ok(command);
        }
        fs_err::create_dir_all(&temporary)?;
        if *self == Self::SandboxExec {
            rules.0.push((temporary.clone(), Rule::Writable));
            command = process::command(SANDBOX_EXEC);
            command.args(profile(&rules.0)).arg(program);
        } else {
            command = process::command(program);
        }
        command.env("TMPDIR", temporary);
        Ok(command)
    }

    pub fn is_on(&self) -> bool {
        matches!(self, Self::Bubblewrap(_) | Self::SandboxExec)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    /// Empty, and the command's own.
    Private,
    Hidden,
    ReadOnly,
    Writable,
}

#[derive(Default)]
pub struct Rules(Vec<(PathBuf, Rule)>);

impl Rules {
    /// Adds a rule for those of `paths` that exist.
    pub fn add(&mut self, rule: Rule, paths: impl IntoIterator<Item = impl AsRef<Path>>) {
        self.0.extend(paths.into_iter().filter_map(|path| Some((path.as_ref().canonicalize().ok()?, rule))));
    }

    /// The rule that `path` falls under so far.
    pub fn of(&self, path: &Path) -> Option<Rule> {
        let real = path.ancestors().find_map(|path| path.canonicalize().ok())?;
        self.as_spelled(&real)
    }

    fn as_spelled(&self, path: &Path) -> Option<Rule> {
        let above = self.0.iter().filter(|(ruled, _)| path.starts_with(ruled));
        above.max_by_key(|(ruled, _)| ruled.components().count()).map(|(_, rule)| *rule)
    }

    /// Makes readable those of `paths` that lie inside a private folder. Some are links there, such as the
    /// folder that fnm puts on `PATH`, so each is needed both as it is spelled and where it leads.
    pub fn reveal(&mut self, paths: impl Iterator<Item = PathBuf>) {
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
