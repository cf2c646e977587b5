// What the kernels of a mixture-of-experts layer pass to each other. All of it stays on the device.
#pragma once
#include "linear/groups.cuh"

// One of a token's top-k experts.
SHARED struct Choice {
    int expert;  // among those that this rank holds; negative for any other, and for padding
    int row;     // route: among the expert's rows; after dispatch: among all rows
    float weight;
};

// How the rows that the experts made become a token's: weighted, and added in top-k order.
SHARED struct Mixture {
    Optional<const Choice> choices;  // [tokens, top-k]
    bool in_choice_order;            // whether row i is that of choice i, as the ranks' exchange leaves it
    Optional<const bf16> shared;     // [tokens, hidden]: the output of a shared expert, which is added last
    Optional<const float> gates;     // the logit of its weight, for each token
    int gate_stride;
};
