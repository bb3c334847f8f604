//! The bytes that replicas exchange: hashes and counts, little-endian.
//!
//! A message is the sender's id, whether its loads are whole, the loads, and then records of events. A record starts
//! with its kind and length, so during a rollout an older replica skips a kind that it does not know.
//!
//! A worker's load takes 22 bytes. A placement takes 18 bytes plus 8 for each block. A session adds 16 to that, and the
//! session's tenant 26.

use std::borrow::Cow;

use bytes::{Buf, BufMut, TryGetError};

use crate::counters::Slice;
use crate::request::tenant_loads::{TenantLoad, TenantState};
use crate::request::turn::{Anchors, Ending, Holder, Mark, Turn};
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

/// A record's kind and length.
const HEADER_BYTES: usize = 5;
const HOLDER_BYTES: usize = 21;
/// More marks than the longest prompt has.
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
    /// The engines could not tell this entry again after a restart of the gateway.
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
    /// The worker refused or failed a placement. The worker had the first `kept` blocks before.
    Retracted {
        worker: u64,
        kept: u32,
        session: Option<SessionKey>,
        hashes: Cow<'a, [u64]>,
    },
    SessionFinished(u64),
    /// A tenant's totals. Like a worker's load, they are told again with each whole message.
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
    /// If true, a worker that is left out has none of this replica's load. Otherwise it keeps what it had.
    pub is_whole: bool,
    pub loads: Vec<WorkerLoad>,
    pub events: Vec<ReplicaEvent<'static>>,
}

/// Starts a record whose body will have `length` bytes.
fn record(kind: u8, length: usize) -> Vec<u8> {
    record_after(None, kind, length)
}

/// Whose session a record is about. It is sent as a [`HOLDER`] record before that one.
#[derive(Default)]
struct SessionHolder {
    holder: Holder,
    /// See [`Turn::kind`].
    kind: u64,
}

/// [`record`], with the record of the session's holder before it if there is one.
fn record_after(session: Option<SessionHolder>, kind: u8, length: usize) -> Vec<u8> {
    let mut out = Vec::with_capacity(2 * HEADER_BYTES + HOLDER_BYTES + length);
    if let Some(SessionHolder { holder, kind }) = session {
        out.put_u8(HOLDER);
        out.put_u32_le(HOLDER_BYTES as u32);
        out.put_u64_le(holder.tenant);
        out.put_i8(holder.priority);
        out.put_f32_le(holder.weight);
        out.put_u64_le(kind);
    }
    out.put_u8(kind);
    out.put_u32_le(length as u32);
    out
}

fn encode_id(kind: u8, id: u64) -> Vec<u8> {
    let mut out = record(kind, 8);
    out.put_u64_le(id);
    out
}

fn encode_id_and_time(kind: u8, id: u64, time: Millis) -> Vec<u8> {
    let mut out = record(kind, 12);
    out.put_u64_le(id);
    out.put_f32_le(time.0 as f32);
    out
}

/// For [`PLACED`] and [`RETRACTED`], which differ in what `count` means.
fn encode_placement(kind: u8, worker: u64, count: u32, session: Option<SessionKey>, hashes: &[u64]) -> Vec<u8> {
    let holder = match session {
        Some(key) if kind == PLACED && key.tenant != 0 => {
            Some(SessionHolder { holder: Holder { tenant: key.tenant, ..Holder::default() }, kind: 0 })
        }
        _ => None,
    };
    let hashes = &hashes[..hashes.len().min(MAX_HASHES)];
    let session_bytes = if session.is_some() { 16 } else { 0 };

    let mut out = record_after(holder, kind, 13 + session_bytes + 8 * hashes.len());
    out.put_u64_le(worker);
    out.put_u32_le(count);
    out.put_u8(session.is_some().into());
    if let Some(key) = session {
        out.put_u64_le(key.session);
        out.put_u64_le(key.scope);
    }
    for &hash in hashes {
        out.put_u64_le(hash);
    }
    out
}

fn encode_turn(ticket: u64, worker: u64, turn: &Turn) -> Vec<u8> {
    let holder = SessionHolder { holder: turn.holder, kind: turn.kind };
    let mut out = record_after(Some(holder), TURN_BEGAN, 72 + 12 * turn.marks.len());
    out.put_u64_le(ticket);
    out.put_u64_le(worker);
    out.put_u64_le(turn.session);
    out.put_u64_le(turn.model);
    for anchor in turn.anchors.all() {
        out.put_u64_le(anchor);
    }
    out.put_u32_le(turn.tokens);
    out.put_u32_le(turn.length);
    out.put_u32_le(turn.kept);
    out.put_f32_le(turn.pause.map_or(-1.0, |pause| pause.0 as f32));
    for mark in &turn.marks {
        out.put_u64_le(mark.hash);
        out.put_u32_le(mark.tokens);
    }
    out
}

