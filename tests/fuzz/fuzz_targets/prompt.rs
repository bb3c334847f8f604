//! Holds the request scanner to serde_json. From the repository's root:
//!
//!     cargo +nightly fuzz run --fuzz-dir tests/fuzz prompt -- -dict=tests/fuzz/json.dict
#![no_main]

#[path = "../../../host/crates/protocol/src/prompt/tests/oracle.rs"]
mod oracle;

use pointsman_protocol::prompt;

libfuzzer_sys::fuzz_target!(|body: &[u8]| oracle::check(body));
