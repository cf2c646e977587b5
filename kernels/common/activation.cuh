// The activations of a gated MLP. Each is x * sigmoid(f(x)).
#pragma once
#include "common/common.cuh"

enum Gate : int { SILU, GELU_TANH, CLAMPED_SWIGLU };

SHARED struct Activation {
    Gate gate;
    float limit;  // at which CLAMPED_SWIGLU clamps
};

// activation(gate) * up
DEVICE float gated(Activation activation, float gate, float up) {
    float logit = gate;
    // (1 + tanh(y)) / 2 is sigmoid(2 y), and GELU's y is sqrt(2 / pi) * (x + 0.044715 x^3).
    if (activation.gate == GELU_TANH) logit = gate * fmaf(gate * gate, 0.07135481627f, 1.595769122f);
    if (activation.gate == CLAMPED_SWIGLU) {
        gate = fminf(gate, activation.limit), logit = 1.702f * gate;
        up = fminf(fmaxf(up, -activation.limit), activation.limit) + 1;
    }
    return __fdividef(gate, 1.0f + __expf(-logit)) * up;
}

DEVICE u32 gated_pair(Activation activation, u32 gate, u32 up) {
    return pack(gated(activation, low_half(gate), low_half(up)), gated(activation, high_half(gate), high_half(up)));
}

// Calls `use` with an activation whose gate the compiler knows, which keeps the choice out of its loops.
template <typename Use>
DEVICE void with_constant(Activation activation, Use use) {
    if (activation.gate == SILU) use(Activation{SILU});
    else if (activation.gate == GELU_TANH) use(Activation{GELU_TANH});
    else use(Activation{CLAMPED_SWIGLU, activation.limit});
}
