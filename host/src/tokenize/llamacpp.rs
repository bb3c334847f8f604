//! Makes the prompt that llama.cpp's server makes of a request. It follows `server-chat.cpp` and `common/chat.cpp`.

use minijinja::Value as Jinja;
use pointsman_protocol::engines::TemplateCaps;
use pointsman_protocol::prompt::{Route, Value, without_billing_stamp};

use super::anthropic::{self, Block};
use super::chat::{Chat, Content, Message, Part, Rendered, Request, UNKNOWN_ITEM, join};
use super::fallback::Fallback;
use super::python;
use super::responses::{self, Item};
use super::tools::{Call, Tool, function};
use super::values::{flag, has, object, text};

pub fn render(request: Request<'_>, caps: TemplateCaps) -> Result<Rendered, Fallback> {
    let Chat { mut messages, tools, mut variables, .. } = match request.route {
        Route::Messages => of_messages(request)?,
        Route::Responses => of_responses(request)?,
        _ => of_chat(request)?,
    };
    let tools = tools.filter(|tools| !tools.is_empty());
    let template = request.templates.get(tools.is_some())?;
    if messages.last().ok_or(Fallback::Request("no messages"))?.role == "assistant" {
        return Err(Fallback::Request("the start of a reply, which llama.cpp opens as its build and its flags say"));
    }
    // gpt-oss is the one model whose developer messages are kept.
    if !template.mentions("<|channel|>") {
        for message in messages.iter_mut().filter(|message| message.role == "developer") {
            message.role = "system".into();
        }
    }
    if !caps.system_role && messages.iter().any(|message| message.role == "system") {
        return Err(Fallback::Request("a system message, for a template that has none"));
    }

    let starts_reply = flag(request.body, "add_generation_prompt").unwrap_or(true);
    variables.entry("enable_thinking".into()).or_insert(true.into());
    variables.insert(python::IS_NOT_PYTHON.into(), true.into());
    for (name, format) in [("date_string", "%d %b %Y"), ("datetime", "%b %d %Y")] {
        variables.entry(name.into()).or_insert_with(|| python::strftime_now(format).ok().into());
    }
    if let Some(tools) = tools {
        variables.insert("tools".into(), tools.into_iter().map(tool_value).collect());
    }
    variables.insert("add_generation_prompt".into(), starts_reply.into());
    variables.insert("messages".into(), messages.into_iter().map(|message| message_value(message, caps)).collect());

    let mut text = template.render(variables)?;
    // Gemma 4's template may close the model's turn after a tool's result, and llama.cpp opens another.
    if starts_reply && text.ends_with("<turn|>\n") {
        text.push_str("<|turn>model\n");
    }
    Ok(text.into())
}

