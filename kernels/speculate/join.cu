// join: norms a drafter's token embedding and the state that goes with it, and lays them side by side.
// Shapes: a block of NORM_THREADS a token; residual (the embeddings) and states [tokens, HIDDEN],
//         out [tokens, 2 * HIDDEN] bf16.
// Needs:  HIDDEN % 8 == 0.
// Bound:  memory, 10 * tokens * HIDDEN bytes; latency for small batches.
// Check:  the conformance check of draft logits.
#include "common/norm.cuh"
#include "step/step.cuh"

enum Residual : int { UNCHANGED, STATE, NORMED_STATE };

struct Args {
    bf16* residual;
    const bf16* states;
    Norm token_norm, state_norm;
    const Place* places;
    bf16* out;
    Residual leaves;
    bool state_first, zero_first_token;
};

constexpr int STRIDE = 8 * NORM_THREADS;

DEVICE float inverse_rms(const bf16* row, const Norm& norm, float* warp_sums) {
    float squares = 0;
    for (int column = 8 * threadIdx.x; column < HIDDEN; column += STRIDE) squares = add_squares(squares, load8(row + column));
    return rsqrtf(sum_block<NORM_THREADS>(squares, warp_sums) / HIDDEN + norm.epsilon);
}

KERNEL void __launch_bounds__(NORM_THREADS) join(Args a) {
    __shared__ float warp_sums[2][NORM_THREADS / 32];
    start_next_kernel();
    u64 row = (u64)blockIdx.x * HIDDEN;
    bf16 *residual = a.residual + row, *out = a.out + 2 * row;
    wait_for_inputs();

    float token_scale = inverse_rms(residual, a.token_norm, warp_sums[0]);
    float state_scale = inverse_rms(a.states + row, a.state_norm, warp_sums[1]);
    if (a.zero_first_token && a.places[blockIdx.x].position == 0) token_scale = 0;
    for (int column = 8 * threadIdx.x; column < HIDDEN; column += STRIDE) {
        Eight token = normed(load8(residual + column), token_scale, load8(a.token_norm.gain + column));
        Eight state = load8(a.states + row + column);
        Eight normed_state = normed(state, state_scale, load8(a.state_norm.gain + column));
        store8(out + (a.state_first ? HIDDEN : 0) + column, token);
        store8(out + (a.state_first ? 0 : HIDDEN) + column, normed_state);
        if (a.leaves != UNCHANGED) store8(residual + column, a.leaves == STATE ? state : normed_state);
    }
}
