// gemm_compact: the matmul of gemm.cu for a few rows, which reads a compact copy of w and so a quarter fewer bytes.
// Shapes: x [ROWS, k] bf16, through a tensor map whose box is a stage's, in slabs of 64 columns; out as in gemm.cu.
// Layout: a block takes tiles of `strips` in turn. Each warp multiplies WARP_STRIPS of them, and two more copy w
//         and x. The two blocks of a pair take turns to copy a stage of x for both. The next kernel starts only
//         once everything before this one has ended.
// Needs:  n % 16 == 0; k % 128 == 0; ROWS is 1, 2, 4 or a multiple of 8; strips % WARP_STRIPS == 0; stages that
//         are a whole number of atoms.
// Bound:  memory, 1.52 * n * k bytes. With a strip or two in a block, also the chain of one warp's instructions.
// Check:  bit-equal to gemm.cu, for every tile and with any number of exceptions.
#include "common/ampere.cuh"
#include "common/hopper.cuh"
#include "linear/compact.cuh"
#include "linear/store.cuh"

struct Args {
    TensorMap x;
    const bf16* w;
    const void* copy;
    void* out;
    int n, k;
    int pieces;  // of a strip
    int strips;  // of a tile
    int tiles;   // an even number if blocks are paired
    int stages, stage_bytes;
    int w_in_flight;      // stages of w that may be on their way at once
    int early_in_flight;  // and until x comes, since a long queue slows the kernels that make it
    int blocks_per_cluster;
    Epilogue epilogue;
    Activation activation;

    // A tile that reaches past the matrix repeats its last strip, and those results are dropped.
    DEVICE int strip(int tile, int index) const { return min(tile * strips + index, n / STRIP_ROWS - 1); }
};

constexpr int STAGES_MAX = 32;
constexpr int ROW_GROUPS = (ROWS + 7) / 8;
constexpr u32 ROW_BYTES = 128, X_BYTES = DEPTH * ROWS * PIECE_K * 2;

// The ring's own `full` barrier is for w; those for x follow the ring's.
DEVICE u32 x_full(const Ring& ring) { return ring.barriers + 16 * STAGES_MAX + 8 * ring.stage; }

// A stage holds x, and then DEPTH pieces of each strip.
struct Stages {
    const Args& a;
    u32 base;

    DEVICE u32 x(const Ring& ring) const { return base + ring.stage * a.stage_bytes; }
    DEVICE u32 w(const Ring& ring, int strip) const { return x(ring) + X_BYTES + strip * DEPTH * sizeof(Piece); }
};

// Weights do not depend on the kernel before, so they stream in while that one ends. Each lane copies a strip's.
DEVICE void copy_w(const Args& a, const Stages& stages, Ring ring) {
    u64 policy = cache_policy(true);
    int lane = threadIdx.x % 32, in_flight = 0;
    Ring landed = ring;
    u32 first_x = x_full(ring);
    bool is_early = true;
    ROLLED for (int tile = blockIdx.x; tile < a.tiles; tile += gridDim.x) {
        const Piece* from = (const Piece*)a.copy + (u64)a.strip(tile, lane) * a.pieces;
        ROLLED for (int piece = 0; piece < a.pieces; piece += DEPTH, in_flight++, ring.advance()) {
            is_early = is_early && ring.lap == 0 && !__any_sync(ALL_LANES, barrier_has_passed(first_x, 0));
            if (in_flight == (is_early ? a.early_in_flight : a.w_in_flight)) landed.wait_full(), landed.advance(), in_flight--;
            u32 bytes = min(DEPTH, a.pieces - piece) * sizeof(Piece);
            ring.wait_empty();
            if (lane == 0) barrier_arrive_expecting(ring.full(), a.strips * bytes);
            __syncwarp();
            if (lane < a.strips) copy_bytes(stages.w(ring, lane), from + piece, bytes, ring.full(), policy);
        }
    }
    // An arrival at a block that has ended is a fault, so this one stays until the last has landed.
    ROLLED for (int left = a.stages; left > 0; left--, ring.advance()) ring.wait_empty();
}

DEVICE void copy_x(const Args& a, const Stages& stages, Ring ring) {
    u64 policy = cache_policy(false);
    int turn = blockIdx.x;
    prefetch_map(a.x);
    wait_for_inputs();
    start_next_kernel();
    ROLLED for (int tile = blockIdx.x; tile < a.tiles; tile += gridDim.x) {
        ROLLED for (int piece = 0; piece < a.pieces; piece += DEPTH, turn++, ring.advance()) {
            ring.wait_empty();
            barrier_arrive_expecting(x_full(ring), X_BYTES);
            if (a.blocks_per_cluster == 1) copy_box(stages.x(ring), a.x, 0, 0, 2 * piece, x_full(ring), policy);
            else if (turn % 2) copy_box_to_pair(stages.x(ring), a.x, 0, 0, 2 * piece, x_full(ring), policy);
        }
    }
}

typedef float Sums[WARP_STRIPS][4 * ROW_GROUPS];

