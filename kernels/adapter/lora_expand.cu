// lora_expand: y += B * (scale * reduced), for each row that has an adapter. With ACTIVATES it leaves y alone,
//              and writes the activation of activate.cu, for the rows without an adapter too.
// Shapes: y [rows, heads, outputs of all parts] bf16, or f32 with IN_F32; tiles of up to 8 * GROUPS rows. With
//         ACTIVATES, y and bias have 8 gate columns and then their 8 up columns; activated [rows, outputs of one part].
// Layout: a block takes in turn one span of one tile's columns, and a warp a strip of 64 of those at a time. A lane
//         has 8 neighbouring columns of 2 of every 8 rows, and reads 4 neighbouring ranks of both operands.
// Needs:  outputs % 8 == 0 unless IN_F32; 256 * GROUPS bytes of shared memory for each chunk of each part.
// Bound:  memory, 32 * outputs bytes a chunk of each adapter, and 4 * outputs bytes a row.
// Check:  the checks of adapters; a row without an adapter is bit-equal to gemm's own activation.
#include "adapter/lora.cuh"
#include "common/activation.cuh"

struct Args {
    LoraSite site;
    void* y;
    Optional<const float> bias;
    Optional<bf16> activated;
    Activation activation;
    int row_stride, head_stride;
    int runs;       // of a strip for each warp, which together have all columns
    int spans_min;  // of one tile
};

constexpr int WARPS = 8;
constexpr int ROWS = 8 * GROUPS;
constexpr int STRIP_COLUMNS = 64;
// The parts that a lane has at once: a gate and its up.
constexpr int SIDES = ACTIVATES ? 2 : 1;
// The groups whose loads are on their way together.
constexpr int BATCH = GROUPS < 4 / SIDES ? GROUPS : 4 / SIDES;

// What a block keeps of its tile.
struct Work {
    LoraEntry entries[4];
    int rows[ROWS];
};

// A lane's 8 columns.
struct Strip {
    int part = 0, column, in_y = 0;
    bool is_there;

    DEVICE Strip(const LoraSite& site, int index) {
        ROLLED for (; !ACTIVATES && part + 1 < site.parts; in_y += site.outputs[part++]) {
            int strips = (site.outputs[part] + STRIP_COLUMNS - 1) / STRIP_COLUMNS;
            if (index < strips) break;
            index -= strips;
        }
        column = index * STRIP_COLUMNS + threadIdx.x % 32 / 4 * 8;
        in_y += SIDES * column;
        is_there = column < site.outputs[part];
    }
};

// One chunk of B, for a lane's columns.
struct Factor {
    uint4 ranks[4];

    DEVICE void load(const LoraSite& site, int slot, const LoraEntry& entry, const Strip& strip, int part, int chunk) {
        int stride = site.padded_outputs(part);
        const bf16* first = site.b(slot, entry, part, chunk) + threadIdx.x % 4 * 4 * stride + strip.column;
        UNROLL for (int i = 0; i < 4; i++) {
            ranks[i] = strip.is_there && chunk < entry.chunks ? *(const uint4*)(first + i * stride) : uint4{};
        }
    }

    // sums[j] has columns 2 j and 2 j + 1, each of a lane's two rows.
    DEVICE void multiply(float (&sums)[4][4], uint2 scaled) const {
        auto pair = [&](float* sum, u32 r0, u32 r1, u32 r2, u32 r3) {
            u32 columns[4] = {__byte_perm(r0, r1, 0x5410), __byte_perm(r0, r1, 0x7632),
                              __byte_perm(r2, r3, 0x5410), __byte_perm(r2, r3, 0x7632)};
            mma(sum, columns, scaled.x, scaled.y);
        };
        pair(sums[0], ranks[0].x, ranks[1].x, ranks[2].x, ranks[3].x);
        pair(sums[1], ranks[0].y, ranks[1].y, ranks[2].y, ranks[3].y);
        pair(sums[2], ranks[0].z, ranks[1].z, ranks[2].z, ranks[3].z);
        pair(sums[3], ranks[0].w, ranks[1].w, ranks[2].w, ranks[3].w);
    }
};

// Adds the splits in order, and leaves them scaled and in bf16 as [chunks, parts, ROWS, 16].
DEVICE void scale_reduced(const LoraSite& site, const Work& work, int head, int chunks, uint2* scaled) {
    for (u32 i = threadIdx.x; i < chunks * site.parts * ROWS * 4; i += blockDim.x) {
        int part = i / (4 * ROWS) % site.parts, chunk = i / (4 * ROWS) / site.parts;
        if (chunk >= work.entries[part].chunks) continue;
        const float4* first = (const float4*)site.reduced_at(work.rows[i / 4 % ROWS], head, part, 0, chunk) + i % 4;
        float4 splits[SPLITS_MAX], sum = {};
        UNROLL for (int s = 0; s < SPLITS_MAX; s++) splits[s] = s < site.splits ? first[s * site.chunks_max * 4] : float4{};
        UNROLL for (int s = 0; s < SPLITS_MAX; s++) {
            sum.x += splits[s].x, sum.y += splits[s].y, sum.z += splits[s].z, sum.w += splits[s].w;
        }
        float scale = work.entries[part].scale;
        scaled[i] = {pack(sum.x * scale, sum.y * scale), pack(sum.z * scale, sum.w * scale)};
    }
    __syncthreads();
}

