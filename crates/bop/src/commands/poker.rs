use std::io::{self, IsTerminal};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bop_core::board::card::Card;
use bop_core::board::poker;
use bop_core::format::glyph::{Glyph, RANKS, SUITS};
use dialoguer::Select;
use dialoguer::console::Term;
use serde_json::json;

use crate::desktop::icons;
use crate::ui::{self, BOLD, DIM, PLAIN, YELLOW};
use crate::{App, variable};

/// Estimate a card together, with sealed playing cards
///
/// The suit is the point of view: ♠ complexity, ♥ effort, ♦ risk, ♣ value. The rank is the size: ace 1, 2 to 10
/// as they read, jack 13, queen 21, king 40. A joker says "break this down".
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    step: Step,
}

#[derive(clap::Subcommand)]
enum Step {
    /// Start a round. The card is not dispatched until it ends
    Open {
        /// The job's id
        id: String,
    },
    /// Lay an estimate face down
    Submit {
        /// The job's id
        id: String,
        /// A playing card, such as QH, 10S, 🂽 or joker [default: pick one]
        #[arg(long, value_name = "CARD")]
        glyph: Option<Glyph>,
        /// Whose estimate it is [default: your user name]
        #[arg(long)]
        name: Option<String>,
    },
    /// Turn the estimates over, and show their spread
    Reveal {
        /// The job's id
        id: String,
    },
    /// End the round with the card that you agree on
    Consensus {
        /// The job's id
        id: String,
        /// A playing card, such as QH, 10S or 🂽
        #[arg(long, value_name = "CARD")]
        glyph: Glyph,
    },
}

impl Args {
    pub fn run(self, app: &App) -> Result<()> {
        let board = app.board()?;
        let (mut card, text) = match self.step {
            Step::Open { id } => (
                poker::open(&board, &id)?,
                format!("A round is open. Each player runs: bop poker submit {}", ui::typed(&id)),
            ),
            Step::Submit { id, glyph, name } => {
                let name = name.or(variable("USER")).or(variable("LOGNAME"));
                let name = name.context("USER is not set; say who you are with --name")?;
                let card = poker::submit(&board, &id, &name, glyph.map_or_else(pick, Ok)?)?;
                let players = Vec::from_iter(card.meta.estimates.keys().map(String::as_str)).join(", ");
                let next = format!("When all are in: bop poker reveal {}", ui::typed(&id));
                (card, format!("Your estimate is face down. In so far: {players}\n{next}"))
            }
            Step::Reveal { id } => return show_estimates(app, &poker::reveal(&board, &id)?),
            Step::Consensus { id, glyph } => {
                let card = poker::consensus(&board, &id, glyph)?;
                // The round has ended whatever becomes of the picture.
                if let Err(error) = icons::refresh(&board, &card) {
                    ui::warn(format!("{error:#}; `bop icons --once` draws the thumbnail"));
                }
                (card, format!("{id} is {glyph} {}.", meaning(glyph)))
            }
        };
        poker::seal(&mut card.meta);
        let meta = &card.meta;
        let data = json!({
            "id": card.id, "path": card.dir, "poker_round": meta.poker_round, "estimates": meta.estimates,
            "glyph": meta.glyph, "priority": meta.priority(),
        });
        app.report(data, text)
    }
}

fn meaning(glyph: Glyph) -> String {
    match (glyph.rank(), glyph.suit(), glyph.point_of_view()) {
        (Some((rank, size)), Some(suit), Some(view)) => format!("{rank}{suit}, {view} {size}"),
        _ if glyph.is_joker() => "joker, break this down".into(),
        _ => "no card of the deck".into(),
    }
}

fn pick() -> Result<Glyph> {
    ensure!(
        io::stdin().is_terminal() && io::stderr().is_terminal(),
        "the picker needs a terminal; give the card, as in --glyph QH"
    );
    // Ctrl-C must end the picker and not the process, which would leave the cursor hidden.
    signal_hook::flag::register(signal_hook::consts::SIGINT, Arc::default())?;
    let choose = |prompt, items: Vec<String>| {
        // The choice is wiped from the screen, which others may be watching.
        let choice = Select::new().with_prompt(prompt).items(items).default(0).report(false).interact_opt();
        Term::stderr().show_cursor()?;
        choice.context("no card was picked")?.context("no card was picked")
    };
    let views = SUITS.iter().map(|(symbol, _, view)| format!("{symbol} {view}"));
    let Some((suit, ..)) =
        SUITS.get(choose("Point of view", views.chain(["joker: break this down".into()]).collect())?)
    else {
        return Ok(Glyph::JOKER);
    };
    let sizes = RANKS.iter().map(|(rank, _, size)| format!("{rank:>2}{suit}  {size:>2}"));
    format!("{}{suit}", RANKS[choose("Size", sizes.collect())?].0).parse()
}

fn show_estimates(app: &App, card: &Card) -> Result<()> {
    let size = |glyph: Option<Glyph>| Some(glyph?.rank()?.1);
    let mut estimates =
        Vec::from_iter(card.meta.estimates.iter().map(|(name, text)| (name, text, Glyph::leading(text))));
    estimates.sort_by_key(|&(.., glyph)| size(glyph).unwrap_or(u32::MAX));
    let sizes: Vec<_> = estimates.iter().filter_map(|&(.., glyph)| size(glyph)).collect();
    let range = sizes.first().zip(sizes.last());
    let spread = range.map(|(low, high)| high - low);
    let median = range.map(|_| f64::from(sizes[(sizes.len() - 1) / 2] + sizes[sizes.len() / 2]) / 2.0);
    let has_joker = poker::has_joker(&card.meta);
    if app.json {
        let estimates = Vec::from_iter(estimates.iter().map(|&(name, text, glyph)| {
            json!({"name": name, "glyph": text, "size": size(glyph), "view": glyph.and_then(Glyph::point_of_view)})
        }));
        return ui::json(
            &json!({"id": card.id, "estimates": estimates, "spread": spread, "median": median, "joker": has_joker}),
        );
    }
    let line = |&(name, text, glyph): &(&String, &String, Option<Glyph>)| {
        let bar = "▪".repeat(size(glyph).unwrap_or(0) as usize);
        vec![
            (BOLD, name.clone()),
            (PLAIN, text.clone()),
            (PLAIN, glyph.map(meaning).unwrap_or_default()),
            (DIM, bar),
        ]
    };
    ui::say(match estimates.is_empty() {
        true => "Nobody gave an estimate.".into(),
        false => ui::columns("", &Vec::from_iter(estimates.iter().map(line))),
    })?;
    if let Some(((low, high), median)) = range.zip(median) {
        ui::say(format!("\nSpread {}: from {low} to {high}, median {median}.", high - low))?;
    }
    let id = ui::typed(card.job());
    ui::say(match has_joker {
        true => ui::paint(
            YELLOW,
            &format!("A joker blocks consensus. Split the card, or play again: bop poker open {id}"),
        ),
        false => ui::clean(&format!("To agree: bop poker consensus {id} --glyph CARD")),
    })
}
