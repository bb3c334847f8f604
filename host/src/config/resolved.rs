//! Lays the command line over the environment, and both over the config file.

use std::collections::BTreeSet;
use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use clap::error::ErrorKind;
use clap::{ArgMatches, Args, Command, FromArgMatches};

use super::about::AboutFlag;
use super::entry::WorkerDefaults;
use super::file::ConfigFile;
use super::layer::{self, Flag, Layer, Setting};
use super::options::Flags;
use super::other_routers::flags as their_flags;
use super::plan::{PolicySpec, is_reloaded, pool_flag};
use super::rate_limits::RateLimits;
use super::sections::{self, Sections, policy_flag};
use super::settings::Given;
use super::source::PolicySource;
use super::tenants::{self, TenantEntry};
use super::{filters, models, other_routers};
use pointsman_core::fleet::{Aliases, Census, Pool, WorkerSpec};
use pointsman_core::policy::{Kind, Scope};
use pointsman_protocol::text::printable;
use pointsman_wasm::builtins;

/// The argument of a command that takes the config file without its flag.
pub const BARE_CONFIG: &str = "bare-config";

/// The flags in force, and where they came from. A command that flattens this gets every source.
#[derive(Clone)]
pub struct Options {
    flags: Flags,
    pub file: Option<Arc<ConfigFile>>,
    pub in_force: Layer,
    /// Kept until there is a log.
    pub warnings: Vec<String>,
    /// The environment, then the command line.
    above_file: [Layer; 2],
    /// The file's, the environment's, then the command line's.
    sections: Vec<Sections>,
}

/// The name under which this executable was started.
fn program() -> PathBuf {
    std::env::args_os().next().unwrap_or_default().into()
}

/// Flags that are two ways to say one thing outrank each other.
fn subject(setting: &Setting) -> &'static str {
    setting.flag.name().trim_end_matches("-file").trim_start_matches("vllm-")
}

impl Options {
    fn gather(matches: &ArgMatches) -> anyhow::Result<Self> {
        let mut warnings = Vec::new();
        let mut command_line = layer::of_command_line(matches, &mut warnings);
        if let Ok(Some(path)) = matches.try_get_one::<String>(BARE_CONFIG) {
            command_line.extend(Setting::new("config", path));
        }
        other_routers::translate(matches, &mut command_line, &mut warnings)?;
        let above_file = [layer::of_environment(&mut warnings)?, command_line];

        let config = above_file.iter().flatten().rfind(|setting| setting.is("config"));
        let path = config.and_then(|setting| setting.values.last());
        let file = path.map(|path| ConfigFile::read(Path::new(path))).transpose()?;
        let [environment, command_line] = &above_file;
        let sections = [
            Sections::of_flags(environment, &layer::matches(environment)?)?,
            Sections::of_flags(command_line, matches)?,
        ];
        let mut options = Self::layered(file.map(Arc::new), above_file, &sections)?;

        for scope in [Scope::Default, Scope::Pool(Pool::Prefill), Scope::Pool(Pool::Decode)] {
            let entry = sections::naming(&options.sections, &scope);
            warnings.extend(entry.and_then(|entry| other_routers::stand_in_warning(policy_flag(&scope), &entry.typed)));
        }
        warnings.extend(other_routers::metrics_warning(&program(), &options.in_force));
        options.warnings.extend(warnings);
        Ok(options)
    }

    /// The options of a gateway that has only this file. Keys in other files and in variables are not read.
    pub fn of_file(path: &Path) -> anyhow::Result<Self> {
        Self::layered(Some(Arc::new(ConfigFile::read_without_keys(path)?)), Default::default(), &[])
    }

    pub fn with_file(&self, file: Arc<ConfigFile>) -> anyhow::Result<Self> {
        Self::layered(Some(file), self.above_file.clone(), &self.sections[1..])
    }

    fn layered(file: Option<Arc<ConfigFile>>, above_file: [Layer; 2], upper: &[Sections]) -> anyhow::Result<Self> {
        let layers = [file.as_ref().map_or(&[][..], |file| &file.layer), &above_file[0], &above_file[1]];
        let mut in_force = other_routers::implied(&program(), &layers.concat());
        for layer in layers {
            in_force.retain(|lower| layer.iter().all(|setting| subject(setting) != subject(lower)));
            in_force.extend_from_slice(layer);
        }
        let mut sections = vec![file.as_ref().map(|file| file.sections.clone()).unwrap_or_default()];
        sections.extend_from_slice(upper);

        let mut flags = layer::parse(&in_force)?;
        flags.security.api_key_guards = other_routers::is_smg(&program());
        flags.tokens = sections::tokens(&sections);
        if let Some(source) = sections::naming(&sections, &Scope::Default).and_then(|entry| entry.source.clone()) {
            flags.policy.policy = source;
        }
        let mut options = Self { flags, file, in_force, warnings: Vec::new(), above_file, sections };
        let entries = options.file.as_ref().map_or(&[][..], |file| &file.workers);
        if let Some((place, entry)) = entries.iter().find(|(_, entry)| options.outranks_file(entry.pool)) {
            let flag = pool_flag(entry.pool.unwrap_or_default());
            options.warnings = vec![format!("--{flag} replaces that pool's [[workers]], the first of them in {place}")];
        }
        Ok(options)
    }

