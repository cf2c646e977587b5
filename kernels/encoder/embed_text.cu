// embed_text: a text encoder's first states, norm(token + token type + position).
// Shapes: the three tables [any, WIDTH] bf16; out [rows, WIDTH] bf16.
// Layout: see row.cuh.
// Needs:  WIDTH % 8 == 0.
// Bound:  memory, 8 * rows * WIDTH bytes at most.
// Check:  the reference checks of the encoders.
#include "encoder/row.cuh"

// A token's row of each table.
SHARED struct TextToken {
    int id, kind, position;
};

struct Args {
    const TextToken* tokens;
    const bf16* ids;
    const bf16* kinds;
    const bf16* positions;
    RowNorm norm;
    bf16* out;
    int rows;
};

KERNEL void __launch_bounds__(BLOCK_ROWS * ROW_THREADS) embed_text(Args a) {
    if (own_row() >= a.rows) return;
    TextToken token = a.tokens[own_row()];
    Row row;
    row.load(a.ids + (u64)token.id * WIDTH);
    row.add_from(a.kinds + (u64)token.kind * WIDTH);
    row.add_from(a.positions + (u64)token.position * WIDTH);
    row.normalize(a.norm);
    row.store(a.out + (u64)own_row() * WIDTH);
}
