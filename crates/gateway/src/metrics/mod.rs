//! The gateway's Prometheus metrics.
//! Invariant: a label has only names that workers or the operator gave, never a client's.

mod page;
pub mod vllm;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use baton_router::Role;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use self::page::Page;
use crate::sync::lock;

pub struct Metrics {
    pub workers: [(Role, Gauge); 3],
    /// The workers that have a repository and no language model.
    pub repositories: Gauge,
    pub outdated_workers: Gauge,
    pub scale_from_zero_timeout: Gauge<f64, AtomicU64>,
    pub models: Models,
}

/// Clones share their values.
#[derive(Clone, Debug)]
pub struct Models {
    by_name: Arc<Mutex<BTreeMap<String, Arc<ModelMetrics>>>>,
    /// For requests that ask for no known model. Its name is empty.
    pub unknown: Arc<ModelMetrics>,
}

#[derive(Debug)]
pub struct ModelMetrics {
    pub name: String,
    /// If so, it has no series about tokens.
    takes_tensors: AtomicBool,
    pub ready_workers: Gauge,
    pub awaiting_worker: Gauge,
    pub in_flight: Gauge,
    pub rejections: Counter,
    pub failovers: Counter,
    pub prompt_tokens: Counter,
    pub cached_tokens: Counter,
    pub completion_tokens: Counter,
    pub queue_time: Histogram,
    outcomes: Mutex<BTreeMap<&'static str, u64>>,
    time_to_first_token: Histogram,
    time_between_tokens: Histogram,
    pub request_duration: Histogram,
    pub vllm: vllm::Requests,
}

/// A whole answer, as measured at its end.
pub struct Answered {
    pub is_cut_short: bool,
    pub prompt_tokens: u32,
    pub cached_tokens: u32,
    pub completion_tokens: u32,
    pub max_tokens: u32,
    /// From reaching the gateway.
    pub duration: Duration,
    /// From reaching a worker to the first step.
    pub queue: Duration,
    /// From then to the first token.
    pub prefill: Duration,
    /// From then to the last.
    pub decode: Duration,
}

impl Metrics {
    pub fn register(registry: &mut Registry) -> Self {
        let by_role = Family::<[(&str, &str); 1], Gauge>::default();
        let roles =
            [(Role::Both, "both"), (Role::Prefill, "prefill"), (Role::Generation, "generation")];
        let workers =
            roles.map(|(role, name)| (role, by_role.get_or_create(&[("role", name)]).clone()));
        let repositories = by_role.get_or_create(&[("role", "repository")]).clone();
        registry.register("baton_workers", "Workers that the gateway has a link to", by_role);

        let outdated_workers = Gauge::default();
        let help = "Workers that get no requests because they lack their model's latest weights";
        registry.register("baton_outdated_workers", help, outdated_workers.clone());

        let timeout = Gauge::default();
        let help = "How long a request may wait for its model to get a worker";
        registry.register("baton_scale_from_zero_timeout_seconds", help, timeout.clone());

        let models = Models { by_name: Arc::default(), unknown: Arc::new(ModelMetrics::new("")) };
        registry.register_collector(Box::new(models.clone()));
        Self { workers, repositories, outdated_workers, scale_from_zero_timeout: timeout, models }
    }
}

impl Models {
    pub fn get(&self, name: &str) -> Arc<ModelMetrics> {
        let known = lock(&self.by_name).get(name).cloned();
        known.unwrap_or_else(|| self.unknown.clone())
    }

    /// Gives every known model, with its ready workers. Its series are there from now on, so that
    /// its first request shows as a rise. Those of any other model go.
    pub fn set(&self, ready_workers: &BTreeMap<&str, i64>, takes_tensors: impl Fn(&str) -> bool) {
        let mut by_name = lock(&self.by_name);
        by_name.retain(|name, _| ready_workers.contains_key(name.as_str()));
        for (&name, &workers) in ready_workers {
            let new = || Arc::new(ModelMetrics::new(name));
            let model = by_name.entry(name.to_owned()).or_insert_with(new);
            model.ready_workers.set(workers);
            model.takes_tensors.store(takes_tensors(name), Ordering::Relaxed);
        }
    }
}

