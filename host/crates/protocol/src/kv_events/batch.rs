//! Reads a batch of KV events in any of the encodings of vLLM and SGLang.
//!
//! Nothing here has `Debug`, and no error quotes its input: events hold prompts and salts.

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::msgpack::{Broken, Item, Reader};

/// The fields that we use. The first ten are in the order of a `BlockStored` that is sent as an array.
const NAMES: [&str; 12] = [
    "type",
    "block_hashes",
    "parent_block_hash",
    "token_ids",
    "block_size",
    "lora_id",
    "medium",
    "lora_name",
    "extra_keys",
    "group_idx",
    "metadata",
    "cache_salt",
];
const POSITIONAL: usize = 10;
/// Positions in [`NAMES`].
const MEDIUM: usize = 6;
const GROUP: usize = 9;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum BatchError {
    #[error(transparent)]
    Broken(#[from] Broken),
    #[error("it has no list of events")]
    NoEvents,
    #[error("an event has no usable `{0}`")]
    Field(&'static str),
}

pub struct Stored<'a> {
    pub hashes: Vec<u64>,
    pub parent: Option<u64>,
    /// The tokens of all the blocks. Offloading tiers may send none, and sliding windows more than their blocks hold.
    pub tokens: Vec<u32>,
    pub block_size: usize,
    /// Stands for the medium and the cache group.
    pub place: u64,
    pub adapter: &'a [u8],
    pub salt: &'a [u8],
    /// How many leading blocks depend on nothing else, such as an image, that a prompt's tokens do not show.
    pub plain: usize,
}

pub enum Event<'a> {
    Stored(Stored<'a>),
    Removed { hashes: Vec<u64>, place: u64 },
    Cleared,
}

#[derive(Default)]
pub struct Batch<'a> {
    /// Events of unknown types are left out.
    pub events: Vec<Event<'a>>,
    /// Why something was left out, if it was. The other events still count.
    pub flaw: Option<BatchError>,
}

impl<'a> Batch<'a> {
    pub fn parse(payload: &'a [u8]) -> Self {
        let mut batch = Self::default();
        if let Err(error) = batch.read(Reader(payload)) {
            return Self { events: Vec::new(), flaw: Some(error) };
        }
        batch
    }

    fn read(&mut self, whole: Reader<'a>) -> Result<(), BatchError> {
        let mut list = whole;
        match list.item()? {
            Item::Array(2..) => {
                // The timestamp comes before the events.
                list.value()?;
            }
            _ => list = whole.get("events").ok_or(BatchError::NoEvents)?,
        }
        let Item::Array(len) = list.item()? else { return Err(BatchError::NoEvents) };
        for _ in 0..len {
            match event(fields(&mut list)?) {
                Ok(event) => self.events.extend(event),
                Err(flaw) => self.flaw = Some(flaw),
            }
        }
        Ok(())
    }
}

type Fields<'a> = [Reader<'a>; NAMES.len()];

/// Takes the next event apart, in the order of [`NAMES`].
fn fields<'a>(list: &mut Reader<'a>) -> Result<Fields<'a>, Broken> {
    let mut fields = [Reader::NIL; NAMES.len()];
    match list.item()? {
        Item::Map(len) => {
            for _ in 0..len {
                let key = list.value()?.text();
                let value = list.value()?;
                if let Some(at) = NAMES.iter().position(|name| key == Some(name.as_bytes())) {
                    fields[at] = value;
                }
            }
        }
        Item::Array(len) => {
            for at in 0..len {
                let value = list.value()?;
                if let Some(field) = fields[..POSITIONAL].get_mut(at) {
                    *field = value;
                }
            }
            if fields[0].text() == Some(b"BlockRemoved") {
                // This event's medium and group come straight after its hashes.
                fields[MEDIUM] = fields[2];
                fields[GROUP] = fields[3];
            }
        }
        _ => {}
    }
    Ok(fields)
}

