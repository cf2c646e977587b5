// embed: starts each token's residual stream, and works out its place and rotary angles once for
//        all layers.
// Shapes: a block a token; table [vocab, HIDDEN] and residual [tokens, HIDDEN] bf16;
//         turns [tokens, HEAD_DIM] f32, cosines then sines.
// Needs:  HIDDEN % 8 == 0. Blocks past the step's tokens are padding: zeros, and no page.
// Bound:  memory, 4 * tokens * HIDDEN bytes.
// Check:  every conformance check goes through it.
#include "step.cuh"

struct Args {
    Step* step;
    const int* page_tables;
    const bf16* table;
    const float* inv_freq;
    bf16* residual;
    Place* places;
    float* turns;
    int table_pages;
    float magnitude;
    float scale;
};

KERNEL void embed(Args a) {
    start_next_kernel();
    Step& step = *a.step;
    int t = blockIdx.x;
    uint4* residual = (uint4*)(a.residual + (u64)t * HIDDEN);
    if (t >= step.num_tokens) {
        for (int i = threadIdx.x; i < HIDDEN / 8; i += blockDim.x) residual[i] = uint4{};
        if (threadIdx.x == 0) a.places[t] = {0, -1};
        return;
    }

    Token token = step.tokens()[t];
    Row row = step.rows()[token.row];
    for (int i = threadIdx.x; i < HIDDEN / 8; i += blockDim.x) {
        Eight embedding = load8(a.table + (u64)token.id * HIDDEN + 8 * i);
        UNROLL for (int j = 0; j < 8; j++) embedding.v[j] *= a.scale;
        residual[i] = narrow(embedding);
    }

    int index = t - row.first_token, written_at = row.start + index;
    int position = row.nodes_at ? row.start + step.nodes(row)[index].depth : written_at;
    float* turns = a.turns + (u64)t * HEAD_DIM;
    for (int i = threadIdx.x; i < HEAD_DIM / 2; i += blockDim.x) {
        float sine, cosine;
        sincosf((float)position * a.inv_freq[i], &sine, &cosine);
        turns[i] = cosine * a.magnitude;
        turns[HEAD_DIM / 2 + i] = sine * a.magnitude;
    }
    if (threadIdx.x == 0) {
        int page = a.page_tables[(u64)row.slot * a.table_pages + written_at / PAGE_TOKENS];
        bool last = index == row.tokens - 1;
        bool page_is_new = written_at - written_at % PAGE_TOKENS >= row.start;
        a.places[t] = {position, page, last && page_is_new, written_at % PAGE_TOKENS};
    }
}
