//! The flags for what is read from the engines' metrics.

use std::sync::Arc;
use std::time::Duration;

use clap::Args;

use super::values::seconds;
use crate::admin::Members;
use crate::feeds::gauges;
use crate::net::EngineClient;
use crate::routing::Router;

#[derive(Args, Clone)]
#[command(next_help_heading = "Engine gauges")]
pub struct GaugeOptions {
    /// Between polls of an engine's load
    #[arg(long, hide_short_help = true, value_parser = seconds, default_value = "1", value_name = "SECS")]
    pub load_monitor_interval: Duration,
    /// Never poll an engine's load
    #[arg(long, hide_short_help = true)]
    pub disable_load_monitoring: bool,
    /// Ask each engine how many data-parallel ranks it has; each rank is a worker
    #[arg(long, hide_short_help = true)]
    pub dp_aware: bool,
}

impl GaugeOptions {
    pub fn start(&self, router: &Arc<Router>, client: &EngineClient, members: &Arc<Members>) {
        if self.dp_aware {
            members.find_ranks();
        }
        if !self.disable_load_monitoring {
            gauges::start(router.clone(), client.clone(), self.load_monitor_interval);
        }
    }
}
