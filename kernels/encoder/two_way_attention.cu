// two_way_attention: each token attends to all tokens of its sequence, with no cache.
// Shapes: qkv [rows, 3, heads, HEAD_DIM] and out [rows, heads, HEAD_DIM] bf16; the biases
//         [heads, HEAD_DIM] f32. A bias on the keys would shift all of a query's scores alike.
// Layout: a block takes one head of one part of an item, with 64 queries for each warpgroup. Its threads
//         copy tiles of 64 keys and values ahead. Other warpgroups on the multiprocessor use the tensor
//         cores during a softmax, and with SLACK so can those of the same block, which may then be a
//         tile apart. Rows past a sequence's end repeat its last, so nothing is read from another.
// Needs:  HEAD_DIM % 8 == 0 and at most 128; sm_90a for ON_HOPPER and for SLACK; SLACK for more than
//         two WARPGROUPS; shared memory for STAGES, aligned.
// Bound:  short sequences by memory, 8 * heads * HEAD_DIM bytes a row; long ones by the tensor
//         cores, 4 * HEAD_DIM operations for each query, key and head.
// Check:  within rounding of float64; bit-equal for any WARPGROUPS and any other sequences.
#include "common/ampere.cuh"
#include "encoder/sequences.cuh"
#include "linear/store.cuh"
#if ON_HOPPER
#include "common/hopper.cuh"
#endif

struct Args {
    const Item* items;
    const bf16* qkv;
    Optional<const float> query_bias;
    Optional<const float> value_bias;
    bf16* out;
    int heads;
    int parts;  // of an item
    float scale;  // times log2(e)
};

constexpr int THREADS = 128 * WARPGROUPS;
constexpr int TILE_ROWS = 64;
// The stages that are being filled, and all of them.
constexpr int AHEAD = 2 + SLACK, STAGES = AHEAD + 1 + SLACK;
// Of 16 bytes in a head, and of 16 dimensions, which the tensor cores sum at once.
constexpr int CHUNKS = HEAD_DIM / 8;
constexpr int STEPS = (HEAD_DIM + 15) / 16;
// A tile is made of the atoms that hopper.cuh describes. A group is those of 8 rows.
constexpr u32 GROUP_BYTES = (CHUNKS + 7) / 8 * 1024;
constexpr u32 TILE_BYTES = TILE_ROWS / 8 * GROUP_BYTES;
constexpr u32 STAGE_BYTES = 2 * TILE_BYTES;

// Lane l holds queries l / 4 and l / 4 + 8 (its two halves) and, of every 8 keys or dimensions, the
// 2 from l % 4 * 2: element 4 * j + 2 * half + i.
typedef float Scores[TILE_ROWS / 2];
typedef float Outputs[HEAD_DIM / 2];
typedef u32 Queries[STEPS][4];
typedef u32 Weights[TILE_ROWS / 16][4];

DEVICE u32 chunk_offset(u32 row, u32 chunk) {
    return row / 8 * GROUP_BYTES + chunk / 8 * 1024 + row % 8 * 128 + (chunk ^ row) % 8 * 16;
}

// One head's queries, keys or values in one sequence.
struct HeadRows {
    const bf16* start;
    u32 stride;
    int last;

    // A head that ends within a step repeats its last chunk, which meets zeros in the queries.
    DEVICE void start_copy(u32 tile, int first) const {
        u32 row = threadIdx.x / 8, chunk = threadIdx.x % 8, to = tile + chunk_offset(row, chunk);
        UNROLL for (int down = 0; down < TILE_ROWS; down += THREADS / 8) {
            const bf16* from = start + (u64)min(first + down + (int)row, last) * stride;
            UNROLL for (int across = 0; across < CHUNKS; across += 8) {
                if (across + chunk >= 2 * STEPS) continue;
                start_chunk_copy(to + chunk_offset(down, across), from + 8 * min(across + chunk, CHUNKS - 1));
            }
        }
    }
};

DEVICE void load_queries(Queries& q, u32 tiles, Optional<const float> bias) {
    u32 lane = threadIdx.x % 32, row = threadIdx.x / 32 * 16 + lane % 16;
    UNROLL for (int j = 0; j < STEPS; j++) {
        load_matrices<false>(q[j], tiles + chunk_offset(row, 2 * j + lane / 16));
        UNROLL for (int i = 0; i < 4; i++) {
            int chunk = 2 * j + i / 2;
            if (chunk == CHUNKS) {
                q[j][i] = 0;
            } else if (bias) {
                float2 shift = ((const float2*)bias)[4 * chunk + lane % 4];
                q[j][i] = pack(low_half(q[j][i]) + shift.x, high_half(q[j][i]) + shift.y);
            }
        }
    }
}

