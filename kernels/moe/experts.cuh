// What the kernels of a mixture-of-experts layer pass to each other. All of it stays on the device.
#pragma once
#include "linear/groups.cuh"

// One of a token's top-k experts.
SHARED struct Choice {
    int expert;  // among those that this rank holds; negative for any other, and for padding
    int row;     // route: among the expert's rows; after dispatch: among all rows
    float weight;
};
