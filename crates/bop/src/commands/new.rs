use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bop_core::board::Board;
use bop_core::board::card::{Card, MAX_SPEC_BYTES};
use bop_core::board::deal::Draft;
use bop_core::disk;
use bop_core::format::names;
use serde_json::json;

use crate::ui::{self, BOLD, paint};
use crate::{App, adapter};

/// Deal a card from a template
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  bop new implement fix-login --spec \"Accept + in email addresses\" --check \"cargo test login\""
)]
pub struct Args {
    /// implement (code, then a review), full (a spec and a plan first), cheap (a local model), qa-only, or your own
    template: String,
    /// A name for the card, unique on the board
    id: String,
    /// What to build
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with = "spec_file")]
    spec: Option<String>,
    /// A file that says what to build; - is standard input
    #[arg(long, value_name = "FILE")]
    spec_file: Option<PathBuf>,
    #[command(flatten)]
    options: Options,
}

/// What can be said of a new card.
#[derive(clap::Args, Default, PartialEq)]
pub struct Options {
    /// A shell command that must pass before the job lands; may be repeated
    #[arg(long, value_name = "CMD")]
    pub check: Vec<String>,
    /// A job that must be merged before this one starts; may be repeated
    #[arg(long, value_name = "ID")]
    pub after: Vec<String>,
    /// The agent to use, in place of the template's; repeat it for an order of failover
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub provider: Vec<String>,
    /// The team whose folder the card goes in
    #[arg(long, value_name = "NAME")]
    pub team: Option<String>,
}

impl Args {
    pub fn run(self, app: &App) -> Result<()> {
        let board = app.board()?;
        let spec = self.spec_file.as_deref().map(read_spec).transpose()?.or(self.spec);
        let card = deal(&board, &self.template, &self.id, spec.as_deref(), self.options)?;
        if app.json {
            return ui::json(&json!({ "id": card.id, "state": card.state, "path": card.dir }));
        }
        ui::say(format!("Dealt {} to {}", paint(BOLD, &card.id), ui::clean(&card.dir.to_string_lossy())))?;
        if spec.is_none() && card.meta.description.is_none() {
            ui::say(format!("It starts once it has a task: bop edit {}", ui::typed(&card.id)))?;
        }
        Ok(())
    }
}

fn read_spec(path: &Path) -> Result<String> {
    if path.is_file() || !(path == "-" || path.exists()) {
        return disk::read_text(path, MAX_SPEC_BYTES)?
            .with_context(|| format!("there is no file {}", path.display()));
    }
    let stream: Box<dyn Read> =
        if path == "-" { Box::new(io::stdin()) } else { Box::new(fs_err::File::open(path)?) };
    disk::decode(stream, path, MAX_SPEC_BYTES)
}

/// A free id that is made of the first words of a task.
pub fn id_for(board: &Board, task: &str) -> Result<String> {
    board.free_id(&Some(names::slug(task)).filter(|slug| !slug.is_empty()).unwrap_or("goal".into()))
}

/// Returns the card as it was dealt. A dispatcher may have taken it by then.
pub fn deal(board: &Board, template: &str, id: &str, spec: Option<&str>, options: Options) -> Result<Card> {
    let mut draft = Draft::new(&board.template(template)?, id)?;
    spec.map(|spec| draft.set_spec(spec)).transpose()?;
    if !options.provider.is_empty() {
        let known = adapter::providers(board)?;
        for name in &options.provider {
            ensure!(
                known.contains(name),
                "unknown provider {name:?}; choose from {}, or add it to providers.json",
                known.join(", ")
            );
        }
        (draft.meta.provider_chain, draft.meta.stage_providers) = (options.provider, Default::default());
    }
    for id in &options.after {
        if board.look_up(id)?.is_none() {
            ui::warn(format!("no card has the id {id:?} yet, so this one waits until one does"));
        }
    }
    draft.meta.acceptance_criteria.extend(options.check);
    draft.meta.depends_on.extend(options.after);
    draft.team = options.team;
    draft.check(board)?;
    Ok(board.deal_checked(vec![draft])?.remove(0))
}
