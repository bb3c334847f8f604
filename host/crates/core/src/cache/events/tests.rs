//! Seeded tests of the mirror and the holdings against a plain model, and of the parser on damaged input.

use std::collections::HashSet;

use fastrand::Rng;
use pointsman_protocol::kv_events::{Batch, Event, Stored};
use xxhash_rust::xxh3::xxh3_64;

use super::{Holdings, Mirror, Prefix};
use crate::types::Slot;

const WORKERS: usize = 5;

fn hash(prefix: &[u32]) -> u64 {
    xxh3_64(&prefix.iter().flat_map(|token| token.to_le_bytes()).collect::<Vec<_>>())
}

/// Blocks of two kinds, so that prompts often share a start.
fn prompt(rng: &mut Rng, size: usize) -> Vec<u32> {
    (0..rng.usize(1..7)).flat_map(|_| vec![rng.u32(..2); size]).collect()
}

fn stored(prefix: &[u32], size: usize) -> Event<'static> {
    let (before, tokens) = prefix.split_at(prefix.len() - size);
    Event::Stored(Stored {
        hashes: vec![hash(prefix)],
        parent: (!before.is_empty()).then(|| hash(before)),
        tokens: tokens.to_vec(),
        block_size: size,
        place: 0,
        adapter: b"",
        salt: b"",
        plain: usize::MAX,
    })
}

#[test]
fn lookups_agree_with_a_set_of_prefixes_whatever_is_stored_and_evicted() {
    for (seed, size) in [(1, 16), (2, 32), (3, 17), (4, 64)] {
        let (mut rng, mut holdings) = (Rng::with_seed(seed), Holdings::default());
        let mut workers: Vec<(Mirror, HashSet<Vec<u32>>)> = (0..WORKERS).map(|_| Default::default()).collect();
        for _ in 0..600 {
            let (slot, tokens) = (rng.usize(..WORKERS), prompt(&mut rng, size));
            let (mirror, model) = &mut workers[slot];
            let prefixes = (size..=tokens.len()).step_by(size).map(|len| &tokens[..len]);
            let events: Vec<_> = match rng.u8(..40) {
                0 => {
                    model.clear();
                    vec![Event::Cleared]
                }
                1..15 => {
                    model.remove(&tokens);
                    vec![Event::Removed { hashes: vec![hash(&tokens)], place: 0 }]
                }
                _ => {
                    prefixes.filter(|prefix| model.insert(prefix.to_vec())).map(|prefix| stored(prefix, size)).collect()
                }
            };
            holdings.apply(Slot(slot as u32), &mirror.apply(&events, usize::MAX).changes);

            let (asked, mut found) = (prompt(&mut rng, size), [0; WORKERS]);
            holdings.lookup(Prefix::root(b"", b""), &asked, size, |slot, len| found[slot.index()] = len);
            for ((_, model), found) in workers.iter().zip(found) {
                let held = (size..=asked.len()).step_by(size).take_while(|&len| model.contains(&asked[..len]));
                assert_eq!(found, held.last().unwrap_or(0));
            }
        }
    }
}

#[test]
fn a_mirror_keeps_to_its_memory_and_gives_all_of_it_back() {
    let (tokens, mut mirror): (Vec<u32>, _) = ((0..1600).collect(), Mirror::default());
    let events: Vec<_> = (1..=100).map(|blocks| stored(&tokens[..blocks * 16], 16)).collect();
    let update = mirror.apply(&events, 4096);
    assert!(mirror.bytes <= 4096 && update.changes.len() as u64 + update.refused + update.orphans == 100);
    assert!(update.refused > 0 && !mirror.complete);
    assert_eq!(mirror.apply(&[Event::Cleared], 0).changes.len(), update.changes.len());
    assert_eq!(mirror.bytes, 0);
}

#[test]
fn a_mark_is_the_same_wherever_its_tokens_are_split() {
    let mut rng = Rng::with_seed(5);
    for _ in 0..500 {
        let tokens: Vec<_> = (0..rng.usize(1..100)).map(|_| rng.u32(..)).collect();
        let (root, (head, tail)) = (Prefix::root(b"a", b""), tokens.split_at(rng.usize(..tokens.len())));
        assert_eq!(root.then(head).then(tail).mark, root.then(&tokens).mark);
        assert_ne!(root.then(head).mark, root.then(&tokens).mark);
        assert_ne!(Prefix::root(b"", b"a").then(&tokens).mark, root.then(&tokens).mark);
    }
}

#[test]
fn a_batch_that_is_cut_gives_no_event_and_one_that_is_damaged_no_panic() {
    let whole = b"\x92\x00\x92\x96\xabBlockStored\x92\x01\xff\xc0\x94\x01\x02\x03\xcd\x01\x00\x02\xc0\
                  \x82\xa4type\xacBlockRemoved\xacblock_hashes\x91\xc4\x02ab";
    assert!(matches!(Batch::parse(whole).events[..], [Event::Stored(_), Event::Removed { .. }]));
    for len in 0..whole.len() {
        let batch = Batch::parse(&whole[..len]);
        assert!(batch.events.is_empty() && batch.flaw.is_some());
    }
    let (mut rng, mut mirror) = (Rng::with_seed(6), Mirror::default());
    for _ in 0..20_000 {
        let mut damaged = *whole;
        (0..rng.u8(1..4)).for_each(|_| damaged[rng.usize(..whole.len())] = rng.u8(..));
        mirror.apply(&Batch::parse(&damaged).events, 1 << 16);
        assert!(mirror.bytes <= 1 << 16);
    }
}

#[test]
fn tokens_of_every_width_read_back() {
    let mut rng = Rng::with_seed(7);
    let tokens: Vec<_> = (0..2000).map(|_| rng.u32(..) >> rng.u32(..32)).collect();
    let mut payload = b"\x92\x00\x91\x95\xabBlockStored\x90\xc0".to_vec();
    rmp::encode::write_array_len(&mut payload, tokens.len() as u32).unwrap();
    tokens.iter().for_each(|&token| _ = rmp::encode::write_uint(&mut payload, token.into()).unwrap());
    payload.push(16);
    assert!(matches!(&Batch::parse(&payload).events[..], [Event::Stored(stored)] if stored.tokens == tokens));
}

#[test]
fn a_hit_that_is_announced_again_is_no_copy_but_a_block_that_is_computed_again_is() {
    let (tokens, mut mirror): (Vec<u32>, _) = ((0..32).collect(), Mirror::default());
    let removed = |len| Event::Removed { hashes: vec![hash(&tokens[..len])], place: 0 };
    mirror.apply(&[16, 32, 16, 32].map(|len| stored(&tokens[..len], 16)), usize::MAX);
    let gone = [16, 32, 32].map(|len| mirror.apply(&[removed(len)], usize::MAX).changes.len());
    assert_eq!(gone, [1, 0, 1]);
}
