// attention: paged causal attention for prefill and decode alike, on wgmma and bulk copies.
// Shapes: see attention_work.cuh; an item has up to 128 / BANDS queries.
// Layout: a block for each multiprocessor takes items in turn. One warpgroup feeds keys and values into
//         a ring, and two more take 64 queries each, or one band each of the same 64. They take
//         turns at items of a few queries, and with narrow heads at those of up to 64.
// Needs:  sm_90a; shared memory for the ring, and BESIDE_RING_BYTES.
// Bound:  decode by memory, the bytes of KV read; prefill by the tensor cores,
//         4 * PADDED_DIM operations for each query and key that it sees.
// Check:  within rounding of a float64 reference, and bit-equal however rows are cut or split.
#include "attention/attention_decode.cuh"
#if PADDED_DIM > 128
#include "attention/attention_wide.cuh"
#else
#include "attention/attention_narrow.cuh"
#endif

// For each query, its own values if heads are wide, and otherwise its parked outputs.
constexpr u32 BESIDE_RING_BYTES = 128 / BANDS * PADDED_DIM * (WIDE ? 2 : 4);
// Every thread starts with 168 registers, and the warps that feed the ring give away what they can.
constexpr int READER_REGISTERS = WIDE && !FP8_KV ? 240 : 232;
constexpr int FEEDER_REGISTERS = 3 * 168 - 2 * READER_REGISTERS;

DEVICE void read_items(const Args& a, Reader reader, int warp, float* beside_ring) {
    // The products on wgmma leave no registers for the work, and spills would not fit in what is left of L1.
    __shared__ Work kept[READER_WARPS];
    Work work;
    for (int round = 0; work.take(a, round); round++) {
        __syncwarp();
        if (threadIdx.x % 32 == 0) kept[warp] = work;
        __syncwarp();
        if (work.is_decode()) {
            auto& memory = *(DecodeMemory*)((char*)beside_ring + warp / 4 * (BESIDE_RING_BYTES / 2));
            read_decode_item(a, work, reader, warp, round, memory);
        } else {
            read_item(a, kept[warp], reader, warp, round, beside_ring);
        }
    }
}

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
        ring.init(READER_WARPS, FP8_KV ? WIDENING_WARPS : COPYING_WARPS);
        if (FP8_KV) fp8_ring.init(WIDENING_WARPS);
        arrived_round = -1;
    }
    // With most multiprocessors idle, the next product may as well load its weights on them.
    if (a.units() <= gridDim.x / 8) start_next_kernel();
    __syncthreads();

    int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    if (warp >= READER_WARPS) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(FEEDER_REGISTERS));
        int copier = warp - READER_WARPS;
        if (copier < COPYING_WARPS) {
            copy_items(a, FP8_KV ? copies : stages, FP8_KV ? fp8_ring : ring, copier % COPYING_WARPS);
        } else if (FP8_KV) {
            widen_items(a, (uint2*)at(copies), fp8_ring, (uint4*)at(stages), ring);
        }
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(READER_REGISTERS));
        read_items(a, {stages, ring}, warp, (float*)at(beside_ring));
    }
}
