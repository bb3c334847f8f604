//! The operator's names for models: aliases, splits and fallbacks.

use std::collections::BTreeMap;
use std::sync::Arc;

use pointsman_protocol::text::matches_pattern;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::types::Millis;

pub const MAX_ALIASES: usize = 4096;
/// The most models that one name can lead to, and the most entries that it can lead through.
pub const MAX_TARGETS: usize = 64;
/// The most splits on the way to one model.
const MAX_DEPTH: usize = 8;
/// Longer than a healthy engine takes to begin on a long prompt.
const FALLBACK_AFTER: Millis = Millis(30_000.0);

/// One entry of `[[models]]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Alias {
    /// Each `*` in the name matches any text.
    pub name: Arc<str>,
    /// The sides of the split: the names that the alias stands for, with their weights. Empty for a model's own name.
    pub split: Vec<(Arc<str>, f64)>,
    pub fallback: Vec<Arc<str>>,
    pub fallback_after: Millis,
    /// How long requests wait for a worker, if the operator has set that. Such a model may well have no worker.
    pub wait: Option<Millis>,
}

impl Alias {
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), split: Vec::new(), fallback: Vec::new(), fallback_after: FALLBACK_AFTER, wait: None }
    }

    pub fn is_pattern(&self) -> bool {
        self.name.contains('*')
    }

    /// The sides that take requests, with the one for `draw` first. Changing a weight moves as few draws as it must.
    fn sides(&self, draw: u64) -> Vec<&Arc<str>> {
        // Weighted rendezvous hashing: the lowest score wins.
        let score = |(side, weight): &(Arc<str>, f64)| {
            let hash = xxh3_64_with_seed(side.as_bytes(), xxh3_64_with_seed(self.name.as_bytes(), draw));
            let uniform = ((hash >> 11) as f64 + 0.5) / (1_u64 << 53) as f64;
            -uniform.ln() / weight
        };
        let mut sides: Vec<_> = self.split.iter().filter(|(_, weight)| *weight > 0.0).collect();
        sides.sort_by(|a, b| score(a).total_cmp(&score(b)));
        sides.into_iter().map(|(side, _)| side).collect()
    }
}

/// A model that may serve a name.
#[derive(Clone, Debug, Default)]
pub struct Target {
    pub model: Arc<str>,
    /// The splits that lead to the model, the innermost first.
    pub aliases: Vec<Arc<str>>,
    /// For a fallback, the models whose fallbacks have led to this one. Their requirements apply here too.
    pub stands_in_for: Vec<Arc<str>>,
}

impl Target {
    pub fn named(model: &str) -> Self {
        Self { model: model.into(), ..Self::default() }
    }

    pub fn is_fallback(&self) -> bool {
        !self.stands_in_for.is_empty()
    }
}

#[derive(Default)]
pub struct Aliases {
    exact: BTreeMap<Arc<str>, Alias>,
    /// The most specific pattern comes first: the one with the most text besides its stars.
    patterns: Vec<Alias>,
}

impl Aliases {
    /// Of two entries with one name, the later stands. The error names an entry that cannot be followed to its end.
    pub fn new(entries: impl IntoIterator<Item = Alias>) -> Result<Self, String> {
        let all: BTreeMap<_, _> = entries.into_iter().map(|alias| (alias.name.clone(), alias)).collect();
        if all.len() > MAX_ALIASES {
            return Err(format!("there can be at most {MAX_ALIASES} names for models"));
        }

        let (patterns, exact): (BTreeMap<_, _>, _) = all.into_iter().partition(|(_, alias)| alias.is_pattern());
        let mut patterns: Vec<_> = patterns.into_values().collect();
        patterns.sort_by_key(|alias| std::cmp::Reverse(alias.name.replace('*', "").len()));
        let aliases = Self { exact, patterns };

        for alias in aliases.all() {
            let mut walk = Walk::new(&aliases, 0);
            walk.follow_entry(alias, &Target::named(&alias.name), true);
            if let Some(error) = walk.error {
                return Err(format!("the model name {} {error}", alias.name));
            }
        }
        Ok(aliases)
    }

    pub fn all(&self) -> impl Iterator<Item = &Alias> {
        self.exact.values().chain(&self.patterns)
    }

    /// The entry with that very name, which may be a pattern.
    pub fn named(&self, name: &str) -> Option<&Alias> {
        self.exact.get(name).or_else(|| self.patterns.iter().find(|alias| *alias.name == *name))
    }

    pub fn has(&self, name: &str) -> bool {
        self.named(name).is_some()
    }

    /// A pattern never hides a model that `is_served` under that very name, though it can give it a fallback.
    pub fn find(&self, name: &str, is_served: impl Fn() -> bool) -> Option<&Alias> {
        let fits = |alias: &&Alias| matches_pattern(&alias.name, name) && alias.split.is_empty() == is_served();
        self.exact.get(name).or_else(|| self.patterns.iter().find(fits))
    }

    /// The models to try, in order: the side for `draw`, the other sides, the first side's fallbacks, and the alias's
    /// own fallbacks.
    pub fn targets(&self, alias: &Alias, asked: &str, draw: u64) -> Vec<Target> {
        let mut walk = Walk::new(self, draw);
        walk.follow_entry(alias, &Target::named(asked), true);
        walk.targets.sort_by_key(Target::is_fallback);
        walk.targets
    }
}

/// Follows a name through the entries that it leads to.
struct Walk<'a> {
    aliases: &'a Aliases,
    draw: u64,
    targets: Vec<Target>,
    /// The entries that have been followed. Two models may be each other's fallback.
    seen: Vec<Arc<str>>,
    error: Option<String>,
}

