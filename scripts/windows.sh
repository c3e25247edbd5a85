#!/usr/bin/env bash
# Runs Python for Windows under Wine, with this checkout's source: scripts/windows.sh -m fusewright info
name=windows
source "$(dirname "$0")/common.sh"
export WINEPREFIX=$home/wine WINEDEBUG=-all

install() {
  conda_python 3.11 --platform win-64
  # pip reads markers as if for Linux, where torch needs CUDA. So what Windows needs is listed in full.
  local options="--platform win_amd64 --no-compile --no-deps"
  foreign_packages $options --constraint requirements/constraints.txt --requirement requirements/windows.txt .
  foreign_packages $options --upgrade typer==0.20.0 click==8.3.0 # later ones need a library that Wine 8 lacks
  wine wineboot --init
  wine winecfg -v win10
}

debian_packages wine wine64
install_once requirements/{constraints,windows}.txt

export PYTHONPATH="Z:$PWD/src;Z:$home/site" FUSEWRIGHT_CACHE_DIR=Z:$FUSEWRIGHT_CACHE_DIR
export WINEDLLOVERRIDES=ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b # Microsoft's runtime, and not Wine's
export KMP_AFFINITY=disabled # OpenMP asks for a topology that Wine can't give
: | wine "$home/python/python.exe" "$@" 2>&1 | cat # Python starts only if all three streams are pipes
