// recur: takes each row's state through its pending tokens and then its own, one token at a time:
//        S = decay * S + k * transpose(u), and y = transpose(S) * q. With DELTA, u = beta * (v - decay * transpose(S) * k),
//        and otherwise u = dt * v. A pending token brings the k, u and decay that it had, so S gets the same bits.
// Shapes: a block for each slab of each row; convolved [tokens, CHANNELS] and y [tokens, VALUES] bf16;
//         rates [tokens, rate_stride] f32, with each head's dt and then its beta.
// Layout: the slab stays in registers. A warp has 8 of its columns, and a lane two of those and every
//         eighth run of 4 along the key. Tokens come through shared memory, a page at a time.
// Needs:  KEY_DIM % 32 == 0; VALUE_DIM % SLAB_COLUMNS == 0; plane_bytes and offset multiples of 512.
// Bound:  in a prefill, 4 operations for each value of the state and token; in decoding, reading the state.
// Check:  the reference and invariance checks of the hybrid families.
#include "recurrent/recurrent.cuh"

// What one head has of its own.
SHARED struct Head {
    float dt_bias;
    float rate;  // decay = exp(-rate * dt)
    float skip;  // y gains skip * v
};

struct Args {
    Step* step;
    States states;
    const bf16* projected;
    const bf16* convolved;
    const float* rates;
    const Head* heads;
    bf16* y;
    int rate_stride;
};

constexpr int THREADS = 128;
constexpr int RUNS = KEY_DIM / 32;
constexpr int KEY_CHUNKS = KEY_DIM / 8;
constexpr int KEY_LOADS = (PAGE_TOKENS * KEY_CHUNKS + THREADS - 1) / THREADS;
constexpr int VALUE_CHUNKS = SLAB_COLUMNS / 8;
constexpr int VALUE_THREADS = PAGE_TOKENS * VALUE_CHUNKS;

// A page of tokens. Pending ones have their u in `v`, and neither q nor `writing`.
struct alignas(16) Tokens {
    float q[PAGE_TOKENS][KEY_DIM], k[PAGE_TOKENS][KEY_DIM], v[PAGE_TOKENS][SLAB_COLUMNS];
    float decay[PAGE_TOKENS], writing[PAGE_TOKENS];  // beta, or dt
};

DEVICE void store_floats(float* to, uint4 values) {
    Eight e = widen(values);
    *(float4*)to = {e.v[0], e.v[1], e.v[2], e.v[3]}, *(float4*)(to + 4) = {e.v[4], e.v[5], e.v[6], e.v[7]};
}

// A thread's share of a page of tokens, on its way from global memory.
struct Fetch {
    uint4 q[KEY_LOADS] = {}, k[KEY_LOADS] = {}, v = {};
    float dt_or_decay = 0, beta = 0;

    DEVICE void start(const Args& a, const Row& row, int slab, int first) {
        const Pending& pending = a.states.pending[row.slot];
        int head = slab * SLAB_COLUMNS / VALUE_DIM, first_key = head / (HEADS / KEY_HEADS) * KEY_DIM;
        auto own = [&](int position, int channel) { return *(const uint4*)(a.convolved + (u64)row.token_at(position) * CHANNELS + channel); };
        UNROLL for (int i = 0; i < KEY_LOADS; i++) {
            int at = i * THREADS + threadIdx.x, position = first + at / KEY_CHUNKS, key = first_key + at % KEY_CHUNKS * 8;
            if (position >= min(row.end(), first + PAGE_TOKENS)) continue;
            if (position < row.start) k[i] = *(const uint4*)&pending.k[position % RING][key];
            else q[i] = own(position, key), k[i] = own(position, KEYS + key);
        }
        if (threadIdx.x < VALUE_THREADS) {
            int position = first + threadIdx.x / VALUE_CHUNKS, value = slab * SLAB_COLUMNS + threadIdx.x % VALUE_CHUNKS * 8;
            if (position < row.start) v = *(const uint4*)&pending.u[position % RING][value];
            else if (position < row.end()) v = own(position, 2 * KEYS + value);
        } else if (threadIdx.x < VALUE_THREADS + PAGE_TOKENS) {
            int position = first + threadIdx.x - VALUE_THREADS;
            const float* rates = a.rates + (u64)row.token_at(position) * a.rate_stride + head;
            if (position < row.start) dt_or_decay = pending.decay[position % RING][slab];
            else if (position < row.end()) dt_or_decay = rates[0], beta = DELTA ? rates[HEADS] : 0;
        }
    }

    DEVICE void finish(const Row& row, const Head& head, int first, Tokens& to) const {
        UNROLL for (int i = 0; i < KEY_LOADS; i++) {
            int at = i * THREADS + threadIdx.x;
            if (at < PAGE_TOKENS * KEY_CHUNKS) store_floats(to.q[0] + 8 * at, q[i]), store_floats(to.k[0] + 8 * at, k[i]);
        }
        int token = threadIdx.x - VALUE_THREADS;
        if (token < 0) store_floats(to.v[0] + 8 * threadIdx.x, v);
        if (token < 0 || token >= PAGE_TOKENS) return;
        float raw = dt_or_decay + head.dt_bias, dt = raw > 20 ? raw : log1pf(expf(raw));
        to.decay[token] = first + token < row.start ? dt_or_decay : expf(-head.rate * dt);
        to.writing[token] = DELTA ? sigmoid(beta) : dt;
    }
};

// A lane's part of a key or a query.
struct Key {
    float4 runs[RUNS];

