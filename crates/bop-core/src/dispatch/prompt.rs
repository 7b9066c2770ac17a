//! What an agent is told.

use std::io::Write;
use std::path::Path;

use anyhow::Result;

use super::route::Route;
use crate::board::card::{Card, MAX_RESULT_BYTES, MAX_SPEC_BYTES};
use crate::board::{backlog, memory};
use crate::disk::{self, KIB};
use crate::factory::Factory;
use crate::repo::git::Git;

/// A larger change is left for the reviewer to read with its own tools.
const MAX_INLINE_DIFF: u64 = 32 * KIB;

/// In the card's `logs/`: the prompt as sent, and the job's changes for a reviewer.
pub const FILE: &str = "prompt.md";
const DIFF_FILE: &str = "changes.diff";

/// `output` is where the agent finds the card's `output/`.
pub fn write(
    factory: &Factory,
    git: &Git,
    card: &Card,
    route: &Route,
    provider: &str,
    output: &Path,
) -> Result<()> {
    if card.meta.reviews() {
        let file = format!("--output={}", card.logs().join(DIFF_FILE).display());
        let range = format!("{}...{}", route.target_tip, route.start);
        git.run(&["diff", "--no-ext-diff", "--no-textconv", "--no-color", &file, &range, "--"])?;
    }
    disk::write_unsynced(&card.logs().join(FILE), render(factory, card, provider, output)?)
}

/// For a fault that shows only once the prompt has been written.
pub fn add_broken_setup(card: &Card, reason: &str) -> Result<()> {
    let text = format!(
        "Set-up works without this job's changes, and with them {reason}\n\nThe job cannot land until that is put right."
    );
    Ok(writeln!(disk::append_to(&card.logs().join(FILE))?, "\n{}", section("Set-up fails", &text))?)
}

fn render(factory: &Factory, card: &Card, provider: &str, output: &Path) -> Result<String> {
    let (board, meta) = (&factory.board, &card.meta);
    let (refined, prior, findings) =
        (input(card, "spec.md")?, input(card, "prior.md")?, input(card, "findings.md")?);
    let task = Some(card.task(&board.template_specs()?)?)
        .filter(|task| !task.is_empty())
        .map_or_else(|| card.spec(), Ok)?;
    let spec = paragraphs([task, section("The spec that was written for it", &refined)]);
    let checks = factory.settings.config.checks([meta]);
    let criteria = checks.iter().map(|check| format!("- `{check}`")).collect::<Vec<_>>().join("\n");
    let (context, instructions, memory) =
        (board.system_context()?, board.stage_instructions(meta.stage())?, memory::recall(board)?);
    let (glyph, number, count) =
        (meta.glyph.clone().unwrap_or_default(), meta.stage_index() + 1, meta.chain().len());
    let reviews = meta.reviews();

    let body = match disk::read_text(&card.dir.join("prompt.md"), MAX_SPEC_BYTES)?
        .filter(|layout| !layout.trim().is_empty())
    {
        Some(layout) => substitute(
            &layout,
            &[
                ("system_context", context.trim()),
                ("stage_instructions", instructions.trim()),
                ("stage", meta.stage()),
                ("stage_index", &number.to_string()),
                ("stage_count", &count.to_string()),
                ("id", &card.id),
                ("glyph", &glyph),
                ("provider", provider),
                ("worktree_branch", &card.branch()),
                ("spec", &spec),
                ("plan", &input(card, "plan.md")?),
                ("prior_stage_output", &prior),
                ("acceptance_criteria", &criteria),
                ("memory", &memory),
            ],
        ),
        None => paragraphs([
            context,
            instructions,
            format!(
                "Card {}, stage {number} of {count}: {}",
                format!("{} {glyph}", card.id).trim_end(),
                meta.stage()
            ),
            section("Task", &spec),
            section(
                "Result of the previous stage",
                if prior == refined || findings.contains(&prior) { "" } else { &prior },
            ),
            section("Checks that must pass", &criteria),
            section("Notes from earlier jobs", &memory),
            if reviews { String::new() } else { extras(card, output) },
        ]),
    };
    let charge = if reviews { review(factory, card)? } else { conflicts(factory, card) };
    Ok(paragraphs([body, rework(&findings), charge]) + "\n")
}

