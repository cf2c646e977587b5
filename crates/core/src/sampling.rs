//! What a request asks of the sampler, and the form in which executors receive it.

use crate::{SlotId, TokenId};

/// Below this temperature a request is greedy.
pub const TEMPERATURE_MIN: f32 = 1e-5;
/// Alternatives that may be reported for one position.
pub const TOP_LOGPROBS_MAX: usize = 20;
/// Entries in one request's `logit_bias`.
pub const LOGIT_BIASES_MAX: usize = 1024;
/// Stop tokens of one request, the model's own included.
pub const STOP_TOKENS_MAX: usize = 256;
/// Bars a token as minus infinity would, but stays finite under every penalty and temperature.
const SUPPRESSING_BIAS: f32 = -1e25;
/// No reported log-probability is lower, so each is a finite JSON number.
pub const LOGPROB_FLOOR: f32 = -9999.0;

/// What is reported as a log-probability. A prompt's tokens are not sampled, so theirs are never processed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LogprobsMode {
    #[default]
    RawLogprobs,
    /// Under the distribution that the token was drawn from: that of the survivors of step 6 in
    /// [`SamplingParams`], or for a greedy request the softmax of the logits after step 4.
    ProcessedLogprobs,
    RawLogits,
    /// The logits of that distribution, divided by the temperature unless the request is greedy.
    ProcessedLogits,
}

impl LogprobsMode {
    pub fn is_processed(self) -> bool {
        matches!(self, Self::ProcessedLogprobs | Self::ProcessedLogits)
    }

    pub fn gives_logits(self) -> bool {
        matches!(self, Self::RawLogits | Self::ProcessedLogits)
    }
}

/// Sampling settings with every default filled in. Every executor applies them in this order:
///
/// 1. Log-probabilities are taken from the raw logits, unless `logprobs_mode` says otherwise.
/// 2. `logit_bias` is added.
/// 3. `repetition_penalty` divides the positive and multiplies the negative logits of tokens in
///    the prompt or the output. A token that is `n > 0` times in the output then loses
///    `n * frequency_penalty + presence_penalty`.
/// 4. Tokens outside the step's mask are dropped, as are stop tokens before `min_tokens`.
/// 5. A greedy request takes the largest logit, and the lowest id among equals.
/// 6. Otherwise a token weighs `exp((logit - max) / temperature)`. `min_p` drops weights below it;
///    `top_k` drops tokens with `top_k` or more strictly heavier ones; `top_p` drops tokens whose
///    strictly heavier ones hold at least `top_p` of the weight that is left.
/// 7. The survivor with the largest `(logit - max) / temperature` plus [`Noise`] is chosen.
///
/// [`Noise`]: crate::noise::Noise
#[derive(Clone, Debug, PartialEq)]
pub struct SamplingParams {
    pub temperature: f32,
    /// Zero keeps every token.
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    pub repetition_penalty: f32,
    pub frequency_penalty: f32,
    pub presence_penalty: f32,
    pub seed: u64,
    /// Each token appears at most once.
    pub logit_bias: Vec<(TokenId, f32)>,
    /// Tokens that are not chosen while a constraint allows any other. Ascending and distinct.
    pub suppress_tokens: Vec<TokenId>,
    /// The same for the answer's first token alone.
    pub begin_suppress_tokens: Vec<TokenId>,
    /// `Some(n)` reports each token's log-probability and the `n` likeliest alternatives.
    pub logprobs: Option<u32>,
    pub logprobs_mode: LogprobsMode,
}

impl Default for SamplingParams {
    fn default() -> Self {
        Self {
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            seed: 0,
            logit_bias: Vec::new(),
            suppress_tokens: Vec::new(),
            begin_suppress_tokens: Vec::new(),
            logprobs: None,
            logprobs_mode: LogprobsMode::default(),
        }
    }
}

impl SamplingParams {
    /// Whether the sampler needs to know which tokens came before.
    pub fn has_penalties(&self) -> bool {
        self.repetition_penalty != 1.0
            || self.frequency_penalty != 0.0
            || self.presence_penalty != 0.0
    }

    /// Whether `suppress_tokens` needs a mask in each step, for want of room among the biases.
    pub fn suppresses_by_mask(&self) -> bool {
        self.logit_bias.len() + self.suppress_tokens.len() > LOGIT_BIASES_MAX
    }

    fn biases(&self) -> Vec<(TokenId, f32)> {
        let suppressed = if self.suppresses_by_mask() { &[][..] } else { &self.suppress_tokens };
        let others = self.logit_bias.iter().filter(|(id, _)| suppressed.binary_search(id).is_err());
        others.copied().chain(suppressed.iter().map(|&id| (id, SUPPRESSING_BIAS))).collect()
    }
}

/// The settings of every slot that first needs logits in a step: one array for each field, all as
/// long as `slots`. Other slots keep what they have.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SlotSetups {
    pub slots: Vec<SlotId>,
    /// Exactly zero for a greedy request.
    pub temperature: Vec<f32>,
    pub top_k: Vec<u32>,
    pub top_p: Vec<f32>,
    pub min_p: Vec<f32>,
    pub repetition_penalty: Vec<f32>,
    pub frequency_penalty: Vec<f32>,
    pub presence_penalty: Vec<f32>,
    pub seed: Vec<u64>,
    pub logit_bias: Vec<Vec<(TokenId, f32)>>,
    pub logprobs: Vec<Option<u32>>,
    pub logprobs_mode: Vec<LogprobsMode>,
    /// Tokens that may not be chosen for a position below `banned_until`.
    pub banned: Vec<Vec<TokenId>>,
    pub banned_until: Vec<u32>,
    /// Prompt and earlier output, from which penalties are rebuilt; empty without penalties.
    pub history: Vec<Vec<TokenId>>,
    /// How many tokens at the start of the sequence are prompt.
    pub prompt_len: Vec<u32>,
}

impl SlotSetups {
    /// Adds a sequence whose first `prompt_len` of `tokens` are prompt and the rest earlier output.
    pub fn push(
        &mut self,
        slot: SlotId,
        params: &SamplingParams,
        tokens: &[TokenId],
        prompt_len: u32,
        stop_tokens: &[TokenId],
        min_tokens: u32,
    ) {
        let greedy = params.temperature < TEMPERATURE_MIN;
        self.slots.push(slot);
        self.temperature.push(if greedy { 0.0 } else { params.temperature });
        self.top_k.push(params.top_k);
        self.top_p.push(params.top_p);
        self.min_p.push(params.min_p);
        self.repetition_penalty.push(params.repetition_penalty);
        self.frequency_penalty.push(params.frequency_penalty);
        self.presence_penalty.push(params.presence_penalty);
        self.seed.push(params.seed);
        self.logit_bias.push(params.biases());
        self.logprobs.push(params.logprobs);
        self.logprobs_mode.push(params.logprobs_mode);
        self.banned.push(if min_tokens > 0 { stop_tokens.to_vec() } else { Vec::new() });
        self.banned_until.push(prompt_len.saturating_add(min_tokens));
        self.history.push(if params.has_penalties() { tokens.to_vec() } else { Vec::new() });
        self.prompt_len.push(prompt_len);
    }
}
