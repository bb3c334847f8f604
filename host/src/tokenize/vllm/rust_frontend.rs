//! Where vLLM's Rust frontend, `vllm-rs`, makes another prompt than its Python one.

use std::collections::HashMap;
use std::mem::take;

use pointsman_protocol::prompt::BILLING_LINE;

use super::{messages, tools, without_billing_line};
use crate::tokenize::anthropic::{self, Block, Turn};
use crate::tokenize::chat::{Chat, Content, Message, Part, Request, UNKNOWN_ITEM};
use crate::tokenize::fallback::Fallback;
use crate::tokenize::template::Template;
use crate::tokenize::tools::Tool;

/// Converts a request to `/v1/messages`. Text and tool results keep their order, and a last reply is continued.
pub fn convert_messages(request: Request<'_>) -> Result<Chat<'_>, Fallback> {
    let Request { body, converter, .. } = request;
    let turns = anthropic::turns(request)?;
    let tools = tools::of_messages(request, &turns)?.filter(|tools| !tools.is_empty());
    let template = request.templates.get(tools.is_some())?;
    let by_name: HashMap<_, _> = tools.iter().flatten().map(|tool| (&*tool.name, tool)).collect();

    let system = messages::system(request)?;
    let system = without_billing_line(Part::Text(system)).map(Part::into_text).filter(|text| !text.is_empty());
    let mut messages = Vec::from_iter(system.map(|text| Message::of_text("system", text)));
    for turn in turns {
        add_turn(turn, &mut messages);
    }
    for message in messages.iter_mut().filter(|message| message.content.has_references()) {
        if !tools::shows_references(template) {
            message.content = with_schemas(take(&mut message.content), &by_name, request)?;
        }
    }

    let continues = messages.last().is_some_and(|last| last.role == "assistant" && last.calls.is_empty());
    let effort = if messages::is_thinking_off(body) { Some("none".into()) } else { anthropic::effort(body) };
    Ok(Chat { messages, tools, variables: converter.template_arguments(body)?, effort, continues })
}

/// A system turn becomes a developer's message.
fn add_turn<'a>(turn: Turn<'a>, messages: &mut Vec<Message<'a>>) {
    let role = if turn.role == "system" { "developer" } else { turn.role };
    let mut message = Message::new(role, Content::Absent);
    let mut parts = Vec::new();
    for block in turn.blocks {
        match block {
            Block::Text(text) if turn.role == "system" && text.starts_with(BILLING_LINE) => {}
            Block::Text(text) if !text.is_empty() || role == "assistant" => parts.push(Part::Text(text)),
            Block::Thinking(text) => message.reasoning.get_or_insert_default().to_mut().push_str(&text),
            Block::ToolUse(call) => message.calls.push(call),
            Block::ToolResult { call_id, content } => {
                if !parts.is_empty() {
                    messages.push(Message::new(role, Content::Parts(take(&mut parts))));
                }
                messages.push(Message::of_result(call_id, messages::result(content)));
            }
            _ => {}
        }
    }
    if role == "assistant" || !parts.is_empty() {
        messages.push(Message { content: Content::Parts(parts), ..message });
    }
}

/// Puts each tool's schema in the place of its name.
fn with_schemas<'a>(
    result: Content<'a>,
    tools: &HashMap<&str, &Tool<'_>>,
    request: Request<'_>,
) -> Result<Content<'a>, Fallback> {
    let mut parts = result.into_parts();
    for part in &mut parts {
        if let Part::ToolReference(name) = part {
            let tool = Tool { sent: None, ..(*tools.get(&**name).ok_or(UNKNOWN_ITEM)?).clone() };
            *part = Part::Text(tools::schema_lines(&[tool], request.converter)?);
        }
    }
    Ok(Content::Parts(parts))
}

/// Developer messages at the start join the system message. A later one becomes a system message where it is, or, if
/// the template would not show that, joins the user's next message, or else the last one.
pub fn without_developer<'a>(messages: Vec<Message<'a>>, template: &Template) -> Vec<Message<'a>> {
    let opening = messages.iter().take_while(|message| matches!(&*message.role, "system" | "developer")).count();
    let joins_opening = messages[..opening].iter().any(|message| message.role == "developer");
    let mut placed = Vec::new();
    let mut waiting = None;
    for (number, mut message) in messages.into_iter().enumerate() {
        if number < opening && joins_opening {
            add_to_last(&mut placed, "system", message.content);
        } else if message.role == "developer" && template.abilities.shows_system_after_reply {
            placed.push(Message::new("system", message.content));
        } else if message.role == "developer" {
            append(waiting.get_or_insert_default(), message.content);
        } else {
            match waiting.take() {
                Some(mut content) if message.role == "user" => {
                    append(&mut content, message.content);
                    message.content = content;
                }
                Some(content) => add_to_last(&mut placed, "user", content),
                None => {}
            }
            placed.push(message);
        }
    }
    if let Some(content) = waiting {
        add_to_last(&mut placed, "user", content);
    }
    placed
}

fn add_to_last<'a>(messages: &mut Vec<Message<'a>>, role: &'static str, content: Content<'a>) {
    match messages.last_mut() {
        Some(last) if last.role == role => append(&mut last.content, content),
        _ => messages.push(Message::new(role, content)),
    }
}

/// The two texts that meet become one, with an empty line between them.
fn append<'a>(content: &mut Content<'a>, more: Content<'a>) {
    let is_blank = |content: &Content<'_>| match content {
        Content::Parts(parts) => parts.is_empty() || matches!(&parts[..], [Part::Text(only)] if only.is_empty()),
        other => other.is_empty(),
    };
    if is_blank(content) {
        *content = more;
    } else if !is_blank(&more) {
        let mut parts = take(content).into_parts();
        let mut more = more.into_parts().into_iter();
        if let Some(Part::Text(last)) = parts.last_mut()
            && let Some(first) = more.next()
        {
            last.to_mut().extend(["\n\n", &first.into_text()]);
        }
        parts.extend(more);
        *content = Content::Parts(parts);
    }
}

/// Content goes as parts if the template shows the parts of every message, or shows nothing else.
pub fn takes_parts(messages: &[Message<'_>], template: &Template) -> bool {
    let shows_parts = |role: &str| template.abilities.shows_parts_of.contains(&role);
    messages.iter().all(|message| shows_parts(&message.role))
        || (!template.abilities.shows_strings && shows_parts("user"))
}
