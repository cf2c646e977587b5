// fork_kv: lays out each side branch of a tree as the end of a plain sequence, for one layer.
//          A query's bits depend on where its keys lie, so a mask over the tree would not do.
// Shapes: the step's ForkPage i becomes page `first_page + i` of `pool`; a block takes one KV head
//         of a page at a time.
// Needs:  this layer's rope_append before it, and its attention after.
// Bound:  launch latency; memory, two pages for each one made.
// Check:  the conformance checks of trees.
#include "kv.cuh"

struct Args {
    Step* step;
    const int* page_tables;
    char* pool;
    int table_pages;
    int first_page;
};

KERNEL void __launch_bounds__(2 * PAGE_TOKENS * CHUNKS) fork_kv(Args a) {
    start_next_kernel();
    int chunk = threadIdx.x % CHUNKS, token = threadIdx.x / CHUNKS % PAGE_TOKENS;
    bool values = threadIdx.x / CHUNKS / PAGE_TOKENS;
    wait_for_inputs();

    for (int unit = blockIdx.x; unit < a.step->num_forks * KV_HEADS; unit += gridDim.x) {
        const ForkPage& fork = a.step->forks()[unit / KV_HEADS];
        int head = unit % KV_HEADS, from = fork.from[token];
        StoredChunk contents = {};
        if (from >= 0) {
            int page = a.page_tables[(u64)fork.slot * a.table_pages + from / PAGE_TOKENS];
            contents = stored(a.pool, page, head, values, from % PAGE_TOKENS, chunk);
        }
        stored(a.pool, a.first_page + unit / KV_HEADS, head, values, token, chunk) = contents;
    }
}
