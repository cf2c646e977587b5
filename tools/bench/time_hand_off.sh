#!/usr/bin/env bash
# Times a hand-off between two workers that share one device, beside a single worker.
#
#   time_hand_off.sh MODEL [WORKER_FLAG ...]
#
# Each request asks for two tokens, so TTFT is the first token and TPOT the wait for the second, by
# which every page has arrived. Needs `baton` and `etcd` on PATH, and their usual ports on loopback.
set -euo pipefail
model=$1 tokens=${PROMPT_TOKENS:-8000}
scratch=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -r "$scratch"' EXIT
export BATON_ETCD_ENDPOINTS=http://127.0.0.1:2379 BATON_KV_CACHE_TOKENS=64K BATON_LOG_LEVEL=error
export NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1

# LABEL FLAG...
bench() {
    baton bench --wait 5m --concurrency 1 --requests 7 --output-tokens 2 --label "$@"
}

baton serve "$model" &
bench "one worker" --prompt-tokens "$tokens"
kill $!
wait

etcd --data-dir "$scratch/etcd" 2>"$scratch/etcd.log" &
baton gateway --remote-prefill-min-tokens 1 &
# NCCL connects two processes on one card only if it takes them for two hosts.
NCCL_HOSTID=prefill baton worker "$model" --role prefill --port 8102 --grpc-port 8103 "${@:2}" &
# With no prefix cache, it lacks every page of a prompt that it has seen before.
NCCL_HOSTID=generation baton worker "$model" --role generation --no-enable-prefix-caching "${@:2}" &
curl --silent --fail --retry 300 --retry-delay 1 --retry-all-errors 127.0.0.1:8102/ready >/dev/null
bench "hand-off" --metrics 127.0.0.1:8100 --prompt-tokens "$tokens"
bench "hand-off of a cached prompt" --metrics 127.0.0.1:8100 --prefix-tokens "$tokens" --prompt-tokens 1
