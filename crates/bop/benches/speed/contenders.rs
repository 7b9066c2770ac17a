//! One backlog, and the three ways of clearing it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use serde_json::{Value, json};

use crate::world::{Running, World, write_program};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Contender {
    Bop,
    Script,
    Sloop,
}

#[derive(Clone, Copy)]
pub struct Work<'a> {
    pub cards: usize,
    pub workers: usize,
    /// Of 4 KB each, 20 to a folder.
    pub files: usize,
    /// What the agent does before it writes `$TEXT` to `card-$CARD` and commits.
    pub agent: &'a str,
    pub check: &'a str,
    /// A Cargo project to start from.
    pub project: Option<&'a Path>,
}

/// What a careful user would write: a fresh worktree for each card, then rebase, check and land under a lock.
const SCRIPT: &str = r#"#!/bin/sh
tree=$HOME/trees/$1
git worktree add -q -b "job/$1" "$tree" main && (cd "$tree" && CARD=$1 agent) &&
    flock "$HOME/lock" sh -c 'git -C "$0" rebase -q main && (cd "$0" && check) && git merge -q --ff-only "job/$1"' "$tree" "$1"
git worktree remove --force "$tree"
"#;

pub struct Rig {
    pub world: World,
    cards: usize,
    workers: usize,
}

