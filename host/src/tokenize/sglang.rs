//! Makes the prompt that SGLang makes of a chat. It follows `entrypoints/openai/serving_chat.py` of SGLang 1.0.

mod messages;
mod responses;

use minijinja::Value as Jinja;
use pointsman_protocol::engines::{ReasoningParser, SglangSettings};
use pointsman_protocol::prompt::{Route, Value};

use super::chat::{Chat, Content, Message, Rendered, Request};
use super::fallback::Fallback;
use super::probes::LaterSystem;
use super::template::Template;
use super::tools::{Call, Tool, function};
use super::values::{Variables, field, flag, has, object, text};

const OLD_RELEASE: Fallback = Fallback::Request("reasoning or a system turn, for a release of SGLang before 1.0");
const UNKNOWN_REASONING: Fallback = Fallback::Request("reasoning that SGLang's parser treats in a way of its own");

pub fn render(request: Request<'_>, settings: SglangSettings) -> Result<Rendered, Fallback> {
    let Chat { mut messages, tools, mut variables, effort, continues } = match request.route {
        Route::Messages => messages::convert(request, settings)?,
        Route::Responses => responses::convert(request, settings)?,
        _ => read_chat(request)?,
    };
    let tools = callable(tools.unwrap_or_default(), request.body);
    let template = request.templates.get(!tools.is_empty())?;
    for message in &mut messages {
        message.content = shaped_content(std::mem::take(&mut message.content), &message.role, template);
    }
    let prefill = take_prefill(&mut messages, continues);
    if messages.is_empty() {
        return Err(Fallback::Request("no messages"));
    }

    add_defaults(&mut variables, effort.as_deref(), template, settings)?;
    let tools = (!tools.is_empty())
        .then(|| Jinja::from_iter(tools.iter().map(|tool| tool_value(tool, request.route, settings))));
    variables.entry("documents".into()).or_insert(().into());
    variables.insert("tools".into(), tools.into());
    variables.insert("add_generation_prompt".into(), true.into());
    variables.insert("messages".into(), messages.into_iter().map(message_value).collect());
    Ok(Rendered { text: template.render(variables)?, prefill })
}

/// A chat can ask for thinking in the words of several APIs.
fn read_chat(request: Request<'_>) -> Result<Chat<'_>, Fallback> {
    let mut chat = Chat::read(request)?;
    let reasoning = field(request.body, "reasoning");
    let thinking = field(request.body, "thinking");
    let efforts = [thinking, reasoning].into_iter().flatten().filter_map(|given| text(given, "effort"));
    chat.effort = efforts.chain(chat.effort).next().map(|effort| if effort == "off" { "none".into() } else { effort });

    let by_type = thinking.and_then(|thinking| field(thinking, "type")).map(|kind| !kind.is("disabled"));
    let by_effort = chat.effort.as_ref().map(|effort| effort != "none");
    let is_enabled = thinking.is_some() || reasoning.is_some_and(|reasoning| flag(reasoning, "enabled") == Some(true));
    if let Some(thinks) = by_type.or(by_effort).or(is_enabled.then_some(true)) {
        default_thinking(&mut chat.variables, thinks);
    }
    Ok(chat)
}

fn default_thinking(variables: &mut Variables, thinks: bool) {
    for switch in ["thinking", "enable_thinking"] {
        variables.entry(switch.into()).or_insert(thinks.into());
    }
}

fn keeps_later_system(request: Request<'_>, settings: SglangSettings) -> Result<bool, Fallback> {
    let is_shown = request.templates.get(false)?.later_system == LaterSystem::Shown;
    Ok(settings.supports_inline_system.unwrap_or(is_shown))
}

/// SGLang shows the model only what it may call.
fn callable<'a>(mut tools: Vec<Tool<'a>>, body: Value<'_>) -> Vec<Tool<'a>> {
    let Some(choice) = field(body, "tool_choice") else { return tools };
    if choice.is("none") || has(choice, "type", "none") {
        tools.clear();
    } else if let Some(chosen) = text(field(choice, "function").unwrap_or(choice), "name") {
        tools.retain(|tool| tool.name == chosen);
    }
    tools
}

/// A string stays one. A list stays one if the template seems to take lists, unless it is a tool's plain text.
fn shaped_content<'a>(content: Content<'a>, role: &str, template: &Template) -> Content<'a> {
    let may_be_list = template.seems_to_take_parts && (role != "tool" || content.has_references());
    if may_be_list && matches!(content, Content::Parts(_)) { content } else { Content::Text(content.joined(" ")) }
}

