// activated_gemm: out = activation(x * transpose(w) + bias), for many rows. Each sum runs over k in order and is
//         rounded to bf16 before the bias, so it has the bits of gemm.cu followed by bias_activate.cu.
// Shapes: x [m, K] and w [n, K] bf16, through tensor maps with boxes of 128 rows; bias [n] f32; out [m, n] bf16.
// Layout: a pair of blocks takes tiles of 256 x 256 in turn, and each copies half of w for both. One thread
//         copies, and two warpgroups multiply 64 rows each. They keep a tile's rounded sums in registers, and
//         activate and store those piece by piece while the tensor cores work on the next tile.
// Needs:  sm_90a; n % 8 == 0; K % 8 == 0 and at least 1,024; clusters of two blocks; shared memory for STAGES, aligned.
// Bound:  the tensor cores, 2 * m * n * K operations.
// Check:  bit-equal to those two kernels.
#include "common/hopper.cuh"
#include "encoder/ungated.cuh"
#include "linear/store.cuh"

struct Args {
    TensorMap x, w;
    Optional<const float> bias;
    bf16* out;
    int m, n;
};

constexpr int TILE = 256, BOX_ROWS = 128, BOX_K = 64, STEPS = (K + BOX_K - 1) / BOX_K;
constexpr u32 BOX_BYTES = BOX_ROWS * BOX_K * 2, STAGE_BYTES = 3 * BOX_BYTES;
constexpr int STAGES = 4, READER_WARPS = 8;
// A piece is 32 columns of one of a thread's two rows. Each of a tile's first steps stores one.
constexpr int PIECES = 16;

// Calls `use(row, column)` for this block's half of each of its pair's tiles.
template <typename Use>
DEVICE void each_tile(const Args& a, Use use) {
    int across = (a.n + TILE - 1) / TILE, tiles = (a.m + TILE - 1) / TILE * across;
    ROLLED for (int tile = blockIdx.x / 2; tile < tiles; tile += gridDim.x / 2) {
        use(tile / across * TILE + blockIdx.x % 2 * BOX_ROWS, tile % across * TILE);
    }
}

DEVICE void copy_tiles(const Args& a, u32 stages, Ring ring) {
    u64 policy = cache_policy(false);
    int half = blockIdx.x % 2;
    prefetch_map(a.x), prefetch_map(a.w);
    wait_for_inputs();
    start_next_kernel();
    each_tile(a, [&](int row, int column) {
        ROLLED for (int k = 0; k < K; k += BOX_K, ring.advance()) {
            u32 stage = stages + ring.stage * STAGE_BYTES;
            ring.wait_empty();
            barrier_arrive_expecting(ring.full(), STAGE_BYTES);
            copy_box(stage, a.x, k, row, 0, ring.full(), policy);
            copy_box_to_pair(stage + (1 + half) * BOX_BYTES, a.w, k, column + half * BOX_ROWS, 0, ring.full(), policy);
        }
    });
    // An arrival at a block that has ended is a fault, so this one stays until the last has landed.
    ROLLED for (int left = STAGES; left > 0; left--, ring.advance()) ring.wait_empty();
}

// A thread's share of a tile whose sums are complete. Of each 8 columns it has 2, in `row` and the one 8 on.
struct Finished {
    u32 pairs[TILE / 4] = {};
    int row, column;

    DEVICE void store_piece(const Args& a, int piece) const {
        int first = piece / 2 * 4, half = piece % 2, own_row = row + 8 * half, runs = (a.n - column) / 8 - first;
        bf16* out = a.out + (u64)own_row * a.n + column + 8 * first;
        store_runs<4>(out, own_row < a.m ? runs : 0, [&](int j) {
            float2 bias = {};
            if (a.bias && j < runs) bias = ((const float2*)(a.bias + column))[4 * (first + j) + threadIdx.x % 4];
            u32 pair = pairs[2 * (first + j) + half];
            constexpr Ungated ACTIVATION = (Ungated)ACTIVATION_INDEX;
            return pack(activated<ACTIVATION>(low_half(pair) + bias.x), activated<ACTIVATION>(high_half(pair) + bias.y));
        });
    }
};

typedef float Sums[TILE / 2];

DEVICE void start_step(Sums& sum, u32 stages, const Ring& ring, int warp, bool accumulates) {
    u32 stage = stages + ring.stage * STAGE_BYTES;
    u64 x = operand(stage + warp / 4 * (BOX_BYTES / 2), ATOM_BYTES), w = operand(stage + BOX_BYTES, ATOM_BYTES);
    ring.wait_full();
    pin(sum);
    wgmma_begin();
    UNROLL for (u32 bytes = 0; bytes < 2 * BOX_K; bytes += 32) {
        wgmma(sum, operand_offset(x, bytes), operand_offset(w, bytes), accumulates || bytes > 0);
    }
    wgmma_commit();
}

DEVICE void finish_step(Sums& sum, Ring& ring) {
    wgmma_wait<0>();
    pin(sum);
    if (threadIdx.x % 32 < 2) barrier_arrive_in_block(ring.empty(), threadIdx.x % 32);
    ring.advance();
}

DEVICE void multiply_tiles(const Args& a, u32 stages, Ring ring, int warp) {
    // Before the first tile there is one past the last row.
    Finished finished{{}, a.m, 0};
    Sums sum = {};
    each_tile(a, [&](int row, int column) {
        UNROLL for (int piece = 0; piece < PIECES; piece++) {
            start_step(sum, stages, ring, warp, piece > 0);
            finished.store_piece(a, piece);
            finish_step(sum, ring);
        }
        ROLLED for (int step = PIECES; step < STEPS; step++) {
            start_step(sum, stages, ring, warp, true);
            finish_step(sum, ring);
        }
        UNROLL for (int i = 0; i < TILE / 4; i++) finished.pairs[i] = pack(sum[2 * i], sum[2 * i + 1]);
        finished.row = row + warp * 16 + threadIdx.x % 32 / 4, finished.column = column;
    });
    UNROLL for (int piece = 0; piece < PIECES; piece++) finished.store_piece(a, piece);
}

KERNEL void __launch_bounds__(32 * READER_WARPS + 128, 1) activated_gemm(const __grid_constant__ Args a) {
    extern __shared__ char memory[];
    __shared__ u64 barriers[2 * STAGES];
    u32 stages = align_to_atom(shared_address(memory));
    Ring ring{shared_address(barriers), STAGES};
    if (threadIdx.x == 0) ring.init(2 * READER_WARPS);
    __syncthreads();
    cluster_sync();

    int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    if (warp < READER_WARPS) {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
        multiply_tiles(a, stages, ring, warp);
    } else {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
        if (warp == READER_WARPS && one_lane()) copy_tiles(a, stages, ring);
    }
}
