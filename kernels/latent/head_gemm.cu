// head_gemm: multiplies each head of each token by that head's own matrix, summing over k in order.
// Shapes: a head has INPUTS values in x and OUTPUTS in out; its w is [OUTPUTS, INPUTS], or [INPUTS, OUTPUTS] if
//         TRANSPOSED. All are bf16, and strides count values.
// Layout: a warp keeps 8 * TILES outputs of one head's w in registers, and takes 16 tokens at a time. A lane reads
//         8 neighbouring values of k, which is the same shuffle of k for both operands, and has 2 * TILES
//         neighbouring outputs.
// Needs:  INPUTS, OUTPUTS and the strides are multiples of 8; INPUTS <= 512; TILES is 4, or 2 unless TRANSPOSED.
// Bound:  memory: w for few tokens, x and out for many.
// Check:  the reference checks of the latent families.
#include "common/common.cuh"

struct Args {
    const bf16* x;
    const bf16* w;
    bf16* out;
    u32 tokens, heads;
    u32 shares;  // how many warps have the same part of w
    u32 x_token_stride, x_head_stride, w_head_stride, out_token_stride, out_head_stride;
};

constexpr int STEPS = (INPUTS + 31) / 32;
constexpr int STRIPS = (OUTPUTS + 8 * TILES - 1) / (8 * TILES);

// For each step and tile, 8 values of k.
typedef u32 Weights[STEPS][TILES][4];

DEVICE uint4 load_if(bool exists, const bf16* from) { return exists ? *(const uint4*)from : uint4{}; }

DEVICE u32 transposed(u32 matrix) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
    return matrix;
}

DEVICE void load_weights(const bf16* w, int first_output, Weights& to) {
    int row = threadIdx.x % 32 / 4, quad = threadIdx.x % 4;
    UNROLL for (int step = 0; step < STEPS; step++) {
        UNROLL for (int i = 0; i < TILES; i++) {
            int k = 32 * step + (TRANSPOSED ? row / 2 * 8 + 2 * i + row % 2 : 8 * quad);
            int n = first_output + (TRANSPOSED ? 8 * quad : row / 2 * 2 * TILES + 2 * i + row % 2);
            uint4 got = load_if(k < INPUTS && n < OUTPUTS, w + (TRANSPOSED ? k * OUTPUTS + n : n * INPUTS + k));
            u32 words[4] = {got.x, got.y, got.z, got.w};
            UNROLL for (int j = 0; j < 4; j++) (TRANSPOSED ? to[step][j % TILES][i] : to[step][i][j]) = words[j];
        }
    }
    UNROLL for (int i = 0; TRANSPOSED && i < STEPS * TILES * 4; i++) {
        u32& word = to[i / 4 / TILES][i / 4 % TILES][i % 4];
        word = transposed(word);
    }
}

KERNEL void __launch_bounds__(256, 1) head_gemm(const __grid_constant__ Args a) {
    start_next_kernel();
    u32 warp = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32;
    u32 head = warp / STRIPS % a.heads, share = warp / STRIPS / a.heads, first_output = warp % STRIPS * 8 * TILES;
    if (share >= a.shares) return;
    Weights w;
    load_weights(a.w + (u64)head * a.w_head_stride, first_output, w);
    wait_for_inputs();

    for (u32 first = 16 * share; first < a.tokens; first += 16 * a.shares) {
        uint4 x[STEPS][2];
        UNROLL for (int i = 0; i < 2 * STEPS; i++) {
            u32 t = first + lane / 4 + i % 2 * 8, k = i / 2 * 32 + lane % 4 * 8;
            x[i / 2][i % 2] = load_if(t < a.tokens && k < INPUTS, a.x + (u64)t * a.x_token_stride + head * a.x_head_stride + k);
        }
        float sums[TILES][4] = {};
        UNROLL for (int step = 0; step < STEPS; step++) {
            uint4 upper = x[step][0], lower = x[step][1];
            UNROLL for (int i = 0; i < TILES; i++) mma(sums[i], {upper.x, lower.x, upper.y, lower.y}, w[step][i][0], w[step][i][1]);
            UNROLL for (int i = 0; i < TILES; i++) mma(sums[i], {upper.z, lower.z, upper.w, lower.w}, w[step][i][2], w[step][i][3]);
        }
        UNROLL for (int h = 0; h < 2; h++) {
            u32 t = first + lane / 4 + 8 * h, n = first_output + lane % 4 * 2 * TILES;
            struct alignas(4 * TILES) Pairs {
                u32 words[TILES];
            } pairs;
            UNROLL for (int i = 0; i < TILES; i++) pairs.words[i] = pack(sums[i][2 * h], sums[i][2 * h + 1]);
            if (t < a.tokens && n < OUTPUTS) *(Pairs*)(a.out + (u64)t * a.out_token_stride + head * a.out_head_stride + n) = pairs;
        }
    }
}
