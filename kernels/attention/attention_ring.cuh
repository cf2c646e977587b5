// The ring through which Hopper's attention streams keys and values. A stage is one slice: first come
// all of a tile's keys, then all its values. With FP8_KV the copies go to a ring of their own, from
// which more warps widen them into the first.
#pragma once
#include "attention/attention_work.cuh"
#include "common/fp8.cuh"
#include "common/hopper.cuh"

constexpr int READER_WARPS = 8;
constexpr int READERS = READER_WARPS * 32;
constexpr int WIDENING_WARPS = 3;
// In FP8, the ring of copies has the room of two fifths of the stages.
constexpr int READER_STAGES = FP8_KV ? RING_STAGES - RING_STAGES * 2 / 5 : RING_STAGES;
constexpr int FP8_STAGES = 2 * (RING_STAGES - READER_STAGES);

// Each lane copies a piece of a slice that is contiguous in the pool: a page, or one of its two groups
// of tokens if the head has other slices between them.
constexpr int PAGE_PIECES = WIDE ? 2 : 1;
constexpr int PIECES = TILE_PAGES * PAGE_PIECES;
constexpr u32 PIECE_BYTES = SLICE_BYTES / SHRINKAGE / PIECES;

DEVICE int stages_of(const Work& work) { return 2 * SLICES * (work.end_tile - work.first_tile); }

// One lane's piece of each stage of a tile.
struct Piece {
    const char* keys;
    u32 in_stage;
    bool wanted[2];  // of keys and of values
    u64 policy;

    // Waits until a stage is free, and says how much it will get. Every lane must call it.
    DEVICE void open(const Ring& ring, int stage) const {
        int pieces = __popc(__ballot_sync(ALL_LANES, stage < SLICES ? wanted[0] : wanted[1]));
        ring.wait_empty();
        if (threadIdx.x % 32 == 0) barrier_arrive_expecting(ring.full(), pieces * PIECE_BYTES);
        __syncwarp();
    }

    DEVICE void copy(const Ring& ring, int stage) const {
        if (!(stage < SLICES ? wanted[0] : wanted[1])) return;
        const char* from = keys + block_in_page(0, stage / SLICES) + stage % SLICES * PIECE_BYTES;
        copy_bytes(in_stage + ring.stage * PIECES * PIECE_BYTES, from, PIECE_BYTES, ring.full(), policy);
    }
};

// A long prefill's queries have left L2 by the time that they are needed.
DEVICE void prefetch_queries(const Args& a, const Work& work) {
    constexpr int LINES = PADDED_DIM / ATOM_DIM;
    ROLLED for (int line = threadIdx.x % 32; line < work.item.queries * LINES; line += 32) {
        const bf16* from = a.queries + work.index(line / LINES) * PADDED_DIM + line % LINES * ATOM_DIM;
        asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
    }
}

DEVICE void copy_items(const Args& a, u32 stages, Ring ring) {
    int lane = threadIdx.x % 32, page_in_tile = lane % PIECES / PAGE_PIECES;
    bool waited = false;
    Work work;
    for (int round = 0; work.take(a, round); round++) {
        u64 policy = cache_policy(work.item.first_query == 0 && work.item.queries <= 64 / BANDS);
        int page = work.page(a, work.first_tile * TILE_PAGES + page_in_tile);
        if (WIDE && round > 0 && !work.is_decode()) prefetch_queries(a, work);
        ROLLED for (int tile = work.first_tile; tile < work.end_tile; tile++) {
            int index = tile * TILE_PAGES + page_in_tile, next_page = work.page(a, index + TILE_PAGES);
            // Keys that no query sees are masked whatever they are, so they need not be copied. Their
            // values must be finite, unless the reader keeps away from them.
            bool is_live = lane < PIECES && index == work.nearest_live(index);
            Piece piece{a.block(page, work.head, false) + lane % PAGE_PIECES * SLICES * PIECE_BYTES,
                        stages + lane * PIECE_BYTES,
                        {is_live, work.is_decode() ? is_live : lane < PIECES},
                        policy};

            // What earlier steps wrote can stream in while this step's keys are still being made.
            bool is_old = work.nearest_live(index) < work.item.start / PAGE_TOKENS;
            int opened = 0;
            if (!waited && (tile + 1) * TILE_KEYS > work.item.start) {
                ROLLED for (Ring ahead = ring; opened < min(2 * SLICES, ring.stages); opened++, ahead.advance()) {
                    piece.open(ahead, opened);
                    if (is_old) piece.copy(ahead, opened);
                }
                wait_for_inputs();
                waited = true;
            }
            ROLLED for (int stage = 0; stage < 2 * SLICES; stage++, ring.advance()) {
                if (stage >= opened) piece.open(ring, stage);
                if (stage >= opened || !is_old) piece.copy(ring, stage);
            }
            page = next_page;
        }
    }
    start_next_kernel();
    if (blockIdx.x == 0) wait_for_inputs();
}

DEVICE void widen_items(const Args& a, const uint2* copies, Ring from, uint4* stages, Ring to) {
    constexpr int SLICE_CHUNKS = SLICE_BYTES / 16, THREADS = 32 * WIDENING_WARPS, LOADS = 4;
    int thread = threadIdx.x - READERS - 32;
    Work work;
    for (int round = 0; work.take(a, round); round++) {
        ROLLED for (int left = stages_of(work); left > 0; left--) {
            from.wait_full();
            to.wait_empty();
            // A warp takes runs of 32 * LOADS chunks, of which a slice has a whole number.
            ROLLED for (int i = thread / 32 * 32 * LOADS + thread % 32; i < SLICE_CHUNKS; i += THREADS * LOADS) {
                uint2 bytes[LOADS];
                UNROLL for (int j = 0; j < LOADS; j++) bytes[j] = copies[from.stage * SLICE_CHUNKS + i + 32 * j];
                UNROLL for (int j = 0; j < LOADS; j++) stages[to.stage * SLICE_CHUNKS + i + 32 * j] = from_fp8(bytes[j]);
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
    u32 stages;
    Ring ring;

    // Waits for the next slice, and returns its address with the barrier that gives it back.
    DEVICE u32 take_address(u32& empty) {
        ring.wait_full();
        u32 slice = stages + ring.stage * SLICE_BYTES;
        empty = ring.empty();
        ring.advance();
        return slice;
    }

    // The same, as an operand of wgmma.
    DEVICE u64 take(u32& empty) { return operand(take_address(empty), SLICE_GROUP_BYTES); }

    DEVICE void give_back(u32 empty) const {
        if (threadIdx.x % 32 == 0) barrier_arrive(empty);
    }

    DEVICE void skip(const Work& work) {
        ROLLED for (int left = stages_of(work); left > 0; left--) {
            u32 empty;
            take(empty);
            give_back(empty);
        }
    }
};

// Where an operand's `j`th 16 columns start.
DEVICE u32 columns_offset(int j) { return j / 4 * ATOM_BYTES + j % 4 * 32; }

// The warpgroups swap places with each item, so that with few queries one starts an item while the
// other ends the one before.
DEVICE int taking_turns(int warp, int round) { return (warp + 4 * round) % READER_WARPS; }
