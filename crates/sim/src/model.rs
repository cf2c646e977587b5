//! A model whose every result depends on all earlier positions and on the sampler's settings.

use baton_core::{
    Adapter, AdapterWeights, Logprobs, LowRank, Request, SampledToken, SlotId, SlotSetups, TokenId,
};
use baton_engine::Completion;

pub const VOCAB_SIZE: u32 = 128;

pub(crate) fn mix(a: u64, b: u64) -> u64 {
    let x = (a.rotate_left(23) ^ b).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    x ^ (x >> 29)
}

/// Different numbers give different answers. Zero gives the base's.
pub fn fake_adapter(number: u8) -> Adapter {
    let update = LowRank { rank: 1, scale: number.into(), a: [].into(), b: [].into() };
    AdapterWeights([("all".into(), update)].into()).into_adapter()
}

/// What an adapter adds to each token before the model is fed it.
pub(crate) fn token_offset(weights: &AdapterWeights) -> TokenId {
    weights.0["all"].scale as TokenId * VOCAB_SIZE
}

/// One position's keys and values: the context before its token, and after it.
#[derive(Clone, Copy)]
pub(crate) struct Kv(pub u64);

/// What attention has gathered from the positions so far.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Context(pub u32);

impl Context {
    /// Takes in the stored keys and values of positions in a row. It panics unless each follows
    /// from the one before, so any window of a sequence gives the context that all of it would.
    pub fn attend(stored: impl Iterator<Item = Kv>) -> Self {
        let follow = |context: Option<Self>, Kv(kv)| {
            let (before, after) = (Self((kv >> 32) as u32), Self(kv as u32));
            assert!(context.is_none_or(|context| context == before), "a page holds other keys");
            Some(after)
        };
        stored.fold(None, follow).unwrap_or_default()
    }

    /// Takes in a new token, and returns its keys and values.
    pub fn feed(&mut self, token: TokenId) -> Kv {
        let before = u64::from(self.0);
        self.0 = mix(before, token.into()) as u32;
        Kv(before << 32 | u64::from(self.0))
    }

    /// The experts of the token that was fed last.
    pub fn experts(self) -> [u8; 2] {
        (self.0 as u16).to_le_bytes()
    }

    pub fn score(self, token: TokenId) -> Logprobs {
        Logprobs { chosen: -((mix(self.0.into(), token.into()) % 4096) as f32), top: Vec::new() }
    }
}

/// One slot's settings and penalty state.
#[derive(Clone)]
pub(crate) struct Sampler {
    settings: u64,
    history: Option<u64>,
    logprobs: bool,
    banned: Vec<TokenId>,
    banned_until: u32,
}

impl Sampler {
    pub fn new(setups: &SlotSetups, at: usize) -> Self {
        let history = &setups.history[at];
        let digest = history.iter().fold(0, |digest, &token| mix(digest, token.into()));
        Self {
            settings: mix(setups.seed[at], setups.prompt_len[at].into()),
            history: (!history.is_empty()).then_some(digest),
            logprobs: setups.logprobs[at].is_some(),
            banned: setups.banned[at].clone(),
            banned_until: setups.banned_until[at],
        }
    }

    pub fn sample(&mut self, context: Context, position: u32) -> SampledToken {
        let noise = mix(mix(self.settings, position.into()), self.history.unwrap_or(0));
        let first = (mix(context.0.into(), noise) % u64::from(VOCAB_SIZE)) as TokenId;
        let id = (first..VOCAB_SIZE)
            .chain(0..first)
            .find(|id| position >= self.banned_until || !self.banned.contains(id))
            .expect("a valid request leaves some token allowed");
        self.count(id);
        SampledToken { id, logprobs: self.logprobs.then(|| context.score(id)) }
    }

    /// Counts `token` as output.
    pub fn count(&mut self, token: TokenId) {
        self.history = self.history.map(|digest| mix(digest, token.into()));
    }
}

/// What a valid request must give, worked out with no scheduler and no pages.
pub fn expected(request: &Request, max_model_len: u32) -> Completion {
    let mut request = request.clone();
    let Request { sampling, tokens, prompt_len, stop_tokens, min_tokens, .. } = &request;
    let mut setups = SlotSetups::default();
    setups.push(SlotId(0), sampling, tokens, *prompt_len, stop_tokens, *min_tokens);
    let mut sampler = Sampler::new(&setups, 0);
    let offset =
        request.adapter.as_ref().and_then(|it| it.weights.as_deref()).map_or(0, token_offset);

    let (mut context, mut completion) = (Context::default(), Completion::default());
    let mut experts = Vec::new();
    for (position, &token) in (0..).zip(tokens) {
        if request.prompt_logprobs && (1..*prompt_len).contains(&position) {
            completion.prompt_logprobs.push(context.score(token));
        }
        context.feed(token + offset);
        experts.push(context.experts());
    }
    while request.finish_reason(max_model_len).is_none() {
        let token = sampler.sample(context, request.tokens.len() as u32);
        context.feed(token.id + offset);
        experts.push(context.experts());
        request.tokens.push(token.id);
        completion.tokens.push(token);
    }
    // A request that arrives complete is not computed, unless it has a prompt to score.
    let fed = match (&completion.tokens[..], &completion.prompt_logprobs) {
        ([], scores) => scores.len(),
        _ => experts.len() - 1,
    };
    let wanted = request.routed_experts_from.and_then(|from| experts.get(from as usize..fed));
    completion.routed_experts = wanted.unwrap_or_default().concat();
    Completion { finish: request.finish_reason(max_model_len), ..completion }
}
