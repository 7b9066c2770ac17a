//! The promises, as checks on a board that has been through something.

use std::collections::BTreeSet;

use bop_core::board::card::Card;
use bop_core::board::{Board, State};

use crate::world::World;

/// Notes each piece of work once it is written, and whether another agent of the job is alive. The kernel
/// frees the `flock` however its holder ends.
pub const AGENT: &str = r#"[ -n "${LOCKED:-}" ] || LOCKED=1 exec perl -e '
        open(my $lock, ">>", shift) or die; $^F = 99; open(my $kept, ">&", $lock);
        flock($kept, 6) or system("echo $ENV{BOP_JOB_ID} >> $ENV{SHARED}/twice"); exec @ARGV' "$SHARED/lock-$BOP_JOB_ID" "$0" "$@"
    [ $BOP_STAGE != qa ] || { reply 'VERDICT: PASS'; exit; }
    work=$BOP_JOB_ID/$(od -An -N8 -tx8 /dev/urandom | tr -d ' ')
    mkdir -p $BOP_JOB_ID; echo work > $work; echo $work >> $SHARED/work
    case $BOP_JOB_ID in
        dealer) echo '[{id: dealt1, spec: x}, {id: dealt2, spec: x}]' > "$OUT/cards.yaml" ;;
        editor) echo edited > README.md; rm -f old.txt; git add -A; git commit -qm edit; echo note > "$OUT/memory.md" ;;
        reworked) [ $BOP_CARD_ID = reworked ] || echo mended > mended ;;
    esac"#;

/// A user with work of their own in the checkout, and a check that notes what it passed.
pub fn furnish(world: World) -> World {
    world.commit("old.txt", "old\n");
    world.commit("mine.txt", "committed\n");
    world.sh("echo uncommitted > mine.txt; echo untracked > untracked.txt");
    world.configure("gate.checks = ['git rev-parse HEAD >> $SHARED/passed']");
    world.agent(AGENT);
    world
}

/// Lets the factory finish undisturbed, and checks the promises.
pub fn assert_promises_held(world: &World, jobs: &[String], context: &str) {
    let board = Board::at(&world.repo.join(".cards")).unwrap();
    let cards = || {
        let mut cards = Vec::new();
        board.each_card(&State::ALL, |card| cards.push(card)).unwrap();
        cards
    };
    let mut report = world.bop(&["run"]);
    // Three deaths fail a card, which loses nothing.
    let failed: Vec<Card> = cards().into_iter().filter(|card| card.state == State::Failed).collect();
    for card in &failed {
        assert!(card.meta.failure_reason.as_ref().unwrap().contains("died 3 times"), "{context}: {card:#?}");
        world.ok(&["retry", &card.id]);
    }
    if !failed.is_empty() {
        report = world.bop(&["run"]);
    }
    let context = format!("{context}\n{}{}", report.stdout, report.stderr);

    let cards = cards();
    assert!(cards.iter().all(|card| card.state == State::Merged), "not all merged: {context}");
    assert_eq!(
        BTreeSet::from_iter(cards.iter().map(|card| &card.id)).len(),
        cards.len(),
        "a card is there twice: {context}"
    );
    let (mut landed, mut expected) = (world.landed(), jobs.to_vec());
    landed.sort();
    expected.sort();
    assert_eq!(landed, expected, "not each landed once: {context}");
    assert_eq!(world.lines("twice"), [""; 0], "two agents at once: {context}");
    let files = world.git(&["ls-tree", "-r", "--name-only", "main"]);
    let files = BTreeSet::from_iter(files.lines());
    assert!(world.lines("work").iter().all(|work| files.contains(work.as_str())), "work was lost: {context}");
    let passed = BTreeSet::from_iter(world.lines("passed"));
    // git does not sync its reflog, so a power cut can take the last move from there.
    let moves = world.git(&["rev-parse", "main"])
        + "\n"
        + &world.git(&["reflog", "--format=%H", "--grep-reflog=bop", "main"]);
    assert!(moves.lines().all(|commit| passed.contains(commit)), "main moved untested: {context}");
    assert_eq!(world.git(&["status", "--porcelain"]), " M mine.txt\n?? untracked.txt", "{context}");
    assert_eq!(world.read("mine.txt"), "uncommitted\n");
    assert_eq!(
        world.sh("find .git -name '*.lock*' -o -name 'index.*'; git fsck --no-dangling --no-progress 2>&1"),
        "",
        "{context}"
    );
}
