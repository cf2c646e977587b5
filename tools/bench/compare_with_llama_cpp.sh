#!/usr/bin/env bash
# Times Baton and llama.cpp on the same cores, with SmolLM2's weights in bf16.
#
#   compare_with_llama_cpp.sh BATON MODEL_FOLDER LLAMA_SERVER CORES OUT_FOLDER
#
# LLAMA_SERVER must be a native build, and CORES is a list for taskset, such as 0-3. The client runs on
# any core. Needs what to_gguf.py needs.
set -euo pipefail
baton=$1 model=$2 llama_server=$3 cores=$4 out=$5
port=${PORT:-8000}
threads=$(taskset -c "$cores" nproc)
scratch=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null; rm -r "$scratch"' EXIT

# NAME COMMAND...
measure() {
    taskset -c "$cores" "${@:2}" --host 127.0.0.1 --port "$port" >"$out/$1.log" 2>&1 &
    local server=$!
    local bench=("$baton" bench --api openai --url "127.0.0.1:$port" --duration 6s --label "$1")
    echo "$1: prefill"
    "${bench[@]}" --wait 1m --prompt-tokens 512 --output-tokens 1 --concurrency 1 --json "$out/$1-prefill.json"
    echo "$1: decode"
    "${bench[@]}" --prompt-tokens 16 --output-tokens 128 --concurrency 1,8 --json "$out/$1-decode.json"
    kill $server
    wait $server || true
}

python3 "$(dirname "$0")/to_gguf.py" "$model" "$scratch/model.gguf" --dtype bf16 >/dev/null
measure baton "$baton" serve "$model" --device cpu --threads "$threads" --grpc-port 0
measure llama-cpp "$llama_server" --model "$scratch/model.gguf" --threads "$threads" --parallel 8 --ctx-size 8192
