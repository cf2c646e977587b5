// sample: chooses or scores one token for each row of logits, by the rules on SamplingParams.
//         Nothing is sorted: top-k is a radix selection, and top-p rejects a winner outside the
//         nucleus and draws again, with the same noise, among the tokens heavier than it. Only
//         processed log-probabilities need the edge of the nucleus, which is found by bisection.
// Shapes: a block a row; logits and adjusted [rows, stride] f32. Tasks start `input`; it and
//         `results` are pinned host memory.
// Needs:  stride % 4 == 0. A NaN logit counts as minus infinity.
// Bound:  one multiprocessor's reads from L2, 4 * vocab bytes a pass; a greedy row takes one pass.
// Check:  the CPU sampler's tokens; every sum has a fixed order.
#include "sample/sampling.cuh"

enum Role : u32 {
    SCORE,  // the token `argument`
    NEXT,   // the slot's next token
    NODE,   // what would follow a tree's node; the slot is left to accept.cu
    DRAFT,  // a guess at the token of position `argument`, which is not counted
};

SHARED struct Task {
    u32 slot;
    u32 token;  // of the step, which these logits follow
    u32 role;  // a Role
    u32 argument;
    int mask_at;  // in words of `input`, or negative
};

SHARED struct Outcome {
    u32 token;
    int alternatives;  // negative when there are no log-probabilities
    float logprob;
    Bias top[TOP_LOGPROBS_MAX];
};

struct Args {
    const u32* input;
    const float* logits;
    float* adjusted;
    const Place* places;
    Step* step;  // only nodes need it
    u32* picks;  // for each token of the step that is a node
    const Sampling* sampling;
    u32* counts;
    Slot* slots;
    Outcome* results;
    u32 vocab, stride;
};

constexpr u32 THREADS = 1024;
constexpr float FLOAT_MAX = 0x1.fffffep127f;

// The larger rank has the larger value, or else the lower id.
DEVICE u64 rank(float value, u32 id) { return (u64)ordered(value) << 32 | ~id; }
DEVICE u32 id_of(u64 rank) { return ~(u32)rank; }
DEVICE float value_of(u64 rank) { return unordered(rank >> 32); }

template <typename T, typename Join>
DEVICE T over_block(T x, Join join) {
    __shared__ T warps[THREADS / 32];
    UNROLL for (int gap = 1; gap < 32; gap *= 2) x = join(x, __shfl_xor_sync(ALL_LANES, x, gap));
    __syncthreads();
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = x;
    __syncthreads();
    x = warps[threadIdx.x % 32];
    UNROLL for (int gap = 1; gap < 32; gap *= 2) x = join(x, __shfl_xor_sync(ALL_LANES, x, gap));
    return x;
}
DEVICE u64 block_max(u64 x) { return over_block(x, [](u64 p, u64 q) { return max(p, q); }); }
DEVICE float block_sum(float x) { return over_block(x, [](float p, float q) { return p + q; }); }

struct Logits {
    const float* values;
    u32 vocab;

    DEVICE float operator[](u32 id) const { return fmaxf(values[id], -INFINITY); }

    // Calls visit(id, logit) from whole warps, so also with minus infinity past the vocabulary.
    template <typename Visit>
    DEVICE void each(Visit visit) const {
        constexpr u32 LOADS = 4;
        for (u32 base = 0; base < vocab; base += LOADS * 4 * THREADS) {
            float4 quads[LOADS];
            UNROLL for (u32 j = 0; j < LOADS; j++) {
                u32 id = base + 4 * (j * THREADS + threadIdx.x);
                quads[j] = id < vocab ? *(const float4*)(values + id) : float4{};
            }
            UNROLL for (u32 j = 0; j < LOADS; j++) {
                u32 id = base + 4 * (j * THREADS + threadIdx.x);
                float x[4] = {quads[j].x, quads[j].y, quads[j].z, quads[j].w};
                UNROLL for (u32 i = 0; i < 4; i++) {
                    visit(id + i, id + i < vocab ? fmaxf(x[i], -INFINITY) : -INFINITY);
                }
            }
        }
    }

