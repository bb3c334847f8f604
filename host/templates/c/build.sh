#!/bin/sh
# Builds policy.wasm: a core module, which the gateway wraps as a component.
set -eu
cd "$(dirname "$0")"
# With the stack first in memory, its overflow traps and does not overwrite data.
"${CLANG:-clang}" --target=wasm32-wasi -mexec-model=reactor -O2 -Wall -Wextra \
    -Wl,--strip-debug,--stack-first,-z,stack-size=1048576 ./*.c bindings/bindings.c -o policy.wasm
