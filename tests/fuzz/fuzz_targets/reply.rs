//! Checks that the reply meter never panics, and sees the same wherever a reply is split. From the repository's root:
//!
//!     cargo +nightly fuzz run --fuzz-dir tests/fuzz reply -- -dict=tests/fuzz/json.dict
#![no_main]

use bytes::Bytes;
use pointsman_protocol::reply::{Meter, Usage};

fn watch(reply: &[u8], stream: bool, chunk_size: usize) -> (usize, bool, Usage) {
    let mut meter = Meter::new(stream);
    let first_tokens = reply.chunks(chunk_size).filter(|chunk| meter.feed(&Bytes::copy_from_slice(chunk))).count();
    (first_tokens, meter.done(), meter.usage())
}

libfuzzer_sys::fuzz_target!(|reply: &[u8]| {
    for stream in [false, true] {
        assert_eq!(watch(reply, stream, 1), watch(reply, stream, usize::MAX));
    }
});
