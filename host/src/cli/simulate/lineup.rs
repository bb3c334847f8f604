//! The policies to compare. A `--policy-set` belongs to the `--policy` before it, so one policy can
//! be compared with itself under other settings.

use clap::{ArgMatches, Args, Command, FromArgMatches};

use crate::config::settings::{Given, GivenSettings};
use crate::config::source::PolicySource;
use crate::config::values::setting;

#[derive(Args)]
struct Flags {
    /// A built-in or a .wasm file; repeatable, and they run in parallel [default: that of --config; or else every built-in, and for tuning and sizing least_wait]
    #[arg(long, value_name = "NAME|FILE")]
    policy: Vec<PolicySource>,
    /// A setting for the --policy before it; repeatable
    #[arg(long, value_parser = setting, requires = "policy", value_name = "KEY=VALUE")]
    policy_set: Vec<(String, Given)>,
}

#[derive(Clone)]
pub struct Entry {
    pub source: PolicySource,
    pub settings: GivenSettings,
}

impl Entry {
    pub fn new(source: PolicySource) -> Self {
        Self { source, settings: GivenSettings::default() }
    }

    pub fn label(&self) -> String {
        let name =
            if let PolicySource::File(path) = &self.source { path.display().to_string() } else { self.source.name() };
        self.settings.iter().fold(name, |label, (key, value)| format!("{label} {key}={value}"))
    }
}

pub struct Lineup(pub Vec<Entry>);

impl FromArgMatches for Lineup {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let flags = Flags::from_arg_matches(matches)?;
        let positions = |id| matches.indices_of(id).into_iter().flatten();
        let mut entries: Vec<_> = flags.policy.into_iter().map(Entry::new).collect();
        for (setting, position) in flags.policy_set.into_iter().zip(positions("policy_set")) {
            let before = positions("policy").filter(|&policy| policy < position).count();
            entries[before.saturating_sub(1)].settings.extend([setting]);
        }
        Ok(Self(entries))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}

impl Args for Lineup {
    fn augment_args(command: Command) -> Command {
        Flags::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Flags::augment_args_for_update(command)
    }
}
