//! The flags for finding workers in Kubernetes and in DNS.

use std::sync::Arc;

use clap::Args;

use super::options::Options;
use crate::admin::Members;
use crate::routing::Router;

#[derive(Args, Clone)]
#[command(next_help_heading = "Discovery")]
pub struct DiscoveryOptions {}

impl DiscoveryOptions {
    pub fn is_on(&self) -> bool {
        false
    }
}

pub fn check(_options: &Options) -> anyhow::Result<()> {
    Ok(())
}

pub async fn start(_options: &Options, _router: &Arc<Router>, _members: &Arc<Members>) -> anyhow::Result<()> {
    Ok(())
}
