// attention: paged causal attention for prefill and decode alike, on wgmma and bulk copies.
// Shapes: see attention.cuh; an item has up to 128 queries.
// Layout: a block for each multiprocessor takes items in turn. One warp copies tiles of keys and of
//         values into a ring, and two warpgroups take 64 queries each. With FP8_KV the copies go to
//         a ring of their own, from which three more warps widen them into the first.
// Needs:  sm_90a; shared memory for both rings and 256 parked outputs.
// Bound:  decode by memory, the bytes of KV read; prefill by the tensor cores,
//         4 * PADDED_DIM operations for each query and key that it sees.
// Check:  within rounding of a float64 reference, and bit-equal however rows are cut or split.
#include "attention.cuh"
#include "fp8.cuh"
#include "hopper.cuh"

constexpr int READER_WARPS = 8;
constexpr int READERS = READER_WARPS * 32;
constexpr int WIDENING_WARPS = 3;
constexpr u32 STORED_TILE_BYTES = TILE_PAGES * STORED_BLOCK_BYTES;
// In FP8, the ring of copies has the room of two fifths of the tiles.
constexpr int WIDE_STAGES = FP8_KV ? RING_STAGES - RING_STAGES * 2 / 5 : RING_STAGES;
constexpr int FP8_STAGES = 2 * (RING_STAGES - WIDE_STAGES);

DEVICE void copy_items(const Args& a, u32 tiles, Ring ring) {
    int lane = threadIdx.x % 32;
    bool waited = false;
    Work work;
    for (int round = 0; work.take(a, round); round++) {
        u64 policy = cache_policy(work.item.first_query == 0 && work.item.queries <= 64);
        int page = work.page(a, work.first_tile * TILE_PAGES + lane % TILE_PAGES);
        ROLLED for (int tile = work.first_tile; tile < work.end_tile; tile++) {
            int next_page = work.page(a, (tile + 1) * TILE_PAGES + lane % TILE_PAGES);
            // What earlier steps wrote can stream in while this step's keys are still being made.
            if (!waited && (tile + 1) * TILE_KEYS > work.item.start) {
                wait_for_inputs();
                waited = true;
            }
            // Keys past the end are masked whatever they are, so they need not be copied.
            int key_pages = min(work.last_page + 1 - tile * TILE_PAGES, TILE_PAGES);
            UNROLL for (int values = 0; values < 2; values++, ring.advance()) {
                int pages = values ? TILE_PAGES : key_pages;
                ring.wait_empty();
                if (lane == 0) barrier_arrive_expecting(ring.full(), pages * STORED_BLOCK_BYTES);
                __syncwarp();
                if (lane < pages) {
                    copy_bytes(tiles + ring.stage * STORED_TILE_BYTES + lane * STORED_BLOCK_BYTES,
                               a.pool + block_offset(page, work.head, values), STORED_BLOCK_BYTES, ring.full(), policy);
                }
            }
            page = next_page;
        }
    }
    start_next_kernel();
    if (blockIdx.x == 0) wait_for_inputs();
}

DEVICE void widen_items(const Args& a, const uint2* copies, Ring from, uint4* tiles, Ring to) {
    constexpr int TILE_CHUNKS = TILE_BYTES / 16, THREADS = 32 * WIDENING_WARPS, LOADS = 4;
    int thread = threadIdx.x - READERS - 32;
    Work work;
    for (int round = 0; work.take(a, round); round++) {
        ROLLED for (int left = 2 * (work.end_tile - work.first_tile); left > 0; left--) {
            from.wait_full();
            to.wait_empty();
            // A warp takes runs of 32 * LOADS chunks, of which a tile has a whole number.
            ROLLED for (int i = thread / 32 * 32 * LOADS + thread % 32; i < TILE_CHUNKS; i += THREADS * LOADS) {
                uint2 bytes[LOADS];
                UNROLL for (int j = 0; j < LOADS; j++) bytes[j] = copies[from.stage * TILE_CHUNKS + i + 32 * j];
                UNROLL for (int j = 0; j < LOADS; j++) tiles[to.stage * TILE_CHUNKS + i + 32 * j] = from_fp8(bytes[j]);
            }
            publish_shared();
            __syncwarp();
            if (thread % 32 == 0) barrier_arrive(to.full()), barrier_arrive(from.empty());
            from.advance();
            to.advance();
        }
    }
}

struct Reader {
    u32 tiles;
    Ring ring;

    // Waits for the next tile, and returns it with the barrier that gives it back.
    DEVICE u64 take(u32& empty) {
        ring.wait_full();
        u64 tile = operand(tiles + ring.stage * TILE_BYTES, TOKEN_GROUP_BYTES);
        empty = ring.empty();
        ring.advance();
        return tile;
    }

