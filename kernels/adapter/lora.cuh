// What the kernels of LoRA adapters share. A matmul's update is B * (scale * A * x), and its rank is cut into
// chunks of 16. crates/cuda/src/adapters lays out the slots and lists the tiles.
#pragma once
#include "common/common.cuh"

constexpr int CHUNK_RANKS = 16;

// Rows that have one adapter and one expert. The tensor cores take 8 at a time, and sum each one by itself.
SHARED struct alignas(16) LoraTile {
    int slot;  // negative for rows with no adapter
    int expert, count, unused;
    int rows[32];

    // The last row stands in for those that are not there.
    DEVICE int row(int index) const { return rows[min(index, count - 1)]; }
};

SHARED struct alignas(16) LoraTiles {
    int count;
    int chunks;  // of the highest rank among their adapters
    int rows, unused;

    DEVICE LoraTile* list() { return (LoraTile*)(this + 1); }
};

// A slot starts with one of these for each matrix. Each chunk is A [16, inputs] and then the transpose of
// B [16, outputs], in bf16, with the outputs padded to a multiple of 8.
SHARED struct alignas(16) LoraEntry {
    u64 offset;  // of the first chunk, in bytes from the start of the slot
    int chunks;  // none if the adapter leaves the matrix alone
    float scale;
};

// One matmul. It is joined from up to 4 parts, and may have those for each expert or for each head.
SHARED struct LoraSite {
    LoraTiles* tiles;
    const char* slots;
    u64 slot_bytes;
    float* reduced;  // A * x, as [rows, heads, parts, splits, chunks_max * 16]
    int first_matrix, heads, parts, inputs, splits, chunks_max;
    int outputs[4];

    DEVICE LoraEntry entry(const LoraTile& tile, int head, int part) const {
        if (tile.slot < 0) return {};
        const LoraEntry* entries = (const LoraEntry*)(slots + tile.slot * slot_bytes);
        return entries[first_matrix + (tile.expert * heads + head) * parts + part];
    }
    DEVICE int padded_outputs(int part) const { return (outputs[part] + 7) & ~7; }
    DEVICE const bf16* a(int slot, const LoraEntry& entry, int part, int chunk) const {
        return (const bf16*)(slots + slot * slot_bytes + entry.offset) + chunk * CHUNK_RANKS * (inputs + padded_outputs(part));
    }
    DEVICE const bf16* b(int slot, const LoraEntry& entry, int part, int chunk) const {
        return a(slot, entry, part, chunk) + CHUNK_RANKS * inputs;
    }
    DEVICE float* reduced_at(int row, int head, int part, int split, int chunk) const {
        return reduced + (((((u64)row * heads + head) * parts + part) * splits + split) * chunks_max + chunk) * CHUNK_RANKS;
    }
};
