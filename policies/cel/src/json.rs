//! Converts between values and JSON.

use std::collections::HashMap;

use cel::common::types::{CelInt, CelMap, CelMapKey, CelUInt};
use serde_json::Value as Json;

use crate::values::{OwnedValue, Value};

/// Up to here, a `double` holds every whole number, and no larger one is rounded to it.
pub const MAX_EXACT: u64 = (1 << 53) - 1;

/// What a JSON array becomes.
#[derive(Clone, Copy, PartialEq)]
pub enum Lists {
    Ordered,
    /// For the right side of `in`: a list of text and whole numbers becomes a map, which is not searched item by item.
    Hashed,
}

pub fn from_json(json: &Json, lists: Lists) -> OwnedValue {
    match json {
        Json::Null => OwnedValue::Null,
        Json::Bool(truth) => OwnedValue::Bool((*truth).into()),
        Json::Number(number) => match (number.as_u64(), number.as_i64()) {
            (Some(large), _) if large > MAX_EXACT => OwnedValue::Other(Box::new(CelUInt::from(large))),
            (_, Some(large)) if large.unsigned_abs() > MAX_EXACT => OwnedValue::Other(Box::new(CelInt::from(large))),
            _ => OwnedValue::Number(number.as_f64().unwrap_or_default().into()),
        },
        Json::String(text) => OwnedValue::Text(text.clone().into()),
        Json::Array(items)
            if lists == Lists::Hashed
                && let Some(keys) = items.iter().map(key).collect::<Option<Vec<_>>>() =>
        {
            map(keys.into_iter().map(|key| (key, OwnedValue::Null)))
        }
        Json::Array(items) => OwnedValue::list(items.iter().map(|item| from_json(item, lists))),
        Json::Object(members) => {
            map(members.iter().map(|(name, member)| (name.clone().into(), from_json(member, lists))))
        }
    }
}

fn key(item: &Json) -> Option<CelMapKey<'static>> {
    match item {
        Json::String(text) => Some(text.clone().into()),
        _ => item.as_i64().map(CelMapKey::from).or(item.as_u64().map(CelMapKey::from)),
    }
}

fn map(members: impl Iterator<Item = (CelMapKey<'static>, OwnedValue)>) -> OwnedValue {
    let members: HashMap<_, _> = members.map(|(key, member)| (key, member.boxed())).collect();
    OwnedValue::Other(Box::new(CelMap::from(members)))
}

/// A whole number is written without a fraction, since engines refuse `256.0` for a count.
pub fn to_json(value: Value<'_>) -> Result<Json, String> {
    let json = value.with_val(|val| convert(&cel::Value::try_from(val).ok()?));
    json.ok_or_else(|| "the value cannot be JSON".to_owned())
}

fn convert(value: &cel::Value) -> Option<Json> {
    Some(match value {
        cel::Value::Null => Json::Null,
        cel::Value::Bool(truth) => (*truth).into(),
        cel::Value::Int(whole) => (*whole).into(),
        cel::Value::UInt(whole) => (*whole).into(),
        cel::Value::Float(whole) if whole.fract() == 0.0 && whole.abs() <= MAX_EXACT as f64 => (*whole as i64).into(),
        cel::Value::Float(number) => serde_json::Number::from_f64(*number)?.into(),
        cel::Value::String(text) => text.as_str().into(),
        cel::Value::List(items) => items.iter().map(convert).collect::<Option<_>>()?,
        cel::Value::Map(members) => {
            let members = members.map.iter().map(|(key, member)| Some((key.to_string(), convert(member)?)));
            let mut object = Json::Object(members.collect::<Option<_>>()?);
            // Sorted, since the text can become a counter's key or be hashed, and must be the same on every replica.
            object.sort_all_objects();
            object
        }
        _ => return None,
    })
}
