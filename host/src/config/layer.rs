//! The flags that one source gives, as text. Clap's definitions alone say what flags there are, what they
//! take and what they default to, so every source goes through them.

use std::any::TypeId;
use std::error::Error;
use std::ffi::OsString;
use std::sync::LazyLock;

use anyhow::{Context, anyhow};
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

use super::options::Flags;
use super::other_routers::flags as their_flags;

const ENV_PREFIX: &str = "POINTSMAN_";

static DEFINITIONS: LazyLock<Command> = LazyLock::new(|| {
    let command = Command::new("pointsman").no_binary_name(true).disable_help_flag(true).args_override_self(true);
    let mut command = their_flags::add_aliases(Flags::augment_args(command));
    command.build();
    command
});

/// One of the gateway's own flags.
#[derive(Clone, Copy)]
pub struct Flag(&'static Arg);

impl Flag {
    pub fn all() -> impl Iterator<Item = Self> {
        DEFINITIONS.get_arguments().map(Self)
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::all().find(|flag| flag.names().any(|known| known == name))
    }

    pub fn name(self) -> &'static str {
        self.0.get_long().unwrap_or_default()
    }

    fn names(self) -> impl Iterator<Item = &'static str> {
        [self.name()].into_iter().chain(self.0.get_all_aliases().unwrap_or_default())
    }

    /// What `--help` calls the flag's value, such as `FILE`.
    fn value_name(self) -> &'static str {
        self.0.get_value_names().and_then(<[_]>::first).map_or("", |name| name.as_str())
    }

    /// Whether each of the flag's values is parsed into a `T`.
    pub fn holds<T: 'static>(self) -> bool {
        self.0.get_value_parser().type_id() == TypeId::of::<T>()
    }

    /// A flag for a key is declared with `hide_env_values`.
    pub fn is_secret(self) -> bool {
        self.0.is_hide_env_values_set()
    }

    pub fn takes_many(self) -> bool {
        matches!(self.0.get_action(), ArgAction::Append)
    }

    fn is_switch(self) -> bool {
        matches!(self.0.get_action(), ArgAction::SetTrue)
    }

    /// Whether one use gives the whole list. Other flags that take many values are repeated.
    fn is_list(self) -> bool {
        self.takes_many() && self.0.get_num_args().is_some_and(|count| count.min_values() == 0)
    }

    /// The error names `place`, and never the value.
    pub fn set(self, mut values: Vec<String>, place: String) -> anyhow::Result<Setting> {
        if self.is_switch() {
            let is_on = match values.concat().trim().to_lowercase().as_str() {
                "true" | "yes" | "on" | "1" => true,
                "false" | "no" | "off" | "0" => false,
                _ => return Err(anyhow!("expected true or false").context(place)),
            };
            values = vec![is_on.to_string()];
        }
        let values = values.into_iter().map(Into::into).collect();
        let setting = Setting { flag: self, values, place: Some(place.clone()) };
        let Err(error) = parse([&setting]) else { return Ok(setting) };
        let choices: Vec<_> = self.0.get_possible_values().iter().map(|choice| choice.get_name().to_owned()).collect();
        let cause = match error.source() {
            Some(cause) => cause.to_string(),
            None if choices.is_empty() => format!("expected {}", self.value_name()),
            None => format!("expected one of {}", choices.join(", ")),
        };
        Err(anyhow!(cause).context(place))
    }
}

#[derive(Clone)]
pub struct Setting {
    pub flag: Flag,
    /// `true` or `false` for a switch.
    pub values: Vec<OsString>,
    /// The variable, or the file and line. None on the command line.
    pub place: Option<String>,
}

impl Setting {
    pub fn new(name: &str, value: &str) -> Option<Self> {
        Some(Self { flag: Flag::named(name)?, values: vec![value.into()], place: None })
    }

    pub fn is(&self, name: &str) -> bool {
        self.flag.name() == name
    }

    pub fn text(&self) -> &str {
        self.values.last().and_then(|value| value.to_str()).unwrap_or_default()
    }

