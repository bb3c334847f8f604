//! Rewrites a request to `/v1/messages` or `/v1/responses` as the chat that its engine makes of it.
//!
//! Tools and arguments are copied as text, since a template prints their keys and numbers as they were sent. Whatever
//! is not modelled here is refused: wrong tokens would hide a cache hit that the text can still find.

use std::borrow::Cow;

use pointsman_protocol::engines::Conversion;
use pointsman_protocol::prompt::{BILLING_LINE, Document, Route, Value};
use serde_json::json;

use super::fallback::Fallback;
use super::values::{Converter, field};

const UNKNOWN_ITEM: Fallback = Fallback::Request("an item whose place in the prompt only the engine knows");

/// Each member is JSON.
#[derive(Default)]
struct Message {
    role: &'static str,
    content: Option<String>,
    reasoning: Option<String>,
    calls: Vec<String>,
    call_id: Option<String>,
}

struct Chat {
    engine: Conversion,
    messages: Vec<Message>,
    counter: Converter,
}

pub fn convert(route: Route, body: Value<'_>, engine: Conversion) -> Result<Document, Fallback> {
    let mut chat = Chat { engine, messages: Vec::new(), counter: Converter::default() };
    let (effort, schema) = match route {
        Route::Messages => (chat.read_messages(body)?, "input_schema"),
        _ => (chat.read_responses(body)?, "parameters"),
    };
    let tools: Vec<_> = list(body, "tools").map(|tool| chat.tool(tool, schema)).collect::<Result<_, _>>()?;
    let chosen = field(body, "tool_choice").map(|choice| match field(choice, "name") {
        Some(name) => format!(r#"{{"function":{{"name":{}}}}}"#, name.json()),
        None => field(choice, "type").unwrap_or(choice).json(),
    });
    let chat = object([
        ("messages", Some(array(chat.messages.into_iter().map(Message::json)))),
        ("tools", (!tools.is_empty()).then(|| array(tools))),
        ("tool_choice", chosen),
        ("reasoning_effort", effort),
        ("cache_salt", copy(body, "cache_salt")),
        ("chat_template_kwargs", copy(body, "chat_template_kwargs")),
    ]);
    Document::parse(chat.into()).map_err(|_| Fallback::TooLarge)
}

impl Chat {
    /// Returns the reasoning effort.
    fn read_messages(&mut self, body: Value<'_>) -> Result<Option<String>, Fallback> {
        if let Some(system) = field(body, "system") {
            let is_kept = |text: &Cow<'_, str>| self.engine.keeps_billing_line || !text.starts_with(BILLING_LINE);
            let blocks = texts(system)?.into_iter().filter(|text| !text.is_empty() && is_kept(text));
            let text =
                system.string().unwrap_or_else(|| blocks.collect::<Vec<_>>().join(self.engine.system_separator).into());
            self.messages.extend((!text.is_empty()).then(|| Message::of("system", json!(text).to_string())));
        }
        for message in list(body, "messages") {
            // Where a system message in mid-conversation goes depends on the template.
            let role = self.kind(message, "role", &["user", "assistant"])?;
            match field(message, "content").ok_or(UNKNOWN_ITEM)? {
                text if text.is_string() => self.messages.push(Message::of(role, text.json())),
                blocks => self.read_blocks(role, blocks)?,
            }
        }
        let is_off = body.pointer("/thinking/type").is_some_and(|kind| kind.is("disabled"));
        Ok(is_off.then(|| json!("none").to_string()).or_else(|| body.pointer("/output_config/effort").map(Value::json)))
    }

    fn read_blocks(&mut self, role: &'static str, blocks: Value<'_>) -> Result<(), Fallback> {
        let (mut message, mut parts, mut thoughts) =
            (Message { role, ..Message::default() }, Vec::new(), None::<String>);
        for block in blocks.elements() {
            match self.kind(block, "type", &["text", "thinking", "tool_use", "tool_result"])? {
                "text" => parts.extend(field(block, "text").filter(|text| !text.is("")).map(Value::json)),
                "thinking" => thoughts.get_or_insert_default().extend(field(block, "thinking").and_then(Value::string)),
                "tool_use" => message.calls.push(call(copy(block, "id"), block, "input")),
                _ if role != "user" => return Err(UNKNOWN_ITEM),
                _ => {
                    if self.engine.keeps_block_order && !parts.is_empty() {
                        self.messages.push(Message::of(role, array(parts.drain(..))));
                    }
                    let result = field(block, "content").map(texts).transpose()?.unwrap_or_default().join("\n");
                    let result = Message::of("tool", json!(result).to_string());
                    self.messages.push(Message { call_id: copy(block, "tool_use_id"), ..result });
                }
            }
        }
        (message.content, message.reasoning) =
            ((!parts.is_empty()).then(|| array(parts)), thoughts.map(|it| json!(it).to_string()));
        self.messages.extend((role != "user" || message.content.is_some()).then_some(message));
        Ok(())
    }

    /// Likewise.
    fn read_responses(&mut self, body: Value<'_>) -> Result<Option<String>, Fallback> {
        if field(body, "previous_response_id").is_some() {
            return Err(Fallback::Request("a history that its engine has stored"));
        }
        let instructions = field(body, "instructions").filter(|text| !text.is(""));
        self.messages.extend(instructions.map(|text| Message::of("system", text.json())));
        self.messages
            .extend(field(body, "input").filter(|it| it.is_string()).map(|text| Message::of("user", text.json())));
        for item in list(body, "input") {
            let first_text = |key| list(item, key).next().and_then(|part| copy(part, "text"));
            let kind = match field(item, "role") {
                Some(_) => self.kind(item, "role", &["user", "assistant", "system", "developer"])?,
                None => self.kind(item, "type", &["function_call", "function_call_output", "reasoning"])?,
            };
            match kind {
                "function_call" => self.reply(|_| true).calls.push(call(copy(item, "call_id"), item, "arguments")),
                "function_call_output" => {
                    let (content, call_id) = (copy(item, "output"), copy(item, "call_id"));
                    self.messages.push(Message { role: "tool", content, call_id, ..Message::default() });
                }
                "reasoning" => {
                    let text = first_text("content")
                        .or_else(|| first_text("summary"))
                        .unwrap_or_else(|| json!("").to_string());
                    self.reply(|reply| reply.reasoning.is_none()).reasoning = Some(text);
                }
                "assistant" => {
                    let text = field(item, "content")
                        .filter(|it| it.is_string())
                        .map(Value::json)
                        .or_else(|| first_text("content"));
                    self.reply(|reply| reply.content.is_none()).content =
                        Some(text.unwrap_or_else(|| json!("").to_string()));
                }
                role => self.messages.push(Message { role, content: copy(item, "content"), ..Message::default() }),
            }
        }
        Ok(body.pointer("/reasoning/effort").map(Value::json))
    }

    /// The items of one reply become one message, while that has room for them.
    fn reply(&mut self, has_room: impl Fn(&Message) -> bool) -> &mut Message {
        if !self.messages.last().is_some_and(|last| last.role == "assistant" && has_room(last)) {
            self.messages.push(Message { role: "assistant", ..Message::default() });
        }
        let last = self.messages.len() - 1;
        &mut self.messages[last]
    }

    /// Which of `known` the item has under `key`.
    fn kind(&mut self, item: Value<'_>, key: &str, known: &[&'static str]) -> Result<&'static str, Fallback> {
        self.counter.count()?;
        let kind = field(item, key).and_then(|kind| known.iter().find(|known| kind.is(known)));
        kind.copied().filter(|kind| !self.engine.unpredictable.contains(kind)).ok_or(UNKNOWN_ITEM)
    }

    fn tool(&mut self, tool: Value<'_>, schema: &str) -> Result<String, Fallback> {
        self.counter.count()?;
        let parameters = field(tool, schema).filter(|it| schema == "parameters" || it.get("type").is_some());
        if parameters.is_none() || field(tool, "defer_loading").is_some() {
            return Err(Fallback::Request("a tool that is not a plain function"));
        }
        let fills_in = self.engine.fills_in_strict && schema == "parameters";
        let function = object([
            ("name", copy(tool, "name")),
            ("description", copy(tool, "description")),
            ("parameters", parameters.map(Value::json)),
            ("strict", copy(tool, "strict").or(fills_in.then(|| "false".into()))),
        ]);
        Ok(object([("function", Some(function))]))
    }
}

