//! Reads the config file's lists of tables, such as `[[workers]]`.

use std::path::PathBuf;

use anyhow::{Context, anyhow, bail, ensure};
use pointsman_core::fleet::{Alias, MAX_WORKERS, Pool};
use pointsman_core::policy::{Kind, ON_FAULT, Scope};
use serde_json::Value;

use super::{Key, KeyReading, Reader, UnreadKey};
use crate::config::entry::{WorkerEntry, pool_named};
use crate::config::keys::{is_pipe, read_one_key};
use crate::config::plan::{PolicySpec, check_scope_count};
use crate::config::sections::policy_flag;
use crate::config::settings::Given;
use crate::config::source::{PolicySource, TokenizerSource};
use crate::config::tenants::TenantEntry;
use crate::config::{filters, models, values};

const POLICY_FIELDS: [&str; 6] = ["policy", "settings", "pool", "model", "name", "filters"];
const FILTER_FIELDS: [&str; 4] = ["filter", "settings", "name", ON_FAULT];
const TOKENIZER_FIELDS: [&str; 3] = ["path", "chat_template", "model"];

impl Reader {
    /// Reads a list of tables, and passes over any other key.
    pub(super) fn entries(&mut self, key: &Key<'_>) -> anyhow::Result<()> {
        let read = match key.name.as_str() {
            "workers" => Self::worker,
            "models" => Self::model,
            "policies" => Self::policy,
            "tokenizers" => Self::tokenizer,
            "tenants" => Self::tenant,
            _ => return Ok(()),
        };
        let tables = self.tables(key)?;
        // Checked before any worker's key file is read.
        let is_too_many = key.name == "workers" && tables.len() > MAX_WORKERS;
        ensure!(!is_too_many, "{}: there can be at most {MAX_WORKERS} workers", key.place);
        for (at, keys) in &tables {
            read(self, *at, keys)?;
        }
        Ok(())
    }

    fn source(&self, key: &Key<'_>, parse: fn(&str) -> Result<PolicySource, String>) -> anyhow::Result<PolicySource> {
        parse(&self.policy_source(key.string()?)).map_err(|cause| anyhow!("{}: {cause}", key.place))
    }

