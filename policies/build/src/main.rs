//! Rebuilds the components in `host/builtins` from the crates in `policies`.
//!
//! The components are committed, so that building the gateway needs no WebAssembly toolchain.

mod compile;
mod sources;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use wit_component::ComponentEncoder;

const OUTPUT: &str = "host/builtins";
const DIGEST: &str = "sources.sha256";

fn main() -> Result<()> {
    let root = root()?;
    let policies = sources::policies(root)?;
    // Taken first, so that an edit made during the build leaves the digest stale.
    let digest = sources::digest(root)?;
    let modules = compile::modules(root, &policies)?;

    let output = root.join(OUTPUT);
    fs::create_dir_all(&output)?;
    for (policy, module) in policies.iter().zip(modules) {
        let component = component(&module).with_context(|| format!("cannot make a component of {policy}"))?;
        let name = file_name(policy);
        write(&output.join(&name), &component)?;
        println!("{:>7} bytes  {OUTPUT}/{name}", component.len());
    }
    write(&output.join(DIGEST), format!("{digest}\n").as_bytes())
}

fn root() -> Result<&'static Path> {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).context("this crate is not in policies/build")
}

fn file_name(policy: &str) -> String {
    format!("{}.wasm", policy.replace('-', "_"))
}

/// No WASI adapter is offered, so a module that imports WASI is refused.
fn component(module: &Path) -> Result<Vec<u8>> {
    ComponentEncoder::default().module(&fs::read(module)?)?.validate(true).encode()
}

/// Leaves an unchanged file alone, since touching it would make cargo rebuild the gateway.
fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    if fs::read(path).is_ok_and(|old| old == bytes) {
        return Ok(());
    }
    fs::write(path, bytes).with_context(|| format!("cannot write {}", path.display()))
}

#[cfg(test)]
mod tests {
    use wit_component::DecodedWasm;

    use super::*;

    #[test]
    fn the_committed_components_match_their_sources() {
        let root = root().unwrap();
        let committed = fs::read_to_string(root.join(OUTPUT).join(DIGEST)).unwrap_or_default();
        assert!(
            committed.trim() == sources::digest(root).unwrap(),
            "{OUTPUT} is out of date: run `cargo run -p pointsman-builtins` and commit the result"
        );
    }

    #[test]
    fn every_policy_has_a_component_that_imports_only_the_host() {
        let root = root().unwrap();
        for policy in sources::policies(root).unwrap() {
            let bytes = fs::read(root.join(OUTPUT).join(file_name(&policy))).unwrap();
            let DecodedWasm::Component(resolve, world) = wit_component::decode(&bytes).unwrap() else {
                panic!("{policy} is not a component");
            };
            for import in resolve.worlds[world].imports.keys() {
                let import = resolve.name_world_key(import);
                assert!(import.starts_with("pointsman:routing/host@"), "{policy} imports {import}");
            }
        }
    }
}
