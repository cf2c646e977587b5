#!/usr/bin/env bash
# Runs the GPU checks of the bundle that `cargo xtask gpu-test` packs, several at a time.
#
#   run.sh [PATTERN]    only the checks whose names match the regular expression
#   run.sh soak [FLAGS] the soak on the GPU instead, for three minutes
#   run.sh image        Baton with the CUDA image's libraries and no others; see image.sh
#
# Needs CUDA 13, NCCL, compute-sanitizer, and Python with torch and transformers.
# Each check's output is kept in $LOGS; $JOBS says how many run at once.
set -euo pipefail
cd "$(dirname "$0")"
pattern=${1:-.}
export LOGS=${LOGS:-$PWD/logs} PATH=$PWD/bin:$PATH BATON_TESTS_BINARY=${BATON_TESTS_BINARY:-$PWD/bin/baton}
export BATON_TEST_FIXTURES=$PWD/fixtures BATON_TEST_SHAPES=$PWD/shapes
export BATON_TEST_MODEL=${BATON_TEST_MODEL:-$PWD/smollm2}
if [ "$pattern" = soak ]; then
    exec soak --device cuda --model "$BATON_TEST_MODEL" --seconds 180 --rate 200 --clients 32 "${@:2}"
fi
mkdir -p "$LOGS"
[ "$pattern" != image ] || exec ./image.sh "${@:2}"

# Lines of TOOL BINARY TEST, where TOOL is compute-sanitizer's or `plain`.
list() {
    executor-checks --list checks:: | sed -n 's/^\(.*\): test$/plain executor-checks \1/p'
    process-checks --list | sed -n 's/^\(.*\): test$/plain process-checks \1/p'
    executor-checks --list every_tile every_compact_tile segments_add attention_is row_norms a_dense_layer tiny_pooling_agrees attention_with_sinks experts_are fp8_matmuls sampler:: tiny_fp8 tiny_graphs tiny_padding \
        states_give tiny_forks tiny_draft_logits adapter_kernels long_step tiny_towers answers_about_images |
        sed -n 's/^\(.*\): test$/memcheck executor-checks \1/p'
    for tool in racecheck synccheck; do
        echo "$tool executor-checks checks::executor::tiny_sampling_holds_at_its_edges"
    done
}

check() {
    local name="$1 $3" began=$SECONDS result=ok sanitizer=()
    [ "$1" = plain ] || sanitizer=(compute-sanitizer --tool "$1" --error-exitcode 1)
    timeout "${PATIENCE:-600}" "${sanitizer[@]}" "$2" --exact "$3" --nocapture >"$LOGS/$name" 2>&1 &&
        grep -q ' 1 passed' "$LOGS/$name" || result=FAILED
    echo "$result $name ($((SECONDS - began)) s)"
}
export -f check

run() { xargs -r -L 1 -P "${JOBS:-8}" bash -c 'check "$@"' check; }

# Makes a few layers of a published shape, records what transformers computes, and runs their checks.
# The second argument is the length of the prompt, or `images`.
check_shape() {
    local name=$1 tokens=$2 folder=$BATON_TEST_SHAPES/$1 wanted
    wanted=$(grep "${name//-/_}" <<<"$checks") || return 0
    [ -e "$folder/$name.json" ] || {
        python3 "${@:3}" "$folder" && if [ "$tokens" = images ]; then
            python3 tools/models/make_image_fixtures.py --model "$folder"
        else
            python3 tools/models/make_fixtures.py --model "$folder" --out "$folder/$name.json" --prompt-tokens "$tokens" --device cuda
        fi
    } >"$LOGS/make $name" 2>&1 || echo "FAILED make $name"
    run <<<"$wanted"
}

check_encoder() {
    local folder=$BATON_TEST_SHAPES/bert-large wanted
    wanted=$(grep bert_large <<<"$checks") || return 0
    [ -e "$folder/bert-large.json" ] || {
        python3 tools/models/make_encoder_model.py "$folder" &&
            python3 tools/models/record_pooling.py "$folder" "$folder/bert-large.json" mean --device cuda
    } >"$LOGS/make bert-large" 2>&1 || echo "FAILED make bert-large"
    run <<<"$wanted"
}

checks=$(list | grep -E -- "$pattern")
{
    { grep -v -e llama_8b -e gemma_26b -e gpt_oss_20b -e qwen_27b -e deepseek_r1 -e glm_5_2 -e bert_large -e qwen_tower -e gemma_tower -e ^synccheck <<<"$checks" || true; } | run &
    check_shape llama-8b 8000 tools/models/make_shape_model.py --layers 4 llama-8b
    check_shape gemma-26b 3000 tools/models/fill_config.py --layers 6 tools/models/shapes/gemma-4-26b-a4b.json
    check_shape gpt-oss-20b 3000 tools/models/fill_config.py --layers 4 --format mxfp4 tools/models/shapes/gpt-oss-20b.json
    check_shape qwen-27b 8000 tools/models/fill_config.py --layers 4 tools/models/shapes/qwen3.5-27b.json
    check_shape qwen-tower images tools/models/fill_config.py --layers 4 --images tools/models/shapes/qwen3.5-27b.json
    check_shape gemma-tower images tools/models/fill_config.py --layers 6 --images tools/models/shapes/gemma-4-26b-a4b.json
    smaller='"first_k_dense_replace":1,"n_routed_experts":24,"vocab_size":8192,"pad_token_id":0,"eos_token_id":1'
    check_shape deepseek-r1 3000 tools/models/fill_config.py --layers 2 --set "{$smaller}" tools/models/shapes/deepseek-r1.json
    check_shape glm-5-2 3000 tools/models/fill_config.py --layers 2 --set "{$smaller,\"indexer_types\":[\"full\",\"shared\"]}" \
        tools/models/shapes/glm-5.2.json
    check_encoder
    wait
    # Beside the others, this tool may not get the memory in which it tracks barriers.
    { grep ^synccheck <<<"$checks" || true; } | run
} | tee "$LOGS/summary"

failed=$(grep -c ^FAILED "$LOGS/summary" || true)
echo "$(grep -c ^ok "$LOGS/summary" || true) passed, $failed failed"
[ "$failed" = 0 ]
