// compact_weights: makes the copy of compact.cuh.
// Shapes: w [n, k] bf16. A block is one warp, and takes one strip.
// Needs:  n % 16 == 0; k % 128 == 0.
// Bound:  the latency of memory, once for each piece of a strip.
// Check:  gemm_compact.cu gives the bits of gemm.cu.
#include "linear/compact.cuh"

struct Args {
    const bf16* w;
    void* copy;
    u32* most_left_out;  // is raised to the strip's number of pieces with too many exceptions
    int k;
};

DEVICE u32 exponent_of(u32 word, int byte) { return (word >> 8 * byte) % 128; }

// So that the largest weight of a row gets the highest code.
DEVICE u32 base_of(const Bytes& bytes, int half) {
    u32 top = 7;
    UNROLL for (int i = 0; i < 2 * WORDS; i++) top = max(top, exponent_of(bytes.high[i / 2], 2 * half + i % 2));
    UNROLL for (int gap = 1; gap < 4; gap *= 2) top = max(top, __shfl_xor_sync(ALL_LANES, top, gap));
    return top - 7;
}

KERNEL void __launch_bounds__(32) compact_weights(Args a) {
    __shared__ u32 listed;
    int lane = threadIdx.x, pieces = a.k / PIECE_K, left_out = 0;
    ROLLED for (int index = 0; index < pieces; index++) {
        Piece& piece = ((Piece*)a.copy)[(u64)blockIdx.x * pieces + index];
        Bytes bytes;
        bytes.load_plain(a.w + (u64)blockIdx.x * STRIP_ROWS * a.k + index * PIECE_K, a.k);
        u32 bases[2] = {base_of(bytes, 0), base_of(bytes, 1)};
        if (lane == 0) listed = 0;
        if (lane < EXCEPTIONS_MAX) piece.exceptions[lane] = 0;
        __syncwarp();

        alignas(16) u32 codes[PIECE_STEPS] = {};
        UNROLL for (int i = 0; i < WORDS; i++) {
            u32 word = bytes.high[i] & 0x80808080;
            UNROLL for (int byte = 0; byte < 4; byte++) {
                u32 exponent = exponent_of(bytes.high[i], byte), base = bases[byte / 2];
                word |= max(exponent, base) - base << 8 * byte;
                u32 place = exponent < base ? atomicAdd(&listed, 1) : EXCEPTIONS_MAX;
                if (place < EXCEPTIONS_MAX) piece.exceptions[place] = own_exception(i, byte, base - exponent);
            }
            codes[i / 2] |= __funnelshift_r(word, word, i % 2 * 4);
        }
        UNROLL for (int i = 0; i < WORDS / 4; i++) piece.low[i][lane] = ((uint4*)bytes.low)[i];
        UNROLL for (int i = 0; i < PIECE_STEPS / 4; i++) piece.codes[i][lane] = ((uint4*)codes)[i];
        if (lane % 4 == 0) piece.bases[lane / 4] = bases[0] | bases[1] << 8;
        __syncwarp();
        if (lane > 0 || listed < 2) continue;
        u32* list = piece.exceptions;
        if (listed > EXCEPTIONS_MAX) list[0] = TOO_MANY, left_out++;
        else if (listed > 2 || lane_of(list[0]) == lane_of(list[1])) list[0] |= RARE;
    }
    if (left_out) atomicMax(a.most_left_out, left_out);
}
