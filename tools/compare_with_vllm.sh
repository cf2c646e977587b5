#!/usr/bin/env bash
# Times Baton and vLLM, each at its defaults, on one model and one GPU.
#
#   compare_with_vllm.sh BATON MODEL_FOLDER PEER_FOLDER OUT_FOLDER
#
# PEER_FOLDER is the unpacked archive of pack_vllm.py. The results are OUT_FOLDER/*.json.
set -euo pipefail
export BATON=$1 MODEL=$2 PEER=$3
out=$4
TOOLS=$(dirname "$0")
export TOOLS
bench() { python3 "$TOOLS/serve_bench.py" --json "$out/$1.json" --start "$2 >'$out/$1.log' 2>&1"; }

# The first start compiles the kernels, and the second finds them in the cache.
XDG_CACHE_HOME=$(mktemp -d)
export XDG_CACHE_HOME
echo "Baton"
bench baton '"$BATON" serve "$MODEL" --max-model-len 16384'
echo "Baton, --no-deterministic"
bench baton-free '"$BATON" serve "$MODEL" --max-model-len 16384 --no-deterministic'
echo "vLLM"
bench vllm 'bash "$TOOLS/serve_vllm.sh" "$PEER" "$MODEL" --max-model-len 16384'
