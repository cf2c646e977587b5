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

// A lane copies a piece of a slice that is contiguous in the pool: a page, or one of its two groups of
// tokens if the head has other slices between them. One warp is slow to start that many small copies.
constexpr int PAGE_PIECES = WIDE ? 2 : 1;
constexpr int PIECES = TILE_PAGES * PAGE_PIECES;
constexpr u32 PIECE_BYTES = SLICE_BYTES / SHRINKAGE / PIECES;
constexpr int COPYING_WARPS = WIDE && !FP8_KV ? 4 : 1;
constexpr int COPYING_LANES = PIECES / COPYING_WARPS;

DEVICE int tiles_of(const Work& work) { return max(work.end_tile - work.first_tile, 0) + work.item.tiles_after; }
DEVICE int stages_of(const Work& work) { return 2 * SLICES * tiles_of(work); }

DEVICE void copy_items(const Args& a, u32 stages, Ring ring, int warp) {
    int lane = threadIdx.x % 32, piece = warp * COPYING_LANES + lane % COPYING_LANES;
    int page_in_tile = piece / PAGE_PIECES;
    bool waited = false;
    Work work;
    for (int round = 0; (round && work.take_sharer(a)) || work.take(a, round); round = 1) {
        u64 policy = cache_policy(work.item.first_query == 0 && work.item.queries <= 64 / BANDS);
        int page = work.page(a, work.first_tile * TILE_PAGES + page_in_tile);
        ROLLED for (int tile = work.first_tile; tile < work.end_tile; tile++) {
            int index = tile * TILE_PAGES + page_in_tile, next_page = work.page(a, index + TILE_PAGES);
            // What earlier steps wrote can stream in while this step's keys are still being made.
            if (!waited && (tile + 1) * TILE_KEYS > work.item.start) {
                wait_for_inputs();
                waited = true;
            }
            UNROLL for (int values = 0; values < 2; values++) {
                // Keys that no query sees are masked whatever they are, so they need not be copied. Their
                // values must be finite, unless the reader keeps away from them.
                bool is_needed = index == work.nearest_live(index) || (values && !work.is_decode());
                bool copies = lane < COPYING_LANES && is_needed;
                u32 bytes = __popc(__ballot_sync(ALL_LANES, copies)) * PIECE_BYTES;
                const char* from = a.block(page, work.head, values) + piece % PAGE_PIECES * SLICES * PIECE_BYTES;
                ROLLED for (int slice = 0; slice < SLICES; slice++, ring.advance(), from += PIECE_BYTES) {
                    ring.wait_empty();
                    if (lane == 0) barrier_arrive_expecting(ring.full(), bytes);
                    __syncwarp();
                    u32 to = stages + (ring.stage * PIECES + piece) * PIECE_BYTES;
                    if (copies) copy_bytes(to, from, PIECE_BYTES, ring.full(), policy);
                }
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
                UNROLL for (int j = 0; j < LOADS; j++) {
                    stages[to.stage * SLICE_CHUNKS + i + 32 * j] = from_fp8(bytes[j]);
                }
            }
            publish_shared();
            __syncwarp();
            if (thread % 32 == 0) barrier_arrive(to.full()), barrier_arrive(from.empty());
            from.advance();
            to.advance();
        }
    }
}

// The last round whose stages have all arrived for a warpgroup that read them alone.
__shared__ int arrived_round;

struct Reader {
    u32 stages;
    Ring ring;
    int passed_round = -1;  // the last in which it left the ring to the other warpgroup

    // Waits for the next slice, and returns its address with the barrier that gives it back.
    DEVICE u32 take_address(u32& empty) {
        u32 slice = stages + ring.stage * SLICE_BYTES;
        ring.wait_full();
        empty = ring.empty();
        ring.advance();
        return slice;
    }

    // The same, as an operand of wgmma.
    DEVICE u64 take(u32& empty) { return operand(take_address(empty), SLICE_GROUP_BYTES); }

    // A warpgroup that reads an item alone also gives its stages back for the other, which passes it.
    DEVICE void give_back(u32 empty, bool is_alone = false) const {
        if (threadIdx.x % 32 <= is_alone) barrier_arrive(empty);
    }

    // The same, for a warpgroup that is alone and has read a stage without wgmma.
    DEVICE void give_back_loaded(u32 empty) const {
        finish_shared_loads();
        __syncwarp();
        give_back(empty, true);
    }

    // Unlike `skip`, this holds up no stage while the warpgroup is still busy with the item before.
    DEVICE void pass(const Work& work, int round) {
        u32 ahead = ring.stage + stages_of(work);
        ring.stage = ahead % READER_STAGES;
        ring.lap ^= ahead / READER_STAGES % 2;
        passed_round = round;
    }

    // A barrier tells only two laps apart, so nothing may be taken until what was passed has arrived.
    DEVICE void catch_up() const {
        while (__any_sync(ALL_LANES, *(volatile int*)&arrived_round < passed_round)) __nanosleep(20);
    }

    // Lets the other warpgroup catch up, once this one has taken all the stages of an item that it reads alone.
    DEVICE void finish_alone(int round) const {
        if (threadIdx.x % 128 == 0) *(volatile int*)&arrived_round = round;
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
