//! Shapes a chat request for its template, as the engine and then transformers do.

use std::borrow::Cow;
use std::collections::BTreeMap;

use minijinja::Value as Jinja;

use super::fallback::Fallback;
use super::template::Template;
use super::tools;
use super::values::{Converter, field, flag};
use pointsman_protocol::engines::ToolLayout;
use pointsman_protocol::prompt::{BILLING_LINE, Value};

/// Marks the end of a message that the model is to continue. Its space shows whether the template trims.
const END_MARK: &str = "CONTINUE_FINAL_MESSAGE_TAG ";

struct Message<'a> {
    role: Cow<'a, str>,
    parts: Vec<Cow<'a, str>>,
    /// Whether the template gets the parts as a list, and not joined.
    has_list: bool,
    others: Vec<(&'static str, Jinja)>,
}

pub fn render(
    template: &Template,
    special_tokens: &[(String, String)],
    body: Value<'_>,
    layout: ToolLayout,
    keeps_billing_line: bool,
) -> Result<String, Fallback> {
    if field(body, "chat_template").is_some() {
        return Err(Fallback::Request("a chat template of its own"));
    }
    let mut converter = Converter::default();
    let listed = field(body, "messages").into_iter().flat_map(Value::elements);
    let messages = listed.map(|message| Message::read(message, template, layout, &mut converter));
    let mut messages = messages.collect::<Result<Vec<_>, _>>()?;
    for message in messages.iter_mut().filter(|message| message.role == "system" && !keeps_billing_line) {
        message.parts = std::mem::take(&mut message.parts).into_iter().filter_map(without_billing_line).collect();
    }
    if !template.knows_developer && messages.iter().any(|message| message.role == "developer") {
        messages = without_developer(messages);
    }
    let last = messages.last_mut().ok_or(Fallback::Request("no messages"))?;
    let continues = flag(body, "continue_final_message").unwrap_or(false);
    if continues {
        last.parts.last_mut().ok_or(Fallback::Request("no text to continue"))?.to_mut().push_str(END_MARK);
    }

    let mut variables = variables(special_tokens, body, layout, &mut converter)?;
    variables.insert("add_generation_prompt".into(), flag(body, "add_generation_prompt").unwrap_or(!continues).into());
    variables.insert("messages".into(), messages.into_iter().map(Message::into_value).collect());
    let mut text = template.render(Jinja::from_pairs(variables))?;
    if continues {
        let end =
            text.rfind(END_MARK.trim_end()).ok_or(Fallback::Request("a last message that cannot be continued"))?;
        text.truncate(if text[end..].starts_with(END_MARK) { end } else { text[..end].trim_end().len() });
    }
    Ok(text)
}

/// Each source outranks those before it.
fn variables<'a>(
    special_tokens: &'a [(String, String)],
    body: Value<'a>,
    layout: ToolLayout,
    converter: &mut Converter,
) -> Result<BTreeMap<Cow<'a, str>, Jinja>, Fallback> {
    let mut variables: BTreeMap<_, _> = special_tokens.iter().map(|(name, text)| (name.into(), text.into())).collect();
    let tools =
        tools::offered(body, layout).map(|all| all.into_iter().map(|it| tools::tool(it, layout, converter)).collect());
    let tools: Option<Vec<_>> = tools.transpose()?;
    variables.extend([("tools".into(), Jinja::from(tools)), ("documents".into(), ().into())]);
    if let Some(effort) = field(body, "reasoning_effort") {
        variables.insert("enable_thinking".into(), (!effort.is("none")).into());
    }
    for (name, value) in field(body, "chat_template_kwargs").into_iter().flat_map(Value::members) {
        if !value.is_null() && !value.is("auto") {
            variables.insert(name.string().unwrap_or_default(), converter.convert(value)?);
        }
    }
    let own = converter.pick(body, &["documents", "reasoning_effort"])?;
    variables.extend(own.into_iter().map(|(name, value)| (name.into(), value)));
    Ok(variables)
}

