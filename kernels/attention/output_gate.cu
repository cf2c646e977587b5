// output_gate: attended *= sigmoid(gate + bias).
// Shapes: a thread has 8 columns; attended [tokens, width] bf16; a token's gates are `stride` apart.
// Needs:  width % 8 == 0.
// Bound:  memory, 6 * tokens * width bytes; latency for small batches.
// Check:  the reference checks of Qwen3.5.
#include "common/common.cuh"

struct Args {
    bf16* attended;
    const bf16* gates;
    Optional<const float> bias;
    u32 tokens, width, stride;
};

KERNEL void __launch_bounds__(256) output_gate(Args a) {
    start_next_kernel();
    u64 first = ((u64)blockIdx.x * blockDim.x + threadIdx.x) * 8, token = first / a.width, column = first % a.width;
    wait_for_inputs();
    if (token >= a.tokens) return;

    Eight x = load8(a.attended + first), gate = load8(a.gates + token * a.stride + column);
    if (a.bias) add(gate, load8(a.bias + column));
    UNROLL for (int i = 0; i < 8; i++) x.v[i] *= sigmoid(gate.v[i]);
    store8(a.attended + first, x);
}
