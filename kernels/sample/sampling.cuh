// A slot's sampling state.
#pragma once
#include "step/step.cuh"

SHARED struct Settings {
    u32 seed_low, seed_high;
    float temperature, top_p, min_p;
    float repetition_penalty, frequency_penalty, presence_penalty;
    u32 top_k;
    int top_logprobs;  // negative when no log-probabilities are wanted
    u32 is_processed, gives_logits;  // as in LogprobsMode
    u32 biases, banned, banned_until;

    DEVICE bool has_penalties() const {
        return repetition_penalty != 1 || frequency_penalty != 0 || presence_penalty != 0;
    }
};

SHARED struct Bias {
    u32 token;
    float value;
};

SHARED struct Sampling {
    Settings settings;
    Bias biases[LOGIT_BIASES_MAX];
    u32 banned[STOP_TOKENS_MAX];
};

// A slot with penalties has a count for each token: its uses in the output, and this bit.
constexpr u32 IN_PROMPT = 1u << 31;
