// rope_append: adds biases, normalises queries, keys and values, turns queries and keys, and files
//              keys and values in their pages.
// Shapes: qkv [tokens, heads, HEAD_DIM] bf16 has the layer's PROJECTIONS: Q; or Q and K, whose output
//         is also the values; or Q, K and V. queries [tokens, HEADS, PADDED_DIM] and pool as in kv.cuh.
//         LANES threads share a head. Each has two chunks of 8 dimensions: those that turn together,
//         or past the first 2 * PAIRS dimensions, two neighbours.
// Needs:  HEAD_DIM % 16 == 0; PAIRS % 8 == 0; whole warps.
//         Attention multiplies a page's unwritten values by zero, so they are cleared here when
//         the page is first used: they could be NaN.
// Bound:  memory, 4 * tokens * (HEADS + 2 * KV_HEADS) * HEAD_DIM bytes.
// Check:  the reference checks, and those that poison the pool.
#include "attention/kv.cuh"
#include "common/fp8.cuh"
#include "common/norm.cuh"

// The queries, the keys or the values.
SHARED struct Part {
    Norm norm;
    Optional<const float> mean_squares;  // of each token, for a norm that spans all heads
};

struct Args {
    const bf16* qkv;
    Optional<const float> bias;
    Part parts[3];
    const Place* places;
    Optional<const float> turns;  // a token has `all_pairs` cosines, then as many sines
    bf16* queries;
    char* pool;
    u64 page_stride;
    int tokens, all_pairs;
    int stride;  // from one token's qkv to the next
    int query_period;  // if above zero, queries grow by query_beta * ln(1 + position / query_period)
    float query_beta;
    float key_factor, value_factor;  // bring them into the range of FP8
};

constexpr int LANES = PADDED_DIM / 16;
constexpr int ALL_HEADS = HEADS + (PROJECTIONS > 1 ? 2 * KV_HEADS : 0);
constexpr int PROJECTED_HEADS = HEADS + (PROJECTIONS - 1) * KV_HEADS;

DEVICE void turn(Eight (&x)[2], const Eight& cosine, const Eight& sine) {
    UNROLL for (int i = 0; i < 8; i++) {
        float first = x[0].v[i], second = x[1].v[i];
        x[0].v[i] = fmaf(first, cosine.v[i], -second * sine.v[i]);
        x[1].v[i] = fmaf(second, cosine.v[i], first * sine.v[i]);
    }
}

// Multiplies a head by an orthogonal Hadamard matrix, which changes no product of a query and a key.
// Without it a few large dimensions make up those products, and their FP8 errors cannot average out.
// Every lane of a warp must call it.
DEVICE void spread(Eight (&x)[2]) {
    auto at = [&](int i) -> float& { return x[i / 8].v[i % 8]; };
    UNROLL for (int gap = 1; gap < 16; gap *= 2) {
        UNROLL for (int i = 0; i < 16; i++) {
            if (i & gap) continue;
            float first = at(i), second = at(i + gap);
            at(i) = first + second, at(i + gap) = first - second;
        }
    }
    UNROLL for (int gap = 1; gap < LANES; gap *= 2) {
        float sign = threadIdx.x & gap ? -1 : 1;
        UNROLL for (int i = 0; i < 16; i++) at(i) = fmaf(at(i), sign, __shfl_xor_sync(ALL_LANES, at(i), gap));
    }
    UNROLL for (int i = 0; i < 16; i++) at(i) *= 1 / sqrtf(PADDED_DIM);
}

DEVICE void store(char* block, int token, int chunk, const Eight& x) {
#if FP8_KV
    *(uint2*)(block + chunk_offset(token, chunk) / SHRINKAGE) = to_fp8(x);
#else
    store8((bf16*)(block + chunk_offset(token, chunk)), x);
#endif
}

