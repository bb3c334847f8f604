//! The bytes that replicas exchange: hashes and counts, little-endian.
//!
//! A message is the sender's id, whether its loads are whole, the loads, and then records of events. A record starts
//! with its kind and length, so during a rollout an older replica skips a kind that it does not know.

use std::borrow::Cow;

use bytes::{Buf, BufMut, TryGetError};

use crate::counters::Slice;
use crate::request::tenant_loads::{TenantLoad, TenantState};
use crate::request::turn::{Ending, Holder, Mark, Turn};
use crate::request::waiting::Abort;
use crate::sessions::SessionKey;
use crate::types::{Millis, Tokens};

const PLACED: u8 = 1;
const SESSION_FINISHED: u8 = 2;
const FLUSHED: u8 = 3;
const RETRACTED: u8 = 4;
const TENANT: u8 = 5;
const TURN_BEGAN: u8 = 6;
const TURN_ENDED: u8 = 7;
const STORED: u8 = 9;
const STORED_WANTED: u8 = 10;
const CLAIMS: u8 = 11;
/// Says whose session the next record is about. Those records end in a list, so they cannot grow.
const HOLDER: u8 = 12;
const STAYS: u8 = 13;
const PLACE_KEPT: u8 = 14;
const LENDS: u8 = 15;
const COUNTED: u8 = 16;
const ABORTED: u8 = 17;
/// More than the longest prompt has.
const MAX_MARKS: usize = 128;
/// A million tokens. Of a longer prompt only the start is told.
const MAX_HASHES: usize = 65_536;

#[derive(Debug, thiserror::Error)]
#[error("the message is cut short, or is not a replica's")]
pub struct Malformed;

impl From<TryGetError> for Malformed {
    fn from(_: TryGetError) -> Self {
        Self
    }
}

/// The part of a worker's load that one replica has put there.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ReplicaLoad {
    pub in_flight: u16,
    pub prefill_tokens: u32,
    pub active_tokens: u32,
}

#[derive(Debug, PartialEq)]
pub struct WorkerLoad {
    pub worker: u64,
    pub load: ReplicaLoad,
    /// How long ago the worker began on its present prefill, for all that the sender knows.
    pub prefilling_ms: f32,
}

/// Where a thing is that an engine keeps for a client.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StoredEntry {
    /// A digest of its kind and its id.
    pub name: u128,
    /// A digest of its tenant's name, or 0 if no tenants were configured.
    pub owner: u64,
    /// The worker's id. None once the thing has been closed.
    pub worker: Option<u64>,
    /// Unix time in milliseconds. Of two entries for one name, the later holds, in whatever order they arrive.
    pub noted_ms: u64,
    /// The engines could not tell all this again.
    pub must_outlast_restart: bool,
}

#[derive(Debug, PartialEq)]
pub enum ReplicaEvent<'a> {
    Placed {
        worker: u64,
        uncached: u32,
        session: Option<SessionKey>,
        hashes: Cow<'a, [u64]>,
    },
    /// The worker refused or failed a placement. It had the first `kept` blocks before.
    Retracted {
        worker: u64,
        kept: u32,
        session: Option<SessionKey>,
        hashes: Cow<'a, [u64]>,
    },
    SessionFinished(u64),
    /// A total, as a worker's load is, and likewise told again with each whole message.
    Tenant(u64, TenantState),
    /// For the sender itself: the tenants' totals so far include its claims up to this one.
    Claims(u64),
    /// A resident session that pauses keeps its room for that much longer.
    Stays {
        session: u64,
        time: Millis,
    },
    /// Once its stay is over, a resident session lends its room to other tenants, up to that long from now.
    Lends {
        session: u64,
        time: Millis,
    },
    /// The client of a request that had waited that long has left.
    PlaceKept {
        fingerprint: u64,
        waited: Millis,
    },
    Flushed {
        worker: u64,
    },
    TurnBegan {
        ticket: u64,
        worker: u64,
        turn: Cow<'a, Turn>,
    },
    TurnEnded {
        ticket: u64,
        ending: Ending,
    },
    Stored(StoredEntry),
    /// The sender does not know this name.
    StoredWanted(u128),
    Counted(Slice),
    Aborted(Abort),
}

