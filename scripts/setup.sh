#!/usr/bin/env bash
# Installs what the build needs, and tells cargo where it is. With `python`, also installs what the tests and linters need.
set -euo pipefail
cd "$(dirname "$0")/.."

cache=${OMNISTAGE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/omnistage}
torch=$cache/torch-2.11.0
mkdir -p "$cache" .cargo
exec 9>"$cache/setup.lock"
flock 9

# Shows a command's output only if it fails.
quietly() {
  local output
  output=$("$@" 2>&1) || { printf '%s\nFailed: %s\n' "$output" "$*" >&2; exit 1; }
}

command -v cargo >/dev/null || { echo "Install Rust 1.95 or later first, with rustup." >&2; exit 1; }
missing=()
command -v c++ >/dev/null || missing+=(g++)
for program in make cmake ffmpeg; do
  command -v $program >/dev/null || missing+=("$program")
done
python3 -c 'import ensurepip, venv' 2>/dev/null || missing+=(python3-venv)
if [ "${1:-}" = python ]; then
  for program in chromium espeak-ng; do
    command -v $program >/dev/null || missing+=("$program")
  done
  # Recordings of human speech.
  [ -d /usr/share/pocketsphinx/test ] || ! command -v apt-get >/dev/null || missing+=(pocketsphinx-testdata)
fi
if ((${#missing[@]})); then
  command -v apt-get >/dev/null || { echo "Install these first: ${missing[*]}" >&2; exit 1; }
  sudo=$([ "$(id -u)" = 0 ] || echo sudo)
  echo "Installing ${missing[*]}"
  quietly $sudo apt-get update
  quietly $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends "${missing[@]}"
fi

if [ ! -x "$cache/python/bin/pip" ]; then
  quietly python3 -m venv "$cache/python"
fi

# libtorch is the torch wheel's. The CUDA headers of nvidia-cuda-crt are for our shim.
if [ ! -d "$torch" ]; then
  echo "Fetching libtorch into $torch (about 3 GB, once)"
  rm -rf "$torch.partial"
  quietly "$cache/python/bin/pip" install --no-compile --target "$torch.partial" torch==2.11.0 'nvidia-cuda-crt==13.0.*'
  mv "$torch.partial" "$torch"
fi

if [ "${1:-}" = python ] && ! cmp -s tests/requirements.txt "$cache/python/requirements.txt"; then
  echo "$torch" >"$("$cache/python/bin/python" -c 'import site; print(site.getsitepackages()[0])')/torch.pth"
  quietly "$cache/python/bin/pip" install --requirement tests/requirements.txt
  cp tests/requirements.txt "$cache/python/requirements.txt"
fi
ln -sfn "$cache/python" .venv

cat >.cargo/config.toml <<CONFIG
# Written by scripts/setup.sh.
[build]
build-dir = "$cache/build"

[env]
LIBTORCH = "$torch/torch"
CONFIG

# Clones share one build folder, and cargo goes by file times: it would take another clone's crates for this one's.
if [ ! -d target ] || [ "$(cat "$cache/last-checkout" 2>/dev/null)" != "$PWD" ]; then
  cargo clean --quiet --workspace --release
  cargo clean --quiet --workspace
  echo "$PWD" >"$cache/last-checkout"
fi
