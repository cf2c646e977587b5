// The activations of an MLP that has no gate.
#pragma once
#include "common/activation.cuh"

enum Ungated : int { IDENTITY, EXACT_GELU, TANH_GELU, PLAIN_SILU };

// x * P(N < x) for a standard normal N. The polynomial is fitted to log2 P(N > |x|), and falls without
// end. The result is within 1.5e-6 of the true one, at a third of the cost of erff.
DEVICE float exact_gelu(float x) {
    float size = fabsf(x);
    float exponent = fmaf(size, -4.8826955e-4f, 7.2207386e-3f);
    exponent = fmaf(size, exponent, -5.2244481e-2f);
    exponent = fmaf(size, exponent, -0.45946532f);
    exponent = fmaf(size, exponent, -1.1510506f);
    return fmaf(-size, exp2_fast(fmaf(size, exponent, -1)), fmaxf(x, 0));
}

template <Ungated ACTIVATION>
DEVICE float activated(float x) {
    if (ACTIVATION == EXACT_GELU) return exact_gelu(x);
    if (ACTIVATION == TANH_GELU) return gated({GELU_TANH}, x, 1);
    return ACTIVATION == PLAIN_SILU ? gated({SILU}, x, 1) : x;
}
