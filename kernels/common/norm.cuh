// The parts of an RMS norm, x / sqrt(mean(x * x) + epsilon) * gain.
#pragma once
#include "common/common.cuh"

SHARED struct Norm {
    Optional<const float> gain;  // without it, x passes unchanged
    float epsilon;
};

DEVICE float add_squares(float so_far, const Eight& x) {
    UNROLL for (int i = 0; i < 8; i++) so_far = fmaf(x.v[i], x.v[i], so_far);
    return so_far;
}

// Every thread of a block of THREADS gets the same bits. `warp_sums` is shared memory that no warp
// still reads.
template <int THREADS>
DEVICE float sum_block(float x, float* warp_sums) {
    x = sum_lanes<32>(x);
    if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = x;
    __syncthreads();
    x = 0;
    UNROLL for (int w = 0; w < THREADS / 32; w++) x += warp_sums[w];
    return x;
}

DEVICE Eight normed(Eight x, float inverse_rms, const Eight& gain) {
    UNROLL for (int i = 0; i < 8; i++) x.v[i] = x.v[i] * inverse_rms * gain.v[i];
    return x;
}
