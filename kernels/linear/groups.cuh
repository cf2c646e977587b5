// How a matmul's rows are cut into tiles. With experts, each group of rows has its own expert's weights.
#pragma once
#include "common/common.cuh"

// Rows that have one expert and fit one tile.
SHARED struct alignas(16) Group {
    int expert, first_row, end_row, unused;
};

struct alignas(16) Groups {
    int count;

    DEVICE Group* list() { return (Group*)(this + 1); }

    // Groups are listed in the order of their rows. Negative for a row past the last.
    DEVICE int expert_of(int row) {
        int low = 0, high = count;
        while (low < high) {
            int middle = (low + high) / 2;
            if (list()[middle].end_row <= row) low = middle + 1;
            else high = middle;
        }
        return low < count ? list()[low].expert : -1;
    }
};

// Tiles that run together cover this many rows of tiles, so that their x stays in L2.
constexpr int BAND_TILES = 16;

// The row and the column of tiles in which tile `index` lies.
DEVICE int2 place_in_band(int index, int m_tiles, int n_tiles) {
    int band = index / (BAND_TILES * n_tiles), within = index % (BAND_TILES * n_tiles);
    int height = min(BAND_TILES, m_tiles - band * BAND_TILES);
    return {band * BAND_TILES + within % height, within / height};
}
