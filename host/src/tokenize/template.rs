//! Renders a chat template as transformers does, within limits.

use std::io;

use anyhow::ensure;
use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, ErrorKind, Value};

use super::fallback::{Fallback, MAX_PROMPT_BYTES};
use super::{python, tags};

/// One instruction, or 64 bytes made. Templates take 50 to 500 for a message, and some scan the chat for each.
const FUEL: u64 = 20_000_000;
const NAME: &str = "template";

pub struct Template {
    environment: Environment<'static>,
    /// Whether a message's content is given as a list of parts, and not as one string.
    pub takes_parts: bool,
    pub knows_developer: bool,
}

impl Template {
    pub fn new(source: &str) -> anyhow::Result<Self> {
        ensure!(!source.trim().is_empty(), "it is empty");
        // Jinja does this too, inside string literals as well.
        let source = source.replace("\r\n", "\n").replace('\r', "\n");
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_fuel(Some(FUEL));
        environment.set_debug(false);
        python::imitate(&mut environment);
        environment.add_template_owned(NAME, tags::without_generation(&source))?;
        let knows_developer = source.contains("'developer'") || source.contains("\"developer\"");
        Ok(Self { environment, takes_parts: tags::loops_over_content(&source), knows_developer })
    }

    pub fn render(&self, variables: Value) -> Result<String, Fallback> {
        let mut output = Bounded(Vec::new());
        let template = self.environment.get_template(NAME);
        match template.and_then(|template| template.render_captured_to(variables, &mut output)) {
            Ok(_) => String::from_utf8(output.0).map_err(|_| Fallback::Tokenizer),
            Err(error) if error.kind() == ErrorKind::WriteFailure => Err(Fallback::TooLarge),
            Err(error) => Err(Fallback::Template { kind: error.kind(), line: error.line().unwrap_or(0) }),
        }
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
