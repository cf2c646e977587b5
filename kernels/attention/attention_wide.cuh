// A Hopper warpgroup's products for heads of 256 and 512 dimensions. Its outputs take half of its
// registers, so its queries are in the shared memory beside the ring. It does one thing at a time, and
// the other warpgroup keeps the tensor cores busy meanwhile.
#pragma once
#include "attention/attention_decode.cuh"

// Waits for the warps that share 64 queries.
DEVICE void sync_sharers() {
    if constexpr (BANDS > 1) sync_first(READERS);
    else sync_team();
}

DEVICE void multiply_keys(Scores& s, u64 queries, Reader& reader) {
    constexpr int STEPS = SLICE_DIM / 16;
    u32 empty[SLICES];
    UNROLL for (int slice = 0; slice < SLICES; slice++) {
        u64 keys = reader.take(empty[slice]);
        wgmma_begin();
        UNROLL for (int j = 0; j < STEPS; j++) {
            u64 query_columns = operand_offset(queries, columns_offset(slice * STEPS + j));
            wgmma(s, query_columns, operand_offset(keys, columns_offset(j)), slice + j > 0);
        }
        wgmma_commit();
        if (slice == 0) continue;
        wgmma_wait<1>();
        reader.give_back(empty[slice - 1]);
    }
    wgmma_wait<0>();
    pin(s);
    reader.give_back(empty[SLICES - 1]);
}

// Sums a tile's values one atom at a time, since there are no registers for more, and joins each to `o`.
DEVICE void multiply_values(Outputs& o, const Weights& p, const Fold (&segment)[2], Reader& reader, int band) {
    UNROLL for (int slice = 0; slice < SLICES; slice++) {
        u32 empty;
        u64 values = operand_offset(reader.take(empty), band * ATOM_BYTES);
        UNROLL for (int atom = 0; atom < SLICE_ATOMS; atom++) {
            AtomOutputs sums;
            wgmma_begin();
            UNROLL for (int j = 0; j < TILE_PAGES; j++) {
                wgmma<1>(sums, p[j], operand_offset(values, j * SLICE_PAGE_BYTES + atom * ATOM_BYTES), j > 0);
            }
            wgmma_commit();
            wgmma_wait<0>();
            pin(sums);
            if (atom == SLICE_ATOMS - 1) reader.give_back(empty);
            join_atom(o, slice * SLICE_ATOMS + atom, segment, sums);
            pin(o);
        }
    }
}

DEVICE void read_item(const Args& a, const Work& work, Reader& reader, int warp, int round, float* beside_ring) {
    constexpr int WARPGROUP_BYTES = 64 * BAND_DIM * 2;
    int warpgroup = warp / 4, first_query = taking_turns(warp, round) * 16;
    first_query %= 128 / BANDS;
    reader.catch_up();
    if (first_query / 64 * 64 >= work.item.queries) return reader.skip(work);

    u32 queries = shared_address(beside_ring) + warpgroup / BANDS * WARPGROUP_BYTES;
    sync_sharers();
    copy_queries<128 * BANDS>(a, work, first_query / 64 * 64, queries);
    publish_shared();
    sync_sharers();
    attend<READERS>(a, work, first_query, nullptr, [&](Softmax& softmax, Outputs& o, int first_tile, int end_tile) {
        Fold segment[2];
        softmax.add_to(segment);
        ROLLED for (int tile = first_tile; tile < end_tile; tile++) {
            Scores s;
            Weights p;
            // The shuffle keeps the compiler from holding the operand of every product in registers.
            multiply_keys(s, operand(__shfl_sync(ALL_LANES, queries, 0), TOKEN_GROUP_BYTES), reader);
            softmax.weigh_alone(a, s, tile, segment);
            round_weights(s, p);
            multiply_values(o, p, segment, reader, warpgroup % BANDS);
        }
        softmax.adopt(segment);
    });
    // The next item may be a decode, which overwrites its warpgroup's half of the queries.
    if (BANDS > 1) sync_sharers();
}
