// recur: the recurrence S = decay * S + k * transpose(u), y = transpose(S) * q, on the tensor cores. With DELTA,
//        u = beta * (v - decay * transpose(S) * k), and otherwise u = dt * v.
//        S advances only at the end of a page. With G the sum of log decays since then, token t sees
//            read(x) = exp(G_t) * transpose(S) * x + sum over earlier j of exp(G_t - G_j) * (k_j . x) * u_j.
//        Every row computes whole pages, with its pending tokens once more, so a token's bits are the same in a
//        prefill, in decoding and among drafts.
// Shapes: blocks take the slabs of all rows in turn; convolved [tokens, CHANNELS] and y [tokens, VALUES] bf16;
//         rates [tokens, rate_stride] f32, with each head's dt and then its beta.
// Layout: a warp keeps 16 columns of S in float32, transposed, as the sums of mma. A lane has 2 neighbouring
//         columns, and 4 of a page's tokens. S is read in bf16, so it is stored as that and a remainder,
//         which only a row that ends a page has to load.
// Needs:  KEY_DIM % 32 == 0; VALUE_DIM % SLAB_COLUMNS == 0; cell_bytes and offset multiples of 512;
//         shared memory for two batches of pages; a warp for each page of a batch.
// Bound:  in a prefill, one warp's chain of instructions for each page; in decoding, reading the state.
// Check:  the reference and invariance checks of the hybrid families.
#include "recurrent/recur_page.cuh"

// Adding this to a float's bits rounds their upper half, in a way that can be undone.
constexpr u32 ROUNDING = 0x8000;
constexpr u32 UPPER_HALVES = 0x7632, LOWER_HALVES = 0x5410;

// Where a warp's part of a state lies: a piece for each step of the rounded values, and then of the remainders.
struct Pieces {
    u64 address;  // of piece `lane`

    DEVICE Pieces(const States& states, const Row& row, bool to_write, int slab) {
        int piece = (slab * THREADS + threadIdx.x) / 32 * 2 * KEY_STEPS + threadIdx.x % (2 * KEY_STEPS);
        address = (u64)states.matrices(row, to_write, piece * 32 * sizeof(uint4));
    }

    DEVICE uint4* operator[](int piece) const { return (uint4*)__shfl_sync(ALL_LANES, address, piece) + threadIdx.x % 32; }
};

// A warp's part of a state, as it was loaded.
struct Stored {
    uint4 pieces[2 * KEY_STEPS] = {};

    DEVICE Stored(const States& states, const Row& row, int slab) {
        if (row.base == 0) return;
        Pieces from(states, row, false, slab);
        UNROLL for (int i = 0; i < KEY_STEPS; i++) pieces[i] = __ldcs(from[i]);
        if (row.end() < row.base + PAGE_TOKENS) return;
        UNROLL for (int i = KEY_STEPS; i < 2 * KEY_STEPS; i++) pieces[i] = __ldcs(from[i]);
    }
};

struct State {
    Square steps[KEY_STEPS];

    DEVICE State(const Stored& stored) {
        UNROLL for (int step = 0; step < KEY_STEPS; step++) {
            uint4 upper = stored.pieces[step], lower = stored.pieces[KEY_STEPS + step];
            u32 uppers[] = {upper.x, upper.y, upper.z, upper.w}, lowers[] = {lower.x, lower.y, lower.z, lower.w};
            UNROLL for (int i = 0; i < 8; i++) {
                u32 bits = __byte_perm(lowers[i / 2], uppers[i / 2], i % 2 ? UPPER_HALVES : LOWER_HALVES);
                steps[step].in_word(i / 2, i % 2) = __uint_as_float((bits ^ ROUNDING) - ROUNDING);
            }
        }
    }

    DEVICE Rounded halves(int step, bool upper) {
        Rounded all;
        auto bits = [&](int word, int half) { return __float_as_uint(steps[step].in_word(word, half)) + (upper ? ROUNDING : 0); };
        UNROLL for (int i = 0; i < 4; i++) all.words[i] = __byte_perm(bits(i, 0), bits(i, 1), upper ? UPPER_HALVES : LOWER_HALVES);
        return all;
    }

    DEVICE void store(const Pieces& to) {
        UNROLL for (int i = 0; i < 2 * KEY_STEPS; i++) {
            Rounded x = halves(i % KEY_STEPS, i < KEY_STEPS);
            __stcs(to[i], uint4{x.words[0], x.words[1], x.words[2], x.words[3]});
        }
    }

