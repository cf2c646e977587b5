// What the kernels of a mixture-of-experts layer pass to each other. All of it stays on the device.
#pragma once
#include "common.cuh"

// One of a token's top-k experts.
struct Choice {
    int expert;  // among those that this rank holds; negative for any other, and for padding
    int row;     // route: among the expert's rows; after dispatch: among all rows
    float weight;
};

// Rows that have one expert and fit one tile of a product.
struct alignas(16) Group {
    int expert, first_row, end_row;
};

struct alignas(16) Groups {
    int count;

    DEVICE Group* list() { return (Group*)(this + 1); }
};
