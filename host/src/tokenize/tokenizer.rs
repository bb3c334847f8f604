//! One model's tokenizer and chat templates: how they are loaded, and what they make of a request.

use std::path::Path;

use anyhow::{Context, anyhow};
use pointsman_protocol::engines::Conversion;
use serde_json::Value as Json;
use xxhash_rust::xxh3::xxh3_64;

use super::cache::Cache;
use super::encoder::{self, Encoded, Encoder};
use super::fallback::Fallback;
use super::files::{self, Files};
use super::hub::{Hub, Snapshot};
use super::pieces::Spacing;
use super::template::Template;
use super::values::{field, flag};
use super::{as_chat, chat, tools};
use crate::config::source::HubId;
use crate::files::read_file;
use pointsman_protocol::prompt::{Route, Value};

/// Of prompts in one completions request.
const MAX_BATCH: usize = 16_384;

pub struct Tokenizer {
    encoder: Encoder,
    /// For a request without tools, and for one with them.
    templates: [Option<Template>; 2],
    /// `bos_token` and its like, which templates use.
    special_tokens: Vec<(String, String)>,
}

#[derive(Default)]
pub struct Tokens {
    /// Of the first prompt of a batch.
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
            Self::new(&snapshot.files, template.as_deref(), source).inspect(|_| snapshot.keep())
        };
        let tokenizer = load.await.with_context(|| source.to_owned())?;
        tracing::info!(source, "the tokenizer is loaded");
        Ok(tokenizer)
    }

    pub(super) fn new(files: &Files, template: Option<&str>, source: &str) -> anyhow::Result<Self> {
        let config = files.json(files::CONFIG)?;
        let mut tokenizer = files.parse(files::TOKENIZER)?;
        let configured = encoder::configure(&mut tokenizer, &config, &files.json(files::MODEL_CONFIG)?);
        configured.map_err(|cause| anyhow!(cause)).context(files::CONFIG)?;

        let processor = files.json(files::PROCESSOR_TEMPLATE)?;
        let (of_file, of_processor) = (files.text(files::TEMPLATE), named(&processor, "default"));
        let (of_config, for_tools) = (named(&config, "default"), named(&config, "tool_use"));
        let plain = template.or(of_file).or(of_processor).or(of_config);
        let with_tools =
            template.or(files.text(files::TOOL_TEMPLATE)).or(of_file).or(for_tools).or(of_config).or(plain);
        let compiled = [plain, with_tools].map(|text| Template::new(text.context("the model has none")?));
        if let Some(cause) = compiled.iter().find_map(|template| template.as_ref().err()) {
            let cause = format!("{cause:#}");
            tracing::warn!(source, cause, "there is no usable chat template, so chats are routed on their text");
        }
        Ok(Self {
            encoder: Encoder::new(tokenizer, Spacing::default())?,
            templates: compiled.map(Result::ok),
            special_tokens: special_tokens(config, files.json(files::SPECIAL_TOKENS)?),
        })
    }

    pub fn tokens(&self, route: Route, body: Value<'_>, engine: Conversion, cache: &Cache) -> Result<Tokens, Fallback> {
        if matches!(route, Route::Messages | Route::Responses) {
            return self.tokens(Route::Chat, as_chat::convert(route, body, engine)?.root(), engine, cache);
        }
        if field(body, "prompt_embeds").is_some() {
            return Err(Fallback::Media);
        }
        // A chat template writes the special tokens itself.
        let framed = flag(body, "add_special_tokens").unwrap_or(route != Route::Chat);
        let salt = field(body, "cache_salt").map_or(0, |salt| xxh3_64(&salt.spelling()));
        let limit = field(body, "truncate_prompt_tokens").and_then(Value::integer).map_or(usize::MAX, |it| it as usize);
        let keeps_start = field(body, "truncation_side").is_some_and(|side| side.is("right"));
        let mut tokens = Tokens::default();
        let mut add = |index: usize, text: &str| {
            let Encoded { mut ids, reused } = self.encoder.encode(text, framed, salt, cache)?;
            let excess = ids.len().saturating_sub(limit);
            ids.drain(if keeps_start { ids.len() - excess..ids.len() } else { 0..excess });
            tokens.total += ids.len();
            tokens.reused += reused;
            if index == 0 {
                tokens.first = ids;
            }
            Ok(())
        };
        if route == Route::Chat {
            add(0, &self.render(body, engine)?)?;
        } else {
            let native = field(body, "text").filter(|_| route == Route::Generate);
            let prompt = native.or_else(|| field(body, "prompt")).ok_or(Fallback::Request("no prompt"))?;
            let prompts = || prompt.elements().chain((!prompt.is_array()).then_some(prompt));
            if prompts().nth(MAX_BATCH).is_some() {
                return Err(Fallback::TooLarge);
            }
            for (index, prompt) in prompts().enumerate() {
                add(index, &prompt.string().ok_or(Fallback::Request("a prompt that is not text"))?)?;
            }
        }
        if tokens.first.is_empty() { Err(Fallback::Request("an empty prompt")) } else { Ok(tokens) }
    }

    fn render(&self, body: Value<'_>, engine: Conversion) -> Result<String, Fallback> {
        let layout = engine.tool_layout;
        let template = self.templates[usize::from(tools::offered(body, layout).is_some())].as_ref();
        chat::render(
            template.ok_or(Fallback::NoTemplate)?,
            &self.special_tokens,
            body,
            layout,
            engine.keeps_billing_line,
        )
    }
}

/// An operator's own template, which must compile. It may be the `chat_template` of a JSON file.
fn read_template(path: &Path) -> anyhow::Result<String> {
    let text = read_file(path)?;
    let json = serde_json::from_str(&text).unwrap_or(Json::Null);
    let text = named(&json, "default").unwrap_or(&text);
    Template::new(text).with_context(|| format!("the chat template {}", path.display()))?;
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
fn special_tokens(config: Json, older: Json) -> Vec<(String, String)> {
    let files = if config.get("added_tokens_decoder").is_some() { [older, config] } else { [config, older] };
    let tables = files.iter().flat_map(|file| [file, &file["extra_special_tokens"]]).filter_map(Json::as_object);
    let entries = tables.flatten().filter(|(name, _)| name.ends_with("_token"));
    let text = |token: &Json| token.as_str().or_else(|| token["content"].as_str()).map(str::to_owned);
    entries.filter_map(|(name, token)| Some((name.clone(), text(token)?))).collect()
}
