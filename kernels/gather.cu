// gather: fetches the state that goes with each of a drafter's tokens.
// Shapes: a block a token; from and out [rows, width] bf16. The step names a row for each token.
// Needs:  width % 8 == 0. Blocks past the step's tokens are padding, and write zeros.
// Bound:  memory, 4 * tokens * width bytes; latency for small batches.
// Check:  the conformance check of draft logits.
#include "step.cuh"

struct Args {
    Step* step;
    const uint4* from;
    uint4* out;
    int width;
};

KERNEL void gather(Args a) {
    start_next_kernel();
    int token = blockIdx.x, chunks = a.width / 8;
    int row = token < a.step->num_tokens ? a.step->states()[token] : -1;
    wait_for_inputs();
    for (int i = threadIdx.x; i < chunks; i += blockDim.x) {
        a.out[(u64)token * chunks + i] = row < 0 ? uint4{} : a.from[(u64)row * chunks + i];
    }
}
