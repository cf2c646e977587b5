// A Hopper warpgroup's products for heads of up to 128 dimensions. Its queries are in registers, and
// the shared memory beside the ring holds parked outputs.
#pragma once
#include "attention/attention.cuh"
#include "attention/attention_ring.cuh"

DEVICE void start_scores(Scores& s, const Queries& q, u64 keys) {
    wgmma_begin();
    UNROLL for (int j = 0; j < PADDED_DIM / 16; j++) {
        wgmma<0>(s, q[j], operand_offset(keys, columns_offset(j)), j > 0);
    }
    wgmma_commit();
}

DEVICE void start_outputs(Outputs& o, const Weights& p, u64 values) {
    wgmma_begin();
    UNROLL for (int j = 0; j < TILE_KEYS / 16; j++) {
        wgmma<1>(o, p[j], operand_offset(values, j * BLOCK_BYTES), true);
    }
    wgmma_commit();
}

// A tile's softmax runs while the tensor cores apply the weights of the tile before.
DEVICE void run_segment(const Args& a, Reader& reader, const Queries& q, Softmax& softmax, Outputs& o,
                        int first_tile, int end_tile) {
    Scores s;
    Weights p;
    float shrink[2];
    u32 keys_empty, values_empty;

    start_scores(s, q, reader.take(keys_empty));
    wgmma_wait<0>();
    pin(s);
    reader.give_back(keys_empty);
    softmax.weigh(a, s, first_tile, shrink);
    shrink_outputs(o, shrink);
    round_weights(s, p);
    u64 values = reader.take(values_empty);

    ROLLED for (int tile = first_tile + 1; tile < end_tile; tile++) {
        u64 keys = reader.take(keys_empty);
        pin(o);
        start_scores(s, q, keys);
        start_outputs(o, p, values);
        wgmma_wait<1>();
        pin(s);
        reader.give_back(keys_empty);
        softmax.weigh(a, s, tile, shrink);
        pin(s);
        // The loop in `take` keeps the assembler from moving the wait below above the softmax.
        u32 used_values = values_empty;
        values = reader.take(values_empty);
        wgmma_wait<0>();
        pin(o);
        reader.give_back(used_values);
        shrink_outputs(o, shrink);
        round_weights(s, p);
    }

    pin(o);
    start_outputs(o, p, values);
    wgmma_wait<0>();
    pin(o);
    reader.give_back(values_empty);
}

DEVICE void read_item(const Args& a, const Work& work, Reader& reader, int warp, int round, float* beside_ring) {
    int first_query = taking_turns(warp, round) * 16;
    if (first_query / 64 * 64 >= work.item.queries) return reader.skip(work);
    wait_for_inputs();
    Queries q;
    load_queries(a, work, first_query, 0, q);
    attend<READERS>(a, work, first_query, beside_ring, [&](Softmax& softmax, Outputs& o, int first, int end) {
        run_segment(a, reader, q, softmax, o, first, end);
    });
}
