//! Renders a chat template as transformers does, within limits.

use std::io;

use anyhow::ensure;
use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, ErrorKind, Value};

use super::fallback::{Fallback, MAX_PROMPT_BYTES};
use super::probes::{self, Abilities, LaterSystem};
use super::values::Variables;
use super::{python, tags};

/// A unit is one instruction, or 64 bytes made.
/// Templates take 50 to 500 for a message, and some scan the chat for each.
const FUEL: u64 = 20_000_000;
const NAME: &str = "template";

pub struct Template {
    environment: Environment<'static>,
    source: String,
    /// Whether vLLM gives it a message's content as a list of parts, and not as one string.
    pub takes_parts: bool,
    /// Whether SGLang leaves a list of parts as it is.
    pub seems_to_take_parts: bool,
    pub knows_developer: bool,
    pub reads_reasoning_content: bool,
    /// What vLLM and SGLang find at their start. Their trial lacks the special tokens and transformers' additions.
    pub later_system: LaterSystem,
    pub abilities: Abilities,
}

/// A model's templates. Each is none if it is missing or does not compile.
pub struct Templates {
    pub without_tools: Option<Template>,
    pub with_tools: Option<Template>,
}

impl Templates {
    pub fn get(&self, has_tools: bool) -> Result<&Template, Fallback> {
        let template = if has_tools { &self.with_tools } else { &self.without_tools };
        template.as_ref().ok_or(Fallback::NoTemplate)
    }

    pub fn all(&self) -> impl Iterator<Item = &Template> {
        [&self.without_tools, &self.with_tools].into_iter().flatten()
    }
}

impl Template {
    /// `special_tokens` are `bos_token` and its like.
    pub fn new(source: &str, special_tokens: &[(String, String)]) -> anyhow::Result<Self> {
        ensure!(!source.trim().is_empty(), "it is empty");
        // Jinja does this too, inside string literals as well.
        let source = source.replace("\r\n", "\n").replace('\r', "\n");
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_fuel(Some(FUEL));
        environment.set_debug(false);
        python::imitate(&mut environment);

        let mut plain = environment.clone();
        plain.remove_global("strftime_now");
        // A template with `{% generation %}` does not compile there, and so refuses every trial.
        _ = plain.add_template_owned(NAME, source.clone());
        environment.add_template_owned(NAME, tags::without_generation(&source))?;
        for (name, text) in special_tokens {
            environment.add_global(name.clone(), text.clone());
        }
        Ok(Self {
            takes_parts: tags::loops_over_content(&source),
            seems_to_take_parts: tags::seems_to_take_parts(&source),
            knows_developer: source.contains("'developer'") || source.contains("\"developer\""),
            reads_reasoning_content: tags::reads_member(&source, "reasoning_content"),
            later_system: probes::later_system(&|variables| render(&plain, variables).ok()),
            abilities: probes::abilities(&|variables| render(&environment, variables).ok()),
            environment,
            source,
        })
    }

    pub fn mentions(&self, text: &str) -> bool {
        self.source.contains(text)
    }

    pub fn render(&self, variables: Variables) -> Result<String, Fallback> {
        render(&self.environment, variables)
    }

    /// The prompt of a one-word chat, which shows whether the variables make a difference. None if they are refused.
    pub fn sample<const N: usize>(&self, given: [(&str, Value); N]) -> Option<String> {
        let mut variables = probes::greeting();
        variables.extend(given.map(|(name, value)| (name.to_owned(), value)));

        self.render(variables).ok()
    }
}

fn render(environment: &Environment<'_>, variables: Variables) -> Result<String, Fallback> {
    let mut output = Bounded(Vec::new());
    let template = environment.get_template(NAME);
    match template.and_then(|template| template.render_captured_to(Value::from_pairs(variables), &mut output)) {
        Ok(_) => String::from_utf8(output.0).map_err(|_| Fallback::Tokenizer),
        Err(error) if error.kind() == ErrorKind::WriteFailure => Err(Fallback::TooLarge),
        Err(error) => Err(Fallback::Template { kind: error.kind(), line: error.line().unwrap_or(0) }),
    }
}

struct Bounded(Vec<u8>);

impl io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_PROMPT_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