fn event(fields: Fields<'_>) -> Result<Option<Event<'_>>, BatchError> {
    let [kind, hashes, parent, tokens, size, lora_id, medium, lora_name, extra_keys, group, metadata, salt] = fields;
    let hashes = || list(hashes, |list| hash(list.item().ok()?)).ok_or(BatchError::Field("block_hashes"));
    let place = xxh3_64_with_seed(medium.text().unwrap_or(b"GPU"), group.int().unwrap_or(0));
    match kind.text().ok_or(BatchError::Field("type"))? {
        b"BlockStored" => {}
        b"BlockRemoved" => return Ok(Some(Event::Removed { hashes: hashes()?, place })),
        b"AllBlocksCleared" => return Ok(Some(Event::Cleared)),
        _ => return Ok(None),
    }

    // SGLang has a map with the salt where vLLM has the adapter's name.
    let salt = [Some(salt), lora_name.get("cache_salt"), metadata.get("cache_salt")];
    let mut stored = Stored {
        hashes: hashes()?,
        parent: match parent.peek() {
            Item::Nil => None,
            parent => Some(hash(parent).ok_or(BatchError::Field("parent_block_hash"))?),
        },
        tokens: list(tokens, token).ok_or(BatchError::Field("token_ids"))?,
        block_size: size.int().and_then(|size| u32::try_from(size).ok()).ok_or(BatchError::Field("block_size"))? as _,
        place,
        adapter: lora_name.text().unwrap_or_default(),
        salt: salt.into_iter().find_map(|salt| salt?.text()).unwrap_or_default(),
        plain: usize::MAX,
    };
    // Older engines give only an adapter's number, which no request names.
    if stored.adapter.is_empty() && lora_id.int().is_some_and(|id| id as i64 > 0) {
        stored.plain = 0;
    }
    stored.read_extra_keys(extra_keys);
    Ok(Some(Event::Stored(stored)))
}

impl<'a> Stored<'a> {
    /// Each block's keys are its adapter, its media, the salt if it is the first, and its embeddings.
    fn read_extra_keys(&mut self, blocks: Reader<'a>) {
        for (block, keys) in blocks.elements().enumerate() {
            for (at, key) in keys.elements().enumerate() {
                let mut tagged = key.elements().map(Reader::text);
                let salt = match (key.text(), tagged.next().flatten()) {
                    (Some(name), _) if at == 0 && name == self.adapter => continue,
                    (_, Some(b"lora")) => continue,
                    (_, Some(b"cache_salt")) => tagged.next().flatten(),
                    (text, _) => text,
                };
                let is_prompt_start = block == 0 && self.parent.is_none();
                match salt {
                    Some(salt) if is_prompt_start && (self.salt.is_empty() || self.salt == salt) => self.salt = salt,
                    _ => self.plain = self.plain.min(block),
                }
            }
        }
    }
}

fn list<'a, T>(mut list: Reader<'a>, read: impl Fn(&mut Reader<'a>) -> Option<T>) -> Option<Vec<T>> {
    let Item::Array(len) = list.item().ok()? else { return None };
    let mut all = Vec::with_capacity(len);
    for _ in 0..len {
        all.push(read(&mut list)?);
    }
    Some(all)
}

/// A block's hash is signed, unsigned or a whole digest. Only the equality of hashes matters.
fn hash(item: Item<'_>) -> Option<u64> {
    match item {
        Item::Int(hash) => Some(hash),
        Item::Binary(digest) | Item::Text(digest) => Some(xxh3_64(digest)),
        _ => None,
    }
}

/// With EAGLE, SGLang pairs each token with the next.
fn token(list: &mut Reader<'_>) -> Option<u32> {
    if let Some(token) = list.short_number() {
        return Some(token);
    }
    let token = match list.item().ok()? {
        Item::Int(token) => token,
        Item::Array(2) => {
            let first = list.value().ok()?;
            list.value().ok()?;
            first.int()?
        }
        _ => return None,
    };
    // Placeholders for media can be out of range, and match no prompt in any case.
    Some(token as u32)
}
