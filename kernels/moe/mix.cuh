// Adds up the weighted outputs of a token's TOP_K experts, and with HAS_SHARED of one more. Rows have HIDDEN values.
#pragma once
#include "moe/experts.cuh"

struct Mix {
    static constexpr int ROWS = TOP_K + HAS_SHARED;
    typedef uint4 Outputs[TOP_K + 1];
    const bf16* rows[TOP_K + 1];  // null for padding
    float weights[TOP_K + 1];

    DEVICE Mix(const Mixture& mixture, const bf16* values, int token) {
        UNROLL for (int k = 0; k < TOP_K; k++) {
            const Choice& choice = mixture.choices[token * TOP_K + k];
            int expert = __ldcg(&choice.expert), row = __ldcg(&choice.row);
            if (mixture.in_choice_order) expert = 0, row = token * TOP_K + k;
            rows[k] = expert < 0 ? nullptr : values + (u64)row * HIDDEN;
            weights[k] = __ldcg(&choice.weight);
        }
        if (!HAS_SHARED) return;
        rows[TOP_K] = mixture.shared + (u64)token * HIDDEN;
        weights[TOP_K] = mixture.gates ? sigmoid(__ldcg(mixture.gates + token * mixture.gate_stride)) : 1;
    }

    // Eight columns of each expert's output. `outputs` starts as zeros.
    DEVICE void load(Outputs& outputs, int column) const {
        UNROLL for (int k = 0; k < ROWS; k++) {
            if (rows[k]) outputs[k] = *(const uint4*)(rows[k] + column);
        }
    }

    // It is rounded like any other op's output.
    DEVICE uint4 sum(const Outputs& outputs) const {
        Eight sum = {};
        UNROLL for (int k = 0; k < ROWS; k++) {
            Eight y = widen(outputs[k]);
            UNROLL for (int i = 0; i < 8; i++) sum.v[i] = fmaf(weights[k], y.v[i], sum.v[i]);
        }
        return narrow(sum);
    }
};
