//! Converts a request to `/v1/responses` as SGLang's `entrypoints/openai/serving_responses.py` does.

use std::mem::take;

use pointsman_protocol::engines::SglangSettings;

use super::{OLD_RELEASE, default_thinking, keeps_later_system};
use crate::tokenize::chat::{Chat, Content, Message, Part, Request, UNKNOWN_ITEM, join};
use crate::tokenize::fallback::Fallback;
use crate::tokenize::responses::{self, Item};
use crate::tokenize::tools::{Tool, grammar};
use crate::tokenize::values::{field, flag, has};

const DEVELOPER_LABEL: &str = "Developer instructions:";
/// Starts an `encrypted_content` that SGLang wrote, and can unpack.
const PACKED_REASONING: &str = "sglang-reasoning-v1.";

pub fn convert(request: Request<'_>, settings: SglangSettings) -> Result<Chat<'_>, Fallback> {
    let Request { body, converter, .. } = request;
    let mut messages = Vec::new();
    for (number, item) in responses::items(request)?.into_iter().enumerate() {
        let Some(message) = message(item, settings)? else { continue };
        if settings.is_old && (message.reasoning.is_some() || (message.role == "system" && number > 0)) {
            return Err(OLD_RELEASE);
        }
        match messages.last_mut() {
            Some(last) if is_same_reply(last, &message) => merge(last, message),
            _ => messages.push(message),
        }
    }
    if !keeps_later_system(request, settings)? {
        let (system, others): (Vec<_>, Vec<_>) = messages.into_iter().partition(|message| message.role == "system");
        let texts: Vec<_> = system.into_iter().flat_map(|message| message.content.into_texts()).collect();
        let system = (!texts.is_empty()).then(|| Message::of_text("system", join(texts, "\n\n")));
        messages = system.into_iter().chain(others).collect();
    }

    let takes_default = field(body, "reasoning").is_some_and(|reasoning| reasoning.get("effort").is_none());
    let effort = if takes_default { Some("medium".into()) } else { responses::effort(body) };
    let mut variables = converter.template_arguments(body)?;
    if let Some(effort) = &effort {
        default_thinking(&mut variables, effort != "none");
    }
    Ok(Chat { messages, tools: Some(tools(request, settings)?), variables, effort, continues: false })
}

fn message(item: Item<'_>, settings: SglangSettings) -> Result<Option<Message<'_>>, Fallback> {
    Ok(Some(match item {
        Item::Message(message) if message.role == "developer" && settings.is_old => return Err(OLD_RELEASE),
        Item::Message(message) if message.role == "developer" => Message::new("system", labelled(message.content)),
        Item::Text(message) | Item::Message(message) => message,
        Item::Call { call, .. } => Message::of_call(call),
        Item::Output { call_id, content } => Message::of_result(call_id, Content::Text(content.joined(""))),
        Item::Reasoning { summary, content, encrypted } => {
            let texts = [summary, content].map(|parts| join(parts.into_texts().filter(|text| !text.is_empty()), "\n"));
            match texts.into_iter().find(|text| !text.is_empty()) {
                Some(text) => Message::of_reasoning(text),
                None if encrypted.is_some_and(|packed| packed.starts_with(PACKED_REASONING)) => {
                    return Err(UNKNOWN_ITEM);
                }
                None => return Ok(None),
            }
        }
        // SGLang refuses these, except for models with a converter of their own.
        Item::ToolSearchCall(_) | Item::ToolSearchOutput { .. } | Item::AdditionalTools(_) | Item::AgentMessage(_) => {
            return Err(UNKNOWN_ITEM);
        }
    }))
}

fn labelled(mut content: Content<'_>) -> Content<'_> {
    let first = match &mut content {
        Content::Text(text) => text,
        Content::Parts(parts) => match parts.first_mut() {
            Some(Part::Text(text)) => text,
            _ => return Content::Parts(vec![Part::Text(DEVELOPER_LABEL.into())]),
        },
        Content::Absent => return content,
    };
    *first = format!("{DEVELOPER_LABEL}\n{first}").into();
    content
}

fn is_same_reply(last: &Message<'_>, next: &Message<'_>) -> bool {
    let only_reasons = matches!(last.content, Content::Absent) && last.calls.is_empty() && last.phase.is_none();
    let calls_after_commentary = last.phase.as_deref() == Some("commentary") && !next.calls.is_empty();
    last.role == "assistant"
        && next.role == "assistant"
        && (last.phase == next.phase || only_reasons || calls_after_commentary)
}

fn merge<'a>(reply: &mut Message<'a>, next: Message<'a>) {
    reply.phase = next.phase.or(reply.phase.take());
    reply.calls.extend(next.calls);
    if let Some(reasoning) = next.reasoning {
        reply.reasoning = Some(join(reply.reasoning.take().into_iter().chain([reasoning]), "\n"));
    }
    let is_blank = |content: &Content<'_>| content.is_empty() && !matches!(content, Content::Parts(_));
    reply.content = match (take(&mut reply.content), next.content) {
        (earlier, later) if is_blank(&later) => earlier,
        (earlier, later) if is_blank(&earlier) => later,
        (Content::Text(earlier), Content::Text(later)) => Content::Text(join([earlier, later], "\n\n")),
        (earlier, later) => {
            let mut parts = earlier.into_parts();
            parts.extend(later.into_parts());
            Content::Parts(parts)
        }
    };
}

/// Only functions and custom tools are shown, and so not the members of a namespace.
fn tools(Request { body, converter, .. }: Request<'_>, settings: SglangSettings) -> Result<Vec<Tool<'_>>, Fallback> {
    let mut tools = Vec::new();
    for sent in converter.list(body, "tools", Ok)? {
        if settings.has_own_tool_format {
            return Err(Fallback::Request("tools that SGLang's parser writes in a way of its own"));
        }
        let tool = if has(sent, "type", "function") {
            Tool::read(sent, "parameters", converter)?
        } else if has(sent, "type", "custom") {
            let rule = grammar(sent)
                .map(|(syntax, rules)| format!("The payload must conform to this {syntax} grammar:\n{rules}"));
            let tool = Tool::of_custom(sent, rule, "The freeform text payload for this tool.");
            Tool { description: tool.description.filter(|description| !description.is_empty()), ..tool }
        } else {
            continue;
        };
        tools.push(Tool { strict: flag(sent, "strict").or(Some(false)), defer_loading: None, ..tool });
    }
    Ok(tools)
}
