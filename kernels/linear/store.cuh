// Stores the tensor cores' sums in 16-byte runs. Whole warps call these.
#pragma once
#include "common/common.cuh"

// Each of four neighbouring lanes brings its 2 columns of four runs of 8, and gets one whole run.
DEVICE uint4 exchange_runs(u32 first, u32 second, u32 third, u32 fourth) {
    auto trade = [&](u32& low, u32& high, int gap) {
        bool is_high = threadIdx.x & gap;
        u32 got = __shfl_xor_sync(ALL_LANES, is_high ? low : high, gap);
        low = is_high ? got : low, high = is_high ? high : got;
    };
    trade(first, second, 1), trade(third, fourth, 1);
    trade(first, third, 2), trade(second, fourth, 2);
    return {first, second, third, fourth};
}

// Stores RUNS runs of 8 bf16 columns, of which `live` exist. `pair(j)` is a thread's 2 columns of run j.
template <int RUNS, typename Pair>
DEVICE void store_runs(bf16* out, int live, Pair pair) {
    int lane = threadIdx.x % 4;
    UNROLL for (int j = 0; j + 4 <= RUNS; j += 4) {
        uint4 run = exchange_runs(pair(j), pair(j + 1), pair(j + 2), pair(j + 3));
        if (j + lane < live) ((uint4*)out)[j + lane] = run;
    }
    UNROLL for (int j = RUNS / 4 * 4; j < RUNS; j++) {
        if (j < live) ((u32*)out)[4 * j + lane] = pair(j);
    }
}
