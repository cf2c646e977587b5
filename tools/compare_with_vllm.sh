#!/usr/bin/env bash
# Times Baton and vLLM, each at its defaults, on one model and one GPU.
#
#   compare_with_vllm.sh BATON MODEL_FOLDER PEER_FOLDER OUT_FOLDER
#
# PEER_FOLDER is the unpacked archive of pack_vllm.py. The results are OUT_FOLDER/*.json.
set -euo pipefail
export BATON=$1 MODEL=$2 PEER=$3
out=$4
bench() { python3 "$(dirname "$0")/serve_bench.py" --json "$out/$1.json" --start "$2 >'$out/$1.log' 2>&1"; }

# The first start compiles the kernels, and the second finds them in the cache.
XDG_CACHE_HOME=$(mktemp -d)
export XDG_CACHE_HOME
echo "Baton"
bench baton '"$BATON" serve "$MODEL" --max-model-len 16384'
echo "Baton, --no-deterministic"
bench baton-free '"$BATON" serve "$MODEL" --max-model-len 16384 --no-deterministic'
echo "vLLM"
bench vllm 'PYTHONPATH="$PEER" VLLM_USE_FLASHINFER_SAMPLER=0 VLLM_NO_USAGE_STATS=1 HF_HUB_OFFLINE=1 \
    VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo VLLM_USE_DEEP_GEMM=0 \
    python3 -m vllm.entrypoints.cli.main serve "$MODEL" --host 127.0.0.1 --max-model-len 16384 \
    --disable-uvicorn-access-log'
