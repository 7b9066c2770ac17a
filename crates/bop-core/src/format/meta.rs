//! `meta.json`: all that is known of a card, apart from its state.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use indexmap::IndexMap;
use jiff::{Timestamp, civil, tz::TimeZone};
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde::de::{self, DeserializeOwned};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Value, json};

use super::glyph::Glyph;
use super::report::{REVIEW_STAGE, Report};
use super::{VERSION, check_version, names, patch};

pub const MAX_BYTES: u64 = crate::disk::MIB;
const MAX_STAGES: usize = 100;

/// The stage that writes the code, and the one that a card without a stage is in.
pub const IMPLEMENT_STAGE: &str = "implement";

/// Every field is optional. `docs/format.md` says what each means.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(title = "meta.json, in version 1 of the board format")]
pub struct Meta {
    #[schemars(range(max = VERSION))]
    pub format_version: Option<u64>,
    pub id: Option<String>,
    #[serde(deserialize_with = "typed_time")]
    #[schemars(with = "String")]
    pub created: Option<Timestamp>,
    pub title: Option<String>,
    pub description: Option<String>,
    /// A digest of the description, if `spec.md` began as a copy of it. Edits to that then replace it.
    pub spec_from: Option<String>,
    pub glyph: Option<String>,
    pub token: Option<String>,
    pub priority: Option<i64>,
    pub labels: Vec<Label>,
    pub subtasks: Vec<Subtask>,
    pub progress: Option<f64>,
    pub estimates: IndexMap<String, String>,
    pub poker_round: Option<String>,

    pub stage: Option<String>,
    #[schemars(length(max = MAX_STAGES), extend("uniqueItems" = true))]
    pub stage_chain: Vec<String>,
    pub stage_models: BTreeMap<String, String>,
    pub stage_providers: BTreeMap<String, String>,
    pub stage_budgets: BTreeMap<String, u64>,
    pub stages: IndexMap<String, Stage>,
    pub provider_chain: Vec<String>,
    #[schemars(range(min = 1))]
    pub timeout_seconds: Option<u64>,
    pub depends_on: Vec<String>,
    pub max_reworks: u32,
    pub reworks: u32,

    pub worktree_branch: Option<String>,
    pub acceptance_criteria: Vec<String>,
    pub decision_required: bool,
    pub approved_commit: Option<String>,
    pub landed_commit: Option<String>,
    pub hold_reason: Option<String>,
    pub flaky_checks: Vec<String>,
    pub unchecked: bool,
    /// Whether the branch is the user's own work, which `bop land` brought to the gate.
    pub by_hand: bool,
    /// Whether the card came from an archive and has yet to be approved. Until then nothing of it runs.
    pub quarantined: bool,

    pub job: Option<String>,
    pub parent: Option<String>,
    pub next: Option<String>,
    /// Whether `next` has yet to be dealt, though this card is in `done/`.
    pub next_undealt: bool,
    /// A digest of this card's checks and hold as `next` got them, which shows if they are edited later.
    pub passed_on: Option<String>,
    pub dealt: Vec<String>,
    pub depth: u32,

