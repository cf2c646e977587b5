// index_append: normalises and turns each token's key for the indexer, and files it in its page.
// Shapes: a warp a token; projected [tokens, stride] bf16; an indexer's part of a page is [PAGE_TOKENS, INDEX_DIM] bf16.
// Needs:  INDEX_DIM % 8 == 0, from ROPE_DIM to 256.
// Bound:  launch latency.
// Check:  the reference checks of the sparse families.
#include "common/norm.cuh"
#include "latent/rotary.cuh"
#include "step/step.cuh"

struct Args {
    const bf16* projected;
    Norm norm;
    const float* bias;  // of the norm
    Rotary rotary;
    const Place* places;
    char* pool;
    u64 page_stride;
    int tokens, stride;
};

KERNEL void __launch_bounds__(128) index_append(const __grid_constant__ Args a) {
    start_next_kernel();
    int t = (blockIdx.x * blockDim.x + threadIdx.x) / 32, dim = threadIdx.x % 32 * 8;
    bool is_real = dim < INDEX_DIM;
    wait_for_inputs();
    if (t >= a.tokens) return;

    Eight x = is_real ? a.rotary.load(a.projected + (u64)t * a.stride, dim) : Eight{};
    float sum = 0;
    UNROLL for (int i = 0; i < 8; i++) sum += x.v[i];
    float mean = sum_lanes<32>(sum) / INDEX_DIM;
    UNROLL for (int i = 0; i < 8; i++) x.v[i] -= is_real ? mean : 0;
    float inverse_deviation = rsqrtf(sum_lanes<32>(add_squares(0, x)) / INDEX_DIM + a.norm.epsilon);

    Place place = a.places[t];
    if (!is_real || place.page < 0) return;
    x = normed(x, inverse_deviation, a.rotary.load(a.norm.gain, dim));
    add(x, a.rotary.load(a.bias, dim));
    store8((bf16*)(a.pool + place.page * a.page_stride) + place.in_page * INDEX_DIM + dim, a.rotary.turned(x, t, dim));
}
