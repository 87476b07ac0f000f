# shellcheck shell=bash disable=SC2034
# What the default box is compared with: Debian and a developer's usual tools, as the Docker image `debian`.
source scripts/engines/docker.sh
DEBIAN=$TOOLS/debian-1.tar

fetch() {
  [ ! -f "$DEBIAN" ] || return 0
  # shellcheck disable=SC2016
  unshare --mount mmdebstrap --quiet --variant=apt --skip=output/dev --format=tar \
    --include=ca-certificates,curl,gcc,git,libc6-dev,make,netbase,nodejs,procps,python-is-python3,python3-pip,python3-venv,sudo,wget \
    --dpkgopt=force-unsafe-io --dpkgopt='path-exclude=/usr/share/'{doc,man,info,locale}'/*' \
    --customize-hook='rm "$1"/usr/lib/python3*/EXTERNALLY-MANAGED' bookworm "$DEBIAN.new"
  mv "$DEBIAN.new" "$DEBIAN"
}

start() {
  start_docker
  docker import "$DEBIAN" debian >/dev/null
}
