#!/usr/bin/env bash
# Rewrites the tested sets in constraints/. Needs uv on PATH.
set -euo pipefail
cd "$(dirname "$0")/.."

pin() {
  line=$1
  shift
  echo "tfx==$line.*" | uv pip compile --quiet pyproject.toml --extra dev --constraint - \
    --no-header --no-annotate --output-file "constraints/tfx-$line.txt" "$@"
}

pin 1.16 --python-version 3.10 --python-platform x86_64-manylinux_2_31
# One file for Python 3.10 to 3.13, on Linux and macOS.
pin 1.21 --python-version 3.10 --universal

# What `make test-frameworks` adds to the first of those.
uv pip compile --quiet pyproject.toml tests/frameworks/requirements.txt --constraint constraints/tfx-1.16.txt \
  --no-header --no-annotate --python-version 3.10 --python-platform x86_64-manylinux_2_31 |
  grep --invert-match --line-regexp --fixed-strings --file constraints/tfx-1.16.txt >constraints/frameworks.txt
