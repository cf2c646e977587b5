// A Hopper warpgroup's products for up to 8 queries. wgmma would spend as long on them as on 64, and
// one warp would do their whole softmax, so here the four warps share the same queries, on mma.sync. Each
// takes a quarter of a tile's keys, and then a quarter of each slice of its values. Lane l has query l / 4.
//
// Every sum has the terms and the order that it has in attention_narrow.cuh or attention_wide.cuh, and so
// the same bits.
#pragma once
#include "attention/attention.cuh"
#include "attention/attention_ring.cuh"

// A warp's runs of 8 keys or dimensions, as accumulators whose second halves stay unused.
constexpr int VALUE_RUNS = SLICE_DIM / 32;
typedef float KeyQuarter[4][4];
typedef float ValueQuarter[VALUE_RUNS][4];
// Weights for 16 keys, without their second half.
typedef u32 HalfOperand[2];

struct DecodeMemory {
    char queries[TOKEN_GROUP_BYTES];
    float peaks[DECODE_QUERIES][4];  // [query, warp]
    float4 weights[TILE_PAGES][32];  // [page, lane]
};

// THREADS threads lay out the 64 queries from `first_query` like a tile of keys, and must then wait for
// each other. The rows of queries that do not exist keep what they held, which reaches no other row.
template <int THREADS>
DEVICE void copy_queries(const Args& a, const Work& work, int first_query, u32 to) {
    int thread = threadIdx.x % THREADS, chunk = thread % CHUNKS;
    int rows = min(work.item.queries - first_query, 64);
    wait_for_inputs();
    ROLLED for (int row = thread / CHUNKS; row < rows; row += THREADS / CHUNKS) {
        const bf16* query = work.query(a, first_query + row).input(a);
        start_chunk_copy(to + chunk_offset(row, chunk), query + 8 * chunk);
    }
    wait_for_chunk_copies();
}

DEVICE void half_mma(float (&d)[4], u32 a0, u32 a1, u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32" ATTENTION_TYPE ATTENTION_TYPE ".f32 {%0, %1, %2, %3},"
        " {%4, %8, %5, %8}, {%6, %7}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a0), "r"(a1), "r"(b0), "r"(b1), "r"(0));
}

DEVICE int quarter() { return threadIdx.x / 32 % 4; }

DEVICE void score_quarter(KeyQuarter& s, u32 queries, Reader& reader) {
    u32 lane = threadIdx.x % 32;
    ROLLED for (int slice = 0; slice < SLICES; slice++) {
        u32 empty, keys = reader.take_address(empty) + 4 * quarter() * SLICE_GROUP_BYTES;
        UNROLL for (int j = 0; j < SLICE_DIM / 32; j++) {
            u32 chunk = chunk_offset(lane % 8, 4 * j + lane / 8), q[4], k[4][4];
            load_matrices<false>(q, queries + slice * SLICE_GROUP_BYTES + chunk);
            UNROLL for (int n = 0; n < 4; n++) load_matrices<false>(k[n], keys + n * SLICE_GROUP_BYTES + chunk);
            UNROLL for (int n = 0; n < 4; n++) half_mma(s[n], q[0], q[1], k[n][0], k[n][1]);
            UNROLL for (int n = 0; n < 4; n++) half_mma(s[n], q[2], q[3], k[n][2], k[n][3]);
        }
        reader.give_back_for_both(empty);
    }
}

// What `Softmax` is for one query whose keys four warps share.
struct DecodeSoftmax {
    float peak = NO_PEAK, total = 0;

    // Turns each warp's scores into the whole tile's weights in all four, and says by how much earlier
    // outputs must shrink. `behind` is how far the query lies past the tile's first key.
    DEVICE float weigh(const Args& a, KeyQuarter& s, int behind, DecodeMemory& memory, HalfOperand (&p)[TILE_PAGES]) {
        int lane = threadIdx.x % 32;
        float top = -INFINITY;
        UNROLL for (int i = 0; i < 8; i++) {
            int key = 32 * quarter() + i / 2 * 8 + lane % 4 * 2 + i % 2;
            float& score = s[i / 2][i % 2];
            score = (u32)(behind - key) < (u32)a.window ? score : -INFINITY;
            top = fmaxf(top, score);
        }
        top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 1));
        top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 2));
        if (lane % 4 == 0) memory.peaks[lane / 4][quarter()] = top;
        sync_team();

        UNROLL for (int warp = 0; warp < 4; warp++) top = fmaxf(top, memory.peaks[lane / 4][warp]);
        top = fmaxf(top * a.scale, peak);
        float shrink = exp2_fast(peak - top);
        peak = top;
        total *= shrink;
        auto weight = [&](int n, int i) { return exp2_fast(fmaf(s[n][i], a.scale, -peak)); };
        UNROLL for (int n = 0; n < 4; n += 2) {
            memory.weights[2 * quarter() + n / 2][lane] = {weight(n, 0), weight(n, 1), weight(n + 1, 0), weight(n + 1, 1)};
        }
        sync_team();

        UNROLL for (int page = 0; page < TILE_PAGES; page++) {
            float4 w = memory.weights[page][lane];
            total = total + w.x + w.y + w.z + w.w;
            p[page][0] = pack_operands(w.x, w.y), p[page][1] = pack_operands(w.z, w.w);
        }
        return shrink;
    }

    DEVICE void add_to(Fold& fold) const { fold.add(peak, sum_lanes<4>(total)); }
};

