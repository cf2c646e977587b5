// A compact copy of a bf16 matrix: the same weights, bit for bit, in 12 bits each.
//
// A weight's low byte is kept whole. Its high byte has the sign and all of the exponent but one bit, and the
// exponents of neighbouring weights are close. So the copy has the sign, and 3 bits that count up from a base.
// About one weight in 10,000 is too small for that, and is listed as an exception.
//
// A strip is 16 rows, which one warp widens, and a piece is 128 columns of a strip. A matrix is stored strip by strip.
#pragma once
#include "common/common.cuh"

constexpr int STRIP_ROWS = 16;
constexpr int PIECE_K = 128;
// A step is the 16 columns of one instruction.
constexpr int PIECE_STEPS = PIECE_K / 16;
constexpr int WORDS = 2 * PIECE_STEPS;
constexpr int EXCEPTIONS_MAX = 8;
// The first exception of a piece that has too many. It is then read from the matrix itself.
constexpr u32 TOO_MANY = ~0u;
constexpr u32 CODE_BITS = 0x87878787;

// A word of codes serves a step. Those of its second 8 columns are turned by 4 bits.
struct alignas(16) Piece {
    uint4 low[WORDS / 4][32];
    uint4 codes[PIECE_STEPS / 4][32];
    unsigned short bases[8];         // a byte for a row, and one for the row 8 on
    u32 exceptions[EXCEPTIONS_MAX];  // up to the first zero
};

// An exception has a bit for its word. Above those come its byte of the word, its lane, and how far it is below its base.
constexpr int BYTE_AT = WORDS, LANE_AT = BYTE_AT + 2, SHORTFALL_AT = LANE_AT + 5;
// Marks the first exception of a piece that has more than two, or two in one lane.
constexpr u32 RARE = 1u << 31;

DEVICE u32 own_exception(int word, int byte, u32 shortfall) {
    return 1 << word | byte << BYTE_AT | threadIdx.x % 32 << LANE_AT | shortfall << SHORTFALL_AT;
}

DEVICE u32 lane_of(u32 exception) { return (exception >> LANE_AT) % 32; }

DEVICE u32 if_own(u32 exception) { return lane_of(exception) == threadIdx.x % 32 ? exception : 0; }

// A lane's share of a piece. A word has a byte of four weights from every 8 columns: two from lane % 4 * 2 in
// row lane / 4, and the same two in the row 8 on.
struct Bytes {
    alignas(16) u32 low[WORDS];
    u32 high[WORDS];

    // `first` is the piece's first weight, in rows of `k`.
    DEVICE void load_plain(const bf16* first, int k) {
        const u32* row = (const u32*)(first + threadIdx.x % 32 / 4 * k) + threadIdx.x % 4;
        UNROLL for (int i = 0; i < WORDS; i++) {
            u32 upper = row[4 * i], lower = row[4 * k + 4 * i];
            low[i] = __byte_perm(upper, lower, 0x6420), high[i] = __byte_perm(upper, lower, 0x7531);
        }
    }

    // All but the exceptions.
    DEVICE void load(const Piece& piece) {
        int lane = threadIdx.x % 32;
        alignas(16) u32 codes[PIECE_STEPS];
        UNROLL for (int i = 0; i < PIECE_STEPS / 4; i++) ((uint4*)codes)[i] = piece.codes[i][lane];
        u32 bases = __byte_perm(piece.bases[lane / 4], 0, 0x1100);
        UNROLL for (int i = 0; i < WORDS / 4; i++) ((uint4*)low)[i] = piece.low[i][lane];
        UNROLL for (int i = 0; i < WORDS; i++) {
            high[i] = (__funnelshift_l(codes[i / 2], codes[i / 2], i % 2 * 4) & CODE_BITS) + bases;
        }
    }

    // For an exception of this lane's, or zero.
    DEVICE void mend(u32 exception) {
        u32 shortfall = (exception >> SHORTFALL_AT) % 128 << (exception >> BYTE_AT) % 4 * 8;
        UNROLL for (int i = 0; i < WORDS; i++) {
            asm("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p sub.u32 %0, %0, %2; }" : "+r"(high[i]) : "r"(exception & 1 << i), "r"(shortfall));
        }
    }

    // As the first operand of `mma`.
    DEVICE void widen(int step, u32 (&pairs)[4]) const {
        UNROLL for (int i = 0; i < 4; i++) {
            pairs[i] = __byte_perm(low[2 * step + i / 2], high[2 * step + i / 2], i % 2 ? 0x7362 : 0x5140);
        }
    }
};