    fn outranks_file(&self, pool: Option<Pool>) -> bool {
        self.above_file.iter().flatten().any(|setting| setting.is(pool_flag(pool.unwrap_or_default())))
    }

    /// The keys that `wanted` changes and that a reload does not apply.
    pub fn need_restart(&self, wanted: &Self) -> BTreeSet<String> {
        let values = |options: &Self, name| layer::find(&options.in_force, name).map(|setting| setting.values.clone());
        let fixed = Flag::all().map(Flag::name).filter(|name| !is_reloaded(name));
        let changed = fixed.filter(|name| values(self, name) != values(wanted, name));
        let tokenizers = (self.tokens != wanted.tokens).then_some("tokenizers");
        changed.chain(tokenizers).map(|name| name.replace('-', "_")).collect()
    }

    pub fn worker_defaults(&self) -> anyhow::Result<WorkerDefaults> {
        Ok(WorkerDefaults {
            data_parallel_size: self.workers.intra_node_data_parallel_size,
            disaggregated: self.workers.handoff()?.is_some(),
            is_picker: self.picker.picker_port.is_some(),
        })
    }

    pub fn worker_specs(&self, defaults: &WorkerDefaults) -> anyhow::Result<Vec<WorkerSpec>> {
        let mut census = Census::default();
        let mut specs = self.workers.specs(defaults, &mut census)?;
        let entries = self.file.iter().flat_map(|file| &file.workers);
        for (place, entry) in entries.filter(|(_, entry)| !self.outranks_file(entry.pool)) {
            for spec in entry.specs(defaults).with_context(|| place.clone())? {
                let is_new = census.count(&spec).with_context(|| place.clone())?;
                ensure!(is_new, "{place}: {} is listed twice", spec.name());
                specs.push(spec);
            }
        }
        Ok(specs)
    }

    /// The default policy comes first, and the filters last.
    pub fn policy_specs(&self) -> anyhow::Result<Vec<PolicySpec>> {
        let mut specs = sections::policies(self.sections.clone(), &self.policy.policy)?;
        let mut filters: Vec<_> = self.sections.iter().flat_map(|sections| sections.filters.clone()).collect();
        let fair_share = PolicySource::Builtin("fair_share");
        if self.tenants.priority_scheduler_enabled && filters.iter().all(|spec| spec.source != fair_share) {
            filters.push(PolicySpec::new(Kind::Filter, Scope::Default, fair_share));
        }
        let rate_limit = PolicySource::Builtin(builtins::LIMITS);
        let settings = self.rate_limits()?.settings;
        if !settings.is_empty() {
            let mut spec = PolicySpec::new(Kind::Filter, Scope::Default, rate_limit);
            spec.set(settings.into_iter().map(|(key, value)| (key, Given::Value(value))));
            filters.insert(0, spec);
        }
        specs.extend(filters::with_unique_names(filters)?);
        Ok(specs)
    }

    pub fn tenant_entries(&self) -> anyhow::Result<Vec<TenantEntry>> {
        let in_file = self.file.as_ref().map_or(&[][..], |file| &file.tenants);
        tenants::merged(in_file, &self.tenants.tenant_api_key, self.rate_limits()?.by_tenant)
    }

    fn rate_limits(&self) -> anyhow::Result<RateLimits> {
        let is_given = layer::find(&self.in_force, "max-concurrent-requests").is_some();
        RateLimits::new(&self.tenants, is_given.then_some(self.limits.max_concurrent_requests))
    }

    pub fn aliases(&self) -> anyhow::Result<Arc<Aliases>> {
        models::merged(self.file.as_ref().map_or(&[], |file| &file.models), &self.workers.model_alias).map(Arc::new)
    }

    /// Adds to an error about a policy where that policy is named.
    pub fn locate_policy(&self, spec: &PolicySpec, error: anyhow::Error) -> anyhow::Error {
        if spec.kind != Kind::Policy {
            return error;
        }
        let entry = sections::naming(&self.sections, &spec.scope);
        at_place(entry.and_then(|entry| entry.place.clone()), error)
    }

    /// Adds to an error that is [about a flag](AboutFlag) where that flag was set, if not on the command line.
    pub fn locate(&self, error: anyhow::Error) -> anyhow::Error {
        let Some(flag) = error.downcast_ref().map(AboutFlag::name) else { return error };
        let place = match layer::find(&self.in_force, flag) {
            Some(setting) => setting.place.clone(),
            None => self.file.as_ref().and_then(|file| file.tokenizer_places.get(flag).cloned()),
        };
        at_place(place, error)
    }
}

fn at_place(place: Option<String>, error: anyhow::Error) -> anyhow::Error {
    match place {
        Some(place) => error.context(place),
        None => error,
    }
}

impl Deref for Options {
    type Target = Flags;

    fn deref(&self) -> &Flags {
        &self.flags
    }
}

impl DerefMut for Options {
    fn deref_mut(&mut self) -> &mut Flags {
        &mut self.flags
    }
}

impl Args for Options {
    fn augment_args(command: Command) -> Command {
        their_flags::add_flags(their_flags::add_aliases(Flags::augment_args(command)))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Options {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Self::gather(matches).map_err(|error| {
            let lines: String = format!("{error:#}").lines().map(|line| format!("{}\n", printable(line))).collect();
            clap::Error::raw(ErrorKind::ValueValidation, lines)
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}
