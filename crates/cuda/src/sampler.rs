//! Drives the sampling kernels. They read their orders from pinned host memory and write their
//! results there, so a step needs no copy for either.

use baton_core::{
    LOGIT_BIASES_MAX, Logprobs, RowOutput, STOP_TOKENS_MAX, SampledToken, SlotSetups, StepOutput,
    StepPlan, TOP_LOGPROBS_MAX, TokenMask,
};
use bytemuck::{Pod, Zeroable};

use crate::{
    driver::{Address, Buffer, Gpu, Kernel, Launch, Pinned, Stream},
    error::Result,
    kernels::{self, Loader},
    step::{Limits, logit_rows, words_of},
};

const THREADS: usize = 1024;
const NONE: u32 = u32::MAX;
/// Orders up to this size, which is a million tokens of history, need no allocation.
const INPUT_WORDS: usize = 1 << 20;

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

const SLOT_WORDS: usize = words_of::<Settings>() + 2 * LOGIT_BIASES_MAX + STOP_TOKENS_MAX;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Setup {
    settings: Settings,
    slot: u32,
    history: u32,
    prompt: u32,
    lists_at: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Task {
    slot: u32,
    token: u32,
    scored: u32,
    mask_at: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Outcome {
    token: u32,
    alternatives: u32,
    logprob: f32,
    top: [[u32; 2]; TOP_LOGPROBS_MAX],
}

#[repr(C)]
struct SetUpArgs {
    input: Address,
    slots: Address,
    counts: Address,
    vocab: u32,
}

#[repr(C)]
struct SampleArgs {
    input: Address,
    logits: Address,
    adjusted: Address,
    places: Address,
    sampling: Address,
    counts: Address,
    slots: Address,
    results: Address,
    vocab: u32,
    stride: u32,
}

/// What the forward pass leaves for the sampler.
#[derive(Clone, Copy)]
pub struct Logits {
    pub values: Address,
    /// Floats from one row to the next.
    pub stride: usize,
    pub places: Address,
    /// Where the chosen tokens become pending.
    pub slots: Address,
}

/// The host's side of one step's sampling. It must not be reused until the step has ended.
pub struct Exchange {
    setups: Pinned,
    input: Pinned,
    results: Pinned,
    /// Each with the index of its row in the plan.
    tasks: Vec<(usize, Task)>,
    rows: usize,
}

impl Exchange {
    pub fn new(gpu: &Gpu, limits: &Limits) -> Result<Self> {
        Ok(Self {
            setups: Pinned::new(gpu, INPUT_WORDS)?,
            input: Pinned::new(gpu, INPUT_WORDS)?,
            results: Pinned::new(gpu, limits.slots * words_of::<Outcome>())?,
            tasks: Vec::new(),
            rows: 0,
        })
    }

    /// What the step yielded, once it has ended.
    pub fn output(&self) -> StepOutput {
        let mut rows = vec![RowOutput::default(); self.rows];
        let outcomes: &[Outcome] = bytemuck::cast_slice(self.results.words());
        for (&(row, task), outcome) in self.tasks.iter().zip(outcomes) {
            let logprobs = outcome.top.get(..outcome.alternatives as usize).map(|top| Logprobs {
                chosen: outcome.logprob,
                top: top.iter().map(|&[id, bits]| (id, f32::from_bits(bits))).collect(),
            });
            match task.scored {
                NONE => rows[row].tokens.push(SampledToken { id: outcome.token, logprobs }),
                _ => rows[row].scores.extend(logprobs),
            }
        }
        StepOutput { rows }
    }
}

pub struct Sampler {
    set_up_slots: Kernel,
    sample: Kernel,
    sampling: Buffer,
    counts: Buffer,
    adjusted: Buffer,
    vocab: usize,
    words: Vec<u32>,
}

impl Sampler {
    /// For logits whose rows are `stride` floats apart.
    pub fn new(loader: Loader, limits: &Limits, stride: usize) -> Result<Self> {
        Ok(Self {
            set_up_slots: loader.ordered(kernels::set_up_slots())?,
            sample: loader.ordered(kernels::sample())?,
            sampling: Buffer::new(loader.gpu, limits.slots * SLOT_WORDS * 4)?,
            counts: Buffer::new(loader.gpu, limits.slots * limits.vocab * 4)?,
            adjusted: Buffer::new(loader.gpu, limits.slots * stride * 4)?,
            vocab: limits.vocab,
            words: Vec::new(),
        })
    }

    /// Notes what `plan` wants sampled, and installs its settings with at most one launch.
    pub fn begin(
        &mut self,
        stream: &Stream,
        plan: &StepPlan,
        exchange: &mut Exchange,
    ) -> Result<()> {
        exchange.rows = plan.rows.len();
        exchange.tasks.clear();
        exchange.tasks.extend(logit_rows(plan).map(|logits| {
            let (slot, scored) = (plan.rows[logits.row].slot.0, logits.scored.unwrap_or(NONE));
            (logits.row, Task { slot, token: logits.token, scored, mask_at: NONE })
        }));
        if plan.setups.slots.is_empty() {
            return Ok(());
        }
        encode_setups(&plan.setups, &mut self.words);
        exchange.setups.store(&self.words)?;
        let args = SetUpArgs {
            input: exchange.setups.address(),
            slots: self.sampling.address(),
            counts: self.counts.address(),
            vocab: self.vocab as u32,
        };
        self.set_up_slots.launch(stream, Launch::new(plan.setups.slots.len(), THREADS), &args)
    }

    pub fn sample(
        &mut self,
        stream: &Stream,
        logits: Logits,
        masks: &[TokenMask],
        exchange: &mut Exchange,
    ) -> Result<()> {
        if exchange.tasks.is_empty() {
            return Ok(());
        }
        let mask_words = self.vocab.div_ceil(32);
        self.words.clear();
        self.words.resize(exchange.tasks.len() * words_of::<Task>(), 0);
        for mask in masks {
            // Tasks are in the order of their rows, and a row's last one is the one that samples.
            let end = exchange.tasks.partition_point(|&(row, _)| row <= mask.row);
            let last = exchange.tasks[..end].last_mut().filter(|(row, _)| *row == mask.row);
            let Some((_, task)) = last else { continue };
            task.mask_at = self.words.len() as u32;
            self.words
                .extend(mask.allowed.iter().copied().chain(std::iter::repeat(0)).take(mask_words));
        }
        for (words, (_, task)) in
            self.words.chunks_exact_mut(words_of::<Task>()).zip(&exchange.tasks)
        {
            words.copy_from_slice(bytemuck::cast_slice(&[*task]));
        }
        exchange.input.store(&self.words)?;
        let args = SampleArgs {
            input: exchange.input.address(),
            logits: logits.values,
            adjusted: self.adjusted.address(),
            places: logits.places,
            sampling: self.sampling.address(),
            counts: self.counts.address(),
            slots: logits.slots,
            results: exchange.results.address(),
            vocab: self.vocab as u32,
            stride: logits.stride as u32,
        };
        self.sample.launch(stream, Launch::new(exchange.tasks.len(), THREADS), &args)
    }
}

/// Every `Setup`, then each one's lists.
fn encode_setups(setups: &SlotSetups, words: &mut Vec<u32>) {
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
        words[i * words_of::<Setup>()..][..words_of::<Setup>()]
            .copy_from_slice(bytemuck::cast_slice(&[setup]));
        words.extend(biases.iter().flat_map(|&(token, value)| [token, value.to_bits()]));
        words.extend(banned.iter().chain(history));
    }
}
