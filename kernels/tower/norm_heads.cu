// norm_heads: gives each head of the patches' queries, keys or values an RMS norm, and moves it to its place in qkv.
// Shapes: 16 lanes a head; x [patches, heads, dim] bf16; out [patches, 3, heads, dim], from the part's first head.
// Needs:  dim % 8 == 0 and dim <= 128.
// Bound:  memory, 4 * patches * heads * dim bytes.
// Check:  the reference checks of Gemma 4's tower.
#include "common/norm.cuh"

struct Args {
    const bf16* x;
    Norm norm;
    bf16* out;
    u32 patches, heads, dim;
};

KERNEL void __launch_bounds__(256) norm_heads(Args a) {
    start_next_kernel();
    u32 head = blockIdx.x * (blockDim.x / 16) + threadIdx.x / 16, patch = head / a.heads, column = threadIdx.x % 16 * 8;
    bool is_live = patch < a.patches && column < a.dim;
    wait_for_inputs();

    Eight x = is_live ? load8(a.x + (u64)head * a.dim + column) : Eight{};
    float inverse_rms = rsqrtf(sum_lanes<16>(add_squares(0, x)) / a.dim + a.norm.epsilon);
    if (!is_live) return;
    if (a.norm.gain) x = normed(x, inverse_rms, load8(a.norm.gain + column));
    store8(a.out + ((u64)head + 2 * patch * a.heads) * a.dim + column, x);
}
