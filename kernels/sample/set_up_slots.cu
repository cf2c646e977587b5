// set_up_slots: installs the sampling settings of new sequences, and rebuilds their token counts.
// Shapes: a block a Setup, which start `input` (pinned host memory); counts [slots, vocab].
// Needs:  distinct slots; token ids below vocab.
// Bound:  launch latency; with penalties, memory, 4 * vocab bytes a slot.
// Check:  the sampler's checks against the CPU's.
#include "sample/sampling.cuh"

SHARED struct Setup {
    Settings settings;
    u32 slot, history, prompt;
    u32 lists_at;  // in words: the biases, the banned tokens, then the history
};

struct Args {
    const u32* input;
    Sampling* slots;
    u32* counts;
    u32 vocab;
};

KERNEL void __launch_bounds__(1024) set_up_slots(Args a) {
    __shared__ Setup setup;
    if (threadIdx.x == 0) {
        setup = ((const Setup*)a.input)[blockIdx.x];
        a.slots[setup.slot].settings = setup.settings;
    }
    __syncthreads();
    Sampling& slot = a.slots[setup.slot];
    const Bias* biases = (const Bias*)(a.input + setup.lists_at);
    const u32* banned = (const u32*)(biases + setup.settings.biases);
    const u32* history = banned + setup.settings.banned;
    for (u32 i = threadIdx.x; i < setup.settings.biases; i += blockDim.x) slot.biases[i] = biases[i];
    for (u32 i = threadIdx.x; i < setup.settings.banned; i += blockDim.x) slot.banned[i] = banned[i];
    if (!setup.settings.has_penalties()) return;

    u32* counts = a.counts + (u64)setup.slot * a.vocab;
    for (u32 i = threadIdx.x; i < a.vocab; i += blockDim.x) counts[i] = 0;
    __syncthreads();
    for (u32 i = threadIdx.x; i < setup.history; i += blockDim.x) {
        if (i < setup.prompt) atomicOr(counts + history[i], IN_PROMPT);
        else atomicAdd(counts + history[i], 1);
    }
}
