// attention: the same as attention_hopper.cu, on mma.sync and cp.async for sm_80 and later.
// Shapes: see attention.cuh; an item has up to 64 queries.
// Layout: four warps hold one tile of keys and one of values; each loads while the other is read.
// Needs:  two tiles and 128 parked outputs of shared memory.
// Bound and check: as attention_hopper.cu.
#include "attention.cuh"

constexpr int THREADS = 128;

DEVICE void start_copy(const Args& a, const Work& work, u32 to, int tile, bool values) {
    _Pragma("unroll 2") for (int p = 0; p < TILE_PAGES; p++) {
        const char* block = a.pool + block_offset(work.page(a, tile * TILE_PAGES + p), work.head, values);
        UNROLL for (u32 pass = 0; pass < BLOCK_BYTES; pass += THREADS * 16) {
            u32 at = pass + threadIdx.x * 16;
            asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to + p * BLOCK_BYTES + at),
                         "l"(block + at)
                         : "memory");
        }
    }
}

// Afterwards the tile that was loading can be read, and the one that was read can be overwritten.
DEVICE void finish_copy() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

DEVICE void multiply_keys(Scores& s, const Queries& q, u32 keys) {
    u32 lane = threadIdx.x % 32, b[4];
    UNROLL for (int j = 0; j < PADDED_DIM / 32; j++) {
        UNROLL for (int n = 0; n < TILE_KEYS / 8; n++) {
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
                         : "r"(keys + chunk_offset(lane % 8, 4 * j + lane / 8) + n * TOKEN_GROUP_BYTES)
                         : "memory");
            mma(s + 4 * n, q[2 * j], b[0], b[1]);
            mma(s + 4 * n, q[2 * j + 1], b[2], b[3]);
        }
    }
}

DEVICE void multiply_values(Outputs& o, const Weights& p, u32 values) {
    u32 lane = threadIdx.x % 32, b[4];
    UNROLL for (int j = 0; j < TILE_KEYS / 16; j++) {
        UNROLL for (int n = 0; n < PADDED_DIM / 16; n++) {
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
                         : "r"(values + chunk_offset(lane % 16, 2 * n + lane / 16) + j * BLOCK_BYTES)
                         : "memory");
            mma(o + 8 * n, p[j], b[0], b[1]);
            mma(o + 8 * n + 4, p[j], b[2], b[3]);
        }
    }
}

KERNEL void __launch_bounds__(THREADS) attention(const __grid_constant__ Args a) {
    extern __shared__ float4 memory[];
    u32 keys = shared_address(memory + THREADS * PADDED_DIM / 8), values = keys + TILE_BYTES;
    wait_for_inputs();

    Work work;
    auto run_segment = [&](const Queries& q, Softmax& softmax, Outputs& o, int first_tile, int end_tile) {
        ROLLED for (int tile = first_tile; tile < end_tile; tile++) {
            Scores s = {};
            Weights p;
            float shrink[2];
            finish_copy();
            start_copy(a, work, values, tile, true);
            multiply_keys(s, q, keys);
            softmax.weigh(a, s, tile, shrink);
            shrink_outputs(o, shrink);
            round_weights(s, p);
            finish_copy();
            if (tile + 1 < work.end_tile) start_copy(a, work, keys, tile + 1, false);
            multiply_values(o, p, values);
        }
    };
    for (int round = 0; work.take(a, round); round++) {
        if (work.first_tile < work.end_tile) start_copy(a, work, keys, work.first_tile, false);
        attend<THREADS>(a, work, threadIdx.x / 32 * 16, memory + threadIdx.x, run_segment);
    }
}
