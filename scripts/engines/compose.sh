# shellcheck shell=bash
# Debian 13's Docker, with Compose and Buildx. Inspect's own sandbox refuses Debian 12's as too old.
source scripts/engines/docker.sh
source scripts/_debian13.sh
DOCKER=$TOOLS/docker-debian13

fetch() {
  [ ! -d "$DOCKER" ] || return 0
  rm -rf "$DOCKER.new"
  unpack_from_debian13 "$DOCKER.new" docker.io docker-cli docker-compose docker-buildx containerd
  mv "$DOCKER.new" "$DOCKER"
}

start() {
  export PATH=$DOCKER/usr/bin:$DOCKER/usr/sbin:$PATH
  mkdir -p "$HOME/.docker"
  ln -s "$DOCKER/usr/libexec/docker/cli-plugins" "$HOME/.docker/"
  start_docker
}
