//! Every flag of vllm-router 0.1.17 and SMG 1.13.0 that is not ours under the same name, and what becomes of it.

use std::ffi::OsString;

use Verdict::{Alias, Always, ClientTimeout, Ignored, Means, Refused};
use clap::{Arg, ArgAction, Command, value_parser};

pub enum Verdict {
    /// Another name for this flag of ours.
    Alias(&'static str),
    /// Stands for this flag of ours with this value.
    Means(&'static str, &'static str),
    /// The longest of these is `--client-timeout-secs`, and 0 is no limit.
    ClientTimeout,
    /// Asks for what happens anyway.
    Always,
    /// Has no meaning here, for this reason.
    Ignored(&'static str),
    /// Ignoring the flag would change safety or routing. The text says what to do instead.
    Refused(&'static str),
}

/// `name` is a switch, `name=` takes one value and `name=*` a list. After that, a refused flag may have the
/// values that equal what happens anyway, and so are accepted: `name=a|b`.
#[rustfmt::skip]
const TABLE: &[(&str, Verdict)] = &[
    ("prometheus-host=", Alias("admin-host")),
    ("prometheus-port=", Alias("admin-port")),
    ("cache-match-threshold=", Alias("cache-threshold")),
    ("spill-abs-threshold=", Alias("balance-abs-threshold")),
    ("spill-rel-threshold=", Alias("balance-rel-threshold")),
    ("max-idle-secs= sticky-key-idle-secs=", Alias("session-idle-secs")),
    ("rl-control-timeout-secs=", Alias("broadcast-timeout-secs")),
    ("rl-fanout-concurrency=", Alias("broadcast-concurrency")),
    ("priority-scheduler-default-max-class=", Alias("max-priority")),
    ("priority-scheduler-tenant-metric-top-n=", Alias("max-tenant-labels")),
    ("routing-key-headers=*", Alias("session-headers")),
    ("enable-program-scheduling", Means("session-admission", "on")),
    ("header-read-timeout-secs= idle-connection-timeout-secs= stream-body-stall-timeout-secs=", ClientTimeout),
    ("enable-igw disable-worker-overload-protection disable-tokenizer-autoload \
      no-remove-unhealthy-workers no-worker-auto-recovery", Always),

    ("worker-startup-timeout-secs= worker-startup-delay=",
        Ignored("the gateway listens at once and waits for workers without limit; /readiness says when one is up")),
    ("eviction-interval-secs= eviction-interval= max-tree-size= cache-ttl-secs= cache-index= cache-boundaries= \
      block-size= kv-index= selection-policy= selection-accounting-ttl-ms=",
        Ignored("there is one prefix index, which evicts as it goes, within --prefix-index-size")),
    ("retry-initial-backoff-ms= retry-max-backoff-ms= retry-backoff-multiplier= retry-jitter-factor=",
        Ignored("a retry goes to another worker at once, within a budget, so there is no backoff")),
    ("cb-window-duration-secs=", Ignored("a breaker counts failures in a row, not within a window")),
    ("worker-stall-secs= worker-wedge-secs= worker-stale-secs= remove-unhealthy-workers worker-auto-recovery",
        Ignored("probes and breakers take a failing worker out of routing, and bring it back when it recovers")),
    ("least-load-kv-pressure-weight= least-load-default-throughput= \
      least-load-mean-prefill-tokens= pd-admission-wait-secs=",
        Ignored("least_load counts requests; least_wait learns throughput and heeds KV usage by itself")),
    ("worker-warmup-secs= worker-warmup-share= worker-warmup-blocks= worker-warmup-thin-ratio= \
      worker-warmup-divert-every=",
        Ignored("there is no warm-up; a new worker gets cache misses because its load is the least")),
    ("kv-event-block-size= kv-event-model= pd-kv-events=",
        Ignored("every pool's KV events are read, and the block size and the model come from the engine")),
    ("kv-penalty-host= kv-penalty-external= kv-penalty-disk=", Ignored("the prefix index knows one cache tier")),
    ("encode-selector=* router-selector=* kv-connector-annotation= kv-engine-id-annotation= model-id-from= \
      discovery-file= discovery-check-interval-secs=",
        Ignored("discovery watches the pods of engines, and learns their models from them")),
    ("model-path= model=", Ignored("models are learned from the engines; for exact tokens, give --tokenizer-path")),
    ("tokenizer-cache-enable-l0 tokenizer-cache-enable-l1 \
      tokenizer-cache-l0-max-entries= tokenizer-cache-l0-max-memory= tokenizer-cache-l1-max-memory=",
        Ignored("there is one cache of tokenized text, which is always on")),
    ("parser= reasoning-parser= tool-call-parser=",
        Ignored("an engine's reply is relayed as it is")),
    ("multimodal-tensor-transport= multimodal-shm-min-bytes= multimodal-max-inflight-bytes= \
      mm-per-request-image-limit= mm-processing= mm-pixel-cache-mb= mm-pixel-rdma mm-allowed-media-domains= \
      mm-allow-private-media-hosts rdma-listen-ip= rdma-slot-ttl-s= log-mm-timing",
        Ignored("the gateway neither fetches nor processes media; set such limits on the engines")),
    ("history-memory-max-responses= history-memory-max-items= history-memory-retention-secs= schema-config= \
      max-background-responses= storage-context-headers=* oracle-wallet-path= oracle-tns-alias= \
      oracle-connect-descriptor= oracle-username= oracle-password= oracle-external-auth oracle-pool-min= \
      oracle-pool-max= oracle-pool-timeout-secs= postgres-db-url= postgres-pool-max= postgres-op-timeout-secs= \
      redis-url= redis-pool-max= redis-retention-days= redis-op-timeout-secs=",
        Ignored("the gateway stores no responses or conversations")),
    ("upstream-http2 zmq-engine-count=", Ignored("workers are reached over HTTP/1.1")),
    ("max-buffered-request-bytes=", Ignored("every body is buffered, within --max-buffered-bytes")),
    ("job-queue-capacity= job-queue-concurrency=", Ignored("changes to the fleet are made at once, not queued")),
    ("log-dir= control-plane-audit-enabled", Ignored("there is one log, on standard error, with every admin change")),
    ("prometheus-duration-buckets=*", Ignored("the histograms have fixed buckets")),
    ("jemalloc-prof-dir=", Ignored("no heap profiles are written")),
    ("program-scheduling-config-json=", Ignored("capacities, speeds and pauses are learned; --max-hold-secs limits the wait")),
    ("mini-lb", Ignored("there is one load balancer")),
    ("wasm-middleware-sha256= wasm-middleware-route= encode-policy= \
      bucket-adjust-interval-secs= prefill-queue-size= prefill-queue-timeout-secs= priority-scheduler-config= \
      mesh-server-name= mesh-host= mesh-advertise-host= mesh-port= mesh-peer-urls=* \
      mesh-tls-ca-cert= mesh-tls-cert= mesh-tls-key=",
        Ignored("it tunes a feature that this gateway does not have")),

    ("discovery-provider=kubernetes vllm-discovery-address=",
        Refused("use --service-discovery or --discover-dns, or list workers in a --config file, which reloads")),
    ("dp-minimum-tokens-scheduler", Refused("give --intra-node-data-parallel-size, and the policy chooses the rank")),
    ("kv-connector=nixl", Refused("only the handoff of nixl is built; run the engines with NixlConnector")),
    ("backend=sglang|vllm", Refused("only sglang and vllm are known; for another OpenAI-style server, leave it out")),
    ("epd-disaggregation encode=*", Refused("there is no encode pool; use --pd-disaggregation")),
    ("routing-key-override sticky-sessions assignment-mode=min_group kv-aware-session-affinity-ttl-secs=",
        Refused("use --policy sticky_least_loaded, which puts a new session where there are fewest")),
    ("power-of-two-load-metric=requests|least_requests",
        Refused("power_of_two compares requests in flight; for an expected wait, use --policy least_wait")),
    ("overlap-decay=0 selection-temperature=0",
        Refused("cache_aware has no such term; use --policy kv_cost, with --router-temperature for chance")),
    ("balance-token-usage-threshold=1 overload-token-usage-threshold=1 least-load-max-waiting-requests=0 \
      worker-overload-waiting-requests= worker-overload-token-usage= worker-overload-protection worker-overload-shed",
        Refused("there are no such thresholds; use --policy least_wait, which heeds engines' queues and KV usage")),
    ("prefill-max-inflight-requests-per-worker=-1|0",
        Refused("write a policy that holds requests, or use --max-concurrent-requests")),
    ("wasm-middleware= enable-wasm storage-hook-wasm-path=",
        Refused("middleware is not run; a policy can reject requests, with --policy-on-fault reject to fail closed")),
    ("control-plane-api-keys=* jwt-issuer= jwt-audience= jwt-jwks-uri= jwt-role-mapping=*",
        Refused("guard the admin routes with --admin-api-key or --admin-api-key-file")),
    ("client-cert-path= client-key-path=",
        Refused("no client certificate is shown to workers; use --api-key over https, or a sidecar")),
    ("health-check-port=", Refused("point probes at /liveness and /readiness on --port")),
    ("history-backend=none|memory mcp-config-path=",
        Refused("the gateway stores no conversations and calls no tools; leave both to the engines")),
    ("enable-rl", Refused("there is no /v1/rl; leave it out and use POST /admin/broadcast/PATH")),
    ("enable-mesh", Refused("there is no mesh; give every replica --share-state")),
];

/// A policy that only another router has.
pub struct TheirPolicy {
    pub name: &'static str,
    /// The built-in that runs instead, if one can.
    pub stand_in: Option<&'static str>,
    /// What the operator should know.
    pub note: &'static str,
}

pub const POLICIES: &[TheirPolicy] = &[
    TheirPolicy {
        name: "kv_aware",
        stand_in: Some("kv_cost"),
        note: "to match KV events, it needs --tokenizer-path or requests with token ids",
    },
    TheirPolicy {
        name: "manual",
        stand_in: Some("sticky_least_loaded"),
        note: "a new routing key goes to the worker with the fewest, not to a random one",
    },
    TheirPolicy {
        name: "passthrough",
        stand_in: None,
        note: "SMG's passthrough is not built in; with one worker, any policy does the same",
    },
    TheirPolicy {
        name: "bucket",
        stand_in: None,
        note: "SMG's bucket is not built in; least_wait balances prefill by prompt size",
    },
];

/// One flag of the table.
pub struct TheirFlag {
    pub name: &'static str,
    /// What follows its `=`, if it takes values.
    values: Option<&'static str>,
    pub verdict: &'static Verdict,
}

pub fn all() -> impl Iterator<Item = TheirFlag> {
    TABLE.iter().flat_map(|(flags, verdict)| {
        flags.split_whitespace().map(move |flag| match flag.split_once('=') {
            Some((name, values)) => TheirFlag { name, values: Some(values), verdict },
            None => TheirFlag { name: flag, values: None, verdict },
        })
    })
}

impl TheirFlag {
    pub fn is_alias(&self) -> bool {
        matches!(self.verdict, Verdict::Alias(_))
    }

    fn arg(&self) -> Arg {
        let arg = Arg::new(self.name).long(self.name).hide(true);
        let Some(values) = self.values else { return arg.action(ArgAction::SetTrue) };
        let arg = arg.value_parser(value_parser!(OsString)).value_name("VALUE").allow_negative_numbers(true);
        if values.starts_with('*') { arg.num_args(0..) } else { arg }
    }

    /// Whether the given values ask for what happens anyway, as an empty list does.
    pub fn is_met_by(&self, given: &[OsString]) -> bool {
        let Some(fine) = self.values else { return false };
        let is_fine = |given: &OsString| {
            let given = given.to_string_lossy();
            let same_number = |fine: &str| fine.parse::<f64>().is_ok_and(|fine| given.parse() == Ok(fine));
            fine.trim_start_matches('*').split('|').any(|fine| fine.eq_ignore_ascii_case(&given) || same_number(fine))
        };
        given.iter().all(is_fine)
    }
}

pub fn add_aliases(mut command: Command) -> Command {
    for theirs in all() {
        if let Verdict::Alias(ours) = theirs.verdict {
            command = command.mut_arg(ours.replace('-', "_"), |arg| arg.alias(theirs.name));
        }
    }
    command
}

pub fn add_flags(command: Command) -> Command {
    command.args(all().filter(|theirs| !theirs.is_alias()).map(|theirs| theirs.arg()))
}

/// For a policy that only another router has: the built-in that stands in for it, or why none can.
pub fn policy(name: &str) -> Option<Result<&'static str, &'static str>> {
    let name = name.trim().to_lowercase().replace('-', "_");
    let theirs = POLICIES.iter().find(|theirs| theirs.name == name)?;
    Some(theirs.stand_in.ok_or(theirs.note))
}