#if ON_HOPPER
DEVICE void multiply_keys(Scores& s, const Queries& q, u32 tile) {
    u64 keys = operand(tile, GROUP_BYTES);
    wgmma_begin();
    UNROLL for (int j = 0; j < STEPS; j++) wgmma<0>(s, q[j], operand_offset(keys, j / 4 * ATOM_BYTES + j % 4 * 32), j > 0);
    wgmma_commit();
    wgmma_wait<0>();
    pin(s);
}

DEVICE void multiply_values(Outputs& o, const Weights& p, u32 tile) {
    u64 values = operand(tile, GROUP_BYTES);
    pin(o);
    wgmma_begin();
    UNROLL for (int j = 0; j < TILE_ROWS / 16; j++) wgmma<1>(o, p[j], operand_offset(values, 2 * j * GROUP_BYTES), true);
    wgmma_commit();
    wgmma_wait<0>();
    pin(o);
}
#else
DEVICE void multiply_keys(Scores& s, const Queries& q, u32 tile) {
    u32 lane = threadIdx.x % 32, b[4];
    UNROLL for (int i = 0; i < TILE_ROWS / 2; i++) s[i] = 0;
    UNROLL for (int j = 0; j < STEPS; j++) {
        UNROLL for (int n = 0; n < TILE_ROWS / 16; n++) {
            load_matrices<false>(b, tile + chunk_offset(lane / 16 * 8 + lane % 8, 2 * j + lane / 8 % 2) + 2 * n * GROUP_BYTES);
            mma(s + 8 * n, q[j], b[0], b[1]);
            mma(s + 8 * n + 4, q[j], b[2], b[3]);
        }
    }
}

DEVICE void multiply_values(Outputs& o, const Weights& p, u32 tile) {
    u32 lane = threadIdx.x % 32, b[4];
    UNROLL for (int j = 0; j < TILE_ROWS / 16; j++) {
        UNROLL for (int n = 0; n < STEPS; n++) {
            load_matrices<true>(b, tile + chunk_offset(lane % 16, 2 * n + lane / 16) + 2 * j * GROUP_BYTES);
            mma(o + 8 * n, p[j], b[0], b[1]);
            if (2 * n + 1 < CHUNKS) mma(o + 8 * n + 4, p[j], b[2], b[3]);
        }
    }
}
#endif

// The online softmax of a lane's two queries, in base 2.
struct Softmax {
    float peak[2] = {-INFINITY, -INFINITY}, total[2] = {};

    // Turns the scores of the tile's first `keys` into weights, and shrinks the earlier outputs to match.
    DEVICE void weigh(Scores& s, int keys, float scale, Weights& p, Outputs& o) {
        if (keys < TILE_ROWS) {
            int left = keys - threadIdx.x % 4 * 2;
            UNROLL for (int i = 0; i < TILE_ROWS / 2; i++) s[i] = i / 4 * 8 + i % 2 < left ? s[i] : -INFINITY;
        }
        float shrink[2];
        UNROLL for (int h = 0; h < 2; h++) {
            float even = s[2 * h], odd = s[2 * h + 1];
            UNROLL for (int j = 1; j < TILE_ROWS / 8; j++) {
                even = fmaxf(even, s[4 * j + 2 * h]);
                odd = fmaxf(odd, s[4 * j + 2 * h + 1]);
            }
            float top = fmaxf(even, odd);
            top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 1));
            top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 2));
            top = fmaxf(top * scale, peak[h]);
            shrink[h] = exp2_fast(peak[h] - top);
            peak[h] = top;
            total[h] *= shrink[h];
        }
        UNROLL for (int i = 0; i < TILE_ROWS / 2; i++) {
            s[i] = exp2_fast(fmaf(s[i], scale, -peak[i / 2 % 2]));
            total[i / 2 % 2] += s[i];
        }
        UNROLL for (int i = 0; i < TILE_ROWS / 4; i++) p[i / 4][i % 4] = pack(s[2 * i], s[2 * i + 1]);
        // Late in a long sequence, few tiles raise a peak.
        if (WARPGROUPS > 1 && __all_sync(ALL_LANES, shrink[0] == 1 && shrink[1] == 1)) return;
        UNROLL for (int i = 0; i < HEAD_DIM / 2; i++) o[i] *= shrink[i / 2 % 2];
    }
};

