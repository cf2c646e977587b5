// attention: paged causal attention for prefill and decode alike, on wgmma and bulk copies.
// Shapes: see attention_work.cuh; an item has up to 128 / BANDS queries.
// Layout: a block for each multiprocessor takes items in turn. One warp copies keys and values into a
//         ring, and two warpgroups take 64 queries each, or one band each of the same 64.
// Needs:  sm_90a; shared memory for the ring, and BESIDE_RING_BYTES.
// Bound:  decode by memory, the bytes of KV read; prefill by the tensor cores,
//         4 * PADDED_DIM operations for each query and key that it sees.
// Check:  within rounding of a float64 reference, and bit-equal however rows are cut or split.
#if PADDED_DIM > 128
#include "attention/attention_wide.cuh"
#else
#include "attention/attention_narrow.cuh"
#endif

// For each query, its own values if heads are wide, and otherwise its parked outputs.
constexpr u32 BESIDE_RING_BYTES = 128 / BANDS * PADDED_DIM * (WIDE ? 2 : 4);

KERNEL void __launch_bounds__(READERS + 128, 1) attention(const __grid_constant__ Args a) {
    extern __shared__ float4 memory[];
    __shared__ u64 barriers[2 * (READER_STAGES + FP8_STAGES)];
    auto at = [](u32 address) { return (char*)memory + (address - shared_address(memory)); };
    u32 beside_ring = align_to_atom(shared_address(memory));
    u32 stages = beside_ring + BESIDE_RING_BYTES;
    u32 copies = stages + READER_STAGES * SLICE_BYTES;
    Ring ring{shared_address(barriers), READER_STAGES};
    Ring fp8_ring{shared_address(barriers + 2 * READER_STAGES), FP8_STAGES};
    if (threadIdx.x == 0) {
        ring.init(READER_WARPS, FP8_KV ? WIDENING_WARPS : 1);
        if (FP8_KV) fp8_ring.init(WIDENING_WARPS);
    }
    // With most multiprocessors idle, the next product may as well load its weights on them.
    if (a.units() <= gridDim.x / 8) start_next_kernel();
    __syncthreads();

    int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    if (warp >= READER_WARPS) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (warp == READER_WARPS) copy_items(a, FP8_KV ? copies : stages, FP8_KV ? fp8_ring : ring);
        else if (FP8_KV) widen_items(a, (uint2*)at(copies), fp8_ring, (uint4*)at(stages), ring);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        Reader reader{stages, ring};
        Work work;
        for (int round = 0; work.take(a, round); round++) read_item(a, work, reader, warp, round, (float4*)at(beside_ring));
    }
}
