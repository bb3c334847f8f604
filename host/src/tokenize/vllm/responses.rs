//! Converts a request to `/v1/responses` as `vllm/entrypoints/openai/responses/utils.py` does.

use std::collections::HashSet;

use pointsman_protocol::engines::VllmFrontend;
use pointsman_protocol::prompt::Value;

use super::tools;
use crate::tokenize::chat::{Chat, Content, Message, Part, Request};
use crate::tokenize::fallback::Fallback;
use crate::tokenize::responses::{self, Item};
use crate::tokenize::values::{field, has};

pub fn convert(request: Request<'_>, frontend: VllmFrontend) -> Result<Chat<'_>, Fallback> {
    let Request { body, converter, .. } = request;
    let items = responses::items(request)?;
    let tools = tools::of_responses(request, &items)?;
    let template = request.templates.get(tools.is_some())?;
    let referable: HashSet<_> = if tools::shows_references(template) {
        tools.iter().flatten().map(|tool| &*tool.name).collect()
    } else {
        HashSet::new()
    };

    let mut messages = Vec::new();
    for item in items {
        match item {
            Item::Message(message) if message.role == "assistant" => {
                let content = match frontend {
                    VllmFrontend::Rust => message.content,
                    _ => Content::Text(message.content.into_texts().next().unwrap_or_default()),
                };
                add_to_reply(&mut messages, Message::new("assistant", content));
            }
            Item::Text(message) | Item::Message(message) => messages.push(message),
            Item::Reasoning { summary, content, .. } => {
                let text = content.into_texts().chain(summary.into_texts()).next().unwrap_or_default();
                add_to_reply(&mut messages, Message::of_reasoning(text));
            }
            Item::Call { mut call, namespace } => {
                if let Some(namespace) = namespace {
                    call.name = tools::flat_name(&namespace, &call.name).into();
                }
                add_to_reply(&mut messages, Message::of_call(call));
            }
            Item::ToolSearchCall(mut call) => {
                call.name = tools::SEARCH.into();
                add_to_reply(&mut messages, Message::of_call(call));
            }
            Item::Output { call_id, content } => messages.push(Message::of_result(call_id, content)),
            Item::ToolSearchOutput { call_id, tools: found } => {
                let found = tools::found(&found, converter)?;
                let content = if !found.is_empty() && found.iter().all(|tool| referable.contains(&*tool.name)) {
                    Content::Parts(found.into_iter().map(|tool| Part::ToolReference(tool.name)).collect())
                } else {
                    Content::Text(tools::schema_lines(&found, converter)?)
                };
                messages.push(Message::of_result(call_id, content));
            }
            Item::AgentMessage(content) => messages.push(Message::of_text("user", content.joined(""))),
            Item::AdditionalTools(_) => {}
        }
    }
    let variables = converter.template_arguments(body)?;
    Ok(Chat { messages, tools, variables, effort: responses::effort(body), continues: ends_unfinished(body) })
}

/// The items of one reply become one message, which has room for one text, one reasoning and any number of calls.
fn add_to_reply<'a>(messages: &mut Vec<Message<'a>>, mut item: Message<'a>) {
    match messages.last_mut().filter(|last| last.role == "assistant") {
        Some(reply) if !item.calls.is_empty() => reply.calls.append(&mut item.calls),
        Some(reply) if item.reasoning.is_some() && reply.reasoning.is_none() => reply.reasoning = item.reasoning,
        Some(reply) if item.reasoning.is_none() && matches!(reply.content, Content::Absent) => {
            reply.content = item.content
        }
        _ => messages.push(item),
    }
}

fn ends_unfinished(body: Value<'_>) -> bool {
    let items = field(body, "input").into_iter().flat_map(Value::elements);
    items.filter(|item| !has(*item, "type", "additional_tools")).last().is_some_and(|last| {
        let is_text = field(last, "type").is_none_or(|kind| kind.is("message") || kind.is("reasoning"));
        is_text && (has(last, "status", "in_progress") || has(last, "status", "incomplete"))
    })
}
