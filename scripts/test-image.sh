#!/usr/bin/env bash
# Runs the tests that meet TensorFlow, Keras or TFX on TFX 1.21, inside the image that build-image.sh made.
set -euo pipefail
cd "$(dirname "$0")/.."

image=${IMAGE:-tfx-flock-test}
# The tests come in without the source, so that they meet the installed package.
suite=$(mktemp -d)
trap 'rm -rf "$suite"' EXIT
for part in tests pipelines docs deploy README.md LICENSE pyproject.toml; do
  if [ -e "$part" ]; then cp -r "$part" "$suite/"; fi
done
volumes=(--volume "$suite:/suite:ro")
if [ -n "${STUB_DRIVER:-}" ]; then
  mkdir "$suite/driver"
  for name in libcuda libnvidia-ml; do cc -shared -fPIC -o "$suite/driver/$name.so.1" tests/support/stub_driver.c; done
  volumes+=(--volume "$suite/driver:/usr/local/nvidia/lib64:ro")
fi
chmod -R a+rX "$suite"
# Most of the rest tests our own processes, which are the same on both lines. Name other tests as arguments.
suites=(tests/unit tests/faults/test_recovery.py tests/e2e/test_{kubeflow,trainer,tuner}.py tests/examples/test_penguin.py
  tests/kfp_local tests/e2e/test_{direct,mistakes,rehearsal}.py tests/parity/test_{drawn_styles,drawn_training,interruptions,keras3}.py)
tests=(sh -c 'test "$(id -u)" != 0 && cd /suite && exec pytest -p no:cacheprovider -n 2 --dist worksteal -q -m "not browser" "$@"' sh "${@:-${suites[@]}}")

if docker info >/dev/null 2>&1; then
  docker run --rm --init "${volumes[@]}" "$image" "${tests[@]}"
  exit
fi

export BUILDAH_ISOLATION=chroot
container=$(buildah from --pull-never "localhost/$image")
trap 'rm -rf "$suite"; buildah rm "$container" >/dev/null; buildah rmi "localhost/$image" >/dev/null' EXIT
buildah run "${volumes[@]}" "$container" -- "${tests[@]}"
