//! The flag that gives a policy or a filter its settings.

use clap::Args;
use pointsman_core::policy::Kind;

use crate::config::settings::{Given, GivenSettings};
use crate::config::values::setting;

#[derive(Args)]
pub struct Settings {
    /// A setting for it, or KEY=@FILE for one in a file; repeatable
    #[arg(long, visible_alias = "set", value_parser = setting, value_name = "KEY=VALUE")]
    policy_set: Vec<(String, Given)>,
}

impl Settings {
    pub fn given(&self) -> GivenSettings {
        let mut settings = GivenSettings::default();
        settings.extend(self.policy_set.clone());
        settings
    }

    /// For a command that takes either kind. Only `cel` is of both, and only as a policy does it have a cost.
    pub fn kind(&self) -> Kind {
        if self.policy_set.iter().any(|(key, _)| key == "cost") { Kind::Policy } else { Kind::Filter }
    }
}
