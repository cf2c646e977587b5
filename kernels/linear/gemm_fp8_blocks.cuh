// gemm.cu's FP8 with scales in blocks. Each block's sum is multiplied by its two scales and added in float32, in
// order. Past the end of k, values and scales read as zero.
#pragma once
#include "linear/gemm_ring.cuh"

// The columns that the tensor cores sum at once. Its even runs of 8 have one scale, and its odd runs another.
constexpr int PANEL_N = TILE_N < 128 ? TILE_N : 128;
// Each waits for its own loads, so with many, weights that came early are soon used.
constexpr int QUANTIZING_WARPS = 7;

template <typename T>
DEVICE T& shared_at(u32 address) { return *(T*)__cvta_shared_to_generic(address); }

// While one warpgroup scales a panel's sums, the tensor cores work for the other.
template <int SUMS>
DEVICE void sum_blocks(const Args& a, const Stages& stages, Ring& ring, const Tile& tile, int warp, float (&sum)[SUMS]) {
    constexpr int PANELS = 2 * SUMS / PANEL_N;
    int lane = threadIdx.x % 32;
    u32 x_box_bytes = stages.x_box_bytes >> tile.x_halvings(a);
    // Four neighbouring lanes hold a quad: of a row of x, or of the even or odd runs of a panel.
    float of_rows[2] = {}, of_runs = 0, part[SUMS / PANELS] = {};
    each_stage(a, stages, ring, warp / 4 * 64, [&](int k, u64 x, u64 w) {
        if (has_scales(k)) {
            u32 rows = stages.x_scales(ring) + 16 * warp * QUAD_BYTES + 4 * lane;
            of_rows[0] = shared_at<float>(rows), of_rows[1] = shared_at<float>(rows + 8 * QUAD_BYTES);
            of_runs = shared_at<float>(stages.w_scales(ring) + lane / 8 % 2 * 16 * QUAD_BYTES + lane % 8 * 4);
        }
        ROLLED for (int box = 0; box < a.depth; box++) {
            int block = (k / BOX_K + box) % 4;
            UNROLL for (int panel = 0; panel < PANELS; panel++) {
                start_box<false>(part, operand_offset(x, box * x_box_bytes), operand_offset(w, box * W_BOX_BYTES + panel * PANEL_N * ROW_BYTES));
                float scales[4];
                UNROLL for (int i = 0; i < 4; i++) {
                    scales[i] = __shfl_sync(ALL_LANES, of_runs, 8 * panel + i / 2 * 4 + block) * __shfl_sync(ALL_LANES, of_rows[i % 2], block, 4);
                }
                wgmma_wait<0>();
                pin(part);
                float* sums = sum + panel * PANEL_N / 2;
                UNROLL for (int i = 0; i < PANEL_N / 2; i++) sums[i] = fmaf(part[i], scales[i / 2 % 4], sums[i]);
            }
        }
    });
}

// With w as the tensor cores' rows. A stage is a quad, whose four sums are made side by side.
template <int SUMS>
DEVICE void sum_swapped_blocks(const Args& a, const Stages& stages, Ring& ring, const Tile& tile, int warp, float (&sum)[SUMS]) {
    u32 x_box_bytes = stages.x_box_bytes >> tile.x_halvings(a);
    float parts[4][SUMS] = {};
    each_stage(a, stages, ring, 0, [&](int, u64 x, u64 w) {
        UNROLL for (int box = 0; box < 4; box++) pin(parts[box]);
        wgmma_begin();
        UNROLL for (int i = 0; i < 16; i++) {
            int box = i % 4, bytes = i / 4 * 32;
            u64 rows = operand_offset(w, box * W_BOX_BYTES + bytes), columns = operand_offset(x, box * x_box_bytes + bytes);
            if (bytes == 0) wgmma<true, false>(parts[box], rows, columns);
            else wgmma<true, true>(parts[box], rows, columns);
        }
        wgmma_commit();
        float4 of_runs[2], of_rows[SUMS / 2];
        UNROLL for (int i = 0; i < 2; i++) of_runs[i] = shared_at<float4>(stages.w_scales(ring) + (2 * warp + i) * QUAD_BYTES);
        UNROLL for (int i = 0; i < SUMS / 2; i++) {
            of_rows[i] = shared_at<float4>(stages.x_scales(ring) + (i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2) * QUAD_BYTES);
        }
        finish_shared_loads();
        wgmma_wait<0>();
        UNROLL for (int box = 0; box < 4; box++) pin(parts[box]);
        UNROLL for (int i = 0; i < SUMS; i++) {
            float4 run = of_runs[i / 2 % 2], row = of_rows[i / 4 * 2 + i % 2];
            float scales[4] = {run.x * row.x, run.y * row.y, run.z * row.z, run.w * row.w};
            UNROLL for (int box = 0; box < 4; box++) sum[i] = fmaf(parts[box][i], scales[box], sum[i]);
        }
    });
}

// One warp's work on a stage: a quad of a row of x, from bf16.
DEVICE void quantize_quad(const Args& a, const Stages& stages, const Ring& ring, int row, int k) {
    int lane = threadIdx.x % 32;
    uint4 values[2] = {};
    UNROLL for (int half = 0; half < 2; half++) {
        int word = k + half * 2 * BOX_K + 4 * lane;
        if (word < a.k) values[half] = __ldcg((const uint4*)(a.x_rows + 4 * ((u64)row * a.k + word)));
    }
    ring.wait_empty();
    UNROLL for (int half = 0; half < 2; half++) {
        int box = 2 * half + lane / 16;
        Eight x = widen(values[half]);
        float scale = block_scale(x);
        shared_at<uint2>(stages.x(ring) + box * stages.x_box_bytes + lane % 16 * 8) = to_fp8(times(x, 1 / scale));
        if (lane % 16 == 0) shared_at<float>(stages.x_scales(ring) + 4 * box) = scale;
    }
    publish_shared();
    __syncwarp();
    if (lane == 0) barrier_arrive(x_full(ring));
}

// In place of quantize_blocks.cu and copy_x, for tiles of one row. The warps take the stages in
// turn, and none may get a whole lap ahead.
DEVICE void quantize_quads(const Args& a, const Stages& stages, Ring ring, int turn) {
    Tiles tiles(a);
    int warps = min(QUANTIZING_WARPS, a.stages);
    if (turn >= warps) return;
    wait_for_inputs();
    start_next_kernel();
    for (Tile tile; tiles.next(a, tile);) {
        ROLLED for (int k = 0; k < a.k; k += QUAD_K, ring.advance()) {
            if (turn == 0) quantize_quad(a, stages, ring, a.x_is_one_row ? 0 : tile.row, k);
            turn = (turn == 0 ? warps : turn) - 1;
        }
    }
}
