//! Reads the items of a request to `/v1/responses`, as far as all engines read them alike.

use minijinja::Value as Jinja;
use pointsman_protocol::prompt::Value;

use super::chat::{Content, Message, Request, UNKNOWN_ITEM};
use super::fallback::Fallback;
use super::tools::Call;
use super::values::{Converter, Text, field, text};

pub enum Item<'a> {
    /// The instructions, or an `input` that is one string.
    Text(Message<'a>),
    Message(Message<'a>),
    Reasoning {
        summary: Content<'a>,
        content: Content<'a>,
        encrypted: Option<Text<'a>>,
    },
    /// A call of a function, or of a custom tool, whose text becomes the argument `input`.
    Call {
        call: Call<'a>,
        namespace: Option<Text<'a>>,
    },
    Output {
        call_id: Option<Text<'a>>,
        content: Content<'a>,
    },
    ToolSearchCall(Call<'a>),
    ToolSearchOutput {
        call_id: Option<Text<'a>>,
        tools: Vec<Value<'a>>,
    },
    AdditionalTools(Vec<Value<'a>>),
    /// A message from another agent of the same run.
    AgentMessage(Content<'a>),
}

/// The instructions come first, as a system message.
pub fn items<'a>(Request { body, converter, .. }: Request<'a>) -> Result<Vec<Item<'a>>, Fallback> {
    if field(body, "previous_response_id").is_some() {
        return Err(Fallback::Request("a history that its engine has stored"));
    }
    let instructions = text(body, "instructions").filter(|text| !text.is_empty());
    let instructions = instructions.map(|text| Message::of_text("system", text));
    let question = text(body, "input").map(|text| Message::of_text("user", text));
    let listed = converter.list(body, "input", |item| Item::read(item, converter))?;
    Ok(instructions.into_iter().chain(question).map(Item::Text).chain(listed).collect())
}

pub fn effort(body: Value<'_>) -> Option<Text<'_>> {
    body.pointer("/reasoning/effort")?.string()
}

impl<'a> Item<'a> {
    fn read(item: Value<'a>, converter: &Converter) -> Result<Self, Fallback> {
        let content = |name| Content::read(item, name, converter);
        let call_id = text(item, "call_id");
        let namespace = text(item, "namespace").filter(|name| !name.is_empty());
        Ok(match text(item, "type").as_deref().unwrap_or("message") {
            "message" => Self::Message(Message::read(item, converter)?),
            "reasoning" => Self::Reasoning {
                summary: content("summary")?,
                content: content("content")?,
                encrypted: text(item, "encrypted_content"),
            },
            "function_call" => Self::Call { call: Call::read(item, call_id, "arguments", converter)?, namespace },
            "custom_tool_call" => {
                let arguments = Jinja::from_pairs([("input", text(item, "input").unwrap_or_default())]);
                let name = text(item, "name").unwrap_or_default();
                Self::Call { call: Call { id: call_id, index: None, name, arguments, sent_arguments: None }, namespace }
            }
            "function_call_output" | "custom_tool_call_output" => Self::Output { call_id, content: content("output")? },
            // Without an id, the engine makes one up.
            "tool_search_call" if call_id.is_some() => {
                Self::ToolSearchCall(Call::read(item, call_id, "arguments", converter)?)
            }
            "tool_search_output" if call_id.is_some() => {
                Self::ToolSearchOutput { call_id, tools: converter.list(item, "tools", Ok)? }
            }
            "additional_tools" => Self::AdditionalTools(converter.list(item, "tools", Ok)?),
            "agent_message" => Self::AgentMessage(content("content")?),
            _ => return Err(UNKNOWN_ITEM),
        })
    }
}
