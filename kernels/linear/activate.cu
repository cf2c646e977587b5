// activate: out = activation(gate + bias) * (up + bias), for matmuls that did not do it themselves.
// Shapes: gate_up [rows, 2 * width] bf16, 8 gate columns then their 8 up columns, and bias f32 in
//         the same order; out [rows, width] bf16. A thread has 8 outputs.
// Needs:  width % 8 == 0.
// Bound:  memory, 6 * rows * width bytes.
// Check:  bit-equal to gemm's own activation.
#include "common/activation.cuh"

struct Args {
    const bf16* gate_up;
    Optional<const float> bias;
    bf16* out;
    u32 rows;
    u32 width;
    Activation activation;
};

KERNEL void __launch_bounds__(256) activate(Args a) {
    start_next_kernel();
    u64 first = ((u64)blockIdx.x * blockDim.x + threadIdx.x) * 8;
    wait_for_inputs();
    if (first >= (u64)a.rows * a.width) return;

    Eight gate = load8(a.gate_up + 2 * first), up = load8(a.gate_up + 2 * first + 8);
    if (a.bias) {
        const float* bias = a.bias + 2 * (first % a.width);
        add(gate, load8(bias));
        add(up, load8(bias + 8));
    }
    UNROLL for (int i = 0; i < 8; i++) gate.v[i] = gated(a.activation, gate.v[i], up.v[i]);
    store8(a.out + first, gate);
}
