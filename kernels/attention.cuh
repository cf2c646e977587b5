// The arithmetic of paged causal attention, shared by prefill and decode and by both kernels.
//
// A query's bits depend on its position alone. Keys are cut by position into tiles, and tiles into
// segments. Within a segment an online softmax goes tile by tile; segments are then folded in
// order, by the block that made them all or by the last of the blocks that made one each. A tile
// or segment that a query cannot see changes nothing, so it does not matter which other queries
// share its warp.
//
// A warp has 16 queries. Lane l holds queries l / 4 and l / 4 + 8 (its two halves) and, of every
// 8 keys or dimensions, the 2 from l % 4 * 2: element 4 * j + 2 * half + i of an accumulator.
#pragma once
#include "kv.cuh"

struct Args {
    Step* step;
    const int* page_tables;
    const bf16* queries;  // [tokens, HEADS, PADDED_DIM]
    const char* pool;
    bf16* out;        // [tokens, HEADS, HEAD_DIM]
    float* partials;  // [partial, KV_HEADS, PARTIAL_FLOATS]
    u32* arrivals;    // [partial, KV_HEADS], zero between launches
    int table_pages;
    int first_fork_page;
    int window;   // positions that a query sees, itself included
    float scale;  // of query-key products, times log2(e)
    int for_logits;  // whether only the tokens that logits follow need an output

    DEVICE int first_item() const { return for_logits ? step->first_logit_item : 0; }
    DEVICE int units() const { return (for_logits ? step->num_logit_items : step->num_items) * KV_HEADS; }
};

constexpr int TILE_KEYS = 128;
constexpr int TILE_PAGES = TILE_KEYS / PAGE_TOKENS;
constexpr u32 TILE_BYTES = TILE_PAGES * BLOCK_BYTES;
constexpr int SEGMENT_TILES = SEGMENT_KEYS / TILE_KEYS;
constexpr int PARTIAL_FLOATS = PADDED_DIM + 4;
// The peak before any key. It is finite so that differences of peaks are never NaN.
constexpr float NO_PEAK = -1e30f;

typedef u32 Queries[PADDED_DIM / 16][4];
typedef float Scores[TILE_KEYS / 2];
typedef u32 Weights[TILE_KEYS / 16][4];
typedef float Outputs[PADDED_DIM / 2];

DEVICE float exp2_fast(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

// One item for one KV head.
struct Work {
    AttentionItem item;
    int head, first_tile, end_tile, last_page;

    DEVICE int position(int query) const { return item.start + (item.first_query + query) / GROUP; }

    // The index of a query in [tokens, HEADS].
    DEVICE u64 index(int query) const {
        int q = item.first_query + query;
        return (u64)(item.first_token + q / GROUP) * HEADS + head * GROUP + q % GROUP;
    }

    DEVICE u64 partial(int segment, int query) const {
        return (u64)(item.first_partial + segment * item.queries + query) * KV_HEADS + head;
    }

    // A tile that runs past the sequence repeats its last page, whose values are finite.
    DEVICE int page(const Args& a, int index) const {
        index = min(index, last_page);
        int forked = index - item.start / PAGE_TOKENS;
        if (item.fork >= 0 && forked >= 0) return a.first_fork_page + item.fork + forked;
        return a.page_tables[(u64)item.slot * a.table_pages + index];
    }

    // Items come longest first and are dealt back and forth, which evens out the blocks' loads.
    DEVICE bool take(const Args& a, int round) {
        int unit = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
        if (unit >= a.units()) return false;
        item = a.step->items()[a.first_item() + unit / KV_HEADS];
        head = unit % KV_HEADS;
        int last_key = position(item.queries - 1);
        last_page = last_key / PAGE_TOKENS;
        first_tile = max(position(0) - (a.window - 1), 0) / TILE_KEYS;
        end_tile = last_key / TILE_KEYS + 1;
        if (item.segments) {
            first_tile = max(first_tile, item.segment * SEGMENT_TILES);
            end_tile = min(end_tile, (item.segment + 1) * SEGMENT_TILES);
        }
        return true;
    }
};

// The online softmax of a lane's two queries, in base 2.
struct Softmax {
    int position[2];
    float peak[2], total[2];

    DEVICE void reset() {
        UNROLL for (int h = 0; h < 2; h++) peak[h] = NO_PEAK, total[h] = 0;
    }

    DEVICE void mask(const Args& a, Scores& s, int tile) const {
        int first_key = tile * TILE_KEYS;
        bool whole = first_key + TILE_KEYS - 1 <= position[0] && position[1] - first_key < a.window;
        if (__all_sync(ALL_LANES, whole)) return;
        UNROLL for (int h = 0; h < 2; h++) {
            int behind = position[h] - first_key - threadIdx.x % 4 * 2;
            UNROLL for (int key = 0; key < TILE_KEYS / 4; key++) {
                bool seen = (u32)(behind - key / 2 * 8 - key % 2) < (u32)a.window;
                float& score = s[key / 2 * 4 + 2 * h + key % 2];
                score = seen ? score : -INFINITY;
            }
        }
    }

    // Turns scores into weights, and says by how much earlier outputs must shrink.
    DEVICE void weigh(const Args& a, Scores& s, int tile, float (&shrink)[2]) {
        mask(a, s, tile);
        UNROLL for (int h = 0; h < 2; h++) {
            float even = s[2 * h], odd = s[2 * h + 1];
            UNROLL for (int j = 1; j < TILE_KEYS / 8; j++) {
                even = fmaxf(even, s[4 * j + 2 * h]);
                odd = fmaxf(odd, s[4 * j + 2 * h + 1]);
            }
            float top = fmaxf(even, odd);
            top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 1));
            top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 2));
            top = fmaxf(top * a.scale, peak[h]);
            shrink[h] = exp2_fast(peak[h] - top);
            peak[h] = top;
            total[h] *= shrink[h];
        }
        UNROLL for (int i = 0; i < TILE_KEYS / 2; i++) {
            s[i] = exp2_fast(fmaf(s[i], a.scale, -peak[i / 2 % 2]));
            total[i / 2 % 2] += s[i];
        }
    }
};

