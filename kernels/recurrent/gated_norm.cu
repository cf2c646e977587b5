// gated_norm: y = norm(y) * silu(gate) with DELTA, and norm(y * silu(gate)) without, over each NORMED values.
//             It also files what a row's last tokens brought as pending.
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
    const float* rates;
    bf16* y;
    Norm norm;
    int rate_stride;
};

constexpr int THREADS_A_TOKEN = 128 * BLOCKS_A_TOKEN;
constexpr int PASSES = (NORMED / 8 + NORM_LANES - 1) / NORM_LANES;

// A thread's share of a copy. All its loads are on their way before any is stored.
template <typename T, int COUNT>
struct Share {
    T items[(COUNT + THREADS_A_TOKEN - 1) / THREADS_A_TOKEN];
    int first;

    DEVICE Share(const void* from, int thread, bool is_wanted) : first(is_wanted ? thread : COUNT) {
        UNROLL for (int at = 0; at < COUNT; at += THREADS_A_TOKEN) {
            if (first + at < COUNT) items[at / THREADS_A_TOKEN] = ((const T*)from)[first + at];
        }
    }

    DEVICE void store(void* to) const {
        UNROLL for (int at = 0; at < COUNT; at += THREADS_A_TOKEN) {
            if (first + at < COUNT) ((T*)to)[first + at] = items[at / THREADS_A_TOKEN];
        }
    }
};

DEVICE void file_as_pending(const Args& a, const Row& row, int token, int thread) {
    int position = row.position_of(token);
    bool is_pending = position >= row.next_base;
    Share<uint4, CHANNELS / 8> inputs(a.projected + (u64)token * PROJECTED, thread, position >= row.end() - INPUT_RING);
    Share<uint4, (KEYS + VALUES) / 8> k_and_v(a.convolved + (u64)token * CHANNELS + KEYS, thread, is_pending);
    Share<float, RATES> rates(a.rates + (u64)token * a.rate_stride, thread, is_pending);
    Pending& pending = a.pending[row.slot];
    inputs.store(pending.inputs[position % INPUT_RING]);
    k_and_v.store(pending.k_and_v[position % RING]);
    rates.store(pending.rates[position % RING]);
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
