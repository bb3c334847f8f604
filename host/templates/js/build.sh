#!/bin/sh
# Builds policy.wasm: a component with the JavaScript engine inside.
set -eu
cd "$(dirname "$0")"
PATH="$PWD/node_modules/.bin:$PATH"
command -v jco >/dev/null || npm install --no-audit --no-fund
# Unless they are disabled the engine imports wasi:http, which the gateway refuses.
jco componentize exports.js --bundle --bundle-config bundle.config.mjs \
    --wit wit --world-name learning-policy --disable http fetch-event --out policy.wasm