impl<'a> Walk<'a> {
    fn new(aliases: &'a Aliases, draw: u64) -> Self {
        Self { aliases, draw, targets: Vec::new(), seen: Vec::new(), error: None }
    }

    /// `way` has the name that was looked up, and how it was reached.
    fn follow_entry(&mut self, alias: &Alias, way: &Target, with_fallbacks: bool) {
        if way.aliases.len() >= MAX_DEPTH || self.seen.len() >= MAX_TARGETS {
            self.error = Some(format!("leads through more than {MAX_DEPTH} splits, or {MAX_TARGETS} names"));
            return;
        }
        self.seen.push(alias.name.clone());

        let mut next = way.clone();
        if alias.split.is_empty() {
            self.add_target(way);
        } else {
            next.aliases.insert(0, alias.name.clone());
        }
        let sides = alias.sides(self.draw);
        for (rank, &side) in sides.iter().enumerate() {
            next.model = side.clone();
            if *side == alias.name {
                self.add_target(&next);
            } else if !way.is_fallback() && self.aliases.exact.contains_key(side) && way.aliases.contains(side) {
                self.error = Some(format!("is in a loop: {side} stands for {0}, and {0} for {side}", alias.name));
            } else {
                self.follow_name(&next, with_fallbacks && rank == 0);
            }
        }

        if with_fallbacks {
            next.stands_in_for.push(sides.first().map_or(&way.model, |side| side).clone());
            for fallback in &alias.fallback {
                next.model = fallback.clone();
                self.follow_name(&next, true);
            }
        }
    }

    fn follow_name(&mut self, way: &Target, with_fallbacks: bool) {
        match self.aliases.exact.get(&way.model) {
            Some(alias) if !self.seen.contains(&way.model) => self.follow_entry(alias, way, with_fallbacks),
            Some(alias) if !alias.split.is_empty() => {}
            _ => self.add_target(way),
        }
    }

    /// A side of a split stays one, though it is also another side's fallback.
    fn add_target(&mut self, target: &Target) {
        match self.targets.iter().position(|known| known.model == target.model) {
            Some(at) if !target.is_fallback() => self.targets[at].stands_in_for.clear(),
            Some(_) => {}
            None if self.targets.len() < MAX_TARGETS => self.targets.push(target.clone()),
            None => self.error = Some(format!("leads to more than {MAX_TARGETS} models")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn alias(name: &str, split: &[(&str, f64)], fallback: &[&str]) -> Alias {
        let split = split.iter().map(|&(side, weight)| (side.into(), weight)).collect();
        Alias { split, fallback: fallback.iter().map(|&name| name.into()).collect(), ..Alias::new(name) }
    }

    fn models(aliases: &Aliases, name: &str, draw: u64) -> Vec<String> {
        let found = aliases.find(name, || name.starts_with("served"));
        found
            .iter()
            .flat_map(|alias| aliases.targets(alias, name, draw))
            .map(|target| target.model.to_string())
            .collect()
    }

    #[test]
    fn a_split_follows_its_weights_and_a_larger_canary_keeps_its_sessions() {
        let on_canary = |weight| {
            let aliases = Aliases::new([alias("chat", &[("old", 10.0 - weight), ("new", weight)], &[])]).unwrap();
            (0..10_000).filter(|draw| models(&aliases, "chat", *draw)[0] == "new").collect::<Vec<_>>()
        };
        let [none, tenth, half] = [0.0, 1.0, 5.0].map(on_canary);
        assert!(none.is_empty() && (900..1100).contains(&tenth.len()) && (4800..5200).contains(&half.len()));
        assert!(tenth.iter().all(|draw| half.binary_search(draw).is_ok()));
    }

    #[test]
    fn names_lead_through_other_entries_and_the_closest_pattern_counts() {
        let aliases = Aliases::new([
            alias("*", &[("chat", 1.0)], &[]),
            alias("c-*-mini", &[("small", 1.0)], &[]),
            alias("served-*", &[], &["outside"]),
            alias("chat", &[("big", 1.0)], &["outside"]),
            alias("big", &[], &["small"]),
            alias("small", &[], &["big"]),
        ])
        .unwrap();
        assert_eq!(models(&aliases, "anything", 0), ["big", "small", "outside"]);
        assert_eq!(models(&aliases, "c-4-mini", 0), ["small", "big"]);
        assert_eq!(models(&aliases, "served-1", 0), ["served-1", "outside"]);
        assert_eq!(models(&aliases, "served", 0), [""; 0]);
    }

    #[test]
    fn a_request_gets_only_its_own_sides_fallbacks_and_each_is_bound_by_those_before_it() {
        let entries = [
            alias("chat", &[("old", 1.0), ("new", 1.0)], &["small"]),
            alias("old", &[], &["spare"]),
            alias("spare", &[], &["outside"]),
        ];
        let aliases = Aliases::new(entries.clone()).unwrap();
        let ways: std::collections::BTreeSet<_> =
            (0..64).map(|draw| models(&aliases, "chat", draw).join(" ")).collect();
        assert_eq!(Vec::from_iter(ways), ["new old small", "old new spare outside small"]);
        assert_eq!(aliases.targets(&entries[1], "old", 0)[2].stands_in_for, ["old".into(), "spare".into()]);
    }

    #[test]
    fn a_loop_is_refused_but_a_split_may_name_its_own_model() {
        let looped = Aliases::new([alias("a", &[("b", 1.0)], &[]), alias("b", &[("a", 1.0)], &[])]);
        assert!(looped.err().unwrap().contains("loop"));
        let own = Aliases::new([alias("a", &[("a", 1.0), ("b", 0.0)], &[])]).unwrap();
        assert_eq!(models(&own, "a", 0), ["a"]);
    }
}
