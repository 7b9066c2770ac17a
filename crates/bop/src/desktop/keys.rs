//! The private file from which services get the agents' keys: a `NAME=value` line each, quoted as in a shell.

use std::collections::BTreeMap;
use std::env;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bop_core::disk::{self, MIB};

const HEADER: &str =
    "# Variables for this board's services, as NAME=value. A change takes effect at their next start.\n";

/// How the names of the variables begin that give an agent its key, its server or its settings.
const OF_AGENTS: [&str; 24] = [
    "AIDER_",
    "ANTHROPIC_",
    "AZURE_OPENAI_",
    "CLAUDE_CODE_OAUTH_TOKEN",
    "CLAUDE_CODE_USE_",
    "CLAUDE_CONFIG_DIR",
    "CODEX_API_KEY",
    "CODEX_HOME",
    "DEEPSEEK_",
    "GEMINI_",
    "GOOGLE_API_KEY",
    "GOOGLE_CLOUD_",
    "GOOGLE_GENAI_",
    "GOOSE_",
    "GROQ_",
    "HTTPS_PROXY",
    "HTTP_PROXY",
    "MISTRAL_",
    "NO_PROXY",
    "OLLAMA_",
    "OPENAI_",
    "OPENCODE_",
    "OPENLINEAGE_",
    "OPENROUTER_",
];

pub type Keys = BTreeMap<String, String>;

/// The agents' variables that are set in this process, and those in `more`.
pub fn in_environment(more: &[String]) -> Result<Keys> {
    let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let known = names.filter(|name| OF_AGENTS.iter().any(|start| name.to_uppercase().starts_with(start)));
    let with_value = |name: String| {
        let value = env::var(&name)
            .ok()
            .with_context(|| format!("{name} is not set to any text; export it first"))?;
        ensure!(is_name(&name) && !value.contains(['\n', '\r']), "{name} does not fit on one line; unset it");
        Ok((name, value))
    };
    known.filter(|name| is_name(name)).chain(more.iter().cloned()).map(with_value).collect()
}

pub fn read(path: &Path) -> Result<Keys> {
    let text = disk::read_text(path, MIB)?.unwrap_or_default();
    let mut keys = Keys::new();
    for (number, line) in (1..).zip(text.lines()) {
        // The line is not shown, as it holds a key.
        let advice =
            || format!("{}: line {number} is not NAME=value; quote a value with spaces", path.display());
        keys.extend(parse(line).with_context(advice)?);
    }
    Ok(keys)
}

/// Sets `keys`, and keeps the file's other lines. Its folder must be private already.
pub fn add(path: &Path, keys: &Keys) -> Result<()> {
    let before = disk::read_text(path, MIB)?.unwrap_or(HEADER.into());
    let stays = |line: &&str| parse(line).flatten().is_none_or(|(name, _)| !keys.contains_key(&name));
    let mut text = String::from_iter(before.lines().filter(stays).flat_map(|line| [line, "\n"]));
    for (name, value) in keys {
        text += &format!("{name}={}\n", shlex::try_quote(value)?);
    }
    disk::write(path, text)?;
    Ok(fs_err::set_permissions(path, Permissions::from_mode(0o600))?)
}

/// What a line sets, which is nothing for a comment. `None` means that it cannot be read.
fn parse(line: &str) -> Option<Option<(String, String)>> {
    let words = shlex::split(line)?;
    match &words[usize::from(words.first().is_some_and(|word| word == "export"))..] {
        [] => Some(None),
        [word] => {
            let (name, value) = word.split_once('=').filter(|(name, _)| is_name(name))?;
            Some(Some((name.into(), value.into())))
        }
        _ => None,
    }
}

fn is_name(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn any_value_comes_back_beside_the_lines_that_the_user_typed(value in "[a =#'\"$%`\\\\\té]{0,12}") {
            let file = tempfile::NamedTempFile::new().unwrap();
            fs_err::write(file.path(), "\u{FEFF}# mine\r\nexport MINE=\"a b\" # why\r\n\r\nKEY=old").unwrap();
            add(file.path(), &Keys::from([("KEY".into(), value.clone())])).unwrap();
            prop_assert_eq!(read(file.path()).unwrap(), Keys::from([("KEY".into(), value), ("MINE".into(), "a b".into())]));
        }
    }
}
