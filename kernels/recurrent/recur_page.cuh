// The part of recur.cu's work on a page of tokens that does not depend on the state.
#pragma once
#include "common/ampere.cuh"
#include "recurrent/recurrent.cuh"

// What one head has of its own.
SHARED struct Head {
    float dt_bias;
    float rate;  // decay = exp(-rate * dt)
    float skip;  // y gains skip * v
};

struct Args {
    Step* step;
    States states;
    const bf16* projected;
    const bf16* convolved;
    const float* rates;
    const Head* heads;
    bf16* y;
    int rate_stride;
    int batch;  // the pages that are prepared side by side, each by a warp
};

constexpr int THREADS = 2 * SLAB_COLUMNS;
constexpr int KEY_STEPS = KEY_DIM / 16;
static_assert(PAGE_TOKENS == 16);

DEVICE int head_of(int slab) { return slab * SLAB_COLUMNS / VALUE_DIM; }

// The place in its page of a lane's token i.
DEVICE int own_token(int i) { return i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2; }

// A [16, 16] matrix in bf16, laid out as mma's first operand.
struct alignas(16) Rounded {
    u32 words[4];
};

// A [16, 16] product, as mma leaves it in a lane: rows lane / 4 and 8 on, in the columns of its own tokens.
struct Square {
    float sums[2][4] = {};

    DEVICE float& at(int row, int token) { return sums[token / 2][2 * row + token % 2]; }
    // One of the two values that make a word of `Rounded`.
    DEVICE float& in_word(int word, int half) { return at(word % 2, word / 2 * 2 + half); }

    // Adds a * transpose(b).
    DEVICE void add_product(const Rounded& a, const Rounded& b) {
        UNROLL for (int half = 0; half < 2; half++) mma(sums[half], a.words, b.words[half], b.words[half + 2]);
    }

    DEVICE Rounded rounded() {
        Rounded all;
        UNROLL for (int i = 0; i < 4; i++) all.words[i] = pack(in_word(i, 0), in_word(i, 1));
        return all;
    }
};

// 16 columns of a page's q or k.
template <bool TRANSPOSED>
DEVICE Rounded load_keys(const bf16 (&from)[PAGE_TOKENS][KEY_DIM + 8], int step) {
    u32 x[4];
    load_matrices<TRANSPOSED>(x, shared_address(&from[threadIdx.x % 16][16 * step + threadIdx.x % 32 / 16 * 8]));
    return {x[0], x[TRANSPOSED ? 2 : 1], x[TRANSPOSED ? 1 : 2], x[3]};
}

// Those of one token of a page, in lane t and t + 16, as they were projected.
struct Rates {
    float dt = 0, beta = 0;
    bool exists;

    DEVICE Rates(const Args& a, const Row& row, int slab, int first) {
        int position = first + threadIdx.x % 16;
        const float* all = position < row.start ? a.states.pending[row.slot].rates[position % RING]
                                                : a.rates + (u64)row.token_at(position) * a.rate_stride;
        exists = position < row.end();
        if (exists) dt = all[head_of(slab)];
        if (exists && DELTA) beta = all[HEADS + head_of(slab)];
    }
};

// The order of the sum follows from the token's place alone.
DEVICE float running_sum(float sum) {
    UNROLL for (int gap = 1; gap < PAGE_TOKENS; gap *= 2) {
        float earlier = __shfl_up_sync(ALL_LANES, sum, gap, PAGE_TOKENS);
        if (threadIdx.x % PAGE_TOKENS >= gap) sum += earlier;
    }
    return sum;
}

// The inverse of I + lower, where `lower` is zero from its diagonal on. No row depends on a later one.
DEVICE Square invert(Square& lower) {
    Square inverse;
    UNROLL for (int i = 0; i < 4; i++) inverse.at(i / 2, i) = own_token(i % 2) == threadIdx.x % 32 / 4;
    UNROLL for (int t = PAGE_TOKENS - 1; t > 0; t--) {
        UNROLL for (int row = t / 8; row < 2; row++) {
            float known = __shfl_sync(ALL_LANES, inverse.at(row, t / 8 * 2 + t % 2), t % 8 / 2, 4);
            UNROLL for (int i = 0; i < (t > 8 ? 4 : 2); i++) {
                float by = __shfl_sync(ALL_LANES, lower.at(t / 8, i), t % 8 * 4 + threadIdx.x % 4);
                inverse.at(row, i) = fmaf(-known, by, inverse.at(row, i));
            }
        }
    }
    return inverse;
}

