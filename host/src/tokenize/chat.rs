//! A conversation as chat messages, which is what engines make of every request that goes through a chat template.

use minijinja::Value as Jinja;
use pointsman_protocol::prompt::{Route, Value};

use super::fallback::Fallback;
use super::template::Templates;
use super::tools::{Call, Tool};
use super::values::{Converter, Text, Variables, field, flag, text};

pub const UNKNOWN_ITEM: Fallback = Fallback::Request("an item whose place in the prompt only the engine knows");

/// A request, with what is needed to render it.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub route: Route,
    pub body: Value<'a>,
    pub templates: &'a Templates,
    pub converter: &'a Converter,
}

pub struct Rendered {
    pub text: String,
    /// The start of the reply, where an engine tokenizes that apart from the text.
    pub prefill: String,
}

#[derive(Default)]
pub struct Chat<'a> {
    pub messages: Vec<Message<'a>>,
    pub tools: Option<Vec<Tool<'a>>>,
    /// What the template gets besides the messages and the tools.
    pub variables: Variables,
    pub effort: Option<Text<'a>>,
    /// The model is to go on with the last message.
    pub continues: bool,
}

#[derive(Default)]
pub struct Message<'a> {
    pub role: Text<'a>,
    pub content: Content<'a>,
    pub reasoning: Option<Text<'a>>,
    pub calls: Vec<Call<'a>>,
    /// The call that a tool's message answers.
    pub call_id: Option<Text<'a>>,
    pub name: Option<Text<'a>>,
    /// Whether a reply is commentary or a final answer.
    pub phase: Option<Text<'a>>,
    /// The tools that the message itself declares.
    pub tools: Option<Jinja>,
}

