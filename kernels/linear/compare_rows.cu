// compare_rows: says whether a matmul's output is the expected rows over and over, bit for bit.
// Shapes: a thread has 16 bytes of `got` at a time.
// Needs:  `differs` is zero.
// Bound:  memory, the bytes of `got`.
// Check:  the probe must notice one flipped bit in the last row.
#include "common/common.cuh"

struct Args {
    const uint4* got;
    const uint4* expected;
    u32* differs;
    u64 got_chunks;
    u32 expected_chunks;
};

KERNEL void __launch_bounds__(256) compare_rows(Args a) {
    u32 chunk = blockIdx.x * blockDim.x + threadIdx.x;
    if (chunk >= a.expected_chunks) return;
    uint4 want = a.expected[chunk];
    u32 difference = 0;
    _Pragma("unroll 8") for (u64 at = chunk; at < a.got_chunks; at += a.expected_chunks) {
        uint4 got = a.got[at];
        difference |= (got.x ^ want.x) | (got.y ^ want.y) | (got.z ^ want.z) | (got.w ^ want.w);
    }
    if (difference) *a.differs = 1;
}
