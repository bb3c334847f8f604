//! Gives templates what they have under Python: transformers' functions, and more of `str`.

use minijinja::value::{ValueKind, from_args};
use minijinja::{Environment, Error, State, Value};

use super::dump::{invalid, printed, to_json};

/// A variable for an engine that does not render with Python. It prints a list or a dict in a way of its own, so a
/// template that prints one fails.
pub const IS_NOT_PYTHON: &str = "is not Python";

pub fn imitate(environment: &mut Environment<'_>) {
    environment.set_unknown_method_callback(method);
    environment.add_function("raise_exception", |_: Value| Err::<Value, _>(invalid("the template refuses")));
    environment.add_function("strftime_now", strftime_now);
    environment.add_filter("tojson", to_json);
    environment.add_filter("trim", |value: &Value, set: Option<&str>| {
        let text = value.as_str().map_or_else(|| value.to_string().into(), std::borrow::Cow::Borrowed);
        Value::from(text.trim_matches(|c| set.map_or_else(|| is_space(c), |set| set.contains(c))))
    });
    environment.add_filter("string", |state: &State, value: &Value| match as_python_prints(state, value)? {
        Some(text) => Ok(text.into()),
        None => minijinja::filters::string(state, value),
    });
    environment.set_formatter(|out, state, value| match as_python_prints(state, value)? {
        Some(text) => Ok(out.write_str(&text)?),
        None => minijinja::escape_formatter(out, state, value),
    });
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| value.is_undefined() || value.len().is_some());
}

pub fn strftime_now(format: &str) -> Result<String, Error> {
    let now = jiff::Timestamp::now().to_zoned(jiff::tz::TimeZone::UTC);
    jiff::fmt::strtime::format(format, &now).map_err(|_| invalid("not a format of time"))
}

fn as_python_prints(state: &State, value: &Value) -> Result<Option<String>, Error> {
    if matches!(value.kind(), ValueKind::Seq | ValueKind::Map) && state.lookup(IS_NOT_PYTHON).is_some() {
        return Err(invalid("only the engine knows how it prints this"));
    }
    printed(value)
}

pub fn is_space(c: char) -> bool {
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
        (Some(text), "partition") => {
            let separator = affix()?;
            let parts = match text.split_once(separator) {
                Some((before, after)) => [before, separator, after],
                None => [text, "", ""],
            };
            parts.into_iter().collect()
        }
        (Some(text), "rsplit") => {
            let (separator, most): (&str, Option<usize>) = from_args(args)?;
            let max_parts = most.map_or(usize::MAX, |splits| splits.saturating_add(1));
            let parts: Vec<_> = text.rsplitn(max_parts, separator).collect();
            parts.into_iter().rev().collect()
        }
        _ => return minijinja_contrib::pycompat::unknown_method_callback(state, value, name, args),
    })
}
