//! Works out the list of functions that vLLM gives a template, from a request's tools and its later changes to them.

use std::collections::{HashMap, HashSet};

use pointsman_protocol::prompt::Value;

use crate::tokenize::anthropic::{Block, Turn};
use crate::tokenize::chat::{Request, UNKNOWN_ITEM, join};
use crate::tokenize::dump::dumps;
use crate::tokenize::fallback::Fallback;
use crate::tokenize::responses::Item;
use crate::tokenize::template::Template;
use crate::tokenize::tools::{Tool, grammar, one_string};
use crate::tokenize::values::{Converter, Text, field, has, object, text};

/// The function that stands in for a search that the client runs.
pub const SEARCH: &str = "tool_search";

pub fn flat_name(namespace: &str, name: &str) -> String {
    format!("{namespace}__{name}")
}

/// Whether the template prints a deferred tool at the place where a result refers to it.
pub fn shows_references(template: &Template) -> bool {
    template.takes_parts && template.mentions("tool_reference")
}

/// The tools as they are at the end of the conversation.
pub fn of_messages<'a>(request: Request<'a>, turns: &[Turn<'a>]) -> Result<Option<Vec<Tool<'a>>>, Fallback> {
    let Request { body, converter, .. } = request;
    let mut tools = converter.list(body, "tools", |tool| Tool::of_anthropic(tool, converter))?;
    let mut places: HashMap<_, _> = tools.iter().map(|tool| tool.name.clone()).zip(0..).collect();
    let mut removed = HashSet::new();
    for block in turns.iter().flat_map(|turn| &turn.blocks) {
        match *block {
            Block::ToolRemoval(reference) => removed.extend(text(reference, "name")),
            Block::ToolAddition(addition) => {
                let definition = field(addition, "definition");
                let name = text(definition.unwrap_or(addition), "name").ok_or(UNKNOWN_ITEM)?;
                removed.remove(&name);
                match (places.get(&name), definition) {
                    (Some(&place), None) => tools[place].defer_loading = None,
                    (Some(&place), Some(definition)) => tools[place] = Tool::of_anthropic(definition, converter)?,
                    (None, Some(definition)) => {
                        places.insert(name, tools.len());
                        tools.push(Tool::of_anthropic(definition, converter)?);
                    }
                    (None, None) => return Err(UNKNOWN_ITEM),
                }
            }
            _ => {}
        }
    }
    let has_tools = field(body, "tools").is_some() || !tools.is_empty();
    tools.retain(|tool| !removed.contains(&tool.name));
    Ok(has_tools.then_some(tools))
}

/// A tool that an item adds replaces one of its name, or else joins its namespace, or else comes last.
pub fn of_responses<'a>(request: Request<'a>, items: &[Item<'a>]) -> Result<Option<Vec<Tool<'a>>>, Fallback> {
    let mut sent = request.converter.list(request.body, "tools", Ok)?;
    let declared = sent.len();
    for item in items {
        if let Item::AdditionalTools(added) = item {
            sent.extend(added);
        }
    }

    let mut groups = HashMap::new();
    let mut places = HashMap::new();
    // Each tool is sorted by the number of the entry that it goes with.
    let mut tools: Vec<(usize, Tool<'a>)> = Vec::new();
    for (number, &entry) in sent.iter().enumerate() {
        let is_added = number >= declared;
        let namespace = text(entry, "name").filter(|_| has(entry, "type", "namespace"));
        let first_of_namespace = namespace.map_or(number, |name| *groups.entry(name).or_insert(number));
        for tool in functions(entry, request.converter)? {
            let place = *places.entry(tool.name.clone()).or_insert(tools.len());
            match tools.get_mut(place) {
                Some((_, earlier)) if is_added => *earlier = tool,
                _ => tools.push((if is_added { first_of_namespace } else { number }, tool)),
            }
        }
    }
    tools.sort_by_key(|(group, _)| *group);
    Ok((!sent.is_empty()).then(|| tools.into_iter().map(|(_, tool)| tool).collect()))
}

/// The functions that a search has loaded.
pub fn found<'a>(entries: &[Value<'a>], converter: &Converter) -> Result<Vec<Tool<'a>>, Fallback> {
    let mut tools = Vec::new();
    for &entry in entries.iter().filter(|entry| !has(**entry, "type", SEARCH)) {
        tools.extend(functions(entry, converter)?);
    }
    Ok(tools)
}

/// How loaded tools are shown when the template cannot refer to them.
pub fn schema_lines(tools: &[Tool<'_>], converter: &Converter) -> Result<Text<'static>, Fallback> {
    let mut lines = Vec::new();
    for tool in tools {
        let output_schema = tool.sent.map(|sent| converter.member(sent, "output_schema")).transpose()?;
        let schema = object([
            ("name", Some((&*tool.name).into())),
            ("parameters", tool.parameters.clone()),
            ("type", Some("function".into())),
            ("description", tool.description.as_deref().map(Into::into)),
            ("output_schema", output_schema.flatten()),
        ]);
        lines.push(converter.copied(dumps(&schema).map_err(|_| Fallback::TooLarge)?)?);
    }
    Ok(join(lines, "\n"))
}

/// What one entry of a list of tools is shown as. A tool that OpenAI's own servers would run is not shown.
fn functions<'a>(entry: Value<'a>, converter: &Converter) -> Result<Vec<Tool<'a>>, Fallback> {
    Ok(match &*text(entry, "type").unwrap_or_default() {
        "function" | "custom" => vec![function(entry, converter)?],
        "namespace" => {
            let namespace = text(entry, "name").unwrap_or_default();
            converter.list(entry, "tools", |member| {
                let tool = function(member, converter)?;
                Ok(Tool { name: converter.copied(flat_name(&namespace, &tool.name))?, ..tool })
            })?
        }
        SEARCH if has(entry, "execution", "client") => vec![search(entry, converter)?],
        _ => Vec::new(),
    })
}

fn function<'a>(tool: Value<'a>, converter: &Converter) -> Result<Tool<'a>, Fallback> {
    if !has(tool, "type", "custom") {
        return Tool::read(tool, "parameters", converter);
    }
    let rule =
        grammar(tool).map(|(syntax, rules)| format!("The `input` argument must match this {syntax} grammar:\n{rules}"));
    Ok(Tool::of_custom(tool, rule, "The text payload for this tool."))
}

fn search<'a>(tool: Value<'a>, converter: &Converter) -> Result<Tool<'a>, Fallback> {
    let description = text(tool, "description").filter(|text| !text.is_empty());
    let description =
        description.unwrap_or("Search for tools that are not loaded yet and load the matching ones.".into());
    let query = || minijinja::Value::from_pairs(one_string("query", "What to search the available tools for."));
    let parameters = converter.member(tool, "parameters")?.filter(minijinja::Value::is_true).unwrap_or_else(query);
    Ok(Tool { name: SEARCH.into(), description: Some(description), parameters: Some(parameters), ..Tool::default() })
}
