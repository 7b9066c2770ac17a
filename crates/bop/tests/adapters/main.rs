//! The built-in adapters, through `bop adapter`, with shell scripts for agents.

mod bench;
mod clis;
mod ollama;
#[path = "../factory/world.rs"]
mod world;

use bench::Bench;

#[test]
fn mock_builds_a_file_for_each_job_and_passes_reviews() {
    let bench = Bench::new("Anything.");
    let run = |job, stage| {
        bench.expect(0, bench.adapter("mock", 60).env("BOP_JOB_ID", job).env("BOP_STAGE", stage));
        std::fs::read_dir(bench.path("work")).unwrap().count()
    };
    assert_eq!(["spec", "plan", "qa"].map(|stage| run("one", stage)), [0; 3]);
    assert!(bench.read("card/output/result.md").ends_with("VERDICT: PASS\n"));
    assert_eq!([run("one", "implement"), run("one", "docs"), run("two", "implement")], [1, 1, 2]);
    assert_eq!(bench.report().spent.cost, None);
}

#[test]
fn alone_an_adapter_gives_its_reason_on_stderr() {
    let bench = Bench::new("Anything.");
    let mut adapter = bench.adapter("codex", 60);
    let output = adapter.env_remove("BOP_CARD_DIR").env("PATH", bench.path("home")).output().unwrap();
    assert_eq!(output.status.code(), Some(75));
    assert!(String::from_utf8_lossy(&output.stderr).contains("codex: not found on PATH; install it with"));
    assert!(!bench.path("card/output/run.json").exists());
}
