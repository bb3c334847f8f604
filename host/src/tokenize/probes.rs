//! Tries a template on small conversations, as engines do at their start to learn what they can give it.

use minijinja::Value as Jinja;

use super::tools::{Tool, function, one_string};
use super::values::{Variables, object};

/// Gives None if the template refuses.
pub type Render<'a> = &'a dyn Fn(Variables) -> Option<String>;

/// What a template does with a system message that is not the first message.
#[derive(Clone, Copy, PartialEq)]
pub enum LaterSystem {
    Refused,
    Dropped,
    Shown,
}

/// What vLLM's Rust frontend finds.
pub struct Abilities {
    pub shows_strings: bool,
    /// The roles whose content can be a list of parts.
    pub shows_parts_of: Vec<&'static str>,
    pub shows_system_after_reply: bool,
}

/// Makes the trial that SGLang and vLLM's Python frontend make.
pub fn later_system(render: Render<'_>) -> LaterSystem {
    let messages = [("system", "t"), ("user", "t"), ("system", "PROBE"), ("user", "t")];
    match render(chat(messages.map(|(role, text)| message(role, text.into())), false)) {
        Some(prompt) if prompt.contains("PROBE") => LaterSystem::Shown,
        Some(_) => LaterSystem::Dropped,
        None => LaterSystem::Refused,
    }
}

pub fn abilities(render: Render<'_>) -> Abilities {
    let shows = |roles: &[&str], as_parts: bool| {
        let texts: Vec<_> = (0..roles.len()).map(|number| format!("PROBE_{number}")).collect();
        let content = |text: &str| if as_parts { parts(text) } else { text.into() };
        let mut messages: Vec<_> = roles.iter().zip(&texts).map(|(role, text)| message(role, content(text))).collect();
        let has_tools = roles.ends_with(&["tool"]);
        if has_tools {
            messages.insert(1, call());
        }
        let mut variables = chat(messages, true);
        variables.insert("tools".into(), has_tools.then(|| Jinja::from_iter([tool()])).into());
        // A template that does not know parts prints the list itself.
        let prompt = render(variables)
            .filter(|prompt| !prompt.contains("'type': 'text'") && !prompt.contains(r#""type": "text""#));
        prompt.is_some_and(|prompt| texts.iter().all(|text| prompt.contains(text)))
    };
    let trials: [(_, &[_]); 4] = [
        ("user", &["user"]),
        ("system", &["system", "user"]),
        ("assistant", &["user", "assistant", "user"]),
        ("tool", &["user", "tool"]),
    ];
    Abilities {
        shows_strings: shows(&["user"], false),
        shows_parts_of: trials.into_iter().filter(|(_, roles)| shows(roles, true)).map(|(role, _)| role).collect(),
        shows_system_after_reply: shows(&["system", "user", "assistant", "system", "user"], false),
    }
}

/// The variables for a chat of one word.
pub fn greeting() -> Variables {
    let mut variables = chat([message("user", "Hi".into())], true);
    variables.insert("tools".into(), ().into());
    variables
}

fn chat(messages: impl IntoIterator<Item = Jinja>, starts_reply: bool) -> Variables {
    [("messages".into(), Jinja::from_iter(messages)), ("add_generation_prompt".into(), starts_reply.into())].into()
}

/// Mistral's templates take an id of no other length.
const CALL_ID: &str = "call00000";

fn message(role: &str, content: Jinja) -> Jinja {
    let call_id = (role == "tool").then(|| CALL_ID.into());
    object([("role", Some(role.into())), ("content", Some(content)), ("tool_call_id", call_id)])
}

fn parts(text: &str) -> Jinja {
    Jinja::from_iter([Jinja::from_pairs([("type", "text"), ("text", text)])])
}

fn tool() -> Jinja {
    let parameters = Some(Jinja::from_pairs(one_string("city", "A city.")));
    let tool = Tool { name: "f".into(), description: Some("A tool.".into()), parameters, ..Tool::default() };
    function(tool.members(), None)
}

fn call() -> Jinja {
    let function = Jinja::from_pairs([("name", "f".into()), ("arguments", object([]))]);
    let call = Jinja::from_pairs([("id", CALL_ID.into()), ("type", "function".into()), ("function", function)]);
    Jinja::from_pairs([("role", "assistant".into()), ("content", parts("")), ("tool_calls", Jinja::from_iter([call]))])
}
