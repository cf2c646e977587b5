// fork_kv: lays out each side branch of a tree as the end of a plain sequence, for one layer.
//          A query's bits depend on where its keys lie, so a mask over the tree would not do.
// Shapes: the step's ForkPage i becomes page `first_page + i` of `pool`; a block takes one KV head
//         of a page at a time.
// Needs:  this layer's rope_append before it, and its attention after.
// Bound:  launch latency; memory, two pages for each one made.
// Check:  the conformance checks of trees.
#include "attention/kv.cuh"

struct Args {
    Step* step;
    const int* page_tables;
    char* pool;
    u64 page_stride;
    int table_pages;
    int first_page;
};

constexpr int THREADS = 32 * PAGE_TOKENS;

KERNEL void __launch_bounds__(THREADS) fork_kv(Args a) {
    start_next_kernel();
    wait_for_inputs();
    for (int unit = blockIdx.x; unit < a.step->num_forks * KV_HEADS; unit += gridDim.x) {
        const ForkPage& fork = a.step->forks()[unit / KV_HEADS];
        int head = unit % KV_HEADS;
        char* to = a.pool + (a.first_page + unit / KV_HEADS) * a.page_stride;
        for (int i = threadIdx.x; i < 2 * PAGE_TOKENS * CHUNKS; i += THREADS) {
            int chunk = i % CHUNKS, token = i / CHUNKS % PAGE_TOKENS, from = fork.from[token];
            bool values = i / CHUNKS / PAGE_TOKENS;
            StoredChunk contents = {};
            if (from >= 0) {
                int page = a.page_tables[(u64)fork.slot * a.table_pages + from / PAGE_TOKENS];
                contents = stored(a.pool + page * a.page_stride, head, values, from % PAGE_TOKENS, chunk);
            }
            stored(to, head, values, token, chunk) = contents;
        }
    }
}
