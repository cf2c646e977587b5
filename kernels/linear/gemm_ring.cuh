// How gemm.cu's operands get to the tensor cores: its tiles, and the ring of stages that its copying warps fill.
#pragma once
#include "common/fp8.cuh"
#include "common/hopper.cuh"
#include "linear/groups.cuh"
#include "linear/store.cuh"

// SHARING_W is only for a matmul whose rows make two tiles. With more, it gains nothing.
enum Pairing : int { LONE, SHARING_X, SHARING_W };

struct Args {
    TensorMap x[3];  // whose boxes have tile_m rows, and with `shortens_x` a half and a quarter of that
    TensorMap w;
    TensorMap x_block_scales, w_block_scales;  // whose boxes have a quad for each row of x, and each 8 rows of w
    const char* x_rows;
    const float* w_scales;
    Optional<const float> bias;  // one for each row of w
    void* out;
    Optional<Groups> groups;
    int m, n, k;
    int x_row_bytes;
    int tile_m;
    int x_halvings;  // how often a box of x is halved because the matmul has fewer rows than the least tile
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
    bool quantizes_x;     // which then comes in bf16

    DEVICE int blocks_per_cluster() const { return pairing == LONE ? 1 : 2; }
};

constexpr Operand OPERANDS = (Operand)OPERAND_INDEX;
constexpr bool FP8 = OPERANDS != BF16;
constexpr int BOX_K = 64;
constexpr u32 ROW_BYTES = BOX_K * 2;
constexpr u32 W_BOX_BYTES = TILE_N * ROW_BYTES;
constexpr int STAGES_MAX = 32;

// With scales in blocks, a box is a block, and the scales of a quad of boxes come with the first one's stage.
constexpr bool IN_BLOCKS = OPERANDS == FP8_BLOCKS;
constexpr int QUAD_K = 4 * BOX_K;
constexpr u32 QUAD_BYTES = 4 * sizeof(float);
constexpr u32 W_SCALES_ROOM = 32 * QUAD_BYTES;

DEVICE bool has_scales(int k) { return IN_BLOCKS && k % QUAD_K == 0; }

struct Tile {
    int row, end_row, column, w_row;

    // Experts get uneven numbers of rows, and copying those that a group lacks would take L2's time from w.
    DEVICE int x_halvings(const Args& a) const {
        int rows = max(end_row - row, 8);
        return a.shortens_x ? (2 * rows <= a.tile_m) + (4 * rows <= a.tile_m) : a.x_halvings;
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

// A stage holds `depth` boxes of x, then `depth` boxes of w, and then STAGE_SCALE_BYTES.
struct Stages {
    u32 base, x_box_bytes, bytes;
    int depth;

    DEVICE u32 x(const Ring& ring) const { return base + ring.stage * bytes; }
    DEVICE u32 w(const Ring& ring) const { return x(ring) + depth * x_box_bytes; }
    DEVICE u32 w_scales(const Ring& ring) const { return x(ring) + bytes - STAGE_SCALE_BYTES; }
    DEVICE u32 x_scales(const Ring& ring) const { return w_scales(ring) + W_SCALES_ROOM; }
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
            barrier_arrive_expecting(ring.full(), a.depth * W_BOX_BYTES + has_scales(k) * TILE_N / 8 * QUAD_BYTES);
            if (has_scales(k)) {
                copy_box(stages.w_scales(ring), a.w_block_scales, k / BOX_K, tile.w_row / 8, 0, ring.full(), cache_policy(false));
            }
            if (a.in_slabs) {
                copy_box(stages.w(ring), a.w, 0, tile.w_row, k / BOX_K, ring.full(), policy);
                continue;
            }
            ROLLED for (int box = 0; box < a.depth; box++) {
                u32 to = stages.w(ring) + box * W_BOX_BYTES, full = ring.full();
                if (a.pairing != SHARING_W) copy_box(to, a.w, k + box * BOX_K, tile.w_row, 0, full, policy);
                else copy_box_to_pair(to + skip * ROW_BYTES, a.w, k + box * BOX_K, tile.w_row + skip, 0, full, policy);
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
    if (IN_BLOCKS) prefetch_map(a.x_block_scales);
    wait_for_inputs();
    start_next_kernel();
    for (Tile tile; tiles.next(a, tile);) {
        int row = a.x_is_one_row ? 0 : tile.row, halvings = tile.x_halvings(a);
        ROLLED for (int k = 0; k < a.k; k += a.depth * BOX_K, ring.advance()) {
            u32 full = x_full(ring);
            ring.wait_empty();
            barrier_arrive_expecting(full, (a.depth * stages.x_box_bytes >> halvings) + has_scales(k) * a.tile_m * QUAD_BYTES);
            if (has_scales(k)) copy_box(stages.x_scales(ring), a.x_block_scales, k / BOX_K, row, 0, full, policy);
            if (a.in_slabs) {
                copy_box(stages.x(ring), a.x[a.shortens_x ? halvings : 0], 0, row, k / BOX_K, full, policy);
                continue;
            }
            ROLLED for (int box = 0; box < a.depth; box++) {
                u32 to = stages.x(ring) + box * stages.x_box_bytes;
                if (a.pairing != SHARING_X) copy_box(to, a.x[0], k + box * BOX_K, row, 0, full, policy);
                else copy_box_to_pair(to + skip * ROW_BYTES, a.x[0], k + box * BOX_K, row + skip, 0, full, policy);
            }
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
