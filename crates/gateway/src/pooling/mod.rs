//! Embeddings and scores.
//!
//! A request is one to its tenant's limit, to the metrics and to the log. To the router and the
//! workers, each of its prompts is a request of its own, so they spread and fail over one by one.

mod prompts;
mod run;

use std::sync::{Arc, Mutex};
use std::time::Instant;

use baton_core::TokenId;
use baton_proto::v1;
use baton_telemetry::TraceContext;
use baton_text::Side;

use self::prompts::Prompts;
use self::run::Run;
use crate::active::Entry;
use crate::fleet::ModelQuery;
use crate::gateway::waiting_room::Visitor;
use crate::model::Model;
use crate::observation::Observation;
use crate::prepare::{check_key, request_id};
use crate::sync::lock;
use crate::{Error, Gateway, HeldAnswers};

/// Texts to embed, or pairs to score, in one request; as at OpenAI.
pub const INPUTS_MAX: usize = 2048;

/// What all requests to a pooling model have. Nothing is checked, and no default is filled in.
#[derive(Clone, Debug, Default)]
pub struct PoolingOptions {
    pub model: Option<String>,
    pub request_id: Option<String>,
    /// Cuts each prompt to this many tokens, or with -1 to the context. Unset, a long one is refused.
    pub truncate_prompt_tokens: Option<i64>,
    pub truncation_side: Side,
    /// Whether an embedding is normalized, and a reranker's logit goes through a sigmoid.
    pub use_activation: Option<bool>,
    pub priority: i32,
    pub cache_salt: String,
    pub deadline: Option<Instant>,
    pub trace: TraceContext,
}

#[derive(Clone, Debug)]
pub struct EmbedRequest {
    pub inputs: Vec<EmbedInput>,
    pub add_special_tokens: bool,
    /// Keeps only the first so many values, before any normalizing.
    pub dimensions: Option<u32>,
}

#[derive(Clone, Debug)]
pub enum EmbedInput {
    Text(String),
    Tokens(Vec<TokenId>),
}

#[derive(Clone, Debug, Default)]
pub struct ScoreRequest {
    /// One for all documents, or one for each.
    pub queries: Vec<String>,
    pub documents: Vec<String>,
    /// For a reranker's template.
    pub instruction: Option<String>,
    /// Zero leaves the texts whole.
    pub max_tokens_per_query: u32,
    pub max_tokens_per_doc: u32,
}

/// The answer to a request, with one of `values` for each input or document.
pub struct Pooled<T> {
    pub request_id: String,
    pub model: String,
    pub fingerprint: String,
    pub values: Vec<T>,
    pub prompt_tokens: u32,
    /// Counts the memory of the values and of a response that has them.
    pub held: HeldAnswers,
}

impl Gateway {
    /// Dropping the future cancels the request.
    pub async fn embed(
        &self,
        request: EmbedRequest,
        options: PoolingOptions,
    ) -> Result<Pooled<Vec<f32>>, Error> {
        self.pool("embeddings", Prompts::Embed(request), options).await
    }

    /// A model for embeddings scores a pair by their cosine.
    pub async fn score(
        &self,
        request: ScoreRequest,
        options: PoolingOptions,
    ) -> Result<Pooled<f32>, Error> {
        let Pooled { request_id, model, fingerprint, values, prompt_tokens, held } =
            self.pool("score", Prompts::Score(request), options).await?;
        Ok(Pooled { request_id, model, fingerprint, values: values.concat(), prompt_tokens, held })
    }

    async fn pool(
        &self,
        operation: &'static str,
        prompts: Prompts,
        mut options: PoolingOptions,
    ) -> Result<Pooled<Vec<f32>>, Error> {
        let metrics = self.metrics_of(options.model.as_deref());
        let PoolingOptions { request_id, trace, .. } = &mut options;
        let observation = Observation::begin(operation, metrics, Arc::default(), request_id, trace);
        let observation = Mutex::new(observation);
        let outcome = self.pool_observed(prompts, options, &observation).await;
        let mut observation = observation.into_inner().expect("not poisoned");
        match &outcome {
            Ok(pooled) => observation.pooled(pooled.prompt_tokens),
            Err(error) if error.is_rejection() || !observation.has_worker() => {
                observation.refused(error)
            }
            Err(error) => observation.failed(error),
        }
        outcome
    }

