#!/bin/sh
# Builds policy.wasm: a core module, which the gateway wraps as a component.
set -eu
cd "$(dirname "$0")"
GOOS=wasip1 GOARCH=wasm go build -buildmode=c-shared -buildvcs=false -trimpath -o policy.wasm .
