#!/usr/bin/env bash
# VNN-COMP harness: the rules allow no analysis here, so this only loads the tool into the disk cache.
set -euo pipefail
[[ $# -eq 4 && $1 == v1 ]] || { echo "usage: $0 v1 CATEGORY ONNX VNNLIB" >&2; exit 2; }
PATH=$(cd "$(dirname "$0")/.." && pwd)/.venv/bin:$PATH
exec python3 -P -c 'from onnx_verify import verify'