    DEVICE Key(const float* whole) {
        UNROLL for (int i = 0; i < RUNS; i++) runs[i] = ((const float4*)whole)[8 * i + threadIdx.x % 8];
    }
};

// A lane's part of the state.
struct State {
    float4 columns[2][RUNS] = {};

    // Each float4 of a warp lies in one piece, whose address one lane works out.
    template <typename Visit>
    DEVICE void each_stored(const States& states, const Row& row, bool to_write, int slab, Visit visit) {
        int lane = threadIdx.x % 32, piece = (4 * slab + threadIdx.x / 32) * 2 * RUNS + lane % (2 * RUNS);
        u64 address = (u64)states.at(row, to_write, piece * 32 * sizeof(float4));
        UNROLL for (int i = 0; i < 2 * RUNS; i++) visit(columns[i / RUNS][i % RUNS], (float4*)__shfl_sync(ALL_LANES, address, i) + lane);
    }

    // transpose(S) * key, for the lane's two columns.
    DEVICE float2 read(const Key& key) const {
        float sums[2];
        UNROLL for (int c = 0; c < 2; c++) {
            float even = 0, odd = 0;
            UNROLL for (int i = 0; i < RUNS; i++) {
                float4 s = columns[c][i], x = key.runs[i];
                even = fmaf(s.z, x.z, fmaf(s.x, x.x, even)), odd = fmaf(s.w, x.w, fmaf(s.y, x.y, odd));
            }
            sums[c] = sum_lanes<8>(even + odd);
        }
        return {sums[0], sums[1]};
    }

    DEVICE void update(float decay, const Key& k, float2 u) {
        UNROLL for (int i = 0; i < 2 * RUNS; i++) {
            float4 &s = columns[i / RUNS][i % RUNS], x = k.runs[i % RUNS];
            float by = i < RUNS ? u.x : u.y;
            s = {fmaf(x.x, by, decay * s.x), fmaf(x.y, by, decay * s.y), fmaf(x.z, by, decay * s.z), fmaf(x.w, by, decay * s.w)};
        }
    }
};

// Takes the state through the tokens of the page that starts at `first`.
DEVICE void advance(const Args& a, const Row& row, const Head& head, int slab, int first, const Tokens& tokens, State& state) {
    int column = threadIdx.x / 8 * 2, value = slab * SLAB_COLUMNS + column;
    int pending_tokens = min(max(row.start - first, 0), PAGE_TOKENS), all_tokens = min(row.end() - first, PAGE_TOKENS);
    ROLLED for (int t = 0; t < pending_tokens; t++) state.update(tokens.decay[t], tokens.k[t], *(const float2*)&tokens.v[t][column]);

    Pending& pending = a.states.pending[row.slot];
    _Pragma("unroll 2") for (int t = pending_tokens; t < all_tokens; t++) {
        Key k(tokens.k[t]);
        float decay = tokens.decay[t], writing = tokens.writing[t];
        float2 v = *(const float2*)&tokens.v[t][column], known = DELTA ? state.read(k) : float2{};
        u32 u = pack(writing * fmaf(-decay, known.x, v.x), writing * fmaf(-decay, known.y, v.y));
        state.update(decay, k, {low_half(u), high_half(u)});
        float2 y = state.read(tokens.q[t]);
        if (!DELTA) y = {fmaf(head.skip, v.x, y.x), fmaf(head.skip, v.y, y.y)};
        if (threadIdx.x % 8 == 0) *(u32*)(a.y + (u64)row.token_at(first + t) * VALUES + value) = pack(y.x, y.y);
        if (threadIdx.x % 8 == 0 && first >= row.next_base) *(u32*)&pending.u[(first + t) % RING][value] = u;
    }
    int t = threadIdx.x;
    if (first >= row.next_base && pending_tokens <= t && t < all_tokens) pending.decay[(first + t) % RING][slab] = tokens.decay[t];
}

// The blocks of a row share this work.
DEVICE void store_last_inputs(const Args& a, const Row& row, int slab) {
    for (int i = slab * THREADS + threadIdx.x; i < (TAPS - 1) * CHANNELS / 8; i += SLABS * THREADS) {
        int tap = i / (CHANNELS / 8), channel = i % (CHANNELS / 8) * 8;
        *a.states.stored_input(row, true, tap, channel) = a.states.input(row, a.projected, row.next_base - (TAPS - 1) + tap, channel);
    }
}

KERNEL void __launch_bounds__(THREADS) recur(const __grid_constant__ Args a) {
    __shared__ Tokens tokens;
    start_next_kernel();
    int slab = blockIdx.x % SLABS;
    if (blockIdx.x / SLABS >= a.step->num_rows) return wait_for_inputs();
    Row row = a.step->rows()[blockIdx.x / SLABS];
    Head head = a.heads[slab * SLAB_COLUMNS / VALUE_DIM];
    State state;
    if (row.base > 0) state.each_stored(a.states, row, false, slab, [](float4& own, float4* stored) { own = __ldcs(stored); });
    wait_for_inputs();

    Fetch fetch;
    fetch.start(a, row, slab, row.base);
    ROLLED for (int first = row.base; first < row.end(); first += PAGE_TOKENS) {
        __syncthreads();
        fetch.finish(row, head, first, tokens);
        __syncthreads();
        if (first + PAGE_TOKENS < row.end()) fetch.start(a, row, slab, first + PAGE_TOKENS);
        advance(a, row, head, slab, first, tokens, state);
        if (first + PAGE_TOKENS != row.next_base) continue;
        state.each_stored(a.states, row, true, slab, [](float4& own, float4* stored) { __stcs(stored, own); });
        store_last_inputs(a, row, slab);
    }
}
