//! The KV memory that one worker's resident sessions take, with what they share counted once.

use std::collections::hash_map::Entry;

use foldhash::HashMap;

use crate::request::turn::{Holder, Mark};
use crate::types::Tokens;

#[derive(Default)]
pub struct Footprint {
    /// The sessions' tokens, with what they share counted for each session.
    gross: u64,
    /// The tokens that `gross` counts in excess.
    shared: u64,
    /// By the mark's hash.
    marks: HashMap<u64, MarkCount>,
    /// By priority and tenant.
    holders: HashMap<(i8, u64), Holding>,
    /// All the tokens that have ever become resident.
    pub entered: u64,
}

struct MarkCount {
    /// How many sessions have the mark.
    sessions: u32,
    tokens: u32,
}

/// What one tenant has resident at one priority.
#[derive(Default)]
struct Holding {
    /// The holder's part of [`Footprint::gross`].
    tokens: u64,
    /// The part of `tokens` that is lent.
    lent: u64,
    weight: f32,
}

/// One session's part of a footprint. The default is no part.
#[derive(Clone, Copy, Default)]
pub struct Part<'a> {
    pub holder: Holder,
    pub tokens: u32,
    pub marks: &'a [Mark],
    /// Other tenants may take the session's room.
    pub is_lent: bool,
}

impl Part<'_> {
    fn lent(&self) -> u64 {
        if self.is_lent { self.tokens.into() } else { 0 }
    }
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
            let holding = self.holders.entry((new.holder.priority, new.holder.tenant)).or_default();
            holding.tokens += u64::from(new.tokens);
            holding.lent += new.lent();
            holding.weight = new.holder.weight;
        }
        if let Entry::Occupied(mut entry) = self.holders.entry((old.holder.priority, old.holder.tenant)) {
            entry.get_mut().tokens -= u64::from(old.tokens);
            entry.get_mut().lent -= old.lent();
            if entry.get().tokens == 0 {
                entry.remove();
            }
        }
    }

    fn replace_marks(&mut self, old: &[Mark], new: &[Mark]) {
        let same = in_common(old, new);
        for mark in &old[same..] {
            let Entry::Occupied(mut entry) = self.marks.entry(mark.hash) else { continue };
            let count = entry.get_mut();
            if count.sessions == 1 {
                entry.remove();
            } else {
                count.sessions -= 1;
                self.shared -= u64::from(count.tokens);
            }
        }
        for mark in &new[same..] {
            let count = self.marks.entry(mark.hash).or_insert(MarkCount { sessions: 0, tokens: mark.tokens });
            if count.sessions > 0 {
                self.shared += u64::from(count.tokens);
            }
            count.sessions += 1;
        }
    }

    /// The tokens that must make way if `holder` wants to add `more` to a cache of that capacity:
    ///
    /// - all the tokens of lower priorities;
    /// - what other tenants lend, unless the holder's own tenant lends too;
    /// - what other tenants have beyond their shares, as long as the holder stays within its own share.
    pub fn yielding(&self, holder: Holder, more: f64, capacity: f64) -> f64 {
        let net_ratio = self.tokens().as_f64() / (self.gross as f64).max(1.0);
        let borrows = !self.holders.iter().any(|((_, tenant), holding)| *tenant == holder.tenant && holding.lent > 0);
        let kept = |holding: &Holding| (holding.tokens - if borrows { holding.lent } else { 0 }) as f64 * net_ratio;

        let mut free = 0.0;
        let mut to_share = capacity;
        let mut own = more;
        let mut weights = f64::from(holder.weight);
        for (&(priority, tenant), holding) in &self.holders {
            let tokens = if priority < holder.priority { 0.0 } else { kept(holding) };
            free += holding.tokens as f64 * net_ratio - tokens;
            if priority > holder.priority {
                to_share -= tokens;
            } else if tenant == holder.tenant {
                own += tokens;
            } else if tokens > 0.0 {
                weights += f64::from(holding.weight);
            }
        }

        let share = |weight: f32| to_share * f64::from(weight) / weights;
        if own > share(holder.weight) {
            return free.round();
        }
        let rivals = self
            .holders
            .iter()
            .filter(|((priority, tenant), _)| *priority == holder.priority && *tenant != holder.tenant);
        let beyond: f64 = rivals.map(|(_, holding)| (kept(holding) - share(holding.weight)).max(0.0)).sum();
        (free + beyond).round()
    }

    /// The leading tokens of a prompt that resident sessions have, other than one whose marks are `own`.
    pub fn held_by_others(&self, marks: &[Mark], own: &[Mark]) -> u32 {
        let same = in_common(marks, own);
        let is_held = |(at, mark): &(usize, &Mark)| {
            let own_sessions = u32::from(*at < same);
            self.marks.get(&mark.hash).is_some_and(|count| count.sessions > own_sessions)
        };
        marks.iter().enumerate().take_while(is_held).fold(0, |sum, (_, mark)| sum.saturating_add(mark.tokens))
    }
}

/// How many leading marks the two have in common.
fn in_common(a: &[Mark], b: &[Mark]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a.hash == b.hash).count()
}
