// A row of WIDTH values in the registers of ROW_THREADS threads, and its layer norm or RMS norm. A block
// has BLOCK_ROWS rows, and more than one only if a warp holds a row.
#pragma once
#include "common/norm.cuh"

constexpr int ROW_CHUNKS = (WIDTH / 8 + ROW_THREADS - 1) / ROW_THREADS;

SHARED struct RowNorm {
    Optional<const float> gain;  // without it, the row passes unchanged
    Optional<const float> bias;  // only a layer norm has one
    float epsilon;
};

DEVICE int own_row() { return blockIdx.x * BLOCK_ROWS + threadIdx.x / ROW_THREADS; }

struct Row {
    Eight chunks[ROW_CHUNKS] = {};

    // Calls `use(chunk, column)` for this thread's chunks.
    template <typename Use>
    DEVICE void each(Use use) {
        UNROLL for (int i = 0; i < ROW_CHUNKS; i++) {
            int column = 8 * (i * ROW_THREADS + threadIdx.x % ROW_THREADS);
            if (8 * (i + 1) * ROW_THREADS <= WIDTH || column < WIDTH) use(chunks[i], column);
        }
    }

    DEVICE void load(const bf16* from) {
        each([&](Eight& x, int column) { x = load8(from + column); });
    }

    template <typename Value>
    DEVICE void add_from(const Value* values) {
        each([&](Eight& x, int column) { add(x, load8(values + column)); });
    }

    DEVICE void store(bf16* to) {
        each([&](Eight& x, int column) { store8(to + column, x); });
    }

    // Of what each of the row's threads brings.
    DEVICE static float mean(float part) {
        if constexpr (ROW_THREADS == 32) {
            return sum_lanes<32>(part) * (1.0f / WIDTH);
        } else {
            __shared__ float warp_sums[ROW_THREADS / 32];
            __syncthreads();
            return sum_block<ROW_THREADS>(part, warp_sums) * (1.0f / WIDTH);
        }
    }

    DEVICE void normalize(const RowNorm& norm) {
        if (!norm.gain) return;
        if (norm.bias) {
            float sum = 0;
            each([&](Eight& x, int) { UNROLL for (int i = 0; i < 8; i++) sum += x.v[i]; });
            float centre = mean(sum);
            each([&](Eight& x, int) { UNROLL for (int i = 0; i < 8; i++) x.v[i] -= centre; });
        }
        float squares = 0;
        each([&](Eight& x, int) { squares = add_squares(squares, x); });
        float inverse_rms = rsqrtf(mean(squares) + norm.epsilon);
        each([&](Eight& x, int column) { x = normed(x, inverse_rms, load8(norm.gain + column)); });
        if (norm.bias) add_from(norm.bias);
    }
};
