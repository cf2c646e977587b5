// FP8 (e4m3). Each row has its own scale, by which its values are to be multiplied, whether it is a
// token or an output channel, so no row depends on another. A token's is a scaled row: `width` values,
// then its scale at the start of SCALE_BYTES that keep rows aligned. A matrix of weights has all its
// values and then all its scales, so that streaming it reads no padding.
#pragma once
#include "common/common.cuh"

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

// The smallest scale at which a row fits. Each of a block's first `threads` brings the largest magnitude
// among its values, and they wait for each other.
DEVICE float smallest_scale(float top, u32 threads) {
    __shared__ u32 tops[32];
    u32 lane = threadIdx.x % 32, warp_top = __reduce_max_sync(ALL_LANES, __float_as_uint(top));
    if (lane == 0) tops[threadIdx.x / 32] = warp_top;
    sync_first(threads);
    top = __uint_as_float(__reduce_max_sync(ALL_LANES, lane < threads / 32 ? tops[lane] : 0));
    return fmaxf(top, 1e-20f) / FP8_MAX;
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
#endif

DEVICE float scale_of(const char* rows, u64 row, int width) {
    return __ldcg((const float*)(rows + row * (width + SCALE_BYTES) + width));
}
