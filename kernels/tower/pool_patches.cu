// pool_patches: out = (factor * the sum of `count` rows - bias) * scale.
// Shapes: a thread has 8 values; x [rows, count, width] and out [rows, width] bf16; bias and scale [width] f32.
// Needs:  width % 8 == 0; both bias and scale, or neither.
// Bound:  memory, 2 * rows * count * width bytes.
// Check:  the reference checks of Gemma's towers.
#include "common/common.cuh"

struct Args {
    const bf16* x;
    Optional<const float> bias, scale;
    bf16* out;
    u32 rows, count, width;
    float factor;
};

KERNEL void __launch_bounds__(256) pool_patches(Args a) {
    start_next_kernel();
    u32 thread = blockIdx.x * blockDim.x + threadIdx.x, row = thread / (a.width / 8), column = thread % (a.width / 8) * 8;
    wait_for_inputs();
    if (row >= a.rows) return;

    Eight sum = {};
    for (u32 i = 0; i < a.count; i++) add(sum, load8(a.x + ((u64)row * a.count + i) * a.width + column));
    sum = times(sum, a.factor);
    if (a.bias) {
        Eight bias = load8(a.bias + column), scale = load8(a.scale + column);
        UNROLL for (int i = 0; i < 8; i++) sum.v[i] = (sum.v[i] - bias.v[i]) * scale.v[i];
    }
    store8(a.out + (u64)row * a.width + column, sum);
}
