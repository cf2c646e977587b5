// A Hopper warpgroup's products for up to 8 queries. wgmma would spend as long on them as on 64, and
// one warp would do their whole softmax, so here the four warps share the same queries, on mma.sync. Each
// takes a quarter of a tile's keys, and then a quarter of each slice of its values. Lane l has query l / 4.
//
// Every sum has the terms and the order that it has in attention_narrow.cuh or attention_wide.cuh, and so
// the same bits.
#pragma once
#include "attention/attention.cuh"
#include "attention/attention_ring.cuh"

// A warp's runs of 8 keys, as accumulators whose second halves stay unused.
typedef float KeyQuarter[4][4];
// Its runs of 16 dimensions, as accumulators with a row for each dimension and a column for each query.
constexpr int VALUE_RUNS = SLICE_DIM / 64;
typedef float ValueQuarter[VALUE_RUNS][4];
// A lane's four weights for each page of a tile.
typedef float4 TileWeights[TILE_PAGES];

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

DEVICE void attention_mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32" ATTENTION_TYPE ATTENTION_TYPE ".f32 {%0, %1, %2, %3},"
        " {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DEVICE int quarter() { return threadIdx.x / 32 % 4; }

// The queries stand in both halves of the operand. Zeros would be written anew for every product.
DEVICE void load_slice(Queries& q, const DecodeMemory& memory, int slice) {
    u32 lane = threadIdx.x % 32, queries = shared_address(memory.queries) + slice * SLICE_GROUP_BYTES;
    UNROLL for (int j = 0; j < SLICE_DIM / 16; j++) {
        load_matrices<false>(q[j], queries + chunk_offset(lane % 8, 2 * j + lane / 16));
    }
}

// Adds the products with the next slice of keys.
DEVICE void score_quarter(KeyQuarter& s, const Queries& q, Reader& reader) {
    u32 lane = threadIdx.x % 32, empty, keys = reader.take_address(empty) + 4 * quarter() * SLICE_GROUP_BYTES;
    UNROLL for (int j = 0; j < SLICE_DIM / 32; j++) {
        u32 chunk = chunk_offset(lane % 8, 4 * j + lane / 8), k[4][4];
        UNROLL for (int n = 0; n < 4; n++) load_matrices<false>(k[n], keys + n * SLICE_GROUP_BYTES + chunk);
        UNROLL for (int n = 0; n < 4; n++) attention_mma(s[n], q[2 * j], k[n][0], k[n][1]);
        UNROLL for (int n = 0; n < 4; n++) attention_mma(s[n], q[2 * j + 1], k[n][2], k[n][3]);
    }
    reader.give_back_loaded(empty);
}

// What `Softmax` is for one query whose keys four warps share.
struct DecodeSoftmax {
    float peak = NO_PEAK, total = 0;

    // Turns each warp's scores into the whole tile's weights in all four, and says by how much earlier
    // outputs must shrink. `behind` is how far the query lies past the tile's first key.
    DEVICE float weigh(const Args& a, KeyQuarter& s, int behind, DecodeMemory& memory, TileWeights& weights) {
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

        UNROLL for (int page = 0; page < TILE_PAGES; page++) weights[page] = memory.weights[page][lane];
        return shrink;
    }

    DEVICE void count(const TileWeights& weights) {
        UNROLL for (float4 w : weights) total = total + w.x + w.y + w.z + w.w;
    }

    DEVICE void add_to(Fold& fold) const { fold.add(peak, sum_lanes<4>(total)); }
};

// Only the pages that the item sees were copied. The others' weights are zero, so the nearest of those
// stands in for them.
DEVICE void sum_quarter(ValueQuarter& sums, const TileWeights& weights, const Work& work, int tile, Reader& reader) {
    u32 lane = threadIdx.x % 32, empty, values = reader.take_address(empty);
    int first_page = work.first_page - tile * TILE_PAGES, last_page = work.last_page - tile * TILE_PAGES;
    UNROLL for (int page = 0; page < TILE_PAGES; page++) {
        u32 from = values + min(max(page, first_page), last_page) * SLICE_PAGE_BYTES, v[4];
        float4 w = weights[page];
        UNROLL for (int n = 0; n < VALUE_RUNS; n++) {
            u32 chunk = 2 * (VALUE_RUNS * quarter() + n) + lane / 8 % 2;
            load_matrices<true>(v, from + chunk_offset(lane / 16 * 8 + lane % 8, chunk, SLICE_GROUP_BYTES));
            attention_mma(sums[n], v, pack_operands(w.x, w.y), pack_operands(w.z, w.w));
        }
    }
    reader.give_back_loaded(empty);
}

