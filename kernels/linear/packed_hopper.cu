// packed_hopper: the matmul of packed_matmul.cuh, on wgmma.
// Shapes: x [m, k] bf16, through a tensor map whose box is a stage's: TILE_M rows, in slabs of 64 columns.
// Layout: a block takes tiles of TILE_M rows of x by WARP_STRIPS panels for each multiplying warpgroup.
//         One thread after those copies the operands. The next kernel starts only once everything before
//         this one has ended.
//         Where the last wave of tiles would leave many blocks idle, the last two waves' chunks are dealt
//         out evenly instead. A block that starts a tile hands its sums to the next, which carries on with
//         them, so the order of the sum is the same. Each block works backwards through its share, so the
//         sums are there long before they are needed.
// Needs:  k % 64 == 0; n % 8 == 0 (16 with the activation); at least 3 stages; zeroed flags, which it leaves so.
// Bound:  memory up to about 48 rows, and the tensor cores above. With fewer panels than multiprocessors,
//         the rate at which one warp widens.
// Check:  bit-equal to gemm.cu on the widened weights, for every format and tile.
#include "common/hopper.cuh"
#include "linear/packed_matmul.cuh"

struct Args {
    TensorMap x;
    PackedMatmul matmul;
    float4* carries;  // [blocks, multiplying warps, Sums]
    u32* carry_flags;  // [blocks, multiplying warps]
    int tile_panels;
    int depth;  // chunks in one stage
    int stages;
    int stage_bytes;
    int early_stages;     // those whose w is asked for before the kernel before has ended
    int idle_blocks_max;  // the most that the last wave may leave idle
    bool groups_are_new;  // whether the kernels that list them may still run
};

constexpr int STAGES_MAX = 32;
constexpr u32 SLAB_BYTES = TILE_M * 128;
constexpr u32 CHUNK_X_BYTES = CHUNK_K / 64 * SLAB_BYTES;
// With this many sums, two warpgroups take the registers of a third, which has the copying thread.
constexpr bool IS_LARGE = TILE_M * WARP_STRIPS > 128;
// A warpgroup widens one batch of steps while the tensor cores multiply another.
constexpr int BATCH_STEPS = TILE_M > 64 ? 2 : CHUNK_STEPS / 2;
constexpr int CHUNK_BATCHES = CHUNK_STEPS / BATCH_STEPS;

// Some of a tile's chunks.
struct Piece {
    Group rows;
    int panel, first_chunk, end_chunk;
};

// The walk over a block's pieces, which the copying thread and the multiplying warps make in step.
struct Pieces {
    int m_tiles, n_tiles;
    int whole_tiles, next_whole;
    int begin, end;  // what is left of the block's share of the other tiles' chunks

    DEVICE Pieces(const Args& a) {
        m_tiles = a.matmul.m_tiles();
        n_tiles = (a.matmul.panels + a.tile_panels - 1) / a.tile_panels;
        int tiles = m_tiles * n_tiles, blocks = gridDim.x, last_wave = tiles % blocks;
        bool deals_chunks = tiles > blocks && last_wave > 0 && blocks - last_wave > a.idle_blocks_max;
        int dealt = deals_chunks ? blocks + last_wave : 0;
        whole_tiles = tiles - dealt, next_whole = blockIdx.x;
        begin = dealt * a.matmul.chunks * blockIdx.x / blocks;
        end = dealt * a.matmul.chunks * (blockIdx.x + 1) / blocks;
    }

    DEVICE bool next(const Args& a, Piece& piece) {
        int tile = next_whole, chunks = a.matmul.chunks;
        piece.first_chunk = 0, piece.end_chunk = chunks;
        if (tile < whole_tiles) {
            next_whole += gridDim.x;
        } else if (begin < end) {
            int dealt = (end - 1) / chunks, start = dealt * chunks;
            tile = whole_tiles + dealt;
            piece.first_chunk = max(begin - start, 0), piece.end_chunk = end - start;
            end = start;
        } else {
            return false;
        }
        int2 place = place_in_band(tile, m_tiles, n_tiles);
        piece.rows = a.matmul.rows_of(place.x), piece.panel = place.y * a.tile_panels;
        return true;
    }
};

