// quantize_blocks: turns a matmul's input from bf16 into rows of FP8 with a scale for each block of columns.
// Shapes: a block for every 1024 columns of a row; from [rows, width] bf16; to as in fp8.cuh.
// Needs:  width % 16 == 0.
// Bound:  memory, 3 * rows * width bytes; latency for small batches.
// Check:  FP8 matmuls against float64 ones of the unquantized operands.
#include "common/fp8.cuh"

struct Args {
    const bf16* from;
    void* to;
    int width;
};

KERNEL void __launch_bounds__(128) quantize_blocks(Args a) {
    start_next_kernel();
    int blocks_each = (a.width + 1023) / 1024, column = blockIdx.x % blocks_each * 1024 + threadIdx.x * 8;
    u64 row = blockIdx.x / blocks_each;
    wait_for_inputs();
    store_in_blocks(a.to, row, a.width, column, column < a.width ? load8(a.from + row * a.width + column) : Eight{});
}
