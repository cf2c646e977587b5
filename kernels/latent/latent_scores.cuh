// The warpgroup of latent attention that turns a tile's keys into weights. It keeps as much of its queries in
// registers as fits, and leaves the weights where the tile's rotary keys were.
//
// A warp has 16 queries. Lane l holds queries l / 4 and l / 4 + 8 (its two halves) and, of every
// 8 keys or dimensions, the 2 from l % 4 * 2: element 4 * j + 2 * half + i of an accumulator.
#pragma once
#include "latent/latent_ring.cuh"

// A segment's peak moves only when a score passes it by this much, so that its sums seldom have to shrink.
constexpr float PEAK_SLACK = 8;

constexpr int KEPT_STEPS = PADDED_LATENT / 16 - 1;

typedef u32 Queries[KEPT_STEPS][4];
typedef float Scores[TILE_KEYS / 2];

DEVICE int query_of(int half) { return threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half; }

// Queries that do not exist are zeros.
DEVICE void load_queries(const Args& a, const Note& note, Queries& q) {
    auto load = [&](int query, int dim, int end) {
        const bf16* from = a.queries + (u64)(note.first_query + query) * QUERY_DIM + dim;
        return query < note.queries && dim < end ? __ldcg((const uint4*)from) : uint4{};
    };
    int first_dim = threadIdx.x % 4 * 8;
    UNROLL for (int h = 0; h < 2; h++) {
        UNROLL for (int j = 0; j < PADDED_LATENT / 32; j++) {
            uint4 x = load(query_of(h), 32 * j + first_dim, LATENT_DIM);
            auto& last = memory().last_queries[query_of(h) / 8];
            q[2 * j][h] = x.x, q[2 * j][2 + h] = x.y;
            if (2 * j + 1 < KEPT_STEPS) q[2 * j + 1][h] = x.z, q[2 * j + 1][2 + h] = x.w;
            else last[0][threadIdx.x % 32] = x.z, last[1][threadIdx.x % 32] = x.w;
        }
    }
    UNROLL for (int i = 0; i < 4; i++) {
        int query = query_of(i % 2), dim = i / 2 * 32 + first_dim;
        *(uint4*)(memory().rotary_queries + chunk_offset(query, dim / 8, ATOM_BYTES)) = load(query, LATENT_DIM + dim, QUERY_DIM);
    }
    publish_shared();
    sync_first(128);
}

DEVICE void arrive_if(bool arrives, u32 barrier) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(barrier),
                 "r"((u32)arrives)
                 : "memory");
}

// An operand of unswizzled matrices of 8 x 8, with the bytes to the next one along k and along its rows.
DEVICE u64 plain_operand(u32 address, u32 along_k, u32 along_rows) {
    return (u64)(along_rows >> 4) << 32 | (along_k >> 4) << 16 | (address & 0x3ffff) >> 4;
}

