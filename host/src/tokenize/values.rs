//! Reads the values of a request as Python does, for a template.

use minijinja::Value as Jinja;

use super::fallback::Fallback;
use pointsman_protocol::prompt::Value;

/// Of a tool's schema or a call's arguments.
const MAX_DEPTH: usize = 64;
/// Of messages, parts and values in one request. Each takes up to 300 bytes here, and as few as 2 in the body.
const MAX_VALUES: usize = 500_000;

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

/// Counts the values of one request.
#[derive(Default)]
pub struct Converter {
    values: usize,
}

impl Converter {
    pub fn count(&mut self) -> Result<(), Fallback> {
        self.values += 1;
        if self.values > MAX_VALUES { Err(Fallback::TooLarge) } else { Ok(()) }
    }

    pub fn convert(&mut self, value: Value<'_>) -> Result<Jinja, Fallback> {
        self.nested(value, 0)
    }

    /// Those of the named members that the object has, in the order given.
    pub fn pick(&mut self, object: Value<'_>, names: &[&'static str]) -> Result<Vec<(&'static str, Jinja)>, Fallback> {
        let present = names.iter().filter_map(|&name| Some((name, field(object, name)?)));
        present.map(|(name, value)| Ok((name, self.convert(value)?))).collect()
    }

    fn nested(&mut self, value: Value<'_>, depth: usize) -> Result<Jinja, Fallback> {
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
