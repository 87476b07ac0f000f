# shellcheck shell=bash
# What the scripts share: an environment of their own in the checkout, and bubblewrap.

set -euo pipefail
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
VENV=${SANDLOT_TEST_VENV:-$ROOT/.venv}
# Programs that the machine lacks. Every environment shares them.
PROGRAMS=$ROOT/.venv/programs
export PATH=$PROGRAMS/bin:$PATH
# uv compiles nothing, and tests start thousands of interpreters.
unset PYTHONDONTWRITEBYTECODE

say() { printf '\n== %s\n' "$*" >&2; }
die() { printf '%s\n' "$*" >&2; exit 1; }

# Prints the first Python that is at least 3.$1.
find_python() {
  local python
  for python in ${PYTHON:-} python3 python python3.{11..20} "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.*/bin/python \
    "$ROOT"/.venv-python3.*/bin/python; do
    if "$python" -c "import sys; sys.exit(sys.version_info < (3, $1))" 2>/dev/null; then
      "$python" -c 'import sys; print(sys.executable)'
      return
    fi
  done
  return 1
}

# private_apt FOLDER ARGUMENT...: apt-get with its lists and downloads in FOLDER, so that it needs no root.
private_apt() {
  mkdir -p "$1"/{lists,archives}/partial
  apt-get -qq -o "Dir::State::Lists=$1/lists" -o "Dir::Cache=$1" -o Debug::NoLocking=true "${@:2}"
}

make_venv() {
  local python=$1 venv=$2 scratch
  "$python" -m venv --clear "$venv" >/dev/null 2>&1 && return
  # Debian and Ubuntu ship Python without ensurepip, but their wheel of pip can be had without root.
  "$python" -m venv --clear --without-pip "$venv"
  "$python" -m pip --python "$venv/bin/python" install -q pip 2>/dev/null && return
  scratch=$(mktemp -d)
  (
    cd "$scratch"
    private_apt "$scratch" update || true
    private_apt "$scratch" download python3-pip-whl && dpkg-deb -x ./*.deb . &&
      wheel=$(echo usr/share/python-wheels/pip-*.whl) && "$venv/bin/python" "$wheel/pip" install -q "$wheel"
  ) >/dev/null 2>&1 || true
  rm -rf "$scratch"
  [ -x "$venv/bin/pip" ] || die "$python has no pip. Install your system's python3-venv package, and try again."
}

# pip_install VENV PIP_ARGUMENTS...: with uv, which takes a tenth of pip's time.
pip_install() {
  local pip=("$1/bin/python" -m pip install -qq --disable-pip-version-check)
  if ! command -v uv >/dev/null && "${pip[@]}" --only-binary :all: --upgrade --target "$PROGRAMS/uv" uv; then
    mkdir -p "$PROGRAMS/bin"
    ln -sf ../uv/bin/uv "$PROGRAMS/bin/uv"
  fi
  # uv does not read pip's settings, which may name the only index that can be reached.
  uv pip install -q --python "$1/bin/python" "${@:2}" || "${pip[@]}" "${@:2}"
}

# install VENV MINOR CONSTRAINTS NAME PIP_ARGUMENTS...: does nothing if it has been done before.
install() {
  local venv=$1 minor=$2 constraints=$ROOT/$3 stamp=$1/installed-$4 python wanted
  shift 4
  wanted=$({ echo "$ROOT"; cat "$ROOT/pyproject.toml" "$constraints"; } | cksum)
  if ! "$venv/bin/python" -c 'import pip' 2>/dev/null; then
    python=$(find_python "$minor") || die "Python 3.$minor or later is needed. Install it, or name it in PYTHON."
    make_venv "$python" "$venv"
  fi
  [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ] && return
  say "Installing into ${venv#"$ROOT"/}. This takes a minute or two, once."
  pip_install "$venv" -c "$constraints" "$@"
  echo "$wanted" >"$stamp"
}

# prepare EXTRA: sandlot with that extra, and a bubblewrap that works.
prepare() {
  install "$VENV" 11 constraints.txt "$1" -e "${ROOT}[$1]"
  export PATH=$VENV/bin:$PATH
  sandlot run -- true </dev/null 2>/dev/null || sandlot setup >&2
}

# An active environment that has sandlot will do. A pytest on PATH may be the system's.
use_or_prepare() {
  python -c 'import sandlot, xdist' 2>/dev/null || prepare dev
}

# Tests use state folders of their own, where one that `sandlot setup` unpacked would not be found.
name_bubblewrap() {
  SANDLOT_BWRAP=$(python -c 'from sandlot.providers.local import jail; print(jail.find_bwrap())')
  export SANDLOT_BWRAP
}