DEVICE Eight update_of(const float (&sums)[4][4], int half) {
    Eight update;
    UNROLL for (int i = 0; i < 8; i++) update.v[i] = sums[i / 2][i % 2 * 2 + half];
    return update;
}

DEVICE void store_activated(const Args& a, const Strip& strip, int row, const uint4 (&y)[SIDES]) {
    Eight gate = widen(y[0]), up = widen(y[SIDES - 1]);
    if (a.bias) {
        add(gate, load8(a.bias + strip.in_y));
        add(up, load8(a.bias + strip.in_y + 8));
    }
    with_constant(a.activation, [&](Activation activation) {
        UNROLL for (int i = 0; i < 8; i++) gate.v[i] = gated(activation, gate.v[i], up.v[i]);
    });
    store8(a.activated + (u64)row * a.site.outputs[0] + strip.column, gate);
}

KERNEL void __launch_bounds__(32 * WARPS, GROUPS == 1 ? 3 : 2) lora_expand(const __grid_constant__ Args a) {
    extern __shared__ uint2 scaled[];
    __shared__ Work work;
    start_next_kernel();
    const LoraSite& site = a.site;
    LoraTiles tiles = *site.tiles;
    u32 lane = threadIdx.x % 32, heads = site.heads, units = tiles.count * heads;
    // With few tiles no block gets a second span, and all get about as many runs.
    u32 runs = a.runs, runs_each = (runs - 1) / max(a.spans_min, gridDim.x / max(units, 1)) + 1;
    u32 spans = (runs - 1) / runs_each + 1;

    for (u32 item = blockIdx.x; item < units * spans; item += gridDim.x) {
        int head = item / spans % heads;
        const LoraTile& tile = site.tiles->list()[item / spans / heads];
        int slot = tile.slot, count = tile.count;
        if (!ACTIVATES && slot < 0) continue;
        __syncthreads();
        if (threadIdx.x < site.parts) work.entries[threadIdx.x] = site.entry(tile, head, threadIdx.x);
        if (threadIdx.x / 32 == 1 && lane < ROWS) work.rows[lane] = tile.row(lane);
        __syncthreads();

        u32 first_run = item % spans * runs_each;
        ROLLED for (u32 run = first_run; run < min(first_run + runs_each, runs); run++) {
            Strip strip(site, run * WARPS + threadIdx.x / 32);
            Factor factors[SIDES];
            UNROLL for (int side = 0; side < SIDES; side++) {
                factors[side].load(site, slot, work.entries[strip.part + side], strip, strip.part + side, 0);
            }
            if (run == first_run) wait_for_inputs();
            bool is_stored = strip.is_there && (ACTIVATES || work.entries[strip.part].chunks > 0);

            ROLLED for (int first = 0; first < (GROUPS == 1 ? 1 : count); first += 8 * BATCH) {
                auto index = [&](int group, int half) { return first + 8 * group + lane % 4 * 2 + half; };
                auto place = [&](int at) { return (u64)work.rows[at] * a.row_stride + head * a.head_stride + strip.in_y; };
                uint4 y[BATCH][2][SIDES] = {};
                UNROLL for (int i = 0; !IN_F32 && i < BATCH * 2 * SIDES; i++) {
                    int group = i / SIDES / 2, half = i / SIDES % 2, side = i % SIDES, at = index(group, half);
                    if (is_stored && at < count) y[group][half][side] = ((const uint4*)((const bf16*)a.y + place(at)))[side];
                }
                if (run == first_run && first == 0) scale_reduced(site, work, head, tiles.chunks, scaled);

                UNROLL for (int group = 0; group < BATCH; group++) {
                    if (first + 8 * group >= count) break;
                    UNROLL for (int side = 0; side < SIDES; side++) {
                        int part = strip.part + side, chunks = work.entries[part].chunks;
                        if (chunks == 0) continue;
                        const uint2* operand = scaled + (part * ROWS + first + 8 * group) * 4 + lane;
                        float sums[4][4] = {};
                        factors[side].multiply(sums, *operand);
                        ROLLED for (int chunk = 1; chunk < chunks; chunk++) {
                            Factor further;
                            further.load(site, slot, work.entries[part], strip, part, chunk);
                            further.multiply(sums, operand[chunk * site.parts * ROWS * 4]);
                        }
                        UNROLL for (int half = 0; half < 2; half++) {
                            Eight sum = update_of(sums, half);
                            UNROLL for (int i = 0; IN_F32 && i < 8; i++) {
                                bool is_there = index(group, half) < count && strip.column + i < site.outputs[part];
                                if (is_there) ((float*)a.y)[place(index(group, half)) + i] += sum.v[i];
                            }
                            add(sum, widen(y[group][half][side]));
                            y[group][half][side] = narrow(sum);
                        }
                    }
                    UNROLL for (int half = 0; !IN_F32 && half < 2; half++) {
                        int at = index(group, half);
                        if (!is_stored || at >= count) continue;
                        if (ACTIVATES) store_activated(a, strip, work.rows[at], y[group][half]);
                        else *(uint4*)((bf16*)a.y + place(at)) = y[group][half][0];
                    }
                }
            }
        }
    }
    if (blockIdx.x == 0 && threadIdx.x == 0) wait_for_inputs();
}
