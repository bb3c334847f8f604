//! Puts the prompt's log-probabilities, which only SGLang's prefill worker has, into decode's reply.

use bytes::Bytes;
use memchr::memmem;
use serde_json::value::RawValue;

use crate::prompt::{Edit, Prompt, Route, top_level_field};

const KEY: &str = "input_token_logprobs";
/// A larger reply or event is passed on as it is.
const MAX_PENDING_BYTES: usize = 256 << 20;

pub struct LogprobMerge {
    /// For each prompt of a batch, the JSON list of its log-probabilities.
    prefill: Vec<Option<String>>,
    is_stream: bool,
    pending: Vec<u8>,
}

fn logprobs(result: &[u8]) -> Option<String> {
    let meta = top_level_field(Bytes::copy_from_slice(result), "meta_info")?;
    top_level_field(meta.into(), KEY).filter(|list| list.starts_with('['))
}

/// The results in a batch's reply. None for any other reply.
fn batch_results(json: &[u8]) -> Option<Vec<&[u8]>> {
    let items: Vec<&RawValue> = serde_json::from_slice(json).ok()?;
    Some(items.into_iter().map(|item| item.get().as_bytes()).collect())
}

/// Which prompt of a batch a streamed event is about.
fn index(event: &[u8]) -> usize {
    top_level_field(Bytes::copy_from_slice(event), "index").and_then(|index| index.parse().ok()).unwrap_or(0)
}

impl LogprobMerge {
    /// None when prefill's reply has nothing to add.
    pub fn new(prefill_reply: &[u8], is_stream: bool) -> Option<Box<Self>> {
        let mut events: Vec<_> =
            prefill_reply.split(|&byte| byte == b'\n').filter_map(|line| line.strip_prefix(b"data:")).collect();
        events.retain(|event| memmem::find(event, KEY.as_bytes()).is_some());
        events.sort_by_cached_key(|event| index(event));
        events.dedup_by_key(|event| index(event));

        let results = if events.is_empty() {
            batch_results(prefill_reply).unwrap_or_else(|| vec![prefill_reply])
        } else {
            events
        };
        let prefill: Vec<_> = results.into_iter().map(logprobs).collect();
        prefill.iter().any(Option::is_some).then(|| Box::new(Self { prefill, is_stream, pending: Vec::new() }))
    }

    /// Returns what can be sent on: whole lines of a stream, or a plain reply once it is all here.
    pub fn feed(&mut self, chunk: &[u8], is_last: bool) -> Bytes {
        let before = self.pending.len();
        self.pending.extend_from_slice(chunk);
        if self.pending.len() > MAX_PENDING_BYTES || self.prefill.is_empty() {
            self.prefill.clear();
            return std::mem::take(&mut self.pending).into();
        }

        let ready_bytes = if is_last {
            self.pending.len()
        } else if self.is_stream {
            memchr::memrchr(b'\n', chunk).map_or(0, |at| before + at + 1)
        } else {
            0
        };
        if ready_bytes == 0 {
            return Bytes::new();
        }
        let ready: Vec<u8> = self.pending.drain(..ready_bytes).collect();
        if self.is_stream { self.merged_lines(&ready) } else { self.merged_reply(&ready).into() }
    }

    fn merged_lines(&self, lines: &[u8]) -> Bytes {
        let merged_line = |line: &[u8]| match line.strip_prefix(b"data:") {
            Some(event) => [b"data: ", &*self.merged(event.trim_ascii(), index(event)), b"\n"].concat(),
            None => line.to_vec(),
        };
        lines.split_inclusive(|&byte| byte == b'\n').flat_map(merged_line).collect()
    }

    fn merged_reply(&self, reply: &[u8]) -> Vec<u8> {
        let Some(results) = batch_results(reply) else { return self.merged(reply, 0) };
        let merged: Vec<_> = results.iter().enumerate().map(|(index, result)| self.merged(result, index)).collect();
        [b"[", &*merged.join(&b','), b"]"].concat()
    }

    /// A result that cannot be merged stays as it is.
    fn merged(&self, result: &[u8], index: usize) -> Vec<u8> {
        self.try_merge(result, index).map_or_else(|| result.to_vec(), Vec::from)
    }

    fn try_merge(&self, result: &[u8], index: usize) -> Option<Bytes> {
        let of_prefill = self.prefill.get(index)?.as_deref()?;
        let of_decode = logprobs(result).unwrap_or_else(|| "[]".into());
        let items = [of_prefill, &of_decode].map(|list| list[1..list.len() - 1].trim());
        let both = format!("[{}]", items.into_iter().filter(|items| !items.is_empty()).collect::<Vec<_>>().join(","));

        let json = Prompt::parse(Route::Other, Bytes::copy_from_slice(result)).ok()?;
        if !json.has_key("meta_info") {
            return None;
        }
        json.splice(&[Edit::Set(&["meta_info", KEY], &both)])
    }
}
