// begin_step: applies a step's rows to the slots, and fills in what the host could not know.
// Shapes: one block; page_tables [groups, slots, table_pages].
// Needs:  distinct slots; a launch that waits for the step before, as must the next kernel's.
// Bound:  launch latency.
// Check:  every conformance check goes through it.
#include "step/step.cuh"

struct Args {
    Step* step;
    Slot* slots;
    int* page_tables;
};

KERNEL void __launch_bounds__(1024) begin_step(Args a) {
    Step& step = *a.step;
    Row* rows = step.rows();
    for (int r = threadIdx.x; r < step.num_rows; r += blockDim.x) {
        Row& row = rows[r];
        Slot& slot = a.slots[row.slot];
        if (row.start == FROM_SLOT) {
            row.start = slot.length;
            step.tokens()[row.first_token].id = slot.pending;
        }
        slot.length = row.start + row.tokens;
    }
    for (int run = threadIdx.x / 32; run < step.num_new_pages; run += blockDim.x / 32) {
        NewPages pages = step.new_pages()[run];
        for (int i = threadIdx.x % 32; i < pages.count; i += 32) {
            a.page_tables[pages.first_entry + i] = step.at<int>(pages.pages_at)[i];
        }
    }
    __syncthreads();
    for (int i = threadIdx.x; i < step.num_items; i += blockDim.x) {
        AttentionItem& item = step.items()[i];
        item.start = rows[item.start].start;
    }
}
