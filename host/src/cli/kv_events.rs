//! The flags for the engines' KV cache events.

use std::sync::Arc;

use clap::Args;

use crate::net::EngineClient;
use crate::routing::Router;

#[derive(Args, Clone)]
#[command(next_help_heading = "KV events")]
pub struct KvEventOptions {}

impl KvEventOptions {
    pub fn check(&self) -> anyhow::Result<()> {
        Ok(())
    }

    pub async fn start(&self, _router: &Arc<Router>, _client: &EngineClient) -> anyhow::Result<()> {
        Ok(())
    }
}
