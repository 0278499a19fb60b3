#!/usr/bin/env bash
# Runs the unit tests with the oldest release of each library that pyproject.toml admits, over the usual TFX.
set -euo pipefail
cd "$(dirname "$0")/.."

uv=$(command -v uv || echo "$PWD/.tools/uv/bin/uv")
oldest=$(mktemp -d)
trap 'rm -rf "$oldest"' EXIT
floors() { for name in "$@"; do sed -nE "s/^  \"($name)>=([0-9.]+).*/\1==\2/p" pyproject.toml; done; }
install=("$uv" pip install --quiet --python .venv/bin/python --target "$oldest")
"${install[@]}" --no-deps $(floors keras-tuner optuna plotly tenacity google-cloud-aiplatform google-cloud-storage)
"${install[@]}" --constraint <(grep -E '^(urllib3|typing-extensions)==' constraints/tfx-1.16.txt) $(floors pydantic boto3)
PYTHONPATH=$oldest .venv/bin/pytest -n 2 -q -m "not browser" "${@:-tests/unit}"
# The oldest Keras whose fits are watched. Several workers need a later one.
"${install[@]}" --no-deps keras==3.9.2
PYTHONPATH=$oldest .venv/bin/pytest -n 2 -q -k "not tf_keras and not -2- and not two_workers" \
  tests/unit/test_{resuming,scoring,weights_file}.py tests/parity/test_{drawn_styles,interruptions}.py
