// convolve: the causal convolution of q, k and v, and its SiLU. With DELTA, q and k are then normalised.
// Shapes: a block for every 1024 channels of a token; projected [tokens, PROJECTED] and out [tokens, CHANNELS]
//         bf16; weights [TAPS, CHANNELS] and bias [CHANNELS] f32. A thread has 8 channels.
// Needs:  KEY_DIM a power of two from 32 to 256.
// Bound:  memory, 4 * tokens * CHANNELS bytes; latency for small batches.
// Check:  the reference checks of the hybrid families.
#include "common/norm.cuh"
#include "recurrent/recurrent.cuh"

struct Args {
    Step* step;
    States states;
    const bf16* projected;
    const float* weights;
    Optional<const float> bias;
    bf16* out;
    float l2_epsilon;
};

constexpr int BLOCKS_A_TOKEN = (CHANNELS + 1023) / 1024;

KERNEL void __launch_bounds__(128) convolve(const __grid_constant__ Args a) {
    start_next_kernel();
    int token = blockIdx.x / BLOCKS_A_TOKEN, first = blockIdx.x % BLOCKS_A_TOKEN * 1024 + threadIdx.x * 8;
    if (token >= a.step->num_tokens) return wait_for_inputs();
    // Lanes past the last channel still take part in the sums over lanes.
    int channel = min(first, CHANNELS - 8);
    Row row = a.step->rows()[a.step->tokens()[token].row];
    Eight weights[TAPS], x = a.bias ? load8(a.bias + channel) : Eight{};
    UNROLL for (int tap = 0; tap < TAPS; tap++) weights[tap] = load8(a.weights + tap * CHANNELS + channel);
    wait_for_inputs();

    uint4 inputs[TAPS];
    UNROLL for (int tap = 0; tap < TAPS; tap++) {
        inputs[tap] = a.states.input(row, a.projected, row.position_of(token) - (TAPS - 1) + tap, channel);
    }
    UNROLL for (int tap = 0; tap < TAPS; tap++) {
        Eight input = widen(inputs[tap]);
        UNROLL for (int i = 0; i < 8; i++) x.v[i] = fmaf(weights[tap].v[i], input.v[i], x.v[i]);
    }
    UNROLL for (int i = 0; i < 8; i++) x.v[i] = silu(x.v[i]);
    if (DELTA) {
        float factor = rsqrtf(sum_lanes<KEY_DIM / 8>(add_squares(0, x)) + a.l2_epsilon);
        if (channel < 2 * KEYS) x = times(x, channel < KEYS ? factor * (1 / sqrtf(KEY_DIM)) : factor);
    }
    if (first < CHANNELS) store8(a.out + (u64)token * CHANNELS + channel, x);
}
