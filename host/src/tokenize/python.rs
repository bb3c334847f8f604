//! Gives templates what they have under Python: transformers' functions, `json.dumps` and more of `str`.

use std::fmt::Write;

use k8s_openapi::jiff;
use minijinja::value::{Kwargs, ValueKind, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value};

use super::MAX_PROMPT_BYTES;

/// Twice what a request can bring. A namespace can hold itself.
const MAX_DEPTH: usize = 128;
const MAX_INDENT: usize = 64;

pub fn imitate(environment: &mut Environment<'_>) {
    environment.set_unknown_method_callback(method);
    environment.add_function("raise_exception", |_: Value| Err::<Value, _>(invalid("the template refuses")));
    environment.add_function("strftime_now", |format: &str| {
        let now = jiff::Timestamp::now().to_zoned(jiff::tz::TimeZone::UTC);
        jiff::fmt::strtime::format(format, &now).map_err(|_| invalid("not a format of time"))
    });
    environment.add_filter("tojson", to_json);
    environment.add_filter("trim", |value: &Value, set: Option<&str>| {
        let text = value.as_str().map_or_else(|| value.to_string().into(), std::borrow::Cow::Borrowed);
        Value::from(text.trim_matches(|c| set.map_or_else(|| is_space(c), |set| set.contains(c))))
    });
    environment.add_filter("string", |state: &State, value: &Value| match float(value) {
        Some(number) if number.is_finite() => Ok(repr(number).into()),
        _ => minijinja::filters::string(state, value),
    });
    environment.set_formatter(|out, state, value| match float(value) {
        Some(number) if number.is_finite() => Ok(out.write_str(&repr(number))?),
        _ => minijinja::escape_formatter(out, state, value),
    });
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| value.is_undefined() || value.len().is_some());
}

fn invalid(what: &'static str) -> Error {
    Error::new(ErrorKind::InvalidOperation, what)
}

fn is_space(c: char) -> bool {
    c.is_whitespace() || ('\x1c'..='\x1f').contains(&c)
}

fn method(state: &mut State, value: &Value, name: &str, args: &[Value]) -> Result<Value, Error> {
    let affix = || from_args::<(&str,)>(args).map(|(affix,)| affix);
    Ok(match (value.as_str(), name) {
        (Some(text), "strip") if args.is_empty() => text.trim_matches(is_space).into(),
        (Some(text), "lstrip") if args.is_empty() => text.trim_start_matches(is_space).into(),
        (Some(text), "rstrip") if args.is_empty() => text.trim_end_matches(is_space).into(),
        (Some(text), "removeprefix") => text.strip_prefix(affix()?).unwrap_or(text).into(),
        (Some(text), "removesuffix") => text.strip_suffix(affix()?).unwrap_or(text).into(),
        (Some(text), "partition") => text
            .split_once(affix()?)
            .map_or(Ok([text, "", ""]), |(a, b)| affix().map(|it| [a, it, b]))?
            .into_iter()
            .collect(),
        (Some(text), "rsplit") => {
            let (separator, most): (&str, Option<usize>) = from_args(args)?;
            let parts: Vec<_> = text.rsplitn(most.map_or(usize::MAX, |it| it.saturating_add(1)), separator).collect();
            parts.into_iter().rev().collect()
        }
        _ => return minijinja_contrib::pycompat::unknown_method_callback(state, value, name, args),
    })
}

fn float(value: &Value) -> Option<f64> {
    (value.is_number() && !value.is_integer()).then(|| value.clone().try_into().ok()).flatten()
}

/// Rust changes to an exponent at the same sizes, but writes `1e-5` for `1e-05`.
fn repr(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?))) {
        Some((digits, power)) => format!("{digits}e{power:+03}"),
        None => text.replace("inf", "Infinity"),
    }
}

struct Dump {
    out: String,
    only_ascii: bool,
    sorts: bool,
    indent: Option<String>,
    comma: String,
    colon: String,
}

/// transformers' filter, whose first argument is not Jinja's `indent`.
fn to_json(value: &Value, only_ascii: Option<Value>, options: Kwargs) -> Result<String, Error> {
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
    let mut dump = Dump { out: String::new(), only_ascii, sorts, indent, comma, colon };
    dump.value(value, 0)?;
    Ok(dump.out)
}

impl Dump {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH || self.out.len() > MAX_PROMPT_BYTES {
            return Err(ErrorKind::WriteFailure.into());
        }
        match value.kind() {
            ValueKind::None => self.out.push_str("null"),
            ValueKind::Bool => write!(self.out, "{}", value.is_true())?,
            ValueKind::Number => self.out.push_str(&float(value).map_or_else(|| value.to_string(), repr)),
            ValueKind::String => self.string(value.as_str().unwrap_or_default())?,
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => self.container(value, depth)?,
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
            }
            self.value(&if is_map { value.get_item(item)? } else { item.clone() }, depth + 1)?;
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

    /// serde_json escapes what Python does.
    fn string(&mut self, text: &str) -> Result<(), Error> {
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
