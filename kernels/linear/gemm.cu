// gemm:   out = x * transpose(w), with each output summed over k in order in float32, so its bits
//         depend neither on m nor on the tile.
// Shapes: x [m, k] and w [n, k] bf16, through tensor maps with boxes 64 columns wide; out [m, n]
//         bf16 or f32, or [m, n / 2] bf16 after the activation of activate.cu. With `groups`,
//         w is [experts, n, k], and each group of rows is a tile with its own expert. With FP8, x and w
//         are as in fp8.cuh, and k counts pairs of values, so that the copies are the same; a lone
//         row of x may instead be bf16. A box is then one block, whose sum is scaled and added in order.
// Layout: a block takes tiles of tile_m x TILE_N in turn. Its last two warps copy w and x, and
//         each warpgroup multiplies 64 rows. With fewer rows than that, the tensor cores read on
//         into the rest of the stage, and those results are dropped. The two blocks of a pair take
//         neighbouring tiles, and each copies half of the operand that they share for both.
//         The next kernel starts only once everything before this one has ended.
// Needs:  n % 8 == 0 (16 with the activation); k % 8 == 0; TILE_N <= 128 with FP8_BLOCKS;
//         tile_m % 8 == 0 (16 if x is shared);
//         m <= 2 * tile_m and no groups if w is shared; shared memory that reaches as far as the
//         last stage is read.
// Bound:  memory, 2 * n * k bytes, up to about 256 rows; the tensor cores above.
// Check:  within rounding of a float64 matmul, and bit-equal across tiles and to cuBLASLt.
#include "common/activation.cuh"
#include "common/hopper.cuh"
#include "linear/fp8_scales.cuh"
#include "linear/groups.cuh"
#include "linear/store.cuh"

enum Epilogue : int { STORE_BF16, STORE_F32, ACTIVATE };
// SHARING_W is only for a matmul whose rows make two tiles. With more, it gains nothing.
enum Pairing : int { LONE, SHARING_X, SHARING_W };

struct Args {
    TensorMap x[3];  // whose boxes have tile_m rows, and with `shortens_x` a half and a quarter of that
    TensorMap w;
    const char* x_rows;
    const float* w_scales;
    Optional<const float> bias;  // one for each row of w
    void* out;
    Optional<Groups> groups;
    int m, n, k;
    int x_row_bytes;
    int tile_m;
    int depth;  // boxes along k in one stage
    int stages;
    Pairing pairing;
    int w_in_flight;  // stages of w that may be on their way at once
    Epilogue epilogue;
    Activation activation;
    bool starts_gently;  // whether just one may be until x comes
    bool in_slabs;        // whether the maps cut k into boxes, so that one copy brings a stage's
    bool groups_are_new;  // whether the kernels that list them may still run
    bool x_is_one_row;    // which then stands for every group's
    bool shortens_x;      // whether a tile with few rows takes the shortest box that holds them
    bool swaps_operands;  // for a bf16 tile of 8 rows and up to 64 columns
    bool quantizes_x;     // a lone row, if each block has one tile, whose k fits in the ring

    DEVICE int blocks_per_cluster() const { return pairing == LONE ? 1 : 2; }
};

constexpr Operand OPERANDS = (Operand)OPERAND_INDEX;
constexpr bool FP8 = OPERANDS != BF16;
constexpr int BOX_K = 64;
constexpr u32 ROW_BYTES = BOX_K * 2;
constexpr u32 W_BOX_BYTES = TILE_N * ROW_BYTES;
constexpr int STAGES_MAX = 32;
constexpr int QUANTIZED_STAGES_MAX = 8;
constexpr bool CAN_SWAP = !FP8 && TILE_N <= 64;

struct Tile {
    int row, end_row, column, w_row;

    // Experts get uneven numbers of rows, and copying those that a group lacks would take L2's time from w.
    DEVICE int x_halvings(const Args& a) const {
        int rows = max(end_row - row, 8);
        return a.shortens_x ? (2 * rows <= a.tile_m) + (4 * rows <= a.tile_m) : 0;
    }
};

