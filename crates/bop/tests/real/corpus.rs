//! Cards from a real board, which another implementation of the format wrote.

use std::path::PathBuf;
use std::{env, fs};

use serde_json::Value;

use crate::world::World;

#[test]
fn every_card_of_a_real_board_fits_the_schema_opens_and_survives_a_rewrite() {
    let shared = env::var_os("BOP_SHARED")
        .map_or(concat!(env!("CARGO_MANIFEST_DIR"), "/../../../shared").into(), PathBuf::from);
    let corpus = fs::read_to_string(shared.join("corpus/cards.jsonl"))
        .expect("BOP_SHARED names the folder with corpus/");
    let world = World::new();
    let schema = jsonschema::validator_for(&world.json(&["schema"])).unwrap();
    for (number, line) in corpus.lines().enumerate() {
        let entry: Value = serde_json::from_str(line).unwrap();
        let (text, name) =
            (entry["meta"].as_str().unwrap(), entry["folder"].as_str().unwrap().rsplit('/').next().unwrap());
        let before: Value = serde_json::from_str(text).unwrap();
        schema.validate(&before).unwrap();
        let id = before["id"].as_str().unwrap();
        world.sh("rm -rf .cards/pending/* .cards/failed/* .cards/templates/real.bop");
        world.write(&format!(".cards/pending/{name}/meta.json"), text);
        assert_eq!(world.json(&["inspect", id])["meta"], before, "line {number}");

        world.ok(&["kill", id]);
        let mut after: Value =
            serde_json::from_str(&world.read(format!(".cards/failed/{name}/meta.json"))).unwrap();
        schema.validate(&after).unwrap();
        let stage = before["stage"].as_str().unwrap();
        assert_eq!(after["stages"][stage]["status"], "failed");
        let mut expected = before.clone();
        for meta in [&mut expected, &mut after] {
            (meta["failure_reason"], meta["stages"][stage]["status"]) = ("changed".into(), "changed".into());
        }
        assert_eq!(after, expected, "line {number}");

        // As a template, with the stages that it names.
        let stages =
            before["stage_chain"].as_array().into_iter().flatten().map(|stage| stage.as_str().unwrap());
        stages.chain([stage]).for_each(|stage| world.write(&format!(".cards/stages/{stage}.md"), "Do it."));
        world.write(".cards/templates/real.bop/meta.json", text);
        world.ok(&["new", "real", "fresh"]);
        assert_eq!(world.meta("fresh")["workflow_mode"], before["workflow_mode"]);
    }
    assert_eq!(corpus.lines().count(), 108);
}
