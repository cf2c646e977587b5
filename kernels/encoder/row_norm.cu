// row_norm: sum = x + term_norm(term + term_bias), and out = norm(sum), less the parts that are absent.
// Shapes: x, term, sum and out [rows, WIDTH] bf16, of which any may be the same; term_bias [WIDTH] f32.
// Layout: see row.cuh.
// Needs:  WIDTH % 8 == 0.
// Bound:  memory, 2 * rows * WIDTH bytes for each of the four that it has.
// Check:  within rounding of float64.
#include "encoder/row.cuh"

struct Args {
    const bf16* x;
    Optional<const bf16> term;
    Optional<const float> term_bias;
    RowNorm term_norm;
    Optional<bf16> sum;
    RowNorm norm;
    bf16* out;
    int rows;
};

KERNEL void __launch_bounds__(BLOCK_ROWS * ROW_THREADS) row_norm(Args a) {
    start_next_kernel();
    wait_for_inputs();
    if (own_row() >= a.rows) return;

    u64 first = (u64)own_row() * WIDTH;
    // Both rows are asked for before either is needed.
    Row x, row;
    x.load(a.x + first);
    if (a.term) row.load(a.term + first);
    if (a.term_bias) row.add_from(a.term_bias);
    row.normalize(a.term_norm);
    UNROLL for (int i = 0; i < ROW_CHUNKS; i++) add(row.chunks[i], x.chunks[i]);
    if (a.sum) row.store(a.sum + first);
    row.normalize(a.norm);
    row.store(a.out + first);
}
