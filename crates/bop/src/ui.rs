//! Writing to the terminal. Text from cards and agents goes through [`clean`] or [`paint`] on its way there.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::iter;

use anstyle::{AnsiColor, Style};
use anyhow::Result;
use bop_core::board::State;
use bop_core::board::journal::Usage;
pub use bop_core::format::text::{clean, typed};
use jiff::Timestamp;
use serde::Serialize;
use unicode_width::UnicodeWidthStr;

pub const PLAIN: Style = Style::new();
pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();
pub const GREEN: Style = AnsiColor::Green.on_default();
pub const RED: Style = AnsiColor::Red.on_default();
pub const YELLOW: Style = AnsiColor::Yellow.on_default();
pub const BLUE: Style = AnsiColor::Blue.on_default();
pub const MAGENTA: Style = AnsiColor::Magenta.on_default();
pub const CYAN: Style = AnsiColor::Cyan.on_default();

const MIN_WRAP: usize = 20;
const MIN_CLIP: usize = 8;

/// The reader of standard output has gone.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
pub struct Closed;

pub fn written(result: io::Result<()>) -> Result<()> {
    result.map_err(|error| if error.kind() == ErrorKind::BrokenPipe { Closed.into() } else { error.into() })
}

/// For a command whose work goes on when nobody is listening any more.
pub fn unless_closed(said: Result<()>) -> Result<()> {
    said.or_else(|error| if error.is::<Closed>() { Ok(()) } else { Err(error) })
}

/// `text`, cleaned and in a style.
pub fn paint(style: Style, text: &str) -> String {
    format!("{style}{}{style:#}", clean(text))
}

/// Prints text that has been cleaned or painted, and a newline. Colour follows the terminal and `NO_COLOR`.
pub fn say(text: impl Display) -> Result<()> {
    written(writeln!(anstream::stdout().lock(), "{text}"))
}

pub fn has_colour() -> bool {
    anstream::AutoStream::choice(&io::stdout()) != anstream::ColorChoice::Never
}

pub fn json(value: &impl Serialize) -> Result<()> {
    say_json(serde_json::to_string_pretty(value)?)
}

/// One value of a stream.
pub fn json_line(value: &impl Serialize) -> Result<()> {
    say_json(serde_json::to_string(value)?)
}

fn say_json(mut text: String) -> Result<()> {
    // serde_json leaves DEL and the C1 controls as they are, and some terminals obey those.
    if text.contains(|c| matches!(c, '\u{7f}'..='\u{9f}')) {
        text = ('\u{7f}'..='\u{9f}').fold(text, |text, c| text.replace(c, &format!("\\u{:04x}", c as u32)));
    }
    written(writeln!(io::stdout().lock(), "{text}"))
}

/// The columns and rows of the terminal, if standard output is one.
pub fn terminal_size() -> Option<(usize, usize)> {
    terminal_size::terminal_size_of(io::stdout()).map(|(width, height)| (width.0.into(), height.0.into()))
}

/// Says something on standard error, after a label such as "error".
pub fn complain(label: &str, text: &str) {
    let style = if label == "error" { RED } else { YELLOW };
    // There is nowhere left to say that this failed.
    writeln!(anstream::stderr().lock(), "{} {}", paint(style.bold(), &format!("{label}:")), clean(text))
        .unwrap_or(());
}

pub fn warn(text: impl Display) {
    complain("warning", &format!("{text:#}"));
}

pub fn clock() -> String {
    jiff::ZonedDateTime::now().strftime("%H:%M:%S").to_string()
}

pub fn style_of(state: State) -> Style {
    match state {
        State::Pending => PLAIN,
        State::Running => CYAN,
        State::Done => YELLOW,
        State::Merged => GREEN,
        State::Failed => RED,
    }
}

fn one_line(text: &str) -> String {
    clean(text).replace(['\n', '\t'], " ")
}

/// `text`, cleaned, and cut or padded to exactly `width` cells of a terminal.
pub fn fit(text: &str, width: usize) -> String {
    let mut text = one_line(text);
    if text.width() > width {
        text = text.chars().take(4 * width).collect();
        while text.width() >= width && text.pop().is_some() {}
        text.extend((width > 0).then_some('…'));
    }
    format!("{text}{}", " ".repeat(width.saturating_sub(text.width())))
}

fn widths(rows: &[Vec<(Style, String)>]) -> Vec<usize> {
    let mut widths = Vec::new();
    for row in rows {
        widths.resize(widths.len().max(row.len()), 0);
        for (width, (_, text)) in widths.iter_mut().zip(row) {
            *width = one_line(text).width().max(*width);
        }
    }
    widths
}

/// The room that columns take, each with the gap after it.
fn taken(widths: &[usize]) -> usize {
    widths.iter().filter(|&&width| width > 0).map(|width| width + 2).sum()
}

