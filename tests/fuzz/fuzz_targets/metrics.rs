//! Checks that no answer of an engine panics the gauges' parsers or gets a figure out of range past them.
//! From the repository's root, with `tests/fixtures/gauges` as seeds:
//!
//!     cargo +nightly fuzz run --fuzz-dir tests/fuzz metrics "$(mktemp -d)" tests/fixtures/gauges
#![no_main]

use pointsman_protocol::engines::read_load;
use pointsman_protocol::gauges::{MAX_ADAPTERS, MAX_COUNT, MAX_RANKS};

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    for (_, report) in ["/metrics", "/v1/loads"].into_iter().filter_map(|route| read_load(route, body)) {
        assert!(report.ranks.len() <= MAX_RANKS && report.adapters.iter().flatten().count() <= MAX_ADAPTERS);
        for figures in report.of_workers(&[None, Some(0), Some(1)]).iter().chain(report.ranks.values()) {
            assert!([figures.running, figures.waiting].iter().flatten().all(|count| (0.0..=MAX_COUNT).contains(count)));
            assert!(figures.kv_usage.is_none_or(|share| (0.0..=1.0).contains(&share)));
        }
    }
});
