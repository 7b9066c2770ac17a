//! Where agents keep their own files, and which of those a confined one must leave alone.

use std::path::{Path, PathBuf};

use bop_core::machine::{AgentState, Guarded};

use crate::variable;

/// The folder that a variable names, or else its default.
pub fn folder(name: &str, default: PathBuf) -> PathBuf {
    variable(name).map_or(default, PathBuf::from)
}

/// A writable `root`, but for these of its folders and files, and for any script that lies in it.
pub fn guarding(root: PathBuf, folders: &[&str], files: &[(&str, &'static str)]) -> AgentState {
    let folders = folders.iter().map(|name| Guarded::Folder(root.join(name)));
    let files = files.iter().map(|&(name, empty)| Guarded::File(root.join(name), empty));
    // Settings name status lines and hooks that users keep beside them. A root yet to be made has none.
    let entries = root.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let scripts = entries.filter(|path| is_script(path)).map(|path| Guarded::File(path, ""));
    AgentState { guarded: folders.chain(files).chain(scripts).collect(), writable: vec![root] }
}

fn is_script(path: &Path) -> bool {
    let extensions = ["sh", "bash", "zsh", "py", "js", "mjs", "cjs", "ts", "rb"];
    let by_name = path.extension().is_some_and(|found| extensions.iter().any(|known| found == *known));
    path.is_file() && (by_name || which::which(path).is_ok())
}
