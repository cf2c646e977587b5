// squared_relu: x = max(x + bias, 0) squared, for an MLP that has no gate.
// Shapes: a thread has 8 columns; x [rows, width] bf16; bias [width] f32.
// Needs:  width % 8 == 0.
// Bound:  memory, 4 * rows * width bytes; latency for small batches.
// Check:  the reference checks of Nemotron-H.
#include "common/common.cuh"

struct Args {
    bf16* x;
    Optional<const float> bias;
    u32 rows, width;
};

KERNEL void __launch_bounds__(256) squared_relu(Args a) {
    start_next_kernel();
    u64 first = ((u64)blockIdx.x * blockDim.x + threadIdx.x) * 8;
    wait_for_inputs();
    if (first >= (u64)a.rows * a.width) return;

    Eight x = load8(a.x + first);
    if (a.bias) add(x, load8(a.bias + first % a.width));
    UNROLL for (int i = 0; i < 8; i++) x.v[i] = x.v[i] < 0 ? 0 : x.v[i] * x.v[i];
    store8(a.x + first, x);
}