struct alignas(16) Decays {
    float since_state, to_page_end;
    float dt;
};

// Pending tokens have no q, and missing ones are zeros. The padding spreads rows over the banks.
struct Page {
    bf16 q[PAGE_TOKENS][KEY_DIM + 8], k[PAGE_TOKENS][KEY_DIM + 8], v[PAGE_TOKENS][SLAB_COLUMNS + 8];
    // For each lane, its part of two matrices with a row for each token t, and a column for each j <= t.
    Rounded scores[32];   // what t reads of j's u
    Rounded updates[32];  // with DELTA, what t's u takes of j's v - read(k), were the page otherwise empty
    Decays decays[PAGE_TOKENS];

    // The whole block calls this.
    DEVICE void start_copying(const Args& a, const Row& row, int slab, int first) {
        constexpr int LANES = THREADS / PAGE_TOKENS;
        int t = threadIdx.x / LANES, column = threadIdx.x % LANES * 8, position = first + t;
        bool is_pending = position < row.start, exists = position < row.end();
        const bf16* own = a.convolved + (u64)row.token_at(position) * CHANNELS;
        const bf16* k_and_v = is_pending ? a.states.pending[row.slot].k_and_v[position % RING] : own + KEYS;
        auto copy = [&](bf16* to, const bf16* from, bool is_there) {
            if (is_there) start_chunk_copy(shared_address(to), from);
            else *(uint4*)to = {};
        };
        int first_key = head_of(slab) / (HEADS / KEY_HEADS) * KEY_DIM;
        UNROLL for (int at = 0; at < KEY_DIM; at += 8 * LANES) {
            if (at + column >= KEY_DIM) continue;
            copy(&q[t][at + column], own + first_key + at + column, exists && !is_pending);
            copy(&k[t][at + column], k_and_v + first_key + at + column, exists);
        }
        copy(&v[t][column], k_and_v + KEYS + slab * SLAB_COLUMNS + column, exists);
    }

    // One warp calls this.
    DEVICE void prepare(const Head& head, const Rates& rates) {
        int lane = threadIdx.x % 32;
        Square reads, overlaps;
        UNROLL for (int step = 0; step < KEY_STEPS; step++) {
            Rounded keys = load_keys<false>(k, step);
            reads.add_product(load_keys<false>(q, step), keys);
            if (DELTA) overlaps.add_product(keys, keys);
        }
        float raw = rates.dt + head.dt_bias, dt = !rates.exists ? 0 : raw > 20 ? raw : log1pf(expf(raw));
        float beta = sigmoid(rates.beta), sum = running_sum(-head.rate * dt);
        decays[lane % PAGE_TOKENS] = {__expf(sum), __expf(__shfl_sync(ALL_LANES, sum, PAGE_TOKENS - 1) - sum), dt};

        UNROLL for (int i = 0; i < 8; i++) {
            int t = lane / 4 + i / 4 * 8, j = own_token(i % 4);
            float between = __expf(__shfl_sync(ALL_LANES, sum, t) - __shfl_sync(ALL_LANES, sum, j));
            float written = __shfl_sync(ALL_LANES, beta, t) * between;
            reads.at(i / 4, i % 4) *= j <= t ? between : 0;
            overlaps.at(i / 4, i % 4) *= j < t ? written : 0;
        }
        scores[lane] = reads.rounded();
        if (!DELTA) return;
        Square inverse = invert(overlaps);
        UNROLL for (int i = 0; i < 8; i++) inverse.at(i / 4, i % 4) *= __shfl_sync(ALL_LANES, beta, own_token(i % 4));
        updates[lane] = inverse.rounded();
    }
};
static_assert(sizeof(Page) == PAGE_BYTES);
