// permute: puts the columns of a matmul's input in the order in which its weights are stored.
// Shapes: a block for every 256 columns of a row; from and to [rows, width] bf16; order [width], or one
//         for each expert with `groups`. A thread has 2 columns.
// Needs:  width % 2 == 0.
// Bound:  memory, 4 * rows * width bytes; latency for small batches.
// Check:  the matmuls' checks with an order; the reference checks of checkpoints with one.
#include "linear/groups.cuh"

struct Args {
    const bf16* from;
    u32* to;
    const int2* order;
    Optional<Groups> groups;
    int pairs;          // half the width
    bool x_is_one_row;  // which then stands for every group's
};

KERNEL void __launch_bounds__(128) permute(Args a) {
    start_next_kernel();
    int blocks_each = (a.pairs + 127) / 128, row = blockIdx.x / blocks_each;
    int pair = blockIdx.x % blocks_each * 128 + threadIdx.x, expert = 0;
    wait_for_inputs();
    if (a.groups) expert = a.groups->expert_of(row);
    if (pair >= a.pairs || expert < 0) return;
    int2 columns = a.order[expert * a.pairs + pair];
    const bf16* from = a.from + (a.x_is_one_row ? 0 : 2ull * row * a.pairs);
    a.to[(u64)row * a.pairs + pair] = from[columns.x] | (u32)from[columns.y] << 16;
}
