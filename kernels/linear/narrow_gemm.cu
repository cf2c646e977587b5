// narrow_gemm: out = x * transpose(w), for a w with few rows, such as a router's. Such a matrix is too small for
//              gemm.cu, whose sum over k is one long chain; here eight warps take a share of k each, and are
//              added in order.
// Shapes: x [tokens, HIDDEN] and w [stride, HIDDEN] bf16; out [tokens, stride] f32.
// Layout: a block keeps 16 rows of w in registers, and takes 8 tokens at a time. A lane reads
//         8 neighbouring values of k, which is the same shuffle of k for both operands.
// Needs:  HIDDEN % 8 == 0; stride % 16 == 0; a multiple of stride / 16 blocks.
// Bound:  latency; for large batches L2, from which x is read once for every 16 rows of w.
// Check:  the checks of experts.
#include "common/common.cuh"

struct Args {
    const bf16* x;
    const bf16* w;
    float* out;
    Optional<int> counters;  // which it zeroes for the next kernel
    int num_counters, tokens, stride;
    bool x_is_ready;  // whether all but the kernel just before have ended, and that one leaves x and out alone
};

constexpr int WARPS = 8;
constexpr int STEP_K = 32 * WARPS;
constexpr int STEPS = (HIDDEN + STEP_K - 1) / STEP_K;
// Those whose weights fit in registers.
constexpr int KEPT_STEPS = STEPS < 16 ? STEPS : 16;

DEVICE uint4 load(const bf16* matrix, int row, int step) {
    int k = step * STEP_K + threadIdx.x / 32 * 32 + threadIdx.x % 4 * 8;
    return k < HIDDEN ? *(const uint4*)(matrix + (u64)row * HIDDEN + k) : uint4{};
}

DEVICE void multiply(float (&sum)[4], uint4 upper, uint4 lower, uint4 x) {
    mma(sum, {upper.x, lower.x, upper.y, lower.y}, x.x, x.y);
    mma(sum, {upper.z, lower.z, upper.w, lower.w}, x.z, x.w);
}

KERNEL void __launch_bounds__(32 * WARPS) narrow_gemm(Args a) {
    __shared__ float shares[WARPS][8][16];
    start_next_kernel();
    int lane = threadIdx.x % 32, strips = a.stride / 16;
    int first_row = blockIdx.x % strips * 16, w_row = first_row + lane / 4;
    uint4 upper[KEPT_STEPS], lower[KEPT_STEPS];
    UNROLL for (int s = 0; s < KEPT_STEPS; s++) upper[s] = load(a.w, w_row, s), lower[s] = load(a.w, w_row + 8, s);
    if (!a.x_is_ready) wait_for_inputs();
    for (int i = threadIdx.x; blockIdx.x == 0 && i < a.num_counters; i += blockDim.x) a.counters[i] = 0;

    for (int first = blockIdx.x / strips * 8; first < a.tokens; first += gridDim.x / strips * 8) {
        int token = min(first + lane / 4, a.tokens - 1);
        uint4 x[KEPT_STEPS];
        UNROLL for (int s = 0; s < KEPT_STEPS; s++) x[s] = load(a.x, token, s);
        float sum[4] = {};
        UNROLL for (int s = 0; s < KEPT_STEPS; s++) multiply(sum, upper[s], lower[s], x[s]);
        for (int s = KEPT_STEPS; s < STEPS; s++) {
            multiply(sum, load(a.w, w_row, s), load(a.w, w_row + 8, s), load(a.x, token, s));
        }
        UNROLL for (int i = 0; i < 4; i++) shares[threadIdx.x / 32][lane % 4 * 2 + i % 2][lane / 4 + i / 2 * 8] = sum[i];
        __syncthreads();

        int row = threadIdx.x / 16, column = threadIdx.x % 16;
        if (row < 8 && first + row < a.tokens) {
            float total = 0;
            UNROLL for (int warp = 0; warp < WARPS; warp++) total += shares[warp][row][column];
            a.out[(u64)(first + row) * a.stride + first_row + column] = total;
        }
        __syncthreads();
    }
    if (a.x_is_ready) wait_for_inputs();
}
