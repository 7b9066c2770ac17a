use crate::world::{World, assert_has};

#[test]
fn the_demo_lands_two_cards_refuses_one_and_says_that_its_agent_is_scripted() {
    let world = World::empty("anywhere");
    assert_has(
        &world.ok(&["demo"]),
        &["is a script, not a model", "2 landed, 1 failed", "all tests pass", "faster-sum  failed"],
    );
    assert_eq!(
        world.sh("ls -A . ~").split_whitespace().filter(|name| !name.ends_with(':')).collect::<Vec<_>>(),
        [".gitconfig"]
    );
}

#[test]
fn run_takes_a_goal_to_a_commit() {
    let world = World::new();
    assert_has(
        &world.ok(&["run", "Greet the user"]),
        &["implement started, with agent", "1 landed, 0 failed", "unchecked"],
    );
    assert_eq!(world.landed(), ["greet-the-user"]);
    assert_eq!(world.read("greet-the-user.txt"), "greet-the-user\n");
    assert_eq!(world.git(&["status", "--porcelain"]), "");
}