    // S = decay * S + sum over the page of k * transpose(u).
    DEVICE void advance(const Page& page, const Rounded& u) {
        float decay = page.decays[PAGE_TOKENS - 1].since_state;
        UNROLL for (int step = 0; step < KEY_STEPS; step++) {
            UNROLL for (int i = 0; i < 8; i++) steps[step].sums[i / 4][i % 4] *= decay;
            steps[step].add_product(u, load_keys<true>(page.k, step));
        }
    }
};

// Computes the page that starts at `first`, and advances the state if it is whole.
DEVICE void compute_page(const Args& a, const Row& row, const Head& head, int slab, int first, const Page& page, State& state) {
    int lane = threadIdx.x % 32, column = threadIdx.x / 4 * 2;
    Square known, y, u;
    UNROLL for (int step = 0; step < KEY_STEPS; step++) {
        Rounded s = state.halves(step, true);
        if (DELTA) known.add_product(s, load_keys<false>(page.k, step));
        y.add_product(s, load_keys<false>(page.q, step));
    }
    UNROLL for (int i = 0; i < 8; i++) {
        int half = i % 2, token = i / 2;
        const Decays& decays = page.decays[own_token(token)];
        u32 values = *(const u32*)&page.v[own_token(token)][column];
        float v = half ? high_half(values) : low_half(values);
        u.at(half, token) = DELTA ? fmaf(-decays.since_state, known.at(half, token), v) : decays.dt * v;
        y.at(half, token) = fmaf(decays.since_state, y.at(half, token), DELTA ? 0 : head.skip * v);
    }
    if (DELTA) {
        Rounded errors = u.rounded();
        u = {};
        u.add_product(errors, page.updates[lane]);
    }
    y.add_product(u.rounded(), page.scores[lane]);
    UNROLL for (int i = 0; i < 4; i++) {
        int position = first + own_token(i);
        u32* out = (u32*)(a.y + (u64)row.token_at(position) * VALUES + slab * SLAB_COLUMNS + column);
        if (row.start <= position && position < row.end()) *out = pack(y.at(0, i), y.at(1, i));
        UNROLL for (int half = 0; half < 2; half++) u.at(half, i) *= page.decays[own_token(i)].to_page_end;
    }
    if (first + PAGE_TOKENS <= row.end()) state.advance(page, u.rounded());
}

// The blocks of a row share this work.
DEVICE void store_last_inputs(const Args& a, const Row& row, int slab) {
    for (int i = slab * THREADS + threadIdx.x; i < (TAPS - 1) * CHANNELS / 8; i += SLABS * THREADS) {
        int tap = i / (CHANNELS / 8), channel = i % (CHANNELS / 8) * 8;
        *a.states.stored_input(row, true, tap, channel) = a.states.input(row, a.projected, row.next_base - (TAPS - 1) + tap, channel);
    }
}

DEVICE void compute_slab(const Args& a, const Row& row, int slab) {
    extern __shared__ Page pages[];
    int warp = threadIdx.x / 32, batch_tokens = a.batch * PAGE_TOKENS;
    Head head = a.heads[head_of(slab)];
    Stored stored(a.states, row, slab);
    wait_for_inputs();

    auto page = [&](int first) -> Page& { return pages[first / PAGE_TOKENS & 2 * a.batch - 1]; };
    auto start_batch = [&](int first) {
        ROLLED for (int at = first; at < min(first + batch_tokens, row.end()); at += PAGE_TOKENS) page(at).start_copying(a, row, slab, at);
        return Rates(a, row, slab, first + warp * PAGE_TOKENS);
    };
    Rates next = start_batch(row.base);
    auto prepare_batch = [&](int first) {
        Rates rates = next;
        wait_for_chunk_copies();
        __syncthreads();
        if (first + batch_tokens < row.end()) next = start_batch(first + batch_tokens);
        if (warp < a.batch && first + warp * PAGE_TOKENS < row.end()) page(first + warp * PAGE_TOKENS).prepare(head, rates);
        __syncthreads();
    };
    prepare_batch(row.base);

    State state(stored);
    ROLLED for (int first = row.base; first < row.end(); first += PAGE_TOKENS) {
        if (first > row.base && (first - row.base & batch_tokens - 1) == 0) prepare_batch(first);
        compute_page(a, row, head, slab, first, page(first), state);
        if (first + PAGE_TOKENS != row.next_base) continue;
        state.store(Pieces(a.states, row, true, slab));
        store_last_inputs(a, row, slab);
    }
}

KERNEL void __launch_bounds__(THREADS, KEY_DIM <= 128 ? 512 / THREADS : 1) recur(const __grid_constant__ Args a) {
    start_next_kernel();
    ROLLED for (int index = blockIdx.x; index < a.step->num_rows * SLABS; index += gridDim.x) {
        Row row = a.step->rows()[index / SLABS];
        compute_slab(a, row, index % SLABS);
        __syncthreads();
    }
    wait_for_inputs();
}
