// turn_patches: adds their bias to the patches' queries and keys, and turns them in place.
// Shapes: a thread has 2 pairs of a query and of its key; qkv [patches, 3, heads, dim] bf16; bias f32, like one
//         patch; turns [patches, 2, dim / 2].
// Layout: a head is cut into parts of 2 * gap, in which the two values of a pair are `gap` apart.
// Needs:  gap % 2 == 0.
// Bound:  memory, 8 * patches * heads * dim bytes.
// Check:  the reference checks of the models that take images.
#include "common/common.cuh"

struct Args {
    bf16* qkv;
    Optional<const float> bias;
    const float* turns;
    u32 patches, heads, dim, gap;
};

// x * cosines + sign * y * sines
DEVICE u32 turned(float2 x, float2 cosines, float sign, float2 y, float2 sines) {
    return pack(fmaf(x.x, cosines.x, sign * y.x * sines.x), fmaf(x.y, cosines.y, sign * y.y * sines.y));
}

KERNEL void __launch_bounds__(256) turn_patches(Args a) {
    start_next_kernel();
    u32 thread = blockIdx.x * blockDim.x + threadIdx.x, width = a.heads * a.dim;
    u32 patch = thread / (width / 4), head = thread / (a.dim / 4) % a.heads, pair = thread % (a.dim / 4) * 2;
    u32 first = head * a.dim + pair + pair / a.gap * a.gap;
    u32 columns[4] = {first, first + a.gap, width + first, width + first + a.gap};
    wait_for_inputs();
    if (patch >= a.patches) return;

    bf16* row = a.qkv + (u64)patch * 3 * width;
    const float* turns = a.turns + (u64)patch * a.dim + pair;
    float2 cosines = *(const float2*)turns, sines = *(const float2*)(turns + a.dim / 2), x[4];
    UNROLL for (int i = 0; i < 4; i++) {
        u32 both = *(const u32*)(row + columns[i]);
        float2 bias = a.bias ? *(const float2*)(a.bias + columns[i]) : float2{};
        x[i] = {low_half(both) + bias.x, high_half(both) + bias.y};
    }
    UNROLL for (int i = 0; i < 4; i++) *(u32*)(row + columns[i]) = turned(x[i], cosines, i % 2 ? 1 : -1, x[i ^ 1], sines);
}
