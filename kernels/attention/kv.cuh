// The layout of one layer's part of a page: [KV head][keys, values][block]. If INTERLEAVE layers share a
// plane, their heads take turns.
// A block holds PAGE_TOKENS x PADDED_DIM bf16 as swizzled atoms of 8 tokens x 64 dimensions, token
// group first. That is the form in which the tensor cores read it, so a tile of keys is just its
// pages' blocks, copied end to end. Dimensions from HEAD_DIM to PADDED_DIM are zero.
// With FP8_KV the pool has each value as one FP8 byte, in the same order, and keys and
// queries are spread over all of PADDED_DIM by rope_append.cu.
#pragma once
#include "step/step.cuh"

constexpr int GROUP = HEADS / KV_HEADS;
constexpr u32 TOKEN_GROUP_BYTES = 8 * PADDED_DIM * 2;
constexpr u32 BLOCK_BYTES = PAGE_TOKENS * PADDED_DIM * 2;

constexpr u32 SHRINKAGE = FP8_KV ? 2 : 1;
constexpr u32 STORED_BLOCK_BYTES = BLOCK_BYTES / SHRINKAGE;

// Queries and softmax weights have the type in which the tensor cores get keys and values: bf16, or
// f16 with FP8_KV.
DEVICE u32 pack_operands(float low, float high) {
#if FP8_KV
    u32 pair;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return pack(low, high);
#endif
}

DEVICE u32 block_in_page(int head, bool values) { return (head * INTERLEAVE * 2 + values) * STORED_BLOCK_BYTES; }

// The place of dimensions [8 * chunk, 8 * chunk + 8) of a token, in a block or a tile of bf16.
DEVICE u32 chunk_offset(u32 token, u32 chunk, u32 token_group_bytes = TOKEN_GROUP_BYTES) {
    return token / 8 * token_group_bytes + chunk / 8 * 1024 + token % 8 * 128 +
           ((chunk ^ token) % 8) * 16;
}

constexpr int CHUNKS = PADDED_DIM / 8;

struct alignas(16 / SHRINKAGE) StoredChunk {
    u32 words[4 / SHRINKAGE];
};

DEVICE StoredChunk& stored(char* page, int head, bool values, int token, int chunk) {
    return *(StoredChunk*)(page + block_in_page(head, values) + chunk_offset(token, chunk) / SHRINKAGE);
}
