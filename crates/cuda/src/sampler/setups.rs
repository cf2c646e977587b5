//! Lays out new sequences' sampling settings as `set_up_slots.cu` reads them.

use baton_core::{LOGIT_BIASES_MAX, STOP_TOKENS_MAX, SlotSetups};

use crate::{
    runtime::kernels::{NONE, sampling::Settings, set_up_slots::Setup},
    step::{place, words_of},
};

/// Every `Setup`, then each one's lists.
pub fn encode(setups: &SlotSetups, words: &mut Vec<u32>) {
    words.clear();
    words.resize(setups.slots.len() * words_of::<Setup>(), 0);
    for (i, slot) in setups.slots.iter().enumerate() {
        let (biases, banned, history) =
            (&setups.logit_bias[i], &setups.banned[i], &setups.history[i]);
        assert!(biases.len() <= LOGIT_BIASES_MAX && banned.len() <= STOP_TOKENS_MAX);
        let settings = Settings {
            seed_low: setups.seed[i] as u32,
            seed_high: (setups.seed[i] >> 32) as u32,
            temperature: setups.temperature[i],
            top_p: setups.top_p[i],
            min_p: setups.min_p[i],
            repetition_penalty: setups.repetition_penalty[i],
            frequency_penalty: setups.frequency_penalty[i],
            presence_penalty: setups.presence_penalty[i],
            top_k: setups.top_k[i],
            top_logprobs: setups.logprobs[i].unwrap_or(NONE),
            is_processed: setups.logprobs_mode[i].is_processed().into(),
            gives_logits: setups.logprobs_mode[i].gives_logits().into(),
            biases: biases.len() as u32,
            banned: banned.len() as u32,
            banned_until: setups.banned_until[i],
        };
        let setup = Setup {
            settings,
            slot: slot.0,
            history: history.len() as u32,
            prompt: setups.prompt_len[i],
            lists_at: words.len() as u32,
        };
        place(words, i * words_of::<Setup>(), setup);
        words.extend(biases.iter().flat_map(|&(token, value)| [token, value.to_bits()]));
        words.extend(banned.iter().chain(history));
    }
}