// A query's weights add up to one, so the values' bias can be added to its output.
DEVICE void store_outputs(const Args& a, const Item& item, int column, const Outputs& o, const Softmax& softmax) {
    UNROLL for (int h = 0; h < 2; h++) {
        int query = item.first_query + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * h;
        float factor = __frcp_rn(sum_lanes<4>(softmax.total[h]));
        bf16* out = a.out + (u64)(item.first_row + query) * a.heads * HEAD_DIM + column;
        store_runs<CHUNKS>(out, query < item.rows ? CHUNKS : 0, [&](int j) {
            float2 shift = a.value_bias ? ((const float2*)(a.value_bias + column))[4 * j + threadIdx.x % 4] : float2{};
            return pack(fmaf(o[4 * j + 2 * h], factor, shift.x), fmaf(o[4 * j + 2 * h + 1], factor, shift.y));
        });
    }
}

// How a block's warps tell each other that their copies of a tile have landed, and that they have left
// an earlier one.
struct Meeting {
#if SLACK
    u32 barriers, tile = 0;

    DEVICE Meeting() {
        __shared__ u64 alternating[2];
        barriers = shared_address(alternating);
        if (threadIdx.x < 2) barrier_init(barriers + 8 * threadIdx.x, THREADS / 32);
    }

    DEVICE void arrive(u32 at) const {
        publish_shared();
        __syncwarp();
        if (threadIdx.x % 32 == 0) barrier_arrive(barriers + at % 2 * 8);
    }

    DEVICE void begin() const { arrive(0); }

    // A warp arrives for the next tile, and then waits for all to have arrived for this one.
    DEVICE void before_tile() {
        arrive(tile + 1);
        barrier_wait(barriers + tile % 2 * 8, tile / 2 % 2);
        tile++;
    }
#else
    DEVICE void begin() const {}

    DEVICE void before_tile() const {
#if ON_HOPPER
        publish_shared();
#endif
        __syncthreads();
    }
#endif
};

// Four warpgroups share a multiprocessor if 128 registers are enough for each thread.
constexpr int BLOCKS_MIN = (ON_HOPPER && HEAD_DIM <= 80 ? 4 : 2) / WARPGROUPS;

KERNEL void __launch_bounds__(THREADS, BLOCKS_MIN) two_way_attention(Args a) {
    extern __shared__ char memory[];
    start_next_kernel();
    int part = blockIdx.x / a.heads, column = blockIdx.x % a.heads * HEAD_DIM;
    Item item = a.items[part / a.parts];
    item.first_query += part % a.parts * WARPGROUPS * TILE_ROWS;
    u32 width = a.heads * HEAD_DIM, stages = (shared_address(memory) + 1023) & ~1023;
    auto rows_of = [&](int which) {
        return HeadRows{a.qkv + (3 * (u64)item.first_row + which) * width + column, 3 * width, item.rows - 1};
    };
    auto start_stage = [&](u32 stage, int first_key) {
        if (first_key < item.rows) {
            rows_of(1).start_copy(stage, first_key);
            rows_of(2).start_copy(stage + TILE_BYTES, first_key);
        }
        commit_chunk_copies();
    };
    auto after = [&](u32 stage) { return stage == stages + (STAGES - 1) * STAGE_BYTES ? stages : stage + STAGE_BYTES; };
    Meeting meeting;
    wait_for_inputs();
    if (item.first_query >= item.rows) return;

    // The queries pass through the stages that are filled last.
    u32 current = stages, spare = stages + AHEAD * STAGE_BYTES;
    UNROLL for (int i = 0; i < WARPGROUPS; i++) rows_of(0).start_copy(spare + i * TILE_BYTES, item.first_query + i * TILE_ROWS);
    UNROLL for (int i = 0; i < AHEAD; i++) start_stage(stages + i * STAGE_BYTES, i * TILE_ROWS);
    wait_for_earlier_chunk_copies<AHEAD - 1>();
    __syncthreads();
    Queries q;
    load_queries(q, spare, a.query_bias ? a.query_bias + column : nullptr);
    meeting.begin();

    Softmax softmax;
    Outputs o = {};
    ROLLED for (int key = 0; key < item.rows; key += TILE_ROWS, current = after(current), spare = after(spare)) {
        wait_for_earlier_chunk_copies<1>();
        meeting.before_tile();
        start_stage(spare, key + AHEAD * TILE_ROWS);
        Scores s;
        Weights p;
        multiply_keys(s, q, current);
        softmax.weigh(s, item.rows - key, a.scale, p, o);
        multiply_values(o, p, current + TILE_BYTES);
    }
    store_outputs(a, item, column, o, softmax);
}
