//! The settings of a policy or a filter, of which a few may be megabytes long.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

/// A value with more JSON than this is long.
const MAX_SHOWN_BYTES: usize = 8 << 10;

/// A JSON object that is cheap to copy, compare and show. It is serialized as it is [shown](Self::shown).
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Map<String, Value>", into = "Map<String, Value>")]
pub struct PolicySettings {
    shown: Arc<Map<String, Value>>,
    long: Arc<BTreeMap<String, LongValue>>,
}

#[derive(Clone, Debug)]
pub struct LongValue {
    pub sha256: String,
    pub json: Bytes,
}

impl LongValue {
    pub fn value(&self) -> Value {
        serde_json::from_slice(&self.json).unwrap_or_default()
    }
}

impl PartialEq for LongValue {
    fn eq(&self, other: &Self) -> bool {
        self.sha256 == other.sha256
    }
}

impl From<Map<String, Value>> for PolicySettings {
    fn from(values: Map<String, Value>) -> Self {
        Self::default().with(values)
    }
}

impl From<PolicySettings> for Map<String, Value> {
    fn from(settings: PolicySettings) -> Self {
        Arc::unwrap_or_clone(settings.shown)
    }
}

impl PolicySettings {
    /// From what [`Self::shown`] and [`Self::long`] gave.
    pub fn from_parts(shown: Map<String, Value>, long: BTreeMap<String, LongValue>) -> Self {
        let mut settings = Self::from(shown);
        Arc::make_mut(&mut settings.long).extend(long);
        settings
    }

    /// Each long value is a string here, which gives its size and the start of its digest.
    pub fn shown(&self) -> &Map<String, Value> {
        &self.shown
    }

    pub fn long(&self) -> &BTreeMap<String, LongValue> {
        &self.long
    }

    /// Adds the values, in place of any that have the same keys.
    pub fn with(mut self, values: impl IntoIterator<Item = (String, Value)>) -> Self {
        let shown = Arc::make_mut(&mut self.shown);
        let long = Arc::make_mut(&mut self.long);
        for (key, mut value) in values {
            let json = value.to_string();
            long.remove(&key);
            if json.len() > MAX_SHOWN_BYTES {
                let sha256 = hex::encode(Sha256::digest(&json));
                value = format!("({} bytes, sha256 {})", json.len(), &sha256[..16]).into();
                long.insert(key.clone(), LongValue { sha256, json: json.into() });
            }
            shown.insert(key, value);
        }
        self
    }

    pub fn without(mut self, key: &str) -> Self {
        Arc::make_mut(&mut self.shown).shift_remove(key);
        Arc::make_mut(&mut self.long).remove(key);
        self
    }

    /// The settings as JSON text, with the long values in full.
    pub fn json(&self) -> String {
        let member = |(key, shown): (&String, &Value)| match self.long.get(key) {
            Some(long) => format!("{}:{}", Value::from(key.as_str()), String::from_utf8_lossy(&long.json)),
            None => format!("{}:{shown}", Value::from(key.as_str())),
        };
        format!("{{{}}}", self.shown.iter().map(member).collect::<Vec<_>>().join(","))
    }

    /// The settings as a map, with the long values in full.
    pub fn whole(&self) -> Map<String, Value> {
        let mut values = Map::clone(&self.shown);
        values.extend(self.long.iter().map(|(key, long)| (key.clone(), long.value())));
        values
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_long_value_is_shown_by_its_digest_and_given_in_full() {
        let with_ids =
            |count| json!({"a\"": 1, "ids": Vec::from_iter(0..count), "z": "é"}).as_object().unwrap().clone();
        let settings = PolicySettings::from(with_ids(5000));
        assert!(json!(settings).to_string().len() < 80, "{settings:?}");
        assert_eq!(settings.whole(), with_ids(5000));
        assert_eq!(settings.json(), json!(with_ids(5000)).to_string());
        assert_eq!(PolicySettings::from_parts(settings.shown().clone(), settings.long().clone()), settings);
        assert_ne!(settings, with_ids(5001).into());
        assert_eq!(settings.with(with_ids(3)), with_ids(3).into());
    }
}
