// The layout of one latent layer's part of a page. A token's entry is its latent, with zeros up to
// PADDED_LATENT, and then its rotary key, with zeros up to an atom. A page holds its entries as swizzled
// atoms of 8 tokens x 64 dimensions, token group first, so a tile of keys is its pages copied end to end.
//
// Within every 32 dimensions of the latent, the pair 4 * i + j is stored at place 4 * j + i. The pairs that
// one lane has in wgmma's operands and sums are then 8 neighbouring dimensions of a query or an output.
#pragma once
#include "step/step.cuh"

constexpr int ATOM_DIM = 64;
constexpr int PADDED_LATENT = (LATENT_DIM + 127) / 128 * 128;
constexpr int ENTRY_ATOMS = PADDED_LATENT / ATOM_DIM + 1;
constexpr u32 TOKEN_GROUP_BYTES = ENTRY_ATOMS * 1024;
constexpr u32 PAGE_BYTES = PAGE_TOKENS / 8 * TOKEN_GROUP_BYTES;
constexpr int ROTARY_CHUNK = PADDED_LATENT / 8;  // the first
constexpr int QUERY_DIM = LATENT_DIM + ROPE_DIM;

// The place of dimensions [8 * chunk, 8 * chunk + 8) of a token, in a page or a tile.
DEVICE u32 chunk_offset(u32 token, u32 chunk, u32 token_group_bytes = TOKEN_GROUP_BYTES) {
    return token / 8 * token_group_bytes + chunk / 8 * 1024 + token % 8 * 128 + ((chunk ^ token) % 8) * 16;
}
