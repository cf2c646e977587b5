//! What vLLM says of requests, under its names and in its buckets. The engine's state is the
//! worker's to export, so that a sum over a cluster counts nothing twice.

use std::fmt;
use std::sync::{Arc, Mutex};

use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::histogram::Histogram;

use super::{Answered, ModelMetrics, Page};
use crate::sync::lock;

const FIRST_TOKEN_SECONDS: &[f64] = &[
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0,
    20.0, 40.0, 80.0, 160.0, 640.0, 2560.0,
];
const TOKEN_SECONDS: &[f64] = &[
    0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0, 20.0,
    40.0, 80.0,
];
const REQUEST_SECONDS: &[f64] = &[
    0.3, 0.5, 0.8, 1.0, 1.5, 2.0, 2.5, 5.0, 10.0, 15.0, 20.0, 30.0, 40.0, 50.0, 60.0, 120.0, 240.0,
    480.0, 960.0, 1920.0, 7680.0,
];
/// vLLM's end at the model's context. Versions of a model may differ in that, and buckets must not.
const TOKENS: &[f64] = &[
    1.0, 2.0, 5.0, 1e1, 2e1, 5e1, 1e2, 2e2, 5e2, 1e3, 2e3, 5e3, 1e4, 2e4, 5e4, 1e5, 2e5, 5e5, 1e6,
];
const ANSWERS: &[f64] = &[1.0, 2.0, 5.0, 10.0, 20.0];

/// What Baton's own metrics lack, or have in other buckets.
#[derive(Debug)]
pub struct Requests {
    stopped: Counter,
    cut_short: Counter,
    /// Answers that an operator cancelled. Like vLLM, this leaves out those whose client has left.
    pub aborted: Counter,
    pub failed: Counter,
    pub(super) time_to_first_token: Histogram,
    pub(super) inter_token_latency: Histogram,
    time_per_output_token: Histogram,
    latency: Histogram,
    queue_time: Histogram,
    prefill_time: Histogram,
    decode_time: Histogram,
    inference_time: Histogram,
    prompt_tokens: Histogram,
    computed_tokens: Histogram,
    generation_tokens: Histogram,
    max_tokens: Histogram,
    longest_answer: Histogram,
    answers: Histogram,
}

impl Requests {
    pub(super) fn new() -> Self {
        let histogram = |buckets: &[f64]| Histogram::new(buckets.iter().copied());
        Self {
            stopped: Counter::default(),
            cut_short: Counter::default(),
            aborted: Counter::default(),
            failed: Counter::default(),
            time_to_first_token: histogram(FIRST_TOKEN_SECONDS),
            inter_token_latency: histogram(TOKEN_SECONDS),
            time_per_output_token: histogram(TOKEN_SECONDS),
            latency: histogram(REQUEST_SECONDS),
            queue_time: histogram(REQUEST_SECONDS),
            prefill_time: histogram(REQUEST_SECONDS),
            decode_time: histogram(REQUEST_SECONDS),
            inference_time: histogram(REQUEST_SECONDS),
            prompt_tokens: histogram(TOKENS),
            computed_tokens: histogram(TOKENS),
            generation_tokens: histogram(TOKENS),
            max_tokens: histogram(TOKENS),
            longest_answer: histogram(TOKENS),
            answers: histogram(ANSWERS),
        }
    }

    pub(super) fn answered(&self, answer: &Answered) {
        if answer.is_cut_short { &self.cut_short } else { &self.stopped }.inc();
        let later_tokens = answer.completion_tokens.saturating_sub(1);
        let per_token = answer.decode.checked_div(later_tokens).unwrap_or_default();
        for (histogram, time) in [
            (&self.latency, answer.duration),
            (&self.queue_time, answer.queue),
            (&self.prefill_time, answer.prefill),
            (&self.decode_time, answer.decode),
            (&self.inference_time, answer.prefill + answer.decode),
            (&self.time_per_output_token, per_token),
        ] {
            histogram.observe(time.as_secs_f64());
        }
        for (histogram, tokens) in [
            (&self.prompt_tokens, answer.prompt_tokens),
            (&self.computed_tokens, answer.prompt_tokens - answer.cached_tokens),
            (&self.generation_tokens, answer.completion_tokens),
            (&self.max_tokens, answer.max_tokens),
        ] {
            histogram.observe(tokens.into());
        }
    }
}

