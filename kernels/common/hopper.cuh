// Hopper's asynchronous machinery: barriers, bulk copies and warpgroup matmuls (sm_90a).
#pragma once
#include "common/common.cuh"

SHARED struct alignas(64) TensorMap {
    u64 opaque[16];
};

// True in one lane of a whole warp. The compiler then knows that a copy is issued once.
DEVICE bool one_lane() {
    u32 chosen;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
    return chosen;
}

DEVICE void barrier_init(u32 barrier, u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Makes this thread's writes to shared memory visible to the tensor cores and the copy engine.
DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// An arrival at a barrier can overtake this thread's loads from shared memory, and the copy engine then overwrites
// what they have yet to read. So a stage is given back only after this, or after a wgmma that used the loads.
DEVICE void finish_shared_loads() { publish_shared(); }

// Makes initialised barriers visible to the copy engine and to the cluster's other blocks.
DEVICE void barrier_init_fence() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    publish_shared();
}

DEVICE void barrier_arrive(u32 barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

DEVICE void barrier_arrive_in_block(u32 barrier, u32 cluster_rank) {
    asm volatile(
        "{ .reg .b32 remote;\n"
        "mapa.shared::cluster.u32 remote, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier),
        "r"(cluster_rank)
        : "memory");
}

DEVICE void barrier_arrive_expecting(u32 barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                 : "memory");
}

DEVICE void barrier_wait(u32 barrier, u32 parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(barrier),
        "r"(parity)
        : "memory");
}

DEVICE bool barrier_has_passed(u32 barrier, u32 parity) {
    u32 passed;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(passed)
                 : "r"(barrier), "r"(parity)
                 : "memory");
    return passed;
}

// Orders no write or arrival, other than what `barrier_init_fence` has covered.
DEVICE void cluster_sync() {
    asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

// A place in a ring of shared-memory stages. Each stage has a `full` barrier, which copies
// or other writers complete, and an `empty` one, at which its readers arrive.
struct Ring {
    u32 barriers;  // shared address of `stages` pairs of barriers
    int stages;
    int stage = 0;
    u32 lap = 0;

    DEVICE void init(u32 readers, u32 writers = 1) const {
        ROLLED for (int s = 0; s < stages; s++) {
            barrier_init(barriers + 16 * s, writers);
            barrier_init(barriers + 16 * s + 8, readers);
        }
        barrier_init_fence();
    }
    DEVICE u32 full() const { return barriers + 16 * stage; }
    DEVICE u32 empty() const { return full() + 8; }
    DEVICE void wait_full() const { barrier_wait(full(), lap); }
    DEVICE void wait_empty() const { barrier_wait(empty(), lap ^ 1); }
    DEVICE void advance() {
        if (++stage == stages) stage = 0, lap ^= 1;
    }
};

// An L2 policy. Data that is read once should not push out what is read again.
DEVICE u64 cache_policy(bool read_once) {
    u64 policy;
    if (read_once) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    return policy;
}

DEVICE void copy_bytes(u32 to, const void* from, u32 bytes, u32 barrier, u64 policy) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1], %2, [%3], %4;" ::"r"(to),
        "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
        : "memory");
}

// Writes to the same place, and signals the same barrier, in both blocks of a cluster.
DEVICE void copy_bytes_to_pair(u32 to, const void* from, u32 bytes, u32 barrier, u64 policy) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
        " [%0], [%1], %2, [%3], %4, %5;" ::"r"(to),
        "l"(from), "r"(bytes), "r"(barrier), "h"((unsigned short)3), "l"(policy)
        : "memory");
}

// `slab` counts along the map's third dimension.
DEVICE void copy_box(u32 to, const TensorMap& map, int column, int row, int slab, u32 barrier, u64 policy) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
        "l"(&map), "r"(column), "r"(row), "r"(slab), "r"(barrier), "l"(policy)
        : "memory");
}

// Writes to the same place, and signals the same barrier, in both blocks of a cluster.
DEVICE void copy_box_to_pair(u32 to, const TensorMap& map, int column, int row, int slab, u32 barrier, u64 policy) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(to),
        "l"(&map), "r"(column), "r"(row), "r"(slab), "r"(barrier), "h"((unsigned short)3), "l"(policy)
        : "memory");
}

DEVICE void prefetch_map(const TensorMap& map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// An operand is made of atoms: 8 rows of 128 bytes, in which row r keeps its 16-byte chunk c at
// place c ^ r. An atom starts at a multiple of its size.
constexpr u32 ATOM_BYTES = 1024;

DEVICE u32 align_to_atom(u32 address) { return (address + ATOM_BYTES - 1) & ~(ATOM_BYTES - 1); }

// `row_group_bytes` separates an atom from the one with the next 8 rows. A transposed operand
// finds its next 64 columns in the very next atom.
DEVICE u64 operand(u32 address, u32 row_group_bytes) {
    constexpr u64 SWIZZLE_128 = 1ull << 62;
    return SWIZZLE_128 | (u64)(row_group_bytes >> 4) << 32 | (ATOM_BYTES >> 4) << 16 |
           (address & 0x3ffff) >> 4;
}

DEVICE u64 operand_offset(u64 base, u32 bytes) { return base + (bytes >> 4); }

DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int STILL_RUNNING>
DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_RUNNING) : "memory");
}

// Keeps the compiler from moving uses of an accumulator across a begin or a wait.
template <int N>
DEVICE void pin(float (&registers)[N]) {
    UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+f"(registers[i])::"memory");
}

// The same for an operand in registers.
DEVICE void pin(u32 (&registers)[4]) {
    UNROLL for (int i = 0; i < 4; i++) asm volatile("" : "+r"(registers[i])::"memory");
}

// Generated for each width in use, because the instruction names every accumulator register:
//   wgmma<IS_FP8, ACCUMULATES>(d, a, b)     d += a * b, or d = a * b, over 32 bytes of k in shared memory
//   wgmma<TRANSPOSED>(d, a, b, accumulate)  the same in ATTENTION_TYPE, with `a` there or in four registers
#if FP8_KV
#define ATTENTION_TYPE ".f16"
#else
#define ATTENTION_TYPE ".bf16"
#endif
#include "wgmma.cuh"
