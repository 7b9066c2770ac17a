//! `config.toml` and `providers.json`.

use std::collections::{BTreeMap, HashSet};
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use indexmap::IndexSet;
use serde::{Deserialize, Serialize};

use super::meta::Meta;
use super::names;

const SAFEGUARDS: [&str; 4] = ["checks", "protected", "target_branch", "max_cost_per_day"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Config {
    pub target_branch: Option<String>,
    pub max_workers: NonZeroUsize,
    pub timeout_seconds: NonZeroU64,
    pub max_log_mb: NonZeroU64,
    pub default_providers: Vec<String>,
    pub max_cost_per_day: Option<f64>,
    pub notify: Option<String>,
    pub executor: Executor,
    pub gate: Gate,
    pub workspace: Workspace,
    pub sandbox: Sandbox,
    pub kubernetes: Kubernetes,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Executor {
    Local,
    Kubernetes,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Gate {
    pub checks: Vec<String>,
    pub protected: Vec<String>,
    pub upstream: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Workspace {
    pub setup: Vec<String>,
    pub keep: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sandbox {
    pub enabled: bool,
    pub writable: Vec<PathBuf>,
    /// Paths, and names of environment variables.
    pub expose: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Kubernetes {
    pub namespace: Option<String>,
    pub image: String,
    pub secret: Option<String>,
    pub resources: Resources,
    /// How long a pod may take to start.
    pub start_seconds: u64,
}

/// As in a container's spec.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Resources {
    requests: BTreeMap<String, serde_json::Value>,
    limits: BTreeMap<String, serde_json::Value>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            target_branch: None,
            max_workers: const { NonZeroUsize::new(4).unwrap() },
            timeout_seconds: const { NonZeroU64::new(3600).unwrap() },
            max_log_mb: const { NonZeroU64::new(1024).unwrap() },
            default_providers: ["claude", "codex", "gemini", "opencode", "aider", "goose", "ollama-local"]
                .map(String::from)
                .into(),
            max_cost_per_day: None,
            notify: None,
            executor: Executor::Local,
            gate: Gate::default(),
            workspace: Workspace::default(),
            sandbox: Sandbox::default(),
            kubernetes: Kubernetes::default(),
        }
    }
}

impl Default for Workspace {
    fn default() -> Self {
        Self { setup: Vec::new(), keep: ["target", "node_modules", ".venv"].map(String::from).into() }
    }
}

impl Default for Sandbox {
    fn default() -> Self {
        Self { enabled: true, writable: Vec::new(), expose: Vec::new() }
    }
}

impl Default for Kubernetes {
    fn default() -> Self {
        Self {
            namespace: None,
            image: String::new(),
            secret: None,
            resources: Resources::default(),
            start_seconds: 600,
        }
    }
}

impl Config {
    /// The board's checks and then those of `cards`, each once. One that several cards have comes after all that
    /// precede it on any of them, as a test follows each card's build.
    pub fn checks<'a>(&'a self, cards: impl IntoIterator<Item = &'a Meta>) -> IndexSet<&'a String> {
        let mut checks = IndexSet::from_iter(&self.gate.checks);
        let mut lists = Vec::from_iter(cards.into_iter().map(|meta| meta.acceptance_criteria.as_slice()));
        loop {
            for list in &mut lists {
                *list = &list[list.iter().take_while(|check| checks.contains(check)).count()..];
            }
            lists.retain(|list| !list.is_empty());
            let Some(first) = lists.first() else { break };
            let later = HashSet::<_>::from_iter(lists.iter().flat_map(|list| &list[1..]));
            checks.insert(&lists.iter().find(|list| !later.contains(&list[0])).unwrap_or(first)[0]);
        }
        checks.retain(|check| !check.trim().is_empty());
        checks
    }

    /// The settings, and a warning for each key that is none.
    pub fn parse(text: &str) -> Result<(Self, Vec<String>)> {
        let located = |error: toml::de::Error| {
            let line = error.span().map_or(0, |span| text[..span.start].matches('\n').count());
            let source = super::shorten(text.lines().nth(line).unwrap_or_default().trim(), 80);
            anyhow!("line {}, `{source}`: {}", line + 1, error.message().trim_end())
        };
        let mut unknown = Vec::new();
        let document = toml::Deserializer::parse(text).map_err(located)?;
        let config: Self =
            serde_ignored::deserialize(document, |key| unknown.push(key.to_string())).map_err(located)?;
        let warnings = unknown.iter().map(|key| warning(key)).collect::<Result<_>>()?;
        if let Some(target) = &config.target_branch {
            ensure!(names::is_branch(target), "target_branch: {target:?} is not a valid branch name");
        }
        ensure!(
            config.max_cost_per_day.is_none_or(|cap| cap >= 0.0),
            "max_cost_per_day: must not be negative"
        );
        ensure!(
            config.executor == Executor::Local || !config.kubernetes.image.is_empty(),
            "the executor is kubernetes, and no image is named; set `image` under `[kubernetes]`"
        );
        config.gate.protected_paths()?;
        Ok((config, warnings))
    }
}

/// What to say of a key that is no setting. It is an error if the user would go on believing in a safeguard.
fn warning(key: &str) -> Result<String> {
    let name = match key.rsplit('.').next().unwrap_or(key) {
        "check" | "gates" | "Gate" | "GATE" => "checks",
        name => name,
    };
    let known = serde_json::to_value(Config::default())?;
    let table = known.as_object().into_iter().flatten().find(|(_, table)| table.get(name).is_some());
    let advice = match table {
        Some((table, _)) => format!("; write `{name}` under `[{table}]`"),
        None if known.get(name).is_some() => format!("; write `{name}` above the first `[table]`"),
        None => String::new(),
    };
    ensure!(!SAFEGUARDS.contains(&name), "`{key}` is no setting, so it guards nothing{advice}");
    Ok(format!("unknown key `{key}`{advice}"))
}

impl Gate {
    pub fn protected_paths(&self) -> Result<Gitignore> {
        let mut builder = GitignoreBuilder::new(Path::new(""));
        for pattern in &self.protected {
            builder.add_line(None, pattern.trim_start_matches("./")).context("gate.protected")?;
        }
        Ok(builder.build()?)
    }
}

/// `providers.json`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Providers {
    pub providers: BTreeMap<String, Provider>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Provider {
    /// Absent, the entry adds to the built-in adapter of its name.
    pub command: Option<PathBuf>,
    pub rate_limit_exit: Option<u8>,
    pub env: BTreeMap<String, String>,
}
