// fold_latent: folds the segments of the items that latent_attention has split, as one block would have.
// Shapes: see latent_work.cuh. A block takes the place of one part, and folds its share of the item's queries,
//         with a warp for every 128 dimensions of each.
// Needs:  the parts at the end of their list of items.
// Bound:  latency; L2, from which it reads each partial once.
// Check:  the checks of latent attention.
#include "latent/latent_work.cuh"

constexpr int THREADS = 512, QUERY_THREADS = PADDED_LATENT / 4;
// How many loads are in flight together.
constexpr int AT_ONCE = 8;

DEVICE void fold_query(const Args& a, const AttentionItem& item, int query) {
    int quad = threadIdx.x % QUERY_THREADS, parts = (keys_of(item, item.queries - 1) + SEGMENT_KEYS - 1) / SEGMENT_KEYS;
    Fold fold;
    float4 sum = {};
    ROLLED for (int first = 0; first < parts; first += AT_ONCE) {
        float4 sums[AT_ONCE];
        float2 softmax[AT_ONCE];
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            u32 partial = item.first_partial + min(first + i, parts - 1) * item.queries + query;
            const float* from = a.partials + (u64)partial * PARTIAL_FLOATS;
            sums[i] = __ldcg((const float4*)from + quad), softmax[i] = __ldcg((const float2*)(from + PADDED_LATENT));
        }
        UNROLL for (int i = 0; i < AT_ONCE && first + i < parts; i++) {
            fold.add(softmax[i]);
            float4 next = sums[i];
            sum = {fold.join(sum.x, next.x), fold.join(sum.y, next.y), fold.join(sum.z, next.z), fold.join(sum.w, next.w)};
        }
    }
    // A partial has each 32 dimensions as four lanes wrote them: the first four of each lane's eight, then the others.
    int dim = quad / 8 * 32 + quad % 4 * 8 + quad / 4 % 2 * 4;
    float factor = fold.factor();
    bf16* out = a.out + (u64)(u32)(item.first_token * HEADS + item.first_query + query) * QUERY_DIM + dim;
    if (dim < LATENT_DIM) *(uint2*)out = {pack(sum.x * factor, sum.y * factor), pack(sum.z * factor, sum.w * factor)};
}

KERNEL void __launch_bounds__(THREADS) fold_latent(const __grid_constant__ Args a) {
    constexpr int QUERIES = THREADS / QUERY_THREADS;
    start_next_kernel();
    // With few items, several blocks take the place of each.
    int units = a.units(), blocks = max((int)gridDim.x / max(units, 1), 1), seat = threadIdx.x / QUERY_THREADS;
    for (int unit = units - 1 - blockIdx.x / blocks; unit >= 0 && seat < QUERIES; unit -= gridDim.x) {
        AttentionItem item = a.item(unit);
        if (!item.parts) break;
        wait_for_inputs();
        int first = (blockIdx.x % blocks * QUERIES + seat) * item.parts + item.part;
        for (int query = first; query < item.queries; query += blocks * QUERIES * item.parts) fold_query(a, item, query);
    }
    wait_for_inputs();
}