// `held` is the barrier of the tile before, unless that has been passed on.
DEVICE void multiply_keys(Scores& s, Queries& q, u32 tile, u32 held) {
    u64 keys = operand(tile, TOKEN_GROUP_BYTES), rotary = operand(shared_address(memory().rotary_queries), ATOM_BYTES);
    wgmma_begin();
    UNROLL for (int j = 0; j < ROPE_DIM / 16; j++) {
        wgmma(s, operand_offset(rotary, 32 * j), operand_offset(keys, chunk_offset(0, ROTARY_CHUNK + 2 * j)), j > 0);
    }
    u64 last = plain_operand(shared_address(memory().last_queries), 128, 256);
    wgmma(s, last, operand_offset(keys, chunk_offset(0, 2 * KEPT_STEPS)), true);
    UNROLL for (int j = 0; j < KEPT_STEPS; j++) {
        wgmma<0>(s, q[j], operand_offset(keys, chunk_offset(0, 2 * j)), true);
        if (j + 1 == KEPT_STEPS * 3 / 4) arrive_if(held && threadIdx.x % 32 == 0, held);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(s);
}

DEVICE void mask(Scores& s, const Note& note) {
    if (note.seen >= TILE_KEYS) return;
    UNROLL for (int h = 0; h < 2; h++) {
        int seen = note.seen + (TOP_K ? 0 : (note.first_head + query_of(h)) / HEADS) - threadIdx.x % 4 * 2;
        UNROLL for (int key = 0; key < TILE_KEYS / 4; key++) {
            float& score = s[key / 2 * 4 + 2 * h + key % 2];
            score = key / 2 * 8 + key % 2 < seen ? score : -INFINITY;
        }
    }
}

// The online softmax of a lane's two queries, in base 2.
struct Softmax {
    float peak[2] = {NO_PEAK, NO_PEAK}, total[2] = {};

    DEVICE void weigh(const Args& a, Scores& s, float* shrinks) {
        UNROLL for (int h = 0; h < 2; h++) {
            float even = s[2 * h], odd = s[2 * h + 1];
            UNROLL for (int j = 1; j < TILE_KEYS / 8; j++) {
                even = fmaxf(even, s[4 * j + 2 * h]);
                odd = fmaxf(odd, s[4 * j + 2 * h + 1]);
            }
            float top = fmaxf(even, odd);
            top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 1));
            top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 2)) * a.scale;
            top = top > peak[h] + PEAK_SLACK ? top : peak[h];
            float shrink = exp2_fast(peak[h] - top);
            peak[h] = top;
            total[h] *= shrink;
            if (threadIdx.x % 4 == 0) shrinks[query_of(h)] = shrink;
        }
        UNROLL for (int i = 0; i < TILE_KEYS / 2; i++) {
            s[i] = exp2_fast(fmaf(s[i], a.scale, -peak[i / 2 % 2]));
            total[i / 2 % 2] += s[i];
        }
    }

    DEVICE void end_segment(float2* to) {
        UNROLL for (int h = 0; h < 2; h++) {
            float sum = sum_lanes<4>(total[h]);
            if (threadIdx.x % 4 == 0) to[query_of(h)] = {peak[h], sum};
        }
        *this = {};
    }
};

DEVICE void store_weights(const Scores& s, u32 tile) {
    u32 lane = threadIdx.x % 32, first = chunk_offset(threadIdx.x / 32 * 16 + lane % 16, ROTARY_CHUNK + lane / 16);
    UNROLL for (int j = 0; j < TILE_KEYS / 16; j++) {
        const float* w = s + 8 * j;
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"((tile + first) ^ 32 * j),
                     "r"(pack(w[0], w[1])), "r"(pack(w[2], w[3])), "r"(pack(w[4], w[5])), "r"(pack(w[6], w[7]))
                     : "memory");
    }
}

DEVICE void score_tiles(const Args& a) {
    Ring ring = new_ring();
    Softmax softmax;
    wait_for_inputs();
    while (ring.wait_full(), memory().notes[ring.stage].queries) {
        Queries q;
        load_queries(a, memory().notes[ring.stage], q);
        u32 held = 0;
        for (bool ends_item = false; !ends_item;) {
            const Note& note = memory().notes[ring.stage];
            Scores s;
            ring.wait_full();
            if (TOP_K) publish_shared();
            multiply_keys(s, q, tile_of(ring), held);
            mask(s, note);
            softmax.weigh(a, s, memory().shrinks[ring.stage]);
            // No warp may still be reading the rotary keys.
            sync_first(128);
            store_weights(s, tile_of(ring));
            if (note.ends_segment) softmax.end_segment(softmax_of(a, ring));
            ends_item = note.ends_item;
            publish_shared();
            held = weighed(ring);
            ring.advance();
            // If the next tile's products go first, this tile's sums keep the tensor cores busy during its softmax.
            if (__all_sync(ALL_LANES, !ends_item && barrier_has_passed(ring.full(), ring.lap))) continue;
            if (threadIdx.x % 32 == 0) barrier_arrive(held);
            held = 0;
        }
    }
}
