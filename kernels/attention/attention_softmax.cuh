// Attention's softmax over tiles, and the fold that joins sums over separate runs of keys.
//
// A warp has 16 queries. Lane l holds queries l / 4 and l / 4 + 8 (its two halves) and, of every
// 8 keys or dimensions, the 2 from l % 4 * 2: element 4 * j + 2 * half + i of an accumulator.
#pragma once
#include "attention/attention_work.cuh"

// The peak before any key. It is finite so that differences of peaks are never NaN.
constexpr float NO_PEAK = -1e30f;

typedef u32 Queries[SLICE_DIM / 16][4];
typedef float Scores[TILE_KEYS / 2];
typedef u32 Weights[TILE_KEYS / 16][4];
typedef float Outputs[BAND_DIM / 2];
typedef float AtomOutputs[ATOM_DIM / 2];

// Joins a query's sums over the keys so far with those over the next run of keys.
struct Fold {
    float peak = NO_PEAK, total = 0, keep, take;

    DEVICE void add(float next_peak, float next_total) {
        float top = fmaxf(peak, next_peak);
        keep = exp2_fast(peak - top);
        take = exp2_fast(next_peak - top);
        peak = top;
        total = join(total, next_total);
    }
    DEVICE float join(float so_far, float next) const { return fmaf(so_far, keep, next * take); }
    DEVICE float4 join(float4 so_far, float4 next) const {
        return {join(so_far.x, next.x), join(so_far.y, next.y), join(so_far.z, next.z), join(so_far.w, next.w)};
    }

    // What turns the final sums into outputs. A sink far above the peak weighs infinity, and makes it zero.
    DEVICE float factor(const Args& a, float sink) const {
        float inverse = __frcp_rn(SINKS ? total + exp2_fast(sink - peak) : total);
        return FP8_KV ? inverse * a.out_scale : inverse;
    }
};

// A bit for each of a lane's 32 keys of a tile, which is set if the key is among the tile's first `keys`.
DEVICE u32 keys_below(int keys) {
    keys = max(keys - (int)threadIdx.x % 4 * 2, 0);
    return __funnelshift_lc(~0u, 0, keys / 8 * 2 + min(keys % 8, 2));
}

// The online softmax of a lane's two queries, in base 2.
struct Softmax {
    const Work& work;
    int position[2];
    float peak[2], total[2];

    DEVICE Softmax(const Work& work, int first_query) : work(work) {
        UNROLL for (int h = 0; h < 2; h++) {
            position[h] = work.position(min(first_query + (int)threadIdx.x % 32 / 4 + 8 * h, work.item.queries - 1));
        }
    }

    DEVICE void reset() {
        UNROLL for (int h = 0; h < 2; h++) peak[h] = NO_PEAK, total[h] = 0;
    }

    DEVICE void mask(const Args& a, Scores& s, int tile) const {
        int first_key = tile * TILE_KEYS;
        bool whole = first_key + TILE_KEYS - 1 <= work.last_seen(min(position[0], position[1])) && position[1] - first_key < a.window;
        if (__all_sync(ALL_LANES, whole)) return;
        UNROLL for (int h = 0; h < 2; h++) {
            u32 seen = keys_below(work.last_seen(position[h]) + 1 - first_key) &
                       ~keys_below(max(position[h] + 1 - a.window, 0) - first_key);
            UNROLL for (int key = 0; key < TILE_KEYS / 4; key++) {
                float& score = s[key / 2 * 4 + 2 * h + key % 2];
                score = seen & 1u << key ? score : -INFINITY;
            }
        }
    }

    // Masks a tile's scores, takes in their peaks, and says by how much earlier outputs must shrink.
    DEVICE void raise_peaks(const Args& a, Scores& s, int tile, float (&shrink)[2]) {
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
    }

    // After that, turns them into weights.
    DEVICE void exponentiate(const Args& a, Scores& s) {
        UNROLL for (int i = 0; i < TILE_KEYS / 2; i++) {
            s[i] = exp2_fast(fmaf(s[i], a.scale, -peak[i / 2 % 2]));
            total[i / 2 % 2] += s[i];
        }
    }

    DEVICE void weigh(const Args& a, Scores& s, int tile, float (&shrink)[2]) {
        raise_peaks(a, s, tile, shrink);
        exponentiate(a, s);
    }

    // Adds the keys since `reset` to a fold.
    DEVICE void add_to(Fold (&fold)[2]) const {
        UNROLL for (int h = 0; h < 2; h++) fold[h].add(peak[h], sum_lanes<4>(total[h]));
    }

    // Turns scores into weights as if the tile had no others before it, and adds it to `segment`.
    DEVICE void weigh_alone(const Args& a, Scores& s, int tile, Fold (&segment)[2]) {
        float unused[2];
        reset();
        weigh(a, s, tile, unused);
        add_to(segment);
    }

    // Takes the sums of a fold as its own. One lane of a query's four holds the whole total.
    DEVICE void adopt(const Fold (&fold)[2]) {
        UNROLL for (int h = 0; h < 2; h++) peak[h] = fold[h].peak, total[h] = threadIdx.x % 4 ? 0 : fold[h].total;
    }
};

DEVICE void round_weights(const Scores& s, Weights& p) {
    UNROLL for (int i = 0; i < TILE_KEYS / 4; i++) p[i / 4][i % 4] = pack_operands(s[2 * i], s[2 * i + 1]);
}

DEVICE void shrink_outputs(Outputs& o, const float (&shrink)[2]) {
    UNROLL for (int i = 0; i < BAND_DIM / 2; i++) o[i] *= shrink[i / 2 % 2];
}

// Joins one atom of the outputs with its sums over the tile that was last added to `segment`.
DEVICE void join_atom(Outputs& o, int atom, const Fold (&segment)[2], const AtomOutputs& next) {
    UNROLL for (int i = 0; i < ATOM_DIM / 2; i++) {
        float& so_far = o[atom * ATOM_DIM / 2 + i];
        so_far = segment[i / 2 % 2].join(so_far, next[i]);
    }
}
