#!/usr/bin/env bash
# Installs the built wheel in a new environment outside the checkout, and runs a copy of the digits example there.
set -euo pipefail
cd "$(dirname "$0")/.."
uv=$(command -v uv || echo "$PWD/.tools/uv/bin/uv")
line=$(.venv/bin/python -c 'import importlib.metadata as m; print(m.version("tfx").rpartition(".")[0])')
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$uv" build --quiet --wheel --python .venv/bin/python --out-dir "$work"
"$uv" venv --quiet --python .venv/bin/python "$work/env"
"$uv" pip install --quiet --python "$work/env/bin/python" --compile-bytecode \
  --constraint "constraints/tfx-$line.txt" "$work"/*.whl
cp -r pipelines/digits "$work/"
cd "$work"
env/bin/python digits/pipeline.py >log 2>&1 || { tail -50 log; exit 1; }
grep 'after epoch 5: ' log
env/bin/python -c 'import sys; sys.exit(float(open("log").read().split("after epoch 5: ")[1].split()[0]) <= 0.93)'
