// dispatch: copies each token to its rows, so that an expert's rows lie together, and lists the
//           groups that the matmuls will work through.
// Shapes: a warp a choice, and one more for the list; x [tokens, HIDDEN] and
//         sorted [tokens * TOP_K, HIDDEN] bf16, or with QUANTIZES in FP8 with scales in blocks.
// Needs:  HIDDEN % 8 == 0; room for held + choices / group_rows groups.
// Bound:  memory, 2 * tokens * (TOP_K + 1) * HIDDEN bytes.
// Check:  the reference checks of the expert families.
#include "common/fp8.cuh"
#include "moe/experts.cuh"

struct Args {
    const bf16* x;
    const int* counts;
    Choice* choices;
    bf16* sorted;
    Groups* groups;
    int num_choices, held, group_rows;
};

// Returns the sum of x over lower lanes, plus `total`, which then grows by the whole warp's.
DEVICE int running_sum(int x, int& total) {
    int sum = x;
    UNROLL for (int gap = 1; gap < 32; gap *= 2) {
        int lower = __shfl_up_sync(ALL_LANES, sum, gap);
        if (threadIdx.x % 32 >= gap) sum += lower;
    }
    int before = total + sum - x;
    total += __shfl_sync(ALL_LANES, sum, 31);
    return before;
}

DEVICE void list_groups(const Args& a, const int (&counts)[(EXPERTS + 31) / 32]) {
    int rows = 0, groups = 0;
    UNROLL for (int i = 0; i < (EXPERTS + 31) / 32; i++) {
        int row = running_sum(counts[i], rows), end = row + counts[i];
        Group* group = a.groups->list() + running_sum((counts[i] + a.group_rows - 1) / a.group_rows, groups);
        ROLLED for (; row < end; row += a.group_rows) {
            *group++ = {32 * i + (int)threadIdx.x % 32, row, min(row + a.group_rows, end)};
        }
    }
    if (threadIdx.x % 32 == 0) a.groups->count = groups;
}

KERNEL void __launch_bounds__(128) dispatch(Args a) {
    start_next_kernel();
    int lane = threadIdx.x % 32, index = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
    wait_for_inputs();
    if (index > a.num_choices) return;

    int counts[(EXPERTS + 31) / 32];
    UNROLL for (int i = 0; i < (EXPERTS + 31) / 32; i++) {
        counts[i] = 32 * i + lane < a.held ? a.counts[32 * i + lane] : 0;
    }
    if (index == a.num_choices) return list_groups(a, counts);

    Choice choice = a.choices[index];
    if (choice.expert < 0) return;
    int earlier = 0;
    UNROLL for (int i = 0; i < (EXPERTS + 31) / 32; i++) earlier += 32 * i + lane < choice.expert ? counts[i] : 0;
    int row = __reduce_add_sync(ALL_LANES, earlier + (lane == 0 ? choice.row : 0));
    if (lane == 0) a.choices[index].row = row;

    const uint4* from = (const uint4*)(a.x + (u64)(index / TOP_K) * HIDDEN);
    constexpr int LOADS = 8;
    for (int base = 0; base < HIDDEN / 8; base += 32 * LOADS) {
        auto chunk = [&](int j) { return base + 32 * j + lane; };
        uint4 chunks[LOADS];
        UNROLL for (int j = 0; j < LOADS; j++) chunks[j] = chunk(j) < HIDDEN / 8 ? from[chunk(j)] : uint4{};
        UNROLL for (int j = 0; j < LOADS; j++) {
#if QUANTIZES
            store_in_blocks(a.sorted, row, HIDDEN, 8 * chunk(j), widen(chunks[j]));
#else
            if (chunk(j) < HIDDEN / 8) ((uint4*)(a.sorted + (u64)row * HIDDEN))[chunk(j)] = chunks[j];
#endif
        }
    }
}
