#!/usr/bin/env bash
# VNN-COMP harness: installs the tool into .venv in the checkout. PYTHON names Python 3.11 or later.
set -euo pipefail
[[ $# -eq 1 && $1 == v1 ]] || { echo "usage: $0 v1" >&2; exit 2; }
root=$(cd "$(dirname "$0")/.." && pwd)
"${PYTHON:-python3}" -m venv "$root/.venv"
"$root/.venv/bin/python" -m pip install --quiet --editable "$root"
