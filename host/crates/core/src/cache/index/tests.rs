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
    let index = PrefixIndex::new(budget, Tokens::from_f64(capacity));
    (0..workers).for_each(|slot| index.reset(Slot(slot)));
    index
}

fn depths(index: &PrefixIndex, hashes: &[u64]) -> Vec<u32> {
    let mut depths = Depths::default();
    index.lookup(hashes, &mut depths);
    depths.blocks.to_vec()
}

fn insert(index: &PrefixIndex, hashes: &[u64], slot: Slot, new_tokens: Tokens) -> Insertion {
    index.insert(hashes, index.stamp(slot, new_tokens))
}

fn sum_over_runs(index: &PrefixIndex, figure: impl Fn(&tree::Run) -> usize) -> usize {
    index.shards.iter().map(|shard| shard.lock().runs.iter().map(|(_, run)| figure(run)).sum::<usize>()).sum()
}

#[test]
fn agrees_with_a_table_of_blocks_for_each_worker() {
    for seed in 0..40 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let capacity = f64::from(rng.u32(20..300));
        let index = index(usize::MAX, capacity, 5);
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
                insert(&index, &hashes, Slot(slot as u32), Tokens::from_f64(new));
                *now += new.max(1.0);
                stamps.extend(hashes.iter().map(|&hash| (hash, *now)));
            }
            assert_eq!(index.bytes(), sum_over_runs(&index, tree::Run::bytes));
        }
    }
}

#[test]
fn the_budget_holds_after_every_insert_and_spares_the_shared_prefix() {
    let index = index(64 << 10, 1e12, 3);
    let prompt = |n: u64| chain((0..20).chain(n * 1000..n * 1000 + n % 300));
    for n in 1..2000 {
        insert(&index, &prompt(n), Slot(n as u32 % 3), Tokens(1));
        assert!(index.bytes() <= 64 << 10);
    }
    assert_eq!(depths(&index, &prompt(100)), [20, 20, 20]);
    assert_eq!(depths(&index, &prompt(1999)), [20, 219, 20]);
}

#[test]
fn what_no_worker_can_still_have_is_freed() {
    let index = index(usize::MAX, 1000.0, 1);
    (0..5000).for_each(|n| _ = insert(&index, &chain([n, 1, 2]), Slot(0), Tokens(100)));
    let runs = sum_over_runs(&index, |_| 1);
    assert!(runs <= 42, "{runs}");
}

#[test]
fn the_capacity_is_learned_from_above_and_from_below() {
    for initial in [2e6, 5e4] {
        let mut rng = fastrand::Rng::with_seed(2);
        let index = index(usize::MAX, initial, 1);
        let mut engine = LruCache::new(100.try_into().unwrap());
        for _ in 0..3000 {
            let prompt = rng.u64(..400);
            let hashes = chain([prompt]);
            let new = if depths(&index, &hashes)[0] == 0 { 1000 } else { 0 };
            let insertion = insert(&index, &hashes, Slot(0), Tokens(new));
            let cached = if engine.put(prompt, ()).is_some() { 1000.0 } else { 0.0 };
            index.confirm(&insertion, Found { prompt: 1000.0, predicted: 0.0, cached, beside: 0.0 });
        }
        assert!((7e4..1.3e5).contains(&index.capacity(Slot(0))), "{}", index.capacity(Slot(0)));
    }
}

#[test]
fn prompts_that_are_retracted_in_any_order_leave_only_what_was_served() {
    let mut rng = fastrand::Rng::with_seed(4);
    let prompt = |rng: &mut fastrand::Rng| chain((0..rng.usize(1..12)).map(|_| u64::from(rng.u8(..4) == 0)));
    for _ in 0..300 {
        let (index, mut pending, mut served) = (index(usize::MAX, 1e12, 1), Vec::new(), Vec::new());
        for step in 0.. {
            if step < 20 && rng.bool() {
                let hashes = prompt(&mut rng);
                pending.push((insert(&index, &hashes, Slot(0), Tokens(rng.u64(..9))), hashes));
            } else if !pending.is_empty() {
                let (insertion, hashes) = pending.swap_remove(rng.usize(..pending.len()));
                if rng.u8(..4) == 0 { served.extend(hashes) } else { index.retract(&hashes, &insertion) }
            } else if step >= 20 {
                break;
            }
        }
        for asked in (0..20).map(|_| prompt(&mut rng)) {
            assert_eq!(depths(&index, &asked), [asked.iter().take_while(|hash| served.contains(hash)).count() as u32]);
        }
    }
}

#[test]
fn a_prompt_is_looked_up_and_entered_while_the_shard_of_another_is_busy() {
    let index = index(usize::MAX, 1e12, 1);
    let (busy, other) = ([0, 10, 20], [1, 11, 21]);
    insert(&index, &busy, Slot(0), Tokens(3));
    let _held = index.tree_of(&busy);
    insert(&index, &other, Slot(0), Tokens(3));
    assert_eq!(depths(&index, &other), [3]);
}

#[test]
fn the_oldest_prompt_of_any_shard_makes_room_for_a_new_one() {
    let index = index(64 << 10, 1e12, 1);
    let prompt = |n: u64| chain(n * 100..n * 100 + 50);
    for n in 0..1000 {
        insert(&index, &prompt(n), Slot(0), Tokens(1));
    }
    let is_kept: Vec<_> = (0..1000).map(|n| depths(&index, &prompt(n)) == [50]).collect();
    assert!(is_kept.is_sorted() && !is_kept[0] && is_kept[950]);
}

#[test]
fn another_replica_can_take_back_a_last_run_by_its_key_alone() {
    let index = index(usize::MAX, 1e12, 1);
    insert(&index, &[0, 10], Slot(0), Tokens(2));
    insert(&index, &[0, 10, 21, 31], Slot(0), Tokens(2));
    index.retract_tail(&[21], Slot(0), 0);
    assert_eq!(depths(&index, &[0, 10, 21, 31]), [2]);
}

#[test]
fn a_prompt_that_is_entered_after_a_later_one_teaches_nothing_about_the_capacity() {
    let index = index(usize::MAX, 1e6, 1);
    let hashes = chain(0..100);
    let (first, second) = (index.stamp(Slot(0), Tokens(1600)), index.stamp(Slot(0), Tokens(1600)));
    index.insert(&hashes, second);
    let insertion = index.insert(&hashes, first);
    index.confirm(&insertion, Found { prompt: 1600.0, predicted: 0.0, cached: 0.0, beside: 5e4 });
    assert_eq!((index.capacity(Slot(0)), depths(&index, &hashes)), (1e6, vec![100]));
}
