#!/usr/bin/env bash
# Builds .venv with the newest tested TFX whose wheels install on this machine.
# TFX_LINE=1.16|1.21 and PYTHON=/path/to/python override the choices, and VENV the folder.
# Any arguments go to `uv pip install`.
set -euo pipefail
cd "$(dirname "$0")/.."

fail() { printf 'install: %s\n' "$@" >&2; exit 1; }

pick_line() {
  case "$(uname -sm)" in
    "Darwin arm64") echo 1.21 ;;
    "Linux x86_64")
      glibc=$(getconf GNU_LIBC_VERSION 2>/dev/null) || fail "TensorFlow needs glibc. Use Debian, Ubuntu or container/Dockerfile."
      if [ "${glibc##*.}" -ge 39 ]; then echo 1.21; else echo 1.16; fi ;;
    *) fail "TFX has no wheels for $(uname -sm). Use Linux on x86_64, or macOS on arm64." ;;
  esac
}

find_uv() {
  for uv in uv .tools/uv/bin/uv; do
    if "$uv" --version >/dev/null 2>&1; then echo "$uv"; return; fi
  done
  # In a folder of its own, so that no system package is touched.
  if python3 -m pip install --quiet --upgrade --target .tools/uv uv >&2 ||
    { python3 -m venv --clear .tools/uv && .tools/uv/bin/pip install --quiet uv; } >&2; then
    echo .tools/uv/bin/uv
  else
    fail "uv is missing and pip could not fetch it." "Install uv (https://docs.astral.sh/uv/), or python3-pip, and run this again."
  fi
}

is_python() { [ "$("$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null)" = "$2" ]; }

find_python() {
  pyenv_root=${PYENV_ROOT:-$HOME/.pyenv}
  for version in "$@"; do
    for python in "python$version" python3 "$pyenv_root/versions/$version".*/bin/python; do
      if is_python "$python" "$version"; then "$python" -c 'import sys; print(sys.executable)'; return; fi
    done
    if "$uv" python find --system "$version" 2>/dev/null; then return; fi
  done
  if "$uv" python install "$1" >&2 && "$uv" python find --system "$1"; then return; fi
  fail "TFX $line needs Python $*; none is on PATH or in pyenv, and uv could not download one." \
    "Install it (for example: pyenv install $1), or name it: make install PYTHON=/path/to/python$1"
}

line=${TFX_LINE:-$(pick_line)}
case "$line" in
  1.21) versions=(3.13 3.12 3.11 3.10) ;;
  1.16) versions=(3.10) ;;
  *) fail "TFX_LINE is '$line'. Use 1.16 or 1.21." ;;
esac
uv=$(find_uv)
python=${PYTHON:-$(find_python "${versions[@]}")}
version=$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
[[ " ${versions[*]} " == *" $version "* ]] || fail "$python is Python $version, and TFX $line needs ${versions[*]}."

echo "Installing TFX $line on $python"
venv=${VENV:-.venv}
is_python "$venv/bin/python" "$version" || "$uv" venv --quiet --clear --python "$python" "$venv"
# Without bytecode, importing TFX takes three times as long.
"$uv" pip install --quiet --python "$venv/bin/python" --compile-bytecode \
  --constraint "constraints/tfx-$line.txt" --editable '.[dev]' "$@" ||
  fail "the packages did not install. If pyfarmhash failed to build, install g++ and Python's headers (python3-dev)."
touch "$venv/installed"
