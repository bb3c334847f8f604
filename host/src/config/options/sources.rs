//! The flags for what the gateway learns from: engines, tokenizers, discovery, registries and other replicas.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, value_parser};
use pointsman_protocol::gauges::Selector;

use crate::config::source::TokenizerSource;
use crate::config::values::{Pair, engine_metric, pair, seconds};

#[derive(Args, Clone, Default, PartialEq)]
#[command(next_help_heading = "Tokens")]
pub struct TokenOptions {
    /// The tokenizer's folder or Hugging Face id
    #[arg(long, value_name = "DIR|ID")]
    pub tokenizer_path: Option<TokenizerSource>,
    /// A chat template to replace the tokenizer's
    #[arg(long, hide_short_help = true, value_name = "FILE")]
    pub chat_template: Option<PathBuf>,
    /// The tokenizer of one model, its other names and its adapters; repeatable
    #[arg(long, hide_short_help = true, value_parser = for_model::<TokenizerSource>, value_name = "MODEL=DIR|ID")]
    pub model_tokenizer: Vec<(String, TokenizerSource)>,
    /// The chat template of one model; repeatable
    #[arg(long, hide_short_help = true, value_parser = for_model::<PathBuf>, value_name = "MODEL=FILE")]
    pub model_chat_template: Vec<(String, PathBuf)>,
}

fn for_model<T: From<String>>(text: &str) -> Result<(String, T), String> {
    let (model, path) =
        pair(text).ok().filter(|(_, path)| !path.is_empty()).ok_or("expected a model, `=` and a path")?;
    Ok((model, path.into()))
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Engine gauges")]
pub struct GaugeOptions {
    /// Time between polls of an engine's load
    #[arg(long, hide_short_help = true, value_parser = seconds, default_value = "1", value_name = "SECS")]
    pub load_monitor_interval: Duration,
    /// Let rules read an engine's metric as a gauge; repeatable
    #[arg(long, hide_short_help = true, value_parser = engine_metric, value_name = "NAME=METRIC")]
    pub engine_metric: Vec<(String, Selector)>,
    /// Never poll an engine's load
    #[arg(long, hide_short_help = true)]
    pub disable_load_monitoring: bool,
    /// Ask each engine for its data-parallel ranks; each is a worker
    #[arg(long, hide_short_help = true)]
    pub dp_aware: bool,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "KV events")]
pub struct KvEventOptions {
    /// Where a worker publishes KV events, if it does not say; repeatable
    #[arg(long, hide_short_help = true, value_name = "URL=ENDPOINT")]
    pub kv_event_source: Vec<Pair>,
    /// Where a worker replays missed events; repeatable
    #[arg(long, hide_short_help = true, value_name = "URL=ENDPOINT")]
    pub kv_event_replay_source: Vec<Pair>,
    /// Never subscribe to KV events
    #[arg(long, hide_short_help = true)]
    pub disable_kv_events: bool,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Discovery")]
pub struct DiscoveryOptions {
    /// Make workers of the ready Kubernetes pods that match the selectors
    #[arg(long, hide_short_help = true)]
    pub service_discovery: bool,
    /// Labels of the engines' pods, with spaces or commas between; repeatable
    #[arg(long, hide_short_help = true, num_args = 1.., value_name = "KEY=VALUE")]
    pub selector: Vec<Pair>,
    /// Labels of the prefill pods
    #[arg(long, hide_short_help = true, num_args = 1.., value_name = "KEY=VALUE")]
    pub prefill_selector: Vec<Pair>,
    /// Labels of the decode pods
    #[arg(long, hide_short_help = true, num_args = 1.., value_name = "KEY=VALUE")]
    pub decode_selector: Vec<Pair>,
    /// The pods' namespace [default: all]
    #[arg(long, hide_short_help = true, value_name = "NAME")]
    pub service_discovery_namespace: Option<String>,
    /// The engine's port in each pod
    #[arg(long, hide_short_help = true, default_value_t = 80, value_parser = value_parser!(u16).range(1..), value_name = "PORT")]
    pub service_discovery_port: u16,
    /// Make workers of the ready pods of this InferencePool (NAME or NAMESPACE/NAME), on up to 8 target ports
    #[arg(long, hide_short_help = true, value_name = "NAME")]
    pub inference_pool: Option<String>,
    /// Make a worker of each address of this host; prefill=URL or decode=URL for a pool; repeatable
    #[arg(long, hide_short_help = true, num_args = 1.., value_name = "URL")]
    pub discover_dns: Vec<String>,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Replicas")]
pub struct ReplicaOptions {
    /// Share loads, cache knowledge and sessions through this Valkey or Redis
    #[arg(long, hide_short_help = true, value_name = "URL")]
    pub share_state: Option<String>,
    /// Replaces the password in --share-state; best given as a variable
    #[arg(long, hide_short_help = true, value_name = "PASSWORD")]
    pub share_state_password: Option<String>,
    /// Share pushes, rollbacks and trials too; whoever can write to the server can then load a policy
    #[arg(long, hide_short_help = true)]
    pub share_policy: bool,
    /// Where pushed rules and other state are kept [default: pointsman/PORT under XDG_STATE_HOME]
    #[arg(long, hide_short_help = true, value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
    /// Keep nothing on disk, so a restart undoes every push and count
    #[arg(long, hide_short_help = true)]
    pub no_state: bool,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Policies from a registry")]
pub struct RegistryOptions {
    /// Time between checks of an oci:// tag
    #[arg(long, hide_short_help = true, value_parser = seconds, default_value = "60", value_name = "SECS")]
    pub oci_refresh_secs: Duration,
    /// Registries without TLS, besides those on loopback
    #[arg(long, hide_short_help = true, num_args = 0.., value_delimiter = ',', value_name = "HOST:PORT")]
    pub oci_plain_http: Vec<String>,
}
