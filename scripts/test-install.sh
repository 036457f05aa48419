#!/usr/bin/env bash
# Installs the last commit as a new user would, from a wheel and from git, and has each speak. Each is a whole build.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset LIBTORCH LD_LIBRARY_PATH PYTHONPATH

installs_and_speaks() {
  python3 -m venv env
  env/bin/pip install --quiet "$1"
  env/bin/omnistage doctor
  env/bin/omnistage run "Say hello." -o reply.wav
  python3 -c 'import wave; sound = wave.open("reply.wav"); assert any(sound.readframes(sound.getframerate()))'
  if grep -aoF -e "$root/" -e "$scratch/" -e "$HOME/." -e pip-build-env -e pip-req-build \
    env/bin/omnistage env/lib/python*/site-packages/omnistage/omnistage; then
    echo "The program holds those paths of this machine." >&2
    exit 1
  fi
  rm -rf env reply.wav
}

routes=${*:-wheel git}
if [[ $routes = *wheel* ]]; then
  git clone --quiet "$root" clone
  python3 -m venv builder
  builder/bin/pip wheel --quiet --no-deps --wheel-dir dist ./clone
  rm -rf builder clone
  installs_and_speaks dist/omnistage-*.whl
fi
if [[ $routes = *git* ]]; then
  installs_and_speaks "git+file://$root"
fi
echo "Installed and spoke: $routes"
