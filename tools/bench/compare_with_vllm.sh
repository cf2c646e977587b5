#!/usr/bin/env bash
# Times Baton and then vLLM on one model and one GPU, with the same prompts, and prints their ratios.
#
#   compare_with_vllm.sh BATON MODEL_FOLDER PEER_FOLDER OUT_FOLDER [baton|vllm]
#
# PEER_FOLDER is the unpacked archive of pack_vllm.py. The results are OUT_FOLDER/*.json. Name a server to time it alone.
#
#   WORKLOADS    the workloads of `baton bench`; by default all but `schema`, which needs another tokenizer
#   BENCH_FLAGS  more flags for `baton bench`, such as other sizes
#   SERVE_FLAGS  the flags of both servers; by default --max-model-len 40960
#   POOL_TOKENS  for `tiers`, the size of the KV pool; by default 16 GiB of Llama 8B's
#   HOST_GIB     for `tiers`, the size of the host tier; by default 64
#   PORT         by default 8000
set -euo pipefail
baton=$1 model=$2 peer=$3 out=$4 only=${5:-} tools=$(dirname "$0") port=${PORT:-8000}
workloads=${WORKLOADS:-single,few,chat,sampled,batch,burst,prefill,mixed,shared-prefix,parallel,documents,agents,tiers}
pool_tokens=${POOL_TOKENS:-131072} host_gib=${HOST_GIB:-64}
read -ra bench_flags <<<"${BENCH_FLAGS:-}"
read -ra serve_flags <<<"${SERVE_FLAGS:---max-model-len 40960}"
# `agents` has an open loop and `tiers` servers of its own, so each gets its own report.
plain=$(tr , '\n' <<<"$workloads" | sed '/^agents$/d; /^tiers$/d' | paste -sd,)
mkdir -p "$out"
# Baton's first start compiles the kernels, and its second finds them in the cache.
XDG_CACHE_HOME=$(mktemp -d)
export XDG_CACHE_HOME
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -r "$XDG_CACHE_HOME"' EXIT

wants() { [[ ,$workloads, == *,$1,* ]]; }

# LOG_NAME COMMAND...
start() {
    log=$out/$1.log
    "${@:2}" "${serve_flags[@]}" --port "$port" >"$log" 2>&1 &
    server=$!
}

stop() {
    kill "$server"
    wait "$server" || true
}

# SEED FLAG... Each call to one server has its own seed, so that it finds nothing of another's in the cache.
bench() {
    "$baton" bench --api openai --url "127.0.0.1:$port" --wait 10m --seed "$@" "${bench_flags[@]}" &
    wait -n "$server" $! && kill -0 "$server" && return
    echo "The measurement failed. The end of $log:" >&2
    tail -n 20 "$log" >&2
    exit 1
}

# NAME COMMAND...
at_defaults() {
    [ -n "$plain" ] || wants agents || return 0
    start "$@"
    if [ -n "$plain" ]; then
        # vLLM compiles kernels at their first use.
        if [ "$1" = vllm ]; then bench 0 --workload "$plain" --label "$1, not measured"; fi
        bench 1 --workload "$plain" --label "$1" --json "$out/$1.json"
    fi
    if wants agents && [ "$1" != baton-nondeterministic ]; then
        bench 2 --workload agents --label "$1" --json "$out/agents-$1.json"
    fi
    stop
}

# NAME COMMAND...
with_small_pool() {
    wants tiers || return 0
    start "tiers-$1" "${@:2}"
    bench 3 --workload tiers --label "$1" --json "$out/tiers-$1.json"
    stop
}

if [ "${only:-baton}" = baton ]; then
    serve=("$baton" serve "$model" --grpc-port 0)
    at_defaults baton "${serve[@]}"
    if [ -n "$plain" ]; then at_defaults baton-nondeterministic "${serve[@]}" --no-deterministic; fi
    with_small_pool baton "${serve[@]}" --kv-cache-tokens "$pool_tokens" --kv-offloading-size "$host_gib"
fi
if [ "${only:-vllm}" = vllm ]; then
    serve=("$tools/serve_vllm.sh" "$peer" "$model" --enable-prompt-tokens-details)
    at_defaults vllm "${serve[@]}"
    serve+=(--block-size 16 --num-gpu-blocks-override $((pool_tokens / 16)))
    with_small_pool vllm "${serve[@]}"
    with_small_pool vllm-offloading "${serve[@]}" --kv-offloading-size "$host_gib"
fi
"$tools/tabulate_comparison.py" "$out"