    /// The commit of the target that the job's branch was last built on.
    pub base_commit: Option<String>,
    pub head_commit: Option<String>,
    pub summary: Option<String>,
    pub conflicts: Vec<String>,
    pub failure_reason: Option<String>,
    pub rejected: bool,
    pub retry_count: u32,
    pub deaths: u32,
    pub runs: Vec<Run>,
    /// The turns at the gate that decided something, in the form of runs.
    pub gate_runs: Vec<Run>,
    pub zellij_session: Option<String>,
    pub zellij_pane: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a name, or an object with a `name`")]
pub enum Label {
    Kinded { name: String, kind: Option<String> },
    Bare(String),
}

impl Label {
    pub fn name(&self) -> &str {
        let (Self::Kinded { name, .. } | Self::Bare(name)) = self;
        name
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Subtask {
    pub id: Option<Value>,
    pub title: String,
    pub done: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Stage {
    #[schemars(with = "Option<String>")]
    pub status: Option<StageStatus>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StageStatus {
    Pending,
    Running,
    Done,
    Blocked,
    Failed,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Run {
    pub run_id: String,
    pub stage: String,
    pub provider: String,
    pub model: Option<String>,
    #[serde(deserialize_with = "typed_time")]
    #[schemars(with = "String")]
    pub started_at: Option<Timestamp>,
    #[serde(deserialize_with = "typed_time")]
    #[schemars(with = "String")]
    pub ended_at: Option<Timestamp>,
    /// Absent while the run goes on.
    #[schemars(with = "String")]
    pub outcome: Option<Outcome>,
    pub reason: Option<String>,
    pub prompt_tokens: Option<u64>,
    pub completion_tokens: Option<u64>,
    pub cost_usd: Option<f64>,
    pub start_commit: Option<String>,
    pub end_commit: Option<String>,
}

impl Run {
    pub fn close(&mut self, outcome: Outcome, Report { model, spent, .. }: Report) {
        self.outcome = Some(outcome);
        self.ended_at = Some(super::now());
        self.model = model.or(self.model.take());
        self.prompt_tokens = spent.input;
        self.completion_tokens = spent.output;
        self.cost_usd = spent.cost;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Success,
    Failed,
    Timeout,
    Killed,
    RateLimited,
    /// Stopped through no fault of the card's, as by a shutdown or a full disk.
    Interrupted,
    /// The runner vanished.
    Died,
    #[serde(other)]
    Unknown,
}

/// RFC 3339, or what people type instead: a date, or a time with no zone, both taken as UTC.
fn typed_time<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Timestamp>, D::Error> {
    let Some(text) = Option::<String>::deserialize(deserializer)?.filter(|text| !text.is_empty()) else {
        return Ok(None);
    };
    let zoneless = |_| {
        text.trim()
            .parse::<civil::DateTime>()?
            .to_zoned_datetime(TimeZone::UTC)
            .map(|zoned| zoned.timestamp())
    };
    let time = text.trim().parse().or_else(zoneless);
    time.map(Some)
        .map_err(|_| de::Error::custom(format_args!("{text:?} is not a time such as 2026-03-01T09:30:00Z")))
}

/// Reads JSON with `null` as absent. An error names the line, or the field.
pub fn from_json<T: DeserializeOwned>(text: &str) -> Result<T> {
    Ok(serde_path_to_error::deserialize(plain_object(text)?)?)
}

fn plain_object(text: &str) -> Result<Value> {
    ensure!(!text.trim().is_empty(), "the file is empty; `{{}}` would do");
    let patch::Plain(value) = serde_json::from_str(text)?;
    ensure!(value.is_object(), "the file must hold a JSON object, as in `{{}}`");
    Ok(value)
}

/// Makes a schema say what [`from_json`] does: any key that may be absent may be `null`.
fn allow_null(schema: &mut Schema) {
    let required = schema.get("required").and_then(Value::as_array).cloned().unwrap_or_default();
    let add_null = |field: &mut Value| {
        if let Some(kind) = field.get_mut("type").filter(|kind| kind.is_string()) {
            *kind = json!([kind.take(), "null"]);
        }
    };
    schema.get_mut("additionalProperties").into_iter().for_each(add_null);
    let fields = schema.get_mut("properties").and_then(Value::as_object_mut).into_iter().flatten();
    fields.filter(|(name, _)| !required.contains(&json!(name))).for_each(|(_, field)| add_null(field));
}

impl Meta {
    /// The JSON Schema, which accepts whatever [`Self::parse`] does.
    pub fn schema() -> Schema {
        // These would give Rust's own types and empty values, which are no part of the format.
        let drop_hints = |schema: &mut Schema| {
            schema.remove("format");
            schema.remove("default");
        };
        SchemaSettings::draft2020_12()
            .with(|settings| settings.inline_subschemas = true)
            .with_transform(RecursiveTransform(allow_null))
            .with_transform(RecursiveTransform(drop_hints))
            .into_generator()
            .into_root_schema_for::<Self>()
    }

    pub fn parse(text: &str) -> Result<Self> {
        let value = plain_object(text)?;
        if let Some(version) = value.get("format_version") {
            check_version("card", version.as_u64().context("format_version: expected a whole number")?)?;
        }
        // Unknown fields are kept, but one of these that is misspelt would silently guard nothing.
        for (field, slips) in [("acceptance_criteria", 2), ("decision_required", 2), ("depends_on", 1)] {
            let plain = |key: &str| key.to_lowercase().replace(['_', '-', ' '], "");
            let is_near = |key: &&String| {
                key.len().abs_diff(field.len()) <= 2
                    && strsim::osa_distance(&plain(key), &plain(field)) <= slips
            };
            if let Some(key) = value
                .as_object()
                .filter(|fields| !fields.contains_key(field))
                .and_then(|fields| fields.keys().find(is_near))
            {
                anyhow::bail!("{key:?} is no field; it should be {field:?}");
            }
        }
        let meta: Self = serde_path_to_error::deserialize(value)?;
        meta.id.iter().chain(&meta.next).try_for_each(|id| names::check("id", id, names::MAX_CARD_ID))?;
        meta.stage
            .iter()
            .chain(&meta.stage_chain)
            .try_for_each(|stage| names::check("stage", stage, names::MAX_NAME))?;
        for (at, stage) in meta.stage_chain.iter().enumerate() {
            ensure!(!meta.stage_chain[..at].contains(stage), "stage_chain: {stage:?} comes twice");
            ensure!(at < MAX_STAGES, "stage_chain: more than {MAX_STAGES} stages");
        }
        ensure!(meta.timeout_seconds != Some(0), "timeout_seconds: must be 1 or more");
        Ok(meta)
    }

    /// `text`, which must parse, with the changes that make it `self`. All else stays as written.
    pub fn rewrite(&self, text: &str) -> Result<String> {
        let (before, after) = (serde_json::to_value(Self::parse(text)?)?, serde_json::to_value(self)?);
        let text = patch::apply(text, &before, &after)?;
        ensure!(text.len() as u64 <= MAX_BYTES, "meta.json would be larger than the limit of 1 MiB");
        Ok(text)
    }

    pub fn stage(&self) -> &str {
        self.stage.as_ref().or(self.stage_chain.first()).map_or(IMPLEMENT_STAGE, String::as_str)
    }

    /// The whole pipeline. A stage that `stage_chain` leaves out comes first, so that none is skipped.
    pub fn chain(&self) -> Vec<&str> {
        let stray = Some(self.stage()).filter(|stage| !self.stage_chain.iter().any(|known| known == stage));
        stray.into_iter().chain(self.stage_chain.iter().map(String::as_str)).collect()
    }

    pub fn reviews(&self) -> bool {
        self.stage() == REVIEW_STAGE
    }

    /// Whether the card says what follows it: another card, or failure.
    pub fn is_decided(&self) -> bool {
        self.next.is_some() || self.failure_reason.is_some()
    }

    /// The current stage's cap on output tokens.
    pub fn budget(&self) -> Option<u64> {
        self.stage_budgets.get(self.stage()).copied().filter(|&budget| budget > 0)
    }

    /// Where the current stage is in [`Self::chain`], from 0.
    pub fn stage_index(&self) -> usize {
        self.stage_chain.iter().position(|stage| stage == self.stage()).unwrap_or(0)
    }

    pub fn next_stage(&self) -> Option<&str> {
        self.chain().get(self.stage_index() + 1).copied()
    }

    /// The stage that a rejected job goes back to: `implement`, or else the last so far that is no review.
    pub fn rework_stage(&self) -> Option<&str> {
        let chain = self.chain();
        let mut so_far = chain[..=self.stage_index()].iter().copied().filter(|&stage| stage != REVIEW_STAGE);
        let is_implement = |stage: &&str| *stage == IMPLEMENT_STAGE;
        let earlier = so_far.clone().find(is_implement).or(so_far.next_back());
        earlier.or(chain.into_iter().find(is_implement))
    }

    pub fn status(&self) -> Option<StageStatus> {
        self.stages.get(self.stage())?.status
    }

    pub fn set_status(&mut self, status: StageStatus) {
        self.stages.entry(self.stage().to_owned()).or_default().status = Some(status);
    }

    /// Makes `stage` the current one, about to run, with the later ones behind it.
    pub fn enter_stage(&mut self, stage: &str) {
        self.stage = Some(stage.to_owned());
        self.reset_stage();
    }

    /// As [`Self::enter_stage`], for the stage that the card is in.
    pub fn reset_stage(&mut self) {
        self.stage = Some(self.stage().to_owned());
        self.set_status(StageStatus::Pending);
        for later in
            self.chain()[self.stage_index() + 1..].iter().map(|&later| later.to_owned()).collect::<Vec<_>>()
        {
            self.stages.entry(later).or_default().status = Some(StageStatus::Blocked);
        }
    }

    /// Stands for what the gate asks of the job.
    pub fn guards(&self) -> String {
        names::digest(format!("{} {}", self.decision_required, self.acceptance_criteria.join("\0")))
    }

    /// Takes on the checks and the hold that `other` has besides.
    pub fn tighten(&mut self, other: &Self) {
        self.decision_required |= other.decision_required;
        for check in &other.acceptance_criteria {
            if !self.acceptance_criteria.contains(check) {
                self.acceptance_criteria.push(check.clone());
            }
        }
    }

    /// Users think in jobs, so a check or a hold that they put on an `earlier` card after its hand-off counts too.
    pub fn heed(&mut self, earlier: &Self) {
        if earlier.passed_on.as_ref().is_some_and(|guards| *guards != earlier.guards()) {
            self.tighten(earlier);
        }
    }

    /// Lower starts first.
    pub fn priority(&self) -> i64 {
        self.priority.or_else(|| Glyph::leading(self.glyph.as_ref()?)?.priority()).unwrap_or(4)
    }

    /// Sets `token` to the glyph's suit, unless the card has its own.
    pub fn fill_token(&mut self) {
        let suit = || Glyph::leading(self.glyph.as_ref()?)?.suit().map(String::from);
        self.token = self.token.clone().or_else(suit);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_rewrite_keeps_what_it_does_not_change_as_written() {
        let text = r#"{"x": 1.10, "big": 123456789012345678901234567890, "title": null, "created": "2026-03-01",
            "stages": {"implement": {"agent": "caf\u00e9", "status": "running"}}, "failure_reason": "old",
            "runs": [{"run_id": "a", "duration_s": 1e2}]}"#;
        let mut meta = Meta::parse(text).unwrap();
        meta.set_status(StageStatus::Done);
        meta.failure_reason = None;
        meta.runs[0].outcome = Some(Outcome::Success);
        let compact: String = meta.rewrite(text).unwrap().split_whitespace().collect();
        let expected = r#"{"x":1.10,"big":123456789012345678901234567890,"title":null,"created":"2026-03-01",
            "stages":{"implement":{"agent":"caf\u00e9","status":"done"}},
            "runs":[{"run_id":"a","duration_s":1e2,"outcome":"success"}]}"#;
        assert_eq!(compact, expected.split_whitespace().collect::<String>());
    }

    #[test]
    fn an_error_names_the_place_and_the_cause() {
        for (text, expected) in [
            ("", "the file is empty"),
            ("[]", "must hold a JSON object"),
            ("{\n\"id\": \"a\",\n}", "trailing comma at line 3"),
            (r#"{"priority": "high"}"#, "priority: invalid type"),
            (r#"{"stage_budgets": {"qa": -1}}"#, "stage_budgets.qa: invalid value"),
            (r#"{"created": "01/02/2026"}"#, r#"created: "01/02/2026" is not a time"#),
            (r#"{"decision_required": true, "decision_required": false}"#, "comes twice at line 1"),
            (r#"{"format_version": 2, "id": 7}"#, "upgrade bop"),
            (r#"{"acceptance_critera": ["false"]}"#, r#"it should be "acceptance_criteria""#),
            (r#"{"decisionRequired": true}"#, r#"it should be "decision_required""#),
            (r#"{"stage": "../x"}"#, "may not start with a dot"),
            (r#"{"stage_chain": ["qa", "implement", "qa"]}"#, r#""qa" comes twice"#),
        ] {
            let error = format!("{:#}", Meta::parse(text).unwrap_err());
            assert!(error.contains(expected), "{text}: {error}");
        }
    }

    #[test]
    fn priority_comes_from_the_glyph_unless_it_is_set() {
        for (glyph, priority) in
            [("🃏", 0), ("🃟", 0), ("🂡", 1), ("🂾", 2), ("🃍", 2), ("🂻", 3), ("🂺", 4), ("🂠", 4), ("x", 4)]
        {
            assert_eq!(Meta { glyph: Some(glyph.into()), ..Meta::default() }.priority(), priority, "{glyph}");
        }
        assert_eq!(Meta { glyph: Some("🂡".into()), priority: Some(9), ..Meta::default() }.priority(), 9);
    }

    fn any_json() -> impl Strategy<Value = String> {
        let scalar = r#"null|true|-?[1-9][0-9]{0,25}(\.[0-9]{1,3}0)?|"([a-z é]|\\n|\\u00e9){0,5}""#;
        scalar.prop_recursive(3, 12, 3, |inner| {
            let list = prop::collection::vec(inner.clone(), 0..3)
                .prop_map(|items| format!("[{}]", items.join(" ,")));
            prop_oneof![list, inner.prop_map(|value| format!("{{ \"k\":{value}}}"))]
        })
    }

    proptest! {
        #![proptest_config(crate::seeded(300))]

        #[test]
        fn unknown_values_survive_any_change(
            outer in any_json(), inner in any_json(), title: Option<String>, reworks: u32, stage in "[a-z]{1,4}",
            checks: Vec<String>,
        ) {
            let text = format!(r#"{{"mine": {outer}, "title": "t", "stages": {{"qa": {{"theirs": {inner}}}}}}}"#);
            let mut meta = Meta { title, reworks, acceptance_criteria: checks, ..Meta::parse(&text).unwrap() };
            meta.enter_stage("qa");
            meta.enter_stage(&stage);
            let rewritten = meta.rewrite(&text).unwrap();
            prop_assert_eq!(Meta::parse(&rewritten).unwrap(), meta);
            let kept = [format!("\"mine\": {outer}"), format!("\"theirs\": {inner}")];
            prop_assert!(kept.iter().all(|value| rewritten.contains(value)));
        }

        #[test]
        fn any_text_parses_and_rewrites_or_is_refused(
            key in "id|created|labels|subtasks|stages|runs|stage_chain|stage_models|estimates|progress", value in any_json(),
        ) {
            let text = format!(r#"{{"{key}": {value}}}"#);
            if let Ok(mut meta) = Meta::parse(&text) {
                meta.enter_stage("k");
                meta.runs.iter_mut().for_each(|run| run.outcome = Some(Outcome::Died));
                meta.runs.push(Run::default());
                prop_assert_eq!(Meta::parse(&meta.rewrite(&text).unwrap()).unwrap(), meta);
            }
        }
    }
}
