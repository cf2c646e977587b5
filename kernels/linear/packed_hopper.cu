// packed_hopper: the matmul of packed_matmul.cuh, on wgmma.
// Shapes: x [m, k] bf16, through a tensor map whose box is a stage's: TILE_M rows, in slabs of 64 columns.
// Layout: a block takes tiles of TILE_M rows of x by TILE_PANELS panels, each of which has a warpgroup.
//         One thread after those copies the operands. The next kernel starts only once everything before
//         this one has ended. packed_pieces.cuh says who does what.
// Needs:  k % 64 == 0; n % 8 == 0 (16 with the activation); an even number of batches in a stage;
//         at least 2 stages.
// Bound:  memory up to about 16 rows, and the tensor cores from 64. With fewer panels than multiprocessors,
//         the rate at which one warp widens. mma.sync is no quicker than wgmma, even for 8 rows.
// Check:  bit-equal to gemm.cu on the widened weights, for every format and tile; with several segments,
//         the same bits for every tile.
#define WARP_STRIPS 1
#include "common/hopper.cuh"
#include "linear/packed_pieces.cuh"

struct Args {
    TensorMap x;
    PackedMatmul matmul;
    Handover handover;
    int stages;
    int early_stages;     // those whose w is asked for before the kernel before has ended
    bool groups_are_new;  // whether the kernels that list them may still run
};

constexpr int STAGES_MAX = 32;
// A warpgroup widens one batch of steps while the tensor cores multiply another.
constexpr int BATCH_STEPS = TILE_M > 64 ? 2 : 4;
// A stage holds DEPTH chunks' worth of x, in slabs of 64 columns, and then as many chunks of each panel.
constexpr u32 SLAB_BYTES = TILE_M * 128;
constexpr u32 X_BYTES = DEPTH * CHUNK_K / 64 * SLAB_BYTES;
constexpr u32 PANEL_BYTES = DEPTH * sizeof(Chunk);
constexpr u32 STAGE_BYTES = (X_BYTES + TILE_PANELS * PANEL_BYTES + ATOM_BYTES - 1) / ATOM_BYTES * ATOM_BYTES;

// Weights do not depend on the kernel before, so a first pass asks for some while that one ends. The copy
// engine works in order, so it stops there: x must not queue behind a whole ring of them.
DEVICE void copy_operands(const Args& a, Pieces pieces, u32 memory, Ring ring, bool is_early) {
    u64 x_policy = cache_policy(false), w_policy = cache_policy(a.matmul.groups ? TILE_M <= 64 : pieces.m_tiles == 1);
    int early_left = a.early_stages;
    for (Piece piece; pieces.next(a.matmul, piece);) {
        int panels = min(TILE_PANELS, a.matmul.panels - piece.panel);
        ROLLED for (int chunk = piece.first_chunk; chunk < piece.end_chunk; chunk += DEPTH, ring.advance()) {
            bool w_is_early = early_left-- > 0;
            if (is_early && !w_is_early) return;
            u32 to = memory + ring.stage * STAGE_BYTES;
            u32 panel_bytes = min(DEPTH, piece.end_chunk - chunk) * sizeof(Chunk);
            bool copies_w = is_early == w_is_early;
            if (copies_w) {
                ring.wait_empty();
                barrier_arrive_expecting(ring.full(), X_BYTES + panels * panel_bytes);
            }
            if (!is_early) {
                int row = a.matmul.x_is_one_row ? 0 : piece.rows.first_row;
                copy_box(to, a.x, 0, row, chunk * (CHUNK_K / 64), ring.full(), x_policy);
            }
            ROLLED for (int p = 0; copies_w && p < panels; p++) {
                const Chunk* from = a.matmul.panel(piece.rows, piece.panel + p) + chunk;
                copy_bytes(to + X_BYTES + p * PANEL_BYTES, from, panel_bytes, ring.full(), w_policy);
            }
        }
    }
}

DEVICE void release(u32 barrier) {
    if (one_lane()) barrier_arrive(barrier);
}

