use std::collections::HashMap;

use super::*;

/// Chained hashes for a prompt given as block contents.
fn chain(blocks: impl IntoIterator<Item = u64>) -> Vec<u64> {
    let link = |hash: &mut u64, block: u64| {
        *hash = xxhash_rust::xxh3::xxh3_64_with_seed(&block.to_le_bytes(), *hash);
        Some(*hash)
    };
    blocks.into_iter().scan(0, link).collect()
}

fn index(budget: usize, capacity: f64, workers: u32) -> PrefixIndex {
    let mut index = PrefixIndex::new(budget, Tokens::from_f64(capacity));
    (0..workers).for_each(|slot| index.reset(Slot(slot)));
    index
}

fn depths(index: &PrefixIndex, hashes: &[u64]) -> Vec<u32> {
    let mut depths = BySlot::default();
    index.lookup(hashes, &mut depths);
    depths.to_vec()
}

#[test]
fn agrees_with_a_table_of_blocks_for_each_worker() {
    for seed in 0..40 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let capacity = f64::from(rng.u32(20..300));
        let mut index = index(usize::MAX, capacity, 5);
        let mut model = vec![(0.0, HashMap::<u64, f64>::new()); 5];
        for _ in 0..400 {
            let hashes = chain((0..rng.usize(0..24)).map(|_| u64::from(rng.u8(..8) == 0)));
            let expected = model.iter().map(|(now, stamps)| {
                hashes.iter().take_while(|hash| stamps.get(hash).is_some_and(|at| now - at <= capacity)).count() as u32
            });
            let found = depths(&index, &hashes);
            assert_eq!(found, expected.collect::<Vec<_>>(), "seed {seed}");

            let slot = rng.usize(..5);
            let (now, stamps) = &mut model[slot];
            if rng.u8(..40) == 0 {
                index.forget(Slot(slot as u32));
                stamps.clear();
            } else {
                let new = (hashes.len() - found[slot] as usize) as f64;
                index.insert(&hashes, Slot(slot as u32), Tokens::from_f64(new));
                *now += new.max(1.0);
                stamps.extend(hashes.iter().map(|&hash| (hash, *now)));
            }
            assert_eq!(index.bytes(), index.runs.iter().map(|(_, run)| run.bytes()).sum::<usize>());
        }
    }
}

#[test]
fn the_budget_holds_after_every_insert_and_spares_the_shared_prefix() {
    let mut index = index(64 << 10, 1e12, 3);
    let prompt = |n: u64| chain((0..20).chain(n * 1000..n * 1000 + n % 300));
    for n in 1..2000 {
        index.insert(&prompt(n), Slot(n as u32 % 3), Tokens(1));
        assert!(index.bytes() <= 64 << 10);
    }
    assert_eq!(depths(&index, &prompt(100)), [20, 20, 20]);
    assert_eq!(depths(&index, &prompt(1999)), [20, 219, 20]);
}

#[test]
fn what_no_worker_can_still_have_is_freed() {
    let mut index = index(usize::MAX, 1000.0, 1);
    (0..5000).for_each(|n| _ = index.insert(&chain([n, 1, 2]), Slot(0), Tokens(100)));
    assert!(index.runs.len() <= 42, "{}", index.runs.len());
}

#[test]
fn the_capacity_is_learned_from_above_and_from_below() {
    for initial in [2e6, 5e4] {
        let mut rng = fastrand::Rng::with_seed(2);
        let mut index = index(usize::MAX, initial, 1);
        let mut engine = LruCache::new(100.try_into().unwrap());
        for _ in 0..3000 {
            let prompt = rng.u64(..400);
            let hashes = chain([prompt]);
            let new = if depths(&index, &hashes)[0] == 0 { 1000 } else { 0 };
            let insertion = index.insert(&hashes, Slot(0), Tokens(new));
            let cached = if engine.put(prompt, ()).is_some() { 1000.0 } else { 0.0 };
            index.confirm(Slot(0), &insertion, Found { prompt: 1000.0, predicted: 0.0, cached, beside: 0.0 });
        }
        assert!((7e4..1.3e5).contains(&index.capacity(Slot(0))), "{}", index.capacity(Slot(0)));
    }
}

#[test]
fn prompts_that_are_retracted_in_any_order_leave_only_what_was_served() {
    let mut rng = fastrand::Rng::with_seed(4);
    let prompt = |rng: &mut fastrand::Rng| chain((0..rng.usize(1..12)).map(|_| u64::from(rng.u8(..4) == 0)));
    for _ in 0..300 {
        let (mut index, mut pending, mut served) = (index(usize::MAX, 1e12, 1), Vec::new(), Vec::new());
        for step in 0.. {
            if step < 20 && rng.bool() {
                let hashes = prompt(&mut rng);
                pending.push((index.insert(&hashes, Slot(0), Tokens(rng.u64(..9))), hashes));
            } else if !pending.is_empty() {
                let (insertion, hashes) = pending.swap_remove(rng.usize(..pending.len()));
                if rng.u8(..4) == 0 { served.extend(hashes) } else { index.retract(&hashes, Slot(0), &insertion) }
            } else if step >= 20 {
                break;
            }
        }
        for asked in (0..20).map(|_| prompt(&mut rng)) {
            assert_eq!(depths(&index, &asked), [asked.iter().take_while(|it| served.contains(it)).count() as u32]);
        }
    }
}