// A stage holds `depth` chunks' worth of x, and then as many chunks of each panel.
DEVICE u32 stage_address(const Args& a, u32 memory, const Ring& ring) { return memory + ring.stage * a.stage_bytes; }

// Weights do not depend on the kernel before, so a first pass asks for some while that one ends. The copy
// engine works in order, so it stops there: x must not queue behind a whole ring of them.
DEVICE void copy_operands(const Args& a, Pieces pieces, u32 memory, Ring ring, bool is_early) {
    u64 x_policy = cache_policy(false), w_policy = cache_policy(a.matmul.groups ? TILE_M <= 64 : pieces.m_tiles == 1);
    int early_left = a.early_stages;
    for (Piece piece; pieces.next(a, piece);) {
        int panels = min(a.tile_panels, a.matmul.panels - piece.panel);
        ROLLED for (int chunk = piece.first_chunk; chunk < piece.end_chunk; chunk += a.depth, ring.advance()) {
            bool w_is_early = early_left-- > 0;
            if (is_early && !w_is_early) return;
            u32 to = stage_address(a, memory, ring), x_bytes = a.depth * CHUNK_X_BYTES;
            u32 panel_bytes = min(a.depth, piece.end_chunk - chunk) * sizeof(Chunk);
            bool copies_w = is_early == w_is_early;
            if (copies_w) {
                ring.wait_empty();
                barrier_arrive_expecting(ring.full(), x_bytes + panels * panel_bytes);
            }
            if (!is_early) {
                int row = a.matmul.x_is_one_row ? 0 : piece.rows.first_row;
                copy_box(to, a.x, 0, row, chunk * (CHUNK_K / 64), ring.full(), x_policy);
            }
            ROLLED for (int p = 0; copies_w && p < panels; p++) {
                const Chunk* from = a.matmul.panel(piece.rows, piece.panel + p) + chunk;
                copy_bytes(to + x_bytes + p * a.depth * sizeof(Chunk), from, panel_bytes, ring.full(), w_policy);
            }
        }
    }
}

// A warp's sums on their way from one block to the next.
struct Carry {
    float4* sums;
    u32* flag;

    DEVICE Carry(const Args& a, int from_block, int warp) {
        int index = from_block * (a.tile_panels * PANEL_STRIPS / WARP_STRIPS) + warp;
        sums = a.carries + index * (sizeof(Sums) / 16 * 32) + threadIdx.x % 32, flag = a.carry_flags + index;
    }

    DEVICE void give(const Sums& from) const {
        UNROLL for (int i = 0; i < sizeof(Sums) / 16; i++) __stcg(sums + 32 * i, ((const float4*)from)[i]);
        __syncwarp();
        if (threadIdx.x % 32 == 0) asm volatile("st.release.gpu.u32 [%0], 1;" ::"l"(flag) : "memory");
    }

    DEVICE void take(Sums& to) const {
        for (u32 is_there = 0; !__all_sync(ALL_LANES, is_there);) {
            asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(is_there) : "l"(flag) : "memory");
        }
        UNROLL for (int i = 0; i < sizeof(Sums) / 16; i++) ((float4*)to)[i] = __ldcg(sums + 32 * i);
        __syncwarp();
        if (threadIdx.x % 32 == 0) *flag = 0;
    }
};

