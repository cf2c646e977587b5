// linear: out = x * transpose(w), with each output summed over k in order in float32, so its bits
//         depend neither on m nor on the tile.
// Shapes: x [m, k] and w [n, k] bf16, through tensor maps with boxes 64 columns wide; out [m, n]
//         bf16 or f32, or [m, n / 2] bf16 after the activation of activate.cu.
// Layout: a block takes tiles of tile_m x TILE_N in turn. Its last two warps copy w and x, and
//         each warpgroup multiplies 64 rows. With fewer rows than that, the tensor cores read on into the rest of
//         the stage, and those results are dropped. The two blocks of a pair take neighbouring
//         columns, and each copies half of x for both.
// Needs:  n % 8 == 0 (16 with the activation); k % 8 == 0; tile_m % 8 == 0 (16 in a pair);
//         shared memory that reaches as far as the last stage is read.
// Bound:  memory, 2 * n * k bytes, up to about 256 rows; the tensor cores above.
// Check:  within rounding of a float64 product, and bit-equal across tiles and to cuBLASLt.
#include "hopper.cuh"

enum Epilogue { STORE_BF16, STORE_F32, ACTIVATE };

struct Args {
    TensorMap x, w;
    void* out;
    int m, n, k;
    int tile_m;
    int depth;  // boxes along k in one stage
    int stages;
    int blocks_per_cluster;
    int w_in_flight;  // stages of w that may be on their way at once
    int epilogue;
};

constexpr int BOX_K = 64;
constexpr u32 ROW_BYTES = BOX_K * 2;
constexpr u32 W_BOX_BYTES = TILE_N * ROW_BYTES;
constexpr int STAGES_MAX = 32;
// Tiles that run together cover this many rows, so that their x stays in L2.
constexpr int BAND_TILES = 16;

// The walk over tiles, which the copying warps and the multiplying warps make in step.
struct Tiles {
    int tile_m, m_tiles, n_groups, group, rank, index, stride;

    DEVICE Tiles(const Args& a) : tile_m(a.tile_m), group(a.blocks_per_cluster) {
        m_tiles = (a.m + tile_m - 1) / tile_m;
        n_groups = (a.n + group * TILE_N - 1) / (group * TILE_N);
        rank = blockIdx.x % group;
        index = blockIdx.x / group;
        stride = gridDim.x / group;
    }