impl Rig {
    pub fn new(work: &Work) -> Self {
        let mut world = World::empty("repo");
        for number in 0..work.files {
            let path = world.repo.join(format!("src/d{}/f{number}.txt", number / 20));
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            let line = |line: usize| {
                format!(
                    "{:063x}\n",
                    (number as u128 * 64 + line as u128)
                        .wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835)
                )
            };
            fs::write(path, (0..64).map(line).collect::<String>()).unwrap();
        }
        if let Some(project) = work.project {
            let toolchain = Path::new(env!("CARGO")).parent().unwrap();
            world.set_env("PATH", format!("{}:{}:/usr/bin:/bin", world.bin().display(), toolchain.display()));
            world.set_env(
                "CARGO_HOME",
                env::var_os("CARGO_HOME").unwrap_or(env::home_dir().unwrap().join(".cargo").into()),
            );
            world.spawn(world.command("cp").arg("-R").arg(project.join(".")).arg(".")).finish().ok();
            world.write(".gitignore", "/target\n");
            assert!(
                Command::new(env!("CARGO"))
                    .args(["fetch", "-q"])
                    .current_dir(&world.repo)
                    .status()
                    .unwrap()
                    .success()
            );
        }
        world.sh("echo '# Demo' > README.md; git init -q -b main; git -c core.fsync=none add -A; git -c gc.auto=0 commit -qm Start; git gc -q");
        let agent = format!(
            "#!/bin/sh\n{}\necho ${{TEXT:-$CARD}} > card-$CARD\ngit add card-$CARD\ngit commit -qam \"Card $CARD\"\n",
            work.agent
        );
        // Each tool says in its own way which card this is.
        let agent = agent.replacen(
            '\n',
            "\nCARD=${CARD:-${BOP_JOB_ID:-$(expr \"$1\" : '.*CARD=\\([0-9]*\\)')}}\n",
            1,
        );
        write_program(&world.bin().join("agent"), &agent);
        write_program(&world.bin().join("check"), &format!("#!/bin/sh\n{}\n", work.check));
        Self { world, cards: work.cards, workers: work.workers }
    }

    /// Sets the contender up, with every card waiting and nothing started.
    pub fn queue(&self, contender: Contender) {
        let world = &self.world;
        match contender {
            Contender::Script => write_program(&world.bin().join("one-card"), SCRIPT),
            Contender::Bop => {
                world.init();
                world.write(
                    ".cards/providers.json",
                    &json!({"providers": {"agent": {"command": "agent"}}}).to_string(),
                );
                world.configure(&format!("max_workers = {}\ngate.checks = ['check']", self.workers));
                (0..self.cards).for_each(|card| world.card(&card.to_string(), json!({"priority": card})));
            }
            Contender::Sloop => {
                let config = format!(
                    "version: 1\nscheduler:\n  max_parallel_tasks: {}\nflow:\n  test_cmd: [check]\nagent:\n  default_target: agent\n  \
                     targets:\n    agent:\n      cmd: [agent, 'CARD={{model}}', '{{prompt}}']\n",
                    self.workers
                );
                world.write(".agents/sloop/config.yaml", &config);
                world.write(".git/info/exclude", ".agents/\n.worktrees/\n");
                for command in ["init", "daemon", "pause"] {
                    self.sloop(&[command]).finish().ok();
                }
                (0..self.cards).for_each(|card| drop(self.deal(contender, card).finish().ok()));
            }
        }
        world.sh("sync");
    }

    fn sloop(&self, args: &[&str]) -> Running {
        self.world.spawn(self.world.command(sloop().to_str().unwrap()).args(args))
    }

    pub fn deal(&self, contender: Contender, card: usize) -> Running {
        if contender == Contender::Bop {
            return self.world.start(&[
                "new",
                "cheap",
                &card.to_string(),
                "--provider",
                "agent",
                "--spec",
                "Add a file",
            ]);
        }
        let ticket = format!(".agents/sloop/tickets/{card}.md");
        self.world.write(
            &ticket,
            &format!("---\nname: Card {card}\nblocked_by: []\nmodel: '{card}'\n---\n\nAdd a file\n"),
        );
        self.sloop(&["post", &ticket, "--flow", "train"])
    }

    /// Starts the contender's services, for cards that are dealt later.
    pub fn start(&self, contender: Contender) -> Vec<Running> {
        self.queue(contender);
        match contender {
            Contender::Bop => vec![self.world.start(&["dispatcher"]), self.world.start(&["merge-gate"])],
            _ => {
                self.sloop(&["resume"]).finish().ok();
                Vec::new()
            }
        }
    }

    pub fn stop(&self, contender: Contender, services: Vec<Running>) {
        services.into_iter().for_each(crate::terminate);
        if contender == Contender::Sloop {
            self.world.wait("Sloop to stop", || self.sloop(&["stop"]).finish().status.success());
        }
    }

    pub fn has_landed(&self, card: usize) -> bool {
        self.world.repo.join(format!("card-{card}")).exists()
    }

    pub fn landed(&self) -> usize {
        (0..self.cards).filter(|&card| self.has_landed(card)).count()
    }

    /// How many cards landed, and how long it took until all their files were in the checkout or, where some
    /// cannot land, until the contender was through.
    pub fn clear_backlog(&self, contender: Contender) -> (usize, Duration) {
        let world = &self.world;
        self.queue(contender);
        let began = Instant::now();
        let mut running = match contender {
            Contender::Bop => world.start(&["run"]),
            Contender::Script => world.spawn(world.command("sh").args([
                "-c",
                &format!("seq 0 {} | xargs -P {} -n 1 one-card", self.cards - 1, self.workers),
            ])),
            Contender::Sloop => self.sloop(&["resume"]),
        };
        let (mut waiting, mut last_landing, mut asked) =
            (Vec::from_iter(0..self.cards), Instant::now(), Instant::now());
        let took = loop {
            let has_exited = running.has_exited();
            let before = waiting.len();
            waiting.retain(|&card| !self.has_landed(card));
            last_landing = if waiting.len() < before { Instant::now() } else { last_landing };
            if waiting.is_empty() || (has_exited && contender != Contender::Sloop) {
                break began.elapsed();
            }
            // Sloop parks the cards that keep losing its race, and is timed to the last one that it lands.
            if contender == Contender::Sloop && last_landing.max(asked).elapsed() > Duration::from_secs(3) {
                asked = Instant::now();
                if self.sloop_is_idle() {
                    break last_landing - began;
                }
            }
            thread::sleep(Duration::from_millis(5));
        };
        running.finish();
        self.stop(contender, Vec::new());
        (self.landed(), took)
    }

    fn sloop_is_idle(&self) -> bool {
        let dashboard: Value = serde_json::from_str(&self.sloop(&["show", "--json"]).finish().ok()).unwrap();
        dashboard["data"]["runs"].as_array().expect("Sloop lists its active runs").is_empty()
    }
}

/// Sloop 0.6.0, which is built the first time.
fn sloop() -> PathBuf {
    let tools = env::var_os("BOP_TEST_TOOLS")
        .map_or_else(|| env::home_dir().unwrap().join(".cache/bop-test-tools"), PathBuf::from);
    let program = tools.join("sloop/bin/sloop");
    if !program.exists() {
        let mut install = Command::new(env!("CARGO"));
        assert!(
            install
                .args(["install", "sloop-daemon", "--version", "0.6.0", "--root"])
                .arg(tools.join("sloop"))
                .status()
                .unwrap()
                .success()
        );
    }
    program
}
