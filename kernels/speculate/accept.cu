// accept: follows the sampler's picks down each tree, and leaves the slot as if the accepted tokens
//         had been fed one by one: its length, pending token and counts, and its keys and values.
// Shapes: a block for each row and each of the `layers`, which have one shape; pool [plane][pages].
//         One layer is enough where every tree is a chain, since nothing then has to move.
// Needs:  a pick for every node.
// Bound:  launch latency.
// Check:  the conformance checks of trees.
#include "attention/kv.cuh"
#include "sample/sampling.cuh"

SHARED struct Layer {
    int group, plane, offset;
};

struct Args {
    Step* step;
    const u32* picks;
    const Sampling* sampling;
    u32* counts;
    Slot* slots;
    const int* page_tables;
    const Layer* layers;
    char* pool;
    u64 page_stride;
    int num_slots, table_pages, num_layers, pages, vocab;
    bool updates_slots;  // in one of a step's launches
};

KERNEL void __launch_bounds__(TREE_NODES_MAX) accept(Args a) {
    __shared__ int chosen_by[TREE_NODES_MAX], path[TREE_DEPTH_MAX], length;
    Step& step = *a.step;
    Row row = step.rows()[blockIdx.x / a.num_layers];
    Layer layer = a.layers[blockIdx.x % a.num_layers];
    bool updates_slot = a.updates_slots && blockIdx.x % a.num_layers == 0;
    if (!row.nodes_at) return;

    const u32* picks = a.picks + row.first_token;
    if (threadIdx.x < row.tokens) {
        int parent = step.nodes(row)[threadIdx.x].parent;
        chosen_by[threadIdx.x] = step.tokens()[row.first_token + threadIdx.x].id == picks[parent] ? parent : -1;
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        int nodes = 1;
        path[0] = 0;
        for (int node = 1; node < row.tokens; node++) {
            if (chosen_by[node] == path[nodes - 1]) path[nodes++] = node;
        }
        length = nodes;
    }
    __syncthreads();

    if (updates_slot && threadIdx.x == 0) a.slots[row.slot] = {row.start + length, (int)picks[path[length - 1]]};
    if (updates_slot && threadIdx.x < length && a.sampling[row.slot].settings.has_penalties()) {
        atomicAdd(a.counts + (u64)row.slot * a.vocab + picks[path[threadIdx.x]], 1);
    }

    // A node only moves back, and a thread has the same chunk of every token, so none is lost.
    const int* table = a.page_tables + ((u64)layer.group * a.num_slots + row.slot) * a.table_pages;
    for (int i = threadIdx.x; i < KV_HEADS * 2 * CHUNKS; i += blockDim.x) {
        auto at = [&](int position) -> StoredChunk& {
            char* page = a.pool + ((u64)layer.plane * a.pages + table[position / PAGE_TOKENS]) * a.page_stride + layer.offset;
            return stored(page, i / CHUNKS / 2, i / CHUNKS % 2, position % PAGE_TOKENS, i % CHUNKS);
        };
        for (int depth = 1; depth < length; depth++) {
            if (path[depth] != depth) at(row.start + depth) = at(row.start + path[depth]);
        }
    }
}