    async fn pool_observed(
        &self,
        prompts: Prompts,
        mut options: PoolingOptions,
        observation: &Mutex<Observation>,
    ) -> Result<Pooled<Vec<f32>>, Error> {
        let request_id = request_id(options.request_id.take())?;
        check_key("cache_salt", &options.cache_salt)?;
        let (name, bytes) = (options.model.as_deref(), prompts.check_size()?);
        let visitor = || Visitor { model: name, bytes, deadline: options.deadline };
        self.await_resume(visitor(), Instant::now()).await?;
        self.await_worker(visitor()).await?;
        let model = self.fleet.state().model(ModelQuery { name, ..ModelQuery::default() })?;
        lock(observation).set_model(self.fleet.metrics.models.get(&model.base().name));
        let pooler = pooler_of(&model)?;
        let finish = Finish::new(&prompts, &options, pooler)?;
        let permit = self.limits.acquire(&self.tenant)?;
        let mut held = HeldAnswers::default();
        held.add_floats(prompts.len(pooler) * finish.dimensions)?;

        let preparing = lock(observation).span.child("prepare");
        let requests = prompts.encode(&model, pooler, &options, &self.tenant).await?;
        drop(preparing);
        let prompt_tokens = requests.iter().map(|request| request.prompt_len).sum();
        let (model_name, arrived) = (model.card.name.clone(), lock(observation).arrived);
        let entry = Entry::new(request_id.clone(), arrived, model_name.clone(), prompt_tokens);
        let entry = Arc::new(entry);
        let _listed = self.active.insert(entry.clone(), permit);

        let run = Run {
            gateway: self,
            model: &model,
            entry: &entry,
            observation,
            deadline: options.deadline,
        };
        let vectors = run.all(requests, finish.dimensions).await?;
        let values = finish.apply(vectors);
        let fingerprint = model.card.fingerprint.clone();
        Ok(Pooled { request_id, model: model_name, fingerprint, values, prompt_tokens, held })
    }
}

impl Pooled<f32> {
    /// The indices of the best `top_n`, or with 0 of all: the best first, and the earlier among equals.
    pub fn ranking(&self, top_n: usize) -> Vec<usize> {
        let mut indices = Vec::from_iter(0..self.values.len());
        indices.sort_by(|&a, &b| self.values[b].total_cmp(&self.values[a]));
        indices.truncate(if top_n == 0 { usize::MAX } else { top_n });
        indices
    }
}

fn pooler_of(model: &Model) -> Result<&v1::LinkPooler, Error> {
    model.pooler.as_ref().ok_or_else(|| {
        let message = format!(
            "the model {:?} generates text, and gives no embeddings or scores; use a model that \
             does, or serve this one with --runner pooling",
            model.card.name
        );
        Error::invalid("model", message)
    })
}

/// What becomes of the workers' vectors.
struct Finish {
    /// How many values of each are kept.
    dimensions: usize,
    step: Step,
}

enum Step {
    Nothing,
    Normalize,
    Sigmoid,
    /// The vectors are those of so many queries, and then of the documents.
    Cosine {
        queries: usize,
    },
}

impl Finish {
    fn new(
        prompts: &Prompts,
        options: &PoolingOptions,
        pooler: &v1::LinkPooler,
    ) -> Result<Self, Error> {
        let activates = options.use_activation.unwrap_or(pooler.use_activation);
        let (asked, step) = match (prompts, pooler.scores_pairs) {
            (Prompts::Embed(_), true) => {
                let message = "the model is a reranker, which scores pairs of texts and gives no \
                               embeddings; use /v1/rerank or /v1/score";
                return Err(Error::invalid("model", message));
            }
            (Prompts::Embed(it), false) => (it.dimensions, activates.then_some(Step::Normalize)),
            (Prompts::Score(_), true) => (None, activates.then_some(Step::Sigmoid)),
            (Prompts::Score(it), false) => (None, Some(Step::Cosine { queries: it.queries.len() })),
        };
        let (width, allowed) = (pooler.width, &pooler.allowed_dimensions);
        if let Some(asked) = asked.filter(|&asked| asked != width) {
            let refuse = |range| {
                let message = format!("dimensions must be {range} for this model, not {asked}");
                Err(Error::invalid("dimensions", message))
            };
            if !(1..=width).contains(&asked) {
                return refuse(format!("from 1 to {width}"));
            }
            if !allowed.is_empty() && !allowed.contains(&asked) {
                return refuse(format!("one of {allowed:?}"));
            }
        }
        let dimensions = asked.or(pooler.dimensions).unwrap_or(width) as usize;
        Ok(Self { dimensions, step: step.unwrap_or(Step::Nothing) })
    }

    fn apply(self, mut vectors: Vec<Vec<f32>>) -> Vec<Vec<f32>> {
        match self.step {
            Step::Nothing => {}
            Step::Normalize => vectors.iter_mut().for_each(|vector| normalize(vector)),
            Step::Sigmoid => {
                let sigmoid = |x: &mut f32| *x = (1.0 / (1.0 + (-f64::from(*x)).exp())) as f32;
                vectors.iter_mut().flatten().for_each(sigmoid);
            }
            Step::Cosine { queries } => {
                vectors.iter_mut().for_each(|vector| normalize(vector));
                let (queries, documents) = vectors.split_at(queries);
                let pairs = queries.iter().cycle().zip(documents);
                return pairs.map(|(query, document)| vec![dot(query, document) as f32]).collect();
            }
        }
        vectors
    }
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

/// A vector of zeros stays as it is.
fn normalize(vector: &mut [f32]) {
    let length = dot(vector, vector).sqrt().max(f64::MIN_POSITIVE);
    vector.iter_mut().for_each(|x| *x = (f64::from(*x) / length) as f32);
}