// Only the pages that the item sees were copied. The others' weights are zero, so the nearest of those
// stands in for them.
DEVICE void sum_quarter(ValueQuarter& sums, const HalfOperand (&p)[TILE_PAGES], const Work& work, int tile,
                        Reader& reader) {
    u32 lane = threadIdx.x % 32, empty, values = reader.take_address(empty);
    int first_page = work.first_page - tile * TILE_PAGES, last_page = work.last_page - tile * TILE_PAGES;
    UNROLL for (int page = 0; page < TILE_PAGES; page++) {
        u32 from = values + min(max(page, first_page), last_page) * SLICE_PAGE_BYTES, v[4];
        UNROLL for (int n = 0; n < VALUE_RUNS; n += 2) {
            u32 chunk = VALUE_RUNS * quarter() + n + lane / 16;
            load_matrices<true>(v, from + chunk_offset(lane % 16, chunk, SLICE_GROUP_BYTES));
            half_mma(sums[n], p[page][0], p[page][1], v[0], v[1]);
            half_mma(sums[n + 1], p[page][0], p[page][1], v[2], v[3]);
        }
    }
    reader.give_back_for_both(empty);
}

// A lane's share of its query's sums over some keys: a pair of every 8 dimensions of its warp's quarters.
struct DecodeSums {
    static constexpr int PAIRS = VALUE_RUNS * SLICES;
    Fold fold;
    float2 pairs[PAIRS] = {};

    // Where the 8 dimensions start that hold a pair.
    static DEVICE int dimension(int pair) {
        return pair / VALUE_RUNS * SLICE_DIM + (VALUE_RUNS * quarter() + pair % VALUE_RUNS) * 8;
    }

    DEVICE void join(int pair, float first, float second) {
        pairs[pair] = {fold.join(pairs[pair].x, first), fold.join(pairs[pair].y, second)};
    }

    // Joins one slice with its sums over the keys that were last added to the fold.
    DEVICE void join_slice(int slice, const ValueQuarter& sums) {
        UNROLL for (int n = 0; n < VALUE_RUNS; n++) join(VALUE_RUNS * slice + n, sums[n][0], sums[n][1]);
    }

    DEVICE void add(const DecodeSums& next) {
        fold.add(next.fold.peak, next.fold.total);
        UNROLL for (int i = 0; i < PAIRS; i++) join(i, next.pairs[i].x, next.pairs[i].y);
    }

    DEVICE void write_outputs(const Args& a, float sink, bf16* out) const {
        float factor = fold.factor(a, sink);
        UNROLL for (int i = 0; i < PAIRS; i++) {
            int dim = dimension(i) + threadIdx.x % 4 * 2;
            if (dim < HEAD_DIM) *(u32*)(out + dim) = pack(pairs[i].x * factor, pairs[i].y * factor);
        }
    }

    DEVICE void write_partial(Partial partial) const {
        UNROLL for (int i = 0; i < PAIRS; i++) partial.write(dimension(i), pairs[i].x, pairs[i].y);
        if (threadIdx.x % 4 == 0 && quarter() == 0) partial.write(fold);
    }
};

// Adds one segment's tiles to `all`. Wide heads sum each tile apart, and narrow ones carry on from tile to tile.
DEVICE void decode_segment(const Args& a, const Work& work, int first_tile, int end_tile, Reader& reader,
                           DecodeMemory& memory, DecodeSums& all) {
    int position = work.position(threadIdx.x % 32 / 4);
    DecodeSoftmax softmax;
    DecodeSums segment;
    ValueQuarter carried = {};
    ROLLED for (int tile = first_tile; tile < end_tile; tile++) {
        KeyQuarter s = {};
        HalfOperand p[TILE_PAGES];
        score_quarter(s, shared_address(memory.queries), reader);
        if (WIDE) softmax = {};
        float shrink = softmax.weigh(a, s, position - tile * TILE_KEYS, memory, p);
        if constexpr (WIDE) {
            softmax.add_to(segment.fold);
            UNROLL for (int slice = 0; slice < SLICES; slice++) {
                ValueQuarter sums = {};
                sum_quarter(sums, p, work, tile, reader);
                segment.join_slice(slice, sums);
            }
        } else {
            UNROLL for (int n = 0; n < VALUE_RUNS; n++) carried[n][0] *= shrink, carried[n][1] *= shrink;
            sum_quarter(carried, p, work, tile, reader);
        }
    }
    if (WIDE) return all.add(segment);
    softmax.add_to(all.fold);
    all.join_slice(0, carried);
}

// The warpgroup whose turn it is reads the item alone. Its `memory` is its half of what lies beside the ring.
DEVICE void read_decode_item(const Args& a, const Work& work, Reader& reader, int warp, int round, DecodeMemory& memory) {
    if (taking_turns(warp, round) >= 4) return reader.pass(work, round);
    int query = threadIdx.x % 32 / 4;
    float sink = work.sink(a, query);
    sync_team();
    copy_queries<128>(a, work, 0, shared_address(memory.queries));
    sync_team();
    reader.catch_up();

    DecodeSums all;
    ROLLED for (int tile = work.first_tile; tile < work.end_tile; tile = work.segment_end(tile)) {
        decode_segment(a, work, tile, work.segment_end(tile), reader, memory, all);
    }
    if (threadIdx.x % 128 == 0) *(volatile int*)&arrived_round = round;

    if (query < work.item.queries) {
        if (work.item.parts) all.write_partial(Partial(a, work, query));
        else all.write_outputs(a, sink, work.query(a, query).output(a));
    }
    if (work.item.parts) finish_part(a, work, 0, BANDS);
    // The next item may park outputs in this memory.
    if (!WIDE) sync_team();
}