// Adds the products of a stage's `index`th piece.
DEVICE void multiply_piece(const Bytes (&w)[WARP_STRIPS], u32 x, u32 index, Sums& sums) {
    u32 lane = threadIdx.x % 32;
    UNROLL for (u32 step = 0; step < PIECE_STEPS; step += 2) {
        // With fewer than 8 rows, lanes read some again.
        u32 row = (2 * index + step / 4) * ROWS + lane % 8 % ROWS, chunk = (step % 4 * 2 + lane / 8 ^ row) % 8;
        u32 columns[ROW_GROUPS][4];
        UNROLL for (int group = 0; group < ROW_GROUPS; group++) {
            load_matrices<false>(columns[group], x + (row + 8 * group) * ROW_BYTES + 16 * chunk);
        }
        UNROLL for (int i = 0; i < 2; i++) {
            UNROLL for (int s = 0; s < WARP_STRIPS; s++) {
                u32 pairs[4];
                w[s].widen(step + i, pairs);
                UNROLL for (int group = 0; group < ROW_GROUPS; group++) {
                    mma(sums[s] + 4 * group, pairs, columns[group][2 * i], columns[group][2 * i + 1]);
                }
            }
        }
    }
}

typedef Piece StagedPieces[DEPTH];

// A warp may be alone on its scheduler. This has no branch, so it widens while the tensor cores sum.
DEVICE void multiply_usual_stage(const StagedPieces* pieces, u32 x, Sums& sums) {
    UNROLL for (int index = 0; index < DEPTH; index++) {
        Bytes w[WARP_STRIPS];
        UNROLL for (int s = 0; s < WARP_STRIPS; s++) {
            const Piece& piece = pieces[s][index];
            w[s].load(piece);
            w[s].mend(if_own(piece.exceptions[0]) | if_own(piece.exceptions[1]));
        }
        multiply_piece(w, x, index, sums);
    }
}

// `plain` has each strip's first weight of the stage, in the matrix itself.
template <typename Plain>
DEVICE void multiply_any_stage(const StagedPieces* pieces, int count, u32 x, Plain plain, int k, Sums& sums) {
    ROLLED for (int index = 0; index < count; index++) {
        Bytes w[WARP_STRIPS];
        UNROLL for (int s = 0; s < WARP_STRIPS; s++) {
            const Piece& piece = pieces[s][index];
            if (piece.exceptions[0] == TOO_MANY) {
                w[s].load_plain(plain(s) + index * PIECE_K, k);
                continue;
            }
            w[s].load(piece);
            ROLLED for (int i = 0; i < EXCEPTIONS_MAX && piece.exceptions[i]; i++) w[s].mend(if_own(piece.exceptions[i]));
        }
        multiply_piece(w, x, index, sums);
    }
}

DEVICE void sum_tile(const Args& a, const Stages& stages, Ring& ring, int tile, int first_strip, Sums& sums) {
    ROLLED for (int first = 0; first < a.pieces; first += DEPTH, ring.advance()) {
        auto pieces = (const StagedPieces*)__cvta_shared_to_generic(stages.w(ring, first_strip));
        auto plain = [&](int s) { return a.w + (u64)a.strip(tile, first_strip + s) * STRIP_ROWS * a.k + first * PIECE_K; };
        ring.wait_full();
        u32 marks = first + DEPTH > a.pieces ? RARE : 0;
        UNROLL for (int i = 0; i < WARP_STRIPS * DEPTH; i++) marks |= pieces[i / DEPTH][i % DEPTH].exceptions[0];
        barrier_wait(x_full(ring), ring.lap);
        if (marks & RARE) multiply_any_stage(pieces, min(DEPTH, a.pieces - first), stages.x(ring), plain, a.k, sums);
        else multiply_usual_stage(pieces, stages.x(ring), sums);
        finish_shared_loads();
        __syncwarp();
        if (threadIdx.x % 32 < a.blocks_per_cluster) barrier_arrive_in_block(ring.empty(), threadIdx.x % 32);
    }
}

DEVICE void multiply_tiles(const Args& a, const Stages& stages, Ring ring, int warp) {
    ROLLED for (int tile = blockIdx.x; tile < a.tiles; tile += gridDim.x) {
        Sums sums = {};
        sum_tile(a, stages, ring, tile, warp * WARP_STRIPS, sums);
        UNROLL for (int s = 0; s < WARP_STRIPS; s++) {
            int column = (tile * a.strips + warp * WARP_STRIPS + s) * STRIP_ROWS;
            if (column < a.n) store_swapped(a, sums[s], 0, ROWS, column);
        }
    }
}

KERNEL void __launch_bounds__(WARP_STRIPS == 1 ? 512 : 320, 1) gemm_compact(const __grid_constant__ Args a) {
    extern __shared__ char memory[];
    __shared__ u64 barriers[3 * STAGES_MAX];
    int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), readers = a.strips / WARP_STRIPS;
    Stages stages{a, align_to_atom(shared_address(memory))};
    Ring ring{shared_address(barriers), a.stages};
    if (threadIdx.x == 0) {
        ROLLED for (Ring at = ring; at.lap == 0; at.advance()) barrier_init(x_full(at), 1);
        ring.init(readers * a.blocks_per_cluster);
    }
    __syncthreads();
    if (a.blocks_per_cluster > 1) cluster_sync();

    if (warp < readers) multiply_tiles(a, stages, ring, warp);
    else if (warp == readers) copy_w(a, stages, ring);
    else if (one_lane()) copy_x(a, stages, ring);
}
