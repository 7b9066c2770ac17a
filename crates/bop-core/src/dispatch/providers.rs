//! Which adapter a provider's name stands for.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::rests::Resting;
use crate::confinement::Confinement;
use crate::factory::Factory;
use crate::format::config::Executor;
use crate::format::meta::Meta;
use crate::format::report::EXIT_LIMITED;
use crate::process;

/// The built-in adapter that runs no agent and spends nothing.
pub const MOCK: &str = "mock";

/// A provider, ready to be started for one stage.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Adapter {
    pub provider: String,
    pub model: Option<String>,
    /// `None` for a built-in adapter.
    pub program: Option<PathBuf>,
    pub rate_limit_exit: u8,
    pub env: BTreeMap<String, String>,
}

/// Why a provider cannot be used, and how to put that right.
#[derive(Clone, Debug)]
pub struct Unusable {
    pub reason: String,
    /// Whether it is a built-in provider whose agent is not installed.
    pub is_absent: bool,
}

/// The providers of a card's current stage, in the order that they are tried.
pub fn chain<'a>(factory: &'a Factory, meta: &'a Meta) -> Vec<&'a str> {
    let own: Vec<_> =
        meta.stage_providers.get(meta.stage()).into_iter().chain(&meta.provider_chain).collect();
    let mut chain = Vec::new();
    for name in if own.is_empty() { factory.settings.config.default_providers.iter().collect() } else { own }
    {
        chain.extend((!chain.contains(&name.as_str())).then_some(name.as_str()));
    }
    chain
}

impl Adapter {
    pub fn resting(&self) -> Resting<'_> {
        (&self.provider, self.model.as_deref())
    }

    /// A run in a cluster looks for the program when it gets there.
    pub fn resolve(factory: &Factory, name: &str, model: Option<&str>) -> Result<Self, Unusable> {
        let machine = &factory.machine;
        let entry = factory.settings.providers.providers.get(name).cloned().unwrap_or_default();
        let unusable = |reason| Unusable { reason, is_absent: false };
        let is_here = factory.settings.config.executor == Executor::Local;
        let mut adapter = Self {
            provider: name.to_owned(),
            model: model.map(String::from),
            program: None,
            rate_limit_exit: EXIT_LIMITED,
            env: entry.env,
        };
        let search_path = adapter.env.get("PATH").map(Into::into).or(std::env::var_os("PATH"));
        let find = |program: &Path| match is_here {
            true => which::which_in(program, search_path.as_ref(), &factory.repo.at.root).ok(),
            false => Some(program.to_owned()),
        };
        let check_interpreter = |program: &Path| {
            let why = process::unrunnable(program, search_path.as_ref()).filter(|_| is_here);
            why.map_or(Ok(()), |why| Err(unusable(format!("{name} {why}"))))
        };
        if let Some(command) = entry.command {
            let path = machine.resolve(&factory.repo.at.root, &command);
            let program = find(&path).or_else(|| find(&command)).ok_or_else(|| {
                let cause = if path.is_file() {
                    "is not executable; run `chmod +x` on it"
                } else {
                    "is not there; correct providers.json"
                };
                unusable(format!("{name}'s command {} {cause}", path.display()))
            })?;
            check_interpreter(&program)?;
            adapter.program = Some(program);
            adapter.rate_limit_exit = entry.rate_limit_exit.unwrap_or(EXIT_LIMITED);
            return Ok(adapter);
        }
        let builtin = machine.builtin(name).ok_or_else(|| {
            unusable(format!("{name} is no built-in provider, and providers.json gives it no command"))
        })?;
        if let Some(program) = builtin.program {
            let reason = format!("{name} is not installed (`{program}` is not on PATH)");
            check_interpreter(&find(program.as_ref()).ok_or(Unusable { reason, is_absent: true })?)?;
        }
        if let (Confinement::Missing(advice), true) = (&factory.confinement, is_here && name != MOCK) {
            return Err(unusable(format!(
                "{name} will not be run unconfined: {advice}, or set `enabled = false` under `[sandbox]` in config.toml"
            )));
        }
        adapter.model = adapter.model.filter(|model| (builtin.serves)(model));
        Ok(adapter)
    }
}
