// The layout of one layer's KV pool: [page][KV head][keys, values][block].
// A block holds PAGE_TOKENS x PADDED_DIM bf16 as swizzled atoms of 8 tokens x 64 dimensions, token
// group first. That is the form in which the tensor cores read it, so a tile of keys is just its
// pages' blocks, copied end to end. Dimensions from HEAD_DIM to PADDED_DIM are zero.
#pragma once
#include "step.cuh"

constexpr int GROUP = HEADS / KV_HEADS;
constexpr u32 TOKEN_GROUP_BYTES = 8 * PADDED_DIM * 2;
constexpr u32 BLOCK_BYTES = PAGE_TOKENS * PADDED_DIM * 2;

DEVICE u64 block_offset(int page, int head, bool values) {
    return (((u64)page * KV_HEADS + head) * 2 + values) * BLOCK_BYTES;
}

// The place of dimensions [8 * chunk, 8 * chunk + 8) of a token, in a block or a tile of blocks.
DEVICE u32 chunk_offset(u32 token, u32 chunk) {
    return token / 8 * TOKEN_GROUP_BYTES + chunk / 8 * 1024 + token % 8 * 128 +
           ((chunk ^ token) % 8) * 16;
}
