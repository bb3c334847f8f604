//! Makes the prompt that vLLM makes of a chat. It follows `vllm/renderers` of vLLM 0.36, and `vllm-rs` where that differs.

mod messages;
mod responses;
mod rust_frontend;
mod tools;

use minijinja::Value as Jinja;
use pointsman_protocol::engines::VllmFrontend;
use pointsman_protocol::prompt::{BILLING_LINE, Route};

use super::chat::{Chat, Content, Message, Part, Rendered, Request, join};
use super::fallback::Fallback;
use super::python;
use super::tools::{Call, Tool, function};
use super::values::{flag, object};

/// Marks the end of a message that the model is to continue. Its space shows whether the template trims.
const END_MARK: &str = "CONTINUE_FINAL_MESSAGE_TAG ";

pub fn render(request: Request<'_>, frontend: VllmFrontend) -> Result<Rendered, Fallback> {
    let Chat { mut messages, tools, mut variables, effort, continues } = match request.route {
        Route::Messages if frontend == VllmFrontend::Rust => rust_frontend::convert_messages(request)?,
        Route::Messages => messages::convert(request, frontend)?,
        Route::Responses => responses::convert(request, frontend)?,
        _ => Chat::read(request)?,
    };
    let template = request.templates.get(tools.is_some())?;
    let hides_developer = !template.knows_developer && messages.iter().any(|message| message.role == "developer");
    if frontend == VllmFrontend::Rust {
        if hides_developer {
            messages = rust_frontend::without_developer(messages, template);
        }
        let takes_parts = rust_frontend::takes_parts(&messages, template);
        shape_contents(&mut messages, takes_parts, false);
        variables.insert(python::IS_NOT_PYTHON.into(), true.into());
    } else {
        shape_contents(&mut messages, template.takes_parts, template.takes_parts);
        if hides_developer {
            messages = without_developer(messages);
        }
    }
    let last = messages.last_mut().ok_or(Fallback::Request("no messages"))?;
    if continues {
        mark_end(&mut last.content)?;
    }

    variables.retain(|_, value| !value.is_none() && value.as_str() != Some("auto"));
    if let Some(effort) = effort {
        variables.entry("enable_thinking".into()).or_insert((effort != "none").into());
        variables.insert("reasoning_effort".into(), effort.into());
    }

    let tool = |tool: &Tool<'_>| function(tool.members(), tool.outer_defer_loading.map(Jinja::from));
    let absent = if frontend == VllmFrontend::Rust { Jinja::UNDEFINED } else { ().into() };
    variables.entry("tools".into()).or_insert(tools.map_or(absent, |tools| tools.iter().map(tool).collect()));
    variables.entry("documents".into()).or_insert(().into());
    if let Some(documents) = request.converter.member(request.body, "documents")? {
        variables.insert("documents".into(), documents);
    }
    let starts_reply = flag(request.body, "add_generation_prompt").unwrap_or(!continues);
    variables.insert("add_generation_prompt".into(), starts_reply.into());
    let messages = messages.into_iter().map(|message| message_value(message, request.route, frontend));
    variables.insert("messages".into(), messages.collect());

    let mut text = template.render(variables)?;
    if continues {
        let end =
            text.rfind(END_MARK.trim_end()).ok_or(Fallback::Request("a last message that cannot be continued"))?;
        text.truncate(if text[end..].starts_with(END_MARK) { end } else { text[..end].trim_end().len() });
    }
    Ok(text.into())
}

/// A list for a template that takes one, and else a string. A tool's result is a string unless it refers to tools.
fn shape_contents(messages: &mut [Message<'_>], takes_parts: bool, joins_empty_parts: bool) {
    for message in messages {
        let is_list = takes_parts && (message.role != "tool" || message.content.has_references());
        let mut parts = std::mem::take(&mut message.content).into_parts();
        if message.role == "system" {
            parts = parts.into_iter().filter_map(without_billing_line).collect();
        }
        message.content = if is_list {
            Content::Parts(parts)
        } else {
            let texts = parts.into_iter().map(Part::into_text).filter(|text| joins_empty_parts || !text.is_empty());
            Content::Text(join(texts, "\n"))
        };
    }
}

fn without_billing_line(part: Part<'_>) -> Option<Part<'_>> {
    match part {
        Part::Text(text) if text.starts_with(BILLING_LINE) => {
            let (_, rest) = text.split_once('\n').filter(|(_, rest)| !rest.is_empty())?;
            Some(Part::Text(rest.to_owned().into()))
        }
        other => Some(other),
    }
}

/// Developer messages become system messages, and those become one, at the start.
fn without_developer(mut messages: Vec<Message<'_>>) -> Vec<Message<'_>> {
    for message in messages.iter_mut().filter(|message| message.role == "developer") {
        message.role = "system".into();
    }
    if messages.iter().skip(1).all(|message| message.role != "system") {
        return messages;
    }

    let (system, rest): (Vec<_>, Vec<_>) = messages.into_iter().partition(|message| message.role == "system");
    let texts = system.into_iter().map(|message| message.content.joined("\n")).filter(|text| !text.is_empty());
    [Message::of_text("system", join(texts, "\n\n"))].into_iter().chain(rest).collect()
}

fn mark_end(content: &mut Content<'_>) -> Result<(), Fallback> {
    let text = match content {
        Content::Text(text) => Some(text),
        Content::Parts(parts) => match parts.last_mut() {
            Some(Part::Text(text)) => Some(text),
            _ => None,
        },
        Content::Absent => None,
    };
    text.ok_or(Fallback::Request("no text to continue"))?.to_mut().push_str(END_MARK);
    Ok(())
}

fn message_value(message: Message<'_>, route: Route, frontend: VllmFrontend) -> Jinja {
    let Message { role, content, reasoning, calls, call_id, name, tools, .. } = message;
    let is_reply = role == "assistant";
    let reasoning =
        reasoning.filter(|text| is_reply && (frontend != VllmFrontend::Rust || !text.is_empty())).map(Jinja::from);
    let calls =
        (is_reply && !calls.is_empty()).then(|| calls.iter().map(|call| call_value(call, route, frontend)).collect());
    let call_id = if role == "tool" { call_id.map(Jinja::from) } else { None };
    object([
        ("role", Some(Jinja::from(&*role))),
        ("content", Some(content.into_value())),
        ("tool_calls", calls),
        ("reasoning", reasoning.clone()),
        ("reasoning_content", reasoning),
        ("tool_call_id", call_id),
        ("name", name.map(Jinja::from)),
        ("tools", (role == "developer").then(|| tools.into())),
    ])
}

fn call_value(call: &Call<'_>, route: Route, frontend: VllmFrontend) -> Jinja {
    let id = ("id", call.id.as_deref().map(Jinja::from));
    let kind = ("type", Some("function".into()));
    if frontend == VllmFrontend::Rust {
        return object([id, kind, ("function", Some(call.function()))]);
    }
    // Validation sorts the keys, and the calls of `/v1/responses` are made after it.
    let sorted = || Jinja::from_pairs([("arguments", call.arguments.clone()), ("name", Jinja::from(&*call.name))]);
    object([id, ("function", Some(if route == Route::Responses { call.function() } else { sorted() })), kind])
}
