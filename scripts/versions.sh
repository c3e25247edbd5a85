#!/usr/bin/env bash
# Runs Python with the oldest or the newest libraries that the package accepts: scripts/versions.sh oldest -m pytest
name=$1
source "$(dirname "$0")/common.sh"

case $name in
  oldest) from_conda=(3.11 "pytorch=2.13.0=cpu*" numpy=1.26.0) pins=requirements/oldest.txt ;; # a build without CUDA
  newest) from_conda=(3.14) pins=/dev/null ;; # pip takes the last that pyproject.toml allows
esac

install() {
  conda_python "${from_conda[@]}" pip --no-pyc
  "$home/python/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile --constraint $pins \
    --editable ".[onnx]" hypothesis onnxruntime pytest
}

install_once pyproject.toml $pins scripts/versions.sh
exec "$home/python/bin/python" "${@:2}"
