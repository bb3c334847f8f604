//! Works out from the flags which filters the operator means.
//!
//! The filters of all sources add up, where other settings outrank each other: no rule should vanish because
//! another is given somewhere else.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, ensure};
use clap::error::ErrorKind;
use clap::{ArgMatches, Args, Command, FromArgMatches};
use pointsman_core::fleet::Pool;
use pointsman_core::policy::{Kind, Scope};
use pointsman_core::routing::MAX_FILTERS;

use super::options::FilterOptions;
use super::plan::PolicySpec;

/// In the order given. Each `--filter-set` belongs to the filter before it.
pub fn of_flags(matches: &ArgMatches) -> anyhow::Result<Vec<PolicySpec>> {
    let flags = FilterOptions::from_arg_matches(matches)?;
    let positions = |id| matches.indices_of(id).into_iter().flatten();
    let mut specs = BTreeMap::new();
    for (id, scope, sources) in [
        ("filter", Scope::Default, flags.filter),
        ("prefill_filter", Scope::Pool(Pool::Prefill), flags.prefill_filter),
        ("decode_filter", Scope::Pool(Pool::Decode), flags.decode_filter),
    ] {
        for (position, source) in positions(id).zip(sources) {
            specs.insert(position, PolicySpec::new(Kind::Filter, scope.clone(), source));
        }
    }
    for (position, (model, source)) in positions("model_filter").zip(flags.model_filter) {
        specs.insert(position, PolicySpec::new(Kind::Filter, Scope::Model(model.into()), source));
    }
    for (position, setting) in positions("filter_set").zip(flags.filter_set) {
        let before = specs.range_mut(..position).next_back();
        let (_, filter) = before.context("--filter-set must come after the filter that it is for")?;
        filter.set([setting]);
    }
    Ok(specs.into_values().collect())
}

pub fn check_count(filters: usize) -> anyhow::Result<()> {
    ensure!(filters <= MAX_FILTERS, "there can be at most {MAX_FILTERS} filters");
    Ok(())
}

/// A second filter of one name in a scope is called NAME_2, and so on.
pub fn with_unique_names(mut specs: Vec<PolicySpec>) -> anyhow::Result<Vec<PolicySpec>> {
    // The count is checked first, since finding the names takes quadratic time.
    check_count(specs.len())?;
    let mut taken = HashSet::new();
    for spec in &mut specs {
        let given = spec.name.clone();
        let mut count = 1;
        while !taken.insert((spec.scope.to_string(), spec.name.clone())) {
            count += 1;
            spec.name = format!("{given}_{count}");
        }
    }
    Ok(specs)
}

/// The filters of a command that is not a gateway, and so has no models or pools.
pub struct FilterFlags(pub Vec<PolicySpec>);

impl Args for FilterFlags {
    fn augment_args(command: Command) -> Command {
        let scoped = ["model_filter", "prefill_filter", "decode_filter"];
        let command = FilterOptions::augment_args(command).mut_arg("filter_set", |flag| flag.hide_short_help(false));
        scoped.into_iter().fold(command, |command, id| command.mut_arg(id, |flag| flag.hide(true)))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for FilterFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let specs = of_flags(matches).and_then(with_unique_names);
        specs.map(Self).map_err(|cause| clap::Error::raw(ErrorKind::ValueValidation, cause))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}
