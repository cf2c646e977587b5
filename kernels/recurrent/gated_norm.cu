// gated_norm: y = norm(y) * silu(gate) with DELTA, and norm(y * silu(gate)) without, over each NORMED values.
//             It also files a row's last inputs and keys as pending.
// Shapes: BLOCKS_A_TOKEN blocks a token; y [tokens, VALUES] bf16; gains [VALUES] f32.
//         NORM_LANES threads share a norm.
// Bound:  memory, 6 * tokens * VALUES bytes; latency for small batches.
// Check:  the reference checks of the hybrid families.
#include "common/norm.cuh"
#include "recurrent/recurrent.cuh"

struct Args {
    Step* step;
    Pending* pending;
    const bf16* projected;
    const bf16* convolved;
    bf16* y;
    Norm norm;
};

constexpr int PASSES = (NORMED / 8 + NORM_LANES - 1) / NORM_LANES;

DEVICE void file_as_pending(const Args& a, const Row& row, int token, int thread) {
    Pending& pending = a.pending[row.slot];
    int position = row.position_of(token);
    for (int channel = 8 * thread; position >= row.end() - INPUT_RING && channel < CHANNELS; channel += 8 * 128 * BLOCKS_A_TOKEN) {
        *(uint4*)&pending.inputs[position % INPUT_RING][channel] = *(const uint4*)(a.projected + (u64)token * PROJECTED + channel);
    }
    for (int key = 8 * thread; position >= row.next_base && key < KEYS; key += 8 * 128 * BLOCKS_A_TOKEN) {
        *(uint4*)&pending.k[position % RING][key] = *(const uint4*)(a.convolved + (u64)token * CHANNELS + KEYS + key);
    }
}

KERNEL void __launch_bounds__(128) gated_norm(const __grid_constant__ Args a) {
    start_next_kernel();
    int token = blockIdx.x / BLOCKS_A_TOKEN, thread = blockIdx.x % BLOCKS_A_TOKEN * 128 + threadIdx.x;
    if (token >= a.step->num_tokens) return wait_for_inputs();
    Row row = a.step->rows()[a.step->tokens()[token].row];
    auto within = [&](int pass) { return (pass * NORM_LANES + thread % NORM_LANES) * 8; };
    auto column = [&](int pass) { return thread / NORM_LANES * NORMED + within(pass); };
    auto exists = [&](int pass) { return within(pass) < NORMED && column(pass) < VALUES; };
    Eight gains[PASSES] = {}, y[PASSES] = {}, gates[PASSES] = {};
    UNROLL for (int p = 0; p < PASSES; p++) {
        if (exists(p)) gains[p] = load8(a.norm.gain + column(p));
    }
    wait_for_inputs();

    float squares = 0;
    UNROLL for (int p = 0; p < PASSES; p++) {
        if (exists(p)) y[p] = load8(a.y + (u64)token * VALUES + column(p));
        if (exists(p)) gates[p] = load8(a.projected + (u64)token * PROJECTED + CHANNELS + column(p));
    }
    file_as_pending(a, row, token, thread);
    UNROLL for (int p = 0; p < PASSES; p++) {
        UNROLL for (int i = 0; i < 8; i++) (DELTA ? gains : y)[p].v[i] *= silu(gates[p].v[i]);
        squares = add_squares(squares, y[p]);
    }
    float inverse_rms = rsqrtf(sum_lanes<NORM_LANES>(squares) / NORMED + a.norm.epsilon);
    UNROLL for (int p = 0; p < PASSES; p++) {
        if (exists(p)) store8(a.y + (u64)token * VALUES + column(p), normed(y[p], inverse_rms, gains[p]));
    }
}
