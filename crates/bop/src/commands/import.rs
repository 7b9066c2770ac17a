use std::path::PathBuf;

use anyhow::{Context, Result};
use bop_core::board::card::Card;
use bop_core::board::index::Index;
use bop_core::board::journal::Today;
use bop_core::board::{Board, State, backlog};
use bop_core::dispatch::plan::{Plan, Planner, Until, Wait};
use bop_core::factory::Factory;
use bop_core::format::some_of;
use bop_core::{archive, disk};
use serde_json::json;

use crate::{App, machine, ui};

/// These files of a card give orders to agents, or checks to the gate, and no view shows them.
const STEERING: [&str; 3] = ["prompt.md", "output/cards.yaml", "output/memory.md"];

/// Deal a whole backlog from a cards.yaml: all of its cards, or none. Or take in a job from a zip
///
/// A job from a zip waits for `bop approve` before any of its commands runs.
#[derive(clap::Args)]
#[command(after_help = "Example file:
  - id: parser
    description: Parse the settings file.
    template: implement
  - id: reload
    description: Reload the settings on SIGHUP.
    depends_on: [parser]")]
pub struct Args {
    /// A YAML list of entries, or a zip from `bop export` or of a card's folder
    file: PathBuf,
    /// The team for cards that name none
    #[arg(long, value_name = "NAME")]
    team: Option<String>,
}

impl Args {
    pub fn run(self, app: &App) -> Result<()> {
        if archive::is_zip(&self.file)? {
            return self.take_in(app);
        }
        let (board, name) = (app.board()?, self.file.display());
        let text = disk::read_text(&self.file, backlog::MAX_BYTES)?
            .with_context(|| format!("there is no file {name}"))?;
        let cards = backlog::import(&board, &text, self.team.as_deref())
            .with_context(|| format!("{name} dealt nothing"))?;
        if cards.iter().any(|card| !card.meta.depends_on.is_empty()) {
            warn_of_dependencies(&board, &cards)?;
        }
        let ids: Vec<_> = cards.iter().map(|card| &card.id).collect();
        let text = format!("Dealt {}: {}\nNext: bop run", ui::count(ids.len(), "card"), some_of(&ids));
        app.report(data(&cards), text)
    }

    fn take_in(&self, app: &App) -> Result<()> {
        let factory = app.factory()?;
        let arrived = archive::import(&factory, &self.file, self.team.as_deref())
            .with_context(|| format!("{} is not imported", self.file.display()))?;
        let card = arrived.cards.last().expect("a job has a card");
        if arrived.head.is_none() && card.state != State::Merged && !card.meta.runs.is_empty() {
            ui::warn("no branch came with it, so its work so far is not here; `bop export` packs that too");
        }
        let (job, id) = (card.job(), ui::typed(card.job()));
        let branch = arrived.head.map_or(String::new(), |_| format!(", with the branch {}", card.branch()));
        let mut lines = vec![format!("Imported {job} to {}/{branch}.", card.state)];
        if card.state == State::Merged {
            lines.push(format!("It has landed on {} already.", factory.repo.target));
        } else {
            lines.extend(card.meta.acceptance_criteria.iter().map(|check| format!("  check: {check:?}")));
            let files = arrived.cards.iter().flat_map(|card| STEERING.map(|name| card.dir.join(name)));
            lines.extend(
                files.filter(|file| file.exists()).map(|file| format!("  read too: {}", file.display())),
            );
            lines.push(format!(
                "Nothing of it runs until you approve it. See `bop inspect {id}` and `bop diff {id}`."
            ));
            lines.push(format!("Next: bop approve {id}"));
        }
        app.report(data(&arrived.cards), lines.join("\n"))
    }
}

/// The cards are dealt all the same, as the one that they wait for may come next.
fn warn_of_dependencies(board: &Board, cards: &[Card]) -> Result<()> {
    // What keeps the whole board from working is for `bop run` to say.
    let Ok(factory) = Factory::open(board, &machine()?) else { return Ok(()) };
    let index = Index::read(board)?;
    let mut planner = Planner::new(&factory, &index, &mut Today::new(board))?;
    for card in cards.iter().filter_map(|card| index.at(&card.dir)) {
        if let Plan::Wait(Wait { reason, until: Until::CardFixed }) = planner.plan(card) {
            ui::warn(format!("{}: {reason}", card.id));
        }
    }
    Ok(())
}

fn data(cards: &[Card]) -> serde_json::Value {
    cards.iter().map(|card| json!({ "id": card.id, "state": card.state, "path": card.dir })).collect()
}
