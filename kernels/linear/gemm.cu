// gemm:   out = x * transpose(w), with each output summed over k in order in float32, so its bits
//         depend neither on m nor on the tile.
// Shapes: x [m, k] and w [n, k] bf16, through tensor maps with boxes 64 columns wide; out [m, n]
//         bf16 or f32, or [m, n / 2] bf16 after the activation of activate.cu. With `groups`,
//         w is [experts, n, k], and each group of rows is a tile with its own expert. With FP8, x and w
//         are as in fp8.cuh, and k counts pairs of values, so that the copies are the same; a lone
//         row of x may instead be bf16.
// Layout: a block takes tiles of tile_m x TILE_N in turn. Its last warps copy w and x, and
//         each warpgroup multiplies 64 rows. With fewer rows than that, the tensor cores read on
//         into the rest of the stage, and those results are dropped. The two blocks of a pair take
//         neighbouring tiles, and each copies half of the operand that they share for both.
//         The next kernel starts only once everything before this one has ended.
// Needs:  n % 8 == 0 (16 with the activation); k % 8 == 0; a depth of 1, 2, 4 or 8;
//         tile_m % 8 == 0 (16 if x is shared);
//         m <= 2 * tile_m and no groups if w is shared; shared memory that reaches as far as the
//         last stage is read.
// Bound:  memory, 2 * n * k bytes, up to about 256 rows; the tensor cores above.
// Check:  within rounding of a float64 matmul, and bit-equal across tiles and to cuBLASLt.
#include "linear/gemm_epilogue.cuh"
#include "linear/gemm_fp8_blocks.cuh"
#include "linear/gemm_fp8_rows.cuh"

// Two sets of sums for so wide a tile take registers that the copying warps, a whole warpgroup, give up.
constexpr bool TRADES_REGISTERS = IN_BLOCKS && TILE_N > PANEL_N;
constexpr bool QUANTIZES_QUADS = IN_BLOCKS && SWAPPED_ROWS == 8;
constexpr int COPYING_WARPS = QUANTIZES_QUADS ? 1 + QUANTIZING_WARPS : IN_BLOCKS ? 4 : 2;

// sum += rows * transpose(columns), over the boxes of one stage.
template <int SUMS>
DEVICE void multiply_stage(float (&sum)[SUMS], int boxes, u64 rows, u32 row_box_bytes, u64 columns, u32 column_box_bytes) {
    ROLLED for (int box = 0; box < boxes; box++) {
        start_box<true>(sum, rows, columns);
        rows = operand_offset(rows, row_box_bytes);
        columns = operand_offset(columns, column_box_bytes);
    }
    wgmma_wait<0>();
    pin(sum);
}

template <int SUMS>
DEVICE void sum_tile(const Args& a, const Stages& stages, Ring& ring, const Tile& tile, int warp, float (&sum)[SUMS]) {
    u32 x_box_bytes = stages.x_box_bytes >> tile.x_halvings(a);
    RowScales scales;
    if (FP8) scales.load_columns(a, tile);
    if (FP8 && a.quantizes_x) scales.rows[0] = scales.rows[1] = quantize_row(a, stages, ring);
    each_stage(a, stages, ring, warp / 4 * 64, [&](int k, u64 x, u64 w) {
        if (FP8 && k == 0 && !a.quantizes_x) scales.load_rows(a, tile, tile.row + warp * 16 + threadIdx.x % 32 / 4);
        multiply_stage(sum, a.depth, x, x_box_bytes, w, W_BOX_BYTES);
    });
    if (FP8) scales.apply(sum);
}

DEVICE void multiply_tiles(const Args& a, const Stages& stages, Ring ring, int warp) {
    Tiles tiles(a);
    int lane = threadIdx.x % 32;
    for (Tile tile; tiles.next(a, tile);) {
        float sum[TILE_N / 2] = {};
        if constexpr (IN_BLOCKS) sum_blocks(a, stages, ring, tile, warp, sum);
        else sum_tile(a, stages, ring, tile, warp, sum);
        if (a.bias) add_bias(a, tile, sum);
        UNROLL for (int half = 0; half < 2; half++) {
            int first_row = tile.row + warp * 16 + half * 8, row = first_row + lane / 4;
            int columns = row < tile.end_row ? a.n - tile.column : 0;
            if (first_row < tile.end_row) store_row(a, sum, half, row, tile.column, columns);
        }
    }
}

