//! The flag that gives a policy or a filter its settings.

use clap::Args;
use serde_json::{Map, Value};

use crate::config::values::setting;

#[derive(Args)]
pub struct Settings {
    /// A setting for it; repeatable
    #[arg(long, visible_alias = "set", value_parser = setting, value_name = "KEY=VALUE")]
    policy_set: Vec<(String, Value)>,
}

impl Settings {
    pub fn object(&self) -> Map<String, Value> {
        self.policy_set.iter().cloned().collect()
    }
}
