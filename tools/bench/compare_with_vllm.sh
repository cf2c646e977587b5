#!/usr/bin/env bash
# Times Baton and vLLM, each at its defaults, on one model and one GPU.
#
#   compare_with_vllm.sh BATON MODEL_FOLDER PEER_FOLDER OUT_FOLDER [baton|vllm]
#
# PEER_FOLDER is the unpacked archive of pack_vllm.py. The results are OUT_FOLDER/*.json.
# Each server takes about five minutes; name one to time it alone. WORKLOADS chooses other workloads.
set -euo pipefail
baton=$1 model=$2 peer=$3 out=$4
workloads=${WORKLOADS:-single,few,chat,sampled,batch,burst,prefill}
bench=("$baton" bench --api openai --url 127.0.0.1:8000)
# Baton's first start compiles the kernels, and its second finds them in the cache.
XDG_CACHE_HOME=$(mktemp -d)
export XDG_CACHE_HOME
trap 'kill $(jobs -p) 2>/dev/null || true; rm -r "$XDG_CACHE_HOME"' EXIT

# NAME SERVER_COMMAND...
measure() {
    "${@:2}" --max-model-len 40960 >"$out/$1.log" 2>&1 &
    local server=$!
    "${bench[@]}" --wait 10m --workload "$workloads" --label "$1" --json "$out/$1.json"
    "${bench[@]}" --seed 1 --prompt-tokens 32000 --turns 6 --turn-tokens 256 --output-tokens 128 \
        --think-time 500ms --rate 1.5,2 --warmup 6s --duration 38s --grace 5s --goal-ttft 2s --goal-tpot 40ms \
        --label "$1: agents" --json "$out/agents-$1.json"
    kill $server
    wait $server || true
}

if [ "${5:-baton}" = baton ]; then
    measure baton "$baton" serve "$model"
    measure baton-nondeterministic "$baton" serve "$model" --no-deterministic
fi
if [ "${5:-vllm}" = vllm ]; then
    measure vllm "$(dirname "$0")/serve_vllm.sh" "$peer" "$model"
fi