#[derive(Debug, PartialEq)]
pub struct Message {
    pub replica: u64,
    /// Then a worker that is left out has none of this replica's load. Otherwise it has what it had.
    pub is_whole: bool,
    pub loads: Vec<WorkerLoad>,
    pub events: Vec<ReplicaEvent<'static>>,
}

impl ReplicaEvent<'_> {
    pub fn encode(&self) -> Vec<u8> {
        let holder = match self {
            Self::TurnBegan { turn, .. } => Some((turn.holder, turn.kind)),
            Self::Placed { session: Some(key), .. } if key.tenant != 0 => {
                Some((Holder { tenant: key.tenant, ..Holder::default() }, 0))
            }
            _ => None,
        };
        let record = |kind, length: usize| {
            let mut out = Vec::with_capacity(32 + length);
            if let Some((holder, session_kind)) = holder {
                out.put_u8(HOLDER);
                out.put_u32_le(21);
                out.put_u64_le(holder.tenant);
                out.put_i8(holder.priority);
                out.put_f32_le(holder.weight);
                out.put_u64_le(session_kind);
            }
            out.put_u8(kind);
            out.put_u32_le(length as u32);
            out
        };
        let with_time = |kind, id: &u64, time: &Millis| {
            [&record(kind, 12)[..], &id.to_le_bytes(), &(time.0 as f32).to_le_bytes()].concat()
        };
        let of_one = |kind, id: &u64| [record(kind, 8), id.to_le_bytes().into()].concat();
        match self {
            Self::Placed { worker, uncached: count, session, hashes }
            | Self::Retracted { worker, kept: count, session, hashes } => {
                let kind = if matches!(self, Self::Placed { .. }) { PLACED } else { RETRACTED };
                let hashes = &hashes[..hashes.len().min(MAX_HASHES)];
                let mut out = record(kind, 13 + 8 * (hashes.len() + 2 * usize::from(session.is_some())));
                out.put_u64_le(*worker);
                out.put_u32_le(*count);
                out.put_u8(session.is_some().into());
                let session = session.iter().flat_map(|key| [key.session, key.scope]);
                session.chain(hashes.iter().copied()).for_each(|hash| out.put_u64_le(hash));
                out
            }
            Self::Tenant(id, TenantState { load, number }) => {
                let numbers = [*id, load.in_flight, load.active_tokens.0, *number];
                [record(TENANT, 32), numbers.map(u64::to_le_bytes).concat()].concat()
            }
            Self::Claims(last) => of_one(CLAIMS, last),
            Self::Stays { session, time } => with_time(STAYS, session, time),
            Self::Lends { session, time } => with_time(LENDS, session, time),
            Self::PlaceKept { fingerprint, waited } => with_time(PLACE_KEPT, fingerprint, waited),
            Self::SessionFinished(session) => of_one(SESSION_FINISHED, session),
            Self::Flushed { worker } => of_one(FLUSHED, worker),
            Self::Stored(entry) => {
                let mut out = record(STORED, 41);
                out.put_u128_le(entry.name);
                out.put_u64_le(entry.owner);
                out.put_u64_le(entry.worker.unwrap_or(0));
                out.put_u64_le(entry.noted_ms);
                out.put_u8(entry.must_outlast_restart.into());
                out
            }
            Self::StoredWanted(name) => [record(STORED_WANTED, 16), name.to_le_bytes().into()].concat(),
            Self::Counted(slice) => [record(COUNTED, Slice::BYTES), slice.to_bytes()].concat(),
            Self::Aborted(Abort { names, model, tenant }) => {
                let mut out = record(ABORTED, 18 + 8 * names.len());
                for limit in [model, tenant] {
                    out.put_u8(limit.is_some().into());
                    out.put_u64_le(limit.unwrap_or(0));
                }
                names.iter().for_each(|name| out.put_u64_le(*name));
                out
            }
            Self::TurnBegan { ticket, worker, turn } => {
                let mut out = record(TURN_BEGAN, 72 + 12 * turn.marks.len());
                [*ticket, *worker, turn.session, turn.model]
                    .iter()
                    .chain(&turn.anchors)
                    .for_each(|it| out.put_u64_le(*it));
                [turn.tokens, turn.length, turn.kept].into_iter().for_each(|count| out.put_u32_le(count));
                out.put_f32_le(turn.pause.map_or(-1.0, |pause| pause.0 as f32));
                for mark in &turn.marks {
                    out.put_u64_le(mark.hash);
                    out.put_u32_le(mark.tokens);
                }
                out
            }
            Self::TurnEnded { ticket, ending } => {
                let mut out = record(TURN_ENDED, 18);
                out.put_u64_le(*ticket);
                out.extend([ending.was_refused, ending.is_last].map(u8::from));
                out.put_u32_le(ending.tokens.unwrap_or(0));
                out.put_f32_le(ending.cached_share.unwrap_or(-1.0));
                out
            }
        }
    }

    /// `before` is the record before it, if that was a [`HOLDER`].
    fn decode(kind: u8, mut bytes: &[u8], before: Option<&[u8]>) -> Result<Option<ReplicaEvent<'static>>, Malformed> {
        let (holder, session_kind) = before.map(decode_holder).transpose()?.unwrap_or_default();
        Ok(Some(match kind {
            PLACED | RETRACTED => {
                let (worker, count) = (bytes.try_get_u64_le()?, bytes.try_get_u32_le()?);
                let session = match bytes.try_get_u8()? {
                    0 => None,
                    _ => Some(SessionKey {
                        session: bytes.try_get_u64_le()?,
                        scope: bytes.try_get_u64_le()?,
                        tenant: holder.tenant,
                    }),
                };
                let hashes = bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
                match kind {
                    PLACED => ReplicaEvent::Placed { worker, uncached: count, session, hashes },
                    _ => ReplicaEvent::Retracted { worker, kept: count, session, hashes },
                }
            }
            TENANT => {
                // Sums of them must not overflow, whatever a message says.
                let (id, mut count) =
                    (bytes.try_get_u64_le()?, || bytes.try_get_u64_le().map(|count| count.min(1 << 48)));
                let load = TenantLoad { in_flight: count()?, active_tokens: Tokens(count()?) };
                // During a rollout, an older replica sends no number.
                ReplicaEvent::Tenant(id, TenantState { load, number: count().unwrap_or(0) })
            }
            CLAIMS => ReplicaEvent::Claims(bytes.try_get_u64_le()?),
            STAYS => ReplicaEvent::Stays { session: bytes.try_get_u64_le()?, time: decode_time(bytes)? },
            LENDS => ReplicaEvent::Lends { session: bytes.try_get_u64_le()?, time: decode_time(bytes)? },
            PLACE_KEPT => ReplicaEvent::PlaceKept { fingerprint: bytes.try_get_u64_le()?, waited: decode_time(bytes)? },
            SESSION_FINISHED => ReplicaEvent::SessionFinished(bytes.try_get_u64_le()?),
            FLUSHED => ReplicaEvent::Flushed { worker: bytes.try_get_u64_le()? },
            STORED => ReplicaEvent::Stored(StoredEntry {
                name: bytes.try_get_u128_le()?,
                owner: bytes.try_get_u64_le()?,
                worker: Some(bytes.try_get_u64_le()?).filter(|worker| *worker != 0),
                noted_ms: bytes.try_get_u64_le()?,
                must_outlast_restart: bytes.try_get_u8()? != 0,
            }),
            STORED_WANTED => ReplicaEvent::StoredWanted(bytes.try_get_u128_le()?),
            COUNTED => ReplicaEvent::Counted(Slice::from_bytes(bytes).ok_or(Malformed)?),
            ABORTED => {
                let mut limit = || Ok::<_, Malformed>((bytes.try_get_u8()? != 0).then_some(bytes.try_get_u64_le()?));
                let (model, tenant) = (limit()?, limit()?);
                let names = bytes.as_chunks().0.iter().map(|name| u64::from_le_bytes(*name)).collect();
                ReplicaEvent::Aborted(Abort { names, model, tenant })
            }
            TURN_BEGAN => ReplicaEvent::TurnBegan {
                ticket: bytes.try_get_u64_le()?,
                worker: bytes.try_get_u64_le()?,
                turn: Cow::Owned(Turn { holder, kind: session_kind, ..decode_turn(bytes)? }),
            },
            TURN_ENDED => ReplicaEvent::TurnEnded {
                ticket: bytes.try_get_u64_le()?,
                ending: Ending {
                    was_refused: bytes.try_get_u8()? != 0,
                    is_last: bytes.try_get_u8()? != 0,
                    tokens: Some(bytes.try_get_u32_le()?).filter(|tokens| *tokens > 0),
                    cached_share: Some(bytes.try_get_f32_le()?).filter(|share| *share >= 0.0),
                },
            },
            _ => return Ok(None),
        }))
    }
}