    DEVICE bool next(int& row, int& column) {
        if (index >= m_tiles * n_groups) return false;
        int band = index / (BAND_TILES * n_groups), within = index % (BAND_TILES * n_groups);
        int height = min(BAND_TILES, m_tiles - band * BAND_TILES);
        row = (band * BAND_TILES + within % height) * tile_m;
        column = (within / height * group + rank) * TILE_N;
        index += stride;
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
    u64 policy = cache_policy(tiles.m_tiles == 1);
    Ring landed = ring;
    int in_flight = 0, row, column;
    while (tiles.next(row, column)) {
        ROLLED for (int k = 0; k < a.k; k += a.depth * BOX_K, ring.advance()) {
            if (in_flight < a.w_in_flight) {
                in_flight++;
            } else {
                landed.wait_full();
                landed.advance();
            }
            ring.wait_empty();
            barrier_arrive_expecting(ring.full(), a.depth * W_BOX_BYTES);
            ROLLED for (int box = 0; box < a.depth; box++) {
                copy_box(stages.w(ring) + box * W_BOX_BYTES, a.w, k + box * BOX_K, column, ring.full(), policy);
            }
        }
    }
}

DEVICE void copy_x(const Args& a, const Stages& stages, Ring ring) {
    Tiles tiles(a);
    u64 policy = cache_policy(false);
    int row, column, skip = tiles.rank * a.tile_m / 2;
    prefetch_map(a.x);
    wait_for_inputs();
    while (tiles.next(row, column)) {
        ROLLED for (int k = 0; k < a.k; k += a.depth * BOX_K, ring.advance()) {
            u32 full = x_full(ring);
            ring.wait_empty();
            barrier_arrive_expecting(full, a.depth * stages.x_box_bytes);
            ROLLED for (int box = 0; box < a.depth; box++) {
                u32 to = stages.x(ring) + box * stages.x_box_bytes;
                if (tiles.group == 1) copy_box(to, a.x, k + box * BOX_K, row, full, policy);
                else copy_box_to_pair(to + skip * ROW_BYTES, a.x, k + box * BOX_K, row + skip, full);
            }
        }
    }
}

// Thread `lane` of a warp holds, of each 8 columns, 2 from lane % 4 * 2, in rows lane / 4 and 8 on.
DEVICE void store_row(const Args& a, const float (&sum)[TILE_N / 2], int half, int row, int column) {
    int pair = threadIdx.x % 4;
    u64 first = (u64)row * a.n + column;
    if (a.epilogue == ACTIVATE) {
        u32* out = (u32*)((bf16*)a.out + first / 2) + pair;
        UNROLL for (int j = 0; j < TILE_N / 16; j++) {
            // Rounded first, as if the product had been stored and activate.cu had read it.
            const float* s = sum + 8 * j + 2 * half;
            u32 gate = pack(s[0], s[1]), up = pack(s[4], s[5]);
            u32 result = pack(swiglu(low_half(gate), low_half(up)), swiglu(high_half(gate), high_half(up)));
            if (column + 16 * j < a.n) out[4 * j] = result;
        }
    } else if (a.epilogue == STORE_BF16) {
        u32* out = (u32*)((bf16*)a.out + first) + pair;
        UNROLL for (int j = 0; j < TILE_N / 8; j++) {
            if (column + 8 * j < a.n) out[4 * j] = pack(sum[4 * j + 2 * half], sum[4 * j + 2 * half + 1]);
        }
    } else {
        float2* out = (float2*)((float*)a.out + first) + pair;
        UNROLL for (int j = 0; j < TILE_N / 8; j++) {
            if (column + 8 * j < a.n) out[4 * j] = {sum[4 * j + 2 * half], sum[4 * j + 2 * half + 1]};
        }
    }
}

DEVICE void multiply_tiles(const Args& a, const Stages& stages, Ring ring, int warp) {
    Tiles tiles(a);
    int lane = threadIdx.x % 32, row, column;
    while (tiles.next(row, column)) {
        float sum[TILE_N / 2] = {};
        ROLLED for (int k = 0; k < a.k; k += a.depth * BOX_K, ring.advance()) {
            u64 x = operand(stages.x(ring) + warp / 4 * 64 * ROW_BYTES, ATOM_BYTES);
            u64 w = operand(stages.w(ring), ATOM_BYTES);
            barrier_wait(x_full(ring), ring.lap);
            ring.wait_full();
            ROLLED for (int box = 0; box < a.depth; box++) {
                pin(sum);
                wgmma_begin();
                UNROLL for (u32 bytes = 0; bytes < ROW_BYTES; bytes += 32) {
                    wgmma(sum, operand_offset(x, bytes), operand_offset(w, bytes));
                }
                wgmma_commit();
                x = operand_offset(x, stages.x_box_bytes);
                w = operand_offset(w, W_BOX_BYTES);
            }
            wgmma_wait<0>();
            pin(sum);
            if (lane < tiles.group) barrier_arrive_in_block(ring.empty(), lane);
        }
        UNROLL for (int half = 0; half < 2; half++) {
            int within = warp * 16 + half * 8 + lane / 4;
            if (within < a.tile_m && row + within < a.m) store_row(a, sum, half, row + within, column);
        }
    }
}

KERNEL void __launch_bounds__(320, 1) linear(const __grid_constant__ Args a) {
    extern __shared__ char memory[];
    __shared__ u64 barriers[3 * STAGES_MAX];
    int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), readers = blockDim.x / 32 - 2;
    bool paired = a.blocks_per_cluster == 2;
    u32 x_box_bytes = a.tile_m * ROW_BYTES;
    Stages stages{align_to_atom(shared_address(memory)), x_box_bytes,
                  a.depth * (x_box_bytes + W_BOX_BYTES), a.depth};
    Ring ring{shared_address(barriers), a.stages};

    start_next_kernel();
    if (threadIdx.x == 0) {
        prefetch_map(a.w);
        ROLLED for (Ring at = ring; at.lap == 0; at.advance()) barrier_init(x_full(at), 1);
        ring.init(readers * a.blocks_per_cluster);
    }
    __syncthreads();
    if (paired) cluster_sync();

    if (warp < readers) {
        multiply_tiles(a, stages, ring, warp);
    } else if (one_lane()) {
        if (warp == readers) copy_w(a, stages, ring);
        else copy_x(a, stages, ring);
    }
    __syncwarp();

    // A block must outlive its partner's last arrival at its barriers.
    if (paired) cluster_sync();
}
