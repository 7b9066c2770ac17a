//! A card drawn as a playing card. The font is built in, so the picture is the same on every machine.

use std::sync::LazyLock;

use anyhow::{Context, Result};
use bop_core::board::card::Card;
use bop_core::board::{State, job};
use bop_core::format::glyph::Glyph;
use minijinja::{Environment, context};
use resvg::tiny_skia::{Pixmap, Transform};
use resvg::usvg::{self, FontdbResolver, fontdb};
use skrifa::instance::{LocationRef, Size};
use skrifa::{FontRef, MetadataProvider};

const FONT_FILE: &[u8] = include_bytes!("../../font/Inter-SemiBold.otf");
static FONT: LazyLock<FontRef> = LazyLock::new(|| FontRef::new(FONT_FILE).expect("the font is valid"));

/// More stages than this share the segments of the progress bar.
const MAX_SEGMENTS: usize = 8;

/// The room for a piece of text, in pixels.
struct TextBox {
    font_size: f32,
    width: f32,
    lines: usize,
}

const TITLE: TextBox = TextBox { font_size: 30.0, width: 320.0, lines: 3 };
const STAGE: TextBox = TextBox { font_size: 23.0, width: 230.0, lines: 1 };
const ID: TextBox = TextBox { font_size: 17.0, width: 230.0, lines: 1 };

impl TextBox {
    fn holds(&self, line: &str) -> bool {
        let metrics = FONT.glyph_metrics(Size::new(self.font_size), LocationRef::default());
        let advances = line.chars().filter_map(|c| metrics.advance_width(FONT.charmap().map(c)?));
        advances.sum::<f32>() <= self.width
    }

    /// What fits of `text`, without the characters that the font lacks.
    fn wrap(&self, text: &str) -> Vec<String> {
        let text = String::from_iter(text.chars().take(200).filter(|&c| can_draw(c)));
        let (mut rest, mut lines) = (text.trim(), Vec::new());
        while !self.holds(rest) {
            let ellipsis = if lines.len() + 1 == self.lines { "…" } else { "" };
            let ends = rest.char_indices().map(|(end, _)| end);
            let end = ends.take_while(|&end| self.holds(&format!("{}{ellipsis}", &rest[..end]))).last();
            let end = end.expect("nothing always fits");
            if !ellipsis.is_empty() {
                lines.push(format!("{}{ellipsis}", rest[..end].trim_end()));
                return lines;
            }
            let gap = rest[..end].rfind([' ', '-', '/']).filter(|_| !rest[end..].starts_with(' '));
            let (line, more) = rest.split_at(gap.map_or(end, |gap| gap + 1));
            lines.push(line.trim_end().to_owned());
            rest = more.trim_start();
        }
        lines.push(rest.to_owned());
        lines
    }
}

fn can_draw(character: char) -> bool {
    !character.is_control() && FONT.charmap().map(character).is_some()
}

pub fn svg(card: &Card) -> Result<String> {
    let meta = &card.meta;
    let glyph = meta.glyph.as_deref().and_then(Glyph::leading);
    // Half a title would mislead, so one in another script gives way to the id.
    let title =
        Some(job::title(card)).filter(|title| title.chars().all(|c| can_draw(c) || !c.is_alphabetic()));
    let (done, tasks) = (meta.subtasks.iter().filter(|task| task.done).count(), meta.subtasks.len());
    let (filled, progress) = match meta.progress.map(|percent| percent.clamp(0.0, 100.0)) {
        _ if matches!(card.state, State::Done | State::Merged) => (1.0, String::new()),
        Some(percent) => (percent / 100.0, format!(" {percent:.0}%")),
        None if tasks > 0 => (done as f64 / tasks as f64, format!(" {done}/{tasks}")),
        None => (0.0, String::new()),
    };
    let stages = meta.chain().len();
    let values = context! {
        state => card.state.name(),
        stage => meta.stage(),
        rank => glyph.and_then(Glyph::rank).map_or("", |(name, _)| name),
        suit => glyph.and_then(Glyph::suit),
        is_joker => glyph.is_some_and(Glyph::is_joker),
        is_face_down => meta.poker_round.is_some(),
        title => TITLE.wrap(title.as_ref().unwrap_or(&card.id)),
        title_size => TITLE.font_size,
        caption => STAGE.wrap(&format!("{}{progress}", meta.stage())).concat(),
        stage_size => STAGE.font_size,
        id => ID.wrap(&card.id).concat(),
        id_size => ID.font_size,
        stages => stages.min(MAX_SEGMENTS),
        at => meta.stage_index() * stages.min(MAX_SEGMENTS) / stages,
        filled,
    };
    // The name's ending is what has the values escaped.
    Ok(Environment::new().render_named_str("thumbnail.xml", include_str!("thumbnail.svg"), values)?)
}

pub fn png(svg: &str) -> Result<Vec<u8>> {
    let font = FontdbResolver::new(|| {
        let mut fonts = fontdb::Database::new();
        fonts.load_font_data(FONT_FILE.into());
        fonts
    });
    let resolvers = usvg::Resolvers { font: &font, ..Default::default() };
    let tree = usvg::Tree::from_str(svg, &Default::default(), &resolvers)?;
    let size = tree.size().to_int_size();
    let mut picture = Pixmap::new(size.width(), size.height()).context("the picture is empty")?;
    resvg::render(&tree, Transform::identity(), &mut picture.as_mut());
    Ok(picture.encode_png()?)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_title_breaks_between_words() {
        assert_eq!(TITLE.wrap("Accept + in email addresses 🎉"), ["Accept + in email", "addresses"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn any_text_stays_in_its_box_and_says_when_it_is_cut(text in "[Wiж /é\u{0}\t漢-]{0,90}") {
            let lines = TITLE.wrap(&text);
            prop_assert!(lines.len() <= TITLE.lines && lines.iter().all(|line| TITLE.holds(line)));
            let ink = |text: &str| String::from_iter(text.chars().filter(|&c| can_draw(c) && c != ' '));
            let (shown, whole) = (ink(&lines.concat()), ink(&text));
            prop_assert!(shown.strip_suffix('…').map_or(shown == whole, |start| whole.starts_with(start)));
        }
    }
}
