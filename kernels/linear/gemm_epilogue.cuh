// What gemm.cu does with a tile's sums: the bias, the activation and the stores.
#pragma once
#include "linear/gemm_ring.cuh"

// Thread `lane` of a warp holds, of each 8 columns, 2 from lane % 4 * 2, in rows lane / 4 and 8 on.
// Whole warps call this. Each lane stores the row's first `columns`.
DEVICE void store_row(const Args& a, const float (&sum)[TILE_N / 2], int half, int row, int column, int columns) {
    int pair = threadIdx.x % 4;
    u64 first = (u64)row * a.n + column;
    auto rounded = [&](int run) { return pack(sum[4 * run + 2 * half], sum[4 * run + 2 * half + 1]); };
    if (a.epilogue == ACTIVATE) {
        // Gate and up are rounded first, as if they had been stored and activate.cu had read them.
        with_constant(a.activation, [&](Activation activation) {
            auto result = [&](int j) { return gated_pair(activation, rounded(2 * j), rounded(2 * j + 1)); };
            store_runs<TILE_N / 16>((bf16*)a.out + first / 2, columns / 16, result);
        });
    } else if (a.epilogue == STORE_BF16) {
        store_runs<TILE_N / 8>((bf16*)a.out + first, columns / 8, rounded);
    } else {
        float2* out = (float2*)((float*)a.out + first) + pair;
        UNROLL for (int j = 0; j < TILE_N / 8; j++) {
            if (8 * j < columns) out[4 * j] = {sum[4 * j + 2 * half], sum[4 * j + 2 * half + 1]};
        }
    }
}

DEVICE float bias_of(const Args& a, const Tile& tile, int column) {
    return tile.column + column < a.n ? a.bias[tile.w_row + column] : 0;
}

// Lanes load neighbouring columns and trade them, which takes fewer registers than loading their own.
DEVICE void add_bias(const Args& a, const Tile& tile, float (&sum)[TILE_N / 2]) {
    UNROLL for (int first = 0; first < TILE_N; first += 32) {
        float loaded = bias_of(a, tile, first + threadIdx.x % 32);
        UNROLL for (int i = first / 2; i < min(first + 32, TILE_N) / 2; i++) {
            sum[i] += __shfl_sync(ALL_LANES, loaded, i / 4 % 4 * 8 + threadIdx.x % 4 * 2 + i % 2);
        }
    }
}
