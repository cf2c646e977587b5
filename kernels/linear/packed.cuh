// Packed weights: codes of 4 or 8 bits, with a scale for each GROUP_K columns of a row. They are widened
// to bf16 in registers, where they are the tensor cores' first operand, and x is the second. A weight
// becomes (code - zero point) * scale, rounded once, and k is summed in order. So no tile changes a bit, and
// unless k is cut into segments, a matmul has the bits that gemm.cu gives for those weights.
//
// A strip is 16 rows, which one warp widens, and a panel is four strips. A matrix is stored panel by
// panel, and a panel chunk by chunk along k.
//
// Masking a code into the low bits of a bf16 makes a tiny number that is proportional to its value,
// since subnormals are linear. Scales are stored so large that they undo this, apart from a factor of
// 2^-SHORTFALL_BITS that keeps them finite. Each row's own scale makes up for that, after the sum.
#pragma once
#include "common/common.cuh"

enum Code : int { INT4, INT8, MXFP4, NVFP4, E4M3 };

constexpr Code CODE = (Code)CODE_INDEX;
constexpr bool IS_E2M1 = CODE == MXFP4 || CODE == NVFP4;
constexpr int CODE_BITS = CODE == INT8 || CODE == E4M3 ? 8 : 4;
constexpr int SHORTFALL_BITS = 19;

constexpr int STRIP_ROWS = 16;
constexpr int PANEL_STRIPS = 4;
constexpr int PANEL_ROWS = PANEL_STRIPS * STRIP_ROWS;
constexpr int CHUNK_K = GROUP_K > 64 ? GROUP_K : 64;
// A step is the 16 columns of one instruction.
constexpr int CHUNK_STEPS = CHUNK_K / 16;
constexpr int CHUNK_GROUPS = CHUNK_K / GROUP_K;
constexpr int STEP_WORDS = CODE_BITS / 4;
constexpr int CHUNK_LOADS = CHUNK_STEPS * STEP_WORDS / 4;
constexpr int SCALE_WORDS = IS_E2M1 ? CHUNK_GROUPS / 2 : CHUNK_GROUPS;

// A lane has rows lane / 4 and 8 on, called its low and its high row. Of each step it has four pairs of
// neighbouring columns: from lane % 4 * 2 in the low and then the high row, and the same 8 columns on.
// The two halves of a word of codes hold the two members of its pairs. Those of a word of scales are for the
// two rows; with e2m1 codes, each half has a byte for each of two groups.
struct alignas(16) Chunk {
    uint4 codes[CHUNK_LOADS][PANEL_STRIPS][32];
    u32 scales[SCALE_WORDS][PANEL_STRIPS][8];
#if HAS_ZERO_POINTS
    unsigned short zero_points[CHUNK_GROUPS][PANEL_STRIPS][8];
#endif
};

// How far left the magnitude and the sign of each of a step's e2m1 pairs move, to get to bits 6 to 8 and 15.
DEVICE constexpr int magnitude_shift(int pair) { return pair == 0 ? 0 : pair == 1 ? 6 : pair == 2 ? 3 : -4; }
DEVICE constexpr int sign_shift(int pair) { return pair == 0 ? 0 : pair == 1 ? 6 : pair == 2 ? 1 : 2; }
DEVICE constexpr u32 shifted(u32 x, int left) { return left < 0 ? x >> -left : x << left; }

DEVICE constexpr u32 twice(u32 half) { return half * 0x10001u; }

// x & mask | rest, in the one instruction that the compiler does not find.
DEVICE u32 masked_into(u32 rest, u32 x, u32 mask) {
    asm("lop3.b32 %0, %1, %2, %0, 0xea;" : "+r"(rest) : "r"(x), "r"(mask));
    return rest;
}

DEVICE u32 with_signs(u32 magnitudes, u32 signs) { return masked_into(magnitudes, signs, twice(0x8000)); }

DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
    u32 result;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

DEVICE u32 multiply_pairs(u32 a, u32 b) { return fma_pairs(a, b, twice(0x8000)); }

DEVICE u32 half_twice(u32 word, bool high) {
    u32 result;
    if (high) asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high}; }" : "=r"(result) : "r"(word));
    else asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low}; }" : "=r"(result) : "r"(word));
    return result;
}

// A lane's share of one strip of a chunk.
struct Strip {
    u32 codes[4 * CHUNK_LOADS], scales[SCALE_WORDS], zero_points[CHUNK_GROUPS];

    DEVICE void load(const Chunk& chunk, int strip) {
        int lane = threadIdx.x % 32;
        UNROLL for (int i = 0; i < CHUNK_LOADS; i++) *(uint4*)&codes[4 * i] = chunk.codes[i][strip][lane];
        UNROLL for (int i = 0; i < SCALE_WORDS; i++) scales[i] = chunk.scales[i][strip][lane / 4];
#if HAS_ZERO_POINTS
        UNROLL for (int i = 0; i < CHUNK_GROUPS; i++) zero_points[i] = chunk.zero_points[i][strip][lane / 4];
#endif
    }

    // The high row's INT4 codes stay four bits up, which their scales and zero points allow for.
    DEVICE u32 tiny_pair(int step, int pair) const {
        u32 word = codes[step * STEP_WORDS + pair / 2 * (STEP_WORDS - 1)];
        bool high = pair % 2;
        if (CODE == INT4) return word >> pair / 2 * 8 & twice(high ? 0xf0 : 0x0f);
        if (CODE == INT8) return __byte_perm(word, 0, high ? 0x4341 : 0x4240);
        if (CODE == E4M3) return with_signs(shifted(word, high ? -4 : 4) & twice(0x07f0), shifted(word, high ? 0 : 8));
        if (pair < 2) return shifted(word, sign_shift(pair)) & twice(0x81c0);
        return with_signs(shifted(word, magnitude_shift(pair)) & twice(0x01c0), shifted(word, sign_shift(pair)));
    }

    // Of both rows, in bf16. MXFP4's byte is the exponent. NVFP4's is the exponent's low five bits,
    // and three of the mantissa.
    DEVICE u32 scale_pair(int group) const {
        if (CODE == MXFP4) return shifted(scales[group / 2], group % 2 ? -1 : 7) & twice(0x7f80);
        if (CODE == NVFP4) return masked_into(twice(0x7000), shifted(scales[group / 2], group % 2 ? -4 : 4), twice(0x0ff0));
        return scales[group];
    }

    DEVICE void widen(int step, u32 (&pairs)[4]) const {
        int group = step * 16 / GROUP_K;
        u32 scale = scale_pair(group);
        // A symmetric zero point is a power of two, so its product with the scale is exact.
        u32 offset = multiply_pairs(scale, CODE == INT4 ? 0x80808008 : 0x80808080);
        UNROLL for (int pair = 0; pair < 4; pair++) {
            bool high = pair % 2;
            u32 tiny = tiny_pair(step, pair);
            if (HAS_ZERO_POINTS) {
                tiny = fma_pairs(__byte_perm(zero_points[group], 0, high ? 0x4141 : 0x4040), twice(0xbf80), tiny);
            }
            bool has_offset = (CODE == INT4 || CODE == INT8) && !HAS_ZERO_POINTS;
            pairs[pair] = fma_pairs(tiny, half_twice(scale, high), has_offset ? half_twice(offset, high) : twice(0x8000));
        }
    }
};
