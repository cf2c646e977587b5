// choose_keys: lists each token's TOP_K keys with the highest scores, the earlier first among equals, in the order
//              of their positions. It finds the lowest chosen score 11 bits at a time, with no sort.
// Shapes: see index_work.cuh; a block a token.
// Needs:  index_scores before it. NaN scores still give distinct, valid keys.
// Bound:  latency; L2, from which it reads the scores five times.
// Check:  the same lists as a stable sort, with many ties.
#include "latent/index_work.cuh"

constexpr int THREADS = 512, WARPS = THREADS / 32;
constexpr int DIGIT_BITS = 11, DIGITS = 1 << DIGIT_BITS, EACH_THREAD = DIGITS / THREADS;

// The sum of `x` over the threads before this one.
DEVICE int sum_before(int x) {
    __shared__ int warp_sums[WARPS];
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32, through = x;
    UNROLL for (int gap = 1; gap < 32; gap *= 2) {
        int lower = __shfl_up_sync(ALL_LANES, through, gap);
        if (lane >= gap) through += lower;
    }
    __syncthreads();
    if (lane == 31) warp_sums[warp] = through;
    __syncthreads();
    return through - x + __reduce_add_sync(ALL_LANES, lane < warp ? warp_sums[lane] : 0);
}

// Calls `use(position, ordered score, whether it exists)` in whole warps, each of which has a run of the keys.
template <typename Use>
DEVICE void for_each_key(const Chooser& chooser, Use use) {
    constexpr int AT_ONCE = 8;
    int run = (chooser.keys + THREADS - 1) / THREADS * 32, start = threadIdx.x / 32 * run;
    int end = min(start + run, chooser.keys), lane = threadIdx.x % 32;
    for (int first = start; first < end; first += 32 * AT_ONCE) {
        float scores[AT_ONCE];
        UNROLL for (int i = 0; i < AT_ONCE; i++) scores[i] = __ldcg(chooser.scores + min(first + 32 * i + lane, end - 1));
        UNROLL for (int i = 0; i < AT_ONCE; i++) use(first + 32 * i + lane, ordered(scores[i]), first + 32 * i + lane < end);
    }
}

// The lowest chosen score, and how many of the keys that have it are chosen.
struct Threshold {
    u32 score;
    int ties;
};

DEVICE Threshold find_threshold(const Chooser& chooser) {
    __shared__ int counts[DIGITS];  // from the highest digit down
    __shared__ Threshold found;
    Threshold so_far = {0, TOP_K};
    ROLLED for (int open_bits = 32; open_bits > 0; open_bits -= DIGIT_BITS) {
        int shift = max(open_bits - DIGIT_BITS, 0), first = threadIdx.x * EACH_THREAD, own = 0;
        UNROLL for (int i = 0; i < EACH_THREAD; i++) counts[first + i] = 0;
        __syncthreads();
        for_each_key(chooser, [&](int, u32 score, bool exists) {
            bool matches = (u64)(score ^ so_far.score) >> open_bits == 0;
            if (exists && matches) atomicAdd(counts + (~score >> shift) % DIGITS, 1);
        });
        __syncthreads();
        UNROLL for (int i = 0; i < EACH_THREAD; i++) own += counts[first + i];
        int wanted = so_far.ties - sum_before(own);
        UNROLL for (int i = first; i < first + EACH_THREAD; i++) {
            if (0 < wanted && wanted <= counts[i]) found = {so_far.score | (u32)(DIGITS - 1 - i) << shift, wanted};
            wanted -= counts[i];
        }
        __syncthreads();
        so_far = found;
    }
    return so_far;
}

KERNEL void __launch_bounds__(THREADS) choose_keys(const __grid_constant__ Args a) {
    start_next_kernel();
    Chooser chooser(a, blockIdx.x);
    auto choose = [&](int place, int position) {
        a.chosen[(u64)chooser.token * TOP_K + place] = chooser.table[position / PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS;
    };
    wait_for_inputs();
    if (chooser.keys <= TOP_K) {
        for (int position = threadIdx.x; position < chooser.keys; position += THREADS) choose(position, position);
        return;
    }

    Threshold threshold = find_threshold(chooser);
    int above = 0, ties = 0;
    for_each_key(chooser, [&](int, u32 score, bool exists) {
        above += exists && score > threshold.score;
        ties += exists && score == threshold.score;
    });
    above = __shfl_sync(ALL_LANES, sum_before(above), 0), ties = __shfl_sync(ALL_LANES, sum_before(ties), 0);
    u32 earlier_lanes = (1u << threadIdx.x % 32) - 1;
    for_each_key(chooser, [&](int position, u32 score, bool exists) {
        bool is_above = exists && score > threshold.score, is_tie = exists && score == threshold.score;
        u32 above_lanes = __ballot_sync(ALL_LANES, is_above), tie_lanes = __ballot_sync(ALL_LANES, is_tie);
        int ties_before = ties + __popc(tie_lanes & earlier_lanes);
        int place = above + __popc(above_lanes & earlier_lanes) + min(ties_before, threshold.ties);
        if (is_above || (is_tie && ties_before < threshold.ties)) choose(place, position);
        above += __popc(above_lanes), ties += __popc(tie_lanes);
    });
}
