//! Shapes tools and tool calls as each engine hands them to a template.
//!
//! A template may print a whole tool or call as JSON, so which keys they have, and in what order, is part of the prompt.

use bytes::Bytes;
use minijinja::Value as Jinja;
use pointsman_protocol::engines::ToolLayout;
use pointsman_protocol::prompt::{Document, Value};

use super::fallback::Fallback;
use super::values::{Converter, field, flag};

/// The tools that the template gets, if any.
pub fn offered(body: Value<'_>, layout: ToolLayout) -> Option<Vec<Value<'_>>> {
    let mut tools: Vec<_> = field(body, "tools")?.elements().collect();
    if layout == ToolLayout::NameFirst {
        return Some(tools);
    }
    // SGLang shows the model only what it may call.
    let choice = field(body, "tool_choice");
    if let Some(chosen) = choice.and_then(|choice| choice.pointer("/function/name")).and_then(Value::string) {
        tools.retain(|tool| tool.pointer("/function/name").is_some_and(|name| name.is(&chosen)));
    }
    (!tools.is_empty() && !choice.is_some_and(|choice| choice.is("none"))).then_some(tools)
}

pub fn tool(tool: Value<'_>, layout: ToolLayout, converter: &mut Converter) -> Result<Jinja, Fallback> {
    let function = field(tool, "function").ok_or(Fallback::Request("a tool that is not a function"))?;
    let (is_older_sglang, outer_defers) = (layout == ToolLayout::DescriptionFirst, flag(tool, "defer_loading"));
    let mut members = Vec::new();
    for name in if layout == ToolLayout::NameFirst { ["name", "description"] } else { ["description", "name"] } {
        members.push((name, function.get(name).map(|value| converter.convert(value)).transpose()?.into()));
    }
    members.push(("parameters", function.get("parameters").map(|value| converter.convert(value)).transpose()?.into()));
    members.extend(flag(function, "strict").or(is_older_sglang.then_some(false)).map(|it| ("strict", Jinja::from(it))));
    members.extend(flag(function, "defer_loading").or(outer_defers).map(|defers| ("defer_loading", defers.into())));
    if layout == ToolLayout::AsSent {
        members
            .sort_by_cached_key(|(name, _)| function.members().position(|(key, _)| key.is(name)).unwrap_or(usize::MAX));
    }
    let mut outer = vec![("type", "function".into()), ("function", Jinja::from_pairs(members))];
    outer.extend((outer_defers.is_some() || is_older_sglang).then(|| ("defer_loading", Jinja::from(outer_defers))));
    Ok(Jinja::from_pairs(outer))
}

pub fn call(call: Value<'_>, layout: ToolLayout, converter: &mut Converter) -> Result<Jinja, Fallback> {
    let function = field(call, "function").ok_or(Fallback::Request("a tool call that is not of a function"))?;
    let given = field(function, "arguments");
    let parsed = given.and_then(Value::string).and_then(|text| Document::parse(Bytes::from(text.into_owned())).ok());
    // What is not an object counts as no arguments.
    let arguments = match parsed.as_ref().map(Document::root).or(given).filter(|value| value.is_object()) {
        Some(object) => ("arguments", converter.convert(object)?),
        None => ("arguments", Jinja::from_pairs([] as [(&str, Jinja); 0])),
    };
    let (name, kind) = (converter.pick(function, &["name"])?, ("type", Jinja::from("function")));
    let mut members = Vec::new();
    if layout == ToolLayout::NameFirst {
        members.extend(converter.pick(call, &["id"])?);
        members.extend([("function", Jinja::from_pairs([arguments].into_iter().chain(name))), kind]);
    } else {
        for key in ["id", "index"] {
            members.push((key, field(call, key).map(|value| converter.convert(value)).transpose()?.into()));
        }
        members.extend([kind, ("function", Jinja::from_pairs(name.into_iter().chain([arguments])))]);
    }
    Ok(Jinja::from_pairs(members))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tools_keys_are_in_the_order_that_its_engine_gives_them() {
        let sent = r#"{"function": {"parameters": {}, "name": "f", "description": "d"}, "type": "function"}"#;
        let document = Document::parse(sent.into()).unwrap();
        for (layout, expected) in [
            (ToolLayout::NameFirst, "name description parameters"),
            (ToolLayout::DescriptionFirst, "description name parameters strict"),
            (ToolLayout::AsSent, "parameters name description"),
        ] {
            let shaped = tool(document.root(), layout, &mut Converter::default()).ok().unwrap();
            let keys = shaped.get_attr("function").unwrap().try_iter().unwrap().map(|key| key.to_string());
            assert_eq!(keys.collect::<Vec<_>>().join(" "), expected);
        }
    }
}
