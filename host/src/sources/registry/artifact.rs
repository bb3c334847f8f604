//! A policy and its manifest, checked against their digests whether they come from a registry or from disk.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use oci_client::Reference;
use oci_client::manifest::{OciDescriptor, OciImageManifest, WASM_LAYER_MEDIA_TYPE};
use sha2::{Digest, Sha256};

use crate::files::read_bounded;

/// The most that registries themselves accept.
pub const MAX_MANIFEST_BYTES: usize = 4 << 20;

pub struct Artifact {
    /// The manifest's, as a reference has it after its `@`.
    pub digest: String,
    pub component: Vec<u8>,
    manifest: Vec<u8>,
}

fn digest_of(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}

pub fn component_layer(manifest: &[u8]) -> anyhow::Result<OciDescriptor> {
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
    pub fn verified(reference: &Reference, manifest: Vec<u8>, component: Vec<u8>) -> anyhow::Result<Self> {
        let digest = digest_of(&manifest);
        ensure!(reference.digest().is_none_or(|wanted| wanted == digest), "the manifest does not match its digest");
        ensure!(component_layer(&manifest)?.digest == digest_of(&component), "the policy does not match its digest");
        Ok(Self { digest, component, manifest })
    }
}

/// Where the last good artifact of one reference is kept, for a start while the registry is down.
pub struct Shelf<'a> {
    path: PathBuf,
    reference: &'a Reference,
}

impl<'a> Shelf<'a> {
    pub fn new(folder: &Path, reference: &'a Reference) -> Self {
        Self { path: folder.join(hex::encode(Sha256::digest(reference.whole()))), reference }
    }

    /// The one before it stays, in case this one turns out to fault.
    fn previous(&self) -> PathBuf {
        self.path.with_extension("previous")
    }

    /// One file, so that it is replaced whole: the manifest's length, the manifest and the component.
    pub fn put(&self, Artifact { digest, manifest, component }: &Artifact, max_bytes: usize) -> std::io::Result<()> {
        match self.read(max_bytes) {
            Ok(kept) if kept.digest == *digest => return Ok(()),
            Ok(_) => _ = std::fs::copy(&self.path, self.previous())?,
            Err(_) => {}
        }
        pointsman_wasm::write_atomically(&self.path, &[&(manifest.len() as u32).to_le_bytes(), manifest, component])
    }

    /// Undoes the last [`Shelf::put`].
    pub fn take_back(&self) {
        _ = std::fs::rename(self.previous(), &self.path).or_else(|_| std::fs::remove_file(&self.path));
    }

    pub fn read(&self, max_bytes: usize) -> anyhow::Result<Artifact> {
        let bytes = read_bounded(&self.path, (4 + MAX_MANIFEST_BYTES + max_bytes) as u64)?;
        let (length, rest) = bytes.split_first_chunk().context("it is cut short")?;
        let parts = rest.split_at_checked(u32::from_le_bytes(*length) as usize).context("it is cut short")?;
        Artifact::verified(self.reference, parts.0.into(), parts.1.into())
    }
}
