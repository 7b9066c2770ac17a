//! Rewrites a JSON document so that whatever did not change stays as it was written.
//!
//! Parsing and printing again would not do: it turns `1.10` into `1.1` and a long integer into a float, and
//! loses the keys that the types do not name.

use std::fmt;

use indexmap::IndexMap;
use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

#[derive(Serialize)]
#[serde(untagged)]
enum Node<'a> {
    AsWritten(&'a RawValue),
    New(Value),
    Object(IndexMap<String, Node<'a>>),
    Array(Vec<Node<'a>>),
}

/// `text` with the differences between `before`, which is what bop understood of it, and `after`.
pub fn apply(text: &str, before: &Value, after: &Value) -> serde_json::Result<String> {
    Ok(serde_json::to_string_pretty(&patch(Some(serde_json::from_str(text)?), before, after)?)? + "\n")
}

fn patch<'a>(written: Option<&'a RawValue>, before: &Value, after: &Value) -> serde_json::Result<Node<'a>> {
    // What changes is patched in place only if it was written as the same kind of container.
    let opener = if after.is_array() { '[' } else { '{' };
    let written = written.filter(|raw| before == after || raw.get().starts_with(opener));
    Ok(match (written, after) {
        (Some(raw), _) if before == after => Node::AsWritten(raw),
        (_, Value::Object(fields)) => {
            let old: IndexMap<String, &RawValue> = serde_json::from_str(written.map_or("{}", RawValue::get))?;
            let mut nodes: IndexMap<_, _> =
                old.iter().map(|(key, &raw)| (key.clone(), Node::AsWritten(raw))).collect();
            nodes.retain(|key, _| {
                before.get(key).is_none_or(|was| *was == after[key] || !is_absent(&after[key]))
            });
            for (key, value) in
                fields.iter().filter(|&(key, value)| *value != before[key] && !is_absent(value))
            {
                nodes.insert(key.clone(), patch(old.get(key).copied(), &before[key], value)?);
            }
            Node::Object(nodes)
        }
        (_, Value::Array(items)) => {
            let old: Vec<&RawValue> = serde_json::from_str(written.map_or("[]", RawValue::get))?;
            let nodes =
                items.iter().enumerate().map(|(at, item)| patch(old.get(at).copied(), &before[at], item));
            Node::Array(nodes.collect::<Result<_, _>>()?)
        }
        _ => Node::New(after.clone()),
    })
}

fn is_absent(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        other => other.is_null(),
    }
}

/// JSON as the format reads it: a key whose value is `null` is absent, and no key may come twice.
pub struct Plain(pub Value);

impl<'de> Deserialize<'de> for Plain {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(PlainVisitor).map(Self)
    }
}

struct PlainVisitor;

macro_rules! visit_scalars {
    ($($method:ident($kind:ty)),*) => {
        $(fn $method<E>(self, value: $kind) -> Result<Value, E> { Ok(value.into()) })*
    };
}

impl<'de> Visitor<'de> for PlainVisitor {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a JSON value")
    }

    visit_scalars!(visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| items.next_element::<Plain>().transpose()).map(|item| Ok(item?.0)).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut fields = serde_json::Map::new();
        while let Some((key, Plain(value))) = entries.next_entry::<String, _>()? {
            if fields.insert(key.clone(), value).is_some() {
                return Err(de::Error::custom(format_args!("the key {key:?} comes twice")));
            }
        }
        fields.retain(|_, value| !value.is_null());
        Ok(fields.into())
    }
}
