// How blocks that each did one part of an item's keys put their sums together. Each writes a partial
// for every query, and the last to arrive, or attention_fold.cu, folds them as a single block would have.
#pragma once
#include "attention/attention_softmax.cuh"

// A query's outputs, then its peak and its total.
constexpr int PARTIAL_FLOATS = PADDED_DIM + 4;
// A team is four warps, which arrive together for their 64 queries and then fold several at a time.
constexpr int TEAM_THREADS = 128;
constexpr int TEAM_QUERIES = 64;
constexpr int QUERY_THREADS = WIDE ? 32 : 8;
constexpr int TEAM_FOLDS = TEAM_THREADS / QUERY_THREADS;
constexpr int QUADS = PADDED_DIM / 4 / QUERY_THREADS;

DEVICE void sync_team() { asm volatile("bar.sync %0, 128;" ::"r"(2 + threadIdx.x / TEAM_THREADS) : "memory"); }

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

// A wide head's parts may be tiles. Folding a segment that is only one part changes none of its bits.
DEVICE Sums fold_parts(const Args& a, const Work& work, const Query& query) {
    // How many loads are in flight together. A window of 1,024 keys touches 9 tiles.
    constexpr int AT_ONCE = WIDE && BANDS == 1 ? 9 : 8;
    Sums all, segment;
    ROLLED for (int first = 0; first < query.parts; first += AT_ONCE) {
        Sums loaded[AT_ONCE];
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            if (first + i < query.parts) loaded[i].load(a.partials + query.partial(first + i) * PARTIAL_FLOATS);
        }
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            int next = first + i + 1;
            if (next > query.parts) break;
            (WIDE ? segment : all).add(loaded[i]);
            if (WIDE && (next == query.parts || (work.parts_start() + next * work.item.part_tiles) % SEGMENT_TILES == 0)) {
                all.add(segment);
                segment = {};
            }
        }
    }
    return all;
}

DEVICE void finish_query(const Args& a, const Work& work, int index) {
    float sink = work.sink(a, index);
    Query query = work.query(a, index);
    fold_parts(a, work, query).finish(a, sink, query.output(a));
}

// Where a query's sums over this item's part go.
struct Partial {
    float2* pairs;

    DEVICE Partial(const Args& a, const Work& work, int query)
        : pairs((float2*)(a.partials + work.query(a, query).partial(work.item.part) * PARTIAL_FLOATS)) {}

    // A query's four lanes write the 8 dimensions from `dim`.
    DEVICE void write(int dim, float first, float second) const { pairs[dim / 2 + threadIdx.x % 4] = {first, second}; }
    DEVICE void write(const Fold& fold) const { pairs[PADDED_DIM / 2] = {fold.peak, fold.total}; }
};

// Counts that many more bands of a query's partials, and says whether they were the last.
DEVICE bool arrive(const Args& a, const Query& query, u32 bands) {
    u32 *arrivals = a.arrivals + query.partial(0), before;
    asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;" : "=r"(before) : "l"(arrivals), "r"(bands) : "memory");
    bool is_last = before + bands == query.parts * BANDS;
    if (is_last) *arrivals = 0;
    return is_last;
}

// Says that a team has written `bands` of the partials of its queries, and folds those that are now complete.
// Each query is counted apart, since its other parts may be in bundles with other neighbours.
DEVICE void finish_part(const Args& a, const Work& work, int first_query, int bands) {
    if (a.folds_apart) return;
    int end = min(first_query + TEAM_QUERIES, (int)work.item.queries), turn = threadIdx.x % QUERY_THREADS;
    first_query += threadIdx.x % TEAM_THREADS / QUERY_THREADS;
    // The waits on either side extend a thread's release to its team, and its acquire to its warp.
    sync_team();
    int own = first_query + turn * TEAM_FOLDS;
    bool is_last = own < end && arrive(a, work.query(a, own), bands);
    __syncwarp();
    u32 complete = __ballot_sync(ALL_LANES, is_last) >> (threadIdx.x % 32 - turn);
    ROLLED for (int index = first_query; index < end; index += TEAM_FOLDS, complete >>= 1) {
        if (complete % 2) finish_query(a, work, index);
    }
    __syncwarp();
}