    DEVICE void give_back(u32 empty) const {
        if (threadIdx.x % 32 == 0) barrier_arrive(empty);
    }
};

DEVICE void start_scores(Scores& s, const Queries& q, u64 keys) {
    wgmma_begin();
    UNROLL for (int j = 0; j < PADDED_DIM / 16; j++) {
        wgmma<0>(s, q[j], operand_offset(keys, j / 4 * ATOM_BYTES + j % 4 * 32), j > 0);
    }
    wgmma_commit();
}

DEVICE void start_outputs(Outputs& o, const Weights& p, u64 values) {
    wgmma_begin();
    UNROLL for (int j = 0; j < TILE_KEYS / 16; j++) {
        wgmma<1>(o, p[j], operand_offset(values, j * BLOCK_BYTES), true);
    }
    wgmma_commit();
}

// A tile's softmax runs while the tensor cores apply the weights of the tile before.
DEVICE void run_segment(const Args& a, Reader& reader, const Queries& q, Softmax& softmax, Outputs& o,
                        int first_tile, int end_tile) {
    Scores s;
    Weights p;
    float shrink[2];
    u32 keys_empty, values_empty;

    start_scores(s, q, reader.take(keys_empty));
    wgmma_wait<0>();
    pin(s);
    reader.give_back(keys_empty);
    softmax.weigh(a, s, first_tile, shrink);
    round_weights(s, p);
    u64 values = reader.take(values_empty);

    ROLLED for (int tile = first_tile + 1; tile < end_tile; tile++) {
        u64 keys = reader.take(keys_empty);
        pin(o);
        start_scores(s, q, keys);
        start_outputs(o, p, values);
        wgmma_wait<1>();
        pin(s);
        reader.give_back(keys_empty);
        softmax.weigh(a, s, tile, shrink);
        pin(s);
        // The loop in `take` keeps the assembler from moving the wait below above the softmax.
        u32 used_values = values_empty;
        values = reader.take(values_empty);
        wgmma_wait<0>();
        pin(o);
        reader.give_back(used_values);
        shrink_outputs(o, shrink);
        round_weights(s, p);
    }

    pin(o);
    start_outputs(o, p, values);
    wgmma_wait<0>();
    pin(o);
    reader.give_back(values_empty);
}

DEVICE void read_items(const Args& a, Reader reader, float4* parked, int warp) {
    Work work;
    for (int round = 0; work.take(a, round); round++) {
        // The warpgroups swap halves, so that with few queries one starts an item while the other
        // ends the one before.
        int first_query = (warp + 4 * round) % READER_WARPS * 16;
        if (first_query / 64 * 64 >= work.item.queries) {
            ROLLED for (int stage = 2 * work.first_tile; stage < 2 * work.end_tile; stage++) {
                u32 empty;
                reader.take(empty);
                reader.give_back(empty);
            }
            continue;
        }
        wait_for_inputs();
        auto segment = [&](const Queries& q, Softmax& softmax, Outputs& o, int first, int end) {
            run_segment(a, reader, q, softmax, o, first, end);
        };
        attend<READERS>(a, work, first_query, parked, segment);
    }
}

KERNEL void __launch_bounds__(READERS + 128, 1) attention(const __grid_constant__ Args a) {
    extern __shared__ float4 memory[];
    __shared__ u64 barriers[2 * (WIDE_STAGES + FP8_STAGES)];
    u32 tiles = align_to_atom(shared_address(memory + READERS * PADDED_DIM / 8));
    u32 copies = tiles + WIDE_STAGES * TILE_BYTES;
    Ring ring{shared_address(barriers), WIDE_STAGES};
    Ring fp8_ring{shared_address(barriers + 2 * WIDE_STAGES), FP8_STAGES};
    if (threadIdx.x == 0) {
        ring.init(READER_WARPS, FP8_KV ? WIDENING_WARPS : 1);
        if (FP8_KV) fp8_ring.init(WIDENING_WARPS);
    }
    // With most multiprocessors idle, the next product may as well load its weights on them.
    if (a.units() <= gridDim.x / 8) start_next_kernel();
    __syncthreads();

    int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    if (warp >= READER_WARPS) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        auto at = [](u32 address) { return (char*)memory + (address - shared_address(memory)); };
        if (warp == READER_WARPS) copy_items(a, FP8_KV ? copies : tiles, FP8_KV ? fp8_ring : ring);
        else if (FP8_KV) widen_items(a, (uint2*)at(copies), fp8_ring, (uint4*)at(tiles), ring);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        read_items(a, {tiles, ring}, memory + threadIdx.x, warp);
    }
}
