#!/usr/bin/env bash
# Checks and times all that is particular to a GPU. It needs no network. A part that fails does not stop the others.
cd "$(dirname "$0")/.." || exit
status=0
bench() { "${PYTHON:-python3}" -m "benchmarks.$1" "${@:2}" || status=1; }

bench kernels bench-base bench-wide gpu
bench step bench-base --rounds 5 --memory --compile
bench step bench-wide --rounds 5
bench step bench-base --rounds 5 --kernel batched --no-peer
bench step gpu --rounds 5 --no-peer
exit "$status"
