#!/usr/bin/env bash
# Runs the tests of PyTorch, JAX and Hugging Face in the environment that `make frameworks` built. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
export PATH=$PWD/.tools/frameworks/bin:$PATH

pytest -n 2 --dist worksteal tests/frameworks --ignore tests/frameworks/keras_backends "$@"
# A process has one backend of Keras.
printf '%s\n' jax torch |
  xargs -P 2 -I {} env KERAS_BACKEND={} pytest -q -p no:cacheprovider tests/frameworks/keras_backends "$@"