/// Lines with the cells of `rows` in columns, each cell on one line.
pub fn columns(indent: &str, rows: &[Vec<(Style, String)>]) -> String {
    let widths = widths(rows);
    let line = |row: &Vec<(Style, String)>| {
        let used = row.iter().rposition(|(_, text)| !text.is_empty()).map_or(0, |last| last + 1);
        let cells =
            row[..used].iter().zip(&widths).filter(|(_, width)| **width > 0).map(|((style, text), width)| {
                let text = one_line(text);
                format!("{style}{text}{style:#}{}", " ".repeat(width - text.width()))
            });
        format!("{indent}{}", cells.collect::<Vec<_>>().join("  ").trim_end())
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// Takes out the first cells that would leave the other columns no room. Returns for each row the line that then
/// goes above it.
fn lift_long_names(indent: &str, rows: &mut [Vec<(Style, String)>], room: usize) -> Vec<String> {
    let lift = |row: &mut Vec<(Style, String)>| match &mut row[..] {
        [(style, name), _, ..] if name.width() > room / 3 => {
            format!("{indent}{}\n", paint(*style, &one_line(&std::mem::replace(name, " ".into()))))
        }
        _ => String::new(),
    };
    rows.iter_mut().map(lift).collect()
}

/// As [`columns`], with a line for each row however narrow the terminal: the widest columns are cut to fit, but
/// not the first, which is there to be copied.
pub fn clipped_columns(indent: &str, rows: &[Vec<(Style, String)>]) -> String {
    let Some((room, _)) = terminal_size() else { return columns(indent, rows) };
    let mut rows = rows.to_vec();
    let names = lift_long_names(indent, &mut rows, room);
    let mut widths = widths(&rows);
    while indent.len() + taken(&widths) > room + 1 {
        let Some(widest) = widths.iter_mut().skip(1).max().filter(|widest| **widest > MIN_CLIP) else {
            break;
        };
        *widest -= 1;
    }
    let clip = |((style, text), &width): (&(Style, String), _)| {
        (*style, if text.width() > width { fit(text, width) } else { text.clone() })
    };
    let clipped = Vec::from_iter(rows.iter().map(|row| row.iter().zip(&widths).map(clip).collect()));
    let lines = columns(indent, &clipped);
    Vec::from_iter(names.into_iter().zip(lines.split('\n')).map(|(name, line)| name + line)).join("\n")
}

/// As [`columns`], with the last column wrapped to the terminal: beside the others if there is room, or else below.
pub fn wrapped_columns(indent: &str, rows: &[Vec<(Style, String)>]) -> String {
    let Some((width, _)) = terminal_size() else { return columns(indent, rows) };
    let mut rows = rows.to_vec();
    let names = lift_long_names(indent, &mut rows, width);
    let leading = rows.first().map_or(0, |row| row.len().saturating_sub(1));
    let beside = indent.len() + taken(&widths(&rows)[..leading]);
    let has_room = beside + MIN_WRAP < width;
    let margin = if has_room { beside } else { indent.len() + 4 };
    let room = width.saturating_sub(margin + 1).max(1);
    let options = textwrap::Options::new(room).word_splitter(textwrap::WordSplitter::NoHyphenation);
    let heads = columns(indent, &Vec::from_iter(rows.iter().map(|row| row[..leading].to_vec())));
    let lines = heads.split('\n').zip(&rows).map(|(head, row)| {
        let (style, text) = (row[leading].0, one_line(&row[leading].1));
        // What to do follows a semicolon, and reads best from the start of a line.
        let text = if text.width() > room { text.replacen("; ", ";\n", 1) } else { text };
        let pieces = Vec::from_iter(textwrap::wrap(&text, &options).iter().map(|piece| paint(style, piece)));
        let next_line = format!("\n{:margin$}", "");
        let gap =
            if has_room { " ".repeat(margin.saturating_sub(clean(head).width())) } else { next_line.clone() };
        if text.is_empty() { head.to_owned() } else { format!("{head}{gap}{}", pieces.join(&next_line)) }
    });
    Vec::from_iter(names.into_iter().zip(lines).map(|(name, line)| name + &line)).join("\n")
}

/// Names beside their values, a line for each line of a value. Those that have none are left out.
pub fn facts<const N: usize>(facts: [(&str, String); N]) -> String {
    let mut rows = Vec::new();
    for (name, value) in facts {
        let names = iter::once(name).chain(iter::repeat(""));
        rows.extend(
            names.zip(value.lines()).map(|(name, line)| vec![(DIM, name.into()), (PLAIN, line.into())]),
        );
    }
    columns("", &rows)
}

/// `body`, which has been cleaned or painted, below an empty line and a heading.
pub fn section(heading: &str, body: &str) -> String {
    format!("\n{}\n{body}", paint(BOLD, heading))
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// The time from `start` to `end`, or else to the present.
pub fn took(start: Timestamp, end: Option<Timestamp>) -> String {
    let span = end.unwrap_or_else(Timestamp::now).duration_since(start);
    match span.as_secs().max(0) {
        0..10 => format!("{:.1}s", span.as_secs_f64().max(0.0)),
        seconds @ 10..60 => format!("{seconds}s"),
        seconds @ 60..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
    }
}

pub fn dollars(cost: f64) -> String {
    if cost > 0.0 && cost < 0.1 { format!("${cost:.4}") } else { format!("${cost:.2}") }
}

/// Tokens and cost. What was not reported is said to be unknown.
pub fn usage(usage: &Usage) -> String {
    let tokens = |tokens: Option<u64>| match tokens {
        None => "?".to_owned(),
        Some(tokens @ ..10_000) => tokens.to_string(),
        Some(tokens @ ..1_000_000) => format!("{:.0}k", tokens as f64 / 1e3),
        Some(tokens) => format!("{:.1}M", tokens as f64 / 1e6),
    };
    let cost = match (usage.spent.cost, usage.runs_of_unknown_cost) {
        (None, _) => "cost unknown".to_owned(),
        (Some(cost), 0) => dollars(cost),
        (Some(cost), unknown) => {
            format!("{} and {} of unknown cost", dollars(cost), count(unknown as usize, "run"))
        }
    };
    match (usage.spent.input, usage.spent.output) {
        (None, None) => cost,
        (input, output) => format!("{} tokens in, {} out, {cost}", tokens(input), tokens(output)),
    }
}
