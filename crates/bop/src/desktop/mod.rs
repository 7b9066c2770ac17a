//! bop on the user's desktop: icons, services, links and Zellij, on macOS and on Linux.

pub mod awake;
pub mod icons;
pub mod keys;
mod launchd;
pub mod links;
pub mod services;
mod systemd;
pub mod terminal;
mod thumbnail;
pub mod zellij;

use std::collections::BTreeMap;
use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use bop_core::disk;
use bop_core::format::names::digest_of;
pub use bop_core::machine::IS_MAC;
use bop_core::process;

use crate::machine;

/// Long enough for a service manager to wait for a service to stop.
const PATIENCE: Duration = Duration::from_secs(120);

/// The variables that say where the user's tools and settings are. None is a secret.
const INHERITED: [&str; 19] = [
    "PATH",
    "HOME",
    "LANG",
    "LC_ALL",
    "TZ",
    "XDG_CACHE_HOME",
    "XDG_CONFIG_HOME",
    "XDG_DATA_HOME",
    "XDG_STATE_HOME",
    "GIT_CONFIG_GLOBAL",
    "GIT_CONFIG_NOSYSTEM",
    "CARGO_HOME",
    "RUSTUP_HOME",
    "JAVA_HOME",
    "GOPATH",
    "KUBECONFIG",
    "ZELLIJ_SOCKET_DIR",
    "SSL_CERT_FILE",
    "NODE_EXTRA_CA_CERTS",
];

/// What a `bop` that the desktop starts needs from the user's shell.
fn inherited() -> Result<BTreeMap<String, String>> {
    let set = INHERITED.iter().filter_map(|name| Some((name, env::var_os(name)?)));
    set.map(|(name, value)| Ok((name.to_string(), text(value.as_ref())?))).collect()
}

/// This program, by a path that outlasts an upgrade: a package manager's link rather than what it leads to.
fn program() -> Result<String> {
    let real = fs_err::canonicalize(env::current_exe()?)?;
    let is_this =
        |found: &PathBuf| found.is_absolute() && found.canonicalize().is_ok_and(|found| found == real);
    text(which::which("bop").ok().filter(is_this).as_ref().unwrap_or(&real))
}

/// A path as it goes in a unit, a plist or a desktop entry, none of which can hold every one.
fn text(path: &Path) -> Result<String> {
    let text = path.to_str().filter(|text| !text.contains(char::is_control));
    text.map(String::from).with_context(|| format!("{path:?} is not plain UTF-8 text; rename it"))
}

/// One of the user's folders, which `variable` can move. A Mac's apps never see such variables.
fn user_folder(variable: &str, default: &str) -> Result<PathBuf> {
    let moved = env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute() && !IS_MAC);
    Ok(moved.unwrap_or(machine()?.home.join(default)))
}

/// A path in the user's folder for settings.
fn config_path(name: &str) -> Result<PathBuf> {
    Ok(user_folder("XDG_CONFIG_HOME", ".config")?.join(name))
}

/// Removes `folder` and then `bop/` above it, as far as they are empty.
fn remove_if_empty(folder: &Path) -> Result<()> {
    for folder in folder.ancestors().take(2) {
        if disk::entries(folder)?.is_empty() {
            disk::if_found(fs_err::remove_dir(folder))?;
        }
    }
    Ok(())
}

/// What one of the desktop's programs prints, which must succeed.
fn run(command: &mut Command) -> Result<String> {
    process::run(command, PATIENCE)
}
