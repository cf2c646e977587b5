// begin_step: applies a step's rows to the slots, and fills in what the host could not know.
// Shapes: one block; page_tables [slots, table_pages].
// Needs:  distinct slots; a launch that waits for the step before, as must the next kernel's.
// Bound:  launch latency.
// Check:  every conformance check goes through it.
#include "step.cuh"

struct Args {
    Step* step;
    Slot* slots;
    int* page_tables;
    int table_pages;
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
    for (int r = threadIdx.x / 32; r < step.num_rows; r += blockDim.x / 32) {
        const Row& row = rows[r];
        int* table = a.page_tables + (u64)row.slot * a.table_pages + row.first_new_page;
        const int* pages = step.at<int>(row.new_pages_at);
        for (int i = threadIdx.x % 32; i < row.new_pages; i += 32) table[i] = pages[i];
    }
    __syncthreads();
    for (int i = threadIdx.x; i < step.first_logit_item + step.num_logit_items; i += blockDim.x) {
        AttentionItem& item = step.items()[i];
        item.start = rows[item.start].start;
    }
}
