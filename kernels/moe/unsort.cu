// unsort: puts this rank's expert outputs in the order of the choices, with zeros for other ranks'.
//         Each row then has one rank that is not zero, so summing over ranks just moves it.
// Shapes: a thread has 8 columns; sorted and out [choices, HIDDEN] bf16.
// Needs:  HIDDEN % 8 == 0.
// Bound:  memory, 2 * choices * HIDDEN bytes written.
// Check:  groups of ranks equal one worker.
#include "moe/experts.cuh"

struct Args {
    const uint4* sorted;
    const Choice* choices;
    uint4* out;
    int num_choices;
};

KERNEL void __launch_bounds__(128) unsort(Args a) {
    u64 thread = (u64)blockIdx.x * blockDim.x + threadIdx.x, index = thread / (HIDDEN / 8);
    if (index >= a.num_choices) return;
    Choice choice = a.choices[index];
    u64 from = (u64)choice.row * (HIDDEN / 8) + thread % (HIDDEN / 8);
    a.out[thread] = choice.expert < 0 ? uint4{} : a.sorted[from];
}
