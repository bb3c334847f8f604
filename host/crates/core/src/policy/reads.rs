//! What a policy has asked for in one call, so that the record can keep just that.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::counters::{Counter, Recorded};
use crate::fleet::Gauge;

/// Further names are not noted.
const MAX_NAME_BYTES: usize = 1024;
/// Further counters and gauges of one call are not noted.
const MAX_OF_A_KIND: usize = 64;

/// What a record does not keep unless it was read, or cannot keep at all.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema, derive_more::Display,
)]
#[serde(rename_all = "snake_case")]
#[display(rename_all = "snake_case")]
pub enum Input {
    Sessions,
    PrefillRate,
    PrefillWaitMs,
    ResidentSessions,
    ResidentTokens,
    KvCapacity,
    LeavingTokens,
    UnheardTokens,
    Running,
    Waiting,
    KvUsage,
    External,
    YieldingTokens,
    PenaltyMs,
    Adapters,
    Tokens,
    Text,
    InferredSession,
    OutputLimit,
    Waiters,
}

impl Input {
    pub const ALL: [Self; 20] = [
        Self::Sessions,
        Self::PrefillRate,
        Self::PrefillWaitMs,
        Self::ResidentSessions,
        Self::ResidentTokens,
        Self::KvCapacity,
        Self::LeavingTokens,
        Self::UnheardTokens,
        Self::Running,
        Self::Waiting,
        Self::KvUsage,
        Self::External,
        Self::YieldingTokens,
        Self::PenaltyMs,
        Self::Adapters,
        Self::Tokens,
        Self::Text,
        Self::InferredSession,
        Self::OutputLimit,
        Self::Waiters,
    ];
    /// The gateway's own figures for each worker.
    pub const LOADS: Inputs = Inputs(Self::UnheardTokens.bit() - 1);
    /// All that have a number for each worker.
    pub const FIGURES: Inputs = Inputs(Self::Adapters.bit() - 1);

    pub const GAUGES: [Self; 4] = [Self::Running, Self::Waiting, Self::KvUsage, Self::External];

    const fn bit(self) -> u32 {
        1 << self as u32
    }

    pub fn of_gauge(gauge: Gauge) -> Self {
        Self::GAUGES[gauge as usize]
    }
}

#[derive(Clone, Copy, Debug, Default, derive_more::BitOr, derive_more::BitAnd)]
pub struct Inputs(u32);

impl Inputs {
    pub fn add(&mut self, input: Input) {
        self.0 |= input.bit();
    }

    pub fn has(self, input: Input) -> bool {
        self.0 & input.bit() != 0
    }

    pub fn iter(self) -> impl Iterator<Item = Input> + Clone {
        Input::ALL.into_iter().filter(move |input| self.has(*input))
    }
}

/// What a policy asks for by a name, or whose value a client has chosen.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema, derive_more::Display)]
#[serde(rename_all = "snake_case")]
#[display(rename_all = "snake_case")]
pub enum Named {
    Header,
    Field,
    Label,
    Session,
    Tenant,
    /// Whether the tenant may use a model.
    Model,
}

#[derive(Clone, Debug, Default)]
pub struct Reads {
    pub asked: Inputs,
    /// The inputs that were asked for and had any value.
    pub found: Inputs,
    /// The state of the rule's random numbers at the start of the call.
    pub seed: u64,
    pub output_limit: Option<f32>,
    pub counters: Vec<(Counter, Recorded)>,
    /// The operator's engine metrics by their names, each with the ids and values of the workers that had one.
    pub gauges: Vec<(String, Vec<(u64, f64)>)>,
    /// For each name a byte for its kind and its presence, the name, and a zero.
    names: String,
}

impl Reads {
    pub fn note(&mut self, input: Input, is_found: bool) {
        self.asked.add(input);
        if is_found {
            self.found.add(input);
        }
    }

    pub fn note_name(&mut self, kind: Named, name: &str, is_found: bool) {
        let is_new = self.names().all(|(its_kind, its_name, _)| (its_kind, its_name) != (kind, name));
        if is_new && self.names.len() + name.len() < MAX_NAME_BYTES && !name.contains('\0') {
            self.names.push(char::from(b'0' + kind as u8 * 2 + u8::from(is_found)));
            self.names.extend([name, "\0"]);
        }
    }

    /// The record of that counter, to be filled in. None if too many have been read to keep another.
    pub fn note_counter(&mut self, counter: Counter) -> Option<&mut Recorded> {
        let at = self.counters.iter().position(|(known, _)| known.is(&counter)).unwrap_or(self.counters.len());
        if at == self.counters.len() && at < MAX_OF_A_KIND {
            let row = Recorded { name: counter.name.clone(), window_ms: counter.window_ms, total: None, wait_ms: None };
            self.counters.push((counter, row));
        }
        self.counters.get_mut(at).map(|(_, row)| row)
    }

    pub fn note_gauge(&mut self, name: &str, values: impl Iterator<Item = (u64, f64)>) {
        if self.gauges.len() < MAX_OF_A_KIND && self.gauges.iter().all(|(known, _)| known != name) {
            self.gauges.push((name.to_owned(), values.collect()));
        }
    }

    /// The names that were asked for, each with whether the request had it.
    pub fn names(&self) -> impl Iterator<Item = (Named, &str, bool)> {
        const KINDS: [Named; 6] =
            [Named::Header, Named::Field, Named::Label, Named::Session, Named::Tenant, Named::Model];
        self.names.split_terminator('\0').map(|entry| {
            let tag = usize::from(entry.as_bytes()[0] - b'0');
            (KINDS[tag / 2], &entry[1..], tag % 2 == 1)
        })
    }

    /// Whether the rule has read the prompt, or another value that a client has chosen.
    pub fn has_client_values(&self) -> bool {
        let is_clients = |kind| matches!(kind, Named::Header | Named::Field | Named::Session);
        self.asked.has(Input::Text) || self.asked.has(Input::Tokens) || self.names().any(|(kind, ..)| is_clients(kind))
    }

    /// Adds what the next in a chain has read.
    pub fn merge(&mut self, mut next: Self) {
        self.asked = self.asked | next.asked;
        self.found = self.found | next.found;
        self.seed = next.seed;
        self.output_limit = self.output_limit.or(next.output_limit);
        self.counters.append(&mut next.counters);
        for (name, values) in next.gauges.drain(..) {
            self.note_gauge(&name, values.into_iter());
        }
        if self.names.is_empty() {
            self.names = next.names;
        } else {
            for (kind, name, is_found) in next.names() {
                self.note_name(kind, name, is_found);
            }
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        let gauges: usize = self.gauges.iter().map(|(_, values)| 128 + size_of_val(&values[..])).sum();
        self.names.capacity() + self.counters.len() * 256 + gauges
    }
}
