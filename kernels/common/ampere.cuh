// Copies of 16 bytes into shared memory, and loads from it for mma.sync (sm_80 and later).
#pragma once
#include "common/common.cuh"

DEVICE void start_chunk_copy(u32 to, const void* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

DEVICE void wait_for_chunk_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Closes a batch of copies. A thread can wait for all but its latest batches.
DEVICE void commit_chunk_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int STILL_COPYING>
DEVICE void wait_for_earlier_chunk_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(STILL_COPYING) : "memory");
}

// Four matrices of 8 x 8, whose rows' addresses come from the lanes in order.
template <bool TRANSPOSED>
DEVICE void load_matrices(u32 (&to)[4], u32 row) {
    if constexpr (TRANSPOSED) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "r"(row)
                     : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "r"(row)
                     : "memory");
    }
}