fn decode_time(mut bytes: &[u8]) -> Result<Millis, Malformed> {
    let ms = bytes.try_get_f32_le()?;
    (0.0..=f32::MAX).contains(&ms).then_some(Millis(ms.into())).ok_or(Malformed)
}

fn decode_holder(mut bytes: &[u8]) -> Result<(Holder, u64), Malformed> {
    let (tenant, priority) = (bytes.try_get_u64_le()?, bytes.try_get_i8()?);
    let weight = Some(bytes.try_get_f32_le()?).filter(|weight| weight.is_normal() && *weight > 0.0).ok_or(Malformed)?;
    Ok((Holder { tenant, priority, weight }, bytes.try_get_u64_le()?))
}

fn decode_turn(mut bytes: &[u8]) -> Result<Turn, Malformed> {
    let turn = Turn {
        session: bytes.try_get_u64_le()?,
        model: bytes.try_get_u64_le()?,
        anchors: [bytes.try_get_u64_le()?, bytes.try_get_u64_le()?, bytes.try_get_u64_le()?],
        tokens: bytes.try_get_u32_le()?,
        length: bytes.try_get_u32_le()?,
        kept: bytes.try_get_u32_le()?,
        pause: Some(bytes.try_get_f32_le()?).filter(|ms| *ms >= 0.0).map(|ms| Millis(ms.into())),
        ..Turn::default()
    };
    let mark = |mut bytes: &[u8]| Mark { hash: bytes.get_u64_le(), tokens: bytes.get_u32_le() };
    Ok(Turn { marks: bytes.chunks_exact(12).take(MAX_MARKS).map(mark).collect(), ..turn })
}

