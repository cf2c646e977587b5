//! Lays out new sequences' sampling settings as `set_up_slots.cu` reads them.

use baton_core::{LOGIT_BIASES_MAX, STOP_TOKENS_MAX, SlotSetups};
use bytemuck::{Pod, Zeroable};

use super::NONE;
use crate::step::{place, words_of};

/// The twin of `Settings` in `sampling.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Settings {
    seed: [u32; 2],
    temperature: f32,
    top_p: f32,
    min_p: f32,
    repetition_penalty: f32,
    frequency_penalty: f32,
    presence_penalty: f32,
    top_k: u32,
    top_logprobs: u32,
    biases: u32,
    banned: u32,
    banned_until: u32,
}

pub const SLOT_WORDS: usize = words_of::<Settings>() + 2 * LOGIT_BIASES_MAX + STOP_TOKENS_MAX;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Setup {
    settings: Settings,
    slot: u32,
    history: u32,
    prompt: u32,
    lists_at: u32,
}

/// Every `Setup`, then each one's lists.
pub fn encode(setups: &SlotSetups, words: &mut Vec<u32>) {
    words.clear();
    words.resize(setups.slots.len() * words_of::<Setup>(), 0);
    for (i, slot) in setups.slots.iter().enumerate() {
        let (biases, banned, history) =
            (&setups.logit_bias[i], &setups.banned[i], &setups.history[i]);
        assert!(biases.len() <= LOGIT_BIASES_MAX && banned.len() <= STOP_TOKENS_MAX);
        let settings = Settings {
            seed: bytemuck::cast(setups.seed[i]),
            temperature: setups.temperature[i],
            top_p: setups.top_p[i],
            min_p: setups.min_p[i],
            repetition_penalty: setups.repetition_penalty[i],
            frequency_penalty: setups.frequency_penalty[i],
            presence_penalty: setups.presence_penalty[i],
            top_k: setups.top_k[i],
            top_logprobs: setups.logprobs[i].unwrap_or(NONE),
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
