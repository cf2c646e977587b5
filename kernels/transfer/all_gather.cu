// all_gather: gives every shard whole rows, from the columns that each has computed.
// Shapes: sizes count chunks of 16 bytes. part [rows, width] has rows `part_stride` apart; whole has rows of
//         starts[SHARDS], and takes the columns from starts[s] up to the next start from shard s. With `choices`,
//         row i is that of choice i, which every shard has sorted to a place of its own.
// Layout: each shard has an inbox with a slot for every shard. An empty slot holds EMPTY in every word, so the
//         data is its own signal, and needs no fence. A thread stores its chunks in every inbox, and only then
//         waits for the same chunks of the others, and empties them.
// Needs:  all blocks resident at once; another inbox than the launch before, which a slower shard may still read.
// Bound:  the latency of one store to a peer; for many rows, the links.
// Check:  sharded models have the bits of whole ones.
#include "moe/experts.cuh"

struct Args {
    const uint4* part;
    uint4* whole;
    Optional<const Choice> choices;
    Optional<uint4> outboxes[8];  // this shard's slot in each inbox that it stores to
    Optional<uint4> inbox;        // without it, nothing is received
    u64 patience_ns;              // after this, a shard that has sent nothing counts as lost
    u32 starts[9];
    u32 slot_chunks, first_row, rows, width, part_stride;
};

// A NaN in float32, and two in bf16. Data that has these bits travels as another NaN.
constexpr u32 EMPTY = 0xffffffff, OTHER_NAN = 0x7fff7fff;

DEVICE void store_volatile(uint4* to, uint4 x) {
    asm volatile("st.volatile.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w) : "memory");
}

DEVICE uint4 load_volatile(const uint4* from) {
    uint4 x;
    asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w) : "l"(from) : "memory");
    return x;
}

DEVICE u64 now_ns() {
    u64 time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

// Negative for a choice that has no row.
DEVICE int row_of(const Args& a, u32 chunk) {
    int row = a.first_row + chunk / a.width;
    if (!a.choices) return row;
    return a.choices[row].expert < 0 ? -1 : a.choices[row].row;
}

DEVICE void send(const Args& a, u32 chunk) {
    int row = row_of(a, chunk);
    uint4 x = row < 0 ? uint4{} : a.part[(u64)row * a.part_stride + chunk % a.width];
    auto filled = [](u32 word) { return word == EMPTY ? OTHER_NAN : word; };
    UNROLL for (int s = 0; s < SHARDS; s++) {
        if (a.outboxes[s]) store_volatile(a.outboxes[s] + chunk, {filled(x.x), filled(x.y), filled(x.z), filled(x.w)});
    }
}

DEVICE void receive(const Args& a, u32 chunk) {
    int row = row_of(a, chunk);
    u32 column = chunk % a.width;
    uint4 x[SHARDS];
    u64 deadline = 0;
    for (u32 polls = 1;; polls++) {
        bool is_missing = false;
        UNROLL for (int s = 0; s < SHARDS; s++) x[s] = load_volatile(a.inbox + s * a.slot_chunks + chunk);
        UNROLL for (int s = 0; s < SHARDS; s++) is_missing |= max(max(x[s].x, x[s].y), max(x[s].z, x[s].w)) == EMPTY;
        if (!is_missing) break;
        if (polls % 1024) continue;
        if (!deadline) deadline = now_ns() + a.patience_ns;
        if (now_ns() > deadline) __trap();
    }
    UNROLL for (int s = 0; s < SHARDS; s++) {
        if (row >= 0 && a.starts[s] + column < a.starts[s + 1]) a.whole[(u64)row * a.starts[SHARDS] + a.starts[s] + column] = x[s];
        store_volatile(a.inbox + s * a.slot_chunks + chunk, {EMPTY, EMPTY, EMPTY, EMPTY});
    }
}

KERNEL void __launch_bounds__(512) all_gather(const __grid_constant__ Args a) {
    start_next_kernel();
    u32 first = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x, chunks = a.rows * a.width;
    bool sends = false;
    UNROLL for (int s = 0; s < SHARDS; s++) sends |= a.outboxes[s] != nullptr;
    wait_for_inputs();
    for (u32 chunk = first; sends && chunk < chunks; chunk += threads) send(a, chunk);
    for (u32 chunk = first; a.inbox && chunk < chunks; chunk += threads) receive(a, chunk);
}
