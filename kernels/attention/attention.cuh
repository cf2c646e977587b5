// The arithmetic of paged causal attention, shared by prefill and decode and by both kernels.
//
// A query's bits depend on its position alone. Keys are cut by position into tiles, and tiles into
// segments. Segments are summed apart and folded in order, by the block that made them all or by the
// last of the blocks that made one part each. A tile or segment that a query cannot see changes
// nothing, so it does not matter which other queries share its warp.
//
// For heads of up to 128 dimensions, an online softmax goes through a segment tile by tile, so a part
// is a whole segment. Wide heads have too many bytes in a segment for one block to read them quickly.
// Their tiles too are summed apart and folded in order, so a part can also be a single tile.
#pragma once
#include "attention/attention_parts.cuh"

DEVICE void start_chunk_copy(u32 to, const void* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

DEVICE void wait_for_chunk_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Four matrices of 8 x 8, whose rows' addresses come from the lanes in order.
template <bool TRANSPOSED>
DEVICE void load_matrices(u32 (&to)[4], u32 row) {
    if constexpr (TRANSPOSED) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "r"(row)
                     : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "r"(row)
                     : "memory");
    }
}

// One slice of a warp's 16 queries, with zeros for those that do not exist.
DEVICE void load_queries(const Args& a, const Work& work, int first_query, int slice, Queries& q) {
    int lane = threadIdx.x % 32;
    UNROLL for (int h = 0; h < 2; h++) {
        int query = first_query + lane / 4 + 8 * h;
        bool live = query < work.item.queries;
        const u32* from = (const u32*)(a.queries + work.index(query) * PADDED_DIM + slice * SLICE_DIM) + lane % 4;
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

// Lanes trade words so that each stores 16 bytes. Stores of 4 would take longer than a tile does.
DEVICE void write_outputs(const Args& a, const Work& work, int first_query, const Fold (&fold)[2], const Outputs& o) {
    int lane = threadIdx.x % 32;
    UNROLL for (int h = 0; h < 2; h++) {
        if (first_query + 8 * h >= work.item.queries) break;
        int query = first_query + lane / 4 + 8 * h;
        bf16* out = a.out + work.index(query) * HEAD_DIM;
        float factor = fold[h].factor(a);
        UNROLL for (int j = 0; j < BAND_DIM / 8; j += 4) {
            u32 words[4];
            UNROLL for (int i = 0; i < 4; i++) {
                words[i] = pack(o[4 * (j + i) + 2 * h] * factor, o[4 * (j + i) + 2 * h + 1] * factor);
            }
            transpose_quad(words);
            int dim = head_dimension(8 * j) + lane % 4 * 8;
            if (query < work.item.queries && dim < HEAD_DIM) *(uint4*)(out + dim) = {words[0], words[1], words[2], words[3]};
        }
    }
}

DEVICE void write_partials(const Args& a, const Work& work, int first_query, const Fold (&fold)[2], const Outputs& o) {
    UNROLL for (int h = 0; h < 2; h++) {
        int query = first_query + threadIdx.x % 32 / 4 + 8 * h;
        if (query >= work.item.queries) continue;
        Partial partial(a, work, query);
        UNROLL for (int j = 0; j < BAND_DIM / 8; j++) {
            partial.write(head_dimension(8 * j), o[4 * j + 2 * h], o[4 * j + 2 * h + 1]);
        }
        if (threadIdx.x % 4 == 0 && band() == 0) partial.write(fold[h]);
    }
}

// Does `work` for the 16 queries from `first_query`, some or all of which may not exist.
// `run_segment(softmax, o, first_tile, end_tile)` does the products. Between segments, outputs wait in
// a column for each of THREADS threads: in `shared`, or in global memory if the heads are wide.
template <int THREADS, typename RunSegment>
DEVICE void attend(const Args& a, const Work& work, int first_query, float4* shared, RunSegment run_segment) {
    int lane = threadIdx.x % 32;
    float4* parked = (WIDE ? a.parked + blockIdx.x * (BAND_DIM / 8 * THREADS) : shared) + threadIdx.x;
    bool parks = !WIDE || first_query + lane / 4 < work.item.queries;
    Softmax softmax(work, first_query);
    Fold fold[2];
    Outputs o = {};
    bool has_parked = false;
    auto joined = [&](int j) -> float4 {
        float4 so_far = has_parked ? parked[j * THREADS] : float4{};
        return {fold[0].join(so_far.x, o[4 * j]), fold[0].join(so_far.y, o[4 * j + 1]),
                fold[1].join(so_far.z, o[4 * j + 2]), fold[1].join(so_far.w, o[4 * j + 3])};
    };
    for (int tile = work.first_tile; tile < work.end_tile;) {
        int end = min((tile / SEGMENT_TILES + 1) * SEGMENT_TILES, work.end_tile);
        softmax.reset();
        run_segment(softmax, o, tile, end);
        softmax.add_to(fold);
        tile = end;
        if (tile == work.end_tile) break;
        if (parks) {
            UNROLL for (int j = 0; j < BAND_DIM / 8; j++) parked[j * THREADS] = joined(j);
            has_parked = true;
        }
        UNROLL for (int i = 0; i < BAND_DIM / 2; i++) o[i] = 0;
    }
    if (has_parked) {
        UNROLL for (int j = 0; j < BAND_DIM / 8; j++) {
            float4 all = joined(j);
            o[4 * j] = all.x, o[4 * j + 1] = all.y, o[4 * j + 2] = all.z, o[4 * j + 3] = all.w;
        }
    }

    int team_first = first_query / TEAM_QUERIES * TEAM_QUERIES;
    if (team_first >= work.item.queries) return;
    if (!work.item.parts) return write_outputs(a, work, first_query, fold, o);
    write_partials(a, work, first_query, fold, o);
    finish_part(a, work, team_first, BANDS);
}
