// The two warpgroups of latent attention that add up a tile's latents by their weights. Each has a band:
// half of the dimensions, for all 64 queries. Lanes hold them as latent_scores.cuh describes.
#pragma once
#include "latent/latent_scores.cuh"

constexpr int BAND_DIM = PADDED_LATENT / 2;
// A run is 32 dimensions, of which a lane has 8 for each of its two queries.
constexpr int RUNS = BAND_DIM / 32, QUADS = 4 * RUNS;

typedef float Sums[BAND_DIM / 2];

DEVICE int band() { return threadIdx.x / 128 - 1; }
DEVICE int first_dimension(int run) { return band() * BAND_DIM + 32 * run + threadIdx.x % 4 * 8; }
DEVICE float& sum_at(Sums& o, int run, int half, int i) { return o[16 * run + i / 2 * 4 + 2 * half + i % 2]; }

DEVICE void add_tile(Sums& o, const Ring& ring, int band) {
    float shrink[2] = {memory().shrinks[ring.stage][query_of(0)], memory().shrinks[ring.stage][query_of(1)]};
    if (__any_sync(ALL_LANES, shrink[0] != 1 || shrink[1] != 1)) {
        UNROLL for (int i = 0; i < BAND_DIM / 2; i++) o[i] *= shrink[i / 2 % 2];
    }
    u64 tile = operand(tile_of(ring), TOKEN_GROUP_BYTES), latents = operand_offset(tile, band * BAND_DIM / ATOM_DIM * ATOM_BYTES);
    pin(o);
    wgmma_begin();
    UNROLL for (int page = 0; page < TILE_PAGES; page++) {
        u64 weights = operand_offset(tile, chunk_offset(0, ROTARY_CHUNK + 2 * page));
        wgmma<1>(o, weights, operand_offset(latents, page * PAGE_BYTES), true);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(o);
}

DEVICE void write_partials(const Args& a, const Note& note, const float2* softmax, Sums& o) {
    UNROLL for (int h = 0; h < 2; h++) {
        if (query_of(h) >= note.queries) continue;
        float* to = a.partials + (u64)(note.first_partial + query_of(h)) * PARTIAL_FLOATS;
        UNROLL for (int quad = 0; quad < 2 * RUNS; quad++) {
            auto at = [&](int i) { return sum_at(o, quad / 2, h, quad % 2 * 4 + i); };
            *(float4*)(to + band() * BAND_DIM + 16 * quad + threadIdx.x % 4 * 4) = {at(0), at(1), at(2), at(3)};
        }
        if (band() == 0 && threadIdx.x % 4 == 0) *(float2*)(to + PADDED_LATENT) = softmax[query_of(h)];
    }
}

// Adds the parked sums to the quads of `o` from FIRST on, and hands each to `use`. Every quad that is done frees
// registers, so the loads go out in batches that grow.
template <int FIRST, typename Use>
DEVICE void add_parked(const float4* parked, const float (&keep)[2], Sums& o, Use use) {
    constexpr int END = 2 * FIRST + 2 < QUADS ? (FIRST < 4 ? FIRST + 2 : 2 * FIRST) : QUADS;
    float4 before[END - FIRST];
    UNROLL for (int i = FIRST; i < END; i++) before[i - FIRST] = __ldcg(parked + i * SUMMERS);
    UNROLL for (int i = FIRST; i < END; i++) {
        float4 b = before[i - FIRST];
        float* s = o + 4 * i;
        s[0] = fmaf(b.x, keep[0], s[0]), s[1] = fmaf(b.y, keep[0], s[1]);
        s[2] = fmaf(b.z, keep[1], s[2]), s[3] = fmaf(b.w, keep[1], s[3]);
        use(i);
    }
    __syncwarp();
    if constexpr (END < QUADS) add_parked<END>(parked, keep, o, use);
}

template <typename Use>
DEVICE void for_each_quad(Optional<const float4> parked, const Fold (&fold)[2], Sums& o, Use use) {
    if (parked) return add_parked<0>(parked, {fold[0].keep, fold[1].keep}, o, use);
    UNROLL for (int i = 0; i < QUADS; i++) use(i);
}

DEVICE void end_segment(const Args& a, const Note& note, const float2* softmax, Sums& o) {
    if (note.first_partial >= 0) return write_partials(a, note, softmax, o);
    Fold fold[2];
    UNROLL for (int h = 0; h < 2; h++) {
        float2& kept = parked(a).folds[h][threadIdx.x % SUMMERS];
        if (!note.in_first_segment) fold[h].peak = kept.x, fold[h].total = kept.y;
        fold[h].add(softmax[query_of(h)]);
        kept = {fold[h].peak, fold[h].total};
    }
    // This is `Fold::join` in two steps. In one, it would not fit in the registers.
    UNROLL for (int i = 0; i < BAND_DIM / 2; i++) o[i] *= fold[i / 2 % 2].take;
    pin(o);
    float4* sums = parked(a).sums[0] + threadIdx.x % SUMMERS;
    const float4* before = note.in_first_segment ? nullptr : sums;
    if (!note.ends_item) {
        return for_each_quad(before, fold, o, [&](int i) { __stcg(sums + i * SUMMERS, {o[4 * i], o[4 * i + 1], o[4 * i + 2], o[4 * i + 3]}); });
    }
    float factor[2] = {fold[0].factor(), fold[1].factor()};
    bf16* out = a.out + (u64)(note.first_query + query_of(0)) * QUERY_DIM + first_dimension(0);
    for_each_quad(before, fold, o, [&](int quad) {
        UNROLL for (int h = 0, run = quad / 4; quad % 4 == 3 && h < 2; h++) {
            Eight x;
            UNROLL for (int i = 0; i < 8; i++) x.v[i] = sum_at(o, run, h, i) * factor[h];
            bool is_real = query_of(h) < note.queries && (LATENT_DIM == PADDED_LATENT || first_dimension(run) < LATENT_DIM);
            if (is_real) store8(out + 8 * h * QUERY_DIM + 32 * run, x);
        }
    });
}

DEVICE void give_back(const Ring& ring) {
    __syncwarp();
    if (threadIdx.x % 32 >= BLOCKS) return;
    if (PAIRED) barrier_arrive_in_block(ring.empty(), threadIdx.x % 32);
    else barrier_arrive(ring.empty());
}

DEVICE void sum_tiles(const Args& a, int warp) {
    Ring ring = new_ring();
    Feeder feeder;
    bool feeds = TOP_K || warp == SUMMERS / 32 - 1;
    if (feeds) feeder.start(a);
    auto pass_on = [&] {
        give_back(ring);
        if (feeds) feeder.fill(a, ring, ring.lap);
        ring.advance();
    };
    while (ring.wait_full(), memory().notes[ring.stage].queries) {
        Sums o = {};
        while (true) {
            barrier_wait(weighed(ring), ring.lap);
            add_tile(o, ring, warp / 4);
            if (memory().notes[ring.stage].ends_segment) break;
            pass_on();
        }
        Note note = memory().notes[ring.stage];
        const float2* softmax = softmax_of(a, ring);
        pass_on();
        end_segment(a, note, softmax, o);
    }
}
