// add_norm: ends one block and opens the next. It adds the block's branch to the residual stream,
//           x = (x + branch_scale * post(sum of terms)) * scale, and then writes each output, which
//           is x after an RMS norm of its own.
// Shapes: a block of NORM_THREADS a row; residual, terms and outputs [rows, HIDDEN] bf16; gains and
//         biases f32. With `picks`, output row i is made from the token that row i of the logits follows.
//         With TOP_K, the last term is a mixture of that many of its rows, which experts made, and with
//         HAS_SHARED of one more. With ADDS_FEATURES, an image's placeholder also gets its row of `features`.
// Needs:  HIDDEN % 8 == 0; TERMS <= 2 and OUTPUTS <= 4. Only with NORMS_TERMS may a term have a
//         norm, and only with NORMS_SUM is there a `post`.
// Bound:  memory, 2 * rows * HIDDEN * (2 + TERMS + TOP_K + OUTPUTS) bytes; latency for small batches.
// Check:  the reference checks; the order of each sum is fixed by HIDDEN alone.
#include "common/fp8.cuh"
#include "common/norm.cuh"
#include "moe/mix.cuh"
#include "step/step.cuh"

SHARED struct Term {
    Optional<const bf16> values;
    Optional<const float> bias;
    Norm norm;
};

SHARED struct Output {
    Optional<bf16> to;
    Norm norm;
    int stride;  // from one row of bf16 to the next
    Operand format;
};

struct Args {
    bf16* residual;
    Term terms[2];
    Mixture mixture;
    Norm post;
    Output outputs[4];
    Optional<Step> picks;
    Step* step;
    Optional<const bf16> features;
    int feature_stride;
    float branch_scale, scale;
    bool updates_residual;
};

constexpr int PASSES = (HIDDEN / 8 + NORM_THREADS - 1) / NORM_THREADS;

// A thread's share of a row.
typedef Eight Share[PASSES];

DEVICE int column(int pass) { return (pass * NORM_THREADS + (int)threadIdx.x) * 8; }

#define EACH_PASS(p) UNROLL for (int p = 0; p < PASSES; p++) if (column(p) < HIDDEN)

DEVICE void load_gain(Share& gain, const Norm& norm) {
    if (!norm.gain) return;
    EACH_PASS(p) gain[p] = load8(norm.gain + column(p));
}

// Each call in a kernel needs its own `warp_sums`.
DEVICE float mean_square(const Share& x, float* warp_sums) {
    float squares = 0;
    EACH_PASS(p) squares = add_squares(squares, x[p]);
    return sum_block<NORM_THREADS>(squares, warp_sums) / HIDDEN;
}

DEVICE void apply_norm(Share& x, float mean_square, const Norm& norm, const Share& gain) {
    if (!norm.gain) return;
    float scale = rsqrtf(mean_square + norm.epsilon);
    EACH_PASS(p) x[p] = normed(x[p], scale, gain[p]);
}

DEVICE void write(const Output& output, const Share& x) {
    if (output.format == BF16) {
        EACH_PASS(p) store8(output.to + (u64)blockIdx.x * output.stride + column(p), x[p]);
        return;
    }
#if __CUDA_ARCH__ >= 890
    if (output.format == FP8_BLOCKS) {
        UNROLL for (int p = 0; p < PASSES; p++) {
            store_in_blocks(output.to, blockIdx.x, HIDDEN, column(p), column(p) < HIDDEN ? x[p] : Eight{});
        }
        return;
    }
    float top = 0;
    EACH_PASS(p) top = largest(x[p], top);
    if (OUTPUTS > 1) __syncthreads();
    ScaledRow out(output.to, blockIdx.x, HIDDEN, top);
    EACH_PASS(p) out.store(column(p), x[p]);
#endif
}

DEVICE void load_mixed(const Mix& mix, uint4 (&term)[PASSES]) {
    Mix::Outputs outputs[PASSES] = {};
    EACH_PASS(p) mix.load(outputs[p], column(p));
    UNROLL for (int p = 0; p < PASSES; p++) term[p] = mix.sum(outputs[p]);
}

KERNEL void __launch_bounds__(NORM_THREADS) add_norm(const __grid_constant__ Args a) {
    __shared__ float warp_sums[TERMS + 2][NORM_THREADS / 32];
    start_next_kernel();
    Share term_gains[TERMS], post_gain, output_gains[OUTPUTS];
    UNROLL for (int t = 0; NORMS_TERMS && t < TERMS; t++) load_gain(term_gains[t], a.terms[t].norm);
    if (NORMS_SUM) load_gain(post_gain, a.post);
    UNROLL for (int o = 0; o < OUTPUTS; o++) load_gain(output_gains[o], a.outputs[o].norm);
    int token = blockIdx.x;
    if (a.picks) token = token < a.picks->num_logits ? a.picks->logit_tokens()[token] : 0;
    int feature_row = ADDS_FEATURES && token < a.step->num_tokens ? a.step->image_token(token).feature_row : -1;
    // The choices were final before the experts' first matmul let the second start.
    Mix mix(a.mixture, a.terms[TERMS - 1].values, token);
    wait_for_inputs();

    u64 row = (u64)token * HIDDEN;
    uint4 residual[PASSES], terms[TERMS][PASSES];
    EACH_PASS(p) {
        residual[p] = *(const uint4*)(a.residual + row + column(p));
        UNROLL for (int t = 0; t < TERMS - (TOP_K > 0); t++) {
            terms[t][p] = a.terms[t].values ? *(const uint4*)(a.terms[t].values + row + column(p)) : uint4{};
        }
    }
    if (TOP_K > 0) load_mixed(mix, terms[TERMS - 1]);

    Share x;
    UNROLL for (int t = 0; t < TERMS; t++) {
        Share term;
        EACH_PASS(p) {
            term[p] = widen(terms[t][p]);
            if (a.terms[t].bias) add(term[p], load8(a.terms[t].bias + column(p)));
        }
        if (NORMS_TERMS) apply_norm(term, mean_square(term, warp_sums[t]), a.terms[t].norm, term_gains[t]);
        EACH_PASS(p) {
            if (t == 0) x[p] = term[p];
            else add(x[p], term[p]);
        }
    }
    if (NORMS_SUM) apply_norm(x, mean_square(x, warp_sums[TERMS]), a.post, post_gain);
    EACH_PASS(p) {
        Eight before = widen(residual[p]);
        UNROLL for (int i = 0; i < 8; i++) x[p].v[i] = fmaf(x[p].v[i], a.branch_scale, before.v[i]) * a.scale;
        if (feature_row >= 0) add(x[p], load8(a.features + (u64)feature_row * a.feature_stride + column(p)));
        if (a.updates_residual) store8(a.residual + row + column(p), x[p]);
    }

    float squares = mean_square(x, warp_sums[TERMS + 1]);
    UNROLL for (int o = 0; o < OUTPUTS; o++) {
        Share out;
        EACH_PASS(p) out[p] = x[p];
        apply_norm(out, squares, a.outputs[o].norm, output_gains[o]);
        write(a.outputs[o], out);
    }
}
