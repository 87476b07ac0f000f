# shellcheck shell=bash
# Provides the programs that the tests need and the machine lacks. tests/support/programs.py skips the tests of
# any that can't be had.

# These run on the host, so they are unpacked into $PROGRAMS, which any user can do.
# Each is PROGRAM:DEBIAN_PACKAGE:CONDA_FORGE_PACKAGE.
HOST_PROGRAMS=(busybox:busybox-static: chromium:chromium: fish:fish:fish go::go-nocgo micromamba::micromamba
  pg_ctl:postgresql:postgresql
  skopeo:skopeo:skopeo sshd:openssh-server:openssh umoci:umoci: zsh:zsh:zsh cargo::rust)
# Boxes take these from the system's own folders, where only root can put them. Each is PROGRAM:DEBIAN_PACKAGES.
SYSTEM_PROGRAMS=("cc:gcc libc6-dev" curl:curl dash:dash git:git make:make mkfs.ext4:e2fsprogs node:nodejs npm:npm
  javac:default-jdk-headless mvn:maven pgrep:procps psql:postgresql-client setpriv:util-linux ssh:openssh-client wget:wget)

provide_programs() {
  local entry program debian conda lacking=()
  install_system_programs
  for entry in "${HOST_PROGRAMS[@]}"; do
    IFS=: read -r program debian conda <<<"$entry"
    ! is_usable "$program" 2>/dev/null || continue
    say "Unpacking $program into ${PROGRAMS#"$ROOT"/}"
    mkdir -p "$PROGRAMS/bin"
    { from_debian "$program" "$debian" || from_conda_forge "$program" "$conda"; } >"$PROGRAMS/$program.log" 2>&1 && continue
    rm -rf "${PROGRAMS:?}/bin/$program" "${PROGRAMS:?}/$program"
    lacking+=("$program")
  done
  rm -rf "$PROGRAMS/apt"
  [ ${#lacking[@]} = 0 ] || say "Not to be had here: ${lacking[*]}. The logs in ${PROGRAMS#"$ROOT"/} say why."
}

install_system_programs() {
  local entry packages=()
  for entry in "${SYSTEM_PROGRAMS[@]}"; do
    PATH=/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin command -v "${entry%:*}" >/dev/null ||
      read -ra packages <<<"${packages[*]} ${entry#*:}"
  done
  [ ${#packages[@]} -gt 0 ] || return 0
  if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    say "Installing ${packages[*]}, which boxes take from the system"
    apt-get update -qq || true
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${packages[@]}" >&2 && return
  fi
  say "Some tests need these packages in the system, where only root can put them: ${packages[*]}"
}

is_usable() {
  hash -r
  if [ "$1" = busybox ]; then
    # It goes into images that have no C library.
    command -v busybox >/dev/null && ! grep -qa /ld-linux <(head -c 4096 "$(command -v busybox)")
  elif [ "$1" = go ]; then
    go version >/dev/null
  elif [ "$1" = sshd ]; then
    # It has no --version, and before 9.2 no -V, but names itself when it rejects an option.
    [[ $(sshd -V 2>&1) == *OpenSSH_* ]]
  else
    # One that was unpacked may have lost a library since, and Ubuntu's chromium only asks for a snap.
    "$1" --version >/dev/null
  fi
}

# from_debian PROGRAM PACKAGE: unpacks it, with those of its dependencies that the system lacks.
from_debian() {
  local root=$PROGRAMS/$1 apt=$PROGRAMS/apt archive
  [ -n "$2" ] || return
  [ -d "$apt" ] || private_apt "$apt" update || true
  rm -rf "$root" "$apt"/archives/*.deb
  private_apt "$apt" install -y --download-only --reinstall --no-install-recommends "$2" || return
  for archive in "$apt"/archives/*.deb; do dpkg-deb -x "$archive" "$root" || return; done
  rm -f "$PROGRAMS/bin/$1"
  if [ "$1" = busybox ]; then
    # Tests copy the file itself.
    ln -s "$(find "$root" -path '*/bin/busybox' -type f)" "$PROGRAMS/bin/$1"
  else
    launcher "$1" "$root" >"$PROGRAMS/bin/$1" && chmod +x "$PROGRAMS/bin/$1"
  fi
  is_usable "$1"
}

# launcher PROGRAM ROOT: prints a script that runs it with the libraries and data that were unpacked in ROOT.
launcher() {
  local root=$2 program libraries part path
  program=$(find "$root" -path "*bin/$1" -type f)
  libraries=$(find "$root" \( -name 'lib*.so.*' -o -name 'lib*.so' \) -printf '%h\n' | sort -u | paste -sd:)
  echo '#!/usr/bin/env bash'
  [ -z "$libraries" ] || printf 'export LD_LIBRARY_PATH=%q\n' "$libraries"
  case $1 in
  chromium)
    # What Debian puts on PATH is a script with fixed paths.
    program=$root/usr/lib/chromium/chromium
    if [ -d "$root/etc/fonts" ]; then
      echo "<fontconfig><dir>/usr/share/fonts</dir><dir prefix='relative'>usr/share/fonts</dir></fontconfig>" >"$root/fonts.conf"
      printf 'export FONTCONFIG_FILE=%q\n' "$root/fonts.conf"
    fi
    ;;
  sshd)
    # Since 9.8 it starts other programs, from fixed paths.
    for part in Session Auth; do
      path=$root/usr/lib/openssh/sshd-${part,}
      [ ! -x "$path" ] || printf 'set -- -o %q "$@"\n' "Sshd${part}Path=$path"
    done
    ;;
  zsh)
    # It takes the path of its modules from no variable, so a start-up file sets it.
    printf 'module_path=(%q)\n' "$(find "$root" -path '*/zsh/zle.so' | sed 's|/zsh/zle.so$||')" >"$root/.zshenv"
    printf 'export ZDOTDIR=%q FPATH=%q\n' "$root" "$(find "$root/usr/share/zsh/functions" -type d | paste -sd:)"
    ;;
  esac
  printf 'exec %q "$@"\n' "$program"
}

# from_conda_forge PROGRAM PACKAGE
from_conda_forge() {
  [ -n "$2" ] || return
  rm -rf "${PROGRAMS:?}/$1"
  micromamba create -q -y -p "$PROGRAMS/$1" -c conda-forge "$2" &&
    ln -sf "$PROGRAMS/$1/bin/$1" "$PROGRAMS/bin/$1" && is_usable "$1"
}

# install_python 3.MINOR: installs that Python in .venv-python3.MINOR, where `find_python` looks.
install_python() {
  local folder=$ROOT/.venv-python$1
  say "Installing Python $1 into ${folder#"$ROOT"/}"
  rm -rf "$folder"
  if command -v micromamba >/dev/null; then
    micromamba create -q -y -p "$folder" -c conda-forge "python=$1" >&2
  else
    uv python install -q --no-bin --install-dir "$folder" "$1" && ln -s "$folder"/cpython-"$1".*/bin "$folder/bin"
  fi
}

# Installs the other programs that use sandlot in the slow tests, and exports their paths.
provide_clients() {
  # deepagents-code needs a newer Python than sandlot does, and pins its own deepagents.
  if find_python 12 >/dev/null || install_python 3.12; then
    install "$ROOT/.venv-dcode" 12 constraints-dcode.txt dcode deepagents-code -e "$ROOT"
    export SANDLOT_TEST_DCODE_PYTHON=$ROOT/.venv-dcode/bin/python
  fi

  # An MCP client that shares no code with the server. Later versions need Node 22.
  local inspector=$VENV/inspector-0.15.0
  if command -v npm >/dev/null; then
    [ -d "$inspector/node_modules/@modelcontextprotocol/inspector-cli" ] ||
      npm install --silent --no-audit --no-fund --no-package-lock --ignore-scripts --prefix "$inspector" \
        @modelcontextprotocol/inspector-cli@0.15.0
    export SANDLOT_TEST_INSPECTOR=$inspector/node_modules/.bin/mcp-inspector-cli

    # Both generations of MCP's TypeScript SDK, and its client for tasks.
    export SANDLOT_TEST_TYPESCRIPT=$VENV/typescript-2.6.0
    [ -d "$SANDLOT_TEST_TYPESCRIPT/node_modules/@modelcontextprotocol/ext-tasks" ] ||
      npm install --silent --no-audit --no-fund --no-package-lock --ignore-scripts --prefix "$SANDLOT_TEST_TYPESCRIPT" \
        @modelcontextprotocol/{sdk@1.32.3,client@2.6.0,ext-tasks@0.2.3}
  fi
}

# Prints the path of a bubblewrap 0.8, if the system's packages have one, as Debian 12's do.
old_bubblewrap() {
  local folder=$VENV/bubblewrap-0.8
  if [ ! -x "$folder/usr/bin/bwrap" ]; then
    mkdir -p "$folder"
    (
      cd "$folder"
      trap 'rm -rf apt' EXIT
      private_apt "$PWD/apt" update || true
      private_apt "$PWD/apt" download 'bubblewrap=0.8.*' && dpkg-deb -x ./*.deb .
    ) >/dev/null 2>&1 || return 1
  fi
  echo "$folder/usr/bin/bwrap"
}