impl Message {
    /// A message to which records can be appended.
    pub fn start(replica: u64, is_whole: bool, loads: &[WorkerLoad]) -> Vec<u8> {
        let mut out = Vec::new();
        out.put_u64_le(replica);
        out.put_u8(is_whole.into());
        out.put_u32_le(loads.len() as u32);
        for WorkerLoad { worker, load, prefilling_ms } in loads {
            out.put_u64_le(*worker);
            out.put_u16_le(load.in_flight);
            out.put_u32_le(load.prefill_tokens);
            out.put_u32_le(load.active_tokens);
            out.put_f32_le(*prefilling_ms);
        }
        out
    }

    pub fn decode(mut bytes: &[u8]) -> Result<Self, Malformed> {
        let (replica, is_whole) = (bytes.try_get_u64_le()?, bytes.try_get_u8()? != 0);
        let (mut loads, mut events) = (Vec::new(), Vec::new());
        for _ in 0..bytes.try_get_u32_le()? {
            loads.push(WorkerLoad {
                worker: bytes.try_get_u64_le()?,
                load: ReplicaLoad {
                    in_flight: bytes.try_get_u16_le()?,
                    prefill_tokens: bytes.try_get_u32_le()?,
                    active_tokens: bytes.try_get_u32_le()?,
                },
                prefilling_ms: bytes.try_get_f32_le()?.max(0.0),
            });
        }
        let mut holder = None;
        while let Ok(kind) = bytes.try_get_u8() {
            let length = bytes.try_get_u32_le()? as usize;
            let record = bytes.split_off(..length).ok_or(Malformed)?;
            events.extend(ReplicaEvent::decode(kind, record, holder)?);
            holder = (kind == HOLDER).then_some(record);
        }
        Ok(Self { replica, is_whole, loads, events })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::counters::SliceKey;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(8), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_message_reads_back_around_unknown_events_and_no_part_of_one_panics(
            ids: [u64; 3], hashes: Vec<u64>, has_session: bool, in_flight: u16, cut: prop::sample::Index, noise: Vec<u8>,
        ) {
            let session = has_session.then_some(SessionKey { session: ids[1], scope: ids[2], tenant: 0 });
            let holder = Holder { tenant: ids[0], priority: -3, weight: 0.5 };
            let marks = hashes.iter().map(|&hash| Mark { hash, tokens: 5 }).collect();
            let turn = Turn { holder, kind: ids[1], anchors: ids, marks, pause: has_session.then_some(Millis(2.0)), kept: 3, ..Turn::default() };
            let events = vec![
                ReplicaEvent::Placed { worker: ids[0], uncached: 9, session: session.map(|key| SessionKey { tenant: ids[0], ..key }), hashes: hashes.clone().into() },
                ReplicaEvent::Retracted { worker: ids[0], kept: 2, session, hashes: hashes.into() },
                ReplicaEvent::SessionFinished(ids[1]),
                ReplicaEvent::Tenant(ids[0], TenantState { load: TenantLoad { in_flight: 3, active_tokens: Tokens(9) }, number: 4 }),
                ReplicaEvent::Claims(ids[1]),
                ReplicaEvent::Stays { session: ids[0], time: Millis(2.5) },
                ReplicaEvent::Lends { session: ids[0], time: Millis(0.5) },
                ReplicaEvent::PlaceKept { fingerprint: ids[2], waited: Millis(8.0) },
                ReplicaEvent::Flushed { worker: ids[2] },
                ReplicaEvent::Stored(StoredEntry {
                    name: ids[0].into(), owner: ids[1], worker: has_session.then_some(7), noted_ms: ids[2], must_outlast_restart: true,
                }),
                ReplicaEvent::StoredWanted(ids[2].into()),
                ReplicaEvent::Aborted(Abort { names: ids.to_vec(), model: has_session.then_some(ids[0]), tenant: Some(0) }),
                ReplicaEvent::Counted(Slice { key: SliceKey { expires_ms: ids[0], counter: ids[1].into(), run: ids[2] }, added: 2.5, returned: 1.0 }),
                ReplicaEvent::TurnBegan { ticket: ids[0], worker: ids[1], turn: Cow::Owned(turn) },
                ReplicaEvent::TurnEnded { ticket: ids[2], ending: Ending { tokens: Some(7), is_last: has_session, ..Ending::default() } },
            ];
            let load = ReplicaLoad { in_flight, prefill_tokens: 1, active_tokens: 2 };
            let loads = vec![WorkerLoad { worker: ids[1], load, prefilling_ms: 2.5 }];
            let mut bytes = Message::start(ids[0], true, &loads);
            bytes.extend([200, 1, 0, 0, 0, 0]);
            bytes.extend(events.iter().flat_map(ReplicaEvent::encode));
            prop_assert_eq!(Message::decode(&bytes).unwrap(), Message { replica: ids[0], is_whole: true, loads, events });
            bytes.truncate(cut.index(bytes.len()));
            bytes.extend(noise);
            _ = Message::decode(&bytes);
        }
    }
}
