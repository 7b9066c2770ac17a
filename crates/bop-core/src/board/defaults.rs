//! The stages, templates and system context that every board has, and `init`, which writes them out.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::deal::Template;
use super::{Board, State};
use crate::disk::{self, MIB};
use crate::format::names;

macro_rules! shipped {
    ($($path:expr),+) => { include_str!(concat!("../../defaults/", $($path),+)) };
}

const GITIGNORE: &str = shipped!("gitignore");
const SYSTEM_CONTEXT: &str = shipped!("system_context.md");
pub(super) const BLANK_SPEC: &str = shipped!("spec.md");

const STAGES: [(&str, &str); 4] = [
    ("spec", shipped!("stages/spec.md")),
    ("plan", shipped!("stages/plan.md")),
    ("implement", shipped!("stages/implement.md")),
    ("qa", shipped!("stages/qa.md")),
];

const TEMPLATES: [(&str, &str); 4] = [
    ("implement", shipped!("templates/implement.json")),
    ("full", shipped!("templates/full.json")),
    ("cheap", shipped!("templates/cheap.json")),
    ("qa-only", shipped!("templates/qa-only.json")),
];

fn built_in(table: &[(&str, &'static str)], name: &str) -> Option<&'static str> {
    table.iter().find(|(known, _)| *known == name).map(|(_, text)| *text)
}

impl Board {
    /// Writes every default that is not there yet, with `config` as the settings. Returns what it wrote.
    pub fn init(dir: &Path, config: &str) -> Result<(Self, Vec<PathBuf>)> {
        fs_err::create_dir_all(dir)?;
        let board = Self::at(dir)?;
        for folder in State::ALL.map(State::name).iter().chain(&["memory"]) {
            fs_err::create_dir_all(dir.join(folder))?;
        }
        let mut files = vec![
            (".gitignore".to_owned(), GITIGNORE),
            ("config.toml".to_owned(), config),
            ("providers.json".to_owned(), "{\n  \"providers\": {}\n}\n"),
            ("system_context.md".to_owned(), SYSTEM_CONTEXT),
        ];
        files.extend(STAGES.map(|(name, text)| (format!("stages/{name}.md"), text)));
        for (name, meta) in TEMPLATES.into_iter().filter(|(name, _)| board.template_dir(name).is_none()) {
            let folder = format!("templates/{}", names::folder(name));
            files.extend([(format!("{folder}/meta.json"), meta), (format!("{folder}/spec.md"), BLANK_SPEC)]);
        }
        let mut written = Vec::new();
        for (name, text) in files {
            let path = board.dir.join(&name);
            if disk::if_found(fs_err::symlink_metadata(&path))?.is_none() {
                fs_err::create_dir_all(path.parent().unwrap_or(dir))?;
                disk::write(&path, text)?;
                written.push(name.into());
            }
        }
        board.remember_config()?;
        Ok((board, written))
    }

    /// The patterns that keep cards out of git, unless the user has changed them. Each starts at the board.
    pub fn ignore_patterns(&self) -> Result<Vec<&'static str>> {
        let is_shipped = disk::read_text(&self.dir.join(".gitignore"), MIB)?.as_deref() == Some(GITIGNORE);
        Ok(GITIGNORE.lines().filter(|line| is_shipped && !line.starts_with('#')).collect())
    }

    pub fn system_context(&self) -> Result<String> {
        Ok(disk::read_text(&self.dir.join("system_context.md"), MIB)?.unwrap_or(SYSTEM_CONTEXT.into()))
    }

    pub fn stage_instructions(&self, stage: &str) -> Result<String> {
        let path = self.dir.join(format!("stages/{stage}.md"));
        (disk::read_text(&path, MIB)?.or(built_in(&STAGES, stage).map(String::from)))
            .with_context(|| format!("unknown stage {stage:?}; write {} to say what it does", path.display()))
    }

    fn template_dir(&self, name: &str) -> Option<PathBuf> {
        let dirs = names::SUFFIXES
            .iter()
            .chain(&[""])
            .map(|suffix| self.dir.join(format!("templates/{name}{suffix}")));
        dirs.into_iter().find(|dir| dir.is_dir())
    }

    pub fn template(&self, name: &str) -> Result<Template> {
        names::check("template", name, names::MAX_NAME)?;
        if let Some(dir) = self.template_dir(name) {
            return Template::read(dir);
        }
        if let Some(meta) = built_in(&TEMPLATES, name) {
            return Ok(Template::of_meta(meta));
        }
        let known = Vec::from_iter(self.template_names()?).join(", ");
        anyhow::bail!("unknown template {name:?}; choose from {known}")
    }

    pub fn template_names(&self) -> Result<BTreeSet<String>> {
        let mut known = BTreeSet::from(TEMPLATES.map(|(name, _)| name.to_owned()));
        for dir in disk::entries(&self.dir.join("templates"))?.iter().filter(|dir| dir.is_dir()) {
            let name = dir.file_name().unwrap_or_default().to_string_lossy();
            known.insert(names::id_of_folder(&name).unwrap_or(&name).to_owned());
        }
        Ok(known)
    }

    /// The specs that templates come with. A card that still has one of them has no task.
    pub fn template_specs(&self) -> Result<Vec<String>> {
        let mut specs = vec![BLANK_SPEC.to_owned()];
        for dir in disk::entries(&self.dir.join("templates"))? {
            // No card can have been dealt from a template whose spec cannot be read.
            specs.extend(
                disk::read_text(&dir.join("spec.md"), super::card::MAX_SPEC_BYTES).unwrap_or_default(),
            );
        }
        Ok(specs)
    }
}
