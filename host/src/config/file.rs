//! Reads the TOML config file: flags as keys, `[[workers]]`, `[[models]]`, `[[policies]]`, `[[tenants]]` and
//! `[[tokenizers]]`.
//!
//! Later releases must read what this one reads. An error names its line and never quotes it, since the
//! line may hold a key.

mod entries;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use pointsman_core::fleet::Alias;
use pointsman_protocol::gauges::Selector;
use pointsman_protocol::text::{clip, nearest};
use serde_json::Value;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::entry::WorkerEntry;
use super::layer::{self, Flag, Layer};
use super::sections::Sections;
use super::settings::{Given, json_or_text};
use super::source::{HubId, PolicySource, TokenizerSource};
use super::tenants::TenantEntry;
use super::values::{self, Pair};
use crate::files::read_file;

/// The format's version. A file without a `version` has this one.
const VERSION: u64 = 1;
const SECTIONS: [&str; 6] = ["version", "workers", "models", "policies", "tokenizers", "tenants"];

#[derive(Default)]
pub struct ConfigFile {
    pub path: PathBuf,
    pub text: String,
    pub layer: Layer,
    /// Each entry of these lists comes with its file and line.
    pub workers: Vec<(String, WorkerEntry)>,
    /// Whether the file has a key for workers at all, though the list may be empty.
    pub lists_workers: bool,
    pub tenants: Vec<(String, TenantEntry)>,
    pub models: Vec<(String, Alias)>,
    /// From `layer`, `[[policies]]` and `[[tokenizers]]` together.
    pub(super) sections: Sections,
    /// For each flag that `[[tokenizers]]` stands in for, the first key that does.
    pub(super) tokenizer_places: HashMap<&'static str, String>,
    /// The files that hold its workers' keys.
    pub key_files: Vec<PathBuf>,
    /// The key files that gave no key at a reload.
    pub unread_keys: Vec<UnreadKey>,
}

pub struct UnreadKey {
    /// The position in `workers`.
    pub worker: usize,
    /// Whether the key is the `engine_admin_key`, and not the `api_key`.
    pub is_admin_key: bool,
    pub cause: String,
}

/// What a parse does about keys that are kept in files and variables.
#[derive(Clone, Copy, PartialEq)]
enum KeyReading {
    Strict,
    /// A worker's key file may fail.
    Lenient,
    Skipped,
}

impl ConfigFile {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        Self::parse(path, &read_file(path)?, KeyReading::Strict)
    }

    /// For a reload, which one worker's bad key file must not stop.
    pub fn parse_again(path: &Path, text: &str) -> anyhow::Result<Self> {
        Self::parse(path, text, KeyReading::Lenient)
    }

    /// For a command that calls no worker, and may run where the key files and variables are not.
    pub fn read_without_keys(path: &Path) -> anyhow::Result<Self> {
        Self::parse(path, &read_file(path)?, KeyReading::Skipped)
    }

    fn parse(path: &Path, text: &str, key_reading: KeyReading) -> anyhow::Result<Self> {
        let file = Self { path: path.to_owned(), text: text.to_owned(), ..Self::default() };
        let line_ends = text.match_indices('\n').map(|(at, _)| at).collect();
        let mut reader = Reader { file, line_ends, first_lines: HashMap::new(), key_reading };
        let table = DeTable::parse(text).map_err(|error| {
            let at = error.span().map_or(0, |span| span.start);
            let line = text.split('\n').nth(reader.line(at) - 1).unwrap_or_default();
            let hint = if line.contains(['\u{a0}', '“', '”', '‘', '’']) { PASTED } else { "" };
            anyhow!("{}: this is not TOML: {}{hint}", reader.place(at), error.message())
        })?;
        ensure!(!table.get_ref().is_empty(), "{} has no settings", path.display());
        let mut keys = reader.keys(table.get_ref())?;
        // The version is read first, since it explains any other key that this release does not know.
        keys.sort_by_key(|key| key.name != "version");
        for key in &keys {
            reader.top_level(key)?;
        }
        let layer = &reader.file.layer;
        reader.file.sections = Sections::of_flags(layer, &layer::matches(layer)?).with_context(|| reader.place(0))?;
        for key in &keys {
            reader.entries(key)?;
        }
        Ok(reader.file)
    }
}

