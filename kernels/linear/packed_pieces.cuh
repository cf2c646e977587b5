// How the blocks of packed_hopper.cu share a matmul, and hand each other sums.
//
// k is cut into SEGMENTS, which are summed apart and then added in order. Blocks take whole tiles in turn.
// Where that would leave many idle in the last wave, they share out the last tiles' segments instead, or
// even their chunks. A block that starts a segment then hands its sums to the next, which carries on with
// them, so the order of the sum is the same. Each block works backwards through its share, so the sums are
// there long before they are needed.
#pragma once
#include "linear/packed_matmul.cuh"

constexpr int READERS = TILE_PANELS * PANEL_STRIPS;

// Memory for sums, in slots of a tile's. Each slot has a flag for each warp, which every matmul leaves at zero.
// The slots are: one for each block to hand on, then SEGMENTS for each block's whole tiles, and then
// SEGMENTS for each tile that is shared.
SHARED struct Handover {
    float4* sums;
    u32* flags;
    int idle_blocks_max;  // the most that the last wave may leave idle
};

// Some chunks of one segment of a tile.
struct Piece {
    Group rows;
    int panel, segment, first_chunk, end_chunk;
    int shared_tile;  // negative if this block has the whole tile
    bool starts_segment, ends_segment;
};

// The walk over a block's pieces, which the copying thread and the multiplying warps make in step.
struct Pieces {
    int m_tiles, n_tiles, chunks;
    int whole_tiles, next_whole, next_segment = 0;
    int begin, end;  // what is left of the block's share, in chunks from the first shared tile

    DEVICE Pieces(const PackedMatmul& p, const Handover& handover) : m_tiles(p.m_tiles()), chunks(p.chunks) {
        n_tiles = (p.panels + TILE_PANELS - 1) / TILE_PANELS;
        int tiles = m_tiles * n_tiles, blocks = gridDim.x, last_wave = tiles % blocks;
        bool is_uneven = last_wave > 0 && blocks - last_wave > handover.idle_blocks_max;
        // No block's share may be less than a segment.
        int shared = SEGMENTS > 1 ? (is_uneven || tiles < blocks ? last_wave : 0) : is_uneven && tiles > blocks ? blocks + last_wave : 0;
        whole_tiles = tiles - shared, next_whole = blockIdx.x;
        auto start_of_share = [&](int block) {
            if (shared * SEGMENTS > blocks) return shared * chunks * block / blocks;
            return min(block / SEGMENTS * chunks + start_of(block % SEGMENTS), shared * chunks);
        };
        begin = start_of_share(blockIdx.x), end = start_of_share(blockIdx.x + 1);
    }

    DEVICE int start_of(int segment) const { return segment * chunks / SEGMENTS; }

    DEVICE bool next(const PackedMatmul& p, Piece& piece) {
        int tile = next_whole;
        if (tile < whole_tiles) {
            piece.shared_tile = -1, piece.segment = next_segment;
            piece.first_chunk = start_of(next_segment), piece.end_chunk = start_of(next_segment + 1);
            if (++next_segment == SEGMENTS) next_segment = 0, next_whole += gridDim.x;
        } else if (begin < end) {
            piece.shared_tile = (end - 1) / chunks, tile = whole_tiles + piece.shared_tile;
            int start = piece.shared_tile * chunks;
            piece.end_chunk = end - start, piece.segment = 0;
            UNROLL for (int s = 1; s < SEGMENTS; s++) piece.segment += start_of(s) < piece.end_chunk;
            piece.first_chunk = max(begin - start, start_of(piece.segment));
            end = start + piece.first_chunk;
        } else {
            return false;
        }
        piece.starts_segment = piece.first_chunk == start_of(piece.segment);
        piece.ends_segment = piece.end_chunk == start_of(piece.segment + 1);
        int2 place = place_in_band(tile, m_tiles, n_tiles);
        piece.rows = p.rows_of(place.x), piece.panel = place.y * TILE_PANELS;
        return true;
    }
};

// A warp's part of a slot. Whole warps call these.
struct Slot {
    static constexpr int QUADS = sizeof(Sums) / sizeof(float4);
    float4* sums;
    u32* flag;

    DEVICE Slot(const Handover& handover, int slot, int warp) {
        sums = handover.sums + (slot * READERS + warp) * QUADS * 32 + threadIdx.x % 32;
        flag = handover.flags + slot * READERS + warp;
    }

    DEVICE void store(const Sums& from) const {
        UNROLL for (int i = 0; i < QUADS; i++) __stcg(sums + 32 * i, ((const float4*)from)[i]);
    }

    DEVICE float4 load(int quad) const { return __ldcg(sums + 32 * quad); }

    // Publishes what the warp has stored. Returns how many warps had done so before, and sees what they stored.
    DEVICE u32 raise_flag() const {
        u32 before = 0;
        __syncwarp();
        if (threadIdx.x % 32 == 0) asm volatile("atom.acq_rel.gpu.add.u32 %0, [%1], 1;" : "=r"(before) : "l"(flag) : "memory");
        __syncwarp();
        return __reduce_max_sync(ALL_LANES, before);
    }

    DEVICE void wait_for_flag() const {
        for (u32 raised = 0; !__all_sync(ALL_LANES, raised);) {
            asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(raised) : "l"(flag) : "memory");
        }
    }

    DEVICE void clear_flag() const { __stcg(flag, 0); }
};

DEVICE void hand_on(const Handover& handover, int warp, const Sums& sums) {
    Slot slot(handover, blockIdx.x, warp);
    slot.store(sums);
    slot.raise_flag();
}

DEVICE void take_over(const Handover& handover, int warp, Sums& sums) {
    Slot slot(handover, blockIdx.x - 1, warp);
    slot.wait_for_flag();
    slot.clear_flag();
    UNROLL for (int i = 0; i < Slot::QUADS; i++) ((float4*)sums)[i] = slot.load(i);
}

// Takes the sums of a whole segment. If it is the last of its tile to be done, they become the tile's, and
// this returns true.
DEVICE bool add_segments(const Handover& handover, const Piece& piece, int warp, Sums& sums) {
    if (SEGMENTS == 1) return true;
    static_assert(SEGMENTS == 1 || SEGMENTS == 3);
    bool is_shared = piece.shared_tile >= 0, is_third = piece.segment == 2;
    int first = gridDim.x + SEGMENTS * (is_shared ? gridDim.x + piece.shared_tile : blockIdx.x);
    auto slot = [&](int segment) { return Slot(handover, first + segment, warp); };
    if (is_shared || !is_third) slot(piece.segment).store(sums);
    if (is_shared ? slot(0).raise_flag() < 2 : !is_third) return false;
    if (is_shared) slot(0).clear_flag();

    Slot earlier = slot(piece.segment == 0), later = slot(is_third ? 1 : 2);
    UNROLL for (int i = 0; i < Slot::QUADS; i++) {
        float4 a = earlier.load(i), b = later.load(i), &own = ((float4*)sums)[i];
        auto total = [&](float own, float a, float b) { return is_third ? a + b + own : own + a + b; };
        own = {total(own.x, a.x, b.x), total(own.y, a.y, b.y), total(own.z, a.z, b.z), total(own.w, a.w, b.w)};
    }
    return true;
}
