// route: picks each token's experts, and gives it a row among each one's rows.
//        Which row depends on timing, but no result depends on the row. With `groups`, there is one
//        token and every expert is held: nothing needs sorting, so each choice is listed as a group.
// Shapes: a warp a token; logits [tokens, stride] and bias [EXPERTS] f32; choices [tokens, TOP_K];
//         counts [held].
// Needs:  zeroed counts. Tokens past the first `live_tokens` are padding and get no expert.
//         NaN logits still give distinct, valid experts.
// Bound:  launch latency.
// Check:  the reference checks of the expert families.
#include "moe/experts.cuh"

struct Args {
    const float* logits;
    Optional<const float> bias;
    Optional<const float> score_bias;  // with it, weights are sigmoids and not a softmax, and it is added to choose by
    Optional<const float> expert_scales;
    Optional<const int> live_tokens;
    Choice* choices;
    int* counts;
    Optional<Groups> groups;
    Optional<unsigned short> log;  // gets the experts of the `logged` tokens from `first_logged`, among all ranks' experts
    int log_stride, first_logged, logged;
    int tokens, stride;
    int first_held, held;
    int expert_groups, kept_groups;  // up to 32, and only with score_bias; 0 if every expert may be chosen
    bool normalize;
};

constexpr int EACH_LANE = (EXPERTS + 31) / 32;
constexpr float LOWEST = -3e38f;

// Leaves in `x` only the best groups of experts, by the sum of their two highest scores, the earlier among equals.
DEVICE void keep_groups(const Args& a, float (&x)[EACH_LANE]) {
    int lane = threadIdx.x % 32, size = EXPERTS / a.expert_groups;
    auto is_in = [&](int group, int i) { return (u32)(32 * i + lane - group * size) < size; };
    u32 own = 0;  // lane g keeps the score of group g
    ROLLED for (int group = 0; group < a.expert_groups; group++) {
        u32 first = 0, second = 0;
        UNROLL for (int i = 0; i < EACH_LANE; i++) {
            u32 score = is_in(group, i) ? ordered(x[i]) : 0;
            second = max(second, min(first, score)), first = max(first, score);
        }
        u32 best = __reduce_max_sync(ALL_LANES, first);
        bool has_best = lane + 1 == __ffs(__ballot_sync(ALL_LANES, first == best));
        u32 next = __reduce_max_sync(ALL_LANES, has_best ? second : first);
        if (lane == group) own = ordered(unordered(best) + unordered(next));
    }
    ROLLED for (int group = 0; group < a.expert_groups; group++) {
        u32 score = __shfl_sync(ALL_LANES, own, group);
        if (__popc(__ballot_sync(ALL_LANES, own > score || (own == score && lane < group))) < a.kept_groups) continue;
        UNROLL for (int i = 0; i < EACH_LANE; i++) x[i] = is_in(group, i) ? -INFINITY : x[i];
    }
}

KERNEL void __launch_bounds__(128) route(Args a) {
    start_next_kernel();
    int lane = threadIdx.x % 32, t = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
    bool padding = a.live_tokens && t >= *a.live_tokens;
    float x[EACH_LANE];
    UNROLL for (int i = 0; i < EACH_LANE; i++) x[i] = a.bias && 32 * i + lane < EXPERTS ? a.bias[32 * i + lane] : 0;
    wait_for_inputs();
    if (t >= a.tokens) return;

    const float* logits = a.logits + (u64)t * a.stride;
    UNROLL for (int i = 0; i < EACH_LANE; i++) {
        int expert = 32 * i + lane;
        if (expert < EXPERTS) x[i] += logits[expert];
        if (expert < EXPERTS && a.score_bias) x[i] = sigmoid(x[i]) + a.score_bias[expert];
        x[i] = expert < EXPERTS ? fmaxf(x[i], LOWEST) : -INFINITY;
    }
    if (a.expert_groups) keep_groups(a, x);

    // Lane k keeps choice k, which leaves x.
    int chosen = 0;
    float peak = 0, weight = 0;
    ROLLED for (int k = 0; k < TOP_K; k++) {
        float top = x[0];
        int top_expert = lane;
        UNROLL for (int i = 1; i < EACH_LANE; i++) {
            if (x[i] > top) top = x[i], top_expert = 32 * i + lane;
        }
        u32 best = __reduce_max_sync(ALL_LANES, ordered(top));
        int expert = __reduce_min_sync(ALL_LANES, ordered(top) == best ? top_expert : EXPERTS);
        if (k == 0) peak = unordered(best);
        if (k == lane) chosen = expert, weight = __expf(unordered(best) - peak);
        UNROLL for (int i = 0; i < EACH_LANE; i++) x[i] = 32 * i + lane == expert ? -INFINITY : x[i];
    }

    if (a.score_bias && lane < TOP_K) weight = sigmoid(logits[chosen] + (a.bias ? a.bias[chosen] : 0));
    float total = weight;
    if (!a.normalize) {
        UNROLL for (int i = 0; i < EACH_LANE; i++) total += __expf(x[i] - peak);
    }
    total = sum_lanes<32>(total);
    if (a.score_bias) total = a.normalize ? total + 1e-20f : 1;
    if (lane >= TOP_K) return;
    if (a.log && (u32)(t - a.first_logged) < a.logged) a.log[(u64)(t - a.first_logged) * a.log_stride + lane] = chosen;
    int expert = chosen - a.first_held;
    bool here = !padding && 0 <= expert && expert < a.held;
    int row = here && !a.groups ? atomicAdd(a.counts + expert, 1) : lane;
    weight /= total;
    if (a.expert_scales) weight *= a.expert_scales[chosen];
    a.choices[t * TOP_K + lane] = {here ? expert : -1, row, weight};
    if (!a.groups) return;
    a.groups->list()[lane] = {expert, row, row + 1};
    if (lane == 0) a.groups->count = padding ? 0 : TOP_K;
}
