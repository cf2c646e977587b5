// attention: the same as attention_hopper.cu, on mma.sync and cp.async for sm_80 and later.
// Shapes: see attention_work.cuh; an item has up to 64 queries.
// Layout: four warps for each band hold two slices of keys or values; one loads while the other is read.
// Needs:  shared memory for two slices and, unless heads are wide, 128 parked outputs.
// Bound and check: as attention_hopper.cu.
#include "attention/attention.cuh"

constexpr int THREADS = 128 * BANDS;

// An item's slices, in the order of their use: a tile's keys, then its values.
struct Slices {
    const Args& a;
    Work work;  // in a bundle, it moves on to each sharer
    u32 buffers;
    int next = 2 * SLICES * work.first_tile;

    DEVICE u32 next_buffer() const { return buffers + next % 2 * SLICE_BYTES; }

    DEVICE void start_copy() {
        if (next >= 2 * SLICES * work.end_tile) {
            if (!work.take_sharer(a)) return;
            next = 2 * SLICES * work.first_tile;
        }
        int tile = next / (2 * SLICES), page = work.page(a, tile * TILE_PAGES + threadIdx.x % TILE_PAGES);
        _Pragma("unroll 2") for (int p = 0; p < TILE_PAGES; p++) {
            const char* block = a.block(__shfl_sync(ALL_LANES, page, p), work.head, next / SLICES % 2);
            UNROLL for (u32 pass = 0; pass < SLICE_PAGE_BYTES; pass += THREADS * 16) {
                u32 at = pass + threadIdx.x * 16;
                u32 group = at / SLICE_GROUP_BYTES * SLICES + next % SLICES;
                u32 in_block = group * SLICE_GROUP_BYTES + at % SLICE_GROUP_BYTES;
                start_chunk_copy(next_buffer() + p * SLICE_PAGE_BYTES + at, block + in_block);
            }
        }
    }

    // Waits for the slice that is loading, and starts the next in place of the one that was read.
    DEVICE u32 take() {
        wait_for_chunk_copies();
        __syncthreads();
        u32 loaded = next_buffer();
        next++;
        start_copy();
        return loaded;
    }
};

DEVICE void multiply_keys(Scores& s, const Queries& q, u32 keys) {
    u32 lane = threadIdx.x % 32, b[4];
    UNROLL for (int j = 0; j < SLICE_DIM / 32; j++) {
        UNROLL for (int n = 0; n < TILE_KEYS / 8; n++) {
            load_matrices<false>(b, keys + chunk_offset(lane % 8, 4 * j + lane / 8) + n * SLICE_GROUP_BYTES);
            mma(s + 4 * n, q[2 * j], b[0], b[1]);
            mma(s + 4 * n, q[2 * j + 1], b[2], b[3]);
        }
    }
}

// Adds to as many of a slice's dimensions as `o` has, from those at `values`.
template <int FLOATS>
DEVICE void multiply_values(float (&o)[FLOATS], const Weights& p, u32 values) {
    u32 lane = threadIdx.x % 32, b[4];
    UNROLL for (int j = 0; j < TILE_PAGES; j++) {
        UNROLL for (int n = 0; n < FLOATS / 8; n++) {
            u32 chunk = chunk_offset(lane % 16, 2 * n + lane / 16, SLICE_GROUP_BYTES);
            load_matrices<true>(b, values + chunk + j * SLICE_PAGE_BYTES);
            mma(o + 8 * n, p[j], b[0], b[1]);
            mma(o + 8 * n + 4, p[j], b[2], b[3]);
        }
    }
}

DEVICE void read_narrow_item(const Args& a, const Work& work, Slices& slices, int first_query, float* parked) {
    Queries q;
    load_queries(a, work, first_query, 0, q);
    attend<THREADS>(a, work, first_query, parked, [&](Softmax& softmax, Outputs& o, int first_tile, int end_tile) {
        ROLLED for (int tile = first_tile; tile < end_tile; tile++) {
            Scores s = {};
            Weights p;
            float shrink[2];
            multiply_keys(s, q, slices.take());
            softmax.weigh(a, s, tile, shrink);
            shrink_outputs(o, shrink);
            round_weights(s, p);
            multiply_values(o, p, slices.take());
        }
    });
}

// There are no registers to keep the queries in, so each tile loads them again.
DEVICE void read_wide_item(const Args& a, const Work& work, Slices& slices, int first_query) {
    attend<THREADS>(a, work, first_query, nullptr, [&](Softmax& softmax, Outputs& o, int first_tile, int end_tile) {
        Fold segment[2];
        softmax.add_to(segment);
        ROLLED for (int tile = first_tile; tile < end_tile; tile++) {
            Scores s = {};
            Weights p;
            ROLLED for (int slice = 0; slice < SLICES; slice++) {
                u32 keys = slices.take();
                Queries q;
                load_queries(a, work, first_query, slice, q);
                multiply_keys(s, q, keys);
            }
            softmax.weigh_alone(a, s, tile, segment);
            round_weights(s, p);
            UNROLL for (int slice = 0; slice < SLICES; slice++) {
                u32 values = slices.take();
                UNROLL for (int atom = 0; atom < SLICE_ATOMS; atom++) {
                    AtomOutputs sums = {};
                    multiply_values(sums, p, values + chunk_offset(0, (atom + band()) * ATOM_DIM / 8));
                    join_atom(o, slice * SLICE_ATOMS + atom, segment, sums);
                }
            }
        }
        softmax.adopt(segment);
    });
}

KERNEL void __launch_bounds__(THREADS) attention(const __grid_constant__ Args a) {
    extern __shared__ float4 memory[];
    int first_query = threadIdx.x % 128 / 32 * 16;
    wait_for_inputs();

    Work work;
    for (int round = 0; work.take(a, round); round++) {
        Slices slices{a, work, shared_address(memory)};
        slices.start_copy();
        if constexpr (WIDE) read_wide_item(a, work, slices, first_query);
        else read_narrow_item(a, work, slices, first_query, (float*)memory + 2 * SLICE_BYTES / 4);
    }
}
