// softcap: squeezes logits into (-cap, cap), as cap * tanh(logit / cap).
// Shapes: a thread has 4 logits.
// Bound:  memory, 8 bytes a logit; launch latency for one row.
// Check:  the reference checks of Gemma.
#include "common/common.cuh"

struct Args {
    float4* logits;
    u64 quads;
    float cap;
};

KERNEL void __launch_bounds__(256) softcap(Args a) {
    u64 quad = (u64)blockIdx.x * blockDim.x + threadIdx.x;
    float inverse = 1 / a.cap;
    auto capped = [&](float x) { return a.cap * tanhf(x * inverse); };
    wait_for_inputs();
    if (quad >= a.quads) return;
    float4 x = a.logits[quad];
    a.logits[quad] = {capped(x.x), capped(x.y), capped(x.z), capped(x.w)};
}
