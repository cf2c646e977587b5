// copy_rows: copies rows, and keeps each value within bounds. It may work in place.
// Shapes: a thread has 8 values; x [rows, width] bf16; the rows of `out` are `stride` apart.
// Needs:  width % 8 == 0 and stride % 8 == 0.
// Bound:  memory, 4 * rows * width bytes.
// Check:  the reference checks of the models that take images; those of the small Gemma 4 have bounds.
#include "common/common.cuh"

struct Args {
    const bf16* x;
    bf16* out;
    u32 rows, width, stride;
    float least, most;
};

KERNEL void __launch_bounds__(256) copy_rows(Args a) {
    start_next_kernel();
    u32 thread = blockIdx.x * blockDim.x + threadIdx.x, row = thread / (a.width / 8), column = thread % (a.width / 8) * 8;
    wait_for_inputs();
    if (row >= a.rows) return;

    Eight x = load8(a.x + (u64)row * a.width + column);
    // Unlike fminf and fmaxf, comparisons let a NaN through.
    UNROLL for (float& value : x.v) value = value < a.least ? a.least : value > a.most ? a.most : value;
    store8(a.out + (u64)row * a.stride + column, x);
}
