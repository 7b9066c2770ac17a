//! Jobs' runs, waits and turns at the gate, laid out on an axis from 0 to 1. The terminal and the page draw it.

use anyhow::Result;
use bop_core::board::State;
use bop_core::board::card::Card;
use bop_core::board::index::Index;
use bop_core::format;
use bop_core::format::meta::{Outcome, Run};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use super::overview;
use crate::ui;

pub const RECENT_JOBS: usize = 40;

#[derive(Serialize)]
pub struct Timeline {
    pub jobs: Vec<Lane>,
    /// Whether there are earlier jobs.
    pub has_more: bool,
    /// The most agents that ran at once.
    pub peak: usize,
    /// Where a long stretch in which nothing ran was left out.
    pub breaks: Vec<f64>,
    /// The axis is straight between these pairs of a time, in seconds, and a place.
    #[serde(skip)]
    knots: Vec<(f64, f64)>,
}

#[derive(Serialize)]
pub struct Lane {
    pub id: String,
    pub glyph: Option<String>,
    pub state: State,
    pub spans: Vec<Span>,
    /// From its first run's start to its last one's end.
    pub took: String,
}

#[derive(Clone, Serialize)]
pub struct Span {
    pub kind: Kind,
    pub stage: String,
    pub provider: String,
    pub outcome: Option<Outcome>,
    pub started_at: Timestamp,
    /// The present, for what still goes on.
    pub ended_at: Timestamp,
    pub from: f64,
    pub to: f64,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Wait,
    Other,
    Implement,
    Qa,
    Gate,
    Failed,
}

fn seconds(time: Timestamp) -> f64 {
    time.as_duration().as_secs_f64()
}

fn local(seconds: f64, form: &str) -> String {
    let time = Timestamp::from_duration(SignedDuration::from_secs_f64(seconds)).unwrap_or_default();
    time.to_zoned_datetime(TimeZone::system()).strftime(form).to_string()
}

/// Reads `y` off the straight lines between `points`, which rise in `x`.
fn interpolate(points: impl Iterator<Item = (f64, f64)>, x: f64) -> f64 {
    let mut last = None;
    for (x1, y1) in points {
        match last.replace((x1, y1)) {
            Some((x0, y0)) if x < x1 => return y0 + (y1 - y0) * (x - x0) / (x1 - x0),
            None if x < x1 => return y1,
            _ => {}
        }
    }
    last.map_or(0.0, |(_, y)| y)
}

impl Span {
    fn new(kind: Kind, run: &Run, started_at: Timestamp, ended_at: Timestamp) -> Self {
        let (stage, provider, ended_at) = (run.stage.clone(), run.provider.clone(), ended_at.max(started_at));
        Self { kind, stage, provider, outcome: run.outcome, started_at, ended_at, from: 0.0, to: 0.0 }
    }

    pub fn is_agent(&self) -> bool {
        self.kind != Kind::Wait && self.stage != "gate"
    }
}

impl Lane {
    /// `None` for a job that has not run.
    fn of(cards: &[Card], now: Timestamp) -> Option<Self> {
        let last = cards.last()?;
        let mut runs = Vec::new();
        for card in cards {
            runs.extend(card.meta.runs.iter().chain(&card.meta.gate_runs).filter_map(|run| {
                let kind = match run.stage.as_str() {
                    _ if !matches!(run.outcome, None | Some(Outcome::Success | Outcome::Unknown)) => {
                        Kind::Failed
                    }
                    "implement" => Kind::Implement,
                    "qa" => Kind::Qa,
                    "gate" => Kind::Gate,
                    _ => Kind::Other,
                };
                let goes_on = card.state == State::Running && run.outcome.is_none();
                let ended = run.ended_at.or(goes_on.then_some(now)).or(run.started_at);
                Some(Span::new(kind, run, run.started_at?, ended?))
            }));
        }
        runs.sort_by_key(|span| span.started_at);
        let took = ui::took(runs.first()?.started_at, Some(runs.last()?.ended_at));
        let (mut spans, mut free) = (Vec::new(), cards[0].meta.created.unwrap_or(Timestamp::MAX));
        let wait = |from, to| (from < to).then(|| Span::new(Kind::Wait, &Run::default(), from, to));
        for run in runs {
            spans.extend(wait(std::mem::replace(&mut free, run.ended_at), run.started_at));
            spans.push(run);
        }
        spans.extend(wait(free, now).filter(|_| matches!(last.state, State::Pending | State::Done)));
        let (id, glyph) = (last.job().to_owned(), last.meta.glyph.clone());
        Some(Self { id, glyph, state: last.state, spans, took })
    }

    fn runs(&self) -> impl DoubleEndedIterator<Item = &Span> {
        self.spans.iter().filter(|span| span.kind != Kind::Wait)
    }
}

impl Timeline {
    /// The `limit` jobs that ran last.
    pub fn read(index: &Index, limit: usize) -> Result<Self> {
        let now = format::now();
        let mut jobs = overview::merged_jobs(&index.board, limit.saturating_add(1))?;
        for card in
            overview::live_jobs(index).filter(|card| !card.meta.runs.is_empty() || card.job() != card.id)
        {
            jobs.push(overview::job_of(&index.board, card.clone())?);
        }
        Ok(Self::of(jobs.iter().filter_map(|cards| Lane::of(cards, now)).collect(), limit))
    }

