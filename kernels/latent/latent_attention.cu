// latent_attention: paged causal attention in which every head reads the same entries, as keys and as values,
//                   for prefill and decode alike. With TOP_K, a token reads only the entries chosen for it.
// Shapes: see latent_work.cuh; an item has up to 64 queries, or exactly 128 if blocks are PAIRED.
// Layout: a block for each multiprocessor takes items in turn. Their tiles stream through a ring, in
//         which one warpgroup scores them and two more sum them.
// Needs:  sm_90a; ROPE_DIM % 16 == 0, up to 64; LATENT_DIM % 8 == 0, up to 512; fold_latent after it.
// Bound:  with few heads memory, the bytes of the entries; otherwise the tensor cores,
//         2 * (QUERY_DIM + LATENT_DIM) operations for each query and key that it sees.
// Check:  within rounding of a float64 reference, and bit-equal however rows are cut and heads are split.
#include "latent/latent_sums.cuh"

// Every thread starts with 168 registers.
constexpr int SUMMER_REGISTERS = 160, SCORER_REGISTERS = 3 * 168 - 2 * SUMMER_REGISTERS;

KERNEL void __launch_bounds__(128 + SUMMERS, 1) latent_attention(const __grid_constant__ Args a) {
    if (threadIdx.x == 0) {
        for (u64& barrier : memory().weighed) barrier_init(shared_address(&barrier), 4);
        new_ring().init(BLOCKS * SUMMERS / 32, TOP_K ? SUMMERS + 1 : 1);
    }
    __syncthreads();
    if (PAIRED) cluster_sync();

    int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    if (warp < 4) {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(SCORER_REGISTERS));
        score_tiles(a);
    } else {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(SUMMER_REGISTERS));
        sum_tiles(a, warp - 4);
    }
}