// The walk over tiles, which the copying warps and the multiplying warps make in step.
struct Tiles {
    int m_steps, n_steps, tiles_across, index;
    int down, across;  // the block's place in its pair

    DEVICE Tiles(const Args& a) {
        m_steps = a.groups ? a.groups->count : a.pairing == SHARING_W ? 1 : (a.m + a.tile_m - 1) / a.tile_m;
        tiles_across = a.pairing == SHARING_X ? 2 : 1;
        n_steps = (a.n - 1) / (tiles_across * TILE_N) + 1;
        down = a.pairing == SHARING_W ? blockIdx.x % 2 : 0;
        across = a.pairing == SHARING_X ? blockIdx.x % 2 : 0;
        index = blockIdx.x / a.blocks_per_cluster();
    }

    DEVICE bool next(const Args& a, Tile& tile) {
        if (index >= m_steps * n_steps) return false;
        int2 place = place_in_band(index, m_steps, n_steps);
        int m_tile = place.x + down, row = m_tile * a.tile_m, column = (place.y * tiles_across + across) * TILE_N;
        Group group = a.groups ? a.groups->list()[m_tile] : Group{0, row, min(row + a.tile_m, a.m)};
        tile = {group.first_row, group.end_row, column, group.expert * a.n + column};
        index += gridDim.x / a.blocks_per_cluster();
        return true;
    }
};

// The ring's own `full` barrier is for w; those for x follow the ring's.
DEVICE u32 x_full(const Ring& ring) { return ring.barriers + 16 * STAGES_MAX + 8 * ring.stage; }

// A stage holds `depth` boxes of x, then `depth` boxes of w.
struct Stages {
    u32 base, x_box_bytes, bytes;
    int depth;

    DEVICE u32 x(const Ring& ring) const { return base + ring.stage * bytes; }
    DEVICE u32 w(const Ring& ring) const { return x(ring) + depth * x_box_bytes; }
};

// Weights do not depend on the kernel before, so they stream in while that one ends. The copy
// engine works in order, so few are asked for at once: x must not queue behind a whole ring of them.
DEVICE void copy_w(const Args& a, const Stages& stages, Ring ring) {
    Tiles tiles(a);
    u64 policy = cache_policy(a.groups ? a.tile_m <= 64 : tiles.m_steps == 1);
    int skip = tiles.down * TILE_N / 2;
    Ring landed = ring;
    int in_flight = 0;
    u32 first_x = x_full(ring);
    bool is_early = a.starts_gently;
    for (Tile tile; tiles.next(a, tile);) {
        ROLLED for (int k = 0; k < a.k; k += a.depth * BOX_K, ring.advance()) {
            is_early = is_early && ring.lap == 0 && !barrier_has_passed(first_x, 0);
            if (in_flight < (is_early ? 1 : a.w_in_flight)) {
                in_flight++;
            } else {
                landed.wait_full();
                landed.advance();
            }
            ring.wait_empty();
            barrier_arrive_expecting(ring.full(), a.depth * W_BOX_BYTES);
            if (a.in_slabs) {
                copy_box(stages.w(ring), a.w, 0, tile.w_row, k / BOX_K, ring.full(), policy);
                continue;
            }
            ROLLED for (int box = 0; box < a.depth; box++) {
                u32 to = stages.w(ring) + box * W_BOX_BYTES, full = ring.full();
                if (a.pairing != SHARING_W) copy_box(to, a.w, k + box * BOX_K, tile.w_row, 0, full, policy);
                else copy_box_to_pair(to + skip * ROW_BYTES, a.w, k + box * BOX_K, tile.w_row + skip, full, policy);
            }
        }
    }
    // An arrival at a block that has ended is a fault, so this one stays until the last has landed.
    ROLLED for (int left = a.stages; left > 0; left--, ring.advance()) ring.wait_empty();
}

