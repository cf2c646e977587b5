// Where a tile's patches lie. They are numbered token by token, and both go row by row.
#pragma once
#include "common/common.cuh"

SHARED struct PatchGrid {
    int columns, rows;  // of patches
    int merge;          // the side of a token, in patches

    DEVICE int row(int patch) const { return patch / (merge * columns) * merge + patch / merge % merge; }
    DEVICE int column(int patch) const { return patch % (merge * columns) / (merge * merge) * merge + patch % merge; }
};
