#!/usr/bin/env bash
# Builds container/Dockerfile and runs the test suite inside it, on TFX 1.21.
# Uses Docker where an engine runs, and otherwise buildah on a Debian 13 base made with debootstrap.
set -euo pipefail
cd "$(dirname "$0")/.."

image=tfx-flock-test
build=(--file container/Dockerfile --tag "$image" --build-arg EXTRA=test)
# The tests come in without the source, so that they meet the installed package.
suite=$(mktemp -d)
trap 'rm -rf "$suite"' EXIT
for part in tests pipelines docs deploy README.md LICENSE pyproject.toml; do
  if [ -e "$part" ]; then cp -r "$part" "$suite/"; fi
done
chmod -R a+rX "$suite"
tests=(sh -c 'test "$(id -u)" != 0 && cd /suite && exec pytest -p no:cacheprovider -n 2 --dist worksteal -q -m "not browser" "$@"' sh "$@")

if docker info >/dev/null 2>&1; then
  docker build "${build[@]}" .
  docker run --rm --init --volume "$suite:/suite:ro" "$image" "${tests[@]}"
  exit
fi

for tool in buildah debootstrap; do
  command -v "$tool" >/dev/null || { echo "No Docker engine runs and $tool is missing. As root: apt-get install buildah debootstrap" >&2; exit 1; }
done
export BUILDAH_ISOLATION=chroot
base=localhost/tfx-flock-debian-13
if ! buildah inspect --type image "$base" >/dev/null 2>&1; then
  debootstrap --variant=minbase --include=ca-certificates trixie "$suite/base" >/dev/null
  scratch=$(buildah from scratch)
  buildah add --quiet "$scratch" "$suite/base" /
  buildah commit --quiet --rm "$scratch" "$base"
  rm -rf "$suite/base"
fi
# A machine behind a proxy or a package cache trusts certificates that the base does not.
certificates=/etc/ssl/certs/ca-certificates.crt
buildah build --pull-never --build-arg "BASE=$base" --volume "$certificates:/host-ca.crt:ro" \
  --build-arg CA_BUNDLE=/host-ca.crt "${build[@]}" .
container=$(buildah from --pull-never "localhost/$image")
trap 'rm -rf "$suite"; buildah rm "$container" >/dev/null; buildah rmi "localhost/$image" >/dev/null' EXIT
buildah run --volume "$suite:/suite:ro" "$container" -- "${tests[@]}"
