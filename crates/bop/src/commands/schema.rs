use anyhow::Result;
use bop_core::format::meta::Meta;

use crate::{App, ui};

/// Print the JSON Schema of a card's meta.json
#[derive(clap::Args)]
pub struct Args {}

impl Args {
    pub fn run(self, _: &App) -> Result<()> {
        ui::json(&Meta::schema())
    }
}
