//! vLLM's `POST /inference/v1/generate`, which takes and gives token ids.

use axum::http::HeaderMap;
use baton_core::SamplingParams;
use baton_gateway::{Chunk, Fanout, Prompt, Sampling};
use serde::Serialize;

use super::answer::{Asked, Choice, Identity, Shape};
use super::extras::{Extras, PromptExtras};
use crate::openai::error::ApiError;
use crate::openai::fields::Fields;
use crate::openai::logprobs::IdLogprobs;
use crate::openai::options;

/// The options that stand beside `sampling_params`, and not in it.
const OUTER: &[&str] = &[
    "model",
    "request_id",
    "stream",
    "stream_options",
    "return_token_ids",
    "cache_salt",
    "priority",
    "fingerprint",
    "prompt_cache_key",
    "kv_transfer_params",
    "ec_transfer_params",
];

/// Options of this route alone, and their harmless values.
const UNSUPPORTED: &[(&str, &[&str])] = &[
    ("output_mode", &[r#""tokens""#]),
    ("features", &[]),
    ("content_parts", &["[]"]),
    ("return_prompt_features", &["false"]),
    ("encode_media_fragment", &[]),
    ("reasoning_ended", &["true"]),
];
/// The same in `sampling_params`.
const UNSUPPORTED_SAMPLING: &[(&str, &[&str])] = &[
    ("extra_args", &["{}"]),
    ("prompt_logprob_start", &[]),
    ("prompt_logprob_token_ids", &[]),
    ("thinking_token_budget", &["-1"]),
    ("trace_decode_token_ids", &[]),
];

/// As in vLLM, this route does not take the model's defaults, so a trainer that sets nothing samples
/// from the model's own distribution.
fn fill_neutral(sampling: &mut Sampling) {
    let neutral = SamplingParams::default();
    sampling.temperature.get_or_insert(neutral.temperature);
    sampling.top_k.get_or_insert(neutral.top_k);
    sampling.top_p.get_or_insert(neutral.top_p);
    sampling.min_p.get_or_insert(neutral.min_p);
    sampling.repetition_penalty.get_or_insert(neutral.repetition_penalty);
}

#[derive(Clone)]
pub(super) struct GenerateShape {
    has_logprobs: bool,
    extras: Extras,
}

impl Shape for GenerateShape {
    fn read(outer: &Fields, headers: &HeaderMap) -> Result<Asked<Self>, ApiError> {
        outer.refuse(UNSUPPORTED)?;
        let prompt = Prompt::Tokens(outer.required("token_ids")?);
        let fields = &outer.nested("sampling_params", OUTER)?;
        fields.refuse(UNSUPPORTED_SAMPLING)?;
        let fanout = Fanout { n: options::n(fields)?, ..Fanout::default() };
        let mut request = options::request(prompt, fields, headers)?;
        fill_neutral(&mut request.sampling);
        request.logprobs = fields.optional("logprobs")?;
        let extras = Extras::read(fields, &mut request)?.with_answer_ids();
        let shape = Self { has_logprobs: request.logprobs.is_some(), extras };
        Ok(Asked { request, fanout, delivery: options::delivery(fields)?, shape })
    }

    fn identity(request_id: &str, _: bool) -> Identity {
        let request_id = format!("generate-tokens-{request_id}");
        Identity::Generate { request_id, output_mode: "tokens" }
    }

    fn param(&self, field: &'static str) -> &'static str {
        if field == "prompt" { "token_ids" } else { field }
    }

    fn extras(&self) -> Extras {
        self.extras
    }

    fn beside_choices<'a>(&self, chunk: &'a Chunk) -> PromptExtras<'a> {
        self.extras.of_prompt(chunk)
    }

    fn whole(&mut self, index: usize, answer: &Chunk) -> impl Serialize {
        self.delta(index, answer)
    }

    fn delta(&mut self, index: usize, chunk: &Chunk) -> impl Serialize {
        let logprobs = self.has_logprobs.then(|| IdLogprobs::new(&chunk.logprobs));
        Choice::new(index, chunk, self.extras, (), logprobs)
    }
}
