// mix_part: adds up a shard's columns of each token's experts, as add_norm does for whole rows. Shards then
//           gather one row for a token, and not one for each of its experts.
// Shapes: a thread has 8 columns; outputs [choices, HIDDEN] and out [tokens, HIDDEN] bf16, where HIDDEN counts the
//         shard's columns.
// Needs:  HIDDEN % 8 == 0.
// Bound:  memory, 2 * tokens * (TOP_K + 1) * HIDDEN bytes; latency for small batches.
// Check:  sharded models have the bits of whole ones.
#include "moe/mix.cuh"

struct Args {
    Mixture mixture;
    const bf16* outputs;
    uint4* out;
    int tokens;
};

KERNEL void __launch_bounds__(128) mix_part(const __grid_constant__ Args a) {
    start_next_kernel();
    u32 thread = blockIdx.x * blockDim.x + threadIdx.x, token = thread / (HIDDEN / 8);
    wait_for_inputs();
    if (token >= a.tokens) return;

    Mix mix(a.mixture, a.outputs, token);
    Mix::Outputs outputs = {};
    mix.load(outputs, thread % (HIDDEN / 8) * 8);
    a.out[thread] = mix.sum(outputs);
}
