#!/bin/sh
# Builds policy.wasm: a core module, which the gateway wraps as a component.
set -eu
cd "$(dirname "$0")"
target=${CARGO_TARGET_DIR:-target}
cargo build --release --target wasm32-unknown-unknown --target-dir "$target"
cp "$target/wasm32-unknown-unknown/release/policy.wasm" policy.wasm
