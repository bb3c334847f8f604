//! One model's tokenizer and chat templates: how they are loaded, and what they make of a request.

use std::path::Path;

use anyhow::{Context, anyhow};
use pointsman_protocol::engines::Conversion;
use serde_json::Value as Json;

use super::cache::Cache;
use super::chat::{Rendered, Request};
use super::encoder::{self, Encoded, Encoder};
use super::fallback::Fallback;
use super::files::{self, Files};
use super::hub::{Hub, Snapshot};
use super::pieces::Spacing;
use super::template::{Template, Templates};
use super::values::{Converter, field, flag, has};
use super::{llamacpp, sglang, vllm};
use crate::config::source::HubId;
use crate::files::read_file;
use pointsman_protocol::prompt::{Route, Value};

/// The most prompts in one completions request.
const MAX_BATCH: usize = 16_384;

/// Starts of the names of architectures whose requests to `/v1/messages` and `/v1/responses` vLLM or SGLang converts
/// with code for that model alone.
const WITH_OWN_CONVERTER: [&str; 11] = [
    "Beam",
    "DeepseekV32",
    "DeepseekV4",
    "Ergo",
    "Ernie5_5",
    "GptOss",
    "HYV4VL",
    "Inkling",
    "KimiK3",
    "MiniCPM5Moe",
    "Qwen4",
];

pub struct Tokenizer {
    encoder: Encoder,
    templates: Templates,
    has_own_converter: bool,
}

#[derive(Default)]
pub struct Tokens {
    /// The ids of the first prompt of a batch.
    pub first: Vec<u32>,
    pub total: usize,
    /// How many came from the cache.
    pub reused: usize,
}

impl Tokenizer {
    /// `source` is a folder, the `tokenizer.json` in it, or a hub id.
    pub async fn load(hub: &Hub, source: &str, template: Option<&Path>) -> anyhow::Result<Self> {
        let template = template.map(read_template).transpose()?;
        let path = Path::new(source);
        let load = async {
            let snapshot = match HubId::parse(source) {
                _ if path.is_dir() => Snapshot::from(Files::read(path)?),
                _ if path.is_file() && path.ends_with(files::TOKENIZER) => {
                    Files::read(&path.with_file_name(""))?.into()
                }
                Some(id) if !path.exists() => hub.fetch(&id).await?,
                _ => return Err(anyhow!("this is neither a folder nor a Hugging Face id such as Qwen/Qwen3-8B")),
            };
            let tokenizer = Self::new(&snapshot.files, template.as_deref(), source)?;
            snapshot.keep();
            Ok(tokenizer)
        };
        let tokenizer = load.await.with_context(|| source.to_owned())?;
        tracing::info!(source, "the tokenizer is loaded");
        Ok(tokenizer)
    }

    pub(super) fn new(files: &Files, template: Option<&str>, source: &str) -> anyhow::Result<Self> {
        let config = files.json(files::CONFIG)?;
        let mut tokenizer = files.parse(files::TOKENIZER)?;
        let model = files.json(files::MODEL_CONFIG)?;
        let configured = encoder::configure(&mut tokenizer, &config, &model);
        configured.map_err(|cause| anyhow!(cause)).context(files::CONFIG)?;

        let templates = compile_templates(files, &config, template, source)?;
        let architecture = model["architectures"][0].as_str().unwrap_or_default();
        Ok(Self {
            encoder: Encoder::new(tokenizer, Spacing::default())?,
            templates,
            has_own_converter: WITH_OWN_CONVERTER.iter().any(|start| architecture.starts_with(start)),
        })
    }

