// lora_shrink: reduced = A * x, for each row that has an adapter. It follows the matmul of the same x, and
//              runs beside it if that is one of our own.
// Shapes: x [rows, heads, inputs] bf16; tiles of up to 8 * GROUPS rows.
// Layout: a block takes in turn one split of k, for one chunk of one matrix and one tile. Its warps take a
//         share each, and are added in order; lora_expand adds the splits. A lane reads 8 neighbouring
//         values of k, which is the same shuffle of k for both operands.
// Needs:  inputs % 8 == 0.
// Bound:  memory, 32 * inputs bytes a chunk of each adapter, and 2 * inputs bytes a row.
// Check:  the checks of adapters; the order of each sum is fixed by `inputs` alone.
#include "adapter/lora.cuh"

struct Args {
    LoraSite site;
    const bf16* x;
    Optional<const int> sources;  // for each row, the row of x that it reads, if that is not its own
    int row_stride, head_stride;
    bool x_is_ready;  // whether all but the kernel just before have ended, and that one leaves x alone
};

constexpr int WARPS = 8;
constexpr int STEP_K = 32 * WARPS;
// The steps whose loads are on their way together.
constexpr int BATCH = GROUPS == 1 ? 4 : 2;

KERNEL void __launch_bounds__(32 * WARPS, 3) lora_shrink(const __grid_constant__ Args a) {
    __shared__ float shares[WARPS][8 * GROUPS][CHUNK_RANKS];
    start_next_kernel();
    const LoraSite& site = a.site;
    LoraTiles tiles = *site.tiles;
    u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    u32 parts = site.parts, splits = site.splits, heads = site.heads, items = tiles.count * heads * splits * parts;

    for (u32 item = blockIdx.x; item < items * tiles.chunks; item += gridDim.x) {
        int chunk = item / items, part = item % parts, split = item / parts % splits;
        u32 unit = item % items / (parts * splits);
        int head = unit % heads;
        const LoraTile& tile = site.tiles->list()[unit / heads];
        int slot = tile.slot, count = tile.count;
        LoraEntry entry = site.entry(tile, head, part);
        const bf16* x[GROUPS];
        UNROLL for (int g = 0; g < GROUPS; g++) {
            int row = tile.row(8 * g + lane / 4);
            x[g] = a.x + (u64)(a.sources ? a.sources[row] : row) * a.row_stride + head * a.head_stride;
        }
        if (chunk >= entry.chunks) continue;
        const bf16 *upper = site.a(slot, entry, part, chunk) + lane / 4 * site.inputs, *lower = upper + 8 * site.inputs;
        if (!a.x_is_ready) wait_for_inputs();

        float sums[GROUPS][4] = {};
        int stride = splits * STEP_K;
        ROLLED for (int first = split * STEP_K + 32 * warp; first < site.inputs; first += BATCH * stride) {
            uint4 uppers[BATCH], lowers[BATCH], xs[BATCH][GROUPS];
            UNROLL for (int s = 0; s < BATCH; s++) {
                int k = first + s * stride + lane % 4 * 8;
                auto load = [&](const bf16* row, bool is_there) { return is_there && k < site.inputs ? *(const uint4*)(row + k) : uint4{}; };
                uppers[s] = load(upper, true), lowers[s] = load(lower, true);
                UNROLL for (int g = 0; g < GROUPS; g++) xs[s][g] = load(x[g], 8 * g + lane / 4 < count);
            }
            UNROLL for (int s = 0; s < BATCH; s++) {
                if (first + s * stride >= site.inputs) break;
                UNROLL for (int g = 0; g < GROUPS; g++) {
                    mma(sums[g], {uppers[s].x, lowers[s].x, uppers[s].y, lowers[s].y}, xs[s][g].x, xs[s][g].y);
                    mma(sums[g], {uppers[s].z, lowers[s].z, uppers[s].w, lowers[s].w}, xs[s][g].z, xs[s][g].w);
                }
            }
        }

        UNROLL for (int i = 0; i < 4 * GROUPS; i++) {
            shares[warp][i / 4 * 8 + lane % 4 * 2 + i % 2][lane / 4 + i / 2 % 2 * 8] = sums[i / 4][i % 4];
        }
        __syncthreads();
        for (int i = threadIdx.x; i < count * CHUNK_RANKS; i += blockDim.x) {
            int index = i / CHUNK_RANKS, rank = i % CHUNK_RANKS;
            float total = 0;
            UNROLL for (int w = 0; w < WARPS; w++) total += shares[w][index][rank];
            site.reduced_at(tile.rows[index], head, part, split, chunk)[rank] = total;
        }
        __syncthreads();
    }
    // The other blocks end now, and make room for the next kernel's.
    if (blockIdx.x == 0 && threadIdx.x == 0) wait_for_inputs();
}
