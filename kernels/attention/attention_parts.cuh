// How blocks that each did one part of an item's keys put their sums together. Each writes a partial
// for every query, and the last to arrive folds them as a single block would have.
#pragma once
#include "attention/attention_softmax.cuh"

// A query's outputs, then its peak and its total.
constexpr int PARTIAL_FLOATS = PADDED_DIM + 4;
// The threads that arrive and fold together: a warp, or four for the longer sums of wide heads.
constexpr int TEAM_THREADS = WIDE ? 128 : 32;
constexpr int TEAM_QUERIES = TEAM_THREADS / 2;
// A team folds four queries at a time.
constexpr int QUERY_THREADS = TEAM_THREADS / 4;
constexpr int QUADS = PADDED_DIM / 4 / QUERY_THREADS;

// Waits for the team, and tells all its threads whether `said` was true in any.
DEVICE bool any_in_team(bool said) {
    if constexpr (!WIDE) {
        __syncwarp();
        return __any_sync(ALL_LANES, said);
    }
    u32 any;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, %2, 128, p; selp.u32 %0, 1, 0, p; }"
                 : "=r"(any)
                 : "r"((u32)said), "r"(2 + threadIdx.x / 128)
                 : "memory");
    return any;
}

DEVICE void sync_team() { any_in_team(false); }

// One thread's share of a query's sums over some keys.
struct Sums {
    Fold fold;
    float4 quads[QUADS] = {};

    DEVICE void load(const float* partial) {
        float2 softmax = __ldcg((const float2*)(partial + PADDED_DIM));
        fold.peak = softmax.x, fold.total = softmax.y;
        UNROLL for (int j = 0; j < QUADS; j++) quads[j] = __ldcg((const float4*)partial + quad(j));
    }

    DEVICE void add(const Sums& next) {
        fold.add(next.fold.peak, next.fold.total);
        UNROLL for (int j = 0; j < QUADS; j++) {
            float4 s = quads[j], n = next.quads[j];
            quads[j] = {fold.join(s.x, n.x), fold.join(s.y, n.y), fold.join(s.z, n.z), fold.join(s.w, n.w)};
        }
    }

    DEVICE void finish(const Args& a, float sink, bf16* out) const {
        float factor = fold.factor(a, sink);
        UNROLL for (int j = 0; j < QUADS; j++) {
            int dim = 4 * quad(j);
            float4 s = quads[j];
            if (dim >= HEAD_DIM) continue;
            *(uint2*)(out + dim) = {pack(s.x * factor, s.y * factor), pack(s.z * factor, s.w * factor)};
        }
    }

    static DEVICE int quad(int j) { return QUERY_THREADS * j + threadIdx.x % QUERY_THREADS; }
};

DEVICE Sums fold_segments(const Args& a, const Work& work, int query) {
    Sums all;
    _Pragma("unroll 4") for (int part = 0; part < work.item.parts; part++) {
        Sums next;
        next.load(a.partials + work.partial(part, query) * PARTIAL_FLOATS);
        all.add(next);
    }
    return all;
}

// For wide heads. Folding a segment that is only one part changes none of its bits.
DEVICE Sums fold_tiles_or_segments(const Args& a, const Work& work, int query) {
    // How many loads are in flight together. A window of 1,024 keys touches 9 tiles.
    constexpr int AT_ONCE = BANDS == 1 ? 9 : 8;
    int parts = work.item.parts;
    Sums all, segment;
    ROLLED for (int first = 0; first < parts; first += AT_ONCE) {
        Sums loaded[AT_ONCE];
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            if (first + i < parts) loaded[i].load(a.partials + work.partial(first + i, query) * PARTIAL_FLOATS);
        }
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            int next = first + i + 1;
            if (next > parts) break;
            segment.add(loaded[i]);
            if (next == parts || work.part_start(next) % SEGMENT_TILES == 0) {
                all.add(segment);
                segment = {};
            }
        }
    }
    return all;
}

// Where a query's sums over this item's part go.
struct Partial {
    float2* pairs;

    DEVICE Partial(const Args& a, const Work& work, int query)
        : pairs((float2*)(a.partials + work.partial(work.item.part, query) * PARTIAL_FLOATS)) {}

    // A query's four lanes write the 8 dimensions from `dim`.
    DEVICE void write(int dim, float first, float second) const { pairs[dim / 2 + threadIdx.x % 4] = {first, second}; }
    DEVICE void write(const Fold& fold) const { pairs[PADDED_DIM / 2] = {fold.peak, fold.total}; }
};

// Says that a team has written its partials for the queries from `first_query`, as `teams` do for each
// part. The last team to say so folds them.
DEVICE void finish_part(const Args& a, const Work& work, int first_query, int teams) {
    int thread = threadIdx.x % TEAM_THREADS;
    u32 last = work.item.parts * teams - 1, before = ~0u;
    // The waits on either side extend one thread's release and acquire to its whole team.
    sync_team();
    if (thread == 0) {
        asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                     : "=r"(before)
                     : "l"(a.arrivals + work.partial(0, first_query)), "r"(last)
                     : "memory");
    }
    if (!any_in_team(before == last)) return;
    int end = min(first_query + TEAM_QUERIES, (int)work.item.queries);
    ROLLED for (int query = first_query + thread / QUERY_THREADS; query < end; query += 4) {
        float sink = work.sink(a, query);
        Sums all = WIDE ? fold_tiles_or_segments(a, work, query) : fold_segments(a, work, query);
        all.finish(a, sink, a.out + work.index(query) * HEAD_DIM);
    }
}
