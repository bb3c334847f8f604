//! Holds the request scanner to serde_json. From the repository's root:
//!
//!     cargo +nightly fuzz run --fuzz-dir tests/fuzz prompt -- -dict=tests/fuzz/json.dict
#![no_main]

#[path = "../../../host/src"]
#[allow(dead_code, unused_imports, reason = "the gateway uses the rest")]
mod host {
    pub mod prompt;
}
#[path = "../../../host/src/prompt/tests/oracle.rs"]
mod oracle;

use host::prompt;

libfuzzer_sys::fuzz_target!(|body: &[u8]| oracle::check(body));
