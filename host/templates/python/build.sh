#!/bin/sh
# Builds policy.wasm: a component with the interpreter inside.
set -eu
cd "$(dirname "$0")"
if [ ! -d .venv ] && ! command -v componentize-py >/dev/null; then
    python3 -m venv .venv
fi
if [ -d .venv ]; then
    .venv/bin/pip install --quiet --disable-pip-version-check -r requirements.txt
    export VIRTUAL_ENV="$PWD/.venv" PATH="$PWD/.venv/bin:$PATH"
fi
rm -rf stubs
componentize-py --quiet -d wit -w learning-policy bindings stubs
# Without --stub-wasi, which would make `print` trap and lose tracebacks.
componentize-py --quiet -d wit -w learning-policy componentize exports -o policy.wasm