/// The hint for characters that come with text pasted from a web page.
const PASTED: &str = "; the line has curly quotes or no-break spaces, where TOML needs plain ones";

struct Key<'a> {
    /// In lower case, with `_` for `-`.
    name: String,
    at: usize,
    /// The file, line and name.
    place: String,
    value: &'a Spanned<DeValue<'a>>,
}

impl Key<'_> {
    fn json(&self) -> anyhow::Result<Value> {
        json(self.value.get_ref()).with_context(|| self.place.clone())
    }

    fn string(&self) -> anyhow::Result<&str> {
        self.value.get_ref().as_str().with_context(|| format!("{}: expected a string", self.place))
    }

    fn model(&self) -> anyhow::Result<&str> {
        let model = self.string()?.trim();
        ensure!(!model.is_empty() && !model.contains('='), "{}: expected a name without `=`", self.place);
        Ok(model)
    }

    fn unknown<'n>(&self, known: impl IntoIterator<Item = &'n str>, hint: &str) -> anyhow::Error {
        let nearest = nearest(clip(&self.name, 64), known).unwrap_or_default();
        anyhow!("{}: unknown key; the nearest is `{nearest}`{hint}", self.place)
    }

    /// TOML puts every key after a table's header into that table, which surprises.
    fn unknown_in_table<'n>(&self, known: impl IntoIterator<Item = &'n str>) -> anyhow::Error {
        let is_flag = Flag::named(&self.name.replace('_', "-")).is_some();
        self.unknown(known, if is_flag { ". A setting of the gateway goes above the first [table]" } else { "" })
    }
}

struct Reader {
    file: ConfigFile,
    line_ends: Vec<usize>,
    key_reading: KeyReading,
    /// Where each flag, and each model's policy and tokenizer, was set.
    first_lines: HashMap<(&'static str, Option<String>), usize>,
}

impl Reader {
    fn line(&self, at: usize) -> usize {
        self.line_ends.partition_point(|&end| end < at) + 1
    }

    fn place(&self, at: usize) -> String {
        format!("{}, line {}", self.file.path.display(), self.line(at))
    }

    /// A path from the file's folder. Symlinks are not followed, since their targets change with each version of a Kubernetes ConfigMap.
    fn beside(&self, path: &str) -> PathBuf {
        self.file.path.parent().unwrap_or(Path::new("")).join(path)
    }

    fn settings(&self, key: &Key<'_>) -> anyhow::Result<Vec<(String, Given)>> {
        let Value::Object(settings) = key.json()? else { bail!("{}: expected a table", key.place) };
        Ok(settings.into_iter().map(|(name, value)| (name, Given::in_config(value, &self.beside("")))).collect())
    }

    /// A table's keys, in the order of the file.
    fn keys<'a>(&self, table: &'a DeTable<'a>) -> anyhow::Result<Vec<Key<'a>>> {
        let mut entries: Vec<_> = table.iter().collect();
        entries.sort_by_key(|(key, _)| key.span().start);
        let mut keys = Vec::new();
        let mut seen = HashMap::new();
        for (key, value) in entries {
            let name = key.get_ref().trim().to_lowercase().replace('-', "_");
            let at = key.span().start;
            let place = format!("{}: `{}`", self.place(at), clip(key.get_ref(), 64));
            if let Some(line) = seen.insert(name.clone(), self.line(at)) {
                bail!("{place}: this is set on line {line} already");
            }
            keys.push(Key { name, at, place, value });
        }
        Ok(keys)
    }

