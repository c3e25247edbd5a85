# Sourced by the scripts beside it. Each builds an environment in .environments/NAME, and keeps its kernels there.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

home=$PWD/.environments/$name
mkdir -p "$home"
unset PYTHONPATH PYTHONHOME PYTEST_PLUGINS FUSEWRIGHT_ISA
export FUSEWRIGHT_CACHE_DIR=$home/kernels

debian_packages() {
  dpkg --status "$@" >/dev/null 2>&1 && return
  local as_root=$([ "$(id -u)" = 0 ] || echo sudo)
  $as_root apt-get update -qq
  $as_root apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

# conda_python VERSION [OPTION...] puts an interpreter in $home/python.
conda_python() {
  micromamba create --yes --quiet --prefix "$home/python" --override-channels --channel conda-forge "python=$1" "${@:2}"
}

# Runs the script's `install`, unless it has already run as it is now, and with these files as they are now.
install_once() {
  local wanted=$({ declare -f install; cat "$@"; } | sha256sum)
  [ "$wanted" = "$(cat "$home/installed" 2>/dev/null)" ] && return
  rm -rf "$home"/{installed,python,site}
  install
  echo "$wanted" >"$home/installed"
}

# foreign_packages ARGUMENT... puts another platform's wheels in $home/site.
foreign_packages() {
  "${PYTHON:-python3}" -m pip install --quiet --disable-pip-version-check --target "$home/site" --python-version 3.11 \
    --only-binary :all: "$@"
}
