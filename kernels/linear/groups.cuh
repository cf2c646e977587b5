// The rows of a matmul in which each group of rows has its own expert's weights.
#pragma once
#include "common/common.cuh"

// Rows that have one expert and fit one tile.
SHARED struct alignas(16) Group {
    int expert, first_row, end_row, unused;
};

struct alignas(16) Groups {
    int count;

    DEVICE Group* list() { return (Group*)(this + 1); }
};
