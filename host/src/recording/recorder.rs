//! Writes served requests to a trace, from a thread of its own so that no request waits for the disk.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use pointsman_core::request::Request;
use pointsman_core::types::{Budget, Clock, Share, Throttle};
use pointsman_protocol::reply::Usage;
use pointsman_sim::trace::{MAX_TOKENS, TORN_MARK, chain};
use serde::Serialize;
use sha2::{Digest, Sha256};

use super::cuts::Cuts;
use crate::tasks::Tasks;

/// Requests waiting to be written, about 20,000 of ordinary size. Past it they are left out, with a warning.
const MAX_QUEUED_BYTES: usize = 64 << 20;
/// How long shutdown waits for a stuck disk.
const FLUSH_PATIENCE: Duration = Duration::from_secs(5);
/// The length given to a reply without usage, unless the request allowed less.
const ASSUMED_OUTPUT_TOKENS: f64 = 256.0;

pub struct Recorder(Arc<Shared>);

struct Shared {
    queue: mpsc::Sender<Message>,
    room: Arc<Budget>,
    clock: Clock,
    /// The Unix time at which `clock` began, so that a later run's lines come after this one's.
    origin_ms: f64,
    warnings: Mutex<Throttle>,
}

enum Message {
    Served { recording: Box<Recording>, usage: Usage, _room: Share },
    Flush(mpsc::Sender<()>),
}

/// One request on its way into the trace. If it is dropped, it failed or was cancelled, and is left out.
pub struct Recording {
    shared: Arc<Shared>,
    at_ms: f64,
    fine_blocks: Vec<u64>,
    tokens_each: Option<usize>,
    estimated_input: f64,
    estimated_output: f64,
    session: Option<u64>,
}

impl Recorder {
    /// Appends to the file if there is one.
    pub fn start(path: &Path, tasks: &Tasks) -> anyhow::Result<Self> {
        let writer = Writer::open(path).with_context(|| format!("--record-trace {}", path.display()))?;
        let (queue, messages) = mpsc::channel();
        tasks.spawn_thread("trace", move || writer.run(messages))?;
        Ok(Self(Arc::new(Shared {
            queue,
            room: Budget::new(MAX_QUEUED_BYTES),
            clock: Clock::real(),
            origin_ms: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64() * 1e3,
            warnings: Mutex::new(Throttle::new(0.1, 1.0)),
        })))
    }

    pub fn begin(&self, request: &Request) -> Box<Recording> {
        let limits = ["/max_tokens", "/max_completion_tokens", "/max_output_tokens", "/sampling_params/max_new_tokens"];
        let limit = limits.iter().find_map(|pointer| request.prompt.field(pointer)?.parse::<u32>().ok());
        Box::new(Recording {
            shared: self.0.clone(),
            at_ms: self.0.origin_ms + self.0.clock.now().as_ms(),
            fine_blocks: request.blocks.hashes.clone(),
            tokens_each: (!request.prompt.tokens().is_empty()).then_some(request.blocks.block),
            estimated_input: request.prompt_tokens.as_f64(),
            estimated_output: limit.map_or(ASSUMED_OUTPUT_TOKENS, |limit| ASSUMED_OUTPUT_TOKENS.min(limit.into())),
            session: request.session().map(|session| xxhash_rust::xxh3::xxh3_64(session.as_bytes())),
        })
    }

    /// Returns once all that has been served is written.
    pub fn flush(&self) {
        let (done, written) = mpsc::channel();
        _ = self.0.queue.send(Message::Flush(done));
        _ = written.recv_timeout(FLUSH_PATIENCE);
    }
}

impl Recording {
    pub fn served(self: Box<Self>, usage: Usage) {
        let shared = self.shared.clone();
        match shared.room.take(size_of::<Self>() + size_of_val(&*self.fine_blocks)) {
            Some(room) => _ = shared.queue.send(Message::Served { recording: self, usage, _room: room }),
            None => shared.lost("the disk is too slow"),
        }
    }
}

impl Shared {
    fn lost(&self, cause: &str) {
        if let Some(unlogged) = self.warnings.lock().admit(self.clock.now()) {
            tracing::warn!(requests = unlogged + 1, cause, "requests are missing from the recorded trace");
        }
    }
}

