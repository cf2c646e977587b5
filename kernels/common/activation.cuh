// The activations of a gated MLP. Each is x * sigmoid(f(x)).
#pragma once
#include "common/common.cuh"

enum Activation : int { SILU, GELU_TANH };

// activation(gate) * up
DEVICE float gated(Activation activation, float gate, float up) {
    // (1 + tanh(y)) / 2 is sigmoid(2 y), and GELU's y is sqrt(2 / pi) * (x + 0.044715 x^3).
    float logit = activation == SILU ? gate : gate * fmaf(gate * gate, 0.07135481627f, 1.595769122f);
    return __fdividef(gate, 1.0f + __expf(-logit)) * up;
}

DEVICE u32 gated_pair(Activation activation, u32 gate, u32 up) {
    return pack(gated(activation, low_half(gate), low_half(up)), gated(activation, high_half(gate), high_half(up)));
}
