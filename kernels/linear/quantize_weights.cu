// quantize_weights: turns rows of bf16 into FP8, each with the scale that rounds it best. Doubling a
//                   scale only moves exponents, so the candidates span one octave.
// Shapes: a block a row; from [rows, width] bf16; values [rows, width] FP8; scales [rows] f32.
// Needs:  width % 8 == 0; a row of shared memory.
// Bound:  the bus, over which the rows come as they load.
// Check:  closer to the weights than with the smallest scale that holds them.
#include "common/fp8.cuh"

struct Args {
    const uint4* from;
    uint2* values;
    float* scales;
    int width;
};

constexpr int CANDIDATES = 32;
constexpr int WARPS = 8;

DEVICE float candidate(float smallest, int index) { return smallest * exp2f((float)index / CANDIDATES); }

DEVICE float squared_error(const Eight& e, float so_far) {
    uint4 rounded = from_fp8(to_fp8(e));
    u32 pairs[4] = {rounded.x, rounded.y, rounded.z, rounded.w};
    UNROLL for (int i = 0; i < 8; i++) {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)(pairs[i / 2] >> i % 2 * 16)));
        so_far = fmaf(value - e.v[i], value - e.v[i], so_far);
    }
    return so_far;
}

KERNEL void __launch_bounds__(32 * WARPS) quantize_weights(Args a) {
    extern __shared__ uint4 row[];
    __shared__ float errors[WARPS][CANDIDATES];
    int chunks = a.width / 8, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    u64 first = (u64)blockIdx.x * chunks;
    float top = 0;
    _Pragma("unroll 4") for (int i = threadIdx.x; i < chunks; i += 32 * WARPS) {
        top = largest(widen(row[i] = a.from[first + i]), top);
    }
    float smallest = smallest_scale(top, blockDim.x);

    // Each lane tries one candidate.
    float scale = candidate(smallest, lane), inverse = 1 / scale, error = 0;
    for (int i = warp; i < chunks; i += WARPS) error = squared_error(times(widen(row[i]), inverse), error);
    errors[warp][lane] = error;
    __syncthreads();
    error = 0;
    UNROLL for (int w = 0; w < WARPS; w++) error += errors[w][lane];
    u32 key = ordered(error * candidate(1, 2 * lane));
    int best = __ffs(__ballot_sync(ALL_LANES, key == __reduce_min_sync(ALL_LANES, key))) - 1;

    if (threadIdx.x == best) a.scales[blockIdx.x] = scale;
    inverse = __shfl_sync(ALL_LANES, inverse, best);
    for (int i = threadIdx.x; i < chunks; i += 32 * WARPS) a.values[first + i] = to_fp8(times(widen(row[i]), inverse));
}