#[derive(Serialize)]
struct Line {
    timestamp: u64,
    input_length: u32,
    output_length: u32,
    hash_ids: Vec<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    session_id: Option<u64>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    estimated: bool,
}

struct Writer {
    file: File,
    /// Never stored, so nobody can test a guessed prompt against the ids.
    secret: [u8; 32],
    cuts: Cuts,
    may_be_torn: bool,
}

impl Writer {
    fn open(path: &Path) -> anyhow::Result<Self> {
        let file = File::options().read(true).append(true).create(true).open(path)?;
        let mut start = vec![0; file.metadata()?.len().min(4096) as usize];
        file.read_exact_at(&mut start, 0)?;
        let start = String::from_utf8_lossy(&start);
        let first = start.trim_start_matches('\u{feff}').trim_start().lines().next().unwrap_or_default();
        ensure!(
            first.contains("\"timestamp\"") || first.contains("\"hash_ids\"") || begins_a_line_of_ours(first),
            "the file holds something other than a trace in UTF-8; name another"
        );
        let mut secret = [0; 32];
        File::open("/dev/urandom").and_then(|mut random| random.read_exact(&mut secret)).context("/dev/urandom")?;
        Ok(Self { file, secret, cuts: Cuts::new(), may_be_torn: true })
    }

    fn run(mut self, messages: mpsc::Receiver<Message>) {
        for message in messages {
            match message {
                Message::Served { recording, usage, _room } => {
                    let line = self.line(&recording, usage);
                    if let Err(error) = self.append(&line) {
                        recording.shared.lost(&error.to_string());
                    }
                }
                Message::Flush(done) => _ = done.send(()),
            }
        }
    }

    fn line(&mut self, recording: &Recording, usage: Usage) -> Line {
        let length = |tokens: f64| (tokens as u32).min(MAX_TOKENS);
        let reported = usage.prompt.filter(|&tokens| tokens > 0.0);
        let input_length = length(reported.unwrap_or(recording.estimated_input));
        // Usage without a completion is that of a request that generates nothing, such as an embedding.
        let output = usage.completion.or(reported.map(|_| 0.0)).unwrap_or(recording.estimated_output);
        // A prompt that the gateway could not read shares nothing.
        let unread = [recording.at_ms.to_bits()];
        let fine = if recording.fine_blocks.is_empty() { &unread } else { &*recording.fine_blocks };
        let ends = self.cuts.ends(fine, input_length, recording.tokens_each);
        Line {
            timestamp: recording.at_ms as u64,
            input_length,
            output_length: length(output),
            hash_ids: ends.into_iter().zip(0..).map(|(end, index)| self.salted(chain(end, index))).collect(),
            session_id: recording.session.map(|session| self.salted(session)),
            estimated: reported.is_none(),
        }
    }

    /// 48 bits, which every JSON reader keeps exactly.
    fn salted(&self, hash: u64) -> u64 {
        let digest = Sha256::new_with_prefix(self.secret).chain_update(hash.to_le_bytes()).finalize();
        digest[..6].iter().fold(0, |id, &byte| id << 8 | u64::from(byte))
    }

    /// One unbuffered write for each line, so that a killed process has lost at most its queue.
    fn append(&mut self, line: &Line) -> std::io::Result<()> {
        let mut bytes = if self.may_be_torn { self.missing_end()?.into_bytes() } else { Vec::new() };
        serde_json::to_writer(&mut bytes, line)?;
        bytes.push(b'\n');
        let written = self.file.write_all(&bytes);
        self.may_be_torn = written.is_err();
        written
    }

    /// What the file's last line needs before another can follow.
    fn missing_end(&self) -> std::io::Result<String> {
        let size = self.file.metadata()?.len();
        let mut tail = vec![0; size.min(64) as usize];
        self.file.read_exact_at(&mut tail, size.saturating_sub(64))?;
        let last_line = tail.rsplit(|byte| matches!(byte, b'\n' | b'\r')).next().unwrap_or_default();
        Ok(match last_line.trim_ascii_end() {
            [] => String::new(),
            [.., b'}'] => "\n".to_owned(),
            _ => format!("{TORN_MARK}\n"),
        })
    }
}

/// True of an empty file too.
fn begins_a_line_of_ours(line: &str) -> bool {
    "{\"timestamp\"".starts_with(line.trim_end_matches(TORN_MARK))
}
