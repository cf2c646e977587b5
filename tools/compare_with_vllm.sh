#!/usr/bin/env bash
# Times Baton and vLLM, each at its defaults, on one model and one GPU.
#
#   compare_with_vllm.sh BATON MODEL_FOLDER PEER_FOLDER OUT_FOLDER [baton|vllm]
#
# PEER_FOLDER is the unpacked archive of pack_vllm.py. The results are OUT_FOLDER/*.json.
# Each server takes about five minutes; name one to time it alone.
set -euo pipefail
export BATON=$1 MODEL=$2 PEER=$3 RESULTS=$4
TOOLS=$(dirname "$0")
export TOOLS
AGENTS='"$BATON" bench --api openai --url 127.0.0.1:8000 --seed 1 --prompt-tokens 32000 --turns 6 --turn-tokens 256 \
    --output-tokens 128 --think-time 500ms --rate 1.5,2 --warmup 6s --duration 38s --grace 5s \
    --goal-ttft 2s --goal-tpot 40ms --label "$NAME" --json "$RESULTS/agents-$NAME.json"'
# NAME SERVER_COMMAND [FLAG ...]
bench() {
    NAME=$1 python3 "$TOOLS/serve_bench.py" --json "$RESULTS/$1.json" \
        --start "$2"' >"$RESULTS/$NAME.log" 2>&1' "${@:3}"
}

# The first start compiles the kernels, and the second finds them in the cache.
XDG_CACHE_HOME=$(mktemp -d)
export XDG_CACHE_HOME
if [ "${5:-baton}" = baton ]; then
    echo "Baton"
    bench baton '"$BATON" serve "$MODEL" --max-model-len 40960' --then "$AGENTS"
    echo "Baton, --no-deterministic"
    bench baton-free '"$BATON" serve "$MODEL" --max-model-len 40960 --no-deterministic'
fi
if [ "${5:-vllm}" = vllm ]; then
    echo "vLLM"
    bench vllm 'bash "$TOOLS/serve_vllm.sh" "$PEER" "$MODEL" --max-model-len 40960' --then "$AGENTS"
fi
