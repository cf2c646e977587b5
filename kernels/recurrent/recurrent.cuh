// What the kernels of a recurrent layer share. They run in the order convolve, recur, gated_norm.
//
// A slot's state lies in pages of the pool, and is that of a page boundary: the row's `base`. What the tokens
// since then brought is pending, in rings by position. Only recur writes a state, and only gated_norm
// writes the rings, after the others have read them.
#pragma once
#include "step/step.cuh"

// A token's projections are its q, k and v, which are the convolution's channels, and then its gate.
constexpr int KEYS = KEY_HEADS * KEY_DIM;
constexpr int VALUES = HEADS * VALUE_DIM;
constexpr int CHANNELS = 2 * KEYS + VALUES;
constexpr int PROJECTED = CHANNELS + VALUES;
// A token's rates are each head's dt, and then with DELTA each head's beta.
constexpr int RATES = (1 + DELTA) * HEADS;

// A slab is the SLAB_COLUMNS of a head's state that one block of recur has.
constexpr int SLABS = VALUES / SLAB_COLUMNS;
// A state is cut by key head into STATE_LANES, as StateLanes in crates/core describes. A layer's part of a lane is
// those heads' matrices in float32, and then the convolution's last inputs of their channels.
constexpr u32 LANE_KEYS = KEYS / STATE_LANES, LANE_VALUES = VALUES / STATE_LANES, LANE_CHANNELS = CHANNELS / STATE_LANES;
constexpr u32 LANE_MATRIX_BYTES = LANE_VALUES * KEY_DIM * sizeof(float);

// A row may start LAG tokens past those that the row before committed.
constexpr int RING = PAGE_TOKENS + LAG;
constexpr int INPUT_RING = TAPS + LAG;

struct alignas(16) Pending {
    bf16 inputs[INPUT_RING][CHANNELS];
    bf16 k_and_v[RING][KEYS + VALUES];  // convolved
    float rates[RING][RATES];
};
static_assert(sizeof(Pending) == PENDING_BYTES);

// Where one layer's states are.
SHARED struct States {
    char* pool;  // its first lane
    const int* pages;  // [slots, 2, state_pages]: those to read, and those to write
    Pending* pending;  // [slots]
    u64 plane_stride;
    u32 planes, plane_bytes, cell_bytes, state_pages;
    u32 offset;  // of the layer, in a lane's bytes

    DEVICE char* at(const Row& row, bool to_write, u32 lane, u32 byte) const {
        u32 cell = (offset + byte) / cell_bytes, page = pages[(2 * row.slot + to_write) * state_pages + cell / planes];
        return pool + cell % planes * plane_stride + (u64)page * plane_bytes + lane * cell_bytes + (offset + byte) % cell_bytes;
    }

    // `byte` counts through the matrices of all heads.
    DEVICE char* matrices(const Row& row, bool to_write, u32 byte) const {
        return at(row, to_write, byte / LANE_MATRIX_BYTES, byte % LANE_MATRIX_BYTES);
    }

    // Of the state at a boundary, `tap` counting from its earliest input.
    DEVICE uint4* stored_input(const Row& row, bool to_write, int tap, u32 channel) const {
        u32 value = channel - 2 * KEYS;
        u32 lane = channel < 2 * KEYS ? channel % KEYS / LANE_KEYS : value / LANE_VALUES;
        u32 within = channel < 2 * KEYS ? channel / KEYS * LANE_KEYS + channel % LANE_KEYS : 2 * LANE_KEYS + value % LANE_VALUES;
        return (uint4*)at(row, to_write, lane, LANE_MATRIX_BYTES + (tap * LANE_CHANNELS + within) * sizeof(bf16));
    }

    // Eight of the convolution's inputs at a position that is in the row, or at most TAPS - 1 before it.
    DEVICE uint4 input(const Row& row, const bf16* projected, int position, int channel) const {
        if (position >= row.start) return *(const uint4*)(projected + (u64)row.token_at(position) * PROJECTED + channel);
        if (position >= row.base) return *(const uint4*)&pending[row.slot].inputs[position % INPUT_RING][channel];
        return position < 0 ? uint4{} : *stored_input(row, false, position - row.base + TAPS - 1, channel);
    }
};

DEVICE float silu(float x) { return x * sigmoid(x); }
