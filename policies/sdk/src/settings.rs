//! Builds a policy from the operator's settings, with errors that name the key and what is valid.

use std::fmt;
use std::ops::RangeInclusive;

use serde::de::value::StrDeserializer;
use serde::de::{DeserializeOwned, DeserializeSeed, Deserializer, Error, MapAccess, Visitor};

use crate::{Filter, Policy};

/// Builds a policy from a JSON object, as the gateway does. Unknown keys are refused.
pub fn configure<P: Policy + DeserializeOwned>(settings: &str) -> Result<P, String> {
    let policy = P::deserialize(Settings(settings)).map_err(|refusal| refusal.to_string())?;
    policy.check()?;
    Ok(policy)
}

/// Builds a filter from a JSON object, as the gateway does. Unknown keys are refused.
pub fn configure_filter<F: Filter + DeserializeOwned>(settings: &str) -> Result<F, String> {
    let filter = F::deserialize(Settings(settings)).map_err(|refusal| refusal.to_string())?;
    filter.check()?;
    Ok(filter)
}

/// For [`Policy::check`]: refuses a setting outside `range`.
pub fn in_range(key: &str, value: impl Into<f64>, range: RangeInclusive<f64>) -> Result<(), String> {
    let value = value.into();
    if range.contains(&value) {
        return Ok(());
    }
    Err(format!("setting `{key}` must be from {} to {}, not {value}", range.start(), range.end()))
}

type Refusal = serde::de::value::Error;

/// Stands between serde's derive and the JSON parser, where it learns the struct's field names.
struct Settings<'de>(&'de str);

impl Settings<'_> {
    /// Refuses all but an empty object. This avoids the JSON parser, which would be most of a small component.
    fn expect_none(self) -> Result<(), Refusal> {
        if self.0.bytes().filter(|byte| !byte.is_ascii_whitespace()).eq(*b"{}") {
            return Ok(());
        }
        Err(Refusal::custom(format_args!("this policy has no settings, but was given {}", self.0)))
    }
}

impl<'de> Deserializer<'de> for Settings<'de> {
    type Error = Refusal;

    // Inlined so that `keys` is a constant, and the parser is left out when there are none.
    #[inline(always)]
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        keys: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Refusal> {
        if keys.is_empty() {
            self.expect_none()?;
            return visitor.visit_map(serde::de::value::MapDeserializer::new(std::iter::empty::<(&str, ())>()));
        }

        let mut json = serde_json::Deserializer::from_str(self.0);
        let parsed = json.deserialize_map(Object { keys, visitor }).and_then(|policy| json.end().map(|()| policy));
        parsed.map_err(|error| {
            Refusal::custom(format_args!("{}; valid settings: {}", without_position(&error), keys.join(", ")))
        })
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(self, _name: &'static str, visitor: V) -> Result<V::Value, Refusal> {
        self.expect_none()?;
        visitor.visit_unit()
    }

    /// Other shapes, such as a struct with a flattened field, have no list of keys to check against.
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Refusal> {
        serde_json::Deserializer::from_str(self.0).deserialize_any(visitor).map_err(Refusal::custom)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _name: &'static str, visitor: V) -> Result<V::Value, Refusal> {
        visitor.visit_newtype_struct(self)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit seq tuple
        tuple_struct map enum identifier ignored_any
    }
}

/// The operator typed flags, so a position in the JSON that the gateway made of them would mislead.
fn without_position(error: &dyn fmt::Display) -> String {
    let mut message = error.to_string();
    if let Some(position) = message.rfind(" at line ") {
        message.truncate(position);
    }
    message
}

/// Hands a struct's visitor the checked [`Entries`] of a JSON object.
struct Object<V> {
    keys: &'static [&'static str],
    visitor: V,
}

impl<'de, V: Visitor<'de>> Visitor<'de> for Object<V> {
    type Value = V::Value;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<V::Value, A::Error> {
        self.visitor.visit_map(Entries { keys: self.keys, key: String::new(), map })
    }
}

/// Refuses unknown keys, and remembers the current one to name it if its value is bad.
struct Entries<A> {
    keys: &'static [&'static str],
    key: String,
    map: A,
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Entries<A> {
    type Error = A::Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>, A::Error> {
        let Some(key) = self.map.next_key()? else { return Ok(None) };
        self.key = key;
        if !self.keys.contains(&self.key.as_str()) {
            return Err(A::Error::custom(format_args!("unknown setting `{}`", self.key)));
        }
        seed.deserialize(StrDeserializer::new(&self.key)).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        self.map
            .next_value_seed(seed)
            .map_err(|error| A::Error::custom(format_args!("setting `{}`: {error}", self.key)))
    }
}
