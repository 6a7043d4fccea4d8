#!/usr/bin/env bash
# Installs outside the checkout, from a built wheel and from the git URL, and verifies a zoo model.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"

python3 -m venv venv
venv/bin/pip wheel --quiet --no-deps --wheel-dir dist "$checkout"
for source in dist/*.whl "git+file://$checkout"; do
    venv/bin/pip install --quiet "$source"
    echo "from $source"
    venv/bin/onnx-verify robust zoo:sentiment --text "a warm and funny film" --eps 0.04 \
        --require-verified
    venv/bin/pip uninstall --quiet --yes onnx-verify
done
