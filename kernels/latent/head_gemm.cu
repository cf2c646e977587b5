// head_gemm: multiplies each head of each token by that head's own matrix, summing over k in order.
// Shapes: a head has INPUTS values in x and OUTPUTS in out; its w is [OUTPUTS, INPUTS], or [INPUTS, OUTPUTS] if
//         W_TRANSPOSED. All are bf16, and strides count values.
// Layout: a warp keeps 8 * TILES outputs of one head's w in registers, and its block streams x through STAGES of
//         16 tokens. A lane reads 8 neighbouring values of k, which is the same shuffle of k for both operands,
//         and has 2 * TILES neighbouring outputs.
// Needs:  INPUTS, OUTPUTS and the strides are multiples of 8; INPUTS <= 512; TILES is 4, or 2 unless W_TRANSPOSED.
// Bound:  memory: w for few tokens, x and out for many.
// Check:  the reference checks of the latent families.
#include "common/ampere.cuh"

struct Args {
    const bf16* x;
    const bf16* w;
    bf16* out;
    u32 tokens, heads;
    u32 shares;  // how many blocks have the same part of w
    u32 x_token_stride, x_head_stride, w_head_stride, out_token_stride, out_head_stride;
};

constexpr int STEPS = (INPUTS + 31) / 32;
constexpr int THREADS = 256, BLOCK_OUTPUTS = THREADS / 32 * 8 * TILES;
constexpr int HEAD_BLOCKS = (OUTPUTS + BLOCK_OUTPUTS - 1) / BLOCK_OUTPUTS;
// An odd number of steps puts neighbouring tokens in different banks.
constexpr int ROW_CHUNKS = 4 * (STEPS | 1);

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
            int k = 32 * step + (W_TRANSPOSED ? row / 2 * 8 + 2 * i + row % 2 : 8 * quad);
            int n = first_output + (W_TRANSPOSED ? 8 * quad : row / 2 * 2 * TILES + 2 * i + row % 2);
            uint4 got = load_if(k < INPUTS && n < OUTPUTS, w + (W_TRANSPOSED ? k * OUTPUTS + n : n * INPUTS + k));
            u32 words[4] = {got.x, got.y, got.z, got.w};
            UNROLL for (int j = 0; j < 4; j++) (W_TRANSPOSED ? to[step][j % TILES][i] : to[step][i][j]) = words[j];
        }
    }
    UNROLL for (int i = 0; W_TRANSPOSED && i < STEPS * TILES * 4; i++) {
        u32& word = to[i / 4 / TILES][i / 4 % TILES][i % 4];
        word = transposed(word);
    }
}

KERNEL void __launch_bounds__(THREADS, 1) head_gemm(const __grid_constant__ Args a) {
    extern __shared__ uint4 stages[][16][ROW_CHUNKS];
    start_next_kernel();
    u32 lane = threadIdx.x % 32, head = blockIdx.x / HEAD_BLOCKS % a.heads, share = blockIdx.x / HEAD_BLOCKS / a.heads;
    u32 first_output = (blockIdx.x % HEAD_BLOCKS * THREADS + threadIdx.x) / 32 * 8 * TILES;
    auto first_token = [&](u32 turn) { return 16 * (turn * a.shares + share); };
    auto fetch = [&](u32 turn) {
        u32 t = first_token(turn) + threadIdx.x / 16;
        const bf16* x = a.x + (u64)t * a.x_token_stride + head * a.x_head_stride;
        for (int chunk = threadIdx.x % 16; t < a.tokens && chunk < INPUTS / 8; chunk += 16) {
            start_chunk_copy(shared_address(&stages[turn % STAGES][threadIdx.x / 16][chunk]), x + 8 * chunk);
        }
        commit_chunk_copies();
    };
    Weights w;
    load_weights(a.w + (u64)head * a.w_head_stride, first_output, w);
    wait_for_inputs();

    ROLLED for (u32 turn = 0; turn < STAGES - 1; turn++) fetch(turn);
    for (u32 turn = 0; first_token(turn) < a.tokens; turn++) {
        wait_for_earlier_chunk_copies<STAGES - 2>();
        __syncthreads();
        fetch(turn + STAGES - 1);
        float sums[TILES][4] = {};
        UNROLL for (int step = 0; step < STEPS; step++) {
            int chunk = 4 * step + lane % 4;
            auto x = [&](int row) { return 8 * chunk < INPUTS ? stages[turn % STAGES][row][chunk] : uint4{}; };
            uint4 upper = x(lane / 4), lower = x(lane / 4 + 8);
            UNROLL for (int i = 0; i < TILES; i++) mma(sums[i], {upper.x, lower.x, upper.y, lower.y}, w[step][i][0], w[step][i][1]);
            UNROLL for (int i = 0; i < TILES; i++) mma(sums[i], {upper.z, lower.z, upper.w, lower.w}, w[step][i][2], w[step][i][3]);
        }
        UNROLL for (int h = 0; h < 2; h++) {
            u32 t = first_token(turn) + lane / 4 + 8 * h, n = first_output + lane % 4 * 2 * TILES;
            struct alignas(4 * TILES) Pairs {
                u32 words[TILES];
            } pairs;
            UNROLL for (int i = 0; i < TILES; i++) pairs.words[i] = pack(sums[i][2 * h], sums[i][2 * h + 1]);
            if (t < a.tokens && n < OUTPUTS) *(Pairs*)(a.out + (u64)t * a.out_token_stride + head * a.out_head_stride + n) = pairs;
        }
    }
}
