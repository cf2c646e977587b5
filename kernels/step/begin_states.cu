// begin_states: works out which recurrent states each row reads and writes, as SlotState does in crates/core.
// Shapes: a block for each row that the step may have; pages [slots, 2, state_pages].
// Needs:  begin_step before it; a launch that waits for that, as must the next kernel's.
// Bound:  launch latency.
// Check:  the conformance checks of the hybrid families.
#include "step/step.cuh"

SHARED struct StateSlot {
    int base;
    int has_written;  // whether its last row wrote a state, which is then the one to read
};

struct Args {
    Step* step;
    StateSlot* slots;
    int* pages;
    int state_pages;
};

KERNEL void __launch_bounds__(128) begin_states(Args a) {
    Step& step = *a.step;
    if (blockIdx.x >= step.num_rows) return;
    Row& row = step.rows()[blockIdx.x];
    StateSlot slot = a.slots[row.slot];
    int *read = a.pages + 2 * row.slot * a.state_pages, *write = read + a.state_pages;
    for (int i = threadIdx.x; i < a.state_pages; i += blockDim.x) {
        if (row.read_at) read[i] = step.at<int>(row.read_at)[i];
        else if (slot.has_written) read[i] = write[i];
        if (row.write_at) write[i] = step.at<int>(row.write_at)[i];
    }
    __syncthreads();
    if (threadIdx.x > 0) return;
    row.base = row.start == 0 || row.read_at ? row.start : slot.base;
    row.next_base = max(row.base, (row.start + row.committed) / PAGE_TOKENS * PAGE_TOKENS);
    a.slots[row.slot] = {row.next_base, row.next_base > row.base};
}
