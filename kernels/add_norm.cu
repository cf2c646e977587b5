// add_norm: residual += (delta + bias) * delta_scale, then out = RMS norm of the residual.
// Shapes: a block of NORM_THREADS a row; residual, delta, out [rows, HIDDEN] bf16; weight, bias f32.
//         With `step`, row i of out is made from the token that row i of the logits follows, and
//         the residual is left as it is.
// Needs:  HIDDEN % 8 == 0. delta, bias and step may be null.
// Bound:  memory, 8 * rows * HIDDEN bytes; latency for small batches.
// Check:  the reference checks; the order of the sum is fixed by HIDDEN alone.
#include "fp8.cuh"
#include "step.cuh"

struct Args {
    bf16* residual;
    const bf16* delta;
    const float* bias;
    const float* weight;
    bf16* out;
    Step* step;
    float epsilon;
    float delta_scale;
    int quantize;  // whether out is scaled rows of FP8
};

constexpr int PASSES = (HIDDEN / 8 + NORM_THREADS - 1) / NORM_THREADS;

KERNEL void __launch_bounds__(NORM_THREADS) add_norm(Args a) {
    __shared__ float warp_sums[NORM_THREADS / 32];
    start_next_kernel();
    auto column = [](int pass) { return (pass * NORM_THREADS + (int)threadIdx.x) * 8; };

    Eight weight[PASSES], x[PASSES];
    UNROLL for (int p = 0; p < PASSES; p++) {
        if (column(p) < HIDDEN) weight[p] = load8(a.weight + column(p));
    }
    int token = blockIdx.x;
    if (a.step) token = token < a.step->num_logits ? a.step->logit_tokens()[token] : 0;
    wait_for_inputs();

    u64 row = (u64)token * HIDDEN;
    uint4 residual[PASSES], delta[PASSES];
    UNROLL for (int p = 0; p < PASSES; p++) {
        if (column(p) >= HIDDEN) continue;
        residual[p] = *(const uint4*)(a.residual + row + column(p));
        delta[p] = a.delta ? *(const uint4*)(a.delta + row + column(p)) : uint4{};
    }
    float squares = 0;
    UNROLL for (int p = 0; p < PASSES; p++) {
        if (column(p) >= HIDDEN) continue;
        x[p] = widen(delta[p]);
        if (a.bias) add(x[p], load8(a.bias + column(p)));
        Eight before = widen(residual[p]);
        UNROLL for (int i = 0; i < 8; i++) x[p].v[i] = fmaf(x[p].v[i], a.delta_scale, before.v[i]);
        if (!a.step) store8(a.residual + row + column(p), x[p]);
        UNROLL for (int i = 0; i < 8; i++) squares = fmaf(x[p].v[i], x[p].v[i], squares);
    }

    squares = sum_lanes<32>(squares);
    if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = squares;
    __syncthreads();
    squares = 0;
    UNROLL for (int w = 0; w < NORM_THREADS / 32; w++) squares += warp_sums[w];
    float scale = rsqrtf(squares / HIDDEN + a.epsilon);

    UNROLL for (int p = 0; p < PASSES; p++) {
        if (column(p) >= HIDDEN) continue;
        UNROLL for (int i = 0; i < 8; i++) x[p].v[i] = x[p].v[i] * scale * weight[p].v[i];
        if (!a.quantize) store8(a.out + (u64)blockIdx.x * HIDDEN + column(p), x[p]);
    }
#if __CUDA_ARCH__ >= 890
    if (!a.quantize) return;
    float top = 0;
    UNROLL for (int p = 0; p < PASSES; p++) top = column(p) < HIDDEN ? largest(x[p], top) : top;
    ScaledRow out(a.out, blockIdx.x, HIDDEN, top);
    UNROLL for (int p = 0; p < PASSES; p++) {
        if (column(p) < HIDDEN) out.store(column(p), x[p]);
    }
#endif
}
