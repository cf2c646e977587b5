//! The model families. Each is one file that reads its config and builds its layers from the kit.

pub(crate) mod bert;
mod deepseek;
mod gemma3;
mod gemma4;
mod glm;
mod gpt_oss;
mod granite;
mod kit;
mod llama;
mod minimax;
mod mistral;
mod nemotron_h;
mod olmo3;
mod phi3;
mod qwen;
mod qwen3_5;
mod recognize;
mod smollm3;
mod unsupported;

use serde_json::Value;

pub(crate) use self::{
    kit::{LlamaLike, Module, PredictionLayer, PredictionStyle, build_decoder},
    recognize::{recognize, recognize_text_model},
};
use crate::{Block, Decoder, Result, config::Config, rope::RopeConfig};

const FAMILIES: &[&Family] = &[
    &deepseek::DEEPSEEK_V3,
    &deepseek::DEEPSEEK_V32,
    &deepseek::KIMI_K2,
    &gemma3::GEMMA3,
    &gemma4::GEMMA4,
    &gemma4::GEMMA4_UNIFIED,
    &glm::GLM4_MOE,
    &glm::GLM4_MOE_LITE,
    &glm::GLM_MOE_DSA,
    &gpt_oss::GPT_OSS,
    &granite::GRANITE,
    &granite::GRANITE_MOE,
    &llama::LLAMA,
    &minimax::MINIMAX_M2,
    &mistral::MINISTRAL,
    &mistral::MINISTRAL3,
    &mistral::MISTRAL,
    &mistral::MIXTRAL,
    &nemotron_h::NEMOTRON_H,
    &olmo3::OLMO3,
    &phi3::PHI3,
    &qwen::MIMO,
    &qwen::QWEN2,
    &qwen::QWEN3,
    &qwen::QWEN3_MOE,
    &qwen::QWEN3_VL,
    &qwen::QWEN3_VL_MOE,
    &qwen3_5::QWEN3_5,
    &qwen3_5::QWEN3_5_MOE,
    &qwen3_5::QWEN3_NEXT,
    &smollm3::SMOLLM3,
];

const WRAPPERS: &[Wrapper] = &[
    Wrapper::new("gemma3", "Gemma3ForConditionalGeneration", &gemma3::GEMMA3),
    Wrapper::new("gemma4", "Gemma4ForConditionalGeneration", &gemma4::GEMMA4),
    Wrapper::new(
        "gemma4_unified",
        "Gemma4UnifiedForConditionalGeneration",
        &gemma4::GEMMA4_UNIFIED,
    ),
    Wrapper::new("idefics3", "Idefics3ForConditionalGeneration", &llama::LLAMA),
    Wrapper::new("kimi_k25", "KimiK25ForConditionalGeneration", &deepseek::KIMI_K2),
    Wrapper::new("mistral3", "Mistral3ForConditionalGeneration", &mistral::MISTRAL),
    Wrapper::new("qwen3_5", "Qwen3_5ForConditionalGeneration", &qwen3_5::QWEN3_5),
    Wrapper::new("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", &qwen3_5::QWEN3_5_MOE),
    Wrapper::new("qwen3_vl", "Qwen3VLForConditionalGeneration", &qwen::QWEN3_VL),
    Wrapper::new("qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration", &qwen::QWEN3_VL_MOE),
    Wrapper::new("smolvlm", "SmolVLMForConditionalGeneration", &llama::LLAMA),
];

pub(crate) struct Family {
    pub model_type: &'static str,
    pub architectures: &'static [&'static str],
    /// The values that `transformers` gives the keys that a config leaves out.
    pub defaults: fn() -> Value,
    /// Refuses whatever is unsupported. It sees no weights, so it can run before they are fetched.
    pub read: fn(&Config) -> Result<Box<dyn Architecture>>,
}

/// A multimodal model, which keeps the config of its text model under `text_config`.
struct Wrapper {
    pub model_type: &'static str,
    pub architecture: &'static str,
    /// The family of a `text_config` that names none.
    pub text: &'static Family,
}

/// A family's reading of one config, from which it builds blocks.
///
/// The fingerprint hashes tensors in the order in which they are taken, so that order must not
/// change once a family is released.
pub(crate) trait Architecture {
    /// The RoPE that sets the length of the context, if it has any.
    fn rope(&self) -> Option<&RopeConfig>;

    /// The names of the embedding and of the final norm.
    fn outer_modules(&self) -> [&'static str; 2] {
        ["embed_tokens", "norm"]
    }

    /// The blocks of layer `index`, from the tensors under `layer`.
    fn layer(&self, index: usize, layer: &Module) -> Result<Vec<Block>>;

    /// Changes the embedding and the head where they differ from Llama's.
    fn adjust(&self, _decoder: &mut Decoder, _model: &Module) -> Result<()> {
        Ok(())
    }

    /// The checkpoint's first multi-token prediction layer, if it has any.
    fn prediction_layer(&self, _root: &Module) -> Result<Option<PredictionLayer>> {
        Ok(None)
    }

    /// Itself, if its layers are of the kind that drafters are made of.
    fn as_llama_like(&self) -> Option<&LlamaLike> {
        None
    }
}

impl Wrapper {
    const fn new(
        model_type: &'static str,
        architecture: &'static str,
        text: &'static Family,
    ) -> Self {
        Self { model_type, architecture, text }
    }
}