/// llama.cpp does not know `reasoning` as another name for `reasoning_content`.
fn of_chat(request: Request<'_>) -> Result<Chat<'_>, Fallback> {
    let mut chat = Chat::read(request)?;
    let reasonings =
        request.converter.list(request.body, "messages", |message| Ok(text(message, "reasoning_content")))?;
    for (message, reasoning) in chat.messages.iter_mut().zip(reasonings) {
        message.reasoning = reasoning;
    }
    Ok(chat)
}

fn of_messages(request: Request<'_>) -> Result<Chat<'_>, Fallback> {
    let Request { body, converter, .. } = request;
    let mut messages = Vec::new();
    match anthropic::system(request)? {
        Content::Absent => {}
        system => {
            let text: String = system.into_texts().map(|text| without_billing_stamp(&text)).collect();
            messages.push(Message::of_text("system", text));
        }
    }

    for turn in anthropic::turns(request)? {
        let mut message = Message::new(turn.role, Content::Absent);
        let mut parts = Vec::new();
        let mut results = Vec::new();
        for block in turn.blocks {
            match block {
                Block::Text(text) => parts.push(Part::Text(text)),
                Block::Thinking(text) if !text.is_empty() => {
                    message.reasoning.get_or_insert_default().to_mut().push_str(&text)
                }
                Block::ToolUse(call) => message.calls.push(call),
                Block::ToolResult { call_id, content } => {
                    results.push(Message::of_result(call_id, Content::Text(content.joined(""))))
                }
                _ => {}
            }
        }
        if !parts.is_empty() || !message.calls.is_empty() || message.reasoning.is_some() {
            let content = if turn.is_string { Content::simplest(parts) } else { Content::Parts(parts) };
            messages.push(Message { content, ..message });
        }
        messages.append(&mut results);
    }

    let tools = converter.list(body, "tools", |tool| Tool::read(tool, "input_schema", converter))?;
    Ok(Chat { messages, tools: Some(tools), variables: converter.template_arguments(body)?, ..Chat::default() })
}

fn of_responses(request: Request<'_>) -> Result<Chat<'_>, Fallback> {
    let Request { body, converter, .. } = request;
    let mut messages: Vec<Message<'_>> = Vec::new();
    if has(body, "instructions", "") {
        messages.push(Message::of_text("system", ""));
    }
    for item in responses::items(request)? {
        let message = match item {
            Item::Text(message) => message,
            Item::Message(message) => Message { content: Content::Parts(message.content.into_parts()), ..message },
            Item::Reasoning { content, .. } => Message::of_reasoning(content.into_texts().next().ok_or(UNKNOWN_ITEM)?),
            Item::Call { call, .. } => Message::of_call(call),
            Item::Output { call_id, content } => Message::of_result(call_id, content),
            _ => return Err(UNKNOWN_ITEM),
        };
        match messages.last_mut() {
            Some(reply) if reply.role == "assistant" && message.role == "assistant" => {
                let mut parts = std::mem::take(&mut reply.content).into_parts();
                parts.extend(message.content.into_parts());
                reply.content = Content::Parts(parts);
                reply.reasoning = message.reasoning.or(reply.reasoning.take());
                reply.calls.extend(message.calls);
            }
            _ => messages.push(message),
        }
    }

    let functions = converter.list(body, "tools", Ok)?.into_iter().filter(|tool| has(*tool, "type", "function"));
    let tools = functions.map(|tool| Tool::read(tool, "parameters", converter)).collect::<Result<_, _>>()?;
    Ok(Chat { messages, tools: Some(tools), variables: converter.template_arguments(body)?, ..Chat::default() })
}

fn tool_value(Tool { name, description, parameters, .. }: Tool<'_>) -> Jinja {
    let parameters = parameters.unwrap_or_else(|| object([]));
    let description = description.unwrap_or_default();
    function(vec![("name", name.into()), ("description", description.into()), ("parameters", parameters)], None)
}

fn message_value(message: Message<'_>, caps: TemplateCaps) -> Jinja {
    let Message { role, content, reasoning, calls, call_id, name, .. } = message;
    let content = if content.is_empty() { Content::Text("".into()) } else { content };
    let content = match (caps.string_content, caps.typed_content) {
        (true, false) => Content::Text(join(content.into_texts().skip_while(|text| text.is_empty()), "\n")),
        (false, true) => Content::Parts(content.into_parts()),
        _ => content,
    };
    let [reasoning, name, call_id] =
        [reasoning, name, call_id].map(|text| text.filter(|text| !text.is_empty()).map(Jinja::from));
    object([
        ("role", Some(role.into())),
        ("content", Some(content.into_value())),
        ("reasoning_content", reasoning),
        ("name", name),
        ("tool_call_id", call_id),
        ("tool_calls", (!calls.is_empty()).then(|| calls.into_iter().map(|call| call_value(call, caps)).collect())),
    ])
}

fn call_value(mut call: Call<'_>, caps: TemplateCaps) -> Jinja {
    if !caps.object_arguments {
        call.arguments = call.sent_arguments.map_or("{}".into(), as_string);
    }
    object([("type", Some("function".into())), ("function", Some(call.function())), ("id", call.id.map(Jinja::from))])
}

fn as_string(arguments: Value<'_>) -> Jinja {
    if let Some(text) = arguments.string() {
        return text.into();
    }
    let mut compact = Vec::new();
    arguments.write_compact(&mut compact);
    String::from_utf8_lossy(&compact).into()
}
