//! Tabs, `focus` and `run --zellij`, with the real Zellij.

use std::collections::BTreeSet;
use std::os::unix::fs::symlink;
use std::process::Stdio;
use std::{env, fs};

use serde_json::json;

use crate::stand_in;
use crate::world::{BOP, Running, World, assert_has};

/// A world whose sessions end with it. Its agents say something and wait for the signal `go`.
struct Desk(World);

impl Desk {
    fn new() -> Self {
        let mut world = World::in_folder("my $repo \"100%\"", "main");
        world.set_env("ZELLIJ_SOCKET_DIR", world.home.join("sockets"));
        world.set_env("TERM", "xterm");
        let tools = env::split_paths(&stand_in::path_with("zellij")).next().unwrap();
        symlink(tools.join("zellij"), world.bin().join("zellij")).unwrap();
        symlink(BOP, world.bin().join("bop")).unwrap();
        world.sh("mkdir -p ~/.config/zellij
            printf '%s false\n' show_startup_tips show_release_notes session_serialization > ~/.config/zellij/config.kdl");
        world.implementer(r#"echo "at work on $BOP_JOB_ID"; await go; echo done > "./$BOP_JOB_ID""#);
        Self(world)
    }

    /// Runs a command on a terminal of its own.
    fn on_terminal(&self, command: &str) -> Running {
        let line = format!("stty rows 40 cols 120; exec {command}");
        self.0.spawn(self.0.command("script").args(["-qfec", &line, "/dev/null"]).stdin(Stdio::piped()))
    }

    /// What an action prints, which may be nothing while the session starts or others act.
    fn ask(&self, session: &str, action: &str) -> String {
        self.0.sh(&format!("timeout 20 zellij -s {session} action {action} || true"))
    }

    /// Waits for the card to say where its pane is.
    fn pane_of(&self, id: &str) -> (String, String) {
        self.0.wait_for(id, "running");
        self.0.wait("its pane", || self.0.meta(id)["zellij_pane"].is_string());
        let [session, pane] =
            ["zellij_session", "zellij_pane"].map(|key| self.0.meta(id)[key].as_str().unwrap().to_owned());
        (session, pane)
    }

    fn wait_for_focus(&self, session: &str, pane: &str) {
        self.0.wait("the focus", || self.ask(session, "list-clients").contains(&format!("terminal_{pane} ")));
    }
}

impl Drop for Desk {
    /// The socket folder is this world's own.
    fn drop(&mut self) {
        self.0.sh(
            "for session in $(zellij list-sessions -s -n); do zellij kill-session $session || true; done",
        );
    }
}

#[test]
fn each_running_job_has_a_tab_that_leaves_the_focus_alone_and_goes_with_the_job() {
    let desk = Desk::new();
    let (world, odd) = (&desk.0, r#"-it's "$HOME" \ 修"#);
    let client = desk.on_terminal("zellij --session desk");
    desk.wait_for_focus("desk", "0");
    world.card("plain", json!({"stage_chain": ["implement", "qa"]}));
    world.card(odd, json!({}));
    let inside =
        |args: &[&str]| world.spawn(world.command(BOP).args(args).env("ZELLIJ_SESSION_NAME", "desk"));
    let run = inside(&["run"]);
    let panes = ["plain", odd].map(|id| desk.pane_of(id).1);
    let tabs = || BTreeSet::from_iter(desk.ask("desk", "query-tab-names").lines().map(String::from));
    let [first, plain, odd_tab] = ["Tab #1", "bop:plain", &format!("bop:{odd}")].map(String::from);
    world.wait("the tabs", || tabs() == [first.clone(), plain.clone(), odd_tab.clone()].into());
    desk.wait_for_focus("desk", "0");

    world.ok(&["focus", "--", odd]);
    desk.wait_for_focus("desk", &panes[1]);
    world.ok(&["focus", "plain"]);
    desk.wait_for_focus("desk", &panes[0]);
    let screen = world.shared.join("screen");
    world.wait("its log", || {
        desk.ask("desk", &format!("dump-screen {}", screen.display()));
        fs::read_to_string(&screen).is_ok_and(|screen| screen.contains("at work on plain"))
    });

    desk.ask("desk", "close-tab");
    world.wait("the tab to close", || tabs() == [first.clone(), odd_tab.clone()].into());
    inside(&["focus", "plain"]).finish().ok();
    world
        .wait("the tab to be back in focus", || desk.ask("desk", "list-clients").contains("--pane -- plain"));
    world.signal("go");
    assert_has(&run.finish().ok(), &["2 landed", "3 runs"]);
    world.wait("the tabs to close", || tabs() == [first.clone()].into());
    assert_has(&world.fails(&["focus", "plain"]), &["is merged"]);
    drop(client);
}

#[test]
fn a_goal_runs_in_a_session_with_no_client_which_focus_then_attaches_to() {
    let desk = Desk::new();
    let world = &desk.0;
    let started = world.json(&["run", "--zellij", "Say hello"]);
    let (session, pane) = desk.pane_of("say-hello");
    assert_eq!(started["zellij_session"], session);
    assert_has(&world.fails(&["focus", "say-hello"]), &[&format!("zellij attach {session}")]);

    let _client = desk.on_terminal("bop focus say-hello");
    desk.wait_for_focus(&session, &pane);
    world.signal("go");
    world.wait_for("say-hello", "merged");
}

#[test]
fn on_a_terminal_the_user_is_put_in_the_session_and_the_agent_is_kept_out_of_it() {
    let desk = Desk::new();
    let world = &desk.0;
    world.implementer(r#"find "$ZELLIJ_SOCKET_DIR" -type s > sockets; await go"#);
    let client = desk.on_terminal("bop run --zellij Look");
    let (session, _) = desk.pane_of("look");
    desk.wait_for_focus(&session, "0");
    world.signal("go");
    world.wait("the report", || client.printed().contains("Landed"));
    assert_eq!(world.read("sockets"), "");
}

#[test]
fn a_session_link_leads_to_the_jobs_tab() {
    let desk = Desk::new();
    desk.0.ok(&["run", "--zellij", "Say hello"]);
    let (session, pane) = desk.pane_of("say-hello");
    let _client = desk.on_terminal("bop open --hold bop://card/say-hello/session");
    desk.wait_for_focus(&session, &pane);
    desk.0.signal("go");
    desk.0.wait_for("say-hello", "merged");
}
