//! Writes the requests that were served, or whose clients left, to a trace.

use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use http::HeaderName;
use pointsman_core::cluster::WorkerReport;
use pointsman_core::fleet::Worker;
use pointsman_core::policy::Scope;
use pointsman_core::policy::decisions::ModelRow;
use pointsman_core::request::Request;
use pointsman_core::router::Router;
use pointsman_core::types::{Millis, Time};
use pointsman_protocol::prompt::Blocks;
use pointsman_protocol::text::clip;
use pointsman_sim::trace::MAX_TOKENS;
use pointsman_sim::trace::recorded::{self, Fleet, Line, TORN_MARK};
use sha2::{Digest, Sha256};

use super::file::Format;
use super::summary::{Summary, ms};
use super::writer::Writer;
use crate::config::about::about;
use crate::metrics::Metrics;
use crate::tasks::Tasks;

pub(super) const FORMAT: Format = Format { name: "a trace", starts_with: is_of_trace, torn_mark: Some(TORN_MARK) };
/// The length given to a whole reply without usage, unless the request allowed less.
const ASSUMED_OUTPUT_TOKENS: f64 = 256.0;
const MAX_HEADER_BYTES: usize = 1024;
/// The fleet is written with lines 1, 2, 4, 8 and so on of each file, and at least this often.
const FLEET_INTERVAL: Millis = Millis(60_000.0);
/// The fleet is also written when the workers in service have changed, which is checked this often.
const FLEET_LOOK_INTERVAL: Millis = Millis(1000.0);

pub struct RecordSettings {
    pub headers: Vec<HeaderName>,
    /// Without the secret, nobody can test a guessed prompt against the ids.
    pub secret: [u8; 32],
}

pub struct Recorder {
    writer: Writer<Box<Recording>>,
    router: Arc<Router>,
    headers: Vec<HeaderName>,
}

/// One request on its way into the trace.
pub struct Recording {
    blocks: Arc<Blocks>,
    is_of_tokens: bool,
    /// With estimated lengths until it ends, and no ids until it is written.
    line: Line,
}

/// True of an empty file too, and of one whose only line was cut short.
fn is_of_trace(line: &str) -> bool {
    line.contains("\"timestamp\"")
        || line.contains("\"hash_ids\"")
        || "{\"timestamp\"".starts_with(line.trim_end_matches(TORN_MARK))
}

fn length(tokens: f64) -> u32 {
    (tokens.round() as u32).min(MAX_TOKENS)
}

impl Recorder {
    pub fn start(
        path: &Path,
        RecordSettings { headers, secret }: RecordSettings,
        router: Arc<Router>,
        metrics: &Metrics,
        tasks: &Tasks,
    ) -> anyhow::Result<Self> {
        let lost = metrics.counter("pointsman_trace_dropped_total", "Requests that the recorded trace lacks")?;
        let writers_router = router.clone();
        let mut lines = 0_u64;
        let mut last_fleet = LastFleet::default();
        let write = move |mut recording: Box<Recording>, begins_file: bool, out: &mut Vec<u8>| {
            recording.hash(&secret);
            lines = if begins_file { 1 } else { lines + 1 };
            recording.line.fleet = last_fleet.renew(&writers_router, lines.is_power_of_two());
            serde_json::to_writer(out, &recording.line)
        };
        let writer = Writer::start(path, FORMAT, lost, tasks, write);
        Ok(Self { writer: writer.with_context(|| about("--record-trace").says(path.display()))?, router, headers })
    }

    /// `since_arrival` has passed since the request came.
    pub fn begin(&self, request: &Request, since_arrival: Millis) -> Box<Recording> {
        let header = |name: &HeaderName| {
            Some((name.to_string(), clip(&request.header(name.as_str())?, MAX_HEADER_BYTES).to_owned()))
        };
        let clock = self.router.cluster().clock();
        let line = Line {
            timestamp: clock.unix_ms(clock.now() - since_arrival),
            version: recorded::VERSION,
            input_length: length(request.prompt_tokens.as_f64()),
            output_length: length(request.prompt.output_limit(None).unwrap_or(f64::MAX).min(ASSUMED_OUTPUT_TOKENS)),
            request_id: Some(request.id.clone()),
            model: Some(request.model.id.clone()),
            alias: ModelRow::of(&request.model).alias,
            stream: request.prompt.streamed(),
            session_id: request.session_hash(),
            tenant: request.caller.tenant.as_ref().map(|tenant| tenant.name.clone()),
            priority: request.caller.priority,
            headers: self.headers.iter().filter_map(header).collect(),
            ..Line::default()
        };
        Box::new(Recording { blocks: request.blocks.clone(), is_of_tokens: !request.prompt.tokens().is_empty(), line })
    }