    /// The tables of an array, each with where it starts.
    fn tables<'a>(&self, key: &Key<'a>) -> anyhow::Result<Vec<(usize, Vec<Key<'a>>)>> {
        let expected = || format!("{}: expected tables, each under a line [[{}]]", key.place, key.name);
        let items = key.value.get_ref().as_array().with_context(expected)?;
        let table = |item: &'a Spanned<DeValue<'a>>| {
            Ok((item.span().start, self.keys(item.get_ref().as_table().with_context(expected)?)?))
        };
        items.iter().map(table).collect()
    }

    fn top_level(&mut self, key: &Key<'_>) -> anyhow::Result<()> {
        self.file.lists_workers |= ["workers", "worker_urls", "prefill", "decode"].contains(&key.name.as_str());
        match key.name.as_str() {
            "version" => {
                let is_known = scalar(&key.json()?).is_ok_and(|version| version.trim() == VERSION.to_string());
                ensure!(is_known, "{}: this release reads version {VERSION} of the format", key.place);
                Ok(())
            }
            name if SECTIONS.contains(&name) => Ok(()),
            "config" => bail!("{}: one config file cannot name another", key.place),
            name => {
                let Some(flag) = Flag::named(&name.replace('_', "-")) else {
                    let flags: Vec<_> = Flag::all().map(|flag| flag.name().replace('-', "_")).collect();
                    return Err(key.unknown(flags.iter().map(String::as_str).chain(SECTIONS), ""));
                };
                let values = flag_values(flag, key.json()?).with_context(|| key.place.clone())?;
                let values: Vec<_> = values.iter().map(|value| self.resolve(flag, value)).collect();
                self.claim(flag.name(), None, key.at)?;
                if !values.is_empty() {
                    self.file.layer.push(flag.set(values, key.place.clone())?);
                }
                Ok(())
            }
        }
    }

    /// Refuses a second key that sets the same flag, or the same model's policy or tokenizer.
    fn claim(&mut self, flag: &'static str, model: Option<&str>, at: usize) -> anyhow::Result<()> {
        let Some(line) = self.first_lines.insert((flag, model.map(str::to_owned)), self.line(at)) else {
            return Ok(());
        };
        bail!("{}: line {line} sets the same thing", self.place(at))
    }

    /// Starts any relative path in a flag's value at the file's folder.
    fn resolve(&self, flag: Flag, value: &str) -> String {
        match value.split_once('=') {
            _ if flag.holds::<PathBuf>() && !value.is_empty() => self.beside(value).to_string_lossy().into_owned(),
            _ if flag.holds::<PolicySource>() => self.policy_source(value),
            _ if flag.holds::<TokenizerSource>() => self.tokenizer_source(value),
            Some((model, file)) if flag.holds::<(String, PathBuf)>() => {
                format!("{model}={}", self.beside(file).display())
            }
            Some((model, source)) if flag.holds::<(String, PolicySource)>() => {
                format!("{model}={}", self.policy_source(source))
            }
            Some((model, source)) if flag.holds::<(String, TokenizerSource)>() => {
                format!("{model}={}", self.tokenizer_source(source))
            }
            Some((key, text)) if takes_settings(flag) => {
                format!("{key}={}", Given::in_config(json_or_text(text), &self.beside("")))
            }
            _ => value.to_owned(),
        }
    }

    fn policy_source(&self, typed: &str) -> String {
        let path = self.beside(typed);
        match values::policy(typed).or_else(|_| values::filter(typed)) {
            Ok(PolicySource::Builtin(_) | PolicySource::Oci(_)) => typed.to_owned(),
            Err(_) if !path.is_file() => typed.to_owned(),
            _ => path.to_string_lossy().into_owned(),
        }
    }