impl ReplicaEvent<'_> {
    pub fn encode(&self) -> Vec<u8> {
        match self {
            Self::Placed { worker, uncached, session, hashes } => {
                encode_placement(PLACED, *worker, *uncached, *session, hashes)
            }
            Self::Retracted { worker, kept, session, hashes } => {
                encode_placement(RETRACTED, *worker, *kept, *session, hashes)
            }
            Self::Tenant(id, TenantState { load, number }) => {
                let mut out = record(TENANT, 32);
                out.put_u64_le(*id);
                out.put_u64_le(load.in_flight);
                out.put_u64_le(load.active_tokens.0);
                out.put_u64_le(*number);
                out
            }
            Self::Claims(last) => encode_id(CLAIMS, *last),
            Self::Stays { session, time } => encode_id_and_time(STAYS, *session, *time),
            Self::Lends { session, time } => encode_id_and_time(LENDS, *session, *time),
            Self::PlaceKept { fingerprint, waited } => encode_id_and_time(PLACE_KEPT, *fingerprint, *waited),
            Self::SessionFinished(session) => encode_id(SESSION_FINISHED, *session),
            Self::Flushed { worker } => encode_id(FLUSHED, *worker),
            Self::Stored(entry) => {
                let mut out = record(STORED, 41);
                out.put_u128_le(entry.name);
                out.put_u64_le(entry.owner);
                out.put_u64_le(entry.worker.unwrap_or(0));
                out.put_u64_le(entry.noted_ms);
                out.put_u8(entry.must_outlast_restart.into());
                out
            }
            Self::StoredWanted(name) => {
                let mut out = record(STORED_WANTED, 16);
                out.put_u128_le(*name);
                out
            }
            Self::Counted(slice) => {
                let mut out = record(COUNTED, Slice::BYTES);
                out.extend(slice.to_bytes());
                out
            }
            Self::Aborted(Abort { names, model, tenant }) => {
                let mut out = record(ABORTED, 18 + 8 * names.len());
                for id in [model, tenant] {
                    out.put_u8(id.is_some().into());
                    out.put_u64_le(id.unwrap_or(0));
                }
                for &name in names {
                    out.put_u64_le(name);
                }
                out
            }
            Self::TurnBegan { ticket, worker, turn } => encode_turn(*ticket, *worker, turn),
            Self::TurnEnded { ticket, ending } => {
                let mut out = record(TURN_ENDED, 18);
                out.put_u64_le(*ticket);
                out.put_u8(ending.was_refused.into());
                out.put_u8(ending.is_last.into());
                out.put_u32_le(ending.tokens.unwrap_or(0));
                out.put_f32_le(ending.cached_share.unwrap_or(-1.0));
                out
            }
        }
    }

    /// Returns None for an unknown kind. `before` is the record before this one, if that was a [`HOLDER`].
    fn decode(kind: u8, mut bytes: &[u8], before: Option<&[u8]>) -> Result<Option<ReplicaEvent<'static>>, Malformed> {
        let SessionHolder { holder, kind: session_kind } = before.map(decode_holder).transpose()?.unwrap_or_default();
        Ok(Some(match kind {
            PLACED | RETRACTED => {
                let worker = bytes.try_get_u64_le()?;
                let count = bytes.try_get_u32_le()?;
                let session = match bytes.try_get_u8()? {
                    0 => None,
                    _ => Some(SessionKey {
                        session: bytes.try_get_u64_le()?,
                        scope: bytes.try_get_u64_le()?,
                        tenant: holder.tenant,
                    }),
                };
                let hashes = decode_hashes(bytes).into();
                match kind {
                    PLACED => ReplicaEvent::Placed { worker, uncached: count, session, hashes },
                    _ => ReplicaEvent::Retracted { worker, kept: count, session, hashes },
                }
            }
            TENANT => {
                let id = bytes.try_get_u64_le()?;
                // Sums of these counts must not overflow, whatever a message says.
                let mut count = || bytes.try_get_u64_le().map(|count| count.min(1 << 48));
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
            ABORTED => ReplicaEvent::Aborted(Abort {
                model: decode_optional_id(&mut bytes)?,
                tenant: decode_optional_id(&mut bytes)?,
                names: decode_hashes(bytes),
            }),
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

/// Reads the rest of a record as a list.
fn decode_hashes(bytes: &[u8]) -> Vec<u64> {
    let (hashes, _) = bytes.as_chunks();
    hashes.iter().copied().map(u64::from_le_bytes).collect()
}

fn decode_optional_id(bytes: &mut &[u8]) -> Result<Option<u64>, Malformed> {
    let is_present = bytes.try_get_u8()? != 0;
    let id = bytes.try_get_u64_le()?;
    Ok(is_present.then_some(id))
}

fn decode_time(mut bytes: &[u8]) -> Result<Millis, Malformed> {
    let ms = bytes.try_get_f32_le()?;
    (0.0..=f32::MAX).contains(&ms).then_some(Millis(ms.into())).ok_or(Malformed)
}

fn decode_holder(mut bytes: &[u8]) -> Result<SessionHolder, Malformed> {
    let holder =
        Holder { tenant: bytes.try_get_u64_le()?, priority: bytes.try_get_i8()?, weight: bytes.try_get_f32_le()? };
    if !holder.weight.is_normal() || holder.weight <= 0.0 {
        return Err(Malformed);
    }
    Ok(SessionHolder { holder, kind: bytes.try_get_u64_le()? })
}

fn decode_turn(mut bytes: &[u8]) -> Result<Turn, Malformed> {
    let turn = Turn {
        session: bytes.try_get_u64_le()?,
        model: bytes.try_get_u64_le()?,
        anchors: Anchors { end: bytes.try_get_u64_le()?, fork: bytes.try_get_u64_le()?, name: bytes.try_get_u64_le()? },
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
        let replica = bytes.try_get_u64_le()?;
        let is_whole = bytes.try_get_u8()? != 0;

        let mut loads = Vec::new();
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

        let mut events = Vec::new();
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
            let anchors = Anchors { end: ids[0], fork: ids[1], name: ids[2] };
            let turn = Turn { holder, kind: ids[1], anchors, marks, pause: has_session.then_some(Millis(2.0)), kept: 3, ..Turn::default() };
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
