// pack_weights: lays rows of codes out as packed.cuh describes.
// Shapes: a block a chunk; codes [rows, k], the low nibble first; scales [rows, k / GROUP_K] bf16;
//         zero_points the same in bytes; row_scales [rows] f32. Rows up to a whole panel become zeros.
//         With `interleaves`, the second half of the rows alternates with the first, in runs of 8.
// Needs:  scales below 2^13.
// Bound:  the bus, over which the rows have just come.
// Check:  the matmuls' checks, whose weights come this way.
#include "linear/packed.cuh"

struct Args {
    const unsigned char* codes;
    const bf16* scales;
    const unsigned char* zero_points;
    const float* row_scales;
    Chunk* chunks;
    float* packed_row_scales;
    int rows, k;
    bool interleaves;
};

DEVICE float power_of_two(int exponent) { return __int_as_float(exponent + 127 << 23); }

// One row of a chunk.
struct Row {
    const Args& a;
    bool is_high, exists;
    u64 index, first;

    DEVICE Row(const Args& a, int row, int chunk) : a(a), is_high(row / 8 % 2), exists(row < a.rows) {
        index = a.interleaves ? is_high * a.rows / 2 + row / 16 * 8 + row % 8 : row;
        first = index * a.k + chunk * CHUNK_K;
    }

    DEVICE float scale(int group) const { return exists ? low_half(a.scales[first / GROUP_K + group]) : 0; }

    DEVICE u32 zero_point(int group) const {
        return exists ? a.zero_points[first / GROUP_K + group] << (CODE == INT4 && is_high ? 4 : 0) : 0;
    }

    // NVFP4's stored scale has neither a sign nor a zero, so the codes take those on.
    DEVICE u32 code(int column) const {
        if (!exists) return 0;
        u64 at = first + column;
        u32 code = CODE_BITS == 8 ? a.codes[at] : a.codes[at / 2] >> at % 2 * 4 & 15;
        float by = scale(column / GROUP_K);
        return CODE != NVFP4 ? code : by == 0 ? 0 : by < 0 ? code ^ 8 : code;
    }

    // In bf16, or as the byte that stands for it.
    DEVICE u32 stored_scale(int group) const {
        int tiny_bits = IS_E2M1 ? 126 : CODE == E4M3 ? 120 : CODE == INT4 && is_high ? 129 : 133;
        u32 bits = __float_as_uint(scale(group) * power_of_two(tiny_bits - SHORTFALL_BITS)) >> 16;
        return CODE == MXFP4 ? bits >> 7 & 255 : CODE == NVFP4 ? bits >> 4 & 255 : bits;
    }
};

// Where one of a pair's codes goes, within its half of a word.
DEVICE u32 placed(u32 code, int pair) {
    if (!IS_E2M1) return code << (CODE_BITS == 4 ? pair * 4 : pair % 2 * 8);
    return shifted((code & 7) << 6, -magnitude_shift(pair)) | shifted((code & 8) << 12, -sign_shift(pair));
}

KERNEL void __launch_bounds__(32 * PANEL_STRIPS) pack_weights(const __grid_constant__ Args a) {
    int chunks = a.k / CHUNK_K, chunk = blockIdx.x % chunks, strip = threadIdx.x / 32, lane = threadIdx.x % 32;
    int row = blockIdx.x / chunks * PANEL_ROWS + strip * STRIP_ROWS + lane / 4;
    Row low(a, row, chunk), high(a, row + 8, chunk);
    Chunk& out = a.chunks[blockIdx.x];

    alignas(16) u32 words[4 * CHUNK_LOADS] = {};
    UNROLL for (int i = 0; i < 4 * CHUNK_STEPS; i++) {
        int step = i / 4, pair = i % 4, column = 16 * step + pair / 2 * 8 + lane % 4 * 2;
        const Row& from = pair % 2 ? high : low;
        words[step * STEP_WORDS + pair / 2 * (STEP_WORDS - 1)] |=
            placed(from.code(column), pair) | placed(from.code(column + 1), pair) << 16;
    }
    UNROLL for (int i = 0; i < CHUNK_LOADS; i++) out.codes[i][strip][lane] = ((uint4*)words)[i];
    if (lane % 4 > 0) return;

    auto both = [&](int group) { return low.stored_scale(group) | high.stored_scale(group) << 16; };
    UNROLL for (int i = 0; i < SCALE_WORDS; i++) {
        out.scales[i][strip][lane / 4] = IS_E2M1 ? both(2 * i) | both(2 * i + 1) << 8 : both(i);
    }
#if HAS_ZERO_POINTS
    UNROLL for (int i = 0; i < CHUNK_GROUPS; i++) out.zero_points[i][strip][lane / 4] = low.zero_point(i) | high.zero_point(i) << 8;
#endif
    auto row_scale = [&](const Row& of) { return of.exists ? a.row_scales[of.index] * power_of_two(SHORTFALL_BITS) : 0; };
    if (chunk == 0) a.packed_row_scales[row] = row_scale(low), a.packed_row_scales[row + 8] = row_scale(high);
}
