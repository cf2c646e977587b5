// turn_heads: copies `width` values of each head, and turns the first ROPE_DIM of them.
// Shapes: a thread for every 8 values; from and to are bf16, and strides count values.
// Needs:  width and the strides are multiples of 8.
// Bound:  memory, 4 * tokens * heads * width bytes.
// Check:  the reference checks of the latent families.
#include "latent/rotary.cuh"

struct Args {
    const bf16* from;
    bf16* to;
    Rotary rotary;
    u32 tokens, heads, width;
    u32 from_token_stride, from_head_stride, to_head_stride;
};

KERNEL void __launch_bounds__(256) turn_heads(const __grid_constant__ Args a) {
    start_next_kernel();
    u32 thread = blockIdx.x * blockDim.x + threadIdx.x, chunks = a.width / 8;
    u32 dim = thread % chunks * 8, head = thread / chunks % a.heads, t = thread / chunks / a.heads;
    wait_for_inputs();
    if (t >= a.tokens) return;
    Eight x = a.rotary.load(a.from + (u64)t * a.from_token_stride + head * a.from_head_stride, dim);
    store8(a.to + ((u64)t * a.heads + head) * a.to_head_stride + dim, a.rotary.turned(x, t, dim));
}