    DEVICE u64 best() const {
        float top = -INFINITY;
        u32 top_id = 0;
        each([&](u32 id, float x) {
            if (x > top) top = x, top_id = id;
        });
        return block_max(rank(top, top_id));
    }

    DEVICE u64 best_below(u64 limit) const {
        u64 top = 0;
        each([&](u32 id, float x) {
            if (rank(x, id) < limit) top = max(top, rank(x, id));
        });
        return block_max(top);
    }

    DEVICE float kth_largest(u32 k) const {
        __shared__ u32 counts[256], chosen[2];
        u32 prefix = 0;
        for (int shift = 24; shift >= 0; shift -= 8) {
            if (threadIdx.x < 256) counts[threadIdx.x] = 0;
            __syncthreads();
            u32 known = ~(ALL_LANES >> (24 - shift));
            each([&](u32, float x) {
                if ((ordered(x) & known) == prefix) atomicAdd(counts + (ordered(x) >> shift) % 256, 1);
            });
            __syncthreads();
            if (threadIdx.x < 256) {
                u32 above = 0;
                for (u32 digit = threadIdx.x + 1; digit < 256; digit++) above += counts[digit];
                if (above < k && k <= above + counts[threadIdx.x]) chosen[0] = threadIdx.x, chosen[1] = above;
            }
            __syncthreads();
            prefix |= chosen[0] << shift;
            k -= chosen[1];
        }
        return unordered(prefix);
    }
};

// The noise of crates/core/src/noise.rs.
struct Noise {
    static constexpr u64 GOLDEN_GAMMA = 0x9e3779b97f4a7c15ull;
    u64 key;

