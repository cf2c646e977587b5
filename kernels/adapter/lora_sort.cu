// lora_sort: lists the tiles of the experts' rows, from the tiles of the tokens that chose them. Which rows share a
//            tile depends on timing, but no result depends on that.
// Shapes: one block; choices [tokens, top_k]; keys and sources [tokens * top_k].
// Layout: a warp takes 32 neighbouring rows at a time, and gathers those that have the same expert and adapter.
// Needs:  every expert on this rank; room for a tile for each row.
// Bound:  latency.
// Check:  the checks of adapters on the expert families.
#include "adapter/lora.cuh"
#include "moe/experts.cuh"

struct Args {
    LoraTiles* of_tokens;
    const Choice* choices;
    LoraTiles* tiles;
    int* keys;
    int* sources;  // the token of each row
    u32 experts, top_k, tile_rows;
};

KERNEL void __launch_bounds__(1024) lora_sort(Args a) {
    __shared__ int count;
    start_next_kernel();
    LoraTiles given = *a.of_tokens;
    if (threadIdx.x == 0) count = 0;
    wait_for_inputs();

    _Pragma("unroll 4") for (u32 i = threadIdx.x; i < given.count * a.tile_rows * a.top_k; i += blockDim.x) {
        const LoraTile& tile = a.of_tokens->list()[i / a.top_k / a.tile_rows];
        int index = i / a.top_k % a.tile_rows, token = tile.row(index);
        Choice choice = a.choices[token * a.top_k + i % a.top_k];
        if (index >= tile.count) continue;
        a.keys[choice.row] = (tile.slot + 1) * a.experts + choice.expert;
        a.sources[choice.row] = token;
    }
    __syncthreads();

    int lane = threadIdx.x % 32, rows = given.rows * a.top_k;
    for (int row = threadIdx.x; row - lane < rows; row += blockDim.x) {
        int key = row < rows ? a.keys[row] : -1, first = 0;
        u32 peers = __match_any_sync(ALL_LANES, key), place = __popc(peers & ((1u << lane) - 1)), size = __popc(peers);
        if (key >= 0 && place == 0) first = atomicAdd(&count, (size - 1) / a.tile_rows + 1);
        first = __shfl_sync(ALL_LANES, first, __ffs(peers) - 1);
        if (key < 0) continue;
        LoraTile& tile = a.tiles->list()[first + place / a.tile_rows];
        tile.rows[place % a.tile_rows] = row;
        if (place % a.tile_rows != 0) continue;
        tile.slot = (int)(key / a.experts) - 1, tile.expert = key % a.experts, tile.count = min(size - place, a.tile_rows);
    }
    __syncthreads();
    if (threadIdx.x == 0) *a.tiles = {count, given.chunks, rows};
}
