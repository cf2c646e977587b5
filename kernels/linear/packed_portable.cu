// packed_portable: the matmul of packed_matmul.cuh, on mma.sync and cp.async for sm_80 and later.
// Shapes: x [m, k] bf16.
// Layout: a block of four warps takes tiles of TILE_M rows of x by WARP_STRIPS panels in turn. A stage has one
//         chunk of each panel, and x's columns for it.
// Needs:  k % 64 == 0; n % 8 == 0 (16 with the activation).
// Bound:  memory up to about 32 rows, and the tensor cores above.
// Check:  bit-equal to gemm.cu on the widened weights.
#include "common/ampere.cuh"
#include "linear/packed_matmul.cuh"

struct Args {
    const bf16* x;
    PackedMatmul matmul;
};

constexpr int THREADS = 128;
constexpr int X_RUNS = CHUNK_K / 8;

struct Stage {
    Chunk w[WARP_STRIPS];
    uint4 x[TILE_M][X_RUNS + 1];  // the spare run spreads rows over the banks
};

constexpr int STAGES = SHARED_BYTES / sizeof(Stage);
static_assert(STAGES >= 2);

DEVICE void copy_stage(const Args& a, const Group& rows, int panel, int chunk, Stage& stage) {
    const PackedMatmul& p = a.matmul;
    if (chunk < p.chunks) {
        UNROLL for (int s = 0; s < WARP_STRIPS; s++) {
            const uint4* from = (const uint4*)(p.panel(rows, min(panel + s, p.panels - 1)) + chunk);
            for (int i = threadIdx.x; i < sizeof(Chunk) / 16; i += THREADS) start_chunk_copy(shared_address(&stage.w[s]) + 16 * i, from + i);
        }
        for (int i = threadIdx.x; i < TILE_M * X_RUNS; i += THREADS) {
            u64 row = p.x_is_one_row ? 0 : min(rows.first_row + i / X_RUNS, rows.end_row - 1);
            const uint4* from = (const uint4*)a.x + (row * p.chunks + chunk) * X_RUNS + i % X_RUNS;
            start_chunk_copy(shared_address(&stage.x[i / X_RUNS][i % X_RUNS]), from);
        }
    }
    commit_chunk_copies();
}

DEVICE void multiply_stage(const Stage& stage, int first_strip, Sums& sums) {
    int lane = threadIdx.x % 32;
    Strip strips[WARP_STRIPS];
    UNROLL for (int s = 0; s < WARP_STRIPS; s++) strips[s].load(stage.w[first_strip / PANEL_STRIPS], first_strip % PANEL_STRIPS + s);
    UNROLL for (int step = 0; step < CHUNK_STEPS; step += 2) {
        u32 weights[2][WARP_STRIPS][4];
        UNROLL for (int i = 0; i < 2 * WARP_STRIPS; i++) strips[i / 2].widen(step + i % 2, weights[i % 2][i / 2]);
        UNROLL for (int eighth = 0; eighth < TILE_M / 8; eighth++) {
            u32 x[4];
            load_matrices<false>(x, shared_address(&stage.x[8 * eighth + lane % 8][2 * step + lane / 8]));
            UNROLL for (int i = 0; i < 2; i++) {
                UNROLL for (int s = 0; s < WARP_STRIPS; s++) mma(&sums[s][4 * eighth], weights[i][s], x[2 * i], x[2 * i + 1]);
            }
        }
    }
}

KERNEL void __launch_bounds__(THREADS) packed_portable(const __grid_constant__ Args a) {
    extern __shared__ Stage stages[];
    const PackedMatmul& p = a.matmul;
    int m_tiles = p.m_tiles(), n_tiles = (p.panels + WARP_STRIPS - 1) / WARP_STRIPS, first_strip = threadIdx.x / 32 * WARP_STRIPS;
    for (int tile = blockIdx.x; tile < m_tiles * n_tiles; tile += gridDim.x) {
        int2 place = place_in_band(tile, m_tiles, n_tiles);
        Group rows = p.rows_of(place.x);
        int panel = place.y * WARP_STRIPS;
        Outputs outputs(p, rows, panel * PANEL_STRIPS + first_strip);
        Sums sums = {};
        ROLLED for (int chunk = 0; chunk < STAGES - 1; chunk++) copy_stage(a, rows, panel, chunk, stages[chunk]);
        ROLLED for (int chunk = 0; chunk < p.chunks; chunk++) {
            wait_for_earlier_chunk_copies<STAGES - 2>();
            __syncthreads();
            copy_stage(a, rows, panel, chunk + STAGES - 1, stages[(chunk + STAGES - 1) % STAGES]);
            multiply_stage(stages[chunk % STAGES], first_strip, sums);
        }
        outputs.store(p, sums);
        __syncthreads();
    }
}
