//! What `init` knows of the kinds of project: how each is readied and tested.

use std::path::{Path, PathBuf};

use bop_core::disk::{self, MIB};
use bop_core::format::some_of;
use serde_json::Value;

/// The usual names of the Python extras and dependency groups that tests need.
const TEST_SETS: [&str; 4] = ["dev", "test", "tests", "testing"];
const MANIFESTS: [&str; 5] = ["Cargo.toml", "package.json", "pyproject.toml", "go.mod", "pom.xml"];
const SCRIPTS: [&str; 6] =
    ["test.sh", "check.sh", "run_tests.sh", "scripts/test.sh", "scripts/check.sh", "script/test"];
const PIPELINES: [&str; 6] =
    [".ci/", ".circleci/", ".gitlab-ci.yml", ".buildkite/", "Jenkinsfile", "azure-pipelines.yml"];

/// The commands with which a project is readied and tested, and the files that define those.
#[derive(Default)]
pub struct Proposal {
    pub setup: Vec<String>,
    pub checks: Vec<String>,
    pub protected: Vec<String>,
    /// What the user should see to before they trust the checks.
    pub warnings: Vec<String>,
}

pub fn propose(root: &Path, tracked: &[PathBuf]) -> Proposal {
    let project = Project { root, tracked };
    let mut proposal = Proposal::default();
    node(&project, &mut proposal);
    python(&project, &mut proposal);
    compiled(&project, &mut proposal);
    if proposal.checks.is_empty() {
        home_made(&project, &mut proposal);
    }
    proposal.protected.extend(project.present(&SCRIPTS).map(|script| format!("/{script}")));
    // Workflows run with the forge's secrets, so a first one needs approval too.
    proposal.protected.push("/.github/workflows/".into());
    proposal.protected.extend(project.present(&PIPELINES).map(|path| format!("/{path}")));
    proposal.warnings.extend(uncovered(&project));
    if !proposal.checks.is_empty() && !tracked.iter().any(|file| file.ends_with(".gitignore")) {
        let warning = "no .gitignore is committed, so what a build leaves behind would land; commit one";
        proposal.warnings.push(warning.into());
    }
    proposal
}

/// Projects in the top folders, of a kind that the top itself is not.
fn uncovered(project: &Project) -> Option<String> {
    let is_apart = |file: &&PathBuf| {
        file.iter().count() == 2 && MANIFESTS.iter().any(|name| file.ends_with(name) && !project.has(name))
    };
    let manifests = Vec::from_iter(project.tracked.iter().filter(is_apart).map(|file| file.display()));
    (!manifests.is_empty()).then(|| {
        format!(
            "no check is proposed for {}; add one such as `cd <folder> && …` to gate.checks",
            some_of(&manifests)
        )
    })
}

struct Project<'a> {
    root: &'a Path,
    tracked: &'a [PathBuf],
}

