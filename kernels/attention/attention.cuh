// The arithmetic of paged causal attention, shared by prefill and decode and by both kernels.
//
// A query's bits depend on its position alone. Keys are cut by position into tiles, and tiles into
// segments. Segments are summed apart and folded in order, by the block that made them all or from
// the parts that several made. A tile or segment that a query cannot see changes
// nothing, so it does not matter which other queries share its warp.
//
// For heads of up to 128 dimensions, an online softmax goes through a segment tile by tile, so a part
// is a whole segment. Wide heads have too many bytes in a segment for one block to read them quickly.
// Their tiles too are summed apart and folded in order, so a part can also be a single tile.
//
// A bundle reads the tiles that its sharers have in common once for all of them. If the segment goes on, each
// sharer in turn carries its unfinished softmax through its own tiles, so a prefix's end cuts no sum.
//
// With TWO_WAY, the queries of an image also see its later keys. A window limits only how far back they see.
//
// With SINKS, a query's sink joins its total once all its keys are folded, whichever block does that.
#pragma once
#include "attention/attention_parts.cuh"
#include "common/ampere.cuh"

// One slice of a warp's 16 queries, with zeros for those that do not exist.
DEVICE void load_queries(const Args& a, const Work& work, int first_query, int slice, Queries& q) {
    int lane = threadIdx.x % 32;
    UNROLL for (int h = 0; h < 2; h++) {
        int query = first_query + lane / 4 + 8 * h;
        bool live = query < work.item.queries;
        const u32* from = (const u32*)(work.query(a, query).input(a) + slice * SLICE_DIM) + lane % 4;
        UNROLL for (int j = 0; j < SLICE_DIM / 8; j++) q[j / 2][j % 2 * 2 + h] = live ? from[4 * j] : 0;
    }
}

// Of four words in each of four lanes, lane l gets word l of each.
DEVICE void transpose_quad(u32 (&words)[4]) {
    UNROLL for (int gap = 1; gap < 4; gap *= 2) {
        bool is_upper = threadIdx.x & gap;
        UNROLL for (int i = 0; i < 4; i++) {
            if (i & gap) continue;
            u32 got = __shfl_xor_sync(ALL_LANES, is_upper ? words[i] : words[i + gap], gap);
            words[i] = is_upper ? got : words[i];
            words[i + gap] = is_upper ? words[i + gap] : got;
        }
    }
}

// Lanes trade words so that each stores 16 bytes. Stores of 4 would fill only half of each sector.
DEVICE void write_outputs(const Args& a, const Work& work, int first_query, const Fold (&fold)[2],
                          const float (&sinks)[2], const Outputs& o) {
    int lane = threadIdx.x % 32;
    UNROLL for (int h = 0; h < 2; h++) {
        if (first_query + 8 * h >= work.item.queries) break;
        int query = first_query + lane / 4 + 8 * h;
        bf16* out = Query(work.item, work.head, query).output(a);
        float factor = fold[h].factor(a, sinks[h]);
        UNROLL for (int j = 0; j < BAND_DIM / 8; j += 4) {
            u32 words[4];
            UNROLL for (int i = 0; i < 4; i++) {
                words[i] = pack(o[4 * (j + i) + 2 * h] * factor, o[4 * (j + i) + 2 * h + 1] * factor);
            }
            transpose_quad(words);
            int dim = head_dimension(8 * j) + lane % 4 * 8;
            if (query >= work.item.queries || dim >= HEAD_DIM) continue;
            *(uint4*)(out + dim) = {words[0], words[1], words[2], words[3]};
        }
    }
}

DEVICE void write_partials(const Args& a, const Work& work, int first_query, const Fold (&fold)[2], const Outputs& o) {
    UNROLL for (int h = 0; h < 2; h++) {
        int query = first_query + threadIdx.x % 32 / 4 + 8 * h;
        if (query >= work.item.queries) continue;
        Partial partial(a, work, query);
        UNROLL for (int i = 2 * h; i < BAND_DIM / 2; i += 8) {
            partial.write(head_dimension(i / 8 * 16), {o[i], o[i + 1], o[i + 4], o[i + 5]});
        }
        if (band() == 0) partial.write(fold[h]);
    }
}

// Where outputs wait between segments, with a column for each of a team's threads. Shared memory has no
// room for those of wide heads, which wait in L2 and have room for THREADS in each block.
template <int THREADS>
struct Parked {
    float2* column;

    DEVICE Parked(const Args& a, float* shared)
        : column((float2*)(WIDE ? a.parked + blockIdx.x * (BAND_DIM / 2 * THREADS) : shared) +
                 threadIdx.x / TEAM_THREADS * (BAND_DIM / 4 * TEAM_THREADS) + threadIdx.x % TEAM_THREADS) {}

