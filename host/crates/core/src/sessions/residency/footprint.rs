//! The KV memory that one worker's resident sessions take, with what they share counted once.

use std::cmp::Ordering;
use std::collections::hash_map::Entry;

use foldhash::HashMap;

use crate::request::turn::{Holder, Mark};
use crate::types::Tokens;

#[derive(Default)]
pub struct Footprint {
    /// With what they share counted for each.
    gross: u64,
    shared: u64,
    /// How many of them have each mark, and its tokens.
    marks: HashMap<u64, (u32, u32)>,
    /// By priority and tenant: their part of `gross`, and the tenant's weight.
    holders: HashMap<(i8, u64), (u64, f32)>,
    /// All the tokens that have ever become resident.
    pub entered: u64,
}

/// One session's part of a footprint. The default is no part.
#[derive(Clone, Copy, Default)]
pub struct Part<'a> {
    pub holder: Holder,
    pub tokens: u32,
    pub marks: &'a [Mark],
}

impl Footprint {
    pub fn tokens(&self) -> Tokens {
        Tokens(self.gross.saturating_sub(self.shared))
    }

    pub fn replace(&mut self, old: Part<'_>, new: Part<'_>) {
        let before = self.tokens();
        self.replace_marks(old.marks, new.marks);
        self.gross = self.gross - u64::from(old.tokens) + u64::from(new.tokens);
        self.entered += self.tokens().saturating_sub(before).0;

        if new.tokens > 0 {
            let (tokens, weight) = self.holders.entry((new.holder.priority, new.holder.tenant)).or_default();
            *tokens += u64::from(new.tokens);
            *weight = new.holder.weight;
        }
        if let Entry::Occupied(mut entry) = self.holders.entry((old.holder.priority, old.holder.tenant)) {
            entry.get_mut().0 -= u64::from(old.tokens);
            if entry.get().0 == 0 {
                entry.remove();
            }
        }
    }

    fn replace_marks(&mut self, old: &[Mark], new: &[Mark]) {
        let same = in_common(old, new);
        for mark in &old[same..] {
            let Entry::Occupied(mut entry) = self.marks.entry(mark.hash) else { continue };
            match entry.get_mut() {
                (1, _) => _ = entry.remove(),
                (holders, tokens) => (*holders, self.shared) = (*holders - 1, self.shared - u64::from(*tokens)),
            }
        }
        for mark in &new[same..] {
            let (holders, tokens) = self.marks.entry(mark.hash).or_insert((0, mark.tokens));
            self.shared += if *holders > 0 { u64::from(*tokens) } else { 0 };
            *holders += 1;
        }
    }

    /// The tokens that must make way if `holder` wants to add `more` to a cache of that capacity: all those of lower
    /// priorities, and what other tenants have beyond their shares, as long as the holder stays within its own.
    pub fn yielding(&self, holder: Holder, more: f64, capacity: f64) -> f64 {
        let net = self.tokens().as_f64() / (self.gross as f64).max(1.0);
        let (mut lower, mut to_share, mut own, mut weights) = (0.0, capacity, more, f64::from(holder.weight));
        for (&(priority, tenant), &(tokens, weight)) in &self.holders {
            let tokens = tokens as f64 * net;
            match priority.cmp(&holder.priority) {
                Ordering::Less => lower += tokens,
                Ordering::Greater => to_share -= tokens,
                Ordering::Equal if tenant == holder.tenant => own += tokens,
                Ordering::Equal => weights += f64::from(weight),
            }
        }
        let share = |weight: f32| to_share * f64::from(weight) / weights;
        if own > share(holder.weight) {
            return lower.round();
        }
        let rivals = self
            .holders
            .iter()
            .filter(|((priority, tenant), _)| *priority == holder.priority && *tenant != holder.tenant);
        let beyond: f64 = rivals.map(|(_, &(tokens, weight))| (tokens as f64 * net - share(weight)).max(0.0)).sum();
        (lower + beyond).round()
    }

    /// The leading tokens of a prompt that resident sessions have, other than one whose marks are `own`.
    pub fn held_by_others(&self, marks: &[Mark], own: &[Mark]) -> u32 {
        let same = in_common(marks, own);
        let is_held = |(at, mark): &(usize, &Mark)| {
            self.marks.get(&mark.hash).is_some_and(|(holders, _)| *holders > u32::from(*at < same))
        };
        marks.iter().enumerate().take_while(is_held).fold(0, |sum, (_, mark)| sum.saturating_add(mark.tokens))
    }
}

fn in_common(a: &[Mark], b: &[Mark]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a.hash == b.hash).count()
}