/// A last reply that is not to be continued is shown as the user's, unless it has reasoning.
fn take_prefill(messages: &mut Vec<Message<'_>>, continues: bool) -> String {
    let is_taken = |last: &mut Message<'_>| {
        last.role == "assistant" && matches!(last.content, Content::Text(_)) && (continues || last.reasoning.is_none())
    };
    match messages.pop_if(is_taken) {
        Some(last) if continues => return last.content.joined("").into_owned(),
        Some(last) => messages.push(Message::new("user", last.content)),
        None => {}
    }
    String::new()
}

/// The request's template arguments outrank the engine's defaults, and both outrank the request's effort.
fn add_defaults(
    variables: &mut Variables,
    effort: Option<&str>,
    template: &Template,
    settings: SglangSettings,
) -> Result<(), Fallback> {
    let defaults =
        settings.template_defaults.ok_or(Fallback::Request("an engine with template arguments of its own"))?;
    for (name, value) in defaults.switches() {
        variables.entry(name.into()).or_insert(value.into());
    }
    let argument = variables.remove("reasoning_effort").filter(|effort| !effort.is_none());
    let Some(effort) = argument.or(defaults.reasoning_effort.or(effort).map(Jinja::from)) else { return Ok(()) };
    let reads_effort = template.mentions("reasoning_effort");
    if reads_effort && (settings.reasoning_parser == ReasoningParser::Unknown || template.mentions("[THINK]")) {
        return Err(UNKNOWN_REASONING);
    }

    // Nemotron's template has a switch for a low effort.
    if effort.as_str() == Some("low") && template.mentions("truncate_history_thinking") {
        variables.entry("low_effort".into()).or_insert(true.into());
    }
    variables.insert("reasoning_effort".into(), effort);
    Ok(())
}

fn tool_value(tool: &Tool<'_>, route: Route, settings: SglangSettings) -> Jinja {
    let defer_loading = tool.outer_defer_loading;
    if !settings.keeps_tool_order {
        let mut members = Tool { strict: tool.strict.or(Some(false)), ..tool.clone() }.members();
        // The description comes before the name.
        members.swap(0, 1);
        return function(members, Some(defer_loading.into()));
    }
    let mut members = tool.members();
    match (route, tool.sent) {
        (Route::Chat, Some(sent)) => members
            .sort_by_cached_key(|(name, _)| sent.members().position(|(key, _)| key.is(name)).unwrap_or(usize::MAX)),
        // A key that was left out comes after those that were given.
        (Route::Messages, _) => members.sort_by_key(|(name, value)| (*name == "defer_loading", value.is_none())),
        _ => {}
    }
    function(members, defer_loading.map(Jinja::from))
}

fn message_value(message: Message<'_>) -> Jinja {
    let Message { role, content, reasoning, calls, call_id, name, phase, tools } = message;
    let is_user = role == "user";
    let role = ("role", Some(role.into()));
    let content = ("content", Some(content.into_value()));
    if is_user {
        return object([role, content]);
    }
    object([
        role,
        content,
        ("tool_call_id", call_id.map(Jinja::from)),
        ("name", name.map(Jinja::from)),
        ("phase", phase.map(Jinja::from)),
        ("reasoning_content", reasoning.map(Jinja::from)),
        ("tool_calls", (!calls.is_empty()).then(|| calls.iter().map(call_value).collect())),
        ("tools", tools),
    ])
}

fn call_value(call: &Call<'_>) -> Jinja {
    let id = Jinja::from(call.id.as_deref());
    Jinja::from_pairs([
        ("id", id),
        ("index", call.index.into()),
        ("type", "function".into()),
        ("function", call.function()),
    ])
}
