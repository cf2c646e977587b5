// spread_logits: files a drafter's logits under the target's token ids.
// Shapes: a thread a logit; from [rows, from_stride] and out [rows, out_stride] f32; ids [count].
// Needs:  ids below out_stride. What no id names is left as it is.
// Bound:  launch latency.
// Check:  the conformance check of draft logits.
#include "common/common.cuh"

struct Args {
    const float* from;
    const u32* ids;
    float* out;
    u32 rows, count, from_stride, out_stride;
};

KERNEL void spread_logits(Args a) {
    u32 thread = blockIdx.x * blockDim.x + threadIdx.x, index = thread % a.count;
    u64 row = thread / a.count;
    wait_for_inputs();
    if (row < a.rows) a.out[row * a.out_stride + a.ids[index]] = a.from[row * a.from_stride + index];
}
