//! The events, against OpenLineage's own schema.

use std::path::PathBuf;
use std::{env, fs};

use serde_json::{Value, json};

use crate::world::World;

#[test]
fn the_events_of_every_kind_of_ending_are_valid_run_events() {
    let beside = || PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../../shared");
    let path =
        env::var_os("BOP_SHARED").map_or_else(beside, PathBuf::from).join("openlineage/OpenLineage.json");
    let schema =
        fs::read(&path).unwrap_or_else(|error| panic!("{}: {error}; set BOP_SHARED", path.display()));
    let mut schema: Value = serde_json::from_slice(&schema).unwrap();
    schema["oneOf"] = json!([{"$ref": "#/$defs/RunEvent"}]);
    let validator = jsonschema::options().should_validate_formats(true).build(&schema).unwrap();

    let world = World::new();
    world.provider("limited", "exit 75");
    world.implementer(r#"[ "$BOP_JOB_ID" != broken ] && echo x > "$BOP_JOB_ID""#);
    world
        .card("修 good", json!({"stage_chain": ["implement", "qa"], "provider_chain": ["limited", "agent"]}));
    world.card("broken", json!({}));
    world.card("refused", json!({"acceptance_criteria": ["false"]}));
    world.fails(&["run"]);

    let mut kinds = Vec::new();
    for line in world.ok(&["events", "--json"]).lines() {
        let mut event: Value = serde_json::from_str(line).unwrap();
        validator.validate(&event).unwrap_or_else(|error| panic!("{error}: {line}"));
        kinds.push(event["eventType"].as_str().unwrap().to_owned());
        event["run"]["runId"] = "no uuid".into();
        assert!(!validator.is_valid(&event), "formats must be checked");
    }
    let count = |kind: &str| kinds.iter().filter(|seen| *seen == kind).count();
    assert_eq!(["START", "COMPLETE", "FAIL", "ABORT"].map(count), [7, 4, 2, 1]);
}