    fn worker(&mut self, at: usize, keys: &[Key<'_>]) -> anyhow::Result<()> {
        let mut entry = WorkerEntry::default();
        for key in keys {
            let name = key.name.as_str();
            let taken = if WorkerEntry::FIELDS.contains(&name) {
                entry.set(name, &key.json()?)
            } else if !WorkerEntry::KEY_SOURCES.contains(&name) {
                return Err(key.unknown_in_table(WorkerEntry::FIELDS.into_iter().chain(WorkerEntry::KEY_SOURCES)));
            } else if self.key_reading == KeyReading::Skipped {
                Ok(())
            } else if name.ends_with("_file") {
                let path = self.beside(key.string()?);
                self.worker_key_file(&mut entry, key, path)
            } else {
                variable(key.string()?).and_then(|value| entry.set(WorkerEntry::key_field(name), &value))
            };
            taken.with_context(|| key.place.clone())?;
        }
        self.file.workers.push((self.place(at), entry));
        Ok(())
    }

    /// Gives `entry` the key in a file. At a reload, a file that gives no key is only noted.
    fn worker_key_file(&mut self, entry: &mut WorkerEntry, key: &Key<'_>, path: PathBuf) -> anyhow::Result<()> {
        let field = WorkerEntry::key_field(&key.name);
        let is_lenient = self.key_reading == KeyReading::Lenient;
        let read = if is_lenient && is_pipe(&path) {
            Err(anyhow!("a pipe is read only at start-up"))
        } else {
            read_one_key(&path)
        };
        self.file.key_files.push(path);

        match read {
            Ok(value) => entry.set(field, &value.into()),
            Err(cause) if is_lenient => {
                self.file.unread_keys.push(UnreadKey {
                    worker: self.file.workers.len(),
                    is_admin_key: field == "engine_admin_key",
                    cause: format!("{}: {cause:#}", key.place),
                });
                Ok(())
            }
            Err(cause) => Err(cause),
        }
    }

    fn model(&mut self, at: usize, keys: &[Key<'_>]) -> anyhow::Result<()> {
        fields(keys, models::FIELDS).map_err(|key| key.unknown_in_table(models::FIELDS))?;
        let mut alias = Alias::new("");
        for key in keys {
            models::set(&mut alias, &key.name, &key.json()?).with_context(|| key.place.clone())?;
        }
        self.file.models.push((self.place(at), alias));
        Ok(())
    }

    fn tenant(&mut self, at: usize, keys: &[Key<'_>]) -> anyhow::Result<()> {
        let mut entry = TenantEntry::default();
        for key in keys {
            let taken = match key.name.as_str() {
                "api_key_env" if self.key_reading == KeyReading::Skipped => Ok(()),
                "api_key_file" => {
                    entry.key_file = Some(self.beside(key.string()?));
                    Ok(())
                }
                "api_key_env" => variable(key.string()?).and_then(|value| entry.set("api_key", &value)),
                name if TenantEntry::FIELDS.contains(&name) => entry.set(name, &key.json()?),
                _ => {
                    return Err(
                        key.unknown_in_table(TenantEntry::FIELDS.into_iter().chain(["api_key_file", "api_key_env"]))
                    );
                }
            };
            taken.with_context(|| key.place.clone())?;
        }
        self.file.tenants.push((self.place(at), entry));
        Ok(())
    }

    fn policy(&mut self, at: usize, keys: &[Key<'_>]) -> anyhow::Result<()> {
        let [policy, settings, pool, model, name, filters] =
            fields(keys, POLICY_FIELDS).map_err(|key| key.unknown_in_table(POLICY_FIELDS))?;
        let pool = pool.map(|key| pool_named(key.string()?).with_context(|| key.place.clone())).transpose()?;
        let scope = match (pool, model) {
            (None | Some(Pool::Regular), None) => Scope::Default,
            (Some(pool), None) => Scope::Pool(pool),
            (None, Some(key)) => Scope::Model(key.model()?.into()),
            (Some(_), Some(key)) => bail!("{}: a policy is for a model or for a pool, not for both", key.place),
        };
        if let Some(list) = filters {
            self.filters(&scope, list)?;
            if [policy, settings, name].iter().all(Option::is_none) {
                return Ok(());
            }
        }

        let policy = policy.with_context(|| format!("{}: this entry needs a `policy`", self.place(at)))?;
        self.claim(policy_flag(&scope), model.map(Key::model).transpose()?, at)?;
        let source = self.source(policy, values::policy)?;
        let settings = settings.map(|key| self.settings(key)).transpose()?;
        let entry = self.file.sections.policies.entry(scope).or_default();
        entry.source = Some(source);
        entry.typed = policy.string()?.to_owned();
        entry.place = Some(policy.place.clone());
        entry.name = name.map(Key::model).transpose()?.map(str::to_owned);
        entry.settings.extend(settings.into_iter().flatten());
        check_scope_count(self.file.sections.named("model-policy").len()).with_context(|| self.place(at))
    }

    /// Each filter is a name or a path, or a table with that under `filter`.
    fn filters(&mut self, scope: &Scope, list: &Key<'_>) -> anyhow::Result<()> {
        let items = list.value.get_ref().as_array().map_or(std::slice::from_ref(list.value), |items| &items[..]);
        filters::check_count(self.file.sections.filters.len() + items.len()).with_context(|| list.place.clone())?;
        for item in items {
            let bare = Key { name: "filter".into(), at: list.at, place: list.place.clone(), value: item };
            let keys = item.get_ref().as_table().map_or_else(|| Ok(vec![bare]), |table| self.keys(table))?;
            let [filter, settings, name, on_fault] =
                fields(&keys, FILTER_FIELDS).map_err(|key| key.unknown(FILTER_FIELDS, ""))?;
            let filter = filter.with_context(|| format!("{}: each table needs a `filter`", list.place))?;
            let mut spec = PolicySpec::new(Kind::Filter, scope.clone(), self.source(filter, values::filter)?);
            if let Some(key) = settings {
                spec.set(self.settings(key)?);
            }
            if let Some(key) = on_fault {
                spec.set([(ON_FAULT.to_owned(), Given::Value(key.json()?))]);
            }
            if let Some(key) = name {
                spec = spec.called(key.model()?);
            }
            self.file.sections.filters.push(spec);
        }
        Ok(())
    }

    fn tokenizer(&mut self, at: usize, keys: &[Key<'_>]) -> anyhow::Result<()> {
        let [path, template, model] =
            fields(keys, TOKENIZER_FIELDS).map_err(|key| key.unknown_in_table(TOKENIZER_FIELDS))?;
        let path = path.with_context(|| format!("{}: this entry needs a `path`", self.place(at)))?;
        let model = model.map(Key::model).transpose()?;
        let flags = match model {
            Some(_) => ["model-tokenizer", "model-chat-template"],
            None => ["tokenizer-path", "chat-template"],
        };
        for (flag, key) in flags.into_iter().zip([Some(path), template]) {
            let Some(key) = key else { continue };
            self.claim(flag, model, at)?;
            // An empty default means that there is none.
            ensure!(flag == "tokenizer-path" || !key.string()?.is_empty(), "{}: expected a path", key.place);
            self.file.tokenizer_places.entry(flag).or_insert_with(|| key.place.clone());
        }

        let source = TokenizerSource(self.tokenizer_source(path.string()?));
        let template = template.map(Key::string).transpose()?.map(|path| self.beside(path));
        let tokens = &mut self.file.sections.tokens;
        if let Some(model) = model {
            tokens.model_tokenizer.push((model.to_owned(), source));
            tokens.model_chat_template.extend(template.map(|path| (model.to_owned(), path)));
        } else {
            tokens.tokenizer_path = Some(source);
            tokens.chat_template = template.or(tokens.chat_template.take());
        }
        Ok(())
    }
}

/// The key of each name, or else the first key that has none of them.
fn fields<'k, 'a, const N: usize>(
    keys: &'k [Key<'a>],
    names: [&str; N],
) -> Result<[Option<&'k Key<'a>>; N], &'k Key<'a>> {
    match keys.iter().find(|key| !names.contains(&key.name.as_str())) {
        Some(unknown) => Err(unknown),
        None => Ok(names.map(|name| keys.iter().find(|key| key.name == name))),
    }
}

fn variable(name: &str) -> anyhow::Result<Value> {
    let value = std::env::var(name.trim()).ok().filter(|value| !value.trim().is_empty());
    value.map(Value::from).context("that variable is not set, or is empty")
}