impl ModelMetrics {
    pub fn new(name: &str) -> Self {
        // From half a millisecond to over four minutes.
        let seconds = || Histogram::new(exponential_buckets(0.0005, 2.0, 20));
        Self {
            name: name.to_owned(),
            takes_tensors: AtomicBool::new(false),
            ready_workers: Gauge::default(),
            awaiting_worker: Gauge::default(),
            in_flight: Gauge::default(),
            rejections: Counter::default(),
            failovers: Counter::default(),
            prompt_tokens: Counter::default(),
            cached_tokens: Counter::default(),
            completion_tokens: Counter::default(),
            queue_time: seconds(),
            outcomes: Mutex::default(),
            time_to_first_token: seconds(),
            time_between_tokens: seconds(),
            request_duration: seconds(),
            vllm: vllm::Requests::new(),
        }
    }

    pub fn first_token(&self, waited: Duration) {
        self.time_to_first_token.observe(waited.as_secs_f64());
        self.vllm.time_to_first_token.observe(waited.as_secs_f64());
    }

    /// A step has given a request `tokens` at once, `gap` after its last. vLLM counts the steps.
    pub fn next_tokens(&self, gap: Option<Duration>, tokens: usize) {
        if let Some(gap) = gap {
            self.time_between_tokens.observe(gap.as_secs_f64());
            self.vllm.inter_token_latency.observe(gap.as_secs_f64());
        }
        (1..tokens).for_each(|_| self.time_between_tokens.observe(0.0));
    }

    pub fn answered(&self, answer: &Answered) {
        self.request_duration.observe(answer.duration.as_secs_f64());
        self.vllm.answered(answer);
    }

    pub fn ended(&self, outcome: &'static str) {
        *lock(&self.outcomes).entry(outcome).or_default() += 1;
    }
}

impl Collector for Models {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let mut all: Vec<_> = lock(&self.by_name).values().cloned().collect();
        all.push(self.unknown.clone());
        let known = &all[..all.len() - 1];
        let mut language = known.to_vec();
        language.retain(|model| !model.takes_tensors.load(Ordering::Relaxed));

        let mut page = Page::new(&mut encoder, known, |name| vec![("model_name", name)]);
        let help = "Workers that would take a request for the model";
        page.add("baton_model_workers", help, |it| &it.ready_workers)?;
        let help = "Requests that are held until their model has a worker";
        page.add("baton_requests_awaiting_worker", help, |it| &it.awaiting_worker)?;
        let help = "Requests that the gateway has taken and not ended";
        page.add("baton_requests_in_flight", help, |it| &it.in_flight)?;
        let help = "Requests that moved from a lost or draining worker to another";
        page.add("baton_failovers", help, |it| &it.failovers)?;
        let help = "From reaching the gateway to the end of a whole answer";
        page.add("baton_request_duration_seconds", help, |it| &it.request_duration)?;
        let help = "From reaching a worker to the first step";
        page.add("baton_queue_time_seconds", help, |it| &it.queue_time)?;

        let mut page = Page::new(&mut encoder, &language, |name| vec![("model_name", name)]);
        let help = "From reaching the gateway to the first token";
        page.add("baton_time_to_first_token_seconds", help, |it| &it.time_to_first_token)?;
        let help = "From one token of a request to its next, as they reach the gateway";
        page.add("baton_time_between_tokens_seconds", help, |it| &it.time_between_tokens)?;

        let mut page = Page::new(&mut encoder, &all, |name| vec![("model_name", name)]);
        let help = "Requests refused for overload or for want of a worker";
        page.add("baton_rejections", help, |it| &it.rejections)?;

        // These were released with the label `model`.
        let both = |name| vec![("model", name), ("model_name", name)];
        let mut page = Page::new(&mut encoder, &language, both);
        let help = "Tokens in the prompts of requests that have got their first token";
        page.add("baton_prompt_tokens", help, |it| &it.prompt_tokens)?;
        let help = "Prompt tokens that came from a prefix cache";
        page.add("baton_cached_tokens", help, |it| &it.cached_tokens)?;
        page.add("baton_completion_tokens", "Tokens sent to clients", |it| &it.completion_tokens)?;

        let mut page = Page::new(&mut encoder, &all, both);
        let help = "Requests that have ended";
        page.add_by("baton_requests", help, "outcome", |it| {
            let outcomes = lock(&it.outcomes);
            outcomes.iter().map(|(&outcome, &count)| (outcome, ConstCounter::new(count))).collect()
        })?;

        vllm::encode(&mut encoder, &language)
    }
}
