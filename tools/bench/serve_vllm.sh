#!/usr/bin/env bash
# Serves a model on the loopback interface with the vLLM that pack_vllm.py packed.
#
#   serve_vllm.sh PEER_FOLDER MODEL_FOLDER [FLAG ...]
set -euo pipefail
export PYTHONPATH=$1 VLLM_USE_FLASHINFER_SAMPLER=0 VLLM_NO_USAGE_STATS=1 HF_HUB_OFFLINE=1
export VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo VLLM_USE_DEEP_GEMM=0
exec python3 -m vllm.entrypoints.cli.main serve "${@:2}" --host 127.0.0.1 --disable-uvicorn-access-log
