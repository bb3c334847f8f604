//! A policy and its manifest, checked against their digests whether they come from a registry or from disk.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use jiff::Timestamp;
use oci_client::Reference;
use oci_client::client::{Config, ImageLayer};
use oci_client::manifest::{OciDescriptor, OciImageManifest, WASM_LAYER_MEDIA_TYPE};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use wit_component::DecodedWasm;

use crate::files::read_bounded;

/// The most that registries themselves accept.
pub const MAX_MANIFEST_BYTES: usize = 4 << 20;

/// An index may list another.
const MAX_INDEXES: usize = 3;

pub struct Artifact {
    /// The manifest's digest, as a reference has it after its `@`.
    pub digest: String,
    pub component: Vec<u8>,
    /// Any indexes and then the manifest, with a zero byte between them, which JSON cannot have.
    manifest: Vec<u8>,
}

pub fn digest_of(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}

/// What an artifact for that policy is made of.
pub fn parts(wasm: Vec<u8>, created: Timestamp) -> anyhow::Result<(Config, ImageLayer)> {
    let mut config = json!({
        "created": created.to_string(),
        "architecture": "wasm",
        "os": "wasip1",
        "layerDigests": [digest_of(&wasm)],
    });
    // A core module, which the gateway wraps when it loads it, has no world to describe.
    if wasmparser::Parser::is_component(&wasm) {
        config["os"] = "wasip2".into();
        config["component"] = world_of(&wasm)?;
    }
    let config = Config::new(config.to_string(), "application/vnd.wasm.config.v0+json".to_owned(), None);
    Ok((config, ImageLayer::new(wasm, "application/wasm".to_owned(), None)))
}

/// The names of a component's imports and exports.
fn world_of(component: &[u8]) -> anyhow::Result<Value> {
    let DecodedWasm::Component(resolve, world) = wit_component::decode(component)? else {
        bail!("this is a WIT package, not a component");
    };
    let world = &resolve.worlds[world];
    let imports: Vec<_> = world.imports.keys().map(|key| resolve.name_world_key(key)).collect();
    let exports: Vec<_> = world.exports.keys().map(|key| resolve.name_world_key(key)).collect();
    Ok(json!({"imports": imports, "exports": exports}))
}

/// If the last of the chain is an index: the digest of its entry for WebAssembly, or else of its only one.
pub fn listed_in_index(chain: &[Vec<u8>]) -> anyhow::Result<Option<String>> {
    let index: Value = chain.last().and_then(|last| serde_json::from_slice(last).ok()).unwrap_or_default();
    let Some(entries) = index["manifests"].as_array() else { return Ok(None) };
    ensure!(chain.len() <= MAX_INDEXES, "its indexes are nested more than {MAX_INDEXES} deep");
    let is_wasm = |entry: &&Value| {
        entry["platform"]["architecture"] == "wasm"
            || entry["artifactType"].as_str().is_some_and(|kind| kind.contains("wasm"))
    };
    // Builders list their attestations under this platform.
    let others: Vec<_> = entries.iter().filter(|entry| entry["platform"]["architecture"] != "unknown").collect();
    let entry = entries.iter().find(is_wasm).or(others.first().copied().filter(|_| others.len() == 1));
    let is_digest =
        |text: &&str| text.strip_prefix("sha256:").is_some_and(|hex| hex.bytes().all(|byte| byte.is_ascii_hexdigit()));
    let digest = entry.and_then(|entry| entry["digest"].as_str()).filter(is_digest);
    let digest = digest.context("this is not a Wasm artifact: its index has no entry for the architecture wasm")?;
    Ok(Some(digest.to_owned()))
}

