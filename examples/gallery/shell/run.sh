#!/bin/sh
# A wrapper that prepares data, and then trains with the arguments that it was given.
set -e
out=$1
shift
mkdir -p "$out"
seq 1 40 > "$out/data.txt"
python fit.py "$out/data.txt" "$@" 2>&1 | tee "$out/train.log"