DEVICE void copy_x(const Args& a, const Stages& stages, Ring ring) {
    Tiles tiles(a);
    u64 policy = cache_policy(false);
    int skip = tiles.across * a.tile_m / 2;
    UNROLL for (int i = 0; i < 3; i++) {
        if (i == 0 || a.shortens_x) prefetch_map(a.x[i]);
    }
    wait_for_inputs();
    start_next_kernel();
    for (Tile tile; tiles.next(a, tile);) {
        int row = a.x_is_one_row ? 0 : tile.row, halvings = tile.x_halvings(a);
        ROLLED for (int k = 0; k < a.k; k += a.depth * BOX_K, ring.advance()) {
            u32 full = x_full(ring);
            ring.wait_empty();
            barrier_arrive_expecting(full, a.depth * stages.x_box_bytes >> halvings);
            if (a.in_slabs) {
                copy_box(stages.x(ring), a.x[halvings], 0, row, k / BOX_K, full, policy);
                continue;
            }
            ROLLED for (int box = 0; box < a.depth; box++) {
                u32 to = stages.x(ring) + box * stages.x_box_bytes;
                if (a.pairing != SHARING_X) copy_box(to, a.x[0], k + box * BOX_K, row, 0, full, policy);
                else copy_box_to_pair(to + skip * ROW_BYTES, a.x[0], k + box * BOX_K, row + skip, full, policy);
            }
        }
    }
}

// In place of quantize.cu and copy_x: one warpgroup writes the first row of every box, where the
// swizzle moves nothing, a thread 8 values of each stage. Returns the row's scale.
DEVICE float quantize_x(const Args& a, const Stages& stages, Ring ring) {
    int box = threadIdx.x / 16, stage_k = a.depth * BOX_K;
    uint4 values[QUANTIZED_STAGES_MAX];
    wait_for_inputs();
    start_next_kernel();
    UNROLL for (int s = 0; s < QUANTIZED_STAGES_MAX; s++) {
        int k = s * stage_k + 4 * threadIdx.x;
        values[s] = box < a.depth && k < a.k ? *(const uint4*)(a.x_rows + 4 * k) : uint4{};
    }
    float top = 0;
    UNROLL for (int s = 0; s < QUANTIZED_STAGES_MAX && s * stage_k < a.k; s++) top = largest(widen(values[s]), top);
    float scale = smallest_scale(top, 128), inverse = 1 / scale;

    u32 to = stages.base + box * stages.x_box_bytes + threadIdx.x % 16 * 8;
    UNROLL for (int s = 0; s < QUANTIZED_STAGES_MAX && s * stage_k < a.k; s++) {
        uint2 bytes = to_fp8(times(widen(values[s]), inverse));
        if (box < a.depth) *(uint2*)__cvta_shared_to_generic(to + s * stages.bytes) = bytes;
    }
    publish_shared();
    sync_first(128);
    ring.stage = threadIdx.x;
    if (ring.stage < ring.stages) barrier_arrive(x_full(ring));
    return scale;
}

// Thread `lane` of a warp holds, of each 8 columns, 2 from lane % 4 * 2, in rows lane / 4 and 8 on.
// Whole warps call this. Each lane stores the row's first `columns`.
DEVICE void store_row(const Args& a, const float (&sum)[TILE_N / 2], int half, int row, int column, int columns) {
    int pair = threadIdx.x % 4;
    u64 first = (u64)row * a.n + column;
    auto rounded = [&](int run) { return pack(sum[4 * run + 2 * half], sum[4 * run + 2 * half + 1]); };
    if (a.epilogue == ACTIVATE) {
        // Gate and up are rounded first, as if they had been stored and activate.cu had read them.
        with_constant(a.activation, [&](Activation activation) {
            auto result = [&](int j) { return gated_pair(activation, rounded(2 * j), rounded(2 * j + 1)); };
            store_runs<TILE_N / 16>((bf16*)a.out + first / 2, columns / 16, result);
        });
    } else if (a.epilogue == STORE_BF16) {
        store_runs<TILE_N / 8>((bf16*)a.out + first, columns / 8, rounded);
    } else {
        float2* out = (float2*)((float*)a.out + first) + pair;
        UNROLL for (int j = 0; j < TILE_N / 8; j++) {
            if (8 * j < columns) out[4 * j] = {sum[4 * j + 2 * half], sum[4 * j + 2 * half + 1]};
        }
    }
}