// A swapped tile's sums in bf16. Its instructions are so short that a loop over a stage's boxes would slow them.
template <int DEPTH, int SUMS>
DEVICE void sum_swapped(const Args& a, const Stages& stages, Ring& ring, float (&sum)[SUMS]) {
    u32 x_box_bytes = stages.x_box_bytes >> a.x_halvings;
    ROLLED for (int k = 0; k < a.k; k += DEPTH * BOX_K, ring.advance()) {
        u64 x = operand(stages.x(ring), ATOM_BYTES), w = operand(stages.w(ring), ATOM_BYTES);
        barrier_wait(x_full(ring), ring.lap);
        ring.wait_full();
        wgmma_begin();
        UNROLL for (int i = 0; i < 4 * DEPTH; i++) {
            u32 box = i / 4, bytes = i % 4 * 32;
            wgmma<false, true>(sum, operand_offset(w, box * W_BOX_BYTES + bytes), operand_offset(x, box * x_box_bytes + bytes));
        }
        wgmma_commit();
        wgmma_wait<0>();
        pin(sum);
        if (threadIdx.x % 32 == 0) barrier_arrive(ring.empty());
    }
}

// An output's sum is one chain of instructions, whose length sets the time of a small matmul. Each
// link is shortest with few columns, so here w takes the place of the rows, and x that of the columns.
template <int ROWS>
DEVICE void multiply_swapped(const Args& a, const Stages& stages, Ring ring, int warp) {
    Tiles tiles(a);
    int lane = threadIdx.x % 32;
    for (Tile tile; tiles.next(a, tile);) {
        float sum[ROWS / 2] = {};
        if constexpr (IN_BLOCKS) sum_swapped_blocks(a, stages, ring, tile, warp, sum);
        else if (a.depth == 8) sum_swapped<8>(a, stages, ring, sum);
        else if (a.depth == 4) sum_swapped<4>(a, stages, ring, sum);
        else if (a.depth == 2) sum_swapped<2>(a, stages, ring, sum);
        else sum_swapped<1>(a, stages, ring, sum);
        int column = tile.column + 16 * warp;
        if (16 * warp >= TILE_N || column >= a.n) continue;
        UNROLL for (int i = 0; a.bias && i < ROWS / 2; i++) sum[i] += bias_of(a, tile, 16 * warp + i / 2 % 2 * 8 + lane / 4);
        store_swapped(a, sum, tile.row, tile.end_row, column);
    }
}

DEVICE void multiply(const Args& a, const Stages& stages, Ring ring, int warp) {
    if constexpr (SWAPPED_ROWS > 0) {
        if (IN_BLOCKS || a.swaps_operands) return multiply_swapped<SWAPPED_ROWS>(a, stages, ring, warp);
    }
    if constexpr (!IN_BLOCKS || SWAPPED_ROWS == 0) multiply_tiles(a, stages, ring, warp);
}

KERNEL void __launch_bounds__(IN_BLOCKS ? 384 : 320, 1) gemm(const __grid_constant__ Args a) {
    extern __shared__ char memory[];
    __shared__ u64 barriers[3 * STAGES_MAX];
    int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), readers = blockDim.x / 32 - COPYING_WARPS;
    u32 x_box_bytes = a.tile_m * ROW_BYTES;
    Stages stages{align_to_atom(shared_address(memory)), x_box_bytes,
                  a.depth * (x_box_bytes + W_BOX_BYTES) + STAGE_SCALE_BYTES, a.depth};
    Ring ring{shared_address(barriers), a.stages};

    if (threadIdx.x == 0) {
        prefetch_map(a.w);
        if (IN_BLOCKS) prefetch_map(a.w_block_scales);
        ROLLED for (Ring at = ring; at.lap == 0; at.advance()) barrier_init(x_full(at), 1);
        ring.init(readers * a.blocks_per_cluster());
    }
    if (a.groups_are_new) wait_for_inputs();
    __syncthreads();
    if (a.pairing != LONE) cluster_sync();

    if (warp < readers) {
        if (TRADES_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        multiply(a, stages, ring, warp);
    } else {
        if (TRADES_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (QUANTIZES_QUADS && a.quantizes_x && warp > readers) quantize_quads(a, stages, ring, warp - readers - 1);
        else if (warp == readers && one_lane()) copy_w(a, stages, ring);
        else if (warp == readers + 1 && !a.quantizes_x && one_lane()) copy_x(a, stages, ring);
    }
}
