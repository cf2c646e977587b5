// attention_fold: folds the parts of split items after attention has ended, where `folds_apart` says so.
//         A long chunk's item has megabytes of partials, which one block would be slow to read.
// Shapes: see attention_work.cuh. The step lists each split item in runs of a few queries.
// Layout: a block is one team, and takes one run for one KV head at a time.
// Bound:  L2 or memory, the bytes of the partials.
// Check:  bit-equal to the fold within attention.
#include "attention/attention_parts.cuh"

KERNEL void __launch_bounds__(TEAM_THREADS) attention_fold(const __grid_constant__ Args a) {
    start_next_kernel();
    const ItemList list = a.step->item_lists[a.list];
    ROLLED for (int unit = blockIdx.x; unit < list.folds * KV_HEADS; unit += gridDim.x) {
        Work work;
        work.head = unit % KV_HEADS;
        work.load(a, list.first_fold + unit / KV_HEADS);
        wait_for_inputs();
        ROLLED for (int index = threadIdx.x / QUERY_THREADS; index < work.item.queries; index += TEAM_FOLDS) {
            finish_query(a, work, index, work.query(a, index));
        }
    }
    if (blockIdx.x == 0) wait_for_inputs();
}
