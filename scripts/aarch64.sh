#!/usr/bin/env bash
# Runs Python for aarch64 Linux under qemu, with this checkout's source: scripts/aarch64.sh -m fusewright info
name=aarch64
source "$(dirname "$0")/common.sh"

install() {
  CONDA_OVERRIDE_GLIBC=2.28 conda_python 3.11 --platform linux-aarch64
  foreign_packages --platform=manylinux{2014,_2_{17,18,24,25,26,27,28,34}}_aarch64 \
    --constraint requirements/constraints.txt ".[onnx]"
}

debian_packages qemu-user libc6-arm64-cross libstdc++6-arm64-cross
install_once requirements/constraints.txt

# qemu looks for each file under this root first. torch crashes on the host's /proc/cpuinfo, and LLVM learns nothing.
mkdir -p "$home/root/proc"
ln -sfn /usr/aarch64-linux-gnu/lib "$home/root/lib"
for ((core = 0; core < $(nproc --all); core++)); do
  printf '%s\t: %s\n' processor $core Features "fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp asimdrdm asimddp" \
    "CPU implementer" 0x41 "CPU architecture" 8 "CPU variant" 0x4 "CPU part" 0xd0c "CPU revision" 1
  echo
done >"$home/root/proc/cpuinfo"

emulated() {
  PYTHONPATH=$PWD/src:$home/site qemu-aarch64 -cpu neoverse-n1 -L "$home/root" "$home/python/bin/python3.11" "$@"
}

if [ "${1:-}" = --compile-ahead ]; then # with a Python 3.11 of this machine that has the package's dependencies
  processor=$(emulated -c 'from llvmlite.binding import *
print(get_process_triple(), get_host_cpu_name(), get_host_cpu_features().flatten())')
  PYTHONPATH=$PWD/src "$2" scripts/compile_ahead.py $processor,+dotprod # which torch reports there, not LLVM
else
  emulated "$@"
fi