impl Project<'_> {
    fn has(&self, name: &str) -> bool {
        self.root.join(name).exists()
    }

    fn present(&self, names: &[&'static str]) -> impl Iterator<Item = &'static str> {
        names.iter().copied().filter(|name| self.has(name))
    }

    /// A manifest that cannot be read proposes nothing.
    fn read(&self, name: &str) -> String {
        disk::read_text(&self.root.join(name), MIB).unwrap_or_default().unwrap_or_default()
    }

    /// As JSON, in which a missing key is null.
    fn toml(&self, name: &str) -> Value {
        toml::from_str(&self.read(name)).unwrap_or_default()
    }
}

fn node(project: &Project, proposal: &mut Proposal) {
    if !project.has("package.json") {
        return;
    }
    let locks =
        [("pnpm-lock.yaml", "pnpm"), ("yarn.lock", "yarn"), ("bun.lock", "bun"), ("bun.lockb", "bun")];
    let manifest: Value = serde_json::from_str(&project.read("package.json")).unwrap_or_default();
    let named = manifest["packageManager"].as_str().and_then(|pinned| pinned.split('@').next());
    let found =
        locks.iter().find(|(lock, manager)| named.map_or(project.has(lock), |named| named == *manager));
    let manager = found.map_or("npm", |(_, manager)| manager);
    proposal.setup.push(format!("{manager} install"));
    let scripts = &manifest["scripts"];
    if let Some(test) = scripts["test"].as_str().filter(|script| !script.contains("no test specified")) {
        // No build output stays in a workspace.
        let runs_output = ["dist/", "build/"].iter().any(|folder| test.contains(folder));
        if runs_output && scripts["build"].is_string() && scripts["pretest"].is_null() {
            proposal.checks.push(format!("{manager} run build"));
        }
        proposal.checks.push(if manager == "bun" {
            "bun run test".into()
        } else {
            format!("{manager} test")
        });
    }
}

/// Whatever the tool, it installs into the workspace's own `.venv`.
fn python(project: &Project, proposal: &mut Proposal) {
    let manifest = project.toml("pyproject.toml");
    // Only Poetry reads these.
    let has_poetry_groups =
        ["group", "dev-dependencies"].iter().any(|key| manifest["tool"]["poetry"][key].is_object());
    let (setup, check) = if project.has("uv.lock") {
        (uv(&manifest), "uv run --with pytest pytest")
    } else if project.has("poetry.lock") || has_poetry_groups {
        (poetry(&manifest), ".venv/bin/python -m pytest")
    } else if ["pyproject.toml", "setup.py", "requirements.txt", "pytest.ini"]
        .iter()
        .any(|name| project.has(name))
    {
        (pip(project, &manifest), ".venv/bin/python -m pytest")
    } else {
        return;
    };
    proposal.setup.extend(setup);
    // pytest fails where it finds no test, and that would hold up every job.
    let mut modules =
        project.tracked.iter().filter_map(|file| file.file_name()?.to_str()?.strip_suffix(".py"));
    if modules.any(|name| name.starts_with("test_") || name.ends_with("_test")) {
        proposal.checks.push(check.into());
    }
}

/// `option` with each of the [`TEST_SETS`] that `table` has. Naming one that it lacks would be an error.
fn test_sets(option: &str, table: &Value) -> String {
    let names = table.as_object().into_iter().flat_map(|table| table.keys());
    let wanted = names.filter(|name| TEST_SETS.contains(&name.to_ascii_lowercase().as_str()));
    wanted.map(|name| format!(" {option} {name}")).collect()
}

fn uv(manifest: &Value) -> Vec<String> {
    let groups = test_sets("--group", &manifest["dependency-groups"]);
    let extras = test_sets("--extra", &manifest["project"]["optional-dependencies"]);
    vec![format!("uv sync{groups}{extras}")]
}

fn poetry(manifest: &Value) -> Vec<String> {
    let own = &manifest["tool"]["poetry"];
    // It installs every group unasked, but for those that this table calls optional.
    let groups = test_sets("--with", &own["group"]);
    let extras =
        test_sets("--extras", manifest["project"].get("optional-dependencies").unwrap_or(&own["extras"]));
    // It would install into an active conda environment, or wherever the user's settings say.
    let here = "env -u CONDA_PREFIX POETRY_VIRTUALENVS_CREATE=true POETRY_VIRTUALENVS_IN_PROJECT=true";
    vec![
        format!("{here} poetry install{groups}{extras}"),
        format!("{here} poetry run pip install --quiet pytest"),
    ]
}

fn pip(project: &Project, manifest: &Value) -> Vec<String> {
    let mut setup = vec!["test -x .venv/bin/pip || python3 -m venv .venv".to_owned()];
    let mut install = ".venv/bin/pip install --quiet pytest".to_owned();
    if project.has("setup.py") || manifest["project"].is_object() || manifest["build-system"].is_object() {
        let dynamic = manifest["project"]["dynamic"].as_array();
        let has_extras = manifest["project"]["optional-dependencies"].is_object()
            || dynamic.is_some_and(|fields| fields.contains(&"optional-dependencies".into()))
            || ["setup.py", "setup.cfg"].iter().any(|name| project.read(name).contains("extras_require"));
        // pip passes over an extra that the project does not have.
        install += &if has_extras { format!(" -e '.[{}]'", TEST_SETS.join(",")) } else { " -e .".into() };
    }
    let lists = [
        "requirements.txt",
        "requirements-dev.txt",
        "requirements-test.txt",
        "dev-requirements.txt",
        "test-requirements.txt",
    ];
    install.extend(project.present(&lists).map(|list| format!(" -r {list}")));
    let groups = test_sets("--group", &manifest["dependency-groups"]);
    if !groups.is_empty() {
        // The first version with `--group`. A new virtualenv has the pip that came with its Python.
        setup.push(".venv/bin/pip install --quiet 'pip>=25.1'".into());
    }
    setup.push(install + &groups);
    setup
}

/// The build tools that fetch what they need by themselves.
fn compiled(project: &Project, proposal: &mut Proposal) {
    let is_workspace = project.toml("Cargo.toml")["workspace"].is_object();
    for (manifest, check) in [
        ("Cargo.toml", if is_workspace { "cargo test --workspace" } else { "cargo test" }),
        ("go.mod", "go test ./..."),
        ("pom.xml", if project.has("mvnw") { "./mvnw --batch-mode test" } else { "mvn --batch-mode test" }),
        ("gradlew", "./gradlew test"),
    ] {
        if project.has(manifest) {
            proposal.checks.push(check.into());
        }
    }
}

/// A Makefile's target, or else a script.
fn home_made(project: &Project, proposal: &mut Proposal) {
    let makefile = project.read("Makefile");
    let is_target = |name: &&str| makefile.lines().any(|line| line.starts_with(&format!("{name}:")));
    if let Some(target) = ["test", "check"].into_iter().find(is_target) {
        proposal.checks.push(format!("make {target}"));
        proposal.protected.push("/Makefile".into());
    } else if let Some(script) = project.present(&SCRIPTS).next() {
        let is_executable = which::which(project.root.join(script)).is_ok();
        proposal.checks.push(if is_executable { format!("./{script}") } else { format!("sh {script}") });
    }
}
