// RoPE for latent attention. However a model pairs its dimensions, turned pairs are stored side by side.
#pragma once
#include "common/common.cuh"

SHARED struct Rotary {
    const float* turns;  // a token has `all_pairs` cosines, then as many sines
    int all_pairs;
    bool is_interleaved;  // or else pair i is dimensions i and i + ROPE_DIM / 2

    // The 8 values that are stored from `dim` on, of a head whose first ROPE_DIM turn.
    template <typename T>
    DEVICE Eight load(const T* head, int dim) const {
        if (is_interleaved || dim >= ROPE_DIM) return load8(head + dim);
        Eight first = load8(head + dim / 16 * 8), second = load8(head + ROPE_DIM / 2 + dim / 16 * 8), x;
        UNROLL for (int i = 0; i < 4; i++) {
            x.v[2 * i] = dim % 16 ? first.v[4 + i] : first.v[i];
            x.v[2 * i + 1] = dim % 16 ? second.v[4 + i] : second.v[i];
        }
        return x;
    }

    DEVICE Eight turned(Eight x, int token, int dim) const {
        if (dim >= ROPE_DIM) return x;
        const float* from = turns + (u64)token * 2 * all_pairs + dim / 2;
        float4 c = *(const float4*)from, s = *(const float4*)(from + all_pairs);
        float cosine[4] = {c.x, c.y, c.z, c.w}, sine[4] = {s.x, s.y, s.z, s.w};
        UNROLL for (int i = 0; i < 4; i++) {
            float first = x.v[2 * i], second = x.v[2 * i + 1];
            x.v[2 * i] = fmaf(first, cosine[i], -second * sine[i]);
            x.v[2 * i + 1] = fmaf(second, cosine[i], first * sine[i]);
        }
        return x;
    }
};