/// Counts the `n` answers to one prompt as one request, when it is dropped.
#[derive(Default)]
pub struct AnswerTally(Mutex<Option<Finished>>);

struct Finished {
    model: Arc<ModelMetrics>,
    answers: u32,
    longest: u32,
}

impl AnswerTally {
    pub fn answered(&self, model: &Arc<ModelMetrics>, tokens: u32) {
        let mut finished = lock(&self.0);
        let none = || Finished { model: model.clone(), answers: 0, longest: 0 };
        let finished = finished.get_or_insert_with(none);
        finished.answers += 1;
        finished.longest = finished.longest.max(tokens);
    }
}

impl Drop for Finished {
    fn drop(&mut self) {
        self.model.vllm.answers.observe(self.answers.into());
        self.model.vllm.longest_answer.observe(self.longest.into());
    }
}

/// A gateway's requests belong to no one engine, so they have the first one's label.
pub(super) fn encode(encoder: &mut DescriptorEncoder, models: &[Arc<ModelMetrics>]) -> fmt::Result {
    let mut page = Page::new(encoder, models, |name| vec![("model_name", name), ("engine", "0")]);
    let help = "Tokens in the prompts of requests that have got their first token";
    page.add("vllm:prompt_tokens", help, |it| &it.prompt_tokens)?;
    page.add("vllm:prefix_cache_queries", help, |it| &it.prompt_tokens)?;
    let help = "Prompt tokens that came from a prefix cache";
    page.add("vllm:prompt_tokens_cached", help, |it| &it.cached_tokens)?;
    page.add("vllm:prefix_cache_hits", help, |it| &it.cached_tokens)?;
    page.add("vllm:generation_tokens", "Tokens sent to clients", |it| &it.completion_tokens)?;
    let help = "Answers that have ended: stop, length, abort by an operator, or error";
    page.add_by("vllm:request_success", help, "finished_reason", |it| {
        let Requests { stopped, cut_short, aborted, failed, .. } = &it.vllm;
        let all = [("stop", stopped), ("length", cut_short), ("abort", aborted), ("error", failed)];
        all.map(|(reason, count)| (reason, count.clone())).into()
    })?;

    let help = "From reaching the gateway to the first token";
    page.add("vllm:time_to_first_token_seconds", help, |it| &it.vllm.time_to_first_token)?;
    let help = "From one step that gives a request tokens to the next";
    page.add("vllm:inter_token_latency_seconds", help, |it| &it.vllm.inter_token_latency)?;
    let help = "The mean time between an answer's tokens";
    page.add("vllm:request_time_per_output_token_seconds", help, |it| {
        &it.vllm.time_per_output_token
    })?;
    let help = "From reaching the gateway to the end of a whole answer";
    page.add("vllm:e2e_request_latency_seconds", help, |it| &it.vllm.latency)?;
    let help = "From reaching a worker to the first step";
    page.add("vllm:request_queue_time_seconds", help, |it| &it.vllm.queue_time)?;
    let help = "From the first step to the first token";
    page.add("vllm:request_prefill_time_seconds", help, |it| &it.vllm.prefill_time)?;
    let help = "From the first token to the last";
    page.add("vllm:request_decode_time_seconds", help, |it| &it.vllm.decode_time)?;
    let help = "From the first step to the last token";
    page.add("vllm:request_inference_time_seconds", help, |it| &it.vllm.inference_time)?;

    page.add("vllm:request_prompt_tokens", "Tokens of a prompt", |it| &it.vllm.prompt_tokens)?;
    let help = "Tokens of a prompt that were in no prefix cache";
    page.add("vllm:request_prefill_kv_computed_tokens", help, |it| &it.vllm.computed_tokens)?;
    let help = "Tokens of an answer";
    page.add("vllm:request_generation_tokens", help, |it| &it.vllm.generation_tokens)?;
    let help = "Tokens that an answer was allowed";
    page.add("vllm:request_params_max_tokens", help, |it| &it.vllm.max_tokens)?;
    let help = "Tokens of the longest answer to a prompt";
    page.add("vllm:request_max_num_generation_tokens", help, |it| &it.vllm.longest_answer)?;
    page.add("vllm:request_params_n", "Answers to a prompt", |it| &it.vllm.answers)
}