    // Both take outputs `i` and `i + 1`.
    DEVICE float2 load(int i) const { return WIDE ? __ldcg(column + i / 2 * TEAM_THREADS) : column[i / 2 * TEAM_THREADS]; }
    DEVICE void store(int i, const Outputs& o) const {
        if (WIDE) __stcg(column + i / 2 * TEAM_THREADS, make_float2(o[i], o[i + 1]));
        else column[i / 2 * TEAM_THREADS] = {o[i], o[i + 1]};
    }
};

// The queries of a bundle for which tiles are being read. The others see no key, and their outputs are
// parked: a weight of zero would not keep another sequence's NaN out of them.
struct Turn {
    int first = 0, end = 0;  // empty for the tiles that all share

    // Gives the turn to the next sharer and returns its tiles, or after the last to all, and returns 0.
    template <int THREADS>
    DEVICE int pass_on(const Args& a, const Work& work, int first_query, Parked<THREADS> parked, Softmax& softmax,
                       Outputs& o) {
        int query = first_query + threadIdx.x % 32 / 4, queries = work.item.queries, tiles = 0;
        UNROLL for (int h = 0; h < 2; h++) {
            if (query + 8 * h < first || query + 8 * h >= (end ? end : queries)) continue;
            UNROLL for (int i = 2 * h; i < BAND_DIM / 2; i += 4) parked.store(i, o);
        }
        first = end < queries ? end : 0;
        const AttentionItem& sharer = work.sharer_of(a, first);
        if (end < queries) end += sharer.queries, tiles = sharer.tiles;
        UNROLL for (int h = 0; h < 2; h++) {
            softmax.position[h] = -1;
            if (query + 8 * h < first || query + 8 * h >= end) continue;
            softmax.position[h] = sharer.start + (sharer.first_query + query + 8 * h - first) / GROUP;
            UNROLL for (int i = 2 * h; i < BAND_DIM / 2; i += 4) {
                float2 pair = parked.load(i);
                o[i] = pair.x, o[i + 1] = pair.y;
            }
        }
        __syncwarp();
        return tiles;
    }
};

// Does `work` for the 16 queries from `first_query`, some or all of which may not exist.
// `run_segment(softmax, o, first_tile, end_tile)` adds those tiles to a segment's sums.
template <int THREADS, typename RunSegment>
DEVICE void attend(const Args& a, const Work& work, int first_query, float* shared, RunSegment run_segment) {
    Parked<THREADS> parked(a, shared);
    bool parks = !WIDE || first_query < work.item.queries;
    Softmax softmax(work, first_query);
    // The sinks load while the products run.
    float sinks[2] = {};
    if constexpr (SINKS) {
        UNROLL for (int h = 0; h < 2; h++) sinks[h] = work.sink(a, first_query + threadIdx.x % 32 / 4 + 8 * h);
    }
    Fold fold[2];
    Outputs o = {};
    for (int tile = work.first_tile; tile < work.end_tile;) {
        int end = work.segment_end(tile);
        softmax.reset();
        Turn turn;
        ROLLED for (int from = tile, to = end; from < to; from = end) {
            run_segment(softmax, o, from, to);
            to = end + (work.item.tiles_after ? turn.pass_on(a, work, first_query, parked, softmax, o) : 0);
        }
        softmax.add_to(fold);
        // This is `Fold::join` in two steps. In one, a wide head's would not fit in the registers.
        if (WIDE || tile != work.first_tile) shrink_outputs(o, {fold[0].take, fold[1].take});
        if (tile != work.first_tile && parks) {
            UNROLL for (int i = 0; i < BAND_DIM / 2; i += 2) {
                float2 pair = parked.load(i);
                float keep = fold[i / 2 % 2].keep;
                o[i] = fmaf(pair.x, keep, o[i]), o[i + 1] = fmaf(pair.y, keep, o[i + 1]);
            }
        }
        tile = end;
        if (tile == work.end_tile) break;
        UNROLL for (int i = 0; i < BAND_DIM / 2; i += 2) {
            if (parks) parked.store(i, o);
            o[i] = o[i + 1] = 0;
        }
    }

    int team_first = first_query / TEAM_QUERIES * TEAM_QUERIES;
    if (team_first >= work.item.queries) return;
    if (!work.item.parts) return write_outputs(a, work, first_query, fold, sinks, o);
    write_partials(a, work, first_query, fold, o);
    finish_part(a, work, team_first, 1);
}
