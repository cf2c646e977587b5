// rope_append: adds biases, normalises and turns queries and keys, and files keys and values in
//              their pages.
// Shapes: qkv [tokens, HEADS + 2 * KV_HEADS, HEAD_DIM] bf16; queries [tokens, HEADS, PADDED_DIM]
//         and pool as in kv.cuh. A thread has 8 dimensions from each half of one head.
// Needs:  HEAD_DIM % 16 == 0; whole warps. bias and the norm weights may be null.
//         Attention multiplies a page's unwritten values by zero, so they are cleared here when
//         the page is first used: they could be NaN.
// Bound:  memory, 4 * tokens * (HEADS + 2 * KV_HEADS) * HEAD_DIM bytes.
// Check:  the reference checks, and those that poison the pool.
#include "fp8.cuh"
#include "kv.cuh"

struct Args {
    const bf16* qkv;
    const float* bias;
    const float* query_norm;
    const float* key_norm;
    const Place* places;
    const float* turns;
    bf16* queries;
    char* pool;
    int tokens;
    float epsilon;
};

constexpr int ALL_HEADS = HEADS + 2 * KV_HEADS;
constexpr int LANES = PADDED_DIM / 16;
constexpr int HALF = HEAD_DIM / 2;

// Every lane of a warp must call it, whether or not its head `is_normed`.
DEVICE void normalise(Eight (&x)[2], bool is_normed, const Eight (&weight)[2], float epsilon) {
    float squares = 0;
    UNROLL for (int i = 0; i < 16; i++) squares = fmaf(x[i / 8].v[i % 8], x[i / 8].v[i % 8], squares);
    float scale = rsqrtf(sum_lanes<LANES>(squares) / HEAD_DIM + epsilon);
    if (!is_normed) return;
    UNROLL for (int i = 0; i < 16; i++) x[i / 8].v[i % 8] = x[i / 8].v[i % 8] * scale * weight[i / 8].v[i % 8];
}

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

KERNEL void __launch_bounds__(128) rope_append(Args a) {
    start_next_kernel();
    u32 thread = blockIdx.x * blockDim.x + threadIdx.x;
    int lane = thread % LANES, head = thread / LANES % ALL_HEADS, t = thread / LANES / ALL_HEADS;
    int dim = lane * 8;
    bool is_query = head < HEADS, is_value = head >= HEADS + KV_HEADS;
    // Lanes beyond the head's real size write the dimensions that pad it.
    bool real = t < a.tokens && dim < HALF;
    bool is_normed = a.query_norm && real && !is_value;
    Eight weight[2];
    UNROLL for (int h = 0; h < 2; h++) {
        if (is_normed) weight[h] = load8((is_query ? a.query_norm : a.key_norm) + h * HALF + dim);
    }
    wait_for_inputs();

    Place place = t < a.tokens ? a.places[t] : Place{0, -1};
    Eight x[2] = {}, cosine = {}, sine = {};
    if (real) {
        UNROLL for (int h = 0; h < 2; h++) {
            int column = head * HEAD_DIM + h * HALF + dim;
            x[h] = load8(a.qkv + (u64)t * ALL_HEADS * HEAD_DIM + column);
            if (a.bias) add(x[h], load8(a.bias + column));
        }
        cosine = load8(a.turns + (u64)t * HEAD_DIM + dim);
        sine = load8(a.turns + (u64)t * HEAD_DIM + HALF + dim);
    }
    if (a.query_norm) normalise(x, is_normed, weight, a.epsilon);
    Eight turned[2] = {x[0], x[1]};
    turn(turned, cosine, sine);
    if (FP8_KV) spread(turned);
    if (!is_value) x[0] = turned[0], x[1] = turned[1];
    if (place.page < 0) return;

    UNROLL for (int h = 0; h < 2; h++) {
        int chunk = real ? lane + h * HALF / 8 : 2 * lane + h;
        if (is_query) {
            auto pair = [&](int i) { return pack_operands(x[h].v[i], x[h].v[i + 1]); };
            *(uint4*)(a.queries + ((u64)t * HEADS + head) * PADDED_DIM + chunk * 8) = {pair(0), pair(2), pair(4), pair(6)};
            continue;
        }
        char* block = a.pool + block_offset(place.page, (head - HEADS) % KV_HEADS, is_value);
        int token = place.in_page;
        store(block, token, chunk, x[h]);
        if (is_value && place.clear_tail) {
            while (++token < PAGE_TOKENS) store(block, token, chunk, Eight{});
        }
    }
}
