// How gemm.cu's multiplying threads get the scales of FP8 operands, and apply them. A thread has two rows
// of x, `row` and the one 8 on. Their scales may be loaded only once some of x has landed, which shows that
// the kernel before has ended.
#pragma once
#include "common/fp8.cuh"

// The scales of x: where those of its first row are, the bytes to the next row's, and its last row.
struct ScaledRows {
    const char* first;
    int row_bytes, last_row;

    DEVICE const float* of(int row) const { return (const float*)(first + (u64)min(row, last_row) * row_bytes); }
};

// One for each row of w, spread over a warp, and one for each row of x. They apply to the whole sum.
struct RowScales {
    float columns[(TILE_N + 31) / 32], rows[2];

    // `w` has the scales of the tile's `live` columns.
    DEVICE void load_columns(const float* w, int live) {
        UNROLL for (int i = 0; i < (TILE_N + 31) / 32; i++) columns[i] = w[min(32 * i + (int)threadIdx.x % 32, live - 1)];
    }

    DEVICE void load_rows(const ScaledRows& x, int row) {
        UNROLL for (int half = 0; half < 2; half++) rows[half] = __ldcg(x.of(row + 8 * half));
    }

    DEVICE void apply(float (&sum)[TILE_N / 2]) const {
        UNROLL for (int i = 0; i < TILE_N / 4; i++) {
            int j = i / 2, odd = i % 2;
            float column = __shfl_sync(ALL_LANES, columns[j / 4], j % 4 * 8 + threadIdx.x % 4 * 2 + odd);
            UNROLL for (int half = 0; half < 2; half++) sum[4 * j + 2 * half + odd] *= column * rows[half];
        }
    }
};

// One for each block along k: of a run of 8 rows of w, a run to a lane, and of each row of x. They are loaded
// four blocks at a time, and four blocks ahead.
struct BlockScales {
    const float4* from[3];
    float4 now[3], next[3];
    int block = 0, last_quad;

    // `w` has `quads` for each run of the tile's `live` columns.
    DEVICE BlockScales(const float4* w, int live, int quads, const ScaledRows& x, int row) : last_quad(quads - 1) {
        from[0] = w + min((int)threadIdx.x % 32, live / 8 - 1) * quads;
        UNROLL for (int half = 0; half < 2; half++) from[1 + half] = (const float4*)x.of(row + 8 * half);
        next[0] = *from[0];
    }

    DEVICE void load_rows() {
        UNROLL for (int i = 1; i < 3; i++) next[i] = __ldcg(from[i]);
    }

    // sum += the next block's `part`, scaled.
    DEVICE void add(float (&sum)[TILE_N / 2], const float (&part)[TILE_N / 2]) {
        UNROLL for (int i = 0; i < 3; i++) {
            now[i] = block % 4 == 0 ? next[i] : float4{now[i].y, now[i].z, now[i].w};
            if (block % 4 == 0) next[i] = __ldcg(from[i] + min(block / 4 + 1, last_quad));
        }
        block++;
        UNROLL for (int j = 0; j < TILE_N / 8; j++) {
            float columns = __shfl_sync(ALL_LANES, now[0].x, j);
            UNROLL for (int i = 0; i < 4; i++) sum[4 * j + i] = fmaf(part[4 * j + i], columns * now[1 + i / 2].x, sum[4 * j + i]);
        }
    }
};
