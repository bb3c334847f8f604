use super::*;
use crate::trace::BLOCK_TOKENS;

const MODEL: EngineModel = EngineModel {
    cache_tokens: 4096,
    prefill_rate: 1000.0,
    step_ms: 10.0,
    chunk_tokens: 1024,
    max_batch: 8,
    request_share: 1.0 / 75.0,
    extra_hit_tokens: 0,
};

fn row(at_ms: f64, blocks: std::ops::Range<u64>, output_tokens: u32) -> Row {
    let blocks: Box<[u64]> = blocks.collect();
    Row { at_ms, input_tokens: blocks.len() as u32 * BLOCK_TOKENS, output_tokens, blocks, ..Row::default() }
}

fn serve(model: EngineModel, rows: &[Row]) -> Vec<Reply> {
    super::serve(model, rows, None)
}

#[test]
fn a_lone_request_takes_what_the_limit_assumes() {
    let rows = [row(0.0, 0..5, 100)];
    let (served, alone) = (serve(MODEL, &rows)[0], MODEL.alone(rows[0].input_tokens, 0, rows[0].output_tokens));
    assert_eq!([served.first_ms, alone.first_ms], [2560.0 + 3.0 * 10.0; 2]);
    assert!((served.last_ms - alone.last_ms).abs() < 1e-6, "{served:?} {alone:?}");
}

#[test]
fn a_newcomer_joins_at_the_next_step_and_its_prefill_slows_the_batch() {
    let rows = [row(0.0, 0..1, 1000), row(1000.0, 1..3, 1)];
    let times = serve(MODEL, &rows);
    assert!((1034.0..1046.0).contains(&(times[1].first_ms - 1000.0)), "{times:?}");
    assert!(
        (times[0].last_ms - MODEL.alone(rows[0].input_tokens, 0, rows[0].output_tokens).last_ms - 1024.0).abs() < 1e-6,
        "{times:?}"
    );
}

#[test]
fn a_full_batch_admits_nobody() {
    let times = serve(EngineModel { max_batch: 1, ..MODEL }, &[row(0.0, 0..1, 1000), row(1.0, 1..2, 1)]);
    assert!(times[1].first_ms > times[0].last_ms, "{times:?}");
}

#[test]
fn the_cache_evicts_the_tail_of_the_least_recent_prompt() {
    let mut cache = KvMemory::new(4096);
    let cached = [0..6, 0..6, 10..15, 0..6].map(|blocks| cache.pass(&row(0.0, blocks, 1)));
    assert_eq!(cached, [0, 6 * 512 - 1, 0, 3 * 512]);
}

#[test]
fn a_request_waits_for_the_memory_of_running_ones_unless_it_shares_their_prompt() {
    let times = serve(MODEL, &[row(0.0, 0..5, 1000), row(1.0, 0..5, 1), row(2.0, 10..15, 1)]);
    assert!(times[1].last_ms < times[0].last_ms && times[0].last_ms < times[2].first_ms, "{times:?}");
}
