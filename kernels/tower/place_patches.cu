// place_patches: adds its position's embedding to each patch, and works out its rotary angles for all layers.
// Shapes: a block a patch; states [patches, hidden] bf16; table [side, side, hidden] f32, which is stretched over
//         the tile, or else [2, side, hidden], the columns' embeddings and then the rows'.
//         turns [patches, 2, 2 * pairs] f32: cosines, then sines, each for one axis and then the other.
// Needs:  hidden % 8 == 0.
// Bound:  L2, up to 20 * patches * hidden bytes; once for each tile.
// Check:  the reference checks of the models that take images.
#include "tower/patches.cuh"

struct Args {
    bf16* states;
    const float* table;
    const float* inv_freq;
    float* turns;
    PatchGrid grid;
    int hidden, side, pairs;
    bool is_stretched, columns_first;
};

// The two entries of the table between which a patch lies on one axis.
struct Taps {
    int entries[2];
    float weights[2];

    DEVICE Taps(int index, int count, int side) {
        float at = (float)(index * (side - 1)) / max(count - 1, 1);
        entries[0] = at, entries[1] = min(entries[0] + 1, side - 1);
        weights[1] = at - entries[0], weights[0] = 1 - weights[1];
    }
};

KERNEL void __launch_bounds__(128) place_patches(Args a) {
    start_next_kernel();
    int row = a.grid.row(blockIdx.x), column = a.grid.column(blockIdx.x);
    Taps down(row, a.grid.rows, a.side), across(column, a.grid.columns, a.side);
    wait_for_inputs();

    for (int at = 8 * threadIdx.x; at < a.hidden; at += 8 * blockDim.x) {
        bf16* state = a.states + (u64)blockIdx.x * a.hidden + at;
        Eight x = load8(state);
        auto entry = [&](int index) { return load8(a.table + (u64)index * a.hidden + at); };
        if (a.is_stretched) {
            UNROLL for (int i = 0; i < 4; i++) {
                int index = down.entries[i / 2] * a.side + across.entries[i % 2];
                add(x, times(entry(index), down.weights[i / 2] * across.weights[i % 2]));
            }
        } else {
            add(x, entry(column));
            add(x, entry(a.side + row));
        }
        store8(state, x);
    }

    float* turns = a.turns + (u64)blockIdx.x * 4 * a.pairs;
    for (int i = threadIdx.x; i < 2 * a.pairs; i += blockDim.x) {
        int position = (i < a.pairs) == a.columns_first ? column : row;
        float sine, cosine;
        sincosf((float)position * a.inv_freq[i % a.pairs], &sine, &cosine);
        turns[i] = cosine;
        turns[2 * a.pairs + i] = sine;
    }
}
