//! Reads the values of a request as Python does, for a template.

use std::borrow::Cow;
use std::cell::Cell;
use std::collections::BTreeMap;

use minijinja::Value as Jinja;

use super::fallback::{Fallback, MAX_PROMPT_BYTES};
use pointsman_protocol::prompt::Value;

/// The deepest nesting of a tool's schema or a call's arguments.
const MAX_DEPTH: usize = 64;
/// The most messages, parts and values in one request. Each takes up to 300 bytes here, and as few as 2 in the body.
const MAX_VALUES: usize = 500_000;

pub type Text<'a> = Cow<'a, str>;
/// What a template is given, by name.
pub type Variables = BTreeMap<String, Jinja>;

/// An object with those of the members that have a value.
pub fn object<const N: usize>(members: [(&str, Option<Jinja>); N]) -> Jinja {
    Jinja::from_pairs(members.into_iter().filter_map(|(name, value)| Some((name, value?))))
}

/// Null counts as absent.
pub fn field<'a>(object: Value<'a>, name: &str) -> Option<Value<'a>> {
    object.get(name).filter(|value| !value.is_null())
}

pub fn flag(object: Value<'_>, name: &str) -> Option<bool> {
    match object.get(name)?.raw() {
        b"true" | b"1" => Some(true),
        b"false" | b"0" => Some(false),
        _ => None,
    }
}

pub fn text<'a>(object: Value<'a>, name: &str) -> Option<Text<'a>> {
    object.get(name)?.string()
}

pub fn has(object: Value<'_>, name: &str, text: &str) -> bool {
    object.get(name).is_some_and(|value| value.is(text))
}

/// Counts what is read of one request, and stops at the limits.
#[derive(Default)]
pub struct Converter {
    values: Cell<usize>,
    copied_bytes: Cell<usize>,
}

impl Converter {
    fn count(&self) -> Result<(), Fallback> {
        self.values.set(self.values.get() + 1);
        if self.values.get() > MAX_VALUES { Err(Fallback::TooLarge) } else { Ok(()) }
    }

    /// For text that a request has once and its prompt may have many times, such as the name of a namespace.
    pub fn copied(&self, text: String) -> Result<Text<'static>, Fallback> {
        self.copied_bytes.set(self.copied_bytes.get() + text.len());
        if self.copied_bytes.get() > MAX_PROMPT_BYTES { Err(Fallback::TooLarge) } else { Ok(text.into()) }
    }

    /// Reads each element of a list. A member that is missing or is no list has none.
    pub fn list<'a, T>(
        &self,
        object: Value<'a>,
        name: &str,
        mut read: impl FnMut(Value<'a>) -> Result<T, Fallback>,
    ) -> Result<Vec<T>, Fallback> {
        let mut list = Vec::new();
        for element in object.get(name).into_iter().flat_map(Value::elements) {
            self.count()?;
            list.push(read(element)?);
        }
        Ok(list)
    }

    pub fn member(&self, object: Value<'_>, name: &str) -> Result<Option<Jinja>, Fallback> {
        field(object, name).map(|value| self.nested(value, 0)).transpose()
    }

    /// A request's `chat_template_kwargs`.
    pub fn template_arguments(&self, body: Value<'_>) -> Result<Variables, Fallback> {
        let members = field(body, "chat_template_kwargs").map(|given| self.members(given)).transpose()?;
        Ok(members.into_iter().flatten().collect())
    }

    pub fn members(&self, object: Value<'_>) -> Result<Vec<(String, Jinja)>, Fallback> {
        let members = object.members();
        members.map(|(name, value)| Ok((name.string().unwrap_or_default().into(), self.nested(value, 1)?))).collect()
    }

    fn nested(&self, value: Value<'_>, depth: usize) -> Result<Jinja, Fallback> {
        self.count()?;
        if depth > MAX_DEPTH {
            return Err(Fallback::TooLarge);
        }
        if let Some(text) = value.string() {
            Ok(text.into())
        } else if value.is_array() {
            Ok(value.elements().map(|item| self.nested(item, depth + 1)).collect::<Result<Vec<_>, _>>()?.into())
        } else if value.is_object() {
            let pairs = value.members().map(|(key, value)| Ok((key.string(), self.nested(value, depth + 1)?)));
            Ok(Jinja::from_pairs(pairs.collect::<Result<Vec<_>, _>>()?))
        } else {
            scalar(str::from_utf8(value.raw()).unwrap_or_default()).ok_or(Fallback::TooLarge)
        }
    }
}

/// None for an integer of over 128 bits.
fn scalar(text: &str) -> Option<Jinja> {
    match text {
        "null" => Some(().into()),
        "true" | "false" => Some((text == "true").into()),
        _ if text.bytes().all(|byte| byte == b'-' || byte.is_ascii_digit()) => {
            text.parse::<i64>().map(Jinja::from).or_else(|_| text.parse::<i128>().map(Jinja::from)).ok()
        }
        _ => text.parse::<f64>().ok().map(Jinja::from),
    }
}
