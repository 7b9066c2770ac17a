//! `bop skill`.

use crate::world::{BOP, World, assert_has};

#[test]
fn every_command_in_the_skill_works() {
    let world = World::new();
    std::os::unix::fs::symlink(BOP, world.bin().join("bop")).unwrap();
    let skill = world.ok(&["skill"]);
    let blocks = skill.split("```").skip(1).step_by(2);
    let script: String = blocks.map(|block| block.strip_prefix("sh\n").unwrap()).collect();
    assert_has(&world.sh(&script), &["3 landed, 0 failed", "+greeting"]);
    assert_eq!(world.landed(), ["greeting", "farewell", "credits"]);
    assert_eq!((world.state("extra"), &world.meta("extra")["retry_count"]), ("pending", &1.into()));
}

#[test]
fn it_installs_without_a_board_and_spares_the_users_own_text() {
    let world = World::empty("anywhere");
    let (skill, installed) = (world.ok(&["skill"]), world.home.join(".claude/skills/bop/SKILL.md"));
    for _ in 0..2 {
        world.ok(&["skill", "--install"]);
        assert_eq!(world.read(&installed), skill);
    }
    world.write("skills/bop/SKILL.md", "mine");
    assert_has(&world.fails(&["skill", "--install", "skills"]), &["--force"]);
    assert_eq!(world.read("skills/bop/SKILL.md"), "mine");
    world.ok(&["skill", "--install", "skills", "--force"]);
    assert_eq!(world.read("skills/bop/SKILL.md"), skill);
}
