// Stores the tensor cores' sums. Whole warps call these.
#pragma once
#include "common/activation.cuh"

enum Epilogue : int { STORE_BF16, STORE_F32, ACTIVATE };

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

// Stores a warp's sums of a tile whose operands changed places: 16 columns from `column`, or 8 if the row ends there.
// Of each 8 rows, a thread holds 2 from lane % 4 * 2, of column lane / 4 and the one 8 on.
template <typename Matmul, int SUMS>
DEVICE void store_swapped(const Matmul& a, const float (&sum)[SUMS], int first_row, int end_row, int column) {
    int within = threadIdx.x % 32 / 4;
    bool has_high = column + 8 < a.n;
    UNROLL for (int i = 0; i < SUMS / 2; i++) {
        int row = first_row + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
        if (row >= end_row) continue;
        float low = sum[i / 2 * 4 + i % 2], high = sum[i / 2 * 4 + i % 2 + 2];
        u64 first = (u64)row * a.n + column;
        u32 rounded = pack(low, high);
        if (a.epilogue == ACTIVATE) {
            ((bf16*)a.out)[first / 2 + within] = pack(gated(a.activation, low_half(rounded), high_half(rounded)), 0);
        } else if (a.epilogue == STORE_BF16) {
            ((bf16*)a.out)[first + within] = rounded;
            if (has_high) ((bf16*)a.out)[first + 8 + within] = rounded >> 16;
        } else {
            ((float*)a.out)[first + within] = low;
            if (has_high) ((float*)a.out)[first + 8 + within] = high;
        }
    }
}
