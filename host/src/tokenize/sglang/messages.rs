//! Converts a request to `/v1/messages` as SGLang's `entrypoints/anthropic/serving.py` does.

use pointsman_protocol::engines::{ReasoningParser, SglangSettings};

use super::{OLD_RELEASE, UNKNOWN_REASONING, keeps_later_system};
use crate::tokenize::anthropic::{self, Block, Turn};
use crate::tokenize::chat::{Chat, Content, Message, Part, Request, join};
use crate::tokenize::fallback::Fallback;
use crate::tokenize::python::is_space;
use crate::tokenize::template::Template;
use crate::tokenize::tools::Tool;
use crate::tokenize::values::{Text, Variables, field};

pub fn convert(request: Request<'_>, settings: SglangSettings) -> Result<Chat<'_>, Fallback> {
    let mut system: Vec<_> = match anthropic::system(request)? {
        Content::Text(text) if text.chars().all(is_space) => Vec::new(),
        blocks => blocks.into_texts().filter(|text| !text.is_empty()).collect(),
    };
    let keeps_later_system = keeps_later_system(request, settings)?;
    let turns = anthropic::turns(request)?;
    let last_question = turns.iter().rposition(|turn| turn.role == "user").unwrap_or(0);
    let first_of_others = turns.iter().position(|turn| turn.role != "system").unwrap_or(turns.len());

    let mut messages = Vec::new();
    for (number, turn) in turns.into_iter().enumerate() {
        match turn.role {
            "system" if settings.is_old => return Err(OLD_RELEASE),
            "system" if turn.is_transient && number < last_question => {}
            "system" if !keeps_later_system && number < first_of_others => system.extend(trimmed_text(turn)),
            "system" if !keeps_later_system => add_note(trimmed_text(turn), &mut messages),
            _ => add_turn(turn, &mut messages, request, settings)?,
        }
    }
    if !system.is_empty() {
        messages.insert(0, Message::of_text("system", join(system, "\n")));
    }

    let variables = match anthropic::thinking(request.body) {
        Some(kind) => switch_thinking(kind != "disabled", request.templates.get(false)?, settings.reasoning_parser)?,
        None => Variables::new(),
    };
    let effort = anthropic::effort(request.body).map(|effort| if effort == "xhigh" { "max".into() } else { effort });
    Ok(Chat { messages, tools: Some(tools(request)?), variables, effort, continues: false })
}

/// The tools that Anthropic's own servers would run are left out.
fn tools(Request { body, converter, .. }: Request<'_>) -> Result<Vec<Tool<'_>>, Fallback> {
    let mut tools = Vec::new();
    for sent in converter.list(body, "tools", Ok)? {
        if field(sent, "type").is_none_or(|kind| kind.is("custom")) {
            let tool = Tool::of_anthropic(sent, converter)?;
            tools.push(Tool { strict: tool.strict.or(Some(false)), outer_defer_loading: tool.defer_loading, ..tool });
        }
    }
    Ok(tools)
}

fn trimmed_text(turn: Turn<'_>) -> Option<Text<'_>> {
    let texts = turn.into_texts().map(|text| Text::from(text.trim_matches(is_space).to_owned()));
    Some(join(texts.filter(|text| !text.is_empty()), "\n")).filter(|text| !text.is_empty())
}

/// Where a system turn cannot stay, its text ends the user's or the tool's message before it.
fn add_note<'a>(text: Option<Text<'a>>, messages: &mut Vec<Message<'a>>) {
    let Some(text) = text else { return };
    let note = format!("<system>{text}</system>");
    match messages.last_mut().filter(|last| last.role != "assistant").map(|last| &mut last.content) {
        Some(Content::Parts(parts)) => parts.push(Part::Text(note.into())),
        Some(Content::Text(text)) if !text.is_empty() => text.to_mut().extend(["\n\n", &note]),
        Some(empty) => *empty = Content::Text(note.into()),
        None => messages.push(Message::of_text("user", note)),
    }
}

/// Text and tool results keep their order.
fn add_turn<'a>(
    turn: Turn<'a>,
    messages: &mut Vec<Message<'a>>,
    request: Request<'_>,
    settings: SglangSettings,
) -> Result<(), Fallback> {
    let mut message = Message::new(turn.role, Content::Absent);
    let mut parts = Vec::new();
    let mut thoughts = Vec::new();
    for block in turn.blocks {
        match block {
            Block::Text(text) => parts.push(Part::Text(text)),
            Block::Thinking(text) if !text.is_empty() => thoughts.push(text),
            Block::ToolUse(call) => message.calls.push(call),
            Block::ToolResult { call_id, content } => {
                if !parts.is_empty() {
                    messages.push(Message::new("user", Content::simplest(std::mem::take(&mut parts))));
                }
                for run in runs(content) {
                    let call_id = request.converter.copied(call_id.as_deref().unwrap_or_default().to_owned())?;
                    messages.push(Message::of_result(Some(call_id), Content::simplest(run)));
                }
            }
            _ => {}
        }
    }

    if !thoughts.is_empty() {
        let thoughts = join(thoughts, "\n");
        match settings.reasoning_parser {
            _ if settings.is_old => return Err(OLD_RELEASE),
            ReasoningParser::Absent => {}
            ReasoningParser::Unknown => return Err(UNKNOWN_REASONING),
            ReasoningParser::Known { .. } if request.templates.get(false)?.reads_reasoning_content => {
                message.reasoning = Some(thoughts)
            }
            ReasoningParser::Known { marks: [start, end], .. } => {
                parts.insert(0, Part::Text(format!("{start}{thoughts}\n{end}").into()))
            }
        }
    }
    if turn.role != "user" || !parts.is_empty() {
        messages.push(Message { content: Content::simplest(parts), ..message });
    }
    Ok(())
}

/// A result becomes one message for each run of text and for each run of references, and at least one.
fn runs(content: Content<'_>) -> Vec<Vec<Part<'_>>> {
    let mut runs: Vec<Vec<Part<'_>>> = vec![Vec::new()];
    for part in content.into_parts().into_iter().filter(|part| !matches!(part, Part::Text(text) if text.is_empty())) {
        match runs.last_mut() {
            Some(run) if run.last().is_none_or(|last| last.is_reference() == part.is_reference()) => run.push(part),
            _ => runs.push(vec![part]),
        }
    }
    runs
}

/// SGLang sets its parser's switch, unless its patterns find another in the template's source. Those patterns are not
/// modelled, so a template that reacts to another switch is not predicted.
fn switch_thinking(thinks: bool, template: &Template, parser: ReasoningParser) -> Result<Variables, Fallback> {
    let own = match parser {
        ReasoningParser::Absent => return Ok(Variables::new()),
        ReasoningParser::Known { switch, .. } => switch,
        ReasoningParser::Unknown if template.mentions("reasoning_effort") => return Err(UNKNOWN_REASONING),
        ReasoningParser::Unknown => None,
    };
    let usual = template.sample([]);
    let mut others = ["enable_thinking", "thinking"].into_iter().filter(|switch| Some(*switch) != own);
    if others.any(|switch| template.sample([(switch, thinks.into())]) != usual) {
        return Err(UNKNOWN_REASONING);
    }
    Ok(own.map(|switch| (switch.to_owned(), thinks.into())).into_iter().collect())
}
