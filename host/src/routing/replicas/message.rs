//! The bytes that replicas exchange: hashes and counts, little-endian.
//!
//! A message is the sender's id, whether its loads are whole, the loads, and then records of news. A record starts
//! with its kind and length, so during a rollout an older replica skips a kind that it does not know.

use std::borrow::Cow;

use bytes::{Buf, BufMut, TryGetError};

use crate::cache::SessionKey;

const PLACED: u8 = 1;
const SESSION_FINISHED: u8 = 2;
const FLUSHED: u8 = 3;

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
pub struct Portion {
    pub in_flight: u16,
    pub prefill_tokens: u32,
    pub active_tokens: u32,
}

#[derive(Debug, PartialEq)]
pub struct Standing {
    pub worker: u64,
    pub portion: Portion,
    /// How long ago the worker began on its present prefill, for all that the sender knows.
    pub prefilling_ms: f32,
}

#[derive(Debug, PartialEq)]
pub enum News<'a> {
    Placed { worker: u64, uncached: u32, session: Option<SessionKey>, hashes: Cow<'a, [u64]> },
    SessionFinished(u64),
    Flushed { worker: u64 },
}

#[derive(Debug, PartialEq)]
pub struct Message {
    pub replica: u64,
    /// Then a worker that is left out has none of this replica's load. Otherwise it has what it had.
    pub is_whole: bool,
    pub loads: Vec<Standing>,
    pub news: Vec<News<'static>>,
}

/// A message to which records can be appended.
pub fn start(replica: u64, is_whole: bool, loads: &[Standing]) -> Vec<u8> {
    let mut out = Vec::new();
    out.put_u64_le(replica);
    out.put_u8(is_whole.into());
    out.put_u32_le(loads.len() as u32);
    for Standing { worker, portion, prefilling_ms } in loads {
        out.put_u64_le(*worker);
        out.put_u16_le(portion.in_flight);
        out.put_u32_le(portion.prefill_tokens);
        out.put_u32_le(portion.active_tokens);
        out.put_f32_le(*prefilling_ms);
    }
    out
}

impl News<'_> {
    pub fn encode(&self) -> Vec<u8> {
        let record = |kind, length: usize| {
            let mut out = Vec::with_capacity(5 + length);
            out.put_u8(kind);
            out.put_u32_le(length as u32);
            out
        };
        let of_one = |kind, id: &u64| [record(kind, 8), id.to_le_bytes().into()].concat();
        match self {
            Self::Placed { worker, uncached, session, hashes } => {
                let mut out = record(PLACED, 13 + 8 * (hashes.len() + 2 * usize::from(session.is_some())));
                out.put_u64_le(*worker);
                out.put_u32_le(*uncached);
                out.put_u8(session.is_some().into());
                let session = session.iter().flat_map(|key| [key.session, key.scope]);
                session.chain(hashes.iter().copied()).for_each(|hash| out.put_u64_le(hash));
                out
            }
            Self::SessionFinished(session) => of_one(SESSION_FINISHED, session),
            Self::Flushed { worker } => of_one(FLUSHED, worker),
        }
    }

    fn decode(kind: u8, mut bytes: &[u8]) -> Result<Option<News<'static>>, Malformed> {
        Ok(Some(match kind {
            PLACED => News::Placed {
                worker: bytes.try_get_u64_le()?,
                uncached: bytes.try_get_u32_le()?,
                session: match bytes.try_get_u8()? {
                    0 => None,
                    _ => Some(SessionKey { session: bytes.try_get_u64_le()?, scope: bytes.try_get_u64_le()? }),
                },
                hashes: bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect(),
            },
            SESSION_FINISHED => News::SessionFinished(bytes.try_get_u64_le()?),
            FLUSHED => News::Flushed { worker: bytes.try_get_u64_le()? },
            _ => return Ok(None),
        }))
    }
}

impl Message {
    pub fn decode(mut bytes: &[u8]) -> Result<Self, Malformed> {
        let (replica, is_whole) = (bytes.try_get_u64_le()?, bytes.try_get_u8()? != 0);
        let (mut loads, mut news) = (Vec::new(), Vec::new());
        for _ in 0..bytes.try_get_u32_le()? {
            loads.push(Standing {
                worker: bytes.try_get_u64_le()?,
                portion: Portion {
                    in_flight: bytes.try_get_u16_le()?,
                    prefill_tokens: bytes.try_get_u32_le()?,
                    active_tokens: bytes.try_get_u32_le()?,
                },
                prefilling_ms: bytes.try_get_f32_le()?.max(0.0),
            });
        }
        while let Ok(kind) = bytes.try_get_u8() {
            let length = bytes.try_get_u32_le()? as usize;
            news.extend(News::decode(kind, bytes.split_off(..length).ok_or(Malformed)?)?);
        }
        Ok(Self { replica, is_whole, loads, news })
    }
}
