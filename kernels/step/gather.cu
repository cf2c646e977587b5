// gather: fetches the state of each of a drafter's tokens, or the token of each row of logits.
// Shapes: a block a row of out; from and out [rows, width] bf16. The step lists the rows to fetch.
// Needs:  width % 8 == 0. Blocks past the step's list are padding, and write zeros.
// Bound:  memory, 4 * tokens * width bytes; latency for small batches.
// Check:  the reference checks, and the conformance check of draft logits.
#include "step/step.cuh"

struct Args {
    Step* step;
    const uint4* from;
    uint4* out;
    int width;
    bool for_logits;
};

KERNEL void gather(Args a) {
    start_next_kernel();
    int token = blockIdx.x, chunks = a.width / 8;
    const int* rows = a.for_logits ? a.step->logit_tokens() : a.step->states();
    int row = token < (a.for_logits ? a.step->num_logits : a.step->num_tokens) ? rows[token] : -1;
    wait_for_inputs();
    for (int i = threadIdx.x; i < chunks; i += blockDim.x) {
        a.out[(u64)token * chunks + i] = row < 0 ? uint4{} : a.from[(u64)row * chunks + i];
    }
}