// Adds the products of `chunks` chunks, which start at a new stage. A chunk's codes are loaded while the
// one before is multiplied.
DEVICE void multiply_chunks(const Args& a, u32 memory, Ring& ring, int first_strip, int chunks, Sums& sums) {
    u32 w_offset = a.depth * (CHUNK_X_BYTES + first_strip / PANEL_STRIPS * sizeof(Chunk));
    u32 x, w, spent = 0;  // `spent` is the barrier of a stage that only the running batch still reads
    int left_in_stage;
    Strip strips[WARP_STRIPS];
    auto enter_stage = [&] {
        x = stage_address(a, memory, ring), w = x + w_offset, left_in_stage = a.depth;
        ring.wait_full();
    };
    auto load = [&] {
        const Chunk& chunk = *(const Chunk*)__cvta_shared_to_generic(w);
        UNROLL for (int s = 0; s < WARP_STRIPS; s++) strips[s].load(chunk, first_strip % PANEL_STRIPS + s);
    };
    auto release = [&] {
        if (spent && one_lane()) barrier_arrive(spent);
        spent = 0;
    };

    enter_stage();
    load();
    UNROLL for (int s = 0; s < WARP_STRIPS; s++) pin(sums[s]);
    ROLLED do {
        u64 slabs = operand(x, ATOM_BYTES);
        u32 ending = 0;
        UNROLL for (int batch = 0; batch < CHUNK_BATCHES; batch++) {
            u32 weights[BATCH_STEPS][WARP_STRIPS][4];
            UNROLL for (int i = 0; i < BATCH_STEPS * WARP_STRIPS; i++) {
                strips[i % WARP_STRIPS].widen(batch * BATCH_STEPS + i / WARP_STRIPS, weights[i / WARP_STRIPS][i % WARP_STRIPS]);
                pin(weights[i / WARP_STRIPS][i % WARP_STRIPS]);
            }
            if (batch == CHUNK_BATCHES - 1) {
                chunks--, left_in_stage--;
                if (left_in_stage == 0 || chunks == 0) {
                    ending = ring.empty();
                    ring.advance();
                    if (chunks > 0) enter_stage();
                } else {
                    x += CHUNK_X_BYTES, w += sizeof(Chunk);
                }
                load();
            }
            wgmma_begin();
            UNROLL for (int i = 0; i < BATCH_STEPS * WARP_STRIPS; i++) {
                int step = batch * BATCH_STEPS + i / WARP_STRIPS;
                u64 columns = operand_offset(slabs, step / 4 * SLAB_BYTES + step % 4 * 32);
                wgmma<0>(sums[i % WARP_STRIPS], weights[i / WARP_STRIPS][i % WARP_STRIPS], columns, true);
            }
            wgmma_commit();
            wgmma_wait<1>();
            if (batch == 0) release();
        }
        spent = ending;
    } while (chunks > 0);
    wgmma_wait<0>();
    UNROLL for (int s = 0; s < WARP_STRIPS; s++) pin(sums[s]);
    release();
}

DEVICE void multiply_pieces(const Args& a, Pieces pieces, u32 memory, Ring ring, int warp) {
    for (Piece piece; pieces.next(a, piece);) {
        Outputs outputs(a.matmul, piece.rows, piece.panel * PANEL_STRIPS + warp * WARP_STRIPS);
        alignas(16) Sums sums = {};
        if (piece.first_chunk > 0) Carry(a, blockIdx.x - 1, warp).take(sums);
        multiply_chunks(a, memory, ring, warp * WARP_STRIPS, piece.end_chunk - piece.first_chunk, sums);
        if (piece.end_chunk < a.matmul.chunks) Carry(a, blockIdx.x, warp).give(sums);
        else outputs.store(a.matmul, sums);
        // Seeing the lanes meet again, the compiler keeps the operands' addresses in the warp's own registers.
        __syncwarp();
    }
}

KERNEL void __launch_bounds__(THREADS_MAX, 1) packed_hopper(const __grid_constant__ Args a) {
    extern __shared__ char unaligned[];
    __shared__ u64 barriers[2 * STAGES_MAX];
    int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), readers = a.tile_panels * PANEL_STRIPS / WARP_STRIPS;
    u32 memory = align_to_atom(shared_address(unaligned));
    Ring ring{shared_address(barriers), a.stages};

    if (threadIdx.x == 0) {
        prefetch_map(a.x);
        ring.init(readers);
    }
    if (a.groups_are_new) wait_for_inputs();
    Pieces pieces(a);
    __syncthreads();

    if (warp < readers) {
        if (IS_LARGE) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        multiply_pieces(a, pieces, memory, ring, warp);
    } else {
        if (IS_LARGE) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (warp > readers || !one_lane()) return;
        copy_operands(a, pieces, memory, ring, true);
        wait_for_inputs();
        start_next_kernel();
        copy_operands(a, pieces, memory, ring, false);
    }
}