    fn of(mut jobs: Vec<Lane>, limit: usize) -> Self {
        jobs.sort_by_key(|lane| std::cmp::Reverse(lane.runs().next_back().map(|run| run.ended_at)));
        let has_more = jobs.len() > limit;
        jobs.truncate(limit);
        jobs.sort_by_key(|lane| lane.runs().next().map(|run| run.started_at));

        let mut runs =
            Vec::from_iter(jobs.iter().flat_map(Lane::runs).map(|run| (run.started_at, run.ended_at)));
        runs.sort();
        let mut busy = Vec::<(f64, f64)>::new();
        for (start, end) in runs.into_iter().map(|(start, end)| (seconds(start), seconds(end))) {
            match busy.last_mut().filter(|last| start <= last.1) {
                Some(last) => last.1 = last.1.max(end),
                None => busy.push((start, end)),
            }
        }
        // Drawn to scale, one quiet weekend would press all the work into two slivers.
        let work = busy.iter().map(|(start, end)| end - start).sum::<f64>().max(0.001);
        let (mut knots, mut breaks, mut length) = (Vec::<(f64, f64)>::new(), Vec::new(), 0.0);
        for (start, end) in busy {
            let gap = knots.last().map_or(0.0, |(last, _)| start - last);
            let is_break = gap > work / 2.0;
            breaks.extend(is_break.then_some(length + work / 40.0));
            length += if is_break { work / 20.0 } else { gap };
            knots.extend([(start, length), (end, length + end - start)]);
            length += end - start;
        }
        knots
            .iter_mut()
            .map(|knot| &mut knot.1)
            .chain(&mut breaks)
            .for_each(|place| *place /= length.max(0.001));
        let place = |time| interpolate(knots.iter().copied(), seconds(time)).clamp(0.0, 1.0);
        for span in jobs.iter_mut().flat_map(|lane| &mut lane.spans) {
            span.from = place(span.started_at);
            span.to = place(span.ended_at);
        }
        let mut timeline = Self { jobs, has_more, peak: 0, breaks, knots };
        timeline.peak = timeline.load(1)[0];
        timeline
    }

    /// The most agents that ran at once, in each of `slots` equal parts of the axis.
    pub fn load(&self, slots: usize) -> Vec<usize> {
        let agents = self.jobs.iter().flat_map(|lane| &lane.spans).filter(|span| span.is_agent());
        // A run too short to have a length still ends after it starts.
        let mut steps =
            Vec::from_iter(agents.flat_map(|span| [(span.from, 1), (span.to.max(span.from + 1e-12), -1)]));
        steps.sort_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));
        let (mut load, mut running, mut last) = (vec![0; slots], 0usize, 0.0);
        for (place, step) in steps {
            load[cells(last, place, slots)].iter_mut().for_each(|most| *most = running.max(*most));
            (running, last) = (running.saturating_add_signed(step), place);
        }
        load
    }

    /// The local time at a place on the axis, as finely as its length calls for.
    pub fn label(&self, place: f64) -> String {
        let time = |place| interpolate(self.knots.iter().map(|&(time, place)| (place, time)), place);
        let form = match time(1.0) - time(0.0) {
            ..900.0 => "%H:%M:%S",
            900.0..72_000.0 => "%H:%M",
            _ => "%b %d %H:%M",
        };
        local(time(place), form)
    }

    pub fn summary(&self) -> String {
        let runs = self.jobs.iter().flat_map(|lane| &lane.spans).filter(|span| span.is_agent()).count();
        let day = local(self.knots.first().map_or(0.0, |knot| knot.0), "%b %d");
        let jobs =
            format!("{}{}", if self.has_more { "The last " } else { "" }, ui::count(self.jobs.len(), "job"));
        format!("{jobs}, {} since {day}, up to {} at once", ui::count(runs, "run"), self.peak)
    }
}

/// The cells, of `width`, that a stretch of the axis touches. It is never less than one.
pub fn cells(from: f64, to: f64, width: usize) -> std::ops::Range<usize> {
    let first = ((from * width as f64) as usize).min(width - 1);
    first..((to * width as f64).round() as usize).clamp(first + 1, width)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn the_axis_keeps_the_order_of_times_and_the_peak_is_the_true_overlap(
            runs in prop::collection::vec((prop_oneof![0..50i64, 0..1_000_000i64], 1..40i64), 1..12),
        ) {
            let time = |second| Timestamp::from_second(second).unwrap();
            let lane = |&(start, length): &(i64, i64)| {
                let spans = vec![Span::new(Kind::Other, &Run::default(), time(start), time(start + length))];
                Lane { id: String::new(), glyph: None, state: State::Merged, spans, took: String::new() }
            };
            let timeline = Timeline::of(runs.iter().map(lane).collect(), usize::MAX);
            let at = |second| runs.iter().filter(|(start, length)| (*start..start + length).contains(&second)).count();
            prop_assert_eq!(Some(timeline.peak), runs.iter().map(|run| at(run.0)).max());
            let spans = timeline.jobs.iter().flat_map(|lane| &lane.spans);
            let ends = Vec::from_iter(spans.flat_map(|span| [(span.started_at, span.from), (span.ended_at, span.to)]));
            for (a, b) in ends.iter().flat_map(|a| ends.iter().map(move |b| (a, b))) {
                prop_assert_eq!(a.0 < b.0, a.1 < b.1);
            }
            // Work takes up a good part of the axis, however far apart the runs are.
            prop_assert!(timeline.load(1000).iter().filter(|&&agents| agents > 0).count() > 140);
        }
    }
}
