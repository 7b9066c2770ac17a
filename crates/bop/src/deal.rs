//! A card as the user asks for one, on the command line or on the web board.

use anyhow::{Result, ensure};
use bop_core::board::Board;
use bop_core::board::card::Card;
use bop_core::board::deal::Draft;
use bop_core::format::names;

use crate::{adapter, ui};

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

/// A free id that is made of the first words of a task.
pub fn id_for(board: &Board, task: &str) -> Result<String> {
    board.free_id(&Some(names::slug(task)).filter(|slug| !slug.is_empty()).unwrap_or("goal".into()))
}

/// Returns the card as it was dealt. A dispatcher may have taken it by then.
pub fn card(board: &Board, template: &str, id: &str, spec: Option<&str>, options: Options) -> Result<Card> {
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
        draft.meta.provider_chain = options.provider;
        draft.meta.stage_providers = Default::default();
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
