#!/usr/bin/env bash
# Gets what `make test-cluster` needs, with no image registry: programs from conda-forge and Debian, and a base image.
set -euo pipefail
cd "$(dirname "$0")/.."

fail() { echo "$1" >&2; exit 1; }
docker info >/dev/null 2>&1 || fail "The cluster tests need a running Docker engine."
command -v apt-get >/dev/null || fail "The cluster tests build their image with debootstrap, and need Debian."
sudo=$([ "$(id -u)" = 0 ] || echo sudo)

cache=${OMNISTAGE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/omnistage}
tools=$cache/cluster
mkdir -p "$cache"
exec 9>"$cache/cluster.lock"
flock 9
scratch=$(mktemp -d -p "$cache")
trap '$sudo rm -rf --one-file-system "$scratch"' EXIT

packages="docker-compose>=2.30 jaeger-all-in-one python opentelemetry-proto kubernetes-server kubernetes-client etcd"
if [ "$(cat "$tools/packages" 2>/dev/null)" != "$packages" ]; then
  command -v micromamba >/dev/null ||
    fail "The cluster tests get their programs from conda-forge with micromamba. Install it, and put it on the PATH."
  rm -rf "$tools"
  # shellcheck disable=SC2086
  micromamba create --quiet --yes --prefix "$tools" --override-channels --channel conda-forge $packages
  # Unpacked and not installed, since Debian's package would start a server on every interface.
  $sudo apt-get update -qq
  (cd "$scratch" && apt-get download -qq prometheus && dpkg-deb --extract prometheus_*.deb .)
  mv "$scratch/usr/bin/prometheus" "$tools/bin/"
  echo "$packages" >"$tools/packages"
fi

# The host's own release, so that the host's binary runs in it.
if ! docker image inspect omnistage-test-base >/dev/null 2>&1; then
  $sudo apt-get update -qq
  $sudo apt-get install -qq --no-install-recommends debootstrap
  suite=$(. /etc/os-release && echo "$VERSION_CODENAME")
  # shellcheck disable=SC2016
  mirror=$(apt-get indextargets --format '$(REPO_URI)' "Release: $suite" "Component: main" | sed -n 1p)
  [ -n "$mirror" ] || fail "apt's sources name no mirror of $suite."
  echo "Making the image omnistage-test-base (once)"
  $sudo debootstrap --variant=minbase "$suite" "$scratch/root" "$mirror" >/dev/null
  # As Debian's own images do: a layer needs no fsync.
  echo force-unsafe-io | $sudo tee "$scratch/root/etc/dpkg/dpkg.cfg.d/unsafe-io" >/dev/null
  $sudo tar -C "$scratch/root" --exclude='./var/cache/apt/*' -c . | docker import - omnistage-test-base
fi

# The tests build this stage again through Compose, and find its layers here.
docker build --quiet --network host --target runtime --build-arg RUNTIME_IMAGE=omnistage-test-base \
  --tag omnistage-test-runtime .