    /// Pieces in the cache are shared only under one `salt`, or the time taken would give a prompt away.
    pub fn tokens(
        &self,
        route: Route,
        body: Value<'_>,
        engine: Conversion,
        salt: u64,
        cache: &Cache,
    ) -> Result<Tokens, Fallback> {
        if field(body, "prompt_embeds").is_some() {
            return Err(Fallback::Media);
        }
        let is_chat = matches!(route, Route::Chat | Route::Messages | Route::Responses);
        // A chat template writes the special tokens itself.
        let adds_special_tokens = flag(body, "add_special_tokens").unwrap_or(!is_chat);
        let limit =
            field(body, "truncate_prompt_tokens").and_then(Value::integer).map_or(usize::MAX, |limit| limit as usize);
        let keeps_start = has(body, "truncation_side", "right");

        let mut tokens = Tokens::default();
        let mut add = |index: usize, Encoded { mut ids, reused }| {
            let excess = ids.len().saturating_sub(limit);
            ids.drain(if keeps_start { ids.len() - excess..ids.len() } else { 0..excess });
            tokens.total += ids.len();
            tokens.reused += reused;
            if index == 0 {
                tokens.first = ids;
            }
        };

        if is_chat {
            let Rendered { text, prefill } = self.render(route, body, engine)?;
            let mut encoded = self.encoder.encode(&text, adds_special_tokens, salt, cache)?;
            if !prefill.is_empty() {
                encoded.ids.extend(self.encoder.encode(&prefill, false, salt, cache)?.ids);
            }
            add(0, encoded);
        } else {
            let native = if route == Route::Generate { field(body, "text") } else { None };
            let prompt = native.or_else(|| field(body, "prompt")).ok_or(Fallback::Request("no prompt"))?;
            // A batch is a list of prompts. Anything else is one prompt.
            let prompts = || prompt.elements().chain((!prompt.is_array()).then_some(prompt));
            if prompts().nth(MAX_BATCH).is_some() {
                return Err(Fallback::TooLarge);
            }
            for (index, prompt) in prompts().enumerate() {
                let text = prompt.string().ok_or(Fallback::Request("a prompt that is not text"))?;
                add(index, self.encoder.encode(&text, adds_special_tokens, salt, cache)?);
            }
        }
        if tokens.first.is_empty() { Err(Fallback::Request("an empty prompt")) } else { Ok(tokens) }
    }

    fn render(&self, route: Route, body: Value<'_>, engine: Conversion) -> Result<Rendered, Fallback> {
        if field(body, "chat_template").is_some() {
            return Err(Fallback::Request("a chat template of its own"));
        } else if self.has_own_converter && route != Route::Chat {
            return Err(Fallback::Request("a model for which engines have a converter of their own"));
        }
        let request = Request { route, body, templates: &self.templates, converter: &Converter::default() };
        match engine {
            Conversion::Vllm(frontend) => vllm::render(request, frontend),
            Conversion::Sglang(settings) => sglang::render(request, settings),
            Conversion::LlamaCpp(caps) => llamacpp::render(request, caps),
        }
    }
}

/// Chooses the model's templates among its files, unless the operator has `given` one, and compiles them.
fn compile_templates(files: &Files, config: &Json, given: Option<&str>, source: &str) -> anyhow::Result<Templates> {
    let processor = files.json(files::PROCESSOR_TEMPLATE)?;
    let of_processor = named(&processor, "default");
    let of_file = files.text(files::TEMPLATE);
    let of_config = named(config, "default");
    let for_tools = named(config, "tool_use");
    let plain = given.or(of_file).or(of_processor).or(of_config);
    let with_tools = given.or(files.text(files::TOOL_TEMPLATE)).or(of_file).or(for_tools).or(of_config).or(plain);

    let special_tokens = special_tokens(config, &files.json(files::SPECIAL_TOKENS)?);
    let compile = |text: Option<&str>| Template::new(text.context("the model has none")?, &special_tokens);
    let without_tools = compile(plain);
    let with_tools = compile(with_tools);
    if let Some(cause) = without_tools.as_ref().err().or(with_tools.as_ref().err()) {
        let cause = format!("{cause:#}");
        tracing::warn!(source, cause, "there is no usable chat template, so chats are routed on their text");
    }
    Ok(Templates { without_tools: without_tools.ok(), with_tools: with_tools.ok() })
}

/// An operator's own template, which must compile. It may be the `chat_template` of a JSON file.
fn read_template(path: &Path) -> anyhow::Result<String> {
    let text = read_file(path)?;
    let json = serde_json::from_str(&text).unwrap_or(Json::Null);
    let text = named(&json, "default").unwrap_or(&text);
    Template::new(text, &[]).with_context(|| format!("the chat template {}", path.display()))?;
    Ok(text.to_owned())
}

/// A config has one template, or a list or a table of them by name.
fn named<'a>(config: &'a Json, name: &str) -> Option<&'a str> {
    match &config["chat_template"] {
        Json::String(only) => (name == "default").then_some(only),
        Json::Array(list) => list.iter().find(|entry| entry["name"] == name)?["template"].as_str(),
        table => table[name].as_str(),
    }
}

/// Of two with one name, the later counts. transformers prefers the older file only if the config is as old.
fn special_tokens(config: &Json, older: &Json) -> Vec<(String, String)> {
    let files = if config.get("added_tokens_decoder").is_some() { [older, config] } else { [config, older] };
    let tables = files.into_iter().flat_map(|file| [file, &file["extra_special_tokens"]]).filter_map(Json::as_object);
    let entries = tables.flatten().filter(|(name, _)| name.ends_with("_token"));
    let text = |token: &Json| token.as_str().or_else(|| token["content"].as_str()).map(str::to_owned);
    entries.filter_map(|(name, token)| Some((name.clone(), text(token)?))).collect()
}
