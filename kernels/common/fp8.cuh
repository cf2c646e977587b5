// FP8 (e4m3), whose values are to be multiplied by scales. No token's scales depend on another token.
// A token's is a scaled row: `width` values, and then either one scale, or one for each BLOCK_COLUMNS, in a
// multiple of SCALE_BYTES that keeps rows aligned. A matrix of weights has all its values and then all its
// scales, so that streaming it reads no padding: one for each row, or for each block of each run of 8 rows,
// whose blocks are padded to a multiple of four.
#pragma once
#include "common/common.cuh"

// What a matmul's operands are.
enum Operand : int { BF16, FP8_ROWS, FP8_BLOCKS };

constexpr int BLOCK_COLUMNS = 128;
constexpr int SCALE_BYTES = 128;
constexpr float FP8_MAX = 448;

#if __CUDA_ARCH__ >= 890
// Values beyond the format's range become its largest.
DEVICE uint2 to_fp8(const Eight& e) {
    unsigned short pairs[4];
    UNROLL for (int i = 0; i < 4; i++) {
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pairs[i]) : "f"(e.v[2 * i + 1]), "f"(e.v[2 * i]));
    }
    return {pairs[0] | (u32)pairs[1] << 16, pairs[2] | (u32)pairs[3] << 16};
}

// To f16, which holds every FP8 value and takes one instruction a pair where bf16 takes five.
DEVICE uint4 from_fp8(uint2 bytes) {
    auto pair = [](unsigned short two) {
        u32 result;
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(result) : "h"(two));
        return result;
    };
    return {pair(bytes.x), pair(bytes.x >> 16), pair(bytes.y), pair(bytes.y >> 16)};
}

DEVICE float largest(const Eight& e, float so_far) {
    UNROLL for (int i = 0; i < 8; i++) so_far = fmaxf(so_far, fabsf(e.v[i]));
    return so_far;
}

DEVICE float scale_to_fit(float top) { return fmaxf(top, 1e-20f) / FP8_MAX; }

// The smallest scale at which a row fits. Each of a block's first `threads` brings the largest magnitude
// among its values, and they wait for each other.
DEVICE float smallest_scale(float top, u32 threads) {
    __shared__ u32 tops[32];
    u32 lane = threadIdx.x % 32, warp_top = __reduce_max_sync(ALL_LANES, __float_as_uint(top));
    if (lane == 0) tops[threadIdx.x / 32] = warp_top;
    sync_first(threads);
    top = __uint_as_float(__reduce_max_sync(ALL_LANES, lane < threads / 32 ? tops[lane] : 0));
    return scale_to_fit(top);
}

// A block's writer of one scaled row.
struct ScaledRow {
    char* start;
    float inverse;

    DEVICE ScaledRow(void* rows, u64 row, int width, float top) : start((char*)rows + row * (width + SCALE_BYTES)) {
        float scale = smallest_scale(top, blockDim.x);
        inverse = 1 / scale;
        if (threadIdx.x == 0) *(float*)(start + width) = scale;
    }

    DEVICE void store(int column, const Eight& e) const { *(uint2*)(start + column) = to_fp8(times(e, inverse)); }
};

// The scale of the block that 8 columns are in. Whole warps call it, with neighbouring columns in neighbouring
// lanes, and with zeros past the row's end.
DEVICE float block_scale(const Eight& e) {
    float top = largest(e, 0);
    UNROLL for (int gap = 1; gap < BLOCK_COLUMNS / 8; gap *= 2) top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, gap));
    return scale_to_fit(top);
}

// Writes 8 columns of a row that has a scale for each block. It is called as block_scale is.
DEVICE void store_in_blocks(void* rows, u64 row, int width, int column, const Eight& e) {
    constexpr int COLUMNS_A_RUN = SCALE_BYTES / sizeof(float) * BLOCK_COLUMNS;
    char* start = (char*)rows + row * (width + (width + COLUMNS_A_RUN - 1) / COLUMNS_A_RUN * SCALE_BYTES);
    float scale = block_scale(e);
    if (column >= width) return;
    if (column % BLOCK_COLUMNS == 0) ((float*)(start + width))[column / BLOCK_COLUMNS] = scale;
    *(uint2*)(start + column) = to_fp8(times(e, 1 / scale));
}
#endif