DEVICE void round_weights(const Scores& s, Weights& p) {
    UNROLL for (int i = 0; i < TILE_KEYS / 4; i++) p[i / 4][i % 4] = pack_operands(s[2 * i], s[2 * i + 1]);
}

DEVICE void shrink_outputs(Outputs& o, const float (&shrink)[2]) {
    UNROLL for (int i = 0; i < PADDED_DIM / 2; i++) o[i] *= shrink[i / 2 % 2];
}

// Joins a query's sums over the segments so far with those over the next one.
struct Fold {
    float peak = NO_PEAK, total = 0, keep, take;

    DEVICE void add_segment(float next_peak, float next_total) {
        float top = fmaxf(peak, next_peak);
        keep = exp2_fast(peak - top);
        take = exp2_fast(next_peak - top);
        peak = top;
        total = join(total, next_total);
    }
    DEVICE float join(float so_far, float next) const { return fmaf(so_far, keep, next * take); }
    DEVICE u32 finish(float first, float second) const {
        float inverse = __frcp_rn(total);
        return pack(first * inverse, second * inverse);
    }
};

// Folds the segments that several blocks made for a warp's queries, four queries at a time.
DEVICE void fold_partials(const Args& a, const Work& work, int first_query) {
    constexpr int QUADS = PADDED_DIM / 32;
    int lane = threadIdx.x % 32, end = min(first_query + 16, work.item.queries);
    for (int query = first_query + lane / 8; query < end; query += 4) {
        Fold fold;
        float4 sum[QUADS] = {};
        _Pragma("unroll 4") for (int segment = 0; segment < work.item.segments; segment++) {
            const float* partial = a.partials + work.partial(segment, query) * PARTIAL_FLOATS;
            float2 softmax = __ldcg((const float2*)(partial + PADDED_DIM));
            fold.add_segment(softmax.x, softmax.y);
            UNROLL for (int j = 0; j < QUADS; j++) {
                float4 next = __ldcg((const float4*)partial + 8 * j + lane % 8), s = sum[j];
                sum[j] = {fold.join(s.x, next.x), fold.join(s.y, next.y), fold.join(s.z, next.z),
                          fold.join(s.w, next.w)};
            }
        }
        uint2* out = (uint2*)(a.out + work.index(query) * HEAD_DIM);
        UNROLL for (int j = 0; j < QUADS; j++) {
            int quad = 8 * j + lane % 8;
            if (quad >= HEAD_DIM / 4) continue;
            out[quad] = {fold.finish(sum[j].x, sum[j].y), fold.finish(sum[j].z, sum[j].w)};
        }
    }
}