// `low` is that of column `column + lane / 4`, and `high` that of the one 8 on.
DEVICE void store_columns(const Args& a, float low, float high, int row, int column) {
    u64 first = (u64)row * a.n + column;
    int within = threadIdx.x % 32 / 4;
    bool has_high = column + 8 < a.n;
    u32 rounded = pack(low, high);
    if (a.epilogue == ACTIVATE) {
        ((bf16*)a.out)[first / 2 + within] = pack(gated(a.activation, low_half(rounded), high_half(rounded)), 0);
    } else if (a.epilogue == STORE_BF16) {
        ((bf16*)a.out)[first + within] = rounded;
        if (has_high) ((bf16*)a.out)[first + 8 + within] = rounded >> 16;
    } else {
        ((float*)a.out)[first + within] = low;
        if (has_high) ((float*)a.out)[first + 8 + within] = high;
    }
}

DEVICE float bias_of(const Args& a, const Tile& tile, int column) {
    return tile.column + column < a.n ? a.bias[tile.w_row + column] : 0;
}

// Lanes load neighbouring columns and trade them, which takes fewer registers than loading their own.
DEVICE void add_bias(const Args& a, const Tile& tile, float (&sum)[TILE_N / 2]) {
    UNROLL for (int first = 0; first < TILE_N; first += 32) {
        float loaded = bias_of(a, tile, first + threadIdx.x % 32);
        UNROLL for (int i = first / 2; i < min(first + 32, TILE_N) / 2; i++) {
            sum[i] += __shfl_sync(ALL_LANES, loaded, i / 4 % 4 * 8 + threadIdx.x % 4 * 2 + i % 2);
        }
    }
}

// sum = rows * transpose(columns) over one box, plus the old sum if it ACCUMULATES.
template <bool ACCUMULATES, int SUMS>
DEVICE void start_box(float (&sum)[SUMS], u64 rows, u64 columns) {
    pin(sum);
    wgmma_begin();
    wgmma<FP8, ACCUMULATES>(sum, rows, columns);
    UNROLL for (u32 bytes = 32; bytes < ROW_BYTES; bytes += 32) {
        wgmma<FP8, true>(sum, operand_offset(rows, bytes), operand_offset(columns, bytes));
    }
    wgmma_commit();
}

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

// Calls `multiply(k, x, w)` for each stage of a tile, once it has landed.
template <typename Multiply>
DEVICE void each_stage(const Args& a, const Stages& stages, Ring& ring, int first_row, Multiply multiply) {
    ROLLED for (int k = 0; k < a.k; k += a.depth * BOX_K, ring.advance()) {
        u64 x = operand(stages.x(ring) + first_row * ROW_BYTES, ATOM_BYTES), w = operand(stages.w(ring), ATOM_BYTES);
        barrier_wait(x_full(ring), ring.lap);
        ring.wait_full();
        multiply(k, x, w);
        if (threadIdx.x % 32 < a.blocks_per_cluster()) barrier_arrive_in_block(ring.empty(), threadIdx.x % 32);
    }
}

DEVICE void sum_tile(const Args& a, const Stages& stages, Ring& ring, const Tile& tile, int warp, float (&sum)[TILE_N / 2]) {
    ScaledRows x_scales{a.x_rows + 2 * a.k, a.x_row_bytes, a.x_is_one_row ? 0 : tile.end_row - 1};
    int row = tile.row + warp * 16 + threadIdx.x % 32 / 4;
    u32 x_box_bytes = stages.x_box_bytes >> tile.x_halvings(a);
    // The second tile of a pair may lie past the last column.
    int live = max(a.n - tile.column, 8), w_row = tile.w_row - max(tile.column + live - a.n, 0);
    if constexpr (OPERANDS == FP8_BLOCKS) {
        int quads = (a.k + 4 * BOX_K - 1) / (4 * BOX_K);
        BlockScales scales((const float4*)a.w_scales + w_row / 8 * quads, live, quads, x_scales, row);
        float part[TILE_N / 2] = {};
        each_stage(a, stages, ring, warp / 4 * 64, [&](int k, u64 x, u64 w) {
            if (k == 0) scales.load_rows();
            ROLLED for (int box = 0; box < a.depth && k + box * BOX_K < a.k; box++) {
                start_box<false>(part, operand_offset(x, box * x_box_bytes), operand_offset(w, box * W_BOX_BYTES));
                wgmma_wait<0>();
                pin(part);
                scales.add(sum, part);
            }
        });
    } else {
        RowScales scales;
        if (FP8) scales.load_columns(a.w_scales + w_row, live);
        if (FP8 && a.quantizes_x) scales.rows[0] = scales.rows[1] = quantize_x(a, stages, ring);
        each_stage(a, stages, ring, warp / 4 * 64, [&](int k, u64 x, u64 w) {
            if (FP8 && k == 0 && !a.quantizes_x) scales.load_rows(x_scales, row);
            multiply_stage(sum, a.depth, x, x_box_bytes, w, W_BOX_BYTES);
        });
        if (FP8) scales.apply(sum);
    }
}

