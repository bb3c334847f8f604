//! Checks that no batch of KV events panics the parser or the index, or takes it past its memory.
//! From the repository's root:
//!
//!     cargo +nightly fuzz run --fuzz-dir tests/fuzz kv_events -- -dict=tests/fuzz/events.dict
#![no_main]

use pointsman_core::cache::events::{Holdings, Mirror, Prefix};
use pointsman_core::types::Slot;
use pointsman_protocol::kv_events::{Batch, Event};

const MAX_BYTES: usize = 4096;

libfuzzer_sys::fuzz_target!(|payload: &[u8]| {
    let (batch, mut mirror, mut holdings) = (Batch::parse(payload), Mirror::default(), Holdings::default());
    // Twice, so that blocks meet their own copies.
    for events in [&batch.events[..], &batch.events, &[Event::Cleared]] {
        holdings.apply(Slot(0), &mirror.apply(events, MAX_BYTES).changes);
        assert!(mirror.bytes <= MAX_BYTES);
    }
    for event in &batch.events {
        if let Event::Stored(stored) = event {
            let root = Prefix::root(stored.adapter, stored.salt);
            holdings.lookup(root, &stored.tokens, stored.block_size.max(1), |_, _| panic!("a block outlived a clear"));
        }
    }
});
