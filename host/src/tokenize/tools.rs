//! Tools and tool calls, as each of the three APIs writes them.
//!
//! A template may print a whole tool or call as JSON, so which keys an engine gives them, and in what order, is part of
//! the prompt. Each engine's module decides that.

use bytes::Bytes;
use minijinja::Value as Jinja;
use pointsman_protocol::prompt::{Document, Value};

use super::fallback::Fallback;
use super::values::{Converter, Text, field, flag, has, object, text};

#[derive(Clone, Default)]
pub struct Tool<'a> {
    pub name: Text<'a>,
    pub description: Option<Text<'a>>,
    pub parameters: Option<Jinja>,
    pub strict: Option<bool>,
    pub defer_loading: Option<bool>,
    /// The `defer_loading` that stands beside the function, and not in it.
    pub outer_defer_loading: Option<bool>,
    /// The function as the client sent it.
    pub sent: Option<Value<'a>>,
}

pub struct Call<'a> {
    pub id: Option<Text<'a>>,
    pub index: Option<u64>,
    pub name: Text<'a>,
    /// Always an object.
    pub arguments: Jinja,
    pub sent_arguments: Option<Value<'a>>,
}

impl<'a> Tool<'a> {
    /// `schema` is the key of its parameters.
    pub fn read(function: Value<'a>, schema: &str, converter: &Converter) -> Result<Self, Fallback> {
        Ok(Self {
            name: text(function, "name").unwrap_or_default(),
            description: text(function, "description"),
            parameters: converter.member(function, schema)?,
            strict: flag(function, "strict"),
            defer_loading: flag(function, "defer_loading"),
            outer_defer_loading: None,
            sent: Some(function),
        })
    }

    pub fn of_chat(tool: Value<'a>, converter: &Converter) -> Result<Self, Fallback> {
        let function = field(tool, "function").ok_or(Fallback::Request("a tool that is not a function"))?;
        Ok(Self { outer_defer_loading: flag(tool, "defer_loading"), ..Self::read(function, "parameters", converter)? })
    }

    /// vLLM and SGLang both add the schema's `type` where it is missing.
    pub fn of_anthropic(tool: Value<'a>, converter: &Converter) -> Result<Self, Fallback> {
        let schema = field(tool, "input_schema").ok_or(Fallback::Request("a tool that is not a function"))?;
        let mut tool = Self::read(tool, "input_schema", converter)?;
        if schema.get("type").is_none() {
            let members = converter.members(schema)?.into_iter().chain([("type".into(), "object".into())]);
            tool.parameters = Some(Jinja::from_pairs(members));
        }
        Ok(tool)
    }

    /// The function of one string that stands in for a tool of free text. `payload` describes that string.
    pub fn of_custom(tool: Value<'a>, grammar: Option<String>, payload: &str) -> Self {
        let description = match (text(tool, "description"), grammar) {
            (Some(description), Some(grammar)) if !description.is_empty() => {
                Some(format!("{description}\n\n{grammar}").into())
            }
            (description, grammar) => grammar.map(Text::from).or(description),
        };
        let mut schema = one_string("input", payload);
        schema.push(("additionalProperties", false.into()));
        Self {
            name: text(tool, "name").unwrap_or_default(),
            description,
            parameters: Some(Jinja::from_pairs(schema)),
            defer_loading: flag(tool, "defer_loading"),
            ..Self::default()
        }
    }

    /// The members of the function, in the usual order.
    pub fn members(&self) -> Vec<(&'static str, Jinja)> {
        let mut members = vec![
            ("name", Jinja::from(&*self.name)),
            ("description", self.description.as_deref().into()),
            ("parameters", self.parameters.clone().into()),
        ];
        if let Some(strict) = self.strict {
            members.push(("strict", strict.into()));
        }
        if let Some(defers) = self.defer_loading.or(self.outer_defer_loading) {
            members.push(("defer_loading", defers.into()));
        }
        members
    }
}

/// A tool as a template gets it.
pub fn function(members: Vec<(&'static str, Jinja)>, defer_loading: Option<Jinja>) -> Jinja {
    let function = Jinja::from_pairs(members);
    object([("type", Some("function".into())), ("function", Some(function)), ("defer_loading", defer_loading)])
}

/// The schema of a function whose one parameter is a string.
pub fn one_string(name: &str, description: &str) -> Vec<(&'static str, Jinja)> {
    let parameter = Jinja::from_pairs([("type", "string"), ("description", description)]);
    vec![
        ("type", "object".into()),
        ("properties", Jinja::from_pairs([(name, parameter)])),
        ("required", Jinja::from_iter([name])),
    ]
}

/// The syntax and the definition of the grammar that a custom tool's input must follow.
pub fn grammar(tool: Value<'_>) -> Option<(Text<'_>, Text<'_>)> {
    let format = field(tool, "format").filter(|format| has(*format, "type", "grammar"))?;
    Some((text(format, "syntax")?, text(format, "definition")?))
}

impl<'a> Call<'a> {
    /// `arguments` is the key of an object, or of a string that holds one. Anything else counts as no arguments.
    pub fn read(
        call: Value<'a>,
        id: Option<Text<'a>>,
        arguments: &str,
        converter: &Converter,
    ) -> Result<Self, Fallback> {
        let sent_arguments = field(call, arguments);
        let quoted = sent_arguments.and_then(Value::string);
        let parsed = quoted.and_then(|json| Document::parse(Bytes::from(json.into_owned())).ok());
        let members = parsed.as_ref().map(Document::root).or(sent_arguments).map(|given| converter.members(given));
        let arguments = Jinja::from_pairs(members.transpose()?.unwrap_or_default());
        Ok(Self { id, index: None, name: text(call, "name").unwrap_or_default(), arguments, sent_arguments })
    }

    pub fn of_chat(call: Value<'a>, converter: &Converter) -> Result<Self, Fallback> {
        let function = field(call, "function").ok_or(Fallback::Request("a tool call that is not of a function"))?;
        let index = field(call, "index").and_then(Value::integer);
        Ok(Self { index, ..Self::read(function, text(call, "id"), "arguments", converter)? })
    }

    pub fn function(&self) -> Jinja {
        Jinja::from_pairs([("name", Jinja::from(&*self.name)), ("arguments", self.arguments.clone())])
    }
}
