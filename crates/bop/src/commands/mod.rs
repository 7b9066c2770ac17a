//! The commands. Each has an `Args`, whose doc comment is its help, and a `run`.

pub mod completions;
mod demo;
mod diff;
mod doctor;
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
pub mod new;
mod open;
mod poker;
mod run;
mod schema;
mod serve;
mod service;
mod skill;
mod status;
mod steer;

use std::process::ExitCode;

use anyhow::Result;

use crate::{App, adapter, ui};

#[derive(clap::Subcommand)]
pub enum Command {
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
    Edit(steer::Edit),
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
    /// Sees one run through. The dispatcher starts it
    #[command(hide = true)]
    Runner,
    #[command(hide = true)]
    Pod(service::Pod),
}

impl Command {
    pub fn run(self, app: &App) -> Result<ExitCode> {
        match self {
            Self::Run(args) => return args.run(app),
            Self::Land(args) => return args.run(app),
            Self::Open(args) => return args.run(app),
            Self::Adapter(args) => return adapter::run(args),
            Self::Init(args) => args.run(app),
            Self::New(args) => args.run(app),
            Self::Import(args) => args.run(app),
            Self::Export(args) => args.run(app),
            Self::Focus(args) => args.run(app),
            Self::Maintain(args) => args.run(app),
            Self::Skill(args) => args.run(app),
            Self::Demo(args) => args.run(app),
            Self::Status(args) => args.run(app),
            Self::List(args) => args.run(app),
            Self::Inspect(args) => args.run(app),
            Self::Logs(args) => args.run(app),
            Self::Diff(args) => args.run(app),
            Self::Gantt(args) => args.run(app),
            Self::Events(args) => args.run(app),
            Self::Serve(args) => args.run(app),
            Self::Poker(args) => args.run(app),
            Self::Doctor(args) => args.run(app),
            Self::Edit(args) => args.run(app),
            Self::Approve(args) => args.run(app),
            Self::Retry(args) => args.run(app),
            Self::Kill(args) => args.run(app),
            Self::Factory(args) => args.run(app),
            Self::Icons(args) => args.run(app),
            Self::Dispatcher(args) => args.run(app),
            Self::MergeGate(args) => args.run(app),
            Self::Schema(args) => args.run(),
            Self::Completions(args) => args.run(),
            Self::Man(args) => args.run(app),
            Self::Runner => service::runner(),
            Self::Pod(args) => args.run(),
        }
        .map(|()| ExitCode::SUCCESS)
    }
}

impl App {
    /// Prints what a command has done: `data` with `--json`, and otherwise `text`, which it cleans.
    fn report(&self, data: serde_json::Value, text: impl AsRef<str>) -> Result<()> {
        if self.json { ui::json(&data) } else { ui::say(ui::clean(text.as_ref())) }
    }
}
