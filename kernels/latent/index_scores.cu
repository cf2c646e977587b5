// index_scores: gives each key that a token sees the indexer's score, if there are more of them than TOP_K.
// Shapes: see index_work.cuh.
// Layout: a warp keeps one token's queries in registers, and takes its share of the pages one at a time. A lane
//         reads 8 neighbouring dimensions, which is the same shuffle for both operands.
// Needs:  INDEX_HEADS % 8 == 0; INDEX_DIM % 32 == 0; INDEX_HEADS * INDEX_DIM <= 8,192.
// Bound:  decode by memory, 2 * INDEX_DIM bytes a key; prefill by the tensor cores,
//         2 * INDEX_HEADS * INDEX_DIM operations for each token and key.
// Check:  the checks of the indexer; the order of a score's sums is fixed by the sizes alone.
#include "latent/index_work.cuh"

constexpr int STEPS = INDEX_DIM / 32, HEAD_TILES = INDEX_HEADS / 8;

// A lane's part of 8 rows.
struct Rows {
    uint4 steps[STEPS];

    DEVICE void load(const bf16* first_row) {
        const uint4* from = (const uint4*)(first_row + threadIdx.x % 32 / 4 * INDEX_DIM) + threadIdx.x % 4;
        UNROLL for (int step = 0; step < STEPS; step++) steps[step] = from[4 * step];
    }
};

struct Keys {
    Rows halves[2];

    DEVICE Keys(const Args& a, int page) {
        UNROLL for (int h = 0; h < 2; h++) halves[h].load((const bf16*)(a.pool + page * a.page_stride) + 8 * h * INDEX_DIM);
    }
};

KERNEL void __launch_bounds__(128, 2) index_scores(const __grid_constant__ Args a) {
    start_next_kernel();
    // Neighbouring warps have neighbouring tokens, which in a prefill read the same pages.
    int warp = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32, share = warp / a.tokens;
    Chooser chooser(a, warp % a.tokens);
    int last = (chooser.keys - 1) / PAGE_TOKENS;
    wait_for_inputs();
    if (chooser.keys <= TOP_K || share >= a.shares || share > last) return;

    Rows queries[HEAD_TILES];
    float2 weights[HEAD_TILES];
    UNROLL for (int i = 0; i < HEAD_TILES; i++) {
        queries[i].load(a.queries + ((u64)chooser.token * INDEX_HEADS + 8 * i) * INDEX_DIM);
        weights[i] = ((const float2*)(a.weights + (u64)chooser.token * a.weights_stride))[4 * i + lane % 4];
    }
    Keys next(a, chooser.table[share]);
    int next_page = chooser.table[min(share + a.shares, last)];
    for (int index = share; index <= last; index += a.shares) {
        Keys keys = next;
        next = Keys(a, next_page);
        next_page = chooser.table[min(index + 2 * a.shares, last)];
        float score[2] = {};
        UNROLL for (int i = 0; i < HEAD_TILES; i++) {
            float sums[4] = {};
            UNROLL for (int step = 0; step < STEPS; step++) {
                uint4 upper = keys.halves[0].steps[step], lower = keys.halves[1].steps[step], q = queries[i].steps[step];
                mma(sums, {upper.x, lower.x, upper.y, lower.y}, q.x, q.y);
                mma(sums, {upper.z, lower.z, upper.w, lower.w}, q.z, q.w);
            }
            UNROLL for (int j = 0; j < 4; j++) score[j / 2] = fmaf(fmaxf(sums[j], 0), j % 2 ? weights[i].y : weights[i].x, score[j / 2]);
        }
        UNROLL for (int h = 0; h < 2; h++) score[h] = sum_lanes<4>(score[h]);
        if (lane % 4 < 2) chooser.scores[index * PAGE_TOKENS + lane / 4 + lane % 2 * 8] = lane % 2 ? score[1] : score[0];
    }
}