#[derive(Default)]
pub enum Content<'a> {
    #[default]
    Absent,
    Text(Text<'a>),
    Parts(Vec<Part<'a>>),
}

pub enum Part<'a> {
    Text(Text<'a>),
    /// The name of a deferred tool that a search has found.
    ToolReference(Text<'a>),
}

impl<'a> Chat<'a> {
    /// Reads a request to `/v1/chat/completions`.
    pub fn read(Request { body, converter, .. }: Request<'a>) -> Result<Self, Fallback> {
        let tools = converter.list(body, "tools", |tool| Tool::of_chat(tool, converter))?;
        Ok(Self {
            messages: converter.list(body, "messages", |message| Message::read(message, converter))?,
            tools: field(body, "tools").map(|_| tools),
            variables: converter.template_arguments(body)?,
            effort: text(body, "reasoning_effort"),
            continues: flag(body, "continue_final_message") == Some(true),
        })
    }
}

impl<'a> Message<'a> {
    pub fn new(role: &'static str, content: Content<'a>) -> Self {
        Self { role: role.into(), content, ..Self::default() }
    }

    pub fn of_text(role: &'static str, text: impl Into<Text<'a>>) -> Self {
        Self::new(role, Content::Text(text.into()))
    }

    pub fn of_result(call_id: Option<Text<'a>>, content: Content<'a>) -> Self {
        Self { call_id, ..Self::new("tool", content) }
    }

    pub fn of_reasoning(reasoning: Text<'a>) -> Self {
        Self { reasoning: Some(reasoning), ..Self::new("assistant", Content::Absent) }
    }

    pub fn of_call(call: Call<'a>) -> Self {
        Self { calls: vec![call], ..Self::new("assistant", Content::Absent) }
    }

    pub fn read(message: Value<'a>, converter: &Converter) -> Result<Self, Fallback> {
        let role = text(message, "role").ok_or(Fallback::Request("a message with no role"))?;
        let mut content = Content::read(message, "content", converter)?;
        if role == "assistant"
            && content.is_empty()
            && let Some(refusal) = text(message, "refusal")
        {
            content = Content::Text(refusal);
        }
        Ok(Self {
            role,
            content,
            reasoning: text(message, "reasoning").or_else(|| text(message, "reasoning_content")),
            calls: converter.list(message, "tool_calls", |call| Call::of_chat(call, converter))?,
            call_id: text(message, "tool_call_id"),
            name: text(message, "name"),
            phase: text(message, "phase"),
            tools: converter.member(message, "tools")?,
        })
    }
}

impl<'a> Content<'a> {
    pub fn read(object: Value<'a>, name: &str, converter: &Converter) -> Result<Self, Fallback> {
        match field(object, name) {
            None => Ok(Self::Absent),
            Some(parts) if parts.is_array() => Ok(Self::Parts(converter.list(object, name, Part::read)?)),
            Some(text) => text.string().map(Self::Text).ok_or(UNKNOWN_ITEM),
        }
    }

    /// One text is a string, and anything more is a list.
    pub fn simplest(mut parts: Vec<Part<'a>>) -> Self {
        match &mut parts[..] {
            [] => Self::Absent,
            [Part::Text(only)] => Self::Text(std::mem::take(only)),
            _ => Self::Parts(parts),
        }
    }

    pub fn is_empty(&self) -> bool {
        match self {
            Self::Absent => true,
            Self::Text(text) => text.is_empty(),
            Self::Parts(parts) => parts.is_empty(),
        }
    }

    pub fn has_references(&self) -> bool {
        matches!(self, Self::Parts(parts) if parts.iter().any(Part::is_reference))
    }

    pub fn into_parts(self) -> Vec<Part<'a>> {
        match self {
            Self::Absent => Vec::new(),
            Self::Text(text) => vec![Part::Text(text)],
            Self::Parts(parts) => parts,
        }
    }

    /// The texts, without the references to tools.
    pub fn into_texts(self) -> impl Iterator<Item = Text<'a>> {
        self.into_parts().into_iter().filter(|part| !part.is_reference()).map(Part::into_text)
    }

    pub fn joined(self, separator: &str) -> Text<'a> {
        join(self.into_texts(), separator)
    }

    pub fn into_value(self) -> Jinja {
        match self {
            Self::Absent => "".into(),
            Self::Text(text) => text.into(),
            Self::Parts(parts) => parts.into_iter().map(Part::into_value).collect(),
        }
    }
}

impl<'a> Part<'a> {
    fn read(part: Value<'a>) -> Result<Self, Fallback> {
        let read = match text(part, "type").as_deref() {
            _ if part.is_string() => part.string().map(Self::Text),
            Some("text" | "input_text" | "output_text" | "reasoning_text" | "summary_text") => {
                text(part, "text").map(Self::Text)
            }
            Some(key @ ("refusal" | "thinking" | "encrypted_content")) => text(part, key).map(Self::Text),
            Some("tool_reference") => text(part, "tool_name").or_else(|| text(part, "name")).map(Self::ToolReference),
            _ => None,
        };
        read.ok_or(Fallback::Request("a content part that is not text"))
    }

    pub fn is_reference(&self) -> bool {
        matches!(self, Self::ToolReference(_))
    }

    pub fn into_text(self) -> Text<'a> {
        let (Self::Text(text) | Self::ToolReference(text)) = self;
        text
    }

    fn into_value(self) -> Jinja {
        match self {
            Self::Text(text) => Jinja::from_pairs([("type", "text"), ("text", &*text)]),
            Self::ToolReference(name) => Jinja::from_pairs([("type", "tool_reference"), ("name", &*name)]),
        }
    }
}

impl From<String> for Rendered {
    fn from(text: String) -> Self {
        Self { text, prefill: String::new() }
    }
}

/// A single text is not copied.
pub fn join<'a>(texts: impl IntoIterator<Item = Text<'a>>, separator: &str) -> Text<'a> {
    let mut texts = texts.into_iter();
    let mut joined = texts.next().unwrap_or_default();
    for text in texts {
        joined.to_mut().extend([separator, &text]);
    }
    joined
}
