//! The environment of a workspace, which must lead to its own code and to none of the user's secrets.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::disk::{self, MIB};
use crate::repo::git;

/// Lists of folders in which programs look for code.
const SEARCH_PATHS: [&str; 8] = [
    "PATH",
    "PYTHONPATH",
    "NODE_PATH",
    "RUBYLIB",
    "PERL5LIB",
    "CLASSPATH",
    "LD_LIBRARY_PATH",
    "DYLD_LIBRARY_PATH",
];

/// Each would have a workspace build into, or run from, a folder that others use too.
const SHARED_BUILDS: [&str; 5] = [
    "CARGO_TARGET_DIR",
    "CARGO_BUILD_TARGET_DIR",
    "CARGO_BUILD_BUILD_DIR",
    "VIRTUAL_ENV",
    "UV_PROJECT_ENVIRONMENT",
];

/// Keys to forges and registries, and ways to the user's agents and daemons.
pub const SECRETS: [&str; 21] = [
    "SSH_AUTH_SOCK",
    "SSH_AGENT_PID",
    "SSH_ASKPASS",
    "GIT_ASKPASS",
    "GPG_AGENT_INFO",
    "DOCKER_HOST",
    "DBUS_SESSION_BUS_ADDRESS",
    "KUBECONFIG",
    "GH_TOKEN",
    "GITHUB_TOKEN",
    "GITHUB_PAT",
    "GH_ENTERPRISE_TOKEN",
    "GITHUB_ENTERPRISE_TOKEN",
    "GITLAB_TOKEN",
    "GITLAB_ACCESS_TOKEN",
    "GL_TOKEN",
    "CI_JOB_TOKEN",
    "GITEA_TOKEN",
    "FORGEJO_TOKEN",
    "BITBUCKET_TOKEN",
    "CARGO_REGISTRY_TOKEN",
];

/// Points `command` at the workspace in `tree`, wherever the environment points at the checkout in `root`.
pub fn aim(command: &mut Command, home: &Path, root: &Path, tree: &Path) -> Result<()> {
    // Some agents obey `PWD` rather than the working directory.
    command.current_dir(tree).env("PWD", tree);
    for variable in git::LOCATION_VARIABLES.iter().chain(&SHARED_BUILDS).chain(&["OLDPWD"]) {
        command.env_remove(variable);
    }
    for (variable, value) in SEARCH_PATHS.into_iter().filter_map(|name| Some((name, env::var_os(name)?))) {
        let mut folders = Vec::new();
        for folder in env::split_paths(&value) {
            // A home folder that is a repository holds the user's tools, and not only the project's.
            let real =
                folder.canonicalize().ok().filter(|_| folder.is_absolute() && !folder.starts_with(root));
            match real.as_ref().unwrap_or(&folder).strip_prefix(root).ok().filter(|_| root != home) {
                Some(within) => folders.push(tree.join(within)),
                None if installs_checkout(&folder, root)? => {}
                None => folders.push(folder),
            }
        }
        command.env(variable, env::join_paths(folders)?);
    }
    // The same sharing can be set in any of cargo's config files. Their paths start above their folder.
    for folder in tree.ancestors().map(|folder| folder.join(".cargo")).chain([cargo_home(home)]) {
        for name in ["config.toml", "config"] {
            // cargo itself reports a file that cannot be read.
            let Ok(Some(text)) = disk::read_text(&folder.join(name), MIB) else { continue };
            let Ok(config) = text.parse::<toml::Table>() else { continue };
            for (key, variable) in
                [("target-dir", "CARGO_TARGET_DIR"), ("build-dir", "CARGO_BUILD_BUILD_DIR")]
            {
                let Some(path) = config.get("build").and_then(|build| build.get(key)?.as_str()) else {
                    continue;
                };
                if !folder.with_file_name(path).starts_with(tree) || path.contains("..") || path.contains('{')
                {
                    command.env(variable, tree.join("target"));
                }
            }
        }
    }
    Ok(())
}

pub fn cargo_home(home: &Path) -> PathBuf {
    env::var_os("CARGO_HOME").map_or(home.join(".cargo"), PathBuf::from)
}

/// Whether `bin` belongs to a Python environment with an editable install of the checkout. Its `python`
/// imports the user's files, whatever folder it runs in.
fn installs_checkout(bin: &Path, root: &Path) -> Result<bool> {
    let is_environment =
        |prefix: &&Path| prefix.join("pyvenv.cfg").exists() || prefix.join("conda-meta").exists();
    let Some(prefix) = bin.parent().filter(is_environment) else { return Ok(false) };
    let root = root.to_string_lossy();
    for python in disk::entries(&prefix.join("lib"))? {
        for file in disk::entries(&python.join("site-packages"))? {
            let name = file.file_name().unwrap_or_default().to_string_lossy();
            if (name.ends_with(".pth") || name.ends_with(".egg-link") || name.starts_with("__editable__"))
                && file.is_file()
            {
                let text = disk::read_tail(&fs_err::canonicalize(&file)?, 0, MIB)?.unwrap_or_default();
                if text
                    .split(&*root)
                    .skip(1)
                    .any(|rest| rest.is_empty() || rest.starts_with(['/', '\n', '\'', '"']))
                {
                    return Ok(true);
                }
            }
        }
    }
    Ok(false)
}
