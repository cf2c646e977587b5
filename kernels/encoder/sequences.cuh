// How rows that lie end to end are divided among sequences.
#pragma once
#include "common/common.cuh"

// The queries of a sequence that one block of two_way_attention.cu takes, or a few share.
SHARED struct alignas(16) Item {
    int first_row, rows;  // of the whole sequence
    int first_query;      // counted within it
    int unused;
};