fn input(card: &Card, name: &str) -> Result<String> {
    let text = disk::read_tail(&card.input().join(name), 0, 2 * MAX_RESULT_BYTES)?;
    Ok(text.unwrap_or_default().trim().to_owned())
}

fn rework(findings: &str) -> String {
    let text = format!(
        "The branch holds an earlier attempt. Put this right, then describe the whole change in your reply.\n\n{findings}"
    );
    section("Why the work was sent back", if findings.is_empty() { "" } else { &text })
}

fn conflicts(factory: &Factory, card: &Card) -> String {
    let files: String = card.meta.conflicts.iter().map(|file| format!("\n- {file}")).collect();
    let text = format!(
        "{} was merged in, and these files conflict. Keep what both sides meant, and leave no conflict markers.{files}",
        factory.repo.target
    );
    section("Merge conflicts to resolve", if files.is_empty() { "" } else { &text })
}

fn extras(card: &Card, output: &Path) -> String {
    let deal = format!(
        " For work that belongs in separate jobs, write `cards.yaml` there: a list of `id` and `description`, with `depends_on: [{}]` if they build on your change.",
        card.job()
    );
    let deal = if backlog::may_deal(&card.meta) { deal.as_str() } else { "" };
    format!(
        "If you learn something that later jobs here need, write it in a sentence or two to `memory.md` in {}.{deal}",
        output.display()
    )
}

fn review(factory: &Factory, card: &Card) -> Result<String> {
    let path = card.logs().join(DIFF_FILE);
    let how = format!("See the job's changes with `git diff {}...HEAD`.", factory.repo.target);
    let changes = match disk::size(&path)? {
        0 => format!("{how} There are none, so review the code as it stands."),
        1..=MAX_INLINE_DIFF => format!(
            "{how} They are:\n\n`````diff\n{}`````",
            disk::read_tail(&path, 0, MAX_INLINE_DIFF)?.unwrap_or_default()
        ),
        _ => how,
    };
    let verdict = "Your own edits are discarded. End your reply with a line that says only `VERDICT: PASS` or `VERDICT: FAIL`.";
    Ok(section("Review", &format!("{changes}\n\n{verdict}")))
}

fn section(heading: &str, text: &str) -> String {
    if text.is_empty() { String::new() } else { format!("## {heading}\n\n{text}") }
}

fn paragraphs<const N: usize>(parts: [String; N]) -> String {
    parts.iter().map(|part| part.trim()).filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n\n")
}

/// Replaces each `{{name}}` in one pass. A template engine would trip over the shell and the code in a layout.
fn substitute(layout: &str, variables: &[(&str, &str)]) -> String {
    let (mut rendered, mut rest) = (String::new(), layout);
    while let Some(open) = rest.find("{{") {
        rendered += &rest[..open];
        let inside = rest[open + 2..].trim_start_matches(' ');
        let known = variables.iter().find_map(|(name, value)| {
            Some((*value, inside.strip_prefix(name)?.trim_start_matches(' ').strip_prefix("}}")?))
        });
        let (text, after) = known.unwrap_or(("{", &rest[open + 1..]));
        rendered += text;
        rest = after;
    }
    rendered + rest
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::substitute;

    proptest! {
        #![proptest_config(crate::seeded(500))]

        #[test]
        fn only_known_names_in_the_layout_are_replaced(before in r"[{} é$#x]{0,8}", after in r"[{} é$#x]{0,8}", spec in r"(\{\{plan\}\}|[{}a-z ]){0,6}") {
            let variables = [("spec", spec.as_str()), ("spec_name", "no"), ("plan", "the plan")];
            let rendered = substitute(&format!("{before}{{{{spec}}}}{after}{{{{ plan }}}}"), &variables);
            prop_assert_eq!(rendered, format!("{before}{spec}{after}the plan"));
        }
    }
}
