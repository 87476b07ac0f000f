# shellcheck shell=bash disable=SC2034
packages=(docker.io openssl)

start() { start_docker; }

start_docker() {
  [ ! -S /run/docker.sock ] || return 0
  cover /etc/docker /opt/containerd
  cat >/etc/docker/daemon.json <<END
{
  "data-root": "$CELL/docker", "bridge": "none", "iptables": false, "ip-forward": false, "ip-masq": false,
  "runtimes": {
    "runsc": {"path": "$TOOLS/runsc", "runtimeArgs": ["--network=none", "--overlay2=none"]},
    "runsc-overlay": {"path": "$TOOLS/runsc", "runtimeArgs": ["--network=none"]}
  }
}
END
  export DOCKER_HOST=unix:///run/docker.sock
  daemon docker dockerd
  await docker curl -fs --unix-socket /run/docker.sock http://engine/_ping
}