KERNEL void __launch_bounds__(128) rope_append(const __grid_constant__ Args a) {
    start_next_kernel();
    u32 thread = blockIdx.x * blockDim.x + threadIdx.x;
    int lane = thread % LANES, head = thread / LANES % ALL_HEADS, t = thread / LANES / ALL_HEADS;
    bool is_query = head < HEADS, is_value = head >= HEADS + KV_HEADS;
    int head_in_part = is_query ? head : (head - HEADS) % KV_HEADS;
    const Part& part = a.parts[is_query ? 0 : is_value ? 2 : 1];
    bool turns = lane * 8 < PAIRS;
    auto chunk = [&](int h) { return turns ? lane + h * PAIRS / 8 : 2 * lane + h; };
    // Lanes beyond the head's real size write the dimensions that pad it.
    bool real = t < a.tokens && lane * 16 < HEAD_DIM, is_normed = real && part.norm.gain;
    auto column = [&](int h) { return (head < PROJECTED_HEADS ? head : head - KV_HEADS) * HEAD_DIM + 8 * chunk(h); };
    Eight gain[2], bias[2];
    UNROLL for (int h = 0; h < 2; h++) {
        if (is_normed) gain[h] = load8(part.norm.gain + (part.mean_squares ? head_in_part * HEAD_DIM : 0) + 8 * chunk(h));
        if (real && a.bias) bias[h] = load8(a.bias + column(h));
    }
    Place place = t < a.tokens ? a.places[t] : Place{0, -1};
    bool is_turned = real && turns && !is_value;
    Eight cosine, sine;
    if (is_turned) {
        cosine = load8(a.turns + (u64)t * 2 * a.all_pairs + 8 * lane);
        sine = load8(a.turns + (u64)t * 2 * a.all_pairs + a.all_pairs + 8 * lane);
    }
    wait_for_inputs();

    // Both chunks are on their way before either is used.
    uint4 chunks[2] = {};
    UNROLL for (int h = 0; h < 2; h++) {
        if (real) chunks[h] = *(const uint4*)(a.qkv + (u64)t * a.stride + column(h));
    }
    Eight x[2] = {widen(chunks[0]), widen(chunks[1])};
    if (real && a.bias) add(x[0], bias[0]), add(x[1], bias[1]);

    if (__any_sync(ALL_LANES, is_normed)) {
        float mean_square = sum_lanes<LANES>(add_squares(add_squares(0, x[0]), x[1])) / HEAD_DIM;
        if (is_normed && part.mean_squares) mean_square = part.mean_squares[t];
        float inverse_rms = rsqrtf(mean_square + part.norm.epsilon);
        UNROLL for (int h = 0; is_normed && h < 2; h++) x[h] = normed(x[h], inverse_rms, gain[h]);
    }
    if (is_turned) turn(x, cosine, sine);
    if (FP8_KV) {
        Eight spread_out[2] = {x[0], x[1]};
        spread(spread_out);
        float factor = is_query ? 1 : is_value ? a.value_factor : a.key_factor;
        UNROLL for (int h = 0; h < 2; h++) x[h] = times(is_value ? x[h] : spread_out[h], factor);
    }
    if (is_query && a.query_period) {
        float factor = fmaf(a.query_beta, logf(1 + place.position / a.query_period), 1);
        UNROLL for (int h = 0; h < 2; h++) x[h] = times(x[h], factor);
    }
    if (place.page < 0) return;

    UNROLL for (int h = 0; h < 2; h++) {
        if (is_query) {
            auto pair = [&](int i) { return pack_operands(x[h].v[i], x[h].v[i + 1]); };
            *(uint4*)(a.queries + ((u64)t * HEADS + head) * PADDED_DIM + chunk(h) * 8) = {pair(0), pair(2), pair(4), pair(6)};
            continue;
        }
        char* block = a.pool + place.page * a.page_stride + block_in_page(head_in_part, is_value);
        int token = place.in_page;
        store(block, token, chunk(h), x[h]);
        if (is_value && place.clear_tail) {
            while (++token < PAGE_TOKENS) store(block, token, chunk(h), Eight{});
        }
    }
}
