//! Converts a request to `/v1/messages` as `vllm/entrypoints/anthropic/serving.py` does.

use pointsman_protocol::engines::VllmFrontend;
use pointsman_protocol::prompt::{BILLING_LINE, Value};

use super::tools;
use crate::tokenize::anthropic::{self, Block, Turn};
use crate::tokenize::chat::{Chat, Content, Message, Part, Request, join};
use crate::tokenize::fallback::Fallback;
use crate::tokenize::probes::LaterSystem;
use crate::tokenize::template::Template;
use crate::tokenize::values::Text;

const THINKING_EFFORTS: [&str; 5] = ["low", "medium", "high", "xhigh", "max"];

pub fn convert(request: Request<'_>, frontend: VllmFrontend) -> Result<Chat<'_>, Fallback> {
    let Request { body, templates, converter, .. } = request;
    let turns = anthropic::turns(request)?;
    let tools = tools::of_messages(request, &turns)?;
    let has_prefill = turns.last().is_some_and(|turn| turn.role == "assistant");
    if has_prefill && frontend == VllmFrontend::Unknown {
        return Err(Fallback::Request("the start of a reply, which some engines continue and others close"));
    }

    let mut system = system(request)?;
    let gathers_system = templates.all().any(|template| template.later_system == LaterSystem::Refused);
    let mut messages = Vec::new();
    for turn in turns {
        if turn.role != "system" {
            add_turn(turn, &mut messages);
            continue;
        }
        let text = system_text(turn.into_texts());
        if gathers_system {
            system.to_mut().push_str(&text);
        } else if !text.is_empty() {
            messages.push(Message::of_text("system", text));
        }
    }
    if !system.is_empty() {
        messages.insert(0, Message::of_text("system", system));
    }

    let effort = if is_thinking_off(body) {
        Some(effort_without_thinking(templates.get(false)?).into())
    } else {
        anthropic::effort(body)
    };
    Ok(Chat { messages, tools, variables: converter.template_arguments(body)?, effort, continues: false })
}

pub fn is_thinking_off(body: Value<'_>) -> bool {
    matches!(anthropic::thinking(body).as_deref(), Some("disabled" | "between_tools"))
}

pub fn system(request: Request<'_>) -> Result<Text<'_>, Fallback> {
    Ok(match anthropic::system(request)? {
        Content::Text(text) => text,
        blocks => system_text(blocks.into_texts()),
    })
}

fn system_text<'a>(blocks: impl Iterator<Item = Text<'a>>) -> Text<'a> {
    join(blocks.filter(|text| !text.starts_with(BILLING_LINE)), "")
}

/// Tool results come first, and then the rest of the turn as one message.
fn add_turn<'a>(turn: Turn<'a>, messages: &mut Vec<Message<'a>>) {
    let mut message = Message::new(turn.role, Content::Absent);
    let mut parts = Vec::new();
    for block in turn.blocks {
        match block {
            Block::Text(text) if turn.is_string || !text.is_empty() => parts.push(Part::Text(text)),
            Block::Thinking(text) => message.reasoning.get_or_insert_default().to_mut().push_str(&text),
            Block::ToolUse(call) => message.calls.push(call),
            Block::ToolResult { call_id, content } => messages.push(Message::of_result(call_id, result(content))),
            _ => {}
        }
    }
    if turn.role != "user" || !parts.is_empty() {
        messages.push(Message { content: Content::simplest(parts), ..message });
    }
}

/// The references, and then all the text as one part.
pub fn result(content: Content<'_>) -> Content<'_> {
    let (mut parts, texts): (Vec<_>, Vec<_>) = content.into_parts().into_iter().partition(Part::is_reference);
    let text = Content::Parts(texts).joined("\n");
    if !text.is_empty() {
        parts.push(Part::Text(text));
    }
    Content::simplest(parts)
}

/// A model that cannot stop thinking gets a low effort. Its template refuses `none`, or takes it for another effort.
fn effort_without_thinking(template: &Template) -> &'static str {
    let sample = |effort: &str| {
        template.sample([("reasoning_effort", effort.into()), ("enable_thinking", (effort != "none").into())])
    };
    let off = sample("none");
    if off.is_none() || THINKING_EFFORTS.into_iter().any(|effort| sample(effort) == off) { "low" } else { "none" }
}