// `shrink` is that of this lane's query, and its sums are those of two others.
DEVICE void shrink_quarter(ValueQuarter& sums, float shrink) {
    UNROLL for (int i = 0; i < 2; i++) {
        float factor = __shfl_sync(ALL_LANES, shrink, threadIdx.x % 4 * 8 + 4 * i);
        UNROLL for (int n = 0; n < VALUE_RUNS; n++) sums[n][i] *= factor, sums[n][i + 2] *= factor;
    }
}

// Transposes 8 x 8 floats, of which each lane has two neighbours in a row. The instruction moves 16 bits of each.
DEVICE float2 transposed(float first, float second) {
    u32 halves[2];
    UNROLL for (int h = 0; h < 2; h++) {
        u32 pair = __byte_perm(__float_as_uint(first), __float_as_uint(second), h ? 0x7632 : 0x5410);
        asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(halves[h]) : "r"(pair));
    }
    return {__uint_as_float(__byte_perm(halves[0], halves[1], 0x5410)),
            __uint_as_float(__byte_perm(halves[0], halves[1], 0x7632))};
}

// A lane's share of its query's sums over some keys: of every 16 dimensions of its warp's quarters, the quad
// that a partial gives it.
struct DecodeSums {
    static constexpr int RUNS = VALUE_RUNS * SLICES;
    Fold fold;
    float4 quads[RUNS] = {};

    // Where the 16 dimensions of a run start.
    static DEVICE int dimension(int run) {
        return run / VALUE_RUNS * SLICE_DIM + (VALUE_RUNS * quarter() + run % VALUE_RUNS) * 16;
    }

    // Joins one slice with its sums over the keys that were last added to the fold.
    DEVICE void join_slice(int slice, const ValueQuarter& sums) {
        UNROLL for (int n = 0; n < VALUE_RUNS; n++) {
            float2 low = transposed(sums[n][0], sums[n][1]), high = transposed(sums[n][2], sums[n][3]);
            float4& quad = quads[VALUE_RUNS * slice + n];
            quad = fold.join(quad, {low.x, low.y, high.x, high.y});
        }
    }

    DEVICE void add(const DecodeSums& next) {
        fold.add(next.fold.peak, next.fold.total);
        UNROLL for (int i = 0; i < RUNS; i++) quads[i] = fold.join(quads[i], next.quads[i]);
    }

    DEVICE void write_outputs(const Args& a, float sink, bf16* out) const {
        float factor = fold.factor(a, sink);
        UNROLL for (int i = 0; i < RUNS; i++) write_quad(out, dimension(i), quads[i], factor);
    }

    DEVICE void write_partial(Partial partial) const {
        UNROLL for (int i = 0; i < RUNS; i++) partial.write(dimension(i), quads[i]);
        if (quarter() == 0) partial.write(fold);
    }
};

// Adds one segment's tiles to `all`. Wide heads sum each tile apart, and narrow ones carry on from tile to tile.
DEVICE void decode_segment(const Args& a, const Work& work, int first_tile, int end_tile, Reader& reader,
                           DecodeMemory& memory, DecodeSums& all) {
    int position = work.position(threadIdx.x % 32 / 4);
    DecodeSoftmax softmax;
    DecodeSums segment;
    ValueQuarter carried = {};
    Queries q;
    if (!WIDE) load_slice(q, memory, 0);
    ROLLED for (int tile = first_tile; tile < end_tile; tile++) {
        KeyQuarter s = {};
        TileWeights weights;
        ROLLED for (int slice = 0; slice < SLICES; slice++) {
            if (WIDE) load_slice(q, memory, slice);
            score_quarter(s, q, reader);
        }
        if (WIDE) softmax = {};
        float shrink = softmax.weigh(a, s, position - tile * TILE_KEYS, memory, weights);
        if constexpr (WIDE) {
            softmax.count(weights);
            softmax.add_to(segment.fold);
            UNROLL for (int slice = 0; slice < SLICES; slice++) {
                ValueQuarter sums = {};
                sum_quarter(sums, weights, work, tile, reader);
                segment.join_slice(slice, sums);
            }
        } else {
            shrink_quarter(carried, shrink);
            sum_quarter(carried, weights, work, tile, reader);
            softmax.count(weights);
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
    reader.finish_alone(round);

    if (query < work.item.queries) {
        if (work.item.parts) all.write_partial(Partial(a, work, query));
        else all.write_outputs(a, sink, work.query(a, query).output(a));
    }
    if (work.item.parts) finish_part(a, work, 0, BANDS);
    // The next item may park outputs in this memory.
    if (!WIDE) sync_team();
}
