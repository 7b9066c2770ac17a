use anyhow::Result;
use bop_core::board::State;
use bop_core::board::journal::Usage;
use bop_core::format::meta::{Run, Subtask};
use bop_core::format::shorten;
use bop_core::format::text::exposed;
use bop_core::repo::git::short;

use crate::ui::{self, BOLD, DIM, PLAIN, YELLOW, paint};
use crate::views::inspection::Inspection;
use crate::{App, print, web};

/// Show a job: its state, runs, spec, result and the end of its logs
#[derive(clap::Args)]
pub struct Args {
    /// A job's id shows its newest card. The id of a later card shows that card
    id: String,
    /// Print a page that needs no other file, with the diff too
    #[arg(long, conflicts_with = "json")]
    html: bool,
}

impl Args {
    pub fn run(self, app: &App) -> Result<()> {
        let board = app.board()?;
        if self.html {
            return ui::say(web::Site::file(&board).card(&self.id)?);
        }
        let inspection = Inspection::read(&board, &self.id)?;
        if app.json { ui::json(&inspection) } else { show(&inspection) }
    }
}

fn show(job: &Inspection) -> Result<()> {
    let (row, meta) = (&job.row, &job.card.meta);
    let name = row.glyph.as_ref().map_or(row.job.clone(), |glyph| format!("{glyph} {}", row.job));
    let state = (ui::style_of(row.state), row.state.to_string());
    ui::say(ui::columns("", &[vec![(BOLD, name), state, (PLAIN, row.title.clone())]]))?;
    if let Some(reason) = &row.reason {
        ui::say(paint(if row.needs_user { YELLOW } else { DIM }, reason))?;
    }
    let stage = |stage: &str| if stage == row.stage { format!("[{stage}]") } else { stage.to_owned() };
    let subtask = |task: &Subtask| format!("[{}] {}", if task.done { "x" } else { " " }, task.title);
    let estimates = meta.estimates.iter().map(|(name, glyph)| format!("{name} {glyph}"));
    let reworks = (meta.reworks > 0).then(|| format!("{} of {}", meta.reworks, meta.max_reworks));
    let facts = [
        ("stages", Vec::from_iter(meta.chain().into_iter().map(stage)).join(" → ")),
        ("team", row.team.clone().unwrap_or_default()),
        ("labels", row.labels.join(", ")),
        ("subtasks", Vec::from_iter(meta.subtasks.iter().map(subtask)).join(", ")),
        ("progress", meta.progress.map(|percent| format!("{percent:.0}%")).unwrap_or_default()),
        ("estimates", Vec::from_iter(estimates).join(", ")),
        ("after", meta.depends_on.join(", ")),
        ("checks", Vec::from_iter(meta.acceptance_criteria.iter().map(|check| exposed(check))).join("\n")),
        ("flaky", meta.flaky_checks.join("; ")),
        ("reworks", reworks.unwrap_or_default()),
        ("dealt", meta.dealt.join(", ")),
        ("branch", if row.state == State::Merged { String::new() } else { job.card.branch() }),
        ("landed", meta.landed_commit.as_deref().map(short).unwrap_or_default().to_owned()),
        ("used", if job.usage.runs > 0 { ui::usage(&job.usage) } else { String::new() }),
        ("folder", job.path.display().to_string()),
    ];
    ui::say(format!("\n{}", ui::facts(facts)))?;

    let section = |heading: &str, text: String| match text.is_empty() {
        true => Ok(()),
        false => ui::say(ui::section(heading, &format!("  {}", text.replace('\n', "\n  ")))),
    };
    if !job.runs.is_empty() {
        let runs = job.runs.iter().map(run_line).collect::<Result<Vec<_>>>()?;
        ui::say(ui::section("Runs", &ui::clipped_columns("  ", &runs)))?;
    }
    let spec = Some(job.spec.as_str()).filter(|spec| !spec.trim().is_empty()).or(meta.description.as_deref());
    for (heading, text) in [("Spec", spec), ("Result", job.result.as_deref())] {
        section(heading, ui::clean(&shorten(text.unwrap_or_default().trim(), 8000)))?;
    }
    for end in &job.log_ends {
        section(
            &format!("End of {}", end.file),
            Vec::from_iter(end.notes.iter().map(print::note)).join("\n"),
        )?;
    }
    Ok(())
}

fn run_line(run: &Run) -> Result<Vec<(anstyle::Style, String)>> {
    Ok(vec![
        (PLAIN, run.stage.clone()),
        (PLAIN, run.model.as_ref().map_or(run.provider.clone(), |model| format!("{} {model}", run.provider))),
        (PLAIN, serde_json::to_value(run.outcome)?.as_str().unwrap_or("running").replace('_', " ")),
        (DIM, run.started_at.map(|started| ui::took(started, run.ended_at)).unwrap_or_default()),
        (DIM, run.outcome.map(|_| ui::usage(&Usage::of([run]))).unwrap_or_default()),
        (YELLOW, shorten(run.reason.as_deref().unwrap_or_default(), 100)),
    ])
}
