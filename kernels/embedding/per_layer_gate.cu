// per_layer_gate: gate = activation(gate + bias) * the token's input for this layer.
// Shapes: a thread has 8 columns; gate [rows, width] bf16; a token's inputs are `stride` apart.
//         With `picks`, row i is the token that row i of the logits follows.
// Needs:  width % 8 == 0.
// Bound:  launch latency.
// Check:  the reference checks of the small Gemma 4.
#include "common/activation.cuh"
#include "step/step.cuh"

struct Args {
    bf16* gate;
    Optional<const float> bias;
    const bf16* inputs;
    Optional<Step> picks;
    int rows, width, stride;
    Activation activation;
};

KERNEL void __launch_bounds__(128) per_layer_gate(Args a) {
    start_next_kernel();
    u32 first = (blockIdx.x * blockDim.x + threadIdx.x) * 8;
    int row = first / a.width, column = first % a.width, token = row;
    if (a.picks) token = row < a.picks->num_logits ? a.picks->logit_tokens()[row] : 0;
    wait_for_inputs();
    if (row >= a.rows) return;

    Eight gate = load8(a.gate + first), input = load8(a.inputs + (u64)token * a.stride + column);
    if (a.bias) add(gate, load8(a.bias + column));
    UNROLL for (int i = 0; i < 8; i++) gate.v[i] = gated(a.activation, gate.v[i], input.v[i]);
    store8(a.gate + first, gate);
}
