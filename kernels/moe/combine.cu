// combine: adds each token's expert outputs, weighted, in top-k order; and zeroes the counts for the
//          next layer.
// Shapes: a thread has 8 columns; outputs [rows, HIDDEN] and out [tokens, HIDDEN] bf16. With
//         `in_choice_order`, row i of outputs is that of choice i, as the ranks' exchange leaves it.
// Needs:  HIDDEN % 8 == 0.
// Bound:  memory, 2 * tokens * (TOP_K + 1) * HIDDEN bytes.
// Check:  the reference checks of the expert families; groups of ranks equal one worker.
#include "moe/experts.cuh"

struct Args {
    const bf16* outputs;
    const Choice* choices;
    bf16* out;
    int* counts;
    int tokens;
    bool in_choice_order;
};

KERNEL void __launch_bounds__(128) combine(Args a) {
    start_next_kernel();
    u32 thread = blockIdx.x * blockDim.x + threadIdx.x;
    int t = thread / (HIDDEN / 8), column = thread % (HIDDEN / 8) * 8;
    // The choices were final before the first matmul let the second start.
    Choice choices[TOP_K];
    UNROLL for (int k = 0; k < TOP_K; k++) {
        const Choice& choice = a.choices[min(t, a.tokens - 1) * TOP_K + k];
        choices[k] = {__ldcg(&choice.expert), __ldcg(&choice.row), __ldcg(&choice.weight)};
    }
    wait_for_inputs();
    for (int i = threadIdx.x; blockIdx.x == 0 && i < EXPERTS; i += blockDim.x) a.counts[i] = 0;
    if (t >= a.tokens) return;

    uint4 outputs[TOP_K];
    UNROLL for (int k = 0; k < TOP_K; k++) {
        u64 row = a.in_choice_order ? t * TOP_K + k : choices[k].row;
        bool made = a.in_choice_order || choices[k].expert >= 0;
        outputs[k] = made ? *(const uint4*)(a.outputs + row * HIDDEN + column) : uint4{};
    }
    Eight sum = {};
    UNROLL for (int k = 0; k < TOP_K; k++) {
        Eight y = widen(outputs[k]);
        UNROLL for (int i = 0; i < 8; i++) sum.v[i] = fmaf(choices[k].weight, y.v[i], sum.v[i]);
    }
    store8(a.out + (u64)t * HIDDEN + column, sum);
}
