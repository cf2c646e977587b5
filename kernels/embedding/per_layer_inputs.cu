// per_layer_inputs: makes each layer's own input of a token's projected embedding and its row of a table.
// Shapes: a warp for each token and layer; inputs [tokens, layers, width], which holds the projection
//         at first, and table [vocab, layers, width] bf16.
// Needs:  width % 8 == 0. Tokens past the step's are padding, and read the table's first row.
// Bound:  memory, 6 * tokens * layers * width bytes.
// Check:  the reference checks of the small Gemma 4.
#include "common/norm.cuh"
#include "step/step.cuh"

struct Args {
    Step* step;
    const bf16* table;
    bf16* inputs;
    Norm norm;
    int tokens, layers, width;
    float projection_scale, table_scale, scale;
};

KERNEL void __launch_bounds__(128) per_layer_inputs(Args a) {
    start_next_kernel();
    u32 warp = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
    int t = warp / a.layers, first = threadIdx.x % 32 * 8;
    wait_for_inputs();
    if (t >= a.tokens) return;

    u64 id = t < a.step->num_tokens ? a.step->tokens()[t].id : 0;
    const bf16* row = a.table + (id * a.layers + warp % a.layers) * a.width;
    bf16* input = a.inputs + (u64)warp * a.width;
    auto projected = [&](int column) { return times(load8(input + column), a.projection_scale); };
    float squares = 0;
    for (int column = first; column < a.width; column += 256) squares = add_squares(squares, projected(column));
    float inverse_rms = rsqrtf(sum_lanes<32>(squares) / a.width + a.norm.epsilon);
    for (int column = first; column < a.width; column += 256) {
        Eight x = normed(projected(column), inverse_rms, load8(a.norm.gain + column));
        add(x, times(load8(row + column), a.table_scale));
        store8(input + column, times(x, a.scale));
    }
}