    fn tokenizer_source(&self, typed: &str) -> String {
        let path = self.beside(typed);
        let stays = typed.is_empty() || (HubId::parse(typed).is_some() && !path.exists());
        if stays { typed.to_owned() } else { path.to_string_lossy().into_owned() }
    }
}

fn takes_settings(flag: Flag) -> bool {
    flag.holds::<(String, Given)>() || flag.holds::<(String, String, Given)>()
}

/// The values that would follow the flag on a command line.
fn flag_values(flag: Flag, value: Value) -> anyhow::Result<Vec<String>> {
    let item = |value: &Value| {
        // A number may be written in several ways, and a key is the one that was written.
        ensure!(value.is_string() || !flag.is_secret(), "expected a string");
        scalar(value)
    };
    let takes_pairs = flag.holds::<Pair>()
        || flag.holds::<(String, String)>() && !flag.is_secret()
        || flag.holds::<(String, Selector)>()
        || flag.holds::<(String, PathBuf)>()
        || flag.holds::<(String, PolicySource)>()
        || flag.holds::<(String, TokenizerSource)>();
    match value {
        Value::Array(items) if flag.takes_many() => items.iter().map(item).collect(),
        Value::Object(pairs) if takes_settings(flag) => {
            Ok(pairs.iter().map(|(name, value)| format!("{name}={value}")).collect())
        }
        Value::Object(pairs) if takes_pairs => {
            pairs.iter().map(|(name, value)| Ok(format!("{name}={}", scalar(value)?))).collect()
        }
        value => Ok(vec![item(&value)?]),
    }
}

fn scalar(value: &Value) -> anyhow::Result<String> {
    match value {
        Value::String(text) => Ok(text.clone()),
        Value::Number(number) if number.is_f64() => Ok(number.as_f64().unwrap_or_default().to_string()),
        Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
        _ => bail!("expected one value, not a list or a table"),
    }
}

/// The parser has bounded the depth.
fn json(value: &DeValue<'_>) -> anyhow::Result<Value> {
    Ok(match value {
        DeValue::String(text) => text.as_ref().into(),
        DeValue::Boolean(truth) => (*truth).into(),
        DeValue::Datetime(time) => time.to_string().into(),
        DeValue::Integer(whole) => i64::from_str_radix(whole.as_str(), whole.radix())?.into(),
        DeValue::Float(number) => {
            serde_json::Number::from_f64(number.as_str().parse()?).context("expected a finite number")?.into()
        }
        DeValue::Array(items) => items.iter().map(|item| json(item.get_ref())).collect::<Result<_, _>>()?,
        DeValue::Table(table) => {
            let pairs = table.iter().map(|(name, value)| Ok((name.get_ref().to_string(), json(value.get_ref())?)));
            Value::Object(pairs.collect::<anyhow::Result<_>>()?)
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whatever_is_wrong_with_a_file_the_error_has_a_line_and_no_key() {
        let keys = ["port", "API-KEY", "policy_set", "log_json", "url", "ranks", "labels", "pool", "version", "x"];
        let values = ["1", "\"S3CRET\"", "S3CRET", "[\"S3CRET\"]", "{ a = \"S3CRET\" }", "\"S3CRET", "nan", "é", ""];
        let mut rng = fastrand::Rng::with_seed(3);
        let mut refused = 0;
        for lines in (1..=3).cycle().take(1000) {
            let line = |_| match rng.u8(..6) {
                0 => format!("[[{}]]\n", rng.choice(SECTIONS).unwrap()),
                _ => format!("{} = {}\n", rng.choice(keys).unwrap(), rng.choice(values).unwrap()),
            };
            let text: String = (0..lines).map(line).collect();
            let Err(error) = ConfigFile::parse(Path::new("f"), &text, KeyReading::Strict) else { continue };
            let error = format!("{error:#}");
            assert!(error.starts_with("f, line ") && !error.contains("S3CRET"), "{text}{error}");
            refused += 1;
        }
        assert!((500..1000).contains(&refused));
    }
}