fn without_billing_line(text: Cow<'_, str>) -> Option<Cow<'_, str>> {
    if !text.starts_with(BILLING_LINE) {
        return Some(text);
    }
    text.split_once('\n').map(|(_, rest)| rest.to_owned().into()).filter(|rest: &Cow<'_, str>| !rest.is_empty())
}

/// None for a part that is left out.
fn part_text(part: Value<'_>) -> Result<Option<Cow<'_, str>>, Fallback> {
    let key = match field(part, "type").and_then(Value::string).as_deref() {
        _ if part.is_string() => return Ok(part.string()),
        Some("text" | "input_text" | "output_text") => "text",
        Some("refusal") => "refusal",
        Some("thinking") => "thinking",
        _ => return Err(Fallback::Request("a content part that is not text")),
    };
    Ok(field(part, key).and_then(Value::string))
}

impl<'a> Message<'a> {
    fn read(
        message: Value<'a>,
        template: &Template,
        layout: ToolLayout,
        converter: &mut Converter,
    ) -> Result<Self, Fallback> {
        converter.count()?;
        let role = field(message, "role").and_then(Value::string).ok_or(Fallback::Request("a message with no role"))?;
        let content = field(message, "content").filter(|content| !content.is(""));
        let refusal = || field(message, "refusal").filter(|_| role == "assistant");
        let content = content.or_else(refusal).or_else(|| field(message, "content"));
        let mut parts = Vec::new();
        for part in content.into_iter().flat_map(|it| it.elements().chain((!it.is_array()).then_some(it))) {
            converter.count()?;
            parts.extend(part_text(part)?.filter(|text| template.takes_parts || !text.is_empty()));
        }

        let mut others = Vec::new();
        if role == "assistant" {
            let calls = field(message, "tool_calls").into_iter().flat_map(Value::elements);
            let calls = calls.map(|it| tools::call(it, layout, converter)).collect::<Result<Vec<_>, _>>()?;
            others.extend((!calls.is_empty()).then(|| ("tool_calls", calls.into())));
            if let Some(reasoning) = field(message, "reasoning").or_else(|| field(message, "reasoning_content")) {
                let reasoning = converter.convert(reasoning)?;
                others.extend(["reasoning", "reasoning_content", "thinking"].map(|name| (name, reasoning.clone())));
            }
        }
        let names: &[_] = match &*role {
            "tool" => &["tool_call_id", "name"],
            "developer" if template.knows_developer => &["name", "tools"],
            _ => &["name"],
        };
        others.extend(converter.pick(message, names)?);
        Ok(Self { has_list: template.takes_parts && role != "tool", role, parts, others })
    }

    fn into_value(self) -> Jinja {
        let part = |text: &Cow<'_, str>| Jinja::from_pairs([("type", "text"), ("text", &**text)]);
        let content = match &self.parts[..] {
            parts if self.has_list => parts.iter().map(part).collect(),
            [only] => Jinja::from(only),
            parts => parts.join("\n").into(),
        };
        Jinja::from_pairs([("role", self.role.into()), ("content", content)].into_iter().chain(self.others))
    }
}

/// Developer messages become system messages, and those become one, at the start.
fn without_developer(mut messages: Vec<Message<'_>>) -> Vec<Message<'_>> {
    messages.iter_mut().filter(|message| message.role == "developer").for_each(|it| it.role = "system".into());
    if messages.iter().skip(1).all(|message| message.role != "system") {
        return messages;
    }
    let (system, rest): (Vec<_>, Vec<_>) = messages.into_iter().partition(|message| message.role == "system");
    let texts: Vec<_> = system.iter().map(|it| it.parts.join("\n")).filter(|text| !text.is_empty()).collect();
    let parts = vec![texts.join("\n\n").into()];
    [Message { role: "system".into(), parts, has_list: false, others: Vec::new() }].into_iter().chain(rest).collect()
}