    fn arguments(&self) -> impl Iterator<Item = OsString> {
        self.values.iter().filter_map(|value| {
            let mut argument = OsString::from(format!("--{}", self.flag.name()));
            if self.flag.is_switch() {
                return (value == "true").then_some(argument);
            }
            argument.extend(["=".as_ref(), value.as_os_str()]);
            Some(argument)
        })
    }
}

pub type Layer = Vec<Setting>;

pub fn find<'a>(layer: &'a [Setting], name: &str) -> Option<&'a Setting> {
    layer.iter().find(|setting| setting.is(name))
}

pub fn parse<'a>(settings: impl IntoIterator<Item = &'a Setting>) -> Result<Flags, clap::Error> {
    Flags::from_arg_matches(&matches(settings)?)
}

pub fn matches<'a>(settings: impl IntoIterator<Item = &'a Setting>) -> Result<ArgMatches, clap::Error> {
    DEFINITIONS.clone().try_get_matches_from(settings.into_iter().flat_map(Setting::arguments))
}

/// The values of each use of an argument on the command line.
pub fn uses(matches: &ArgMatches, id: &str) -> Vec<Vec<OsString>> {
    if matches.value_source(id) != Some(ValueSource::CommandLine) {
        return Vec::new();
    }
    matches.get_raw_occurrences(id).into_iter().flatten().map(|values| values.map(Into::into).collect()).collect()
}

/// An empty list counts as not given, since it is what an unset shell variable leaves.
pub fn of_command_line(matches: &ArgMatches, warnings: &mut Vec<String>) -> Layer {
    let mut layer = Layer::new();
    for flag in Flag::all() {
        let mut uses = uses(matches, flag.0.get_id().as_str());
        if flag.is_list() && uses.len() > 1 {
            warnings.push(format!("--{} is given more than once, and only the last list counts", flag.name()));
            uses.drain(..uses.len() - 1);
        }
        let values = uses.concat();
        if !values.is_empty() {
            layer.push(Setting { flag, values, place: None });
        }
    }
    layer
}

pub fn of_environment(warnings: &mut Vec<String>) -> anyhow::Result<Layer> {
    let variable_of = |name: &str| format!("{ENV_PREFIX}{}", name.to_uppercase().replace('-', "_"));
    let known: Vec<_> = Flag::all().flat_map(|flag| flag.names().map(move |name| (variable_of(name), flag))).collect();
    let mut layer = Layer::new();
    for (variable, value) in std::env::vars_os() {
        let Some(variable) = variable.to_str().filter(|variable| variable.starts_with(ENV_PREFIX)) else { continue };
        let Some(&(_, flag)) = known.iter().find(|(name, _)| name == variable) else {
            // Other commands and Kubernetes have variables with this prefix too, so only a near miss is mentioned.
            if let Some((name, _)) = known.iter().find(|(name, _)| strsim::osa_distance(name, variable) <= 2) {
                warnings.push(format!("{variable} is not a setting; did you mean {name}?"));
            }
            continue;
        };
        let value = value.to_str().with_context(|| format!("{variable} is not UTF-8"))?.trim();
        // Kubernetes sets NAME_PORT to such an address for every Service in the namespace.
        let is_service_link = variable.ends_with("_PORT")
            && ["tcp://", "udp://", "sctp://"].iter().any(|scheme| value.starts_with(scheme));
        // An empty key is kept, to be refused: it must not leave a port open.
        let is_unset = value.is_empty() && !flag.name().contains("-api-key");
        if is_service_link || is_unset {
            continue;
        }

        let separates = |c: char| flag.takes_many() && (c == '\n' || (flag.is_list() && (c == ',' || c == ' ')));
        let values = value.split(separates).map(str::trim).filter(|item| !item.is_empty() || value.is_empty());
        layer.push(flag.set(values.map(str::to_owned).collect(), variable.to_owned())?);
    }
    // Variables have no order, and --filter-set must follow the --filter that it is for.
    layer.sort_by_key(|setting| (setting.is("filter-set"), setting.is("filter")));
    Ok(layer)
}