    /// A request that was refused or has failed is left out.
    pub fn finished(&self, mut recording: Box<Recording>, summary: &Summary) {
        let line = &mut recording.line;
        let spent = summary.spent;
        line.client_left = summary.status == Summary::CLIENT_LEFT;
        if !line.client_left && !(200..300).contains(&summary.status) {
            return;
        }
        if spent.prompt > 0.0 {
            line.input_length = length(spent.prompt);
        }
        if line.client_left || spent.output > 0.0 || !spent.is_estimated {
            line.output_length = length(spent.output);
        }
        line.estimated = spent.is_estimated || spent.prompt == 0.0;
        line.cached_tokens = spent.cached.map(length);
        line.held_ms = ms(summary.waited()) as f32;
        line.ttft_ms = summary.first_token.map(|time| ms(time) as f32);
        line.total_ms = ms(summary.total) as f32;
        // The times of a request whose client left with nothing say nothing about its worker.
        if !line.client_left || line.ttft_ms.is_some() {
            line.worker = summary.worker.as_ref().map(|worker| worker.name.clone());
        }

        let headers: usize = line.headers.values().map(String::len).sum();
        let bytes = size_of::<Recording>() + headers + size_of_val(&*recording.blocks.hashes);
        self.writer.send(recording, bytes);
    }

    pub fn flush(&self) {
        self.writer.flush();
    }
}

impl Recording {
    fn hash(&mut self, secret: &[u8; 32]) {
        let Self { blocks, line, .. } = self;
        line.session_id = line.session_id.map(|session| salted(secret, session));
        line.hash_ids = blocks.hashes.iter().take(MAX_TOKENS as usize / 16).map(|hash| salted(secret, *hash)).collect();
        line.block_tokens = blocks.block as f32;
        if !self.is_of_tokens && blocks.len > 0 {
            line.block_tokens *= line.input_length.max(1) as f32 / blocks.len as f32;
            line.block_bytes = Some(blocks.block as u32);
        }
    }
}

/// 48 bits, which every JSON reader keeps exactly.
fn salted(secret: &[u8; 32], hash: u64) -> u64 {
    let digest = Sha256::new_with_prefix(secret).chain_update(hash.to_le_bytes()).finalize();
    digest[..6].iter().fold(0, |id, &byte| id << 8 | u64::from(byte))
}

#[derive(Default)]
struct LastFleet {
    written: Time,
    looked: Time,
    /// The workers' ids.
    in_service: Vec<u64>,
}

impl LastFleet {
    /// The fleet, if it is to be written now.
    fn renew(&mut self, router: &Router, is_due: bool) -> Option<Fleet> {
        let now = router.cluster().now();
        let is_due = is_due || now - self.written >= FLEET_INTERVAL;
        if !is_due && now - self.looked < FLEET_LOOK_INTERVAL {
            return None;
        }
        self.looked = now;
        let workers = &router.cluster().fleet().snapshot().workers;
        let in_service: Vec<_> =
            workers.iter().filter(|worker| is_in_service(worker)).map(|worker| worker.id).collect();
        if !is_due && in_service == self.in_service {
            return None;
        }
        self.written = now;
        self.in_service = in_service;
        Some(fleet(router))
    }
}

fn is_in_service(worker: &Worker) -> bool {
    worker.engine.is_up() && !worker.is_withheld()
}

fn fleet(router: &Router) -> Fleet {
    let describe = |WorkerReport { worker, load, prefill_rate, cache_capacity, .. }: &WorkerReport| recorded::Worker {
        url: worker.name.to_string(),
        pool: worker.spec.pool,
        weight: worker.spec.weight,
        labels: worker.spec.labels.clone(),
        models: worker.models().iter().map(|model| model.primary.to_string()).collect(),
        prefill_rate: (!prefill_rate.is_default).then_some(prefill_rate.value),
        cache_tokens: (!cache_capacity.is_default).then_some(cache_capacity.value as u64),
        kv_capacity: Some(load.kv_capacity.0).filter(|tokens| *tokens > 0),
        out_of_service: !is_in_service(worker),
    };
    let workers = router.cluster().report().workers.iter().map(describe).collect();
    Fleet { policy: router.table().status(&Scope::Default).1.name.to_string(), workers }
}
