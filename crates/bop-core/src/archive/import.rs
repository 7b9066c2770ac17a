//! Takes in a job from a zip. Nothing in one is trusted: it is unpacked aside, and its cards are dealt in
//! quarantine, without whatever they say of approvals, landings and live processes.

use std::fs::Permissions;
use std::io::{self, BufReader, Read, Seek};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use zip::ZipArchive;

use super::{BUNDLE, Shipment, check_size, is_litter};
use crate::board::card::Card;
use crate::board::deal::Draft;
use crate::board::{Board, State, check_team, job};
use crate::disk;
use crate::factory::Factory;
use crate::format::meta::{self, Meta, Outcome};
use crate::format::names;
use crate::repo::git::{Git, Oid, branch_ref};

/// What is not taken from an archive as it is. The rest is true only where it was written, or is drawn afresh.
const NOT_COPIED: [&str; 6] = ["meta.json", BUNDLE, "logs/lease.json", "logs/pid", "logs/kill", "QuickLook"];

pub fn is_zip(path: &Path) -> Result<bool> {
    let mut start = Vec::new();
    if path.is_file() {
        fs_err::File::open(path)?.take(4).read_to_end(&mut start)?;
    }
    Ok(start == b"PK\x03\x04" || (path.is_file() && path.extension().is_some_and(|suffix| suffix == "zip")))
}

/// Puts the job in an archive on the board, and its branch in the repository.
pub fn import(factory: &Factory, archive: &Path, team: Option<&str>) -> Result<Shipment> {
    let (board, repo, git) = (&factory.board, &factory.repo, factory.repo.git());
    team.map(check_team).transpose()?;
    let scratch = board.scratch("import")?;
    // Where the card's own folder was left out, the archive's name stands in for it.
    let name = Path::new(archive.file_stem().unwrap_or_default()).file_name();
    let root = scratch.dir.path().join(name.unwrap_or("card".as_ref()));
    unpack(BufReader::new(fs_err::File::open(archive)?), disk::size(archive)?, &root)?;
    let mut found = one_job(find_cards(&root, &root)?)?;
    gather_checks(&mut found);
    let (job, last) = (found[0].id.clone(), found[found.len() - 1].clone());
    names::check("id", &job, names::MAX_JOB_ID)?;

    let mut present = dealt_before(board, &found)?;

    // Only this repository can say that the job has landed.
    let claimed = last.meta.landed_commit.as_ref();
    let landing = claimed.map(|_| repo.landing_of(&git, &job, None)).transpose()?.flatten();
    let landed = landing.filter(|commit| Some(commit) == claimed);
    let bundle = Some(last.dir.join(BUNDLE)).filter(|bundle| bundle.is_file() && landed.is_none());
    let head = bundle.map(|bundle| read_bundle(&git, &bundle, &repo.tip(&git)?)).transpose()?;
    // Under a name of bop's making, the job can neither take over a branch nor pass for one. The gate treats a
    // branch that a job was given with more care than one that it made.
    let kind = if (last.owns_branch() && last.has_branch()) || head.is_none() { "job" } else { "imported" };
    let branch = git.free_branch(&format!("{kind}/{job}"), &job, head.as_deref())?;

    // Commits that this target lacks come with the job, and are not taken for ones that it has dropped.
    let base = match &last.meta.base_commit {
        Some(base) if repo.has_on_target(&git, base)? => Some(base.clone()),
        _ => None,
    };

    let mut drafts = Vec::new();
    for (at, card) in found.iter().enumerate().skip(present.len()) {
        let meta = Meta {
            job: (at > 0).then(|| job.clone()),
            parent: found[..at].last().map(|before| before.id.clone()),
            next: found.get(at + 1).map(|after| after.id.clone()),
            worktree_branch: Some(branch.clone()),
            head_commit: card.meta.head_commit.clone().filter(|_| head.is_some() && claimed.is_none()),
            landed_commit: landed.clone(),
            base_commit: base.clone(),
            ..quarantined(card)
        };
        let state = match job::state_for(&meta) {
            _ if landed.is_some() => State::Merged,
            _ if meta.next.is_some() => State::Done,
            State::Pending if claimed.is_some() => State::Done,
            state => state,
        };
        NOT_COPIED.iter().try_for_each(|name| disk::remove(&card.dir.join(name)))?;
        let files = disk::entries(&card.dir)?
            .into_iter()
            .filter_map(|path| Some((path.clone(), path.file_name()?.into())));
        let mut draft = Draft::of(meta, &card.text, files.collect());
        draft.team = team.map(String::from);
        draft.state = state;
        drafts.push(draft);
    }
    board.check_free(&drafts)?;
    if let Some(head) = &head
        && git.branch(&branch)?.is_none()
    {
        git.move_ref(&branch_ref(&branch), None, head, "bop: import")?;
        repo.refresh()?;
    }
    board.remember_config()?;
    present.extend(board.deal(drafts)?);
    Ok(Shipment { cards: present, head, left_out: Vec::new() })
}

/// The first few of `found`, if an import of them was cut short. Any other card with one of their ids is an error.
fn dealt_before(board: &Board, found: &[Card]) -> Result<Vec<Card>> {
    let mut present = Vec::new();
    for card in found {
        present.extend(board.look_up(&card.id)?);
    }
    let is_partial = present.len() < found.len()
        && present.iter().zip(found).all(|(there, card)| {
            there.meta.quarantined
                && there.id == card.id
                && there.meta.created == card.meta.created
                && there.meta.next.is_some()
        });
    if let Some(holder) = present.first().filter(|_| !is_partial) {
        bail!(
            "the id {:?} is taken by the card in {}, and an import replaces none",
            holder.id,
            holder.dir.display()
        );
    }
    Ok(present)
}