/// The layer with the component, as the manifest at the end of the chain lists it.
pub fn component_layer(chain: &[Vec<u8>]) -> anyhow::Result<OciDescriptor> {
    let manifest = chain.last().map_or(&[][..], Vec::as_slice);
    ensure!(manifest.len() <= MAX_MANIFEST_BYTES, "the manifest has more than {MAX_MANIFEST_BYTES} bytes");
    let layers = serde_json::from_slice(manifest).map(|manifest: OciImageManifest| manifest.layers).unwrap_or_default();
    let is_wasm = |layer: &OciDescriptor| ["application/wasm", WASM_LAYER_MEDIA_TYPE].contains(&&*layer.media_type);
    let mut components = layers.into_iter().filter(is_wasm);
    match (components.next(), components.next()) {
        (Some(layer), None) => Ok(layer),
        _ => bail!("this is not a Wasm artifact: its manifest must list one layer of the type application/wasm"),
    }
}

impl Artifact {
    pub fn verified(reference: &Reference, chain: &[Vec<u8>], component: Vec<u8>) -> anyhow::Result<Self> {
        let digest = digest_of(chain.first().context("it has no manifest")?);
        for (at, listed) in chain.iter().enumerate().skip(1) {
            ensure!(listed_in_index(&chain[..at])? == Some(digest_of(listed)), "the manifest does not match its index");
        }
        ensure!(reference.digest().is_none_or(|wanted| wanted == digest), "the manifest does not match its digest");
        ensure!(component_layer(chain)?.digest == digest_of(&component), "the policy does not match its digest");
        Ok(Self { digest, component, manifest: chain.join(&0) })
    }
}

/// Where the last good artifact of one reference is kept, for a start while the registry is down.
pub struct CacheEntry<'a> {
    path: PathBuf,
    reference: &'a Reference,
}

impl<'a> CacheEntry<'a> {
    pub fn new(folder: &Path, reference: &'a Reference) -> Self {
        Self { path: folder.join(hex::encode(Sha256::digest(reference.whole()))), reference }
    }

    /// Where the artifact before this one stays, in case this one turns out to fault.
    fn previous(&self) -> PathBuf {
        self.path.with_extension("previous")
    }

    /// One file, so that it is replaced whole: the manifest's length, the manifest and the component.
    pub fn put(&self, Artifact { digest, manifest, component }: &Artifact, max_bytes: usize) -> std::io::Result<()> {
        if let Ok(kept) = self.read(max_bytes) {
            if kept.digest == *digest {
                return Ok(());
            }
            std::fs::copy(&self.path, self.previous())?;
        }
        crate::files::write_atomically(&self.path, &[&(manifest.len() as u32).to_le_bytes(), manifest, component])
    }

    /// Undoes the last [`CacheEntry::put`].
    pub fn take_back(&self) {
        if std::fs::rename(self.previous(), &self.path).is_err() {
            _ = std::fs::remove_file(&self.path);
        }
    }

    pub fn read(&self, max_bytes: usize) -> anyhow::Result<Artifact> {
        let bytes = read_bounded(&self.path, (4 + (MAX_MANIFEST_BYTES + 1) * (MAX_INDEXES + 1) + max_bytes) as u64)?;
        let (length, rest) = bytes.split_first_chunk().context("it is cut short")?;
        let (manifests, component) =
            rest.split_at_checked(u32::from_le_bytes(*length) as usize).context("it is cut short")?;
        let chain: Vec<_> = manifests.split(|&byte| byte == 0).map(Vec::from).collect();
        Artifact::verified(self.reference, &chain, component.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config_of(wasm: &[u8]) -> Value {
        serde_json::from_slice(&parts(wasm.into(), Timestamp::UNIX_EPOCH).unwrap().0.data).unwrap()
    }

    #[test]
    fn the_config_has_what_the_layout_needs_for_a_component_and_for_a_module() {
        let component = config_of(include_bytes!("../../../builtins/random.wasm"));
        assert_eq!([&component["created"], &component["os"]], ["1970-01-01T00:00:00Z", "wasip2"]);
        let names = |list: &str| component["component"][list].to_string();
        assert!(names("imports").contains("\"pointsman:routing/host@1."), "{component}");
        assert!(names("exports").contains("\"pointsman:routing/policy@1."), "{component}");

        let module = config_of(&wat::parse_str("(module)").unwrap());
        assert!(module["os"] == "wasip1" && module["component"].is_null(), "{module}");
    }
}