impl Message {
    fn of(role: &'static str, content: String) -> Self {
        Self { role, content: Some(content), ..Self::default() }
    }

    fn json(self) -> String {
        object([
            ("role", Some(json!(self.role).to_string())),
            ("content", self.content),
            ("reasoning", self.reasoning),
            ("tool_calls", Some(array(self.calls))),
            ("tool_call_id", self.call_id),
        ])
    }
}

fn call(id: Option<String>, item: Value<'_>, arguments: &str) -> String {
    let function = object([("name", copy(item, "name")), ("arguments", copy(item, arguments))]);
    object([("id", id), ("function", Some(function))])
}

/// Of a string, or of a list of text blocks.
fn texts(content: Value<'_>) -> Result<Vec<Cow<'_, str>>, Fallback> {
    let blocks =
        content.elements().map(|block| field(block, "text")).chain(content.is_string().then_some(Some(content)));
    blocks.map(|text| text.and_then(Value::string).ok_or(UNKNOWN_ITEM)).collect()
}

fn list<'a>(object: Value<'a>, key: &str) -> impl Iterator<Item = Value<'a>> + use<'a> {
    field(object, key).into_iter().flat_map(Value::elements)
}

fn copy(object: Value<'_>, key: &str) -> Option<String> {
    field(object, key).map(Value::json)
}

fn array(items: impl IntoIterator<Item = String>) -> String {
    format!("[{}]", items.into_iter().collect::<Vec<_>>().join(","))
}

fn object<const N: usize>(members: [(&str, Option<String>); N]) -> String {
    let members: Vec<_> = members.into_iter().filter_map(|(key, json)| Some(format!(r#""{key}":{}"#, json?))).collect();
    format!("{{{}}}", members.join(","))
}
