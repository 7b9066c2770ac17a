use anstyle::Style;
use anyhow::{Context, Result};
use bop_core::board::index::Index;
use bop_core::disk;
use serde_json::json;
use unicode_width::UnicodeWidthStr;

use crate::ui::{self, BLUE, BOLD, CYAN, DIM, GREEN, MAGENTA, PLAIN, RED, fit, paint};
use crate::views::timeline::{self, Kind, Timeline, cells};
use crate::{App, web};

const DEFAULT_WIDTH: usize = 100;
const MIN_WIDTH: u16 = 20;
const BREAK: (Style, char) = (DIM, '┊');

/// In the order of [`Kind`]. Each has a character of its own, so that the chart reads without colour.
const MARKS: [((Style, char), &str); 6] = [
    ((DIM, '·'), "waiting"),
    ((CYAN, '░'), "other stages"),
    ((BLUE, '█'), "implement"),
    ((MAGENTA, '▒'), "qa"),
    ((GREEN, '═'), "gate"),
    ((RED, '╳'), "failed"),
];

/// Draw a timeline of runs, waits and time at the gate
#[derive(clap::Args)]
pub struct Args {
    /// The width in columns [default: the terminal's]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u16).range(i64::from(MIN_WIDTH)..))]
    width: Option<u16>,
    /// How many of the most recent jobs to draw
    #[arg(short = 'n', long, value_name = "N", default_value_t = timeline::RECENT_JOBS)]
    last: usize,
    /// Write a page that needs no other file to .cards/bop-gantt.html
    #[arg(long)]
    html: bool,
    /// Write the page and open it
    #[arg(short, long)]
    open: bool,
}

impl Args {
    pub fn run(self, app: &App) -> Result<()> {
        let board = app.board()?;
        let timeline = Timeline::read(&Index::read(&board)?, self.last)?;
        if self.html || self.open {
            let path = board.dir().join("bop-gantt.html");
            disk::write_unsynced(&path, web::Site::file(&board).timeline(&timeline)?)?;
            app.report(json!({ "path": path }), path.to_string_lossy())?;
            let opened = if self.open { open::that_detached(&path) } else { Ok(()) };
            return opened.context("no browser could be started; open the page yourself");
        }
        let width = self.width.map(usize::from).or(ui::terminal_size().map(|(width, _)| width));
        match () {
            _ if app.json => ui::json(&timeline),
            _ if timeline.jobs.is_empty() => ui::say("Nothing has run yet."),
            _ => ui::say(draw(&timeline, width.unwrap_or(DEFAULT_WIDTH).max(MIN_WIDTH.into())).join("\n")),
        }
    }
}

fn draw(timeline: &Timeline, width: usize) -> Vec<String> {
    let glyph_width = if timeline.jobs.iter().any(|lane| lane.glyph.is_some()) { 3 } else { 0 };
    let longest = timeline.jobs.iter().map(|lane| lane.id.width()).max().unwrap_or(0);
    let name_width = (glyph_width + longest.max("agents".len())).min(width / 3).min(36);
    let note_width = if width < 60 { 0 } else { " running 10m00s".len() + 1 };
    let chart = width - name_width - note_width - 1;
    let row = |name: String, bar: &str, note: String| format!("{name} {bar}{note}");

    let (mut axis, label_width) = (String::new(), timeline.label(0.0).width() + 1);
    let step = label_width.max(10) + 6;
    for cell in (0..chart).step_by(step).filter(|cell| cell + label_width <= chart) {
        axis += &fit(&format!("╷{}", timeline.label(cell as f64 / chart as f64)), step);
    }
    let mut lines = vec![
        paint(BOLD, fit(&timeline.summary(), width).trim_end()),
        String::new(),
        row(fit("", name_width), &paint(DIM, axis.trim_end()), String::new()),
    ];
    for lane in &timeline.jobs {
        let mut bar = vec![(PLAIN, ' '); chart];
        timeline.breaks.iter().for_each(|&place| bar[cells(place, place, chart)].fill(BREAK));
        // A run that would hide the one before it moves on by a cell or two.
        let mut free = 0;
        for span in lane.spans.iter().filter(|span| span.kind != Kind::Wait || span.from < span.to) {
            let (own, is_run) = (cells(span.from, span.to, chart), span.kind != Kind::Wait);
            let first = own.start.max(free).min(if is_run { chart.min(own.start + 3) - 1 } else { chart });
            bar[first..own.end.max(first + usize::from(is_run))].fill(MARKS[span.kind as usize].0);
            free = if is_run { first + 1 } else { free };
        }
        let stretch =
            |same: &[(Style, char)]| paint(same[0].0, &String::from_iter(same.iter().map(|cell| cell.1)));
        let name = fit(lane.glyph.as_deref().unwrap_or_default(), glyph_width) + &lane.id;
        let note = fit(&format!("  {:7} {:>6}", lane.state, lane.took), note_width);
        let bar: String = bar.chunk_by(PartialEq::eq).map(stretch).collect();
        lines.push(row(fit(&name, name_width), &bar, paint(ui::style_of(lane.state), &note)));
    }
    let levels = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let load: String = timeline
        .load(chart)
        .iter()
        .map(|agents| levels[(agents * 8).div_ceil(timeline.peak.max(1))])
        .collect();
    let name = fit(&format!("{:glyph_width$}agents", ""), name_width);
    lines.extend([row(paint(DIM, &name), &paint(DIM, &load), String::new()), String::new()]);

    let mut used = width;
    for ((style, mark), name) in
        MARKS.into_iter().chain(timeline.breaks.first().map(|_| (BREAK, "idle, left out")))
    {
        let key_width = name.len() + 4;
        used += key_width;
        if used > width {
            lines.push(String::new());
            used = key_width;
        }
        *lines.last_mut().expect("one was added") +=
            &format!("{} {}  ", paint(style, &mark.to_string()), paint(DIM, name));
    }
    lines
}