    static DEVICE u64 mix(u64 x) {
        x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
        x = (x ^ x >> 27) * 0x94d049bb133111ebull;
        return x ^ x >> 31;
    }
    DEVICE Noise(u64 seed, u32 position) : key(mix(mix(seed) + GOLDEN_GAMMA * (position + 1ull))) {}
    DEVICE float distance(u32 id) const {
        u32 bits = mix(key + GOLDEN_GAMMA * (id + 1ull)) >> 32;
        return fminf(((float)bits + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
    }
    static DEVICE float gumbel(float distance) { return -logf(-log1pf(-distance)); }
    // Cheap, and never below gumbel(distance).
    static DEVICE float gumbel_bound(float distance) { return 0.01f - __logf(distance); }
};

// The lowest logit that min-p and top-k keep.
DEVICE float lowest_kept(const Logits& logits, const Settings& s, float peak) {
    float floor = peak + s.temperature * logf(s.min_p);
    return s.top_k > 0 && s.top_k < logits.vocab ? fmaxf(floor, logits.kth_largest(s.top_k)) : floor;
}

// The weight of the tokens whose logits are above `limit`. It never grows with that, even by rounding.
DEVICE float weight_above(const Logits& logits, float limit, float peak, float coolness) {
    float heavier = 0;
    logits.each([&](u32, float x) {
        if (x > limit) heavier += __expf((x - peak) * coolness);
    });
    return block_sum(heavier);
}

DEVICE u32 draw(const Logits& logits, const Settings& s, u64 top, float floor, u32 position) {
    Noise noise((u64)s.seed_high << 32 | s.seed_low, position);
    float peak = value_of(top), coolness = 1 / s.temperature;
    float nucleus = -1;
    for (;;) {
        // The warp's best score so far spares nearly every token the exact logarithms.
        u64 winner = 0;
        float to_beat = -INFINITY, total = 0;
        logits.each([&](u32 id, float x) {
            bool kept = x >= floor && x > -INFINITY;
            float scaled = (x - peak) * coolness, distance = noise.distance(id);
            if (kept) total += __expf(scaled);
            bool contends = kept && scaled + Noise::gumbel_bound(distance) >= to_beat;
            if (!__any_sync(ALL_LANES, contends)) return;
            float score = contends ? (x - peak) / s.temperature + Noise::gumbel(distance) : -INFINITY;
            if (contends) winner = max(winner, rank(score, id));
            to_beat = fmaxf(to_beat, unordered(__reduce_max_sync(ALL_LANES, ordered(score))));
        });
        winner = block_max(winner);
        if (winner == 0) return id_of(top);
        float chosen = logits[id_of(winner)];
        if (s.top_p >= 1 || chosen == peak) return id_of(winner);

        if (nucleus < 0) nucleus = s.top_p * block_sum(total);
        if (weight_above(logits, chosen, peak, coolness) < nucleus) return id_of(winner);
        floor = unordered(ordered(chosen) + 1);
    }
}

// The lowest logit that `draw` may return. It takes the same sums, so the two never disagree.
DEVICE float lowest_in_nucleus(const Logits& logits, const Settings& s, float peak, float floor) {
    float coolness = 1 / s.temperature, total = 0;
    logits.each([&](u32, float x) {
        if (x >= floor && x > -INFINITY) total += __expf((x - peak) * coolness);
    });
    float nucleus = s.top_p * block_sum(total);
    u32 low = ordered(floor), high = ordered(peak);
    while (low < high) {
        u32 middle = low + (high - low) / 2;
        if (weight_above(logits, unordered(middle), peak, coolness) < nucleus) high = middle;
        else low = middle + 1;
    }
    return unordered(high);
}

// Writes the logits of the distribution that `draw` takes its token from.
DEVICE void truncate(const Logits& logits, const Settings& s, float peak, float floor, float* out) {
    if (s.top_p < 1) floor = lowest_in_nucleus(logits, s, peak, floor);
    // A low temperature would round away the differences between logits that are far from the origin.
    float origin = s.gives_logits ? 0 : peak;
    __syncthreads();
    _Pragma("unroll 4") for (u32 id = threadIdx.x; id < logits.vocab; id += THREADS) {
        out[id] = logits[id] >= floor ? (logits[id] - origin) / s.temperature : -INFINITY;
    }
    __syncthreads();
}

// Lists the drafted tokens on the way to a node, itself included, and returns how many they are.
DEVICE int drafts_to(Step& step, int token, u32* drafts) {
    const Row& row = step.rows()[step.tokens()[token].row];
    const Node* nodes = step.nodes(row);
    int node = token - row.first_token, depth = nodes[node].depth;
    for (; threadIdx.x == 0 && node > 0; node = nodes[node].parent) {
        drafts[nodes[node].depth - 1] = step.tokens()[row.first_token + node].id;
    }
    __syncthreads();
    return depth;
}

// Writes the logits after biases, penalties, bans and the mask.
DEVICE void adjust(const Args& a, const Task& task, const Settings& s, u32 position, const Logits& raw,
                   float* out) {
    const Sampling& slot = a.sampling[task.slot];
    for (u32 id = threadIdx.x; id < a.vocab; id += THREADS) out[id] = raw[id];
    __syncthreads();
    for (u32 i = threadIdx.x; i < s.biases; i += THREADS) out[slot.biases[i].token] += slot.biases[i].value;
    __syncthreads();
    if (s.has_penalties()) {
        __shared__ u32 drafts[TREE_DEPTH_MAX];
        int depth = task.role == NODE ? drafts_to(*a.step, task.token, drafts) : 0;
        const u32* counts = a.counts + (u64)task.slot * a.vocab;
        _Pragma("unroll 4") for (u32 id = threadIdx.x; id < a.vocab; id += THREADS) {
            u32 count = counts[id];
            for (int i = 0; i < depth; i++) count += drafts[i] == id;
            u32 uses = count & ~IN_PROMPT;
            if (count == 0) continue;
            float x = out[id];
            x = x > 0 ? x / s.repetition_penalty : x * s.repetition_penalty;
            out[id] = uses ? x - (uses * s.frequency_penalty + s.presence_penalty) : x;
        }
        __syncthreads();
    }
    if (position < s.banned_until) {
        for (u32 i = threadIdx.x; i < s.banned; i += THREADS) out[slot.banned[i]] = -INFINITY;
    }
    for (u32 word = threadIdx.x; task.mask_at >= 0 && word * 32 < a.vocab; word += THREADS) {
        for (u32 dropped = ~a.input[task.mask_at + word]; dropped; dropped &= dropped - 1) {
            u32 id = word * 32 + __ffs(dropped) - 1;
            if (id < a.vocab) out[id] = -INFINITY;
        }
    }
    __syncthreads();
}

DEVICE void report_logprobs(const Logits& logits, bool as_logits, u64 top, u32 token, int alternatives, Outcome& result) {
    float peak = value_of(top), total = 0;
    if (!as_logits) logits.each([&](u32, float x) { total += __expf(x - peak); });
    float log_total = logf(block_sum(total));
    auto logprob = [&](float x) { return fmaxf(as_logits ? fminf(x, FLOAT_MAX) : x - peak - log_total, LOGPROB_FLOOR); };
    if (threadIdx.x == 0) result.logprob = logprob(logits[token]);
    for (int i = 0; i < alternatives; i++) {
        if (i > 0) top = logits.best_below(top);
        if (threadIdx.x == 0) result.top[i] = {id_of(top), logprob(value_of(top))};
    }
}

KERNEL void __launch_bounds__(THREADS) sample(Args a) {
    __shared__ Task task;
    __shared__ Settings s;
    if (threadIdx.x == 0) {
        task = ((const Task*)a.input)[blockIdx.x];
        s = a.sampling[task.slot].settings;
    }
    Logits raw{a.logits + (u64)blockIdx.x * a.stride, a.vocab};
    u64 raw_top = raw.best();
    Logits reported = raw;
    u64 reported_top = raw_top;

    u32 token = task.argument;
    if (task.role != SCORE) {
        u32 position = task.role == DRAFT ? task.argument : a.places[task.token].position + 1;
        Logits logits = raw;
        u64 top = raw_top;
        bool bans = s.banned > 0 && position < s.banned_until;
        float* adjusted = a.adjusted + (u64)blockIdx.x * a.stride;
        if (s.biases > 0 || s.has_penalties() || bans || task.mask_at >= 0) {
            adjust(a, task, s, position, raw, adjusted);
            logits.values = adjusted;
            top = logits.best();
        }
        bool greedy = s.temperature == 0 || !isfinite(value_of(top));
        float floor = greedy ? -INFINITY : lowest_kept(logits, s, value_of(top));
        token = greedy ? id_of(top) : draw(logits, s, top, floor, position);
        if (s.is_processed && s.top_logprobs >= 0 && task.role != DRAFT) {
            if (!greedy) truncate(logits, s, value_of(top), floor, adjusted);
            reported.values = greedy ? logits.values : adjusted;
            reported_top = greedy ? top : reported.best();
        }
        if (threadIdx.x == 0) {
            if (task.role == NODE) a.picks[task.token] = token;
            else a.slots[task.slot].pending = token;
            if (task.role == NEXT && s.has_penalties()) a.counts[(u64)task.slot * a.vocab + token]++;
        }
    }

    Outcome& result = a.results[blockIdx.x];
    int alternatives = min(task.role == SCORE ? max(s.top_logprobs, 0) : s.top_logprobs, (int)a.vocab);
    if (task.role == DRAFT) alternatives = -1;
    if (alternatives >= 0) report_logprobs(reported, s.gives_logits, reported_top, token, alternatives, result);
    if (threadIdx.x == 0) result.token = token, result.alternatives = alternatives;
}
