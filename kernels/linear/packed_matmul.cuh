// What the kernels for packed weights share: their operands, their tiles, and how they store their sums.
#pragma once
#include "common/activation.cuh"
#include "linear/groups.cuh"
#include "linear/packed.cuh"
#include "linear/store.cuh"

// out = x * transpose(w) * row_scales + bias, in bf16. With `groups`, w, row_scales and bias have a matrix
// for each expert. The rows of w and row_scales are padded to whole panels.
SHARED struct PackedMatmul {
    const Chunk* w;
    const float* row_scales;
    Optional<const float> bias;
    bf16* out;  // [m, n], or [m, n / 2] after the activation of activate.cu
    Optional<Groups> groups;
    int m, n;
    int panels, chunks;  // of one matrix, and of one panel
    Activation activation;
    bool activates;
    bool x_is_one_row;  // which then stands for every group's

    DEVICE int m_tiles() const { return groups ? groups->count : (m + TILE_M - 1) / TILE_M; }

    DEVICE Group rows_of(int m_tile) const {
        return groups ? groups->list()[m_tile] : Group{0, m_tile * TILE_M, min((m_tile + 1) * TILE_M, m)};
    }

    DEVICE const Chunk* panel(const Group& rows, int index) const { return w + ((u64)rows.expert * panels + index) * chunks; }
};

// Of a warp's strip, a lane holds its two rows of w for 2 of every 8 rows of x, from lane % 4 * 2.
typedef float Sums[WARP_STRIPS][TILE_M / 2];

DEVICE u32 transpose_8x8(u32 pair) {
    asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

// A warp's part of the output. It asks for its scales and biases before the sums are made.
struct Outputs {
    Group rows;
    int column;
    float scales[2 * WARP_STRIPS], biases[2 * WARP_STRIPS];

    DEVICE Outputs(const PackedMatmul& p, const Group& rows, int first_strip) : rows(rows), column(first_strip * STRIP_ROWS) {
        UNROLL for (int run = 0; run < 2 * WARP_STRIPS; run++) {
            int at = min(column + 8 * run + (int)threadIdx.x % 32 / 4, p.n - 1);
            scales[run] = p.row_scales[rows.expert * p.panels * PANEL_ROWS + at];
            biases[run] = p.bias ? p.bias[rows.expert * p.n + at] : 0;
        }
    }

    DEVICE void store(const PackedMatmul& p, const Sums& sums) const {
        auto rounded = [&](int eighth, int run) {
            const float* sum = &sums[run / 2][4 * eighth + run % 2 * 2];
            return pack(fmaf(sum[0], scales[run], biases[run]), fmaf(sum[1], scales[run], biases[run]));
        };
        if (!p.activates) return store_squares<2 * WARP_STRIPS>(p.out, p.n, column, rounded);
        with_constant(p.activation, [&](Activation activation) {
            auto result = [&](int eighth, int run) {
                return gated_pair(activation, rounded(eighth, 2 * run), rounded(eighth, 2 * run + 1));
            };
            store_squares<WARP_STRIPS>(p.out, p.n / 2, column / 2, result);
        });
    }

    // `square(eighth, run)` is the lane's part of 8 rows by 8 columns, transposed. Four squares at a time
    // are turned so that each lane has one row of one.
    template <int RUNS, typename Square>
    DEVICE void store_squares(bf16* out, int width, int first_column, Square square) const {
        constexpr int SQUARES = RUNS * TILE_M / 8;
        int lane = threadIdx.x % 32;
        UNROLL for (int first = 0; first < SQUARES; first += 4) {
            if (__all_sync(ALL_LANES, rows.first_row + first / RUNS * 8 >= rows.end_row)) return;
            auto turned = [&](int at) { return at < SQUARES ? transpose_8x8(square(at / RUNS, at % RUNS)) : 0; };
            uint4 run = exchange_runs(turned(first), turned(first + 1), turned(first + 2), turned(first + 3));
            int at = first + lane % 4, row = rows.first_row + at / RUNS * 8 + lane / 4, column = first_column + at % RUNS * 8;
            if (row < rows.end_row && column < width) *(uint4*)(out + (u64)row * width + column) = run;
        }
    }
};