/// A card's `meta.json` without what it says of approvals and live processes.
fn quarantined(card: &Card) -> Meta {
    let mut meta = Meta {
        id: Some(card.id.clone()),
        quarantined: true,
        approved_commit: None,
        hold_reason: None,
        gate_runs: Vec::new(),
        next_undealt: false,
        zellij_session: None,
        zellij_pane: None,
        ..card.meta.clone()
    };
    meta.runs.iter_mut().for_each(|run| _ = run.outcome.get_or_insert(Outcome::Interrupted));
    meta
}

/// Makes only plain files and folders, and none twice, so no entry can lead another elsewhere.
fn unpack(archive: impl Read + Seek, size: u64, into: &Path) -> Result<()> {
    check_size(0, size.into())?;
    let mut zip = ZipArchive::new(archive).context("it is not a whole zip")?;
    let sizes = (0..zip.len()).map(|at| Ok(u128::from(zip.by_index_data(at)?.size())));
    check_size(zip.len(), sizes.sum::<Result<_>>()?)?;
    for at in 0..zip.len() {
        let mut entry = zip.by_index(at)?;
        let name = entry.name()?.into_owned();
        let path = entry
            .enclosed_name()
            .filter(|_| !name.starts_with('/') && !name.split('/').any(|part| part == ".."));
        let path = path.with_context(|| format!("its entry {name:?} leads outside the card"))?;
        if entry.is_dir() || path.iter().any(is_litter) {
            continue;
        }
        ensure!(!entry.is_symlink(), "its entry {name:?} is a link; zip the card with a copy in its place");
        let (path, size) = (into.join(path), entry.size());
        fs_err::create_dir_all(path.parent().unwrap_or(into))?;
        let mut file = fs_err::File::create_new(&path)?;
        // The byte after the last is asked for too, as that is when the checksum is compared.
        let copied = io::copy(&mut entry.by_ref().take(size + 1), &mut file);
        ensure!(
            copied.with_context(|| format!("cannot unpack {name:?}"))? == size,
            "its entry {name:?} is damaged"
        );
        if entry.unix_mode().is_some_and(|mode| mode & 0o100 != 0) {
            file.set_permissions(Permissions::from_mode(0o755))?;
        }
    }
    Ok(())
}

/// The outermost folders with a `meta.json`. Their state is yet to be decided.
fn find_cards(root: &Path, dir: &Path) -> Result<Vec<Card>> {
    let (path, name) = (dir.join("meta.json"), dir.file_name().unwrap_or_default().to_string_lossy());
    let Some(text) = disk::read_text(&path, meta::MAX_BYTES)? else {
        let inside = disk::entries(dir)?.into_iter().map(|inner| find_cards(root, &inner));
        return Ok(inside.collect::<Result<Vec<_>>>()?.concat());
    };
    let meta = Meta::parse(&text).context(path.strip_prefix(root)?.display().to_string())?;
    let id = meta.id.clone().unwrap_or(names::id_of_folder(&name).unwrap_or(&name).to_owned());
    names::check("id", &id, names::MAX_CARD_ID)?;
    Ok(vec![Card { dir: dir.to_owned(), team: None, state: State::Pending, id, meta, problem: None, text }])
}

/// The cards in their job's order.
fn one_job(mut cards: Vec<Card>) -> Result<Vec<Card>> {
    ensure!(!cards.is_empty(), "it holds no card, as no folder in it has a meta.json");
    let mut at = cards.iter().position(|card| !cards.iter().any(|other| job::follows(card, other)));
    let mut chain = Vec::<Card>::new();
    while let Some(card) = at.map(|at| cards.swap_remove(at)) {
        at = cards.iter().position(|next| job::follows(next, &card));
        ensure!(
            chain.iter().all(|earlier| earlier.id != card.id),
            "it holds two cards with the id {:?}",
            card.id
        );
        chain.push(card);
    }
    ensure!(cards.is_empty(), "it holds the cards of more than one job; make an archive of each");
    Ok(chain)
}

/// The gate also runs the checks of an earlier card that was edited. The user is shown only the newest card's
/// before they approve, so it takes them all on.
fn gather_checks(cards: &mut [Card]) {
    let Some((newest, earlier)) = cards.split_last_mut() else { return };
    for Card { meta, .. } in earlier {
        newest.meta.heed(meta);
        meta.passed_on = Some(meta.guards());
    }
}

/// Takes in a bundle's commits, and returns the newest.
fn read_bundle(git: &Git, bundle: &Path, tip: &str) -> Result<Oid> {
    let heads = git.run(&["bundle".as_ref(), "unbundle".as_ref(), bundle.as_os_str()]).context(
        "its branch is damaged, or builds on commits that this clone lacks, which `git fetch` may bring",
    )?;
    let head = git.lookup(&format!("{}^{{commit}}", heads.split(' ').next().unwrap_or_default()))?;
    let head = head.context("its bundle holds no branch")?;
    git.check_whole(&[&head], tip).context("its branch is incomplete")?;
    ensure!(
        git.are_related(&head, tip)?,
        "its branch is of another project; import it in a clone of that one"
    );
    Ok(head)
}
