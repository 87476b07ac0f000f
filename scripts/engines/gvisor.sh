# shellcheck shell=bash
# gVisor is one of that Docker's runtimes.
source scripts/engines/docker.sh
source scripts/_debian13.sh

# Debian 12's is from before systrap, and many times slower. Debian 13's is one static file, so it runs on both.
fetch() (
  [ ! -x "$TOOLS/runsc" ] || exit 0
  unpacked=$(mktemp -d)
  trap 'rm -rf "$unpacked"' EXIT
  unpack_from_debian13 "$unpacked" runsc
  command install "$unpacked/usr/bin/runsc" "$TOOLS/runsc"
)
