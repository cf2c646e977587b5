//! Models, with what `tools/models/make_fixtures.py` recorded for them from `transformers`.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use baton_core::TokenId;
use baton_model::Model;
use serde::{Deserialize, de::DeserializeOwned};

use crate::Accuracy;

const TINY_MODELS: [&str; 26] = [
    "llama",
    "llama3",
    "llama-linear",
    "llama-yarn",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen3-moe",
    "granite",
    "granite-moe",
    "gemma3",
    "gemma4",
    "gemma4-moe",
    "gemma4-small",
    "gemma4-unified",
    "phi3",
    "phi4-mini",
    "ministral",
    "mistral3",
    "olmo3",
    "smollm3",
    "gpt-oss",
    "gpt-oss-mxfp4",
    "glm-4-moe",
    "minimax-m2",
];
const HYBRID_MODELS: [&str; 4] = ["qwen3.5", "qwen3.5-moe", "qwen3-next", "nemotron-h"];
const LATENT_MODELS: [&str; 4] = ["deepseek-v3", "glm-4-moe-lite", "deepseek-v32", "glm-5"];
const PACKED_MODELS: [&str; 9] = [
    "awq",
    "gptq",
    "gptq-dynamic",
    "gptq-moe",
    "compressed-int4-moe",
    "compressed-mixed",
    "compressed-mxfp4",
    "compressed-nvfp4",
    "modelopt-nvfp4-moe",
];
const FP8_MODELS: [&str; 10] = [
    "fp8-tensor",
    "fp8-block-moe",
    "fp8-block-128",
    "fp8-block-128-moe",
    "fp8-block-128-hybrid",
    "compressed-tensor",
    "compressed-channel",
    "compressed-channel-moe",
    "compressed-block",
    "modelopt-mixed",
];
const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const GRANITE: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";

#[derive(Clone)]
pub struct Fixture {
    pub name: String,
    pub folder: PathBuf,
    pub model: Model,
    pub reference: Reference,
}

#[derive(Clone, Deserialize)]
pub struct Reference {
    /// How far `transformers` in bf16 is from itself in float32, over all the cases.
    pub bf16: Accuracy,
    pub cases: Vec<Case>,
}

/// A prompt and its greedy continuation in float32.
#[derive(Clone, Deserialize)]
pub struct Case {
    pub prompt_len: usize,
    pub tokens: Vec<TokenId>,
    /// Of each token but the first.
    pub logprobs: Vec<f32>,
    /// The likeliest token in place of each token but the first.
    pub top_tokens: Vec<TokenId>,
}

impl Case {
    pub fn prompt(&self) -> &[TokenId] {
        &self.tokens[..self.prompt_len]
    }

    pub fn continuation(&self) -> &[TokenId] {
        &self.tokens[self.prompt_len..]
    }
}

impl Fixture {
    /// A tiny model from `tests/fixtures`, or from the folder that `BATON_TEST_FIXTURES` names.
    pub fn tiny(name: &str) -> Self {
        Self::open(&root().join(name), &reference_path(name))
    }

    /// One for each family, kind of RoPE and layout of packed weights.
    pub fn all_tiny() -> impl Iterator<Item = Self> {
        TINY_MODELS.into_iter().map(Self::tiny).chain(Self::all_hybrid()).chain(Self::all_packed())
    }

    /// One for each family that has recurrent layers.
    pub fn all_hybrid() -> impl Iterator<Item = Self> {
        HYBRID_MODELS.into_iter().map(Self::tiny)
    }

    /// One for each family that has latent attention. The last two have sparse attention.
    pub fn all_latent() -> impl Iterator<Item = Self> {
        LATENT_MODELS.into_iter().map(Self::tiny)
    }

    /// One for each layout of integers and FP4, with references for their dequantized weights.
    pub fn all_packed() -> impl Iterator<Item = Self> {
        PACKED_MODELS.into_iter().map(Self::tiny)
    }

    /// One for each layout of FP8 checkpoints, with references for their weights widened to bf16.
    pub fn all_fp8() -> impl Iterator<Item = Self> {
        FP8_MODELS.into_iter().map(Self::tiny)
    }

    /// SmolLM2-135M-Instruct, from the folder that `BATON_TEST_MODEL` names or else from the hub.
    pub fn smollm2() -> Self {
        let model = env::var("BATON_TEST_MODEL").unwrap_or_else(|_| SMOLLM2.into());
        Self::checkpoint(&model, "smollm2")
    }

    /// Granite 3.1 1B-A400M Instruct, a mixture of experts of 2.7 GB, from the hub.
    pub fn granite() -> Self {
        Self::checkpoint(GRANITE, "granite-3.1")
    }

    fn checkpoint(model: &str, reference: &str) -> Self {
        let folder = baton_hub::locate(model, None).unwrap_or_else(|error| panic!("{error}"));
        Self::open(&folder, &reference_path(reference))
    }

    /// A few layers of a published model's shape, with random weights. `tests/gpu/run.sh` makes them
    /// on a GPU host, in the folder that `BATON_TEST_SHAPES` names.
    pub fn shape(name: &str) -> Self {
        let (folder, reference) = shape_paths(name);
        Self::open(&folder, &reference)
    }

    /// Any model, with a reference from `make_fixtures.py --model`.
    pub fn open(folder: &Path, reference: &Path) -> Self {
        Self {
            name: reference.file_stem().unwrap_or_default().display().to_string(),
            folder: folder.into(),
            model: Model::open(folder).unwrap_or_else(|error| panic!("{error}")),
            reference: read_reference(reference),
        }
    }

    /// Whether the model has a recurrent state, which drafts can only extend as a chain.
    pub fn has_state(&self) -> bool {
        self.model.decoder.recurrents().next().is_some()
    }

    /// The tokens of the longest case.
    pub fn text(&self) -> &[TokenId] {
        let longest = self.reference.cases.iter().max_by_key(|case| case.tokens.len());
        &longest.expect("a reference has cases").tokens
    }

    /// `len` tokens of the text, from a place that depends on `index`.
    pub fn excerpt(&self, index: usize, len: usize) -> Vec<TokenId> {
        self.text().iter().copied().cycle().skip(index * 37).take(len).collect()
    }
}

pub(crate) fn read_reference<T: DeserializeOwned>(path: &Path) -> T {
    let text = fs::read_to_string(path);
    let text = text.unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    serde_json::from_str(&text).expect("the reference has the recorded form")
}

pub(crate) fn root() -> PathBuf {
    let in_repository = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures");
    env::var_os("BATON_TEST_FIXTURES").map_or_else(in_repository, PathBuf::from)
}

/// The folder of a model that was made on a GPU host, and its reference.
pub(crate) fn shape_paths(name: &str) -> (PathBuf, PathBuf) {
    let shapes = env::var("BATON_TEST_SHAPES").expect("BATON_TEST_SHAPES names a folder");
    let folder = Path::new(&shapes).join(name);
    let reference = folder.join(format!("{name}.json"));
    (folder, reference)
}

pub(crate) fn reference_path(name: &str) -> PathBuf {
    root().join("reference").join(format!("{name}.json"))
}
