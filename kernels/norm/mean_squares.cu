// mean_squares: the mean square of some columns of each row, for a norm that spans all heads.
// Shapes: a block a row; x is bf16 with rows `stride` apart, and bias f32; out [rows] f32.
// Needs:  width % 8 == 0.
// Bound:  memory, 2 * rows * width bytes; latency for small batches.
// Check:  the reference checks of OLMo 3; the order of the sum is fixed by the width alone.
#include "common/norm.cuh"

struct Args {
    const bf16* x;
    Optional<const float> bias;
    float* out;
    int width, stride;
};

KERNEL void __launch_bounds__(256) mean_squares(Args a) {
    __shared__ float warp_sums[8];
    start_next_kernel();
    wait_for_inputs();
    float squares = 0;
    for (int column = 8 * threadIdx.x; column < a.width; column += 8 * 256) {
        Eight x = load8(a.x + (u64)blockIdx.x * a.stride + column);
        if (a.bias) add(x, load8(a.bias + column));
        squares = add_squares(squares, x);
    }
    squares = sum_block<256>(squares, warp_sums);
    if (threadIdx.x == 0) a.out[blockIdx.x] = squares / a.width;
}
