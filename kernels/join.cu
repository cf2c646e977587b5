// join: norms a drafter's token embedding and the state that goes with it, and lays them side by side.
// Shapes: a block of NORM_THREADS a token; residual (the embeddings) and states [tokens, HIDDEN],
//         out [tokens, 2 * HIDDEN] bf16; norms f32.
// Needs:  HIDDEN % 8 == 0.
// Bound:  memory, 10 * tokens * HIDDEN bytes; latency for small batches.
// Check:  the conformance check of draft logits.
#include "step.cuh"

enum Residual : int { UNCHANGED, STATE, NORMED_STATE };

struct Args {
    bf16* residual;
    const bf16* states;
    const float* token_norm;
    const float* state_norm;
    const Place* places;
    bf16* out;
    float epsilon;
    int state_first;
    int zero_first_token;
    Residual leaves;
};

constexpr int STRIDE = 8 * NORM_THREADS;

DEVICE float inverse_rms(const bf16* row, float epsilon) {
    __shared__ float warp_sums[NORM_THREADS / 32];
    float squares = 0;
    for (int column = 8 * threadIdx.x; column < HIDDEN; column += STRIDE) {
        Eight x = load8(row + column);
        UNROLL for (int i = 0; i < 8; i++) squares = fmaf(x.v[i], x.v[i], squares);
    }
    squares = sum_lanes<32>(squares);
    __syncthreads();
    if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = squares;
    __syncthreads();
    squares = 0;
    UNROLL for (int w = 0; w < NORM_THREADS / 32; w++) squares += warp_sums[w];
    return rsqrtf(squares / HIDDEN + epsilon);
}

DEVICE Eight scaled(Eight x, float scale, const Eight& weight) {
    UNROLL for (int i = 0; i < 8; i++) x.v[i] = x.v[i] * scale * weight.v[i];
    return x;
}

KERNEL void __launch_bounds__(NORM_THREADS) join(Args a) {
    start_next_kernel();
    u64 row = (u64)blockIdx.x * HIDDEN;
    bf16 *residual = a.residual + row, *out = a.out + 2 * row;
    wait_for_inputs();

    float token_scale = inverse_rms(residual, a.epsilon), state_scale = inverse_rms(a.states + row, a.epsilon);
    if (a.zero_first_token && a.places[blockIdx.x].position == 0) token_scale = 0;
    for (int column = 8 * threadIdx.x; column < HIDDEN; column += STRIDE) {
        Eight token = scaled(load8(residual + column), token_scale, load8(a.token_norm + column));
        Eight state = load8(a.states + row + column), normed = scaled(state, state_scale, load8(a.state_norm + column));
        store8(out + (a.state_first ? HIDDEN : 0) + column, token);
        store8(out + (a.state_first ? 0 : HIDDEN) + column, normed);
        if (a.leaves != UNCHANGED) store8(residual + column, a.leaves == STATE ? state : normed);
    }
}
