//! The commands. Each has an `Args`, whose doc comment is its help, and a `run`.

pub mod completions;
mod demo;
mod diff;
mod doctor;
mod edit;
mod events;
mod export;
mod factory;
mod focus;
mod gantt;
mod icons;
mod import;
mod init;
mod inspect;
mod land;
mod list;
mod logs;
mod maintain;
mod man;
mod new;
mod open;
mod poker;
mod run;
mod schema;
mod serve;
mod service;
mod skill;
mod status;
mod steer;

use std::process::{ExitCode, Termination};

use anyhow::Result;

use crate::{App, adapter, ui};

const EXIT_INTERRUPTED: u8 = 130;

macro_rules! commands {
    ($($name:ident($args:ty),)*) => {
        #[derive(clap::Subcommand)]
        pub enum Command {
            $($name($args),)*
        }

        impl Command {
            pub fn run(self, app: &App) -> Result<ExitCode> {
                match self {
                    $(Self::$name(args) => args.run(app).map(Termination::report),)*
                }
            }
        }
    };
}

// In the order of the help.
commands! {
    Init(init::Args),
    New(new::Args),
    Import(import::Args),
    Export(export::Args),
    Run(run::Args),
    Demo(demo::Args),
    Status(status::Args),
    List(list::Args),
    Inspect(inspect::Args),
    Logs(logs::Args),
    Focus(focus::Args),
    Diff(diff::Args),
    Gantt(gantt::Args),
    Events(events::Args),
    Serve(serve::Args),
    Edit(edit::Args),
    Approve(steer::Approve),
    Retry(steer::Retry),
    Kill(steer::Kill),
    Land(land::Args),
    Poker(poker::Args),
    Maintain(maintain::Args),
    Skill(skill::Args),
    Doctor(doctor::Args),
    Factory(factory::Args),
    Icons(icons::Args),
    Open(open::Args),
    Dispatcher(service::Dispatcher),
    MergeGate(service::MergeGate),
    Adapter(adapter::Args),
    Schema(schema::Args),
    Completions(completions::Args),
    Man(man::Args),
    Runner(service::Runner),
    Pod(service::Pod),
}

impl App {
    /// Prints what a command has done: `data` with `--json`, and otherwise `text`, which it cleans.
    fn report(&self, data: serde_json::Value, text: impl AsRef<str>) -> Result<()> {
        ui::unless_closed(if self.json { ui::json(&data) } else { ui::say(ui::clean(text.as_ref())) })
    }
}
