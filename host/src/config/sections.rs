//! The policies, filters and tokenizers that one source gives, and how those of several sources combine.

use std::collections::BTreeMap;

use anyhow::bail;
use clap::{ArgMatches, FromArgMatches};
use pointsman_core::fleet::Pool;
use pointsman_core::policy::{Kind, Scope};

use super::about::about;
use super::filters;
use super::layer::{self, Setting};
use super::options::{PolicyOptions, TokenOptions};
use super::plan::{PolicySpec, Tuning, check_scope_count};
use super::settings::Given;
use super::source::PolicySource;

#[derive(Clone, Default)]
pub struct Sections {
    pub policies: BTreeMap<Scope, PolicyEntry>,
    pub filters: Vec<PolicySpec>,
    pub tokens: TokenOptions,
    tuning: Vec<Tuning>,
}

/// What one source says of one scope's policy. It may give settings, and leave the policy to another source.
#[derive(Clone, Default)]
pub struct PolicyEntry {
    pub source: Option<PolicySource>,
    /// `source` as it was written, which may be another router's name for it.
    pub typed: String,
    /// The variable, or the file and line, that gives `source`.
    pub place: Option<String>,
    pub name: Option<String>,
    pub settings: Vec<(String, Given)>,
}

/// The flag that names a scope's policy. All models share one.
pub fn policy_flag(scope: &Scope) -> &'static str {
    match scope {
        Scope::Default | Scope::Pool(Pool::Regular) => "policy",
        Scope::Pool(Pool::Prefill) => "prefill-policy",
        Scope::Pool(Pool::Decode) => "decode-policy",
        Scope::Model(_) => "model-policy",
    }
}

impl Sections {
    /// `matches` is `layer`, parsed.
    pub fn of_flags(layer: &[Setting], matches: &ArgMatches) -> anyhow::Result<Self> {
        let flags = PolicyOptions::from_arg_matches(matches)?;
        let mut policies = BTreeMap::new();
        let tuning = flags.tuning();
        for (scope, source, settings) in [
            (Scope::Default, layer::find(layer, "policy").and(Some(flags.policy)), flags.policy_set),
            (Scope::Pool(Pool::Prefill), flags.prefill_policy, flags.prefill_policy_set),
            (Scope::Pool(Pool::Decode), flags.decode_policy, flags.decode_policy_set),
        ] {
            policies.insert(scope, PolicyEntry { source, settings, ..PolicyEntry::default() });
        }
        for (model, source) in flags.model_policy {
            policies.entry(Scope::Model(model.into())).or_default().source = Some(source);
        }
        for (model, key, value) in flags.model_policy_set {
            policies.entry(Scope::Model(model.into())).or_default().settings.push((key, value));
        }
        for (scope, entry) in &mut policies {
            let Some(setting) = layer::find(layer, policy_flag(scope)) else { continue };
            entry.typed = setting.text().to_owned();
            entry.place = setting.place.clone();
        }
        Ok(Self {
            policies,
            filters: filters::of_flags(matches)?,
            tokens: TokenOptions::from_arg_matches(matches)?,
            tuning,
        })
    }

    /// The policies that this source gives with that flag, or in its place.
    pub fn named(&self, flag: &str) -> BTreeMap<Scope, PolicySource> {
        let entries = self.policies.iter().filter(|(scope, _)| policy_flag(scope) == flag);
        entries.filter_map(|(scope, entry)| Some((scope.clone(), entry.source.clone()?))).collect()
    }

    /// Lays this source's settings over those that `spec` has.
    fn amend(&self, mut spec: PolicySpec) -> PolicySpec {
        for tuning in &self.tuning {
            if spec.source == PolicySource::Builtin(tuning.policy) {
                spec.set([(tuning.key.to_owned(), Given::Value(tuning.value.clone()))]);
            }
        }
        let Some(entry) = self.policies.get(&spec.scope) else { return spec };
        spec.set(entry.settings.clone());
        match &entry.name {
            Some(name) if entry.source.as_ref() == Some(&spec.source) => spec.called(name),
            _ => spec,
        }
    }
}

/// The entry that names a scope's policy. `layers` has the lowest source first.
pub fn naming<'a>(layers: &'a [Sections], scope: &Scope) -> Option<&'a PolicyEntry> {
    layers.iter().filter_map(|sections| sections.policies.get(scope)).rfind(|entry| entry.source.is_some())
}

/// Each scope's policy, the default first. `layers` has the lowest source first.
pub fn policies(mut layers: Vec<Sections>, default: &PolicySource) -> anyhow::Result<Vec<PolicySpec>> {
    let mut sources = BTreeMap::from([(Scope::Default, default.clone())]);
    for flag in ["policy", "prefill-policy", "decode-policy", "model-policy"] {
        let named: Vec<_> = layers.iter().map(|sections| sections.named(flag)).collect();
        let Some(in_force) = named.iter().rfind(|named| !named.is_empty()) else { continue };
        sources.extend(in_force.clone());

        // Settings that were written for one policy are not handed to another that replaces it.
        for (sections, named) in layers.iter_mut().zip(&named) {
            for (scope, entry) in sections.policies.iter_mut().filter(|(scope, _)| policy_flag(scope) == flag) {
                if !named.is_empty() && named.get(scope) != in_force.get(scope) {
                    entry.settings.clear();
                }
            }
        }
    }

    // A pool that has only settings runs the default policy with them.
    for (scope, entry) in layers.iter().flat_map(|sections| &sections.policies) {
        if entry.settings.is_empty() || sources.contains_key(scope) {
            continue;
        }
        if let Scope::Model(model) = scope {
            bail!(about("--model-policy-set").because(format!("the model {model} has no policy of its own")));
        }
        sources.insert(scope.clone(), default.clone());
    }

    check_scope_count(sources.len() - 1)?;
    let specs = sources.into_iter().map(|(scope, source)| PolicySpec::new(Kind::Policy, scope, source));
    Ok(specs.map(|spec| layers.iter().fold(spec, |spec, sections| sections.amend(spec))).collect())
}

/// Each of the four settings comes from the highest source that gives it. `layers` has the lowest source first.
pub fn tokens(layers: &[Sections]) -> TokenOptions {
    let layers = || layers.iter().rev().map(|sections| sections.tokens.clone());
    TokenOptions {
        tokenizer_path: layers().find_map(|tokens| tokens.tokenizer_path),
        chat_template: layers().find_map(|tokens| tokens.chat_template),
        model_tokenizer: layers()
            .map(|tokens| tokens.model_tokenizer)
            .find(|list| !list.is_empty())
            .unwrap_or_default(),
        model_chat_template: layers()
            .map(|tokens| tokens.model_chat_template)
            .find(|list| !list.is_empty())
            .unwrap_or_default(),
    }
}
