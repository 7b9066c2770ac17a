//! The files in the repository that are made from the code, and the tests that they are current.

use std::path::{Path, PathBuf};
use std::{env, fs};

use bop_core::disk;
use bop_core::format::meta::Meta;
use clap::builder::StyledStr;
use clap::{Arg, Command, CommandFactory};

use crate::Cli;

const HOW: &str = "BOP_REGENERATE=1 cargo test --bin bop generated";

fn in_repository(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(name)
}

fn assert_current(path: &Path, text: &str) {
    if env::var_os("BOP_REGENERATE").is_some() {
        fs::write(path, text).unwrap();
    }
    assert!(fs::read_to_string(path).unwrap() == text, "{} is out of date; run `{HOW}`", path.display());
}

#[test]
fn the_schema_is_current() {
    assert_current(&in_repository("format/meta.schema.json"), &disk::json(&Meta::schema()).unwrap());
}

#[test]
fn the_command_reference_is_current() {
    let path = in_repository("docs/commands.md");
    let marker = format!("<!-- The rest of this page is written by `{HOW}`. -->\n");
    let page = fs::read_to_string(&path).unwrap();
    let (introduction, _) = page.split_once(&marker).unwrap();
    let mut bop = Cli::command().disable_help_subcommand(true);
    bop.build();
    let index = shown(&bop).map(|command| {
        let name = command.get_name();
        format!("| [`{name}`](#bop-{name}) | {} |\n", prose(command.get_about()))
    });
    let text = format!(
        "{introduction}{marker}\n## All commands\n\n| Command | Does |\n|---|---|\n{}\nEvery command takes these:\n{}{}",
        index.collect::<String>(),
        table(bop.get_arguments().filter(|arg| arg.is_global_set())),
        shown(&bop).map(|command| section(command, "##")).collect::<String>(),
    );
    assert_current(&path, &text);
}

fn shown(command: &Command) -> impl Iterator<Item = &Command> {
    command.get_subcommands().filter(|command| !command.is_hide_set())
}

fn section(command: &Command, level: &str) -> String {
    let usage = command.clone().render_usage().to_string().replace("Usage: ", "").replace("\n       ", "\n");
    let example = command.get_after_help().map(|help| format!("\n```text\n{help}\n```\n"));
    let own = command.get_arguments().filter(|arg| !arg.is_global_set() && arg.get_id() != "help");
    format!(
        "\n{level} {}\n\n```text\n{usage}\n```\n\n{}\n{}{}{}",
        command.get_bin_name().unwrap(),
        prose(command.get_long_about().or(command.get_about())),
        table(own),
        example.unwrap_or_default(),
        shown(command).map(|step| section(step, "###")).collect::<String>(),
    )
}

fn table<'a>(args: impl Iterator<Item = &'a Arg>) -> String {
    let rows: String = args.filter(|arg| !arg.is_hide_set()).map(row).collect();
    if rows.is_empty() { rows } else { format!("\n| Argument | Meaning |\n|---|---|\n{rows}") }
}

fn row(arg: &Arg) -> String {
    let mut meaning = prose(arg.get_long_help().or(arg.get_help())).replace('\n', " ");
    assert!(!meaning.is_empty(), "{arg} has no help");
    if arg.get_action().takes_values() {
        let values =
            Vec::from_iter(arg.get_possible_values().iter().map(|value| value.get_name().to_owned()));
        let defaults =
            Vec::from_iter(arg.get_default_values().iter().map(|value| value.display().to_string()));
        let variable = Vec::from_iter(arg.get_env().map(|name| name.display().to_string()));
        for (label, items) in [("one of", values), ("default", defaults), ("or set", variable)] {
            meaning.extend((!items.is_empty()).then(|| format!(" [{label}: `{}`]", items.join("`, `"))));
        }
    }
    let short = arg.get_short().filter(|_| arg.get_long().is_some()).map(|short| format!("`-{short}`, "));
    format!("| {}`{arg}` | {} |\n", short.unwrap_or_default(), meaning.replace('|', r"\|"))
}

/// Help as Markdown, where a `<` outside code would open a tag.
fn prose(help: Option<&StyledStr>) -> String {
    let help = help.map(ToString::to_string).unwrap_or_default();
    let escape = |(at, part): (usize, &str)| if at % 2 == 0 { part.replace('<', r"\<") } else { part.into() };
    help.split('`').enumerate().map(escape).collect::<Vec<_>>().join("`")
}
