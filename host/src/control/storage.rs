//! Where the record is kept: in a state folder, and on a server that the replicas share.

mod folder;
mod valkey;
mod version_1;

use std::collections::BTreeSet;

use anyhow::{bail, ensure};
use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::changes::Fingerprints;
use super::record::Record;
use super::spec::Components;
pub use folder::Folder;
pub use valkey::Valkey;

const VERSION: u32 = 2;
/// The limit on a record, most of which is the pushes' settings.
const MAX_BYTES: usize = 64 << 20;

/// What a state folder holds, besides the components.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Kept {
    pub record: Record,
    /// What the flags and the config file named.
    pub configured: Fingerprints,
    /// This gateway has been in step with the other replicas.
    pub was_shared: bool,
    /// The changes from this revision on were made without the other replicas.
    pub alone_since: Option<u64>,
}

/// Puts in place what has been written.
pub type Commit = Box<dyn FnOnce() -> anyhow::Result<()>>;

/// The state folder. Every call blocks.
pub trait Disk: Send + Sync {
    /// None if nothing has ever been kept.
    fn load(&self) -> anyhow::Result<Option<(Kept, Components)>>;

    /// Does all that a full disk could refuse, and changes nothing yet.
    fn stage(&self, kept: &Kept, components: &Components) -> anyhow::Result<Commit>;

    /// What the log calls this disk.
    fn name(&self) -> String;
}

/// What can be asked of the server often.
pub struct Head {
    /// Changes with the record. None if there is none.
    pub tag: Option<String>,
    pub components: BTreeSet<String>,
    /// The time by the server's clock.
    pub now_ms: f64,
}

/// What one replica last left under a topic.
pub struct Report {
    pub replica: String,
    pub json: String,
    /// The replica has left nothing for some seconds, and may be gone.
    pub is_silent: bool,
}

/// The server that the replicas share. Every call blocks, for a bounded time.
pub trait Server: Send + Sync {
    fn head(&self) -> anyhow::Result<Head>;

    /// The record is at least as new as the last head.
    fn load(&self) -> anyhow::Result<Record>;

    fn component(&self, sha256: &str) -> anyhow::Result<Bytes>;

    /// Replaces the record and its components at once, if the tag is still `expected`, and says whether it was. After an
    /// error, either may be so.
    fn swap(&self, expected: Option<&str>, record: &Record, components: &Components) -> anyhow::Result<bool>;

    /// Leaves this replica's report under the topic, and returns everyone's.
    /// The reports of silent replicas stay only if `keeps_all`.
    fn exchange(&self, topic: &str, replica: &str, json: &str, keeps_all: bool) -> anyhow::Result<Vec<Report>>;
}

#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

/// Reads `json` as the version says, which is checked before the rest is looked at.
fn migrate<Old: DeserializeOwned + Into<New>, New: DeserializeOwned>(version: u32, json: &str) -> anyhow::Result<New> {
    match version {
        1 => Ok(serde_json::from_str::<Old>(json)?.into()),
        VERSION => Ok(serde_json::from_str(json)?),
        _ => bail!("it has version {version}, and this gateway reads versions up to {VERSION}; upgrade the gateway"),
    }
}

/// The record as the server keeps it.
pub fn encode(record: &Record) -> anyhow::Result<String> {
    let mut json = serde_json::to_value(record)?;
    json["version"] = VERSION.into();
    within_limit(json.to_string())
}

pub fn decode(json: &str) -> anyhow::Result<Record> {
    let Versioned { version } = serde_json::from_str(json)?;
    let mut record: Record = migrate::<version_1::Record, _>(version, json)?;
    record.pushes.sort_by_key(|push| push.id);
    Ok(record)
}

fn within_limit(text: String) -> anyhow::Result<String> {
    ensure!(text.len() < MAX_BYTES, "the pushes' settings have more than {MAX_BYTES} bytes");
    Ok(text)
}
