// embed: starts each token's residual stream, and works out its places and rotary angles once for
//        all layers.
// Shapes: a block a token; table [vocab, HIDDEN] and residual [tokens, HIDDEN] bf16; places
//         [groups, places_stride]; turns [tokens, 2, pairs] f32, cosines then sines, where the pairs
//         of all the model's kinds of RoPE lie side by side. An image's placeholder takes its row of
//         `features` in place of the table's.
// Needs:  HIDDEN % 8 == 0. Blocks past the step's tokens are padding: zeros, and no page.
// Bound:  memory, 4 * tokens * HIDDEN bytes.
// Check:  every conformance check goes through it.
#include "step/step.cuh"

SHARED struct RotaryPair {
    float inv_freq, magnitude;
    int axis;  // which of a token's time, row and column turns it
};

struct Args {
    Step* step;
    const int* page_tables;  // [groups, slots, table_pages]
    const bf16* table;
    Optional<const bf16> features;
    const RotaryPair* rotary;
    bf16* residual;
    Place* places;
    float* turns;
    int groups, slots, table_pages, places_stride, pairs, feature_stride;
    float scale;
};

KERNEL void embed(Args a) {
    start_next_kernel();
    Step& step = *a.step;
    int t = blockIdx.x;
    uint4* residual = (uint4*)(a.residual + (u64)t * HIDDEN);
    if (t >= step.num_tokens) {
        for (int i = threadIdx.x; i < HIDDEN / 8; i += blockDim.x) residual[i] = uint4{};
        for (int g = threadIdx.x; g < a.groups; g += blockDim.x) a.places[g * a.places_stride + t] = {0, -1};
        return;
    }

    Token token = step.tokens()[t];
    Row row = step.rows()[token.row];
    ImageToken image = step.image_token(t);
    bool is_placeholder = image.feature_row >= 0;
    const bf16* from = is_placeholder ? a.features + (u64)image.feature_row * a.feature_stride : a.table + (u64)token.id * HIDDEN;
    for (int i = threadIdx.x; i < HIDDEN / 8; i += blockDim.x) {
        residual[i] = narrow(times(load8(from + 8 * i), is_placeholder ? 1 : a.scale));
    }

    int index = t - row.first_token, written_at = row.start + index;
    int position = row.nodes_at ? row.start + step.nodes(row)[index].depth : written_at;
    float* turns = a.turns + (u64)t * 2 * a.pairs;
    for (int i = threadIdx.x; i < a.pairs; i += blockDim.x) {
        RotaryPair pair = a.rotary[i];
        float sine, cosine;
        int lag = pair.axis == 0 ? image.lags[0] : pair.axis == 1 ? image.lags[1] : image.lags[2];
        sincosf((float)(position - lag) * pair.inv_freq, &sine, &cosine);
        turns[i] = cosine * pair.magnitude;
        turns[a.pairs + i] = sine * pair.magnitude;
    }
    for (int g = threadIdx.x; g < a.groups; g += blockDim.x) {
        int page = a.page_tables[((u64)g * a.slots + row.slot) * a.table_pages + written_at / PAGE_TOKENS];
        bool last = index == row.tokens - 1;
        bool page_is_new = written_at - written_at % PAGE_TOKENS >= row.start;
        a.places[g * a.places_stride + t] = {position, page, last && page_is_new, written_at % PAGE_TOKENS};
    }
}