DEVICE void multiply_tiles(const Args& a, const Stages& stages, Ring ring, int warp) {
    Tiles tiles(a);
    int lane = threadIdx.x % 32;
    for (Tile tile; tiles.next(a, tile);) {
        float sum[TILE_N / 2] = {};
        sum_tile(a, stages, ring, tile, warp, sum);
        if (a.bias) add_bias(a, tile, sum);
        UNROLL for (int half = 0; half < 2; half++) {
            int first_row = tile.row + warp * 16 + half * 8, row = first_row + lane / 4;
            int columns = row < tile.end_row ? a.n - tile.column : 0;
            if (first_row < tile.end_row) store_row(a, sum, half, row, tile.column, columns);
        }
    }
}

// An output's sum is one chain of instructions, whose length sets the time of a small matmul. Each
// link is shortest with few columns, so here w takes the place of the rows, and x that of the columns.
// A thread then holds 2 rows from lane % 4 * 2, of column lane / 4 and the one 8 on.
DEVICE void multiply_swapped(const Args& a, const Stages& stages, Ring ring, int warp) {
    Tiles tiles(a);
    int lane = threadIdx.x % 32;
    for (Tile tile; tiles.next(a, tile);) {
        float sum[4] = {};
        each_stage(a, stages, ring, 0, [&](int, u64 x, u64 w) { multiply_stage(sum, a.depth, w, W_BOX_BYTES, x, stages.x_box_bytes); });
        int column = tile.column + 16 * warp;
        if (16 * warp >= TILE_N || column >= a.n) continue;
        UNROLL for (int i = 0; a.bias && i < 4; i++) sum[i] += bias_of(a, tile, 16 * warp + i / 2 * 8 + lane / 4);
        UNROLL for (int i = 0; i < 2; i++) {
            int row = tile.row + lane % 4 * 2 + i;
            if (row < tile.end_row) store_columns(a, sum[i], sum[2 + i], row, column);
        }
    }
}

KERNEL void __launch_bounds__(320, 1) gemm(const __grid_constant__ Args a) {
    extern __shared__ char memory[];
    __shared__ u64 barriers[3 * STAGES_MAX];
    int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), readers = blockDim.x / 32 - 2;
    u32 x_box_bytes = a.tile_m * ROW_BYTES;
    Stages stages{align_to_atom(shared_address(memory)), x_box_bytes,
                  a.depth * (x_box_bytes + W_BOX_BYTES), a.depth};
    Ring ring{shared_address(barriers), a.stages};

    if (threadIdx.x == 0) {
        prefetch_map(a.w);
        ROLLED for (Ring at = ring; at.lap == 0; at.advance()) barrier_init(x_full(at), 1);
        ring.init(readers * a.blocks_per_cluster());
    }
    if (a.groups_are_new) wait_for_inputs();
    __syncthreads();
    if (a.pairing != LONE) cluster_sync();

    if (warp < readers) {
        if (CAN_SWAP && a.swaps_operands) multiply_swapped(a, stages, ring, warp);
        else multiply_tiles(a, stages, ring, warp);
    } else if (one_lane()) {
        if (warp == readers) copy_w(a, stages, ring);
        else if (!a.quantizes_x) copy_x(a, stages, ring);
    }
}