// Starts one batch, whose x is `first_step` steps into a stage, and waits for the batch before.
DEVICE void start_batch(Sums& sums, u32 (&weights)[BATCH_STEPS][4], u64 slabs, int first_step) {
    UNROLL for (int i = 0; i < BATCH_STEPS; i++) pin(weights[i]);
    wgmma_begin();
    UNROLL for (int i = 0; i < BATCH_STEPS; i++) {
        u64 x = operand_offset(slabs, (first_step + i) / 4 * SLAB_BYTES + (first_step + i) % 4 * 32);
        wgmma<0>(sums[0], weights[i], x, true);
    }
    wgmma_commit();
    wgmma_wait<1>();
}

// Adds the products of `chunks` chunks, the first of which have landed. A lone warpgroup has no other to hide its
// delays, so a stage is straight code, and each chunk's codes are loaded during the chunk before.
DEVICE void multiply_chunks(u32 memory, Ring& ring, int warp, int chunks, Sums& sums) {
    auto stage = [&] { return memory + ring.stage * STAGE_BYTES; };
    auto load = [&](int chunk) {
        Strip strip;
        u32 panel = stage() + X_BYTES + warp / PANEL_STRIPS * PANEL_BYTES;
        strip.load(((const Chunk*)__cvta_shared_to_generic(panel))[chunk], warp % PANEL_STRIPS);
        return strip;
    };
    Strip next = load(0);
    u32 spent = 0;  // the barrier of a stage that only the running batch still reads
    pin(sums[0]);
    ROLLED do {
        u64 slabs = operand(stage(), ATOM_BYTES);
        Ring current = ring;
        Strip strip;
        UNROLL for (int step = 0; step < DEPTH * CHUNK_STEPS; step += BATCH_STEPS) {
            int chunk = step / CHUNK_STEPS, end = step % CHUNK_STEPS + BATCH_STEPS;
            if (step % CHUNK_STEPS == 0) strip = next;
            if (end == CHUNK_STEPS && chunk + 1 == DEPTH) {
                ring.advance();
                if (chunks > DEPTH) ring.wait_full();
            }
            // What is loaded past the last chunk goes unused.
            if (end == CHUNK_STEPS) next = load((chunk + 1) % DEPTH);
            u32 weights[BATCH_STEPS][4];
            UNROLL for (int i = 0; i < BATCH_STEPS; i++) strip.widen(step % CHUNK_STEPS + i, weights[i]);
            start_batch(sums, weights, slabs, step);
            if (step == 0 && spent) release(spent);
            if (end == CHUNK_STEPS && chunk + 1 < DEPTH && chunk + 1 == chunks) {
                ring.advance();
                wgmma_wait<0>();
                break;
            }
        }
        spent = current.empty(), chunks -= DEPTH;
    } while (chunks > 0);
    wgmma_wait<0>();
    pin(sums[0]);
    release(spent);
}

DEVICE void multiply_pieces(const Args& a, Pieces pieces, u32 memory, Ring ring, int warp) {
    for (Piece piece; pieces.next(a.matmul, piece);) {
        Outputs outputs(a.matmul, piece.rows, piece.panel * PANEL_STRIPS + warp);
        alignas(16) Sums sums = {};
        // The kernel before, which has the same slots, has ended once a stage is full.
        ring.wait_full();
        if (!piece.starts_segment) take_over(a.handover, warp, sums);
        multiply_chunks(memory, ring, warp, piece.end_chunk - piece.first_chunk, sums);
        if (!piece.ends_segment) hand_on(a.handover, warp, sums);
        else if (add_segments(a.handover, piece, warp, sums)) outputs.store(a.matmul, sums);
        // Seeing the lanes meet again, the compiler keeps the operands' addresses in the warp's own registers.
        __syncwarp();
    }
}

KERNEL void __launch_bounds__(32 * READERS + 32, 1) packed_hopper(const __grid_constant__ Args a) {
    extern __shared__ char unaligned[];
    __shared__ u64 barriers[2 * STAGES_MAX];
    int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    u32 memory = align_to_atom(shared_address(unaligned));
    Ring ring{shared_address(barriers), a.stages};

    if (threadIdx.x == 0) {
        prefetch_map(a.x);
        ring.init(READERS);
    }
    if (a.groups_are_new) wait_for_inputs();
    Pieces pieces(a.matmul, a.handover);
    __syncthreads();

    if (warp < READERS) {
        multiply_pieces(a, pieces, memory, ring, warp);
    } else if (one_lane()) {
        copy_operands(a, pieces, memory, ring, true);
        wait_for_inputs();
        start_next_kernel();
        copy_operands(a, pieces, memory, ring, false);
    }
}
