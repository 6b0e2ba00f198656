#!/bin/sh
# Compiles two small models and some kernels, cold and then from the cache. Downloads nothing.
set -eu
examples=$(cd "$(dirname "$0")" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export FARM_HOME="$work/home"
unset FARM_URL

step() {
    printf '\n# %s\n$' "$1"
    shift
    printf ' %s' "$@"
    echo
    "$@"
}

python "$examples/make_encoders.py" models
cp -r "$examples/kernels" .

step "Cold: each distinct kernel is built, and checked against NumPy." \
    farm submit models/base.onnx kernels --dim length=64 --verify
step "Again: everything is cached." \
    farm submit models/base.onnx kernels --dim length=64
step "A fine-tuned model has other weights but the same kernels." \
    farm submit models/tuned.onnx --dim length=64 -o bundles
step "It says what it takes, and what it was built for." \
    farm inspect bundles/*.farm
step "The bundle runs with no cache and no compiler." \
    env FARM_HOME=/nonexistent farm run bundles/*.farm --input ids=models/ids.npy
