//! Embeddings and scores, against what `tools/models/record_pooling.py` recorded from `transformers`.

use std::path::{Path, PathBuf};

use baton_core::{PoolingParams, Request, RequestId, SchedulerConfig, TokenId};
use baton_engine::{Engine, EngineConfig, Executor, ExecutorConfig};
use baton_model::{AnyModel, Overrides, Pooling, PoolingOverrides};
use serde::Deserialize;

use crate::{
    Limits,
    fixture::{read_reference, root, shape_paths},
    reference::BF16_ERROR_RATIO_MAX,
};

/// Each model with the name of its reference, and any way to pool that is not its own.
const TINY_MODELS: [(&str, &str, Option<Pooling>); 7] = [
    ("roberta", "max", None),
    ("xlm-roberta", "first", None),
    ("xlm-roberta-reranker", "classify", None),
    ("qwen3-embedding", "last", None),
    ("qwen3-embedding", "mean", Some(Pooling::Mean)),
    ("qwen3-classifier", "classify", None),
    ("qwen3-reranker", "yes-no", None),
];

pub struct PoolingFixture {
    pub name: String,
    pub folder: PathBuf,
    pub model: AnyModel,
    reference: Reference,
}

#[derive(Deserialize)]
struct Reference {
    /// How far `transformers` in bf16 is from itself in float32.
    bf16: VectorError,
    cases: Vec<Case>,
}

/// Over all values of all vectors.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct VectorError {
    pub mean_error: f64,
    pub max_error: f64,
}

#[derive(Deserialize)]
struct Case {
    tokens: Vec<TokenId>,
    second_segment: Option<u32>,
    vector: Vec<f32>,
}

impl PoolingFixture {
    pub fn all_tiny() -> impl Iterator<Item = Self> {
        TINY_MODELS.into_iter().map(|(name, kind, pooling)| {
            let pooled = root().join("pooling");
            Self::open(
                &pooled.join(name),
                &pooled.join(format!("vectors/{name}-{kind}.json")),
                pooling,
            )
        })
    }

    /// One that `tests/gpu/run.sh` has made in the folder that `BATON_TEST_SHAPES` names.
    pub fn shape(name: &str) -> Self {
        let (folder, reference) = shape_paths(name);
        Self::open(&folder, &reference, None)
    }

    fn open(folder: &Path, reference: &Path, pooling: Option<Pooling>) -> Self {
        let pooling = PoolingOverrides { pools: Some(true), pooling, ..Default::default() };
        let model = AnyModel::open(folder, &Overrides { pooling, ..Default::default() });
        Self {
            name: reference.file_stem().unwrap_or_default().display().to_string(),
            folder: folder.into(),
            model: model.unwrap_or_else(|error| panic!("{error}")),
            reference: read_reference(reference),
        }
    }

    /// With room for the longest prompt in a step, and for so many `prompts`.
    fn limits(&self, prompts: u32) -> Limits {
        let context = self.reference.cases.iter().map(|case| case.tokens.len()).max().unwrap_or(1);
        let limits = Limits::new(prompts, prompts.div_ceil(4) * context as u32, context as u32);
        Limits { graphs: matches!(self.model, AnyModel::Decoder(_)), ..limits }
    }

    fn engine(&self, build: &PoolingBackend, limits: Limits) -> Engine {
        let built_for = limits.executor_config();
        let vocab_size = match &self.model {
            AnyModel::Decoder(model) => model.decoder.vocab_size,
            AnyModel::Encoder(model) => model.encoder.vocab_size,
        };
        let config = EngineConfig {
            scheduler: SchedulerConfig::new(limits.seqs, limits.batched_tokens, limits.context),
            capture: built_for.capture.clone(),
            vocab_size: vocab_size as u32,
            fingerprint: "conformance".into(),
            overlap: limits.overlap,
        };
        Engine::new(build(&self.model, &built_for), config).expect("the limits are valid")
    }
}

/// Builds executors of one kind.
pub type PoolingBackend<'a> = dyn Fn(&AnyModel, &ExecutorConfig) -> Box<dyn Executor> + 'a;

/// Submits all `cases` together.
fn vectors(engine: &mut Engine, cases: &[Case]) -> Vec<Vec<f32>> {
    for (id, Case { tokens, second_segment, .. }) in (0..).zip(cases) {
        let params = PoolingParams { second_segment: *second_segment };
        engine.submit(RequestId(id), Request::pooled(tokens.clone(), params)).expect("it is valid");
    }
    let mut vectors = vec![Vec::new(); cases.len()];
    while !engine.is_idle() {
        for output in engine.step().expect("pooling").outputs {
            vectors[output.id.0 as usize].extend(output.pooled);
        }
    }
    vectors
}

/// Holds an executor in bf16 to its bar. Returns its error, and that of `transformers` in bf16.
pub fn check_pooling_reference(
    build: &PoolingBackend,
    fixture: &PoolingFixture,
) -> [VectorError; 2] {
    let Reference { bf16, cases } = &fixture.reference;
    let got = vectors(&mut fixture.engine(build, fixture.limits(16)), cases).concat();
    let want = Vec::from_iter(cases.iter().flat_map(|case| &case.vector));
    assert_eq!(got.len(), want.len(), "{}", fixture.name);
    let errors = got.iter().zip(want).map(|(got, want)| f64::from(got - want).abs());
    let mean_error = errors.clone().sum::<f64>() / got.len() as f64;
    let error = VectorError { mean_error, max_error: errors.fold(0.0, f64::max) };
    assert!(
        error.mean_error <= BF16_ERROR_RATIO_MAX * bf16.mean_error
            && error.max_error <= BF16_ERROR_RATIO_MAX * bf16.max_error,
        "{}: {error:?}, and transformers has {bf16:?}",
        fixture.name
    );
    [error, *bf16]
}

/// A vector has the same bits alone, among others, from the prefix cache, and on each of the `others`,
/// whose steps are smaller.
pub fn check_pooling_invariance(
    build: &PoolingBackend,
    others: &[&PoolingBackend],
    fixture: &PoolingFixture,
) {
    let (name, cases) = (&fixture.name, &fixture.reference.cases[..16]);
    let mut engine = fixture.engine(build, fixture.limits(16));
    let together = vectors(&mut engine, cases);
    let alone = Vec::from_iter(cases.chunks(1).flat_map(|case| vectors(&mut engine, case)));
    assert!(alone == together, "{name}: a vector depends on its batch, or on the cache");
    let mut limits = Limits { overlap: false, ..fixture.limits(3) };
    if engine.info().executor.runner == baton_core::Runner::PoolLastToken {
        limits.batched_tokens = 19;
    }
    drop(engine);
    for (index, other) in others.iter().enumerate() {
        let got = vectors(&mut fixture.engine(other, limits), cases);
        assert!(got == together, "{name}: executor {index} has other bits");
    }
}
