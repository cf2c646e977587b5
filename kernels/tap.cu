// tap: copies out the residual stream as the next add_norm will make it, for a drafter.
// Shapes: a block a token; residual, delta [tokens, HIDDEN] bf16; rows of `out` are `stride` apart.
// Needs:  delta and bias may be null.
// Bound:  memory, 6 * tokens * HIDDEN bytes; latency for small batches.
// Check:  the conformance check of draft logits.
#include "common.cuh"

struct Args {
    const bf16* residual;
    const bf16* delta;
    const float* bias;
    bf16* out;
    int stride;
    float delta_scale;
};

KERNEL void tap(Args a) {
    start_next_kernel();
    wait_for_inputs();
    u64 row = (u64)blockIdx.x * HIDDEN;
    for (int column = 8 * threadIdx.x; column < HIDDEN; column += 8 * blockDim.x) {
        Eight x = load8(a.residual + row + column), delta = {};
        if (a.delta) delta = load8(a.delta + row + column);
        if (a.bias) add(delta, load8(a.bias + column));
        UNROLL for (int i = 0; i < 8; i++) x.v[i] = fmaf(delta.v[i], a.delta_scale, x.v[i]);
        store8(a.out + (u64)blockIdx.x * a.stride + column, x);
    }
}
