// gemm.cu's FP8 with a scale for each row of w and of x. The scales apply to the whole sum.
#pragma once
#include "linear/gemm_ring.cuh"

constexpr int QUANTIZED_STAGES_MAX = 8;

// Those of w are spread over a warp. A thread has two rows of x, `row` and the one 8 on.
struct RowScales {
    float columns[(TILE_N + 31) / 32], rows[2];

    DEVICE void load_columns(const Args& a, const Tile& tile) {
        // The second tile of a pair may lie past the last column.
        int live = max(a.n - tile.column, 8);
        const float* w = a.w_scales + tile.w_row - max(tile.column + live - a.n, 0);
        UNROLL for (int i = 0; i < (TILE_N + 31) / 32; i++) columns[i] = w[min(32 * i + (int)threadIdx.x % 32, live - 1)];
    }

    // Only once some of x has landed, which shows that the kernel before has ended.
    DEVICE void load_rows(const Args& a, const Tile& tile, int row) {
        UNROLL for (int half = 0; half < 2; half++) {
            u64 live_row = a.x_is_one_row ? 0 : min(row + 8 * half, tile.end_row - 1);
            rows[half] = __ldcg((const float*)(a.x_rows + live_row * a.x_row_bytes + 2 * a.k));
        }
    }

    DEVICE void apply(float (&sum)[TILE_N / 2]) const {
        UNROLL for (int i = 0; i < TILE_N / 4; i++) {
            int j = i / 2, odd = i % 2;
            float column = __shfl_sync(ALL_LANES, columns[j / 4], j % 4 * 8 + threadIdx.x % 4 * 2 + odd);
            UNROLL for (int half = 0; half < 2; half++) sum[4 * j + 2 * half + odd] *= column * rows[half];
        }
    }
};

// In place of quantize.cu and copy_x: one warpgroup writes the first row of every box, where the
// swizzle moves nothing, a thread 8 values of each stage. Returns the row's scale.
DEVICE float quantize_row(const Args& a, const Stages& stages, Ring ring) {
    int box = threadIdx.x / 16, stage_k = a.depth * BOX_K;
    uint4 values[QUANTIZED_STAGES_MAX];
    wait_for_inputs();
    start_next_kernel();
    UNROLL for (int s = 0; s < QUANTIZED_STAGES_MAX; s++) {
        int k = s * stage_k + 4 * threadIdx.x;
        values[s] = box < a.depth && k < a.k ? *(const uint4*)(a.x_rows + 4 * k) : uint4{};
    }
    float top = 0;
    UNROLL for (int s = 0; s < QUANTIZED_STAGES_MAX && s * stage_k < a.k; s++) top = largest(widen(values[s]), top);
    float scale = smallest_scale(top, 128), inverse = 1 / scale;

    u32 to = stages.base + box * stages.x_box_bytes + threadIdx.x % 16 * 8;
    UNROLL for (int s = 0; s < QUANTIZED_STAGES_MAX && s * stage_k < a.k; s++) {
        uint2 bytes = to_fp8(times(widen(values[s]), inverse));
        if (box < a.depth) *(uint2*)__cvta_shared_to_generic(to + s * stages.bytes) = bytes;
    }
    publish_shared();
    sync_first(128);
    ring.stage = threadIdx.x;
    if (ring.stage < ring.stages) barrier_arrive(x_full(ring));
    return scale;
}
