// latent_append: makes each token's entry and files it in its page, and normalises what its queries are made from.
// Shapes: a block a token; projected [tokens, stride] bf16 has the latent, the rotary key, and `bottleneck` values
//         that become out [tokens, bottleneck]; pool as in entries.cuh.
// Needs:  bottleneck % 8 == 0. Attention multiplies a page's unwritten entries by zero, so they are cleared
//         here when the page is first used: they could be NaN.
// Bound:  launch latency; memory, 4 * tokens * (QUERY_DIM + bottleneck) bytes.
// Check:  the reference checks of the latent families, and those that poison the pool.
#include "common/norm.cuh"
#include "latent/entries.cuh"
#include "latent/rotary.cuh"

struct Args {
    const bf16* projected;
    Optional<const float> bias;
    Norm latent_norm, bottleneck_norm;
    Rotary rotary;
    const Place* places;
    Optional<bf16> out;
    char* pool;
    u64 page_stride;
    int stride, bottleneck;
};

constexpr int THREADS = 256;

KERNEL void __launch_bounds__(THREADS) latent_append(const __grid_constant__ Args a) {
    __shared__ float warp_sums[2][THREADS / 32];
    start_next_kernel();
    int t = blockIdx.x, chunk = threadIdx.x;
    const bf16* row = a.projected + (u64)t * a.stride;
    auto load = [&](int column) {
        Eight x = load8(row + column);
        if (a.bias) add(x, load8(a.bias + column));
        return x;
    };
    wait_for_inputs();

    Place place = a.places[t];
    bool is_latent = 8 * chunk < LATENT_DIM;
    Eight x = is_latent ? load(8 * chunk) : Eight{};
    float squares = 0;
    for (int i = 8 * chunk; i < a.bottleneck; i += 8 * THREADS) squares = add_squares(squares, load(QUERY_DIM + i));
    float inverse_rms = rsqrtf(sum_block<THREADS>(squares, warp_sums[0]) / a.bottleneck + a.bottleneck_norm.epsilon);
    for (int i = 8 * chunk; i < a.bottleneck; i += 8 * THREADS) {
        store8(a.out + (u64)t * a.bottleneck + i, normed(load(QUERY_DIM + i), inverse_rms, load8(a.bottleneck_norm.gain + i)));
    }

    inverse_rms = rsqrtf(sum_block<THREADS>(add_squares(0, x), warp_sums[1]) / LATENT_DIM + a.latent_norm.epsilon);
    if (place.page < 0 || chunk >= 8 * ENTRY_ATOMS) return;
    if (is_latent) x = normed(x, inverse_rms, load8(a.latent_norm.gain + 8 * chunk));
    int dim = 8 * (chunk - ROTARY_CHUNK);
    if (0 <= dim && dim < ROPE_DIM) {
        x = a.rotary.load(row + LATENT_DIM, dim);
        if (a.bias) add(x, a.rotary.load(a.bias + LATENT_DIM, dim));
        x = a.rotary.turned(x, t, dim);
    }

    char* page = a.pool + place.page * a.page_stride;
    UNROLL for (int pair = 0; pair < 4; pair++) {
        int to_chunk = dim < 0 ? chunk / 4 * 4 + pair : chunk, to_pair = dim < 0 ? chunk % 4 : pair;
        ((u32*)(page + chunk_offset(place.in_page, to_chunk)))[to_pair] = pack(x.v[2 * pair], x.v[2 * pair + 1]);
    }
    for (int token = place.in_page + 1; place.clear_tail && token < PAGE_TOKENS; token++) {
        *(uint4*)(page + chunk_offset(token, chunk)) = {};
    }
}
