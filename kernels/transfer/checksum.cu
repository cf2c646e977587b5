// checksum: adds up a hash of each 64-bit word of a buffer and its index, modulo 2^64.
// Shapes: a thread has 16 bytes at a time, and any number of blocks will do.
// Needs:  `sum` is zero.
// Bound:  memory, the buffer's bytes.
// Check:  the same sum on the host; a flipped bit or two swapped words must change it.
#include "common/common.cuh"

struct Args {
    const ulonglong2* bytes;
    u64* sum;
    u64 chunks;
};

// SplitMix64's output function, which is one to one. So a change to one word always shows.
DEVICE u64 hash(u64 word, u64 index) {
    u64 x = word + (index + 1) * 0x9e3779b97f4a7c15ull;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
    x = (x ^ x >> 27) * 0x94d049bb133111ebull;
    return x ^ x >> 31;
}

KERNEL void __launch_bounds__(256) checksum(Args a) {
    u64 sum = 0, threads = (u64)gridDim.x * blockDim.x;
    _Pragma("unroll 4") for (u64 at = blockIdx.x * blockDim.x + threadIdx.x; at < a.chunks; at += threads) {
        ulonglong2 words = a.bytes[at];
        sum += hash(words.x, 2 * at) + hash(words.y, 2 * at + 1);
    }
    UNROLL for (int gap = 1; gap < 32; gap *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, gap);
    if (threadIdx.x % 32 == 0) atomicAdd(a.sum, sum);
}
