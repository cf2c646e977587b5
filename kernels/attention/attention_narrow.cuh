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

// The assembler would move the search for peaks down to where they are first used. This uses them, and never stores.
DEVICE void finish_peaks(const Softmax& softmax) {
    __shared__ volatile float never;
    float total = softmax.total[0] + softmax.total[1];
    if (total < 0) never = total;
}

// A tile's peaks are found while the tensor cores apply the weights of the tile before, and the other
// warpgroup keeps them busy during the rest of its softmax.
DEVICE void run_segment(const Args& a, Reader& reader, bool is_alone, const Queries& q, Softmax& softmax, Outputs& o,
                        int first_tile, int end_tile) {
    Scores s;
    Weights p;
    float shrink[2];
    u32 keys_empty, values_empty;

    start_scores(s, q, reader.take(keys_empty));
    wgmma_wait<0>();
    pin(s);
    reader.give_back(keys_empty, is_alone);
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
        reader.give_back(keys_empty, is_alone);
        softmax.raise_peaks(a, s, tile, shrink);
        finish_peaks(softmax);
        // The loop in `take` keeps the assembler from moving the wait below any higher.
        u32 used_values = values_empty;
        values = reader.take(values_empty);
        wgmma_wait<0>();
        pin(o);
        reader.give_back(used_values, is_alone);
        // These three fill each other's gaps.
        softmax.exponentiate(a, s);
        shrink_outputs(o, shrink);
        round_weights(s, p);
    }

    pin(o);
    start_outputs(o, p, values);
    wgmma_wait<0>();
    pin(o);
    reader.give_back(values_empty, is_alone);
}

// One warpgroup reads an item of up to 64 queries alone, while the other ends the item before or opens the next.
DEVICE void read_item(const Args& a, const Work& work, Reader& reader, int warp, int round, float* beside_ring) {
    int first_query = taking_turns(warp, round) * 16, tiles_left = tiles_of(work);
    bool is_alone = work.item.queries <= 64;
    if (is_alone && first_query >= 64) return reader.pass(work, round);
    wait_for_inputs();
    Queries q;
    load_queries(a, work, first_query, 0, q);
    reader.catch_up();
    if (is_alone && !tiles_left) reader.finish_alone(round);
    attend<READERS>(a, work, first_query, beside_ring, [&](Softmax& softmax, Outputs& o, int first, int end) {
        run_segment(a, reader, is_alone, q, softmax, o, first, end);
        tiles_left -= end - first;
        if (is_alone && !tiles_left) reader.finish_alone(round);
    });
}
