// How blocks that each did one part of an item's keys put their sums together. Each writes a partial
// for every query, and the last to arrive, or attention_fold.cu, folds them as a single block would have.
#pragma once
#include "attention/attention_softmax.cuh"

// A query's outputs, then its peak and its total, repeated to fill a sector. The outputs lie as lanes hold them: of
// 16 dimensions, quad q has the pairs from 2 * q and 8 + 2 * q.
constexpr int PARTIAL_FLOATS = PADDED_DIM + 8;
// A team is four warps, which arrive together for their 64 queries and then fold several at a time.
constexpr int TEAM_THREADS = 128;
constexpr int TEAM_QUERIES = 64;
constexpr int QUERY_THREADS = WIDE ? 32 : 8;
constexpr int TEAM_FOLDS = TEAM_THREADS / QUERY_THREADS;
constexpr int QUADS = PADDED_DIM / 4 / QUERY_THREADS;

DEVICE void sync_team() { asm volatile("bar.sync %0, 128;" ::"r"(2 + threadIdx.x / TEAM_THREADS) : "memory"); }

// Four lanes write the 16 outputs from `dim`.
DEVICE void write_quad(bf16* out, int dim, float4 sums, float factor) {
    if (dim >= HEAD_DIM) return;
    u32* pairs = (u32*)(out + dim) + threadIdx.x % 4;
    pairs[0] = pack(sums.x * factor, sums.y * factor);
    pairs[4] = pack(sums.z * factor, sums.w * factor);
}

// One thread's share of a query's sums over some keys.
struct Sums {
    Fold fold;
    float4 quads[QUADS] = {};

    // These are plain loads. With __ldcg in a divergent loop, the assembler stops trusting that a warp is converged
    // anywhere in the kernel, and all that its lanes have in common then takes their registers.
    DEVICE void load(const float* partial) {
        float2 softmax = *(const float2*)(partial + PADDED_DIM);
        fold.peak = softmax.x, fold.total = softmax.y;
        UNROLL for (int j = 0; j < QUADS; j++) quads[j] = ((const float4*)partial)[quad(j)];
    }

    DEVICE void add(const Sums& next) {
        fold.add(next.fold.peak, next.fold.total);
        UNROLL for (int j = 0; j < QUADS; j++) quads[j] = fold.join(quads[j], next.quads[j]);
    }

    DEVICE void finish(const Args& a, float sink, bf16* out) const {
        float factor = fold.factor(a, sink);
        UNROLL for (int j = 0; j < QUADS; j++) write_quad(out, quad(j) / 4 * 16, quads[j], factor);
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

DEVICE void finish_query(const Args& a, const Work& work, int index, const Query& query) {
    float sink = work.sink(a, index);
    fold_parts(a, work, query).finish(a, sink, query.output(a));
}

// Where a query's sums over this item's part go. All four of its lanes write.
struct Partial {
    float* sums;

    DEVICE Partial(const Args& a, const Work& work, int query)
        : sums(a.partials + work.query(a, query).partial(work.item.part) * PARTIAL_FLOATS) {}

    // The 16 dimensions from `dim`.
    DEVICE void write(int dim, float4 quad) const { ((float4*)(sums + dim))[threadIdx.x % 4] = quad; }
    DEVICE void write(const Fold& fold) const { ((float2*)(sums + PADDED_DIM))[threadIdx.x % 4] = {fold.peak, fold.total}; }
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
    // The lanes of a seat fold one query at a time. Each counts the arrival of one, whose `turn` it knows.
    int seat = threadIdx.x % TEAM_THREADS / QUERY_THREADS, own = first_query + turn * TEAM_FOLDS + seat;
    Query counted = work.query(a, own);
    // The waits on either side extend a thread's release to its team, and its acquire to its warp.
    sync_team();
    bool is_last = own < end && arrive(a, counted, bands);
    __syncwarp();
    ROLLED for (int now = 0; __any_sync(ALL_LANES, is_last && turn >= now); now++) {
        int lane = threadIdx.x % 32 - turn + now;
        Query query = counted.of_lane(lane);
        if (__shfl_sync(ALL_LANES, is_last, lane)) finish_query(a, work, first_query + now * TEAM_FOLDS + seat, query);
    }
    __syncwarp();
}
