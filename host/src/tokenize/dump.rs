//! Writes values as Python does: by `json.dumps`, or by `repr`.

use std::fmt::Write;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, Value};

use super::fallback::MAX_PROMPT_BYTES;

/// Twice what a request can bring. A namespace can hold itself.
const MAX_DEPTH: usize = 128;
const MAX_INDENT: usize = 64;

pub fn invalid(what: &'static str) -> Error {
    Error::new(ErrorKind::InvalidOperation, what)
}

fn float(value: &Value) -> Option<f64> {
    if value.is_number() && !value.is_integer() { value.clone().try_into().ok() } else { None }
}

/// Rust changes to an exponent at the same sizes, but writes `1e-5` for `1e-05`.
fn repr(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?))) {
        Some((digits, power)) => format!("{digits}e{power:+03}"),
        None => text.replace("inf", "Infinity"),
    }
}

#[derive(Default)]
struct Dump {
    out: String,
    is_repr: bool,
    only_ascii: bool,
    sorts: bool,
    indent: Option<String>,
    comma: String,
    colon: String,
}

/// transformers' filter, whose first argument is not Jinja's `indent`.
pub fn to_json(value: &Value, only_ascii: Option<Value>, options: Kwargs) -> Result<String, Error> {
    let option = |name| options.get::<Option<Value>>(name).map(|value| value.filter(|value| !value.is_none()));
    let indent = option("indent")?.map(|indent| match indent.as_usize() {
        Some(width) => " ".repeat(width.min(MAX_INDENT)),
        None => indent.to_string(),
    });
    let (comma, colon) = match option("separators")? {
        Some(pair) => (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()),
        None => (if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()),
    };
    let only_ascii = option("ensure_ascii")?.or(only_ascii).is_some_and(|value| value.is_true());
    let sorts = option("sort_keys")?.is_some_and(|value| value.is_true());
    options.assert_all_used()?;
    Dump { only_ascii, sorts, indent, comma, colon, ..Dump::default() }.write(value)
}

/// `json.dumps` with `ensure_ascii=False`.
pub fn dumps(value: &Value) -> Result<String, Error> {
    Dump::on_one_line().write(value)
}

/// What `str` makes of a float, a list or a dict. None for other values, which minijinja prints alike.
pub fn printed(value: &Value) -> Result<Option<String>, Error> {
    if float(value).is_none() && !matches!(value.kind(), ValueKind::Seq | ValueKind::Map) {
        return Ok(None);
    }
    Dump { is_repr: true, ..Dump::on_one_line() }.write(value).map(Some)
}

impl Dump {
    /// With Python's default separators.
    fn on_one_line() -> Self {
        Self { comma: ", ".to_owned(), colon: ": ".to_owned(), ..Self::default() }
    }

    fn write(mut self, value: &Value) -> Result<String, Error> {
        self.value(value, 0)?;
        Ok(self.out)
    }

    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH || self.out.len() > MAX_PROMPT_BYTES {
            return Err(ErrorKind::WriteFailure.into());
        }
        match value.kind() {
            ValueKind::None if self.is_repr => self.out.push_str("None"),
            ValueKind::Bool if self.is_repr => self.out.push_str(if value.is_true() { "True" } else { "False" }),
            ValueKind::None => self.out.push_str("null"),
            ValueKind::Bool => write!(self.out, "{}", value.is_true())?,
            ValueKind::Number => self.out.push_str(&float(value).map_or_else(|| value.to_string(), repr)),
            ValueKind::String => self.string(value.as_str().unwrap_or_default())?,
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => self.container(value, depth)?,
            _ if self.is_repr => write!(self.out, "{value}")?,
            _ => return Err(invalid("this value has no JSON")),
        }
        Ok(())
    }

    fn container(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<_> = value.try_iter()?.collect();
        if is_map && self.sorts {
            items.sort();
        }

        self.out.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                self.out.push_str(&self.comma);
            }
            self.new_line(depth + 1);
            if is_map {
                self.string(&item.to_string())?;
                self.out.push_str(&self.colon);
                self.value(&value.get_item(item)?, depth + 1)?;
            } else {
                self.value(item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.new_line(depth);
        }
        self.out.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.out.push('\n');
            self.out.extend(std::iter::repeat_n(indent.as_str(), depth));
        }
    }

    fn literal(&mut self, text: &str) -> std::fmt::Result {
        let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
        self.out.push(quote);
        for c in text.chars() {
            match c {
                '\n' | '\r' | '\t' | '\\' => self.out.extend(c.escape_default()),
                _ if c == quote => self.out.extend(['\\', c]),
                _ if is_printable(c) => self.out.push(c),
                ..='\u{ff}' => write!(self.out, "\\x{:02x}", c as u32)?,
                _ => write!(self.out, "\\u{:04x}", c as u32)?,
            }
        }
        self.out.write_char(quote)
    }

    fn string(&mut self, text: &str) -> Result<(), Error> {
        if self.is_repr {
            return Ok(self.literal(text)?);
        }
        // serde_json escapes what Python does.
        let quoted = serde_json::to_string(text).map_err(|_| invalid("this string has no JSON"))?;
        if !self.only_ascii {
            return Ok(self.out.write_str(&quoted)?);
        }
        for unit in quoted.encode_utf16() {
            match u8::try_from(unit) {
                Ok(byte @ ..0x7f) => self.out.push(byte.into()),
                _ => write!(self.out, "\\u{unit:04x}")?,
            }
        }
        Ok(())
    }
}

/// Leaves out code points that are unassigned.
fn is_printable(c: char) -> bool {
    let is_format = matches!(c as u32, 0xad | 0x200b..=0x200f | 0x202a..=0x202e | 0x2060..=0x206f | 0xfeff);
    c == ' ' || !(c.is_control() || c.is_whitespace() || is_format || matches!(c as u32, 0xe000..=0xf8ff))
}
