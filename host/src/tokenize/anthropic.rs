//! Reads the conversation of a request to `/v1/messages`, as far as all engines read it alike.

use pointsman_protocol::prompt::Value;

use super::chat::{Content, Request, UNKNOWN_ITEM};
use super::fallback::Fallback;
use super::tools::Call;
use super::values::{Converter, Text, field, has, text};

pub struct Turn<'a> {
    pub role: &'static str,
    pub blocks: Vec<Block<'a>>,
    /// The content was sent as a string, which is now its one block.
    pub is_string: bool,
    /// The turn is a system turn that is meant to last only until the next user turn.
    pub is_transient: bool,
}

pub enum Block<'a> {
    Text(Text<'a>),
    Thinking(Text<'a>),
    ToolUse(Call<'a>),
    ToolResult {
        call_id: Option<Text<'a>>,
        content: Content<'a>,
    },
    /// An addition and a removal each hold a tool's name or its definition.
    ToolAddition(Value<'a>),
    ToolRemoval(Value<'a>),
    /// A block that no engine shows to the model.
    Hidden,
}

pub fn turns<'a>(Request { body, converter, .. }: Request<'a>) -> Result<Vec<Turn<'a>>, Fallback> {
    converter.list(body, "messages", |turn| Turn::read(turn, converter))
}

pub fn system<'a>(Request { body, converter, .. }: Request<'a>) -> Result<Content<'a>, Fallback> {
    Content::read(body, "system", converter)
}

/// `adaptive`, `disabled` or the like.
pub fn thinking(body: Value<'_>) -> Option<Text<'_>> {
    body.pointer("/thinking/type")?.string()
}

pub fn effort(body: Value<'_>) -> Option<Text<'_>> {
    body.pointer("/output_config/effort")?.string()
}

impl<'a> Turn<'a> {
    fn read(turn: Value<'a>, converter: &Converter) -> Result<Self, Fallback> {
        let role =
            ["user", "assistant", "system"].into_iter().find(|role| has(turn, "role", role)).ok_or(UNKNOWN_ITEM)?;
        let string = field(turn, "content").ok_or(UNKNOWN_ITEM)?.string();
        let is_string = string.is_some();
        let blocks = match string {
            Some(text) => vec![Block::Text(text)],
            None => converter.list(turn, "content", |block| Block::read(block, role, converter))?,
        };
        Ok(Self { role, blocks, is_string, is_transient: has(turn, "clear_at", "next_user_message") })
    }

    pub fn into_texts(self) -> impl Iterator<Item = Text<'a>> {
        self.blocks.into_iter().filter_map(|block| match block {
            Block::Text(text) => Some(text),
            _ => None,
        })
    }
}

impl<'a> Block<'a> {
    fn read(block: Value<'a>, role: &str, converter: &Converter) -> Result<Self, Fallback> {
        Ok(match (&*text(block, "type").unwrap_or_default(), role) {
            ("text", _) => Self::Text(text(block, "text").ok_or(UNKNOWN_ITEM)?),
            ("thinking", "assistant") => Self::Thinking(text(block, "thinking").ok_or(UNKNOWN_ITEM)?),
            ("tool_use", "assistant") => Self::ToolUse(Call::read(block, text(block, "id"), "input", converter)?),
            ("tool_result", "user") => Self::ToolResult {
                call_id: text(block, "tool_use_id"),
                content: Content::read(block, "content", converter)?,
            },
            ("tool_addition", "system") => Self::ToolAddition(field(block, "tool").ok_or(UNKNOWN_ITEM)?),
            ("tool_removal", "system") => Self::ToolRemoval(field(block, "tool").ok_or(UNKNOWN_ITEM)?),
            ("redacted_thinking" | "tool_reference", _) => Self::Hidden,
            _ => return Err(UNKNOWN_ITEM),
        })
    }
}
