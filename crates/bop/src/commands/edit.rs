use std::path::Path;

use anyhow::{Result, bail, ensure};
use bop_core::board::card::{Card, MAX_SPEC_BYTES};
use bop_core::board::service::Service;
use bop_core::board::{Board, State, job};
use bop_core::format::names;
use bop_core::{disk, process};

use super::steer::report;
use crate::{App, variable};

/// Open a job's spec in $VISUAL or $EDITOR
#[derive(clap::Args)]
pub struct Args {
    /// The job's id
    id: String,
}

impl Args {
    pub fn run(self, app: &App) -> Result<()> {
        let board = app.board()?;
        let card = job::live_card(&board, &self.id)?;
        check_open(&card)?;
        let spec = disk::if_found(fs_err::read(card.dir.join("spec.md")))?;
        let before =
            spec.or(card.meta.description.clone().map(|text| (text + "\n").into())).unwrap_or_default();
        // The card can move while the editor is open, and must not start on a draft, so a copy is edited.
        let mut folder = tempfile::Builder::new().prefix("bop-edit-").tempdir()?;
        let copy = folder.path().join("spec.md");
        fs_err::write(&copy, &before)?;
        let edited = open_editor(&copy);
        if fs_err::read(&copy)? == before {
            return edited.and_then(|()| report(app, &board, &card, "The spec is unchanged.", None));
        }
        let card = edited.and_then(|()| self.save(&board, &before, &copy)).or_else(|error| {
            folder.disable_cleanup(true);
            bail!("{error:#}; your text is kept in {}", copy.display())
        })?;
        let text = match card.state {
            State::Running => "Saved. The agent that is running has the old spec; later runs get this one.",
            State::Done => "Saved. Its work was done to the old spec; `bop retry --rework` sends it back.",
            _ => "Saved.",
        };
        report(app, &board, &card, text, (card.state == State::Pending).then_some(Service::Dispatcher))
    }

    fn save(&self, board: &Board, before: &[u8], copy: &Path) -> Result<Card> {
        disk::read_text(copy, MAX_SPEC_BYTES)?;
        let mut card = job::lock_live_card(board, &self.id)?;
        check_open(&card)?;
        disk::write(&card.dir.join("spec.md"), fs_err::read(copy)?)?;
        let description = card.meta.description.as_deref().map(str::trim);
        // The editor showed it, so the user has kept as much of it as they want.
        if let Some(shown) = description.filter(|text| String::from_utf8_lossy(before).contains(text)) {
            let digest = names::digest(shown);
            card.update(|meta| meta.spec_from = Some(digest))?;
        }
        Ok(Card::clone(&card))
    }
}

fn check_open(card: &Card) -> Result<()> {
    ensure!(card.state != State::Merged, "{} has merged already; deal a new card for more work", card.job());
    card.problem.iter().try_for_each(|problem| bail!("{problem}"))
}

fn open_editor(file: &Path) -> Result<()> {
    let editor = variable("VISUAL").or(variable("EDITOR")).unwrap_or("vi".into());
    let mut shell = process::in_foreground("/bin/sh");
    let status = shell.args(["-c", &format!("{editor} \"$1\""), "sh"]).arg(file).status()?;
    ensure!(status.success(), "`{editor}` {}; set EDITOR to your editor", process::describe(status));
    Ok(())
}