// Publishes one segment's sums. The last warp to do so for these queries folds them all.
DEVICE void share_segment(const Args& a, const Work& work, int first_query, const Fold (&fold)[2],
                          const Outputs& o) {
    int lane = threadIdx.x % 32;
    UNROLL for (int h = 0; h < 2; h++) {
        int query = first_query + lane / 4 + 8 * h;
        if (query >= work.item.queries) continue;
        float2* partial = (float2*)(a.partials + work.partial(work.item.segment, query) * PARTIAL_FLOATS);
        UNROLL for (int j = 0; j < PADDED_DIM / 8; j++) {
            partial[4 * j + lane % 4] = {o[4 * j + 2 * h], o[4 * j + 2 * h + 1]};
        }
        if (lane % 4 == 0) partial[PADDED_DIM / 2] = {fold[h].peak, fold[h].total};
    }
    __threadfence();
    __syncwarp();
    u32 last = work.item.segments - 1, before = 0;
    if (lane == 0) before = atomicInc(a.arrivals + work.partial(0, first_query), last);
    if (__shfl_sync(ALL_LANES, before, 0) != last) return;
    __threadfence();
    fold_partials(a, work, first_query);
}

// Does `work` for the 16 queries from `first_query`, some or all of which may not exist.
// `run_segment(q, softmax, o, first_tile, end_tile)` does the products. Between segments, outputs
// wait in `parked`, which has a column for each of THREADS threads.
template <int THREADS, typename RunSegment>
DEVICE void attend(const Args& a, const Work& work, int first_query, float4* parked, RunSegment run_segment) {
    int lane = threadIdx.x % 32;
    Queries q;
    Softmax softmax;
    UNROLL for (int h = 0; h < 2; h++) {
        int query = first_query + lane / 4 + 8 * h;
        bool live = query < work.item.queries;
        softmax.position[h] = work.position(min(query, work.item.queries - 1));
        const u32* from = (const u32*)(a.queries + work.index(query) * PADDED_DIM) + lane % 4;
        UNROLL for (int j = 0; j < PADDED_DIM / 8; j++) q[j / 2][j % 2 * 2 + h] = live ? from[4 * j] : 0;
    }

    Fold fold[2];
    Outputs o = {};
    for (int tile = work.first_tile; tile < work.end_tile;) {
        int end = min((tile / SEGMENT_TILES + 1) * SEGMENT_TILES, work.end_tile);
        softmax.reset();
        run_segment(q, softmax, o, tile, end);
        UNROLL for (int h = 0; h < 2; h++) fold[h].add_segment(softmax.peak[h], sum_lanes<4>(softmax.total[h]));
        if (tile != work.first_tile) {
            UNROLL for (int j = 0; j < PADDED_DIM / 8; j++) {
                float4 so_far = parked[j * THREADS];
                o[4 * j] = fold[0].join(so_far.x, o[4 * j]);
                o[4 * j + 1] = fold[0].join(so_far.y, o[4 * j + 1]);
                o[4 * j + 2] = fold[1].join(so_far.z, o[4 * j + 2]);
                o[4 * j + 3] = fold[1].join(so_far.w, o[4 * j + 3]);
            }
        }
        tile = end;
        if (tile == work.end_tile) break;
        UNROLL for (int j = 0; j < PADDED_DIM / 8; j++) {
            parked[j * THREADS] = {o[4 * j], o[4 * j + 1], o[4 * j + 2], o[4 * j + 3]};
            UNROLL for (int i = 0; i < 4; i++) o[4 * j + i] = 0;
        }
    }

    if (first_query >= work.item.queries) return;
    if (work.item.segments) return share_segment(a, work, first_query, fold, o);
    UNROLL for (int h = 0; h < 2; h++) {
        int query = first_query + lane / 4 + 8 * h;
        if (query >= work.item.queries) continue;
        u32* out = (u32*)(a.out + work.index(query) * HEAD_DIM) + lane % 4;
        UNROLL for (int j = 0; j < HEAD_DIM / 8; j++) {
            out[4 * j] = fold[h].finish(o[4 * j + 2 * h], o[4 * j + 2 * h + 1]);
        }
    }
}
