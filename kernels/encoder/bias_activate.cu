// bias_activate: x = activation(x + bias), after a matmul.
// Shapes: x [rows, width] bf16; bias [width] f32.
// Layout: a thread has 8 columns of THREAD_ROWS rows. The last rows go first, since the matmul has
//         left those in L2, and the next matmul starts with the first.
// Needs:  width % 8 == 0.
// Bound:  memory, 4 * rows * width bytes.
// Check:  within rounding of float64.
#include "encoder/ungated.cuh"

struct Args {
    bf16* x;
    Optional<const float> bias;
    int rows, width;
};

KERNEL void __launch_bounds__(256) bias_activate(Args a) {
    start_next_kernel();
    u32 index = blockIdx.x * blockDim.x + threadIdx.x, chunks = a.width / 8;
    int column = index % chunks * 8, last = a.rows - 1 - index / chunks * THREAD_ROWS;
    Eight bias = a.bias ? load8(a.bias + column) : Eight{};
    wait_for_inputs();

    auto at = [&](int i) { return (uint4*)(a.x + (u64)(last - i) * a.width + column); };
    uint4 loaded[THREAD_ROWS];
    UNROLL for (int i = 0; i < THREAD_ROWS; i++) {
        if (i <= last) loaded[i] = *at(i);
    }
    UNROLL for (int i = 0; i < THREAD_ROWS; i++) {
        if (i > last) break;
        Eight x = widen(loaded[i]);
        UNROLL for (int j = 0; j < 8; j++) x.v[j] = activated<(Ungated)ACTIVATION_INDEX>(x.v[j] + bias.v[j]);
        *at(i) = narrow(x);
    }
}
